"""The host's side of an update, which has to wait until its outcome is known."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._base.contexts import no_grad_no_autocast
from .._base.outcome import Later, Outcome
from .._base.signals import hold_signals
from .._health.monitor import Evidence, Monitor
from .._ranks.reducer import Reducer
from ..scaler import LossScaler
from .ema import EmaStep
from .schedulers import Schedulers, SchedulerStep, timm_schedulers


@dataclass(slots=True)
class Pending:
    """An update that was launched, and may turn out to be skipped."""

    outcome: Later[Outcome]
    evidence: Evidence
    scheduler: SchedulerStep
    ema: EmaStep | None
    scaler: LossScaler | None
    max_skips: int | None


class PostStep:
    """The count, the schedulers and the EMA. If the host runs ahead, they are one update behind until `finish`."""

    def __init__(self, monitor: Monitor, reducer: Reducer, device: torch.device, schedulers: Schedulers) -> None:
        self.monitor, self._reducer, self._device, self.schedulers = monitor, reducer, device, schedulers
        self.num_updates = 0
        self.pending: Pending | None = None
        self.undo: list[Callable[[], None]] = []
        """What to take back on the host, if the pending update turns out to have been skipped."""
        self.waiting_ema: EmaStep | None = None
        """The step of a real update that the EMA has not taken yet."""

    def apply_outcome(self) -> None:
        """Count the pending update, and step the schedulers. This is no collective."""
        if (pending := self.pending) is None:
            return
        with hold_signals(), no_grad_no_autocast(self._device):
            outcome = pending.outcome.get()  # The host waits, but for this update alone.
            self.pending, undo, self.undo = None, self.undo, []
            if outcome.skipped:
                for action in undo:
                    action()
            else:
                self.num_updates += 1
                self.waiting_ema = pending.ema
            self.monitor.record(outcome, pending.evidence, pending.scaler, pending.max_skips)
            if not outcome.skipped:
                pending.scheduler.take(self.num_updates, self.schedulers)

    def finish(self) -> None:
        """Apply the outcome, and move the EMA too. That may change what FSDP2 gathers, so all ranks must do it."""
        self.apply_outcome()
        if self.waiting_ema is not None:
            with hold_signals(), no_grad_no_autocast(self._device):
                ema, self.waiting_ema = self.waiting_ema, None
                self._reducer.reshard()
                ema.take(self.num_updates)

    def set_count(self, count: int) -> None:
        with hold_signals():
            self.finish()
            self.num_updates = count
            for scheduler in timm_schedulers(self.schedulers):
                scheduler.step_update(count)
