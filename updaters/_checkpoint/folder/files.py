"""The files of one checkpoint, and the order of writes that keeps it whole.

Each file of a save has that save's token in its name. The save begins by creating two empty drafts, and each rank then
writes its data. The drafts get the table of contents, and are renamed: one to torch's `.metadata`, and one to a name
that `cp folder/*` does not pass over. Another save that takes the drafts away thereby stops this one from committing.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..._base.checks import brief
from ..transaction import Damaged
from . import format_3
from .contents import Contents, is_sealed, sealed, unsealed

HIDDEN, VISIBLE = ".metadata", "updaters.metadata"
_DRAFTS = {HIDDEN: ".pending", VISIBLE: ".pending-copy"}
_OURS = re.compile(r"updaters-([0-9a-f]{32})(-\d+\.distcp|-\d+\.order|\.pending|\.pending-copy|\.abandoned|\.store)")


def as_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder={brief(folder)} is not a path. Pass a str or a pathlib.Path.")
    if re.search(r"://|^[A-Za-z][\w+.-]+:/", text := os.fspath(folder)):  # A `Path` has dropped one of the slashes.
        raise ValueError(f"folder={text!r} is a URL. Pass a path on a file system that all ranks share.")
    return Path(folder).expanduser().absolute()


def file_of(folder: Path, token: str, suffix: str) -> Path:
    return folder / f"updaters-{token}{suffix}"


def files_by_token(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in folder.glob("updaters-*"):
        if match := _OURS.fullmatch(path.name):
            found.setdefault(match[1], []).append(path)
    return found


def has_checkpoint(folder: Path) -> bool:
    """Whether a save was completed there, whatever has become of its files since."""
    saves = [{path.suffix for path in paths} for paths in files_by_token(folder).values()]
    completed = any(".distcp" in suffixes and not suffixes & {".pending", ".abandoned"} for suffixes in saves)
    return completed or (folder / HIDDEN).exists()


def read_contents(folder: Path) -> Contents:
    """Where the two tables differ, the visible one was copied here later, or the other's save was not completed."""
    if HIDDEN not in (tables := _read_tables(folder)):
        raise Damaged(f"its file {HIDDEN} is missing, as after a copy that passed over hidden files")
    if VISIBLE in tables and tables[HIDDEN].version == 3:
        raise Damaged(f"its file {HIDDEN} is not from the save that wrote {VISIBLE}")
    return tables.get(VISIBLE, tables[HIDDEN])


def begin_save(folder: Path, token: str) -> None:
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and save() writes a folder. Pass another path.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        leftovers = files_by_token(folder).keys() - {each.token for each in _read_tables(folder).values()}
    except ValueError as error:
        leftovers = set()
        if not (isinstance(error, Damaged) and files_by_token(folder)):  # A run may save over its own damaged one.
            raise ValueError(
                f"{folder} holds no checkpoint that updater.save() may replace: {error}. Pass another folder."
            ) from error
    if leftovers:
        sweep(folder, leftovers)
    (trial := file_of(folder, token, ".abandoned")).touch()
    try:
        os.replace(trial, file_of(folder, token, _DRAFTS[HIDDEN]))
    except FileNotFoundError:
        raise
    except OSError as error:
        reason = f"its file system cannot rename a file ({error.strerror or error}), which a safe save needs"
        raise OSError(error.errno, reason) from error
    file_of(folder, token, _DRAFTS[VISIBLE]).touch()


def has_begun(folder: Path, token: str) -> bool:
    return file_of(folder, token, _DRAFTS[HIDDEN]).exists()


def commit(folder: Path, contents: Contents) -> None:
    data, drafts = sealed(contents), {name: file_of(folder, contents.token, x) for name, x in _DRAFTS.items()}
    for draft in drafts.values():
        with draft.open("r+b") as file:
            file.write(data)
            sync(file)
    for name, draft in drafts.items():
        _sync_names(folder)
        os.replace(draft, folder / name)
    _sync_names(folder)


def sweep(folder: Path, tokens: Collection[str]) -> None:
    """Delete the files of these saves, unless a table names them.

    Their drafts go before the tables are read, so that no other process can commit what is about to be deleted.
    """
    saves = {token: paths for token, paths in files_by_token(folder).items() if token in tokens}
    for token in saves:
        with suppress(FileNotFoundError):
            file_of(folder, token, _DRAFTS[HIDDEN]).rename(file_of(folder, token, ".abandoned"))
        file_of(folder, token, _DRAFTS[VISIBLE]).unlink(missing_ok=True)
    try:
        named = {each.token for each in _read_tables(folder).values()}
    except ValueError:  # Nobody can tell which files a damaged table needs.
        named = set(saves)
    for token, paths in saves.items():
        for path in paths:
            if token not in named and path.suffix != ".abandoned":
                path.unlink(missing_ok=True)
        file_of(folder, token, ".abandoned").unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Delete a checkpoint so that at no moment it looks damaged. Other people's files stay."""
    for token in (tokens := files_by_token(folder)):
        file_of(folder, token, ".abandoned").touch()
    for name in (VISIBLE, HIDDEN):
        (folder / name).unlink(missing_ok=True)
    sweep(folder, tokens)
    if not any(folder.iterdir()):
        folder.rmdir()


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _read_tables(folder: Path) -> dict[str, Contents]:
    tables, parsed = {}, dict[bytes, Contents]()
    for name in (VISIBLE, HIDDEN):  # The reverse of a commit's order.
        if (folder / name).is_file():
            data = (folder / name).read_bytes()
            if data not in parsed:
                parse = unsealed if name == VISIBLE or is_sealed(data) else format_3.read_contents
                parsed[data] = parse(data, name)
            tables[name] = parsed[data]
    return tables


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
