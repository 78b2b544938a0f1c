"""Schedulers: torch's count for themselves, and timm's are told the number of updates."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._base.checks import as_tuple, brief
from .._base.optimizers import State
from .._base.snapshot import optimizers_in
from .tripwire import can_watch

Schedulers = Any
"""One scheduler, a sequence of them, or None. torch's and timm's have no common base."""

_ABSENT = object()


def check_scheduler(name: str, value: object) -> None:
    for scheduler in as_tuple(value):
        steps = hasattr(scheduler, "step") or hasattr(scheduler, "step_update")
        if not steps or isinstance(scheduler, type | Optimizer):
            hint = "Of the pair that timm's create_scheduler returns, pass the first."
            if inspect.isroutine(scheduler):
                hint = "Wrap a function in LambdaLR, which multiplies the optimizer's rate by its answer."
            raise TypeError(
                f"{name}={brief(scheduler)} is not a scheduler. Pass one of torch's or timm's, or a list. {hint}"
            )
        if any("Plateau" in kind.__name__ for kind in type(scheduler).__mro__) or _needs_argument(scheduler):
            raise ValueError(
                f"{name}={type(scheduler).__name__} needs a metric, which the updater does not have. Leave "
                "it out, and call its step() yourself after each evaluation."
            )


def check_not_idle(schedulers: Schedulers, optimizers: Sequence[Optimizer]) -> None:
    """Refuse a scheduler whose steps would change no rate of these optimizers."""
    groups = (
        [group for optimizer in optimizers_in(optimizers) for group in optimizer.param_groups] if schedulers else []
    )
    for scheduler in as_tuple(schedulers):
        own = getattr(getattr(scheduler, "optimizer", None), "param_groups", groups)
        if set(map(id, own)).isdisjoint(map(id, groups)):
            raise ValueError(
                f"scheduler={type(scheduler).__name__} was built on another optimizer. Build it on the updater's."
            )
        if getattr(scheduler, "t_in_epochs", False):
            raise ValueError(
                f"scheduler={type(scheduler).__name__} counts epochs, so updates would not move it. Build it with "
                "t_in_epochs=False (create_scheduler_v2: step_on_epochs=False), or leave it out and call its "
                "step(epoch) yourself."
            )


class Positions:
    """Where torch's schedulers stand. timm's are told the count, so one more call does not move them on."""

    def __init__(self, schedulers: Schedulers) -> None:
        self._counting = [x for x in _nested(schedulers) if hasattr(x, "_last_lr") and hasattr(x, "base_lrs")]
        self.note()

    def note(self) -> None:
        self._before = [(each, each.last_epoch, each._last_lr, each.base_lrs) for each in self._counting]

    def check_not_stepped(self) -> None:
        """A step makes a new list of the last rates. A load brings a new list of the base rates too."""
        for scheduler, count, rates, base_rates in self._before:
            if scheduler.last_epoch > count and scheduler._last_lr is not rates and scheduler.base_lrs is base_rates:
                self._before = []
                raise RuntimeError(
                    f"The loop has stepped the {type(scheduler).__name__} that the updater steps after each real "
                    "update, so its schedule would run too fast. Remove scheduler.step(), or leave scheduler= out."
                )


def _needs_argument(scheduler: Any) -> bool:
    if hasattr(scheduler, "step_update"):
        return False
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return True
    return False


def timm_schedulers(schedulers: Schedulers) -> list[Any]:
    return [each for each in as_tuple(schedulers) if hasattr(each, "step_update")]


def step_schedulers(schedulers: Schedulers, num_updates: int) -> None:
    for scheduler in as_tuple(schedulers):
        if hasattr(scheduler, "step_update"):
            scheduler.step_update(num_updates)
        else:
            scheduler.step()


class TentativeStep(NamedTuple):
    undo: Callable[[], None]
    changed: list[object]
    """The schedulers, and the optimizers if a rate or another of their settings has moved."""


def step_tentatively(schedulers: Schedulers, optimizers: Sequence[Optimizer], count: int) -> TentativeStep | None:
    """Step for an update that may have been skipped.

    With None, nothing has changed and the step has to wait: it has effects that we do not know, or it raises.
    """
    nested = list(_nested(schedulers))
    if not all(map(_has_known_step, nested)):
        return None
    owners = [*optimizers, *(each.optimizer for each in nested)]
    if not all(map(can_watch, (*nested, *owners))):
        return None
    for each in nested:  # Or if the first update is skipped, torch warns of a scheduler that steps too early.
        each.optimizer._opt_called = True
    groups = {id(group): group for owner in owners for group in owner.param_groups}
    settings, states = list(map(_Change, groups.values())), [_Change(vars(each)) for each in nested]

    def undo() -> None:
        for change in (*settings, *states):
            change.undo()

    try:
        step_schedulers(schedulers, count)
        failed = False
    except Exception:  # As `OneCycleLR` does after its last step, which a skipped update would not have reached.
        failed = True
    for change in (*settings, *states):
        change.end()
    if failed:
        undo()
        return None
    return TentativeStep(undo, [*nested, *owners] if any(each.has_moved() for each in settings) else nested)


class _Change:
    """What a step does to a parameter group, or to a scheduler's attributes. What the user sets afterwards stays."""

    def __init__(self, table: State) -> None:
        self._table, self._before = table, dict(table)
        # torch's schedulers write a rate that is a tensor in place.
        self._rate = rate.clone() if isinstance(rate := table.get("lr"), Tensor) else None

    def end(self) -> None:
        self._after = {key: x for key, x in self._table.items() if x is not self._before.get(key, _ABSENT)}
        self._version = None if self._rate is None else self._before["lr"]._version

    def has_moved(self) -> bool:
        """Only a Python number can be compared without a wait."""
        same = (isinstance(x, float) and x == self._before.get(key) for key, x in self._after.items())
        return self._rate is not None or not all(same)

    def undo(self) -> None:
        for key in [key for key, value in self._after.items() if self._table.get(key) is value]:
            if key in self._before:
                self._table[key] = self._before[key]
            else:
                del self._table[key]
        if self._rate is not None and self._before["lr"]._version == self._version:
            self._before["lr"].copy_(self._rate)


def _nested(schedulers: Schedulers) -> Iterator[Any]:
    """Each scheduler, and those inside torch's `SequentialLR` and `ChainedScheduler`."""
    for scheduler in as_tuple(schedulers):
        yield scheduler
        yield from _nested(getattr(scheduler, "_schedulers", None))


def _has_known_step(scheduler: Any) -> bool:
    """torch's and timm's change only their own attributes and the groups. A subclass may supply the formula."""
    step = getattr(scheduler, "step_update", None) or scheduler.step
    return str(getattr(step, "__module__", "")).startswith(("torch.optim.", "timm.scheduler."))
