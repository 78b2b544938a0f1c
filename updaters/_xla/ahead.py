"""Recording a step while the device still runs the last update, on the guess that it will not be skipped."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from .._base.checks import as_tuple
from .._base.snapshot import TraceSnapshot
from .._post_step.post_step import PostStep
from .._post_step.schedulers import Schedulers, SchedulerStep

_LIBRARIES = ("torch", "timm", "transformers")


def can_step_ahead(post_step: PostStep) -> bool:
    """Whether an update is pending, and its step of the schedulers would run none of the user's code."""
    schedulers = post_step.schedulers
    if post_step.pending is None or post_step.pending.scheduler.schedulers is not schedulers:
        return False
    code = [part for each in _nested(schedulers) for part in (type(each), *filter(callable, _attributes(each)))]
    return all(_library_of(each) in _LIBRARIES for each in code)


def step_ahead(step: Callable[[], None], changed: object, post_step: PostStep) -> None:
    """Call `step` as if the pending update were real, and only then wait for its outcome and apply that.

    If it was skipped, all under `changed` is put back, which drops what was recorded, and `step` is called again.
    """
    pending, undo, schedulers = post_step.pending, post_step.undo, post_step.schedulers
    assert pending is not None
    snapshot, right = TraceSnapshot([changed, *map(vars, _nested(schedulers))]), False
    post_step.undo = []
    try:
        with suppress(Exception):  # Unless the guess caused it, it comes again below.
            pending.scheduler.take(post_step.num_updates + 1, schedulers)
            step()
            right = not pending.outcome.get().skipped
    finally:
        next_undo, post_step.undo = post_step.undo, undo
        if not right:
            snapshot.restore()
    if right:
        pending.scheduler = SchedulerStep(None, ())  # It has been taken.
        post_step.apply_outcome()
        post_step.undo = next_undo
    else:
        post_step.apply_outcome()
        step()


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
