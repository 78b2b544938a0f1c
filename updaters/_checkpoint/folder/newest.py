"""Finding the newest checkpoint in a folder that is whole, on all ranks alike."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ..._base.warnings import warn
from ..transaction import Damaged
from . import files, kept
from .data import DataFiles
from .ranks import AllRanks
from .reader import Reader

T = TypeVar("T")

_TRIES = 20


def open_newest(
    root: Path, ranks: AllRanks, closing: ExitStack, verified: Callable[[Reader], T], damaged: set[Path]
) -> T:
    """What `verified` returns for the first checkpoint in which it finds no damage. The others join `damaged`."""
    errors: list[ValueError] = []
    folders, tries = _listed(root, ranks), _TRIES
    while len(errors) < len(folders):
        folder = folders[len(errors)]
        try:
            reader = ranks.run(lambda: _open(folder, closing))  # noqa: B023
            if len(set(ranks.gather(reader.data.contents.token))) > 1:
                raise ValueError("the ranks do not see the same checkpoint. Pass a folder that all of them share")
            result = verified(reader)
        except (Damaged, FileNotFoundError) as error:
            closing.close()
            damaged.add(folder)
            errors.append(ValueError(f"The checkpoint in {folder} is damaged: {error}."))
            if tries and (now := _listed(root, ranks)) != folders:  # Another process has saved, and pruned this one.
                folders, errors, tries = now, [], tries - 1
        except ValueError as error:
            raise ValueError(f"The checkpoint in {folder} cannot be loaded: {error}.") from error
        else:
            if errors:
                warn(f"{' '.join(map(str, errors))} The one in {folder} is taken instead.")
            return result
    if not errors:
        raise FileNotFoundError(f"No save was ever completed in {root}. Pass the folder that updater.save() got.")
    raise ValueError(f"{' '.join(map(str, errors))} Nothing was loaded. Restore the files from a copy.")


def _listed(root: Path, ranks: AllRanks) -> list[Path]:
    def names() -> list[Path]:
        if root.is_file():
            raise ValueError(f"{root} is a file, and no folder. Pass what torch.load() gives to load_state_dict().")
        return [folder.relative_to(root) for folder in kept.newest_first(root)]

    seen = ranks.results(names)
    if any(each[:1] != seen[0][:1] for each in seen):
        raise ValueError(f"The ranks do not see the same checkpoint in {root}. Pass a folder that all of them share.")
    return [root / name for name in seen[0]]


def _open(folder: Path, closing: ExitStack) -> Reader:
    """Another process may replace the checkpoint between the reading of its table and the opening of its files."""
    contents = files.read_contents(folder)
    while True:
        try:
            return Reader(DataFiles(folder, contents, closing))
        except (Damaged, FileNotFoundError):
            token, contents = contents.token, files.read_contents(folder)
            if contents.token == token:
                raise
