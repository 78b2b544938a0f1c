"""The files of a folder, and the order of writes that keeps its checkpoint whole.

A save begins by creating `updaters-<token>.pending`. Each rank then writes `updaters-<token>-<rank>.distcp`. The
pending file gets the metadata, and its renaming to `.metadata` is the commit. So a data file with no pending file
beside it is from a save that was completed.
"""

import os
import pickle
import re
from contextlib import suppress
from pathlib import Path
from typing import IO

from torch.distributed.checkpoint import Metadata

from ..._base.checks import brief

HEADER = "updaters"
"""The key that marks a checkpoint as ours."""
MARKER = "$tensor"
"""In the dict that an index has for a tensor, the key under which that tensor is stored."""
_METADATA = ".metadata"
_OURS = re.compile(r"updaters-[0-9a-f]{32}(-\d+\.distcp|\.pending|\.abandoned)")


def as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder={brief(folder)} is not a path. Pass a str or a pathlib.Path.")
    if "://" in str(folder):
        raise ValueError(f"folder={str(folder)!r} is a URL. Pass a path on a file system that all ranks share.")
    return Path(folder)


def data_name(token: str, position: int) -> str:
    return f"updaters-{token}-{position}.distcp"


def prefix(stages: int, stage: int, rank: int) -> tuple[str, ...]:
    """What comes before the keys of a pipeline's stage, and before those whose values differ from rank 0's."""
    return (*([f"stage{stage}"] if stages > 1 else []), *([f"rank{rank}"] if rank else []))


def pending_file(folder: Path, token: str) -> Path:
    return folder / f"updaters-{token}.pending"


def begin_save(folder: Path, token: str) -> list[Path]:
    """Returns the older files, which are to be deleted after the commit."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and save() writes a folder. Pass another path.")
    folder.mkdir(parents=True, exist_ok=True)
    others = sorted(path.name for path in folder.iterdir() if not _OURS.fullmatch(path.name))
    if others and not _has_our_checkpoint(folder):
        raise ValueError(
            f"{folder} holds {others[-1]}, and no checkpoint that updater.save() wrote. Pass a new or an empty "
            "folder, and put other files there after the first save."
        )
    drop_unfinished(folder)
    older = _our_files(folder)
    pending_file(folder, token).touch()
    return older


def commit(folder: Path, token: str, metadata: Metadata, older: list[Path]) -> None:
    with pending_file(folder, token).open("r+b") as file:
        pickle.dump(metadata, file)
        sync(file)
    _sync_names(folder)
    os.replace(file.name, folder / _METADATA)
    _sync_names(folder)
    for path in older:
        with suppress(OSError):  # The save has succeeded, and the next one tries again.
            path.unlink()


def drop_unfinished(folder: Path) -> None:
    """Delete what saves that failed or were killed have left."""
    for pending in _our_files(folder, ".pending"):
        with suppress(FileNotFoundError):  # After this, a process that is still writing cannot commit.
            pending.rename(pending.with_suffix(".abandoned"))
    for abandoned in _our_files(folder, ".abandoned"):
        for path in [*folder.glob(f"{abandoned.stem}-*.distcp"), abandoned]:
            path.unlink(missing_ok=True)


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def read_metadata(folder: Path) -> Metadata | None:
    """That of the folder's checkpoint, whose files are all there in full. None if no save was ever completed."""
    if folder.is_file():
        raise ValueError("it is a file, and no folder. Pass what torch.load() reads from it to load_state_dict()")
    if not (folder / _METADATA).exists():
        if _completed_files(folder):
            raise ValueError(f"its file {_METADATA} is missing. Copy the folder again, with its hidden files")
        return None
    metadata = _unpickle_metadata(folder)
    if metadata is None:
        raise ValueError(f"its file {_METADATA} is cut short or damaged. Copy it again, or load an earlier checkpoint")
    if HEADER not in metadata.state_dict_metadata:
        raise ValueError("updater.save() did not write it. Load it with torch.distributed.checkpoint.load()")
    ends: dict[str, int] = {}
    for place in metadata.storage_data.values():
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    for name, end in ends.items():
        if not (folder / name).exists() or (folder / name).stat().st_size < end:
            fault = "cut short" if (folder / name).exists() else "missing"
            raise ValueError(f"its file {name} is {fault}. Copy it again, or load an earlier checkpoint")
    return metadata


def _unpickle_metadata(folder: Path) -> Metadata | None:
    data = (folder / _METADATA).read_bytes()
    with suppress(Exception):  # A damaged pickle can raise anything.
        if isinstance(metadata := pickle.loads(data), Metadata):
            return metadata
    return None


def _has_our_checkpoint(folder: Path) -> bool:
    """A damaged one counts, so that a run can save over it."""
    metadata = _unpickle_metadata(folder) if (folder / _METADATA).exists() else None
    return HEADER in metadata.state_dict_metadata if metadata else bool(_completed_files(folder))


def _completed_files(folder: Path) -> list[Path]:
    files = _our_files(folder)
    unfinished = tuple(path.stem for path in files if path.suffix != ".distcp")
    return [path for path in files if not path.name.startswith(unfinished)]


def _our_files(folder: Path, suffix: str = "") -> list[Path]:
    return [path for path in folder.glob(f"updaters-*{suffix}") if _OURS.fullmatch(path.name)]


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
