"""The host's side of an update, which has to wait until the verdict is known."""

from dataclasses import dataclass

from .._base.verdict import Later, Verdict
from .._health.monitor import Evidence, Monitor
from .._step.undoing import Undo
from .._weights.weights import Weights
from ..scaler import LossScaler
from .ema import Ema, EmaStep, TimmEmaStep, TimmPairs, is_timms_own
from .schedulers import Schedulers, SchedulerStep, told_the_count


@dataclass(slots=True)
class Pending:
    """An update that was launched, and may turn out to be skipped."""

    verdict: Later[Verdict]
    evidence: Evidence
    scheduler: SchedulerStep
    ema: EmaStep | None
    max_skips: int | None


class Followers:
    """On a deferring class these are one update behind until `settle`."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.num_updates = 0
        self.pending: Pending | None = None
        self.undo: Undo = []
        """For the pending update."""
        self.owed_ema: EmaStep | None = None
        """For a real update. It may change what FSDP2 gathers, so it is not part of `settle`."""
        self._pairs: TimmPairs | None = None

    def next_ema_step(self, ema: Ema, weights: Weights) -> EmaStep | None:
        if ema is None or not is_timms_own(ema):
            self._pairs = None
            return None if ema is None else EmaStep(ema, weights, self.num_updates + 1)
        if self._pairs is None or not self._pairs.still_hold(ema):
            self._pairs = TimmPairs(ema, weights.model)
        if not self._pairs.usable:
            return EmaStep(ema, weights, self.num_updates + 1)
        return TimmEmaStep(ema, weights, self.num_updates + 1, self._pairs)

    def settle(self, schedulers: Schedulers, scaler: LossScaler | None) -> None:
        """One rank may do this alone."""
        if (pending := self.pending) is None:
            return
        verdict = pending.verdict.get()  # The host waits, but for this update alone.
        self.pending, undo, self.undo = None, self.undo, []
        if verdict.skipped:
            for action in undo:
                action()
        else:
            self.num_updates += 1
            self.owed_ema = pending.ema
        self.monitor.record(verdict, pending.evidence, scaler, pending.max_skips)
        if not verdict.skipped:
            pending.scheduler.take(self.num_updates, schedulers)

    def set_count(self, count: int, schedulers: Schedulers) -> None:
        self.num_updates = count
        for scheduler in told_the_count(schedulers):
            scheduler.step_update(count)
