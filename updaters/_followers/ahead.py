"""Recording a step while the device still runs the last update, on the guess that it will not be skipped."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._base.checks import as_tuple
from .._base.snapshot import TraceSnapshot
from ..scaler import LossScaler
from .followers import Followers
from .schedulers import Schedulers, SchedulerStep

T = TypeVar("T")

_LIBRARIES = ("torch", "timm", "transformers")


def can_step_ahead(followers: Followers, schedulers: Schedulers) -> bool:
    """Whether an update is pending, and the step that it owes the schedulers would run none of the user's code."""
    if followers.pending is None or followers.pending.scheduler.schedulers is not schedulers:
        return False
    code = [part for each in _nested(schedulers) for part in (type(each), *filter(callable, _attributes(each)))]
    return all(_library_of(each) in _LIBRARIES for each in code)


def step_ahead(
    step: Callable[[], T], changed: object, followers: Followers, schedulers: Schedulers, scaler: LossScaler | None
) -> T:
    """Call `step` as if the pending update were real, and only then wait for its verdict and settle it.

    If it was skipped, all under `changed` is put back, which drops what was recorded, and `step` is called again.
    """
    pending, undo, count = followers.pending, followers.undo, followers.num_updates
    assert pending is not None
    snapshot, right = TraceSnapshot([changed, *map(vars, _nested(schedulers))]), False
    followers.undo, followers.num_updates = [], count + 1
    try:
        with suppress(Exception):  # Unless the guess caused it, it comes again below.
            pending.scheduler.take(count + 1, schedulers)
            outcome = step()
            right = not pending.verdict.get().skipped
    finally:
        next_undo, followers.undo, followers.num_updates = followers.undo, undo, count
        if not right:
            snapshot.restore()
    if not right:
        followers.settle(schedulers, scaler)
        return step()
    pending.scheduler = SchedulerStep(None, ())  # It has been taken.
    followers.settle(schedulers, scaler)
    followers.undo = next_undo
    return outcome


def _nested(schedulers: Schedulers) -> Iterator[object]:
    """Each scheduler, and those inside torch's `SequentialLR` and `ChainedScheduler`."""
    for scheduler in as_tuple(schedulers):
        yield scheduler
        yield from _nested(getattr(scheduler, "_schedulers", None))


def _attributes(scheduler: object) -> list[object]:
    return [item for value in getattr(scheduler, "__dict__", {}).values() for item in as_tuple(value)]


def _library_of(code: object) -> str:
    code = code.func if isinstance(code, partial) else code
    return str(getattr(code, "__module__", None)).partition(".")[0]
