"""Counting what became of the updates, and noticing a run that has stopped making them."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.checks import check_count, some_of
from .._base.outcome import Outcome
from .._base.parts import Commit, Load
from .._base.scalars import Scalar, finite, read
from .._base.tensors import local
from .._base.warnings import Warner
from .._gradients.window import History
from .._ranks.ranks import Ranks
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from ..progress import KEPT_INCIDENTS, Incident, NonFiniteError, Report
from ..scaler import LossScaler
from ..spikes import MAX_VETOES


@dataclass(slots=True)
class Evidence:
    """Small tensors that say where an update went wrong. They stay on the device until someone asks."""

    last_call: int
    history: History
    norms: list[tuple[list[WeightStorage], Tensor]]
    culprit: Scalar
    """The position of a parameter that may be bad on another rank alone, or -1."""
    vetoes: Sequence[tuple[str, Tensor]] = ()


class Monitor:
    def __init__(self, parameters: Parameters, ranks: Ranks, warner: Warner) -> None:
        self._parameters, self._ranks, self._warner = parameters, ranks, warner
        self._totals = dict.fromkeys(("updates", "skipped", "nonfinite", "clipped"), 0)
        self._incidents: deque[tuple[str, Evidence]] = deque(maxlen=KEPT_INCIDENTS)
        self._recent: deque[str | None] = deque(maxlen=100)  # For each update, why it was skipped.
        self.streak = 0
        """Non-finite updates since the last real one."""
        self._first_bad: tuple[str, Evidence] | None = None  # Of the streak, unless that began before a resume.
        self.stuck: tuple[int, str, Evidence] | None = None
        """A streak that reached `max_skips`. Every rank has to raise the error in the same call."""

    def record(self, outcome: Outcome, evidence: Evidence, scaler: LossScaler | None, max_skips: int | None) -> None:
        """Take in an outcome that has reached the host."""
        totals, bad = self._totals, bool(outcome.nonfinite or not finite(outcome.norm))
        totals["skipped" if outcome.skipped else "updates"] += 1
        totals["nonfinite"] += bad
        cause = "empty" if outcome.empty else "veto" if not bad else "gradient" if finite(outcome.loss) else "loss"
        if outcome.skipped or bad:
            self._incidents.append((cause, evidence))
        if not outcome.skipped:
            totals["clipped"] += bool(outcome.clip_norm > outcome.clip_limit)
            self.streak = 0
            self._recent.append(None)
            return
        if outcome.spikes_persist:
            self._warner.once(
                "spikes persist",
                f"SkipSpikes has vetoed {MAX_VETOES} updates in a row, and now takes their gradient norm for the usual "
                "one. The weights may be damaged: if the loss does not recover, go back to an earlier checkpoint.",
            )
        if outcome.nonfinite:
            self._first_bad = self._first_bad if self.streak else (cause, evidence)
            self.streak += 1
            if max_skips is not None and self.streak >= max_skips:
                self.stuck, self.streak = (self.streak, cause, evidence), 0
        dynamic = scaler if scaler and scaler.dynamic else None
        if dynamic and outcome.nonfinite and (cause != "loss" or dynamic.backoff_on_bad_loss):
            self._warn_of_scale(dynamic)
        # A scaler finds its first scale by overflowing, which is healthy for as long as it can go lower.
        if not (dynamic and cause == "gradient" and not totals["updates"] and dynamic.get_scale() > dynamic.min_scale):
            self._recent.append(cause)
            self._warn_of_skips()

    def report(self) -> Report:
        return Report(**self._totals, incidents=[self._incident(*each) for each in self._incidents])

    def state(self) -> int:
        return self.streak

    def check(self, saved: int | None, load: Load) -> Commit:
        check_count("nonfinite_streak", streak := saved or 0, least=0)
        return lambda: vars(self).update(streak=streak, stuck=None)

    def raise_if_stuck(self) -> None:
        if self.stuck is None:
            return
        (streak, cause, evidence), self.stuck = self.stuck, None
        which = some_of(self._affected(evidence), 5) or "parameters on another rank"
        if cause == "loss":
            advice = "The loss itself was not finite, so check the data, the forward pass and the learning rate."
        elif cause == "empty":
            advice = "Every micro-batch of its window had a weight of 0, so check the data and the labels' mask."
        else:
            advice = "The loss itself was finite, so look at the backward pass: torch.autograd.detect_anomaly() helps."
        if cause != "gradient":
            advice += " A masked mean of no tokens is NaN, so divide by mask.sum().clamp(min=1)."
        if self._ranks.largest(float(any(map(_has_nonfinite, self._parameters.model.parameters())))):
            advice += " But first, the weights are not finite: go back to a checkpoint from before they went bad."
        if self._first_bad is not None:
            advice += f" The first of them was at call {self._incident(*self._first_bad).call}."
        error = NonFiniteError(
            f"{streak} updates in a row were skipped for inf or NaN. In the last one, the gradients of {which} were "
            f"not finite. {advice}"
        )
        error.report = self.report()
        raise error

    def _incident(self, cause: str, evidence: Evidence) -> Incident:
        if cause == "loss":  # One with a weight of 0 is often harmless, so it is named only if no other is to blame.
            calls = [call for call, total, _ in evidence.history if not finite(read(total))]
            calls = calls or [call for call, _, trace in evidence.history if not finite(read(trace))]
            return Incident(cause, calls[0] if calls else evidence.last_call, None)
        names = self._affected(evidence) if cause == "gradient" else []
        vetoes = (name for name, answer in evidence.vetoes if cause == "veto" and read(answer))
        return Incident(cause, evidence.last_call, names[0] if names else None, next(vetoes, None))

    def _affected(self, evidence: Evidence) -> list[str]:
        """The parameters whose gradients were not finite, from the loss backward."""
        self._parameters.name_storages(again=False)
        culprit = read(evidence.culprit)
        storages = {storage for storage in self._parameters.storages if storage.position == culprit}
        for owners, norms in evidence.norms:
            storages.update(
                storage for storage, norm in zip(owners, norms.cpu().tolist(), strict=False) if not finite(norm)
            )
        return [storage.name for storage in sorted(storages, key=lambda storage: -storage.position)]

    def _warn_of_skips(self) -> None:
        causes = Counter(filter(None, self._recent))
        if causes.total() >= 20:
            self._warner.once(
                "many skips",
                f"{causes.total()} of the last {len(self._recent)} updates were skipped, most with the cause "
                f"{causes.most_common(1)[0][0]!r}. print(updater.report()) shows the calls, and what to check.",
            )

    def _warn_of_scale(self, scaler: LossScaler) -> None:
        if "low scale" in self._warner.given or scaler.get_scale() >= min(1, scaler.init_scale):
            return
        causes = [cause for cause, _ in self._incidents]
        if scaler.backoff_on_bad_loss and (causes[-1] == "loss" or causes.count("loss") > causes.count("gradient")):
            advice = (
                "Losses that were not finite drove it there, and no scale helps with those. Find their batches with "
                "print(updater.report()), and leave backoff_on_bad_loss False."
            )
        else:
            advice = (
                "Gradients are not finite even without scaling. print(updater.report()) names the parameter next to "
                "the fault. If its gradient is only too large for float16, use bfloat16."
            )
        self._warner.once("low scale", f"The loss scale has fallen below 1, where small gradients underflow. {advice}")


def _has_nonfinite(weight: Tensor) -> bool:
    """Quantised weights are passed over, since few operators work on them."""
    values = local(weight.detach())
    plain = type(values) is Tensor and values.layout is torch.strided and values.itemsize > 1 and not values.is_meta
    return plain and not values.cpu().isfinite().all()
