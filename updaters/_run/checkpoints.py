"""Saving and loading a run, as a folder or as a state."""

from collections.abc import Mapping
from typing import Any

from .._base.checks import brief, check_count, check_flag
from .._base.optimizers import State
from .._base.warnings import warn
from .._checkpoint import older, state_dict
from .._checkpoint.folder.ranks import AllRanks
from .._checkpoint.transaction import load_parts, refusing
from .._post_step.schedulers import timm_schedulers
from .run import Run


def save(run: Run, folder: object, extra: Mapping[str, Any] | None) -> None:
    from .._checkpoint.folder.save import save_folder

    with run.access():
        save_folder(run.parts(per_rank=True), run.accumulator, AllRanks(run.ranks, run.torch_device), folder, extra)


def load(run: Run, folder: object, strict: bool) -> Any:
    from .._checkpoint.folder.load import load_folder

    with run.access(loads=True):
        ranks = AllRanks(run.ranks, run.torch_device)
        return load_folder(run.parts(per_rank=True), run.parameters, ranks, folder, strict, run.note_load)


def save_state(run: Run) -> State:
    run.accumulator.check_intact()
    with run.access():
        run.parameters.placement.require_whole_state("state_dict")
        if run.accumulator.window.count and run.ranks.many:
            warn("The open window differs between ranks, and is left out of the state. Call flush() before saving.")
        return state_dict.write(run.parts(per_rank=False), several=isinstance(run.fields.optimizer, list | tuple))


def load_state(run: Run, state: Mapping[str, Any], strict: bool, num_updates: int | None) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state={brief(state)} is not a mapping. Pass what state_dict() or torch.load() gave.")
    check_flag("strict", strict)
    optimizers, scaler, own = older.sections(state)
    if num_updates is not None:
        check_count("num_updates", num_updates, least=0)
    elif own is None and (timm_schedulers(run.fields.scheduler) or hasattr(run.fields.ema, "update")):
        raise ValueError(
            "state holds no count of updates, which timm's scheduler and EMA need. Pass num_updates=, for "
            "example the finished epochs times the updates per epoch."
        )
    with run.access(loads=True):
        with refusing("state"):
            loading = state_dict.read(optimizers, scaler, own, run.parameters)
        load_parts(run.parts(per_rank=False), loading, strict, "state", run.note_load)
        if num_updates is not None:
            run.post_step.set_count(int(num_updates), run.fields.scheduler)
