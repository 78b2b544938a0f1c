"""Taking the precise weights and the averages out of a run, and putting others in."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_callable, check_flag
from .._base.contexts import no_grad_no_autocast
from .._base.signals import hold_signals
from .._weights import transfer
from .run import Run

_AVERAGED = "The model holds an average. Leave averaged() first."


def export_weights(run: Run, dtype: torch.dtype | None, average: int | None, rank0_only: bool) -> dict[str, Any]:
    check_flag("rank0_only", rank0_only)
    with run.access() if run.shown_average is None else _inside_averaged(run):
        index = run.shown_average if average is None else average
        values = {} if index is None else run.averages.started(index)
        return transfer.export_weights(run.parameters, dtype, values, keep=not rank0_only or run.ranks.is_first())


@contextmanager
def _inside_averaged(run: Run) -> Iterator[None]:
    """`averaged` has settled the run, so only the block's own forward passes have to be undone."""
    with hold_signals(), no_grad_no_autocast(run.torch_device):
        run.reducer.reshard()
        yield


def import_weights(run: Run, state: Mapping[str, Any], strict: bool) -> Any:
    check_flag("strict", strict)
    with run.access(closed_for="import_weights"):
        collective = run.parameters.sharded or run.parameters.placement.has_owners
        with run.ranks.failing_together(collective, "import_weights"):
            loading = transfer.Import(run.parameters, state, strict)
        loading.commit()
        run.stats.note_load()
    run.device.end_call(run.post_step, None)
    return loading.unmatched


def edit_weights(run: Run, fn: Callable[[str, Tensor], object]) -> None:
    check_callable("fn", fn)
    with run.access(closed_for="edit_weights", settles=False):
        transfer.edit_weights(run.parameters, partial(run.post_step.call_user, fn))


def sync_weights(run: Run) -> None:
    with run.access(settles=False):
        run.parameters.placement.send_weights(run.parameters.storages)


@contextmanager
def averaged(run: Run, index: int) -> Iterator[None]:
    with run.access():
        average = run.averages.started(index)
    run.post_step.deferred.run()
    with ExitStack() as stack:
        stack.callback(setattr, run, "refusal", None)
        run.refusal = _AVERAGED  # From before the first weight changes, since a signal's handler may save at any time.
        stack.callback(run.device.end_call, run.post_step, None)
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(transfer.temporary_weights(run.parameters, average, run.torch_device))
        stack.enter_context(run.reducer.evaluation())
        stack.callback(run.reducer.reshard)
        stack.callback(setattr, run, "shown_average", None)
        run.shown_average = index
        yield
