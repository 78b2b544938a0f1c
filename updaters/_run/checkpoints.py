"""Saving and loading a run, as a folder or as a state.

A folder's code is imported when it is first needed, since torch.distributed.checkpoint takes a second to import.
"""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from .._base.checks import brief, check_choice, check_count, check_flag
from .._base.optimizers import State, optimizer_params
from .._base.parts import Part
from .._base.signals import hold_signals
from .._checkpoint import older, state_dict
from .._checkpoint.folder.ranks import AllRanks
from .._checkpoint.options import Options
from .._checkpoint.trained import Trained
from .._checkpoint.transaction import load_parts, refusing
from .._checkpoint.weights import Model, Ties
from .._post_step.schedulers import timm_schedulers
from .._weights.transfer import Entries
from .random_numbers import check_random_state, random_state, set_random_state
from .run import Run


def save(
    run: Run, folder: object, extra: Mapping[str, Any] | None, background: bool, keep: int | None, frozen: bool
) -> "Future[Path] | None":
    from .._checkpoint.folder import files, kept
    from .._checkpoint.folder.save import write_items
    from .._checkpoint.folder.writer import Writer

    def checked_path() -> Path:
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"extra={brief(extra)} is not a dict. Pass one, as in extra={{'epoch': epoch}}.")
        check_flag("background", background)
        check_flag("frozen", frozen)
        if keep is not None:
            check_count("keep", keep)
        path = files.as_path(folder)
        _check_gradients(run, run.ranks.many or run.ranks.stages is not None)
        run.notes.background.wait()
        return path

    def make_tree() -> State:
        parts: Any = folder_parts(run, Entries(run.parameters))
        tree = {key: part.state() for key, part in parts.items()} | {"random": random}
        tree = tree if frozen else parts["trained"].without_frozen(tree)
        return tree | ({} if extra is None else {"extra": dict(extra)})

    run.check_usable()
    _check_thread(run)
    with hold_signals():
        random = random_state(run.device)
        try:
            ranks = AllRanks(run.ranks, run.torch_device, "save")
            root = ranks.run(checked_path)
            ranks.check_alike("save", background=background, keep=keep, frozen=frozen)
            with run.access():
                path = root if keep is None else kept.subfolder(root, ranks.gather(run.post_step.num_updates)[0])
                items = write_items(make_tree, run.parameters, ranks)
                writer = Writer(root, path, keep, ranks, run.notes.damaged)
                run.notes.saved_to_stop |= run.post_step.should_stop
                return writer.write(items, run.notes.background if background else None)
        finally:
            run.device.set_random_state(random["devices"])  # On XLA, each graph that was run has moved the seed.


def load(run: Run, folder: object, strict: bool, options: str | None) -> Any:
    from .._checkpoint.folder import files
    from .._checkpoint.folder.load import opened

    def checked_path() -> Path:
        check_flag("strict", strict)
        if options is not None:
            check_choice("options", options, ("saved", "built"))
        path = files.as_path(folder)
        run.notes.background.wait()
        return path

    def check_random() -> None:
        if checkpoint.random is not None:
            with refusing(checkpoint.subject):
                check_random_state(checkpoint.random, run.device)

    run.check_usable(loads=True)
    with hold_signals():
        ranks = AllRanks(run.ranks, run.torch_device, "load")
        root = ranks.run(checked_path)
        with run.access(loads=True), opened(root, ranks, run.parameters, run.notes.damaged) as checkpoint:
            ranks.run(check_random)
            checkpoint.load.options = options
            parts = folder_parts(run, checkpoint.entries, checkpoint.elsewhere)
            load_parts(parts, checkpoint.load, strict, checkpoint.subject, run.note_load, ranks.run)
        if run.notes.saved_to_stop:  # A request that no save has answered must outlast a rollback.
            run.notes.saved_to_stop = run.stop_requested = False
            run.post_step.forget_stop()
        if checkpoint.random is not None:
            run.device.launch()
            set_random_state(checkpoint.random, run.device)
    return checkpoint.extra


def read_weights(
    folder: str | os.PathLike[str], dtype: torch.dtype | None = None, *, average: int | None = None
) -> dict[str, Any]:
    """What `export_weights` would have given when the folder was saved, in one process and with no model.

    It reads no moments of the optimizer. With `import_weights`, it starts a new run from an old one's weights.
    """
    from .._checkpoint.folder import export

    return export.read_weights(folder, dtype, average)


def folder_parts(run: Run, entries: Entries, elsewhere: frozenset[str] = frozenset()) -> dict[str, Part]:
    """Beside those of a state, the model, which loads first, and what is known of how the run was built."""
    return {
        "model": Model(run.parameters, entries, elsewhere),
        "ties": Ties(entries),
        "trained": Trained(run.notes.ever_trained, run.parameters, entries),
        **run.parts(per_rank=True),
        "options": Options(run.notes.built, run.parameters),
    }


def save_state(run: Run) -> State:
    with run.access():
        run.parameters.placement.require_whole_state("state_dict")
        _check_gradients(run, run.ranks.many)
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
        if run.post_step.num_updates:  # Without any state, nothing shows which of its parameters one has trained.
            stateless = [each for each in run.optimizers if not any(getattr(each, "state", {}).values())]
            run.notes.ever_trained.add(optimizer_params(stateless))
        if num_updates is not None:
            run.post_step.set_count(int(num_updates), run.fields.scheduler)


def _check_gradients(run: Run, many: bool) -> None:
    """Refuse those that a checkpoint would drop."""
    run.accumulator.check_intact()
    if run.accumulator.window.count:
        if many:
            raise RuntimeError("An open window differs between ranks, so it cannot be saved. Call flush() first.")
    elif waiting := [x.param for x in run.parameters.storages if x.param.requires_grad and x.grad is not None]:
        raise RuntimeError(
            f"{run.parameters.name_of(waiting[0])} has a gradient from a backward pass outside the updater, which a "
            "checkpoint would drop. Save after apply_gradients(), or call reset() first if it is not wanted."
        )


def _check_thread(run: Run) -> None:
    if run.notes.thread != threading.get_ident() and run.notes.thread in [each.ident for each in threading.enumerate()]:
        raise RuntimeError(
            "save() was called from another thread than the one that trains, so it could mix two updates. Call "
            "save(folder, background=True) in that one, which writes in a thread of its own."
        )
