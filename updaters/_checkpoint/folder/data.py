"""The data files of a checkpoint, open for reading. No byte comes out of them before it has been verified."""

import io
import os
import pickle
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from ..transaction import Damaged
from . import format_3
from .contents import Chunk, Contents, data_name

_PIECE, _THREADS = 2**19, 4
_MOST_OPEN = 256


class DataFiles:
    """They are opened at once, so that they can still be read when another process has replaced the checkpoint."""

    def __init__(self, folder: Path, contents: Contents, closing: ExitStack) -> None:
        self.contents, self.folder, self._open = contents, folder, dict[int, IO[bytes]]()
        self._reading = threading.Lock()
        self.all_verified = False
        """Whether the ranks between them have verified every chunk."""
        chunks = {(x.writer, x.start): (key, x) for key, entry in contents.entries.items() for x in entry.chunks}
        self._chunks = [chunks[place] for place in sorted(chunks)]
        for writer, end in {x.writer: x.start + x.length for _, x in self._chunks}.items():
            if not (path := folder / self._name(writer)).is_file():
                raise Damaged(f"its file {path.name} is missing")
            if len(self._open) < _MOST_OPEN:
                self._open[writer] = closing.enter_context(path.open("rb"))
            with self._file(writer) as file:
                if (size := os.fstat(file.fileno()).st_size) != end:
                    raise Damaged(f"its file {path.name} is {'cut short' if size < end else 'too long'}")

    def verify(self, position: int, count: int) -> None:
        """One of `count` parts of all the bytes. Threads share the work, since to sum takes longer than to read."""
        total, before = sum(chunk.length for _, chunk in self._chunks), 0
        shares: list[list[tuple[str, Chunk]]] = [[] for _ in range(_THREADS)]
        for key, chunk in self._chunks:
            rank, thread = divmod(before * count * _THREADS // total, _THREADS)
            if rank == position:
                shares[thread].append((key, chunk))
            before += chunk.length

        def verify_share(share: list[tuple[str, Chunk]]) -> None:
            for key, chunk in share:
                with self._file(chunk.writer) as file:
                    self._verify(file, key, chunk)

        with ThreadPoolExecutor(_THREADS) as pool:
            list((pool.map if total > count * _THREADS * _PIECE else map)(verify_share, shares))

    @contextmanager
    def value(self, key: str, chunk: Chunk) -> Iterator[Any]:
        """A file that holds this chunk alone."""
        with self._file(chunk.writer) as file:
            if not self.all_verified:
                self._verify(file, key, chunk)
            try:
                yield _View(file, chunk)
            except (RuntimeError, EOFError, MemoryError, pickle.UnpicklingError) as error:
                raise Damaged(f"{key} cannot be read from its file {self._name(chunk.writer)} ({error!r})") from error

    def _verify(self, file: IO[bytes], key: str, chunk: Chunk) -> None:
        if chunk.crc is None:
            with self._reading:
                is_intact = format_3.is_intact(_View(file, chunk), chunk.length)
        else:
            crc, piece = 0, memoryview(bytearray(min(_PIECE, chunk.length)))
            for done in range(0, chunk.length, _PIECE):
                with self._reading:
                    file.seek(chunk.start + done)
                    size = file.readinto(piece[: chunk.length - done])  # type: ignore[attr-defined]
                crc = zlib.crc32(piece[:size], crc)
            is_intact = crc == chunk.crc
        if not is_intact:
            raise Damaged(f"{key} in its file {self._name(chunk.writer)} has changed")

    @contextmanager
    def _file(self, writer: int) -> Iterator[IO[bytes]]:
        if writer in self._open:
            yield self._open[writer]
        else:
            with (self.folder / self._name(writer)).open("rb") as file:
                yield file

    def _name(self, writer: int) -> str:
        return data_name(self.contents.token, writer)


class _View(io.RawIOBase):
    """A chunk's part of a file."""

    def __init__(self, file: Any, chunk: Chunk) -> None:
        self._file, self._start, self._length, self._at = file, chunk.start, chunk.length, 0
        file.seek(chunk.start)

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0 if whence == os.SEEK_SET else self._at if whence == os.SEEK_CUR else self._length)
        self._file.seek(self._start + self._at)
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._at, 0)])
        self._at += count
        return count
