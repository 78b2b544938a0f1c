"""The checkpoints that `keep` has left in one folder, in the order in which they were saved.

After a rollback, the numbers in their names do not show that order, and after a copy their dates do not. So each has
an empty file, `updaters-<token>-<its place in the order>.order`.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import files

_PATIENCE = 30.0
"""The seconds after which a process no longer waits for its turn, since the other may have been suspended."""


def subfolder(root: Path, num_updates: int) -> Path:
    return root / f"update-{num_updates}"


def newest_first(root: Path) -> list[Path]:
    """`root` itself is among them if it has a checkpoint of its own."""
    before = None
    while (found := list(filter(files.has_checkpoint, [*_subfolders(root), root]))) != before:
        before = found  # One look could miss both the checkpoint that another process adds and the one that it deletes.
    return sorted(found, key=_place, reverse=True)


@contextmanager
def taking_turns(root: Path) -> Iterator[None]:
    """Two processes that prune at once could each delete what the other keeps. Not every file system has locks."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(root, os.O_RDONLY))
            deadline = time.monotonic() + _PATIENCE
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A forked loader may have it open too.
                    break
                time.sleep(0.002)
        yield


def mark_as_newest(root: Path, folder: Path, token: str) -> None:
    """For a save that has begun. It counts once that is committed."""
    if others := _subfolders(root):
        last = max((place for each in (root, *others) for place in _marks(each).values()), default=0)
        files.file_of(folder, token, f"-{last + 1}.order").touch()


def prune(root: Path, keep: int) -> None:
    """Delete the older ones, and what was left by saves that began before the newest and were never completed."""
    whole = [each for each in newest_first(root) if each != root and _marks(each)]
    unfinished = [each for each in _subfolders(root) if files.files_by_token(each) and not files.has_checkpoint(each)]
    newest = _place(whole[0]) if whole else 0
    overtaken = [each for each in unfinished if max(_marks(each).values(), default=0) < newest]
    for folder in (*whole[keep:], *overtaken):
        files.remove(folder)


def _subfolders(root: Path) -> list[Path]:
    found = [path for path in root.glob("update-*") if re.fullmatch(r"update-\d+", path.name) and path.is_dir()]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("update-")))


def _marks(folder: Path) -> dict[str, int]:
    saves = files.files_by_token(folder).items()
    return {token: int(x.stem.rpartition("-")[2]) for token, paths in saves for x in paths if x.suffix == ".order"}


def _place(folder: Path) -> int:
    marks = _marks(folder)
    if len(files.files_by_token(folder)) > 1:  # Only the table knows which of these saves was committed.
        with suppress(ValueError, OSError):
            return marks.get(files.read_contents(folder).token, 0)
    return max(marks.values(), default=0)
