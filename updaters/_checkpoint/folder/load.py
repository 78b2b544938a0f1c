"""Loading a folder: its index becomes a state for the one loader, and the ranks agree before and after the commit."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ..._base.checks import check_flag
from ..._base.warnings import warn
from ..._weights.transfer import Entries
from ..load import Load, refusing
from ..parts import Parts
from .files import as_path, read_metadata
from .reader import Reader
from .saved_run import SavedRun
from .team import Team


def load_folder(
    parts: Parts, team: Team, folder: object, strict: bool, halfway: Callable[[bool], None]
) -> dict[str, Any] | None:
    """`halfway` gets True before the part that cannot be taken back, and False once all ranks are through it."""
    team.run(lambda: check_flag("strict", strict))
    path = team.run(lambda: as_path(folder))
    with ExitStack() as closing:
        reader = _open(path, team, closing)
        entries = Entries(parts.parameters)
        all_keys = set().union(*team.gather(list(entries.values))) if team.stages > reader.stages else set()

        def check() -> tuple[SavedRun, Load]:
            with refusing(f"The checkpoint in {path}"):
                run = SavedRun(parts, team, reader, entries, all_keys)
                loading = Load(parts, run.optimizers, run.scaler, run.own, strict, run.source, run.mismatches)
                run.try_model(undo)
                loading.load_what_may_refuse(undo)
            return run, loading

        def commit() -> None:
            try:
                run.load_model()
                loading.commit(None)
            except Exception as error:
                raise RuntimeError(
                    f"The checkpoint in {path} was loaded only in part: {str(error).rstrip('.')}. The updater will not "
                    "train until a load succeeds. Try again, or load an earlier checkpoint."
                ) from error

        with ExitStack() as undo:
            run, loading = team.run(check)
            undo.pop_all()
        halfway(True)
        team.run(commit)
        halfway(False)
    torch.clear_autocast_cache()
    loading.give_warnings()
    if run.extras_differ and (reader.stages, reader.ranks) != (team.stages, team.ranks):
        warn(
            f"The run was saved on {reader.stages * reader.ranks} ranks, whose extra differed, and now has "
            f"{team.stages * team.ranks}. Each rank gets its own, or rank 0's. Check what depends on the number of "
            "ranks, such as a loader's position or a random seed."
        )
    return run.extra


def _open(folder: Path, team: Team, closing: ExitStack) -> Reader:
    def open_mine() -> Reader | None:
        try:
            metadata = read_metadata(folder)
            return None if metadata is None else Reader(folder, metadata, closing)
        except (ValueError, FileNotFoundError) as error:  # The second would say that there is no checkpoint.
            raise ValueError(f"The checkpoint in {folder} cannot be loaded: {error}.") from error

    reader = team.run(open_mine)
    if len(set(team.gather(reader and reader.token))) > 1:
        raise ValueError(f"The ranks do not see the same checkpoint in {folder}. Pass a folder that all of them share.")
    if reader is None:
        raise FileNotFoundError(f"No save was ever completed in {folder}. Pass the folder that updater.save() got.")
    return reader
