"""The host's side of an update, which is complete only once the update's outcome is known."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.checks import check_count
from .._base.contexts import no_grad_no_autocast
from .._base.outcome import Later, Outcome
from .._base.parts import Commit, Load
from .._base.scalars import Flag
from .._base.signals import hold_signals
from .._base.snapshot import optimizers_in
from .._health.monitor import Evidence, Monitor
from ..scaler import LossScaler
from .deferred import DeferredCalls
from .schedulers import Positions, Schedulers, step_schedulers, step_tentatively, timm_schedulers
from .tripwire import Tripwire


@dataclass(slots=True)
class Pending:
    """An update that was launched, and may turn out to be skipped."""

    outcome: Later[Outcome]
    evidence: Evidence
    undo: list[Callable[[], None]]
    scaler: LossScaler | None
    max_skips: int | None
    waiting: Schedulers = None
    """Those that step only once the outcome is known."""
    tripwire: Tripwire | None = None
    """On those that have stepped already, and on their optimizers."""


class PostStep:
    """If the host runs ahead, it goes on as if the last update were real, and `settle` takes that back if need be."""

    def __init__(self, monitor: Monitor, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self.monitor, self._optimizers, self._device = monitor, optimizers, device
        self._with_inner_ones = optimizers_in(optimizers)
        self.deferred = DeferredCalls()
        self.num_updates = 0
        """The real updates before the pending one."""
        self.pending: Pending | None = None
        self.positions = Positions(None)
        """Those of the schedulers, as the last update left them."""
        self.should_stop = self._stop_has_arrived = False
        self._is_ahead = False
        self._hooks: list[weakref.finalize] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_is_ahead": False, "_hooks": []}  # A copy of an optimizer has no hooks.

    def follow(self, pending: Pending, skip: Flag, schedulers: Schedulers) -> None:
        """Take in an update that has just been launched, and step the schedulers without a wait if that can be done."""
        self.pending, pending.waiting = pending, schedulers
        # Ranks may settle at different times, so a stop that is still on the device counts from the next update on.
        stop = pending.outcome.peek().stop
        self.should_stop = self._stop_has_arrived or (not isinstance(stop, Tensor) and bool(stop))
        if isinstance(skip, Tensor) and schedulers is not None:
            pending.waiting = None
            if (step := step_tentatively(schedulers, self._with_inner_ones, self.num_updates + 1)) is None:
                pending.waiting = schedulers
            elif self.pending is pending:
                pending.undo.append(step.undo)
                pending.tripwire = Tripwire(step.changed, self.true_count)
            elif pending.outcome.get().skipped:  # A scheduler has asked for the count.
                step.undo()
        elif skip is False:
            pending.waiting = None
            step_schedulers(schedulers, self.num_updates + 1)
        if schedulers is not None:
            self.positions = Positions(schedulers)
        if pending.undo and not self._hooks:
            self._settle_before_state_dict()

    @property
    def keeps_schedulers_waiting(self) -> bool:
        return self.pending is not None and self.pending.waiting is not None

    @contextmanager
    def ahead(self) -> Iterator[None]:
        """In this block the updater goes on as if the last update were real. After it, the user's code has to wait."""
        was_ahead, self._is_ahead = self._is_ahead, True
        self._disarm()
        try:
            yield
        finally:
            self._is_ahead = was_ahead
            if not was_ahead:
                self._arm()

    def call_user(self, fn: Callable[..., object], *args: object) -> object:
        """From inside `ahead`."""
        self._arm()
        try:
            return fn(*args)
        finally:
            self._disarm()

    def settle(self) -> None:
        """Count the pending update, or take it back. The host waits, but for that update alone. It is no collective."""
        if (pending := self.pending) is None:
            return
        with hold_signals(), no_grad_no_autocast(self._device):
            outcome = pending.outcome.get()
            self._disarm()
            self.pending = None
            self._stop_has_arrived |= bool(outcome.stop)
            if outcome.skipped:
                for undo in reversed(pending.undo):
                    undo()
                self.positions.note()
            else:
                self.num_updates += 1
            self.monitor.record(outcome, pending.evidence, pending.scaler, pending.max_skips)
            if not outcome.skipped and pending.waiting is not None:
                step_schedulers(pending.waiting, self.num_updates)
                self.positions = Positions(pending.waiting)

    def true_count(self) -> int:
        """A deferred call belongs to an earlier update than the pending one, so it does not wait for that."""
        if not self.deferred.running:
            self.settle()
        return self.num_updates

    def forget_stop(self) -> None:
        self.should_stop = self._stop_has_arrived = False

    def set_count(self, count: int, schedulers: Schedulers) -> None:
        self.num_updates = count
        step_schedulers(timm_schedulers(schedulers), count)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop()()

    def state(self) -> int:
        return self.num_updates

    def check(self, saved: int | None, load: Load) -> Commit:
        check_count("num_updates", count := saved or 0, least=0)
        return lambda: vars(self).update(num_updates=count, positions=Positions(None))

    def _arm(self) -> None:
        if self.pending is not None and self.pending.tripwire is not None:
            self.pending.tripwire.arm()

    def _disarm(self) -> None:
        if self.pending is not None and self.pending.tripwire is not None:
            self.pending.tripwire.disarm()

    def _settle_before_state_dict(self) -> None:
        for optimizer in self._optimizers:
            if hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
                hook = optimizer.register_state_dict_pre_hook(partial(_settle, weakref.ref(self)), prepend=True)
                self._hooks.append(weakref.finalize(self, hook.remove))


def _settle(reference: "weakref.ref[PostStep]", _: Optimizer) -> None:
    if (post_step := reference()) is not None:
        post_step.settle()
