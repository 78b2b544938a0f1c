"""Writing trees of values as a torch.distributed.checkpoint, one tensor at a time.

torch's own writer spans one process group, replaces a checkpoint in place, and keeps the host's copy of each tensor
until it has written them all. This one writes the same files.
"""

import errno
import logging
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from ..._base.saved import is_opaque
from ..transaction import VERSION
from . import files, kept
from .background import Background
from .contents import Contents, data_name
from .items import WriteItem, WriteItems
from .plan import Plan
from .ranks import AllRanks
from .values import encode

logger = logging.getLogger("updaters")

Place = tuple[int, int, int]
"""Where a value starts in its file, its length, and its checksum."""


class Writer:
    """One save to `folder`, which is `root` or, with `keep`, lies in it. After an error the old checkpoint stays."""

    def __init__(self, root: Path, folder: Path, keep: int | None, ranks: AllRanks) -> None:
        self._root, self._folder, self._keep, self._ranks = root, folder, keep, ranks

    def write(self, mine: WriteItems, background: Background | None) -> "Future[Path] | None":
        """Whatever needs a collective or the run's own tensors is over when this returns."""
        ranks = self._ranks
        with self._cleared_away():
            ranks.run(self._begin)
            ranks.run(self._check_shared)
            self._mailbox = ranks.mailbox(files.file_of(self._folder, ranks.token, ".store"))
            sources = self._mailbox.ask_first(lambda: list(mine.items.values()), self._make_plan)
            values = {key: mine.values[key] for key in sources}
            if background is None:
                places = ranks.run(lambda: self._write_file(values.values()))
                self._mailbox.ask_first(lambda: places, self._commit)
            else:
                copies = ranks.run(lambda: _copied(values, background))
        if background is None:
            self._tidy()
            return None
        return background.start(lambda: self._write_in_thread(copies))

    def _write_in_thread(self, values: list[Tensor | bytes]) -> Path:
        with self._cleared_away():
            self._mailbox.ask_first(lambda: self._write_file(values), self._commit)
        self._tidy()
        return self._folder

    def _begin(self) -> None:
        if self._ranks.position == 0:
            with self._explained(), self._turn():
                files.begin_save(self._folder, self._ranks.token)
                kept.mark_as_newest(self._root, self._folder, self._ranks.token)

    def _check_shared(self) -> None:
        """Not before the first rank has begun, since NFS would remember that the file was missing."""
        with self._explained():
            if self._ranks.position and not files.has_begun(self._folder, self._ranks.token):
                raise OSError("this rank does not see the folder that the first rank writes to")

    def _make_plan(self, listed: Iterator[list[Any]]) -> list[list[str]]:
        self._plan = Plan((map(WriteItem._make, each) for each in listed), self._ranks.stages, self._ranks.per_stage)
        return self._plan.sources()

    def _write_file(self, values: Iterable[Tensor | bytes]) -> list[Place]:
        places, path = [], self._folder / data_name(self._ranks.token, self._ranks.position)
        with self._explained(), path.open("xb") as file:
            for value in values:
                start, summing = file.tell(), _Summing(file)
                summing.write(value) if isinstance(value, bytes) else torch.save(_on_host(value), summing)  # type: ignore[arg-type]
                places.append((start, file.tell() - start, summing.crc))
            files.sync(file)
        return places

    def _commit(self, places: Iterator[list[Place]]) -> list[None]:
        contents = Contents(VERSION, self._ranks.token, self._plan.entries(places))
        with self._turn():
            with self._explained():
                older = files.files_by_token(self._folder).keys() - {contents.token}
                files.commit(self._folder, contents)
            try:
                files.sweep(self._folder, older)
                if self._keep:
                    kept.prune(self._root, self._keep)
            except OSError as error:  # The save has succeeded, and the next one tries again.
                logger.warning("An older checkpoint in %s could not be deleted: %s", self._root, error)
        return [None] * self._ranks.count

    def _turn(self) -> AbstractContextManager[None]:
        return kept.taking_turns(self._root) if self._keep else nullcontext()

    def _tidy(self) -> None:
        if self._ranks.position == 0:
            files.file_of(self._folder, self._ranks.token, ".store").unlink(missing_ok=True)

    @contextmanager
    def _cleared_away(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._ranks.position == 0:
                with suppress(OSError), self._turn():
                    files.sweep(self._folder, [self._ranks.token])
                    if self._keep:
                        self._folder.rmdir()
            raise

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__  # `torch.save` hides it behind its own.
            if not isinstance(cause, OSError):
                raise
            if cause.errno == errno.ENOENT:
                raise OSError(
                    f"The run could not be saved to {self._folder}: its files were deleted meanwhile, as happens when "
                    "another process saves there. Give each run a folder of its own."
                ) from error
            message = (
                f"The run could not be saved to {self._folder}: {cause.strerror or cause}. An earlier checkpoint there "
                "is unchanged. Pass a folder that all ranks share and can write to, with room for a second checkpoint."
            )
            raise (OSError(cause.errno, message) if cause.errno else OSError(message)) from error


class _Summing:
    """A file that keeps the checksum of what is written to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.flush, self.crc = file, file.flush, 0

    def write(self, data: bytes) -> int:
        self.crc = zlib.crc32(data, self.crc)
        return self._file.write(data)


def _copied(values: dict[str, Tensor | bytes], background: Background) -> list[Tensor | bytes]:
    tensors = {key: x for key, x in values.items() if isinstance(x, Tensor)}
    copies = background.copy_to_host({key: x for key, x in tensors.items() if not is_opaque(x)})
    pickled = {key: encode(x, key) for key, x in tensors.items() if key not in copies}
    return list((values | copies | pickled).values())


def _on_host(tensor: Tensor) -> Tensor:
    """Of a view, `torch.save` would write all the memory behind it."""
    if is_opaque(tensor):
        return tensor
    tensor = tensor.cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
