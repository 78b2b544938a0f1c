"""Schedulers: torch's count for themselves, and timm's are told the number of updates."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from .._base.checks import as_tuple, brief
from .._base.warnings import warn

Schedulers = Any
"""One scheduler, a sequence of them, or None. torch's and timm's have no common base."""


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


def warn_if_idle(schedulers: Schedulers, optimizers: Sequence[Optimizer]) -> None:
    """Warn of a scheduler whose steps would change no rate of these optimizers."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for scheduler in as_tuple(schedulers):
        own = getattr(getattr(scheduler, "optimizer", None), "param_groups", groups)
        if set(map(id, own)).isdisjoint(map(id, groups)):
            problem = "was built on another optimizer. Build it on the updater's."
        elif getattr(scheduler, "t_in_epochs", False):
            problem = (
                "counts epochs, so updates do not move it. Build it with t_in_epochs=False (create_scheduler_v2: "
                "step_on_epochs=False), or leave it out and call its step(epoch) yourself."
            )
        else:
            continue
        warn(f"scheduler={type(scheduler).__name__} {problem}")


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


class SchedulerStep:
    """The step that schedulers owe for an update. On a deferring class they can be replaced before it is taken."""

    def __init__(self, schedulers: Schedulers, optimizers: Sequence[Optimizer]) -> None:
        self.schedulers = schedulers
        self._before = [(each, list(map(dict, each.param_groups))) for each in optimizers if schedulers is not None]

    def take(self, num_updates: int, current: object) -> None:
        """If `current` has replaced the schedulers, the groups and settings that came with it are left alone."""
        if current is self.schedulers:
            self._step(num_updates)
            return
        added, edits = [], []
        for optimizer, before in self._before:
            groups = optimizer.param_groups
            added.append((groups, groups[len(before) :]))
            del groups[len(before) :]
            for group, old in zip(groups, before, strict=False):
                edits.append((group, {key: value for key, value in group.items() if _differs(value, old.get(key))}))
        try:
            self._step(num_updates)
        finally:
            for group, edit in edits:
                group.update(edit)
            for groups, new in added:
                groups.extend(new)

    def _step(self, num_updates: int) -> None:
        for scheduler in as_tuple(self.schedulers):
            if hasattr(scheduler, "step_update"):
                scheduler.step_update(num_updates)
            else:
                scheduler.step()


def _differs(new: object, old: object) -> bool:
    return new != old if isinstance(new, float) else new is not old
