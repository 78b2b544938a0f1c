"""What an updater says of its run: the report, and the error that ends a hopeless one."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

KEPT_INCIDENTS = 20

_MEANINGS = {
    "loss": "The loss was not finite. Check that call's batch, then the forward pass and the learning rate.\n"
    "  A masked mean of no tokens is NaN even with weight=0, so divide by mask.sum().clamp(min=1).",
    "gradient": "The loss was finite, and a gradient was not. Look at the named parameter's layer and at what\n"
    "  follows it in the forward pass. With a loss scaler, a few such overflows are normal.",
    "veto": "A transform vetoed the update by returning a true value. It should return None to let an update pass.\n"
    "  One that vetoed on another rank alone is not named.",
    "empty": "Every micro-batch of the window had a weight of 0.",
}


@dataclass(frozen=True)
class Incident:
    """An update that was skipped or not finite."""

    cause: str
    """One of "loss", "gradient", "veto" or "empty"."""
    call: int
    """Counting from 0 on this rank: the first call whose loss was not finite, or else the window's last."""
    parameter: str | None
    """For "gradient", the affected parameter nearest the loss."""
    transform: str | None = None
    """For "veto", the name of the first transform that vetoed on this rank."""


@dataclass(frozen=True)
class Report:
    """What one updater object has done. Print it."""

    updates: int
    """Real ones."""
    skipped: int
    nonfinite: int
    clipped: int
    """Real updates that the norm clip changed."""
    incidents: list[Incident]
    """The last 20, oldest first."""

    def __str__(self) -> str:
        totals = (
            f"updates: {self.updates} ({self.clipped} clipped), skipped: {self.skipped}, not finite: {self.nonfinite}"
        )
        if not self.incidents:
            return totals
        calls = defaultdict(list)
        for each in self.incidents:
            calls[each.cause, each.parameter or each.transform or "-"].append(each.call)
        heading = "calls" if len(self.incidents) < KEPT_INCIDENTS else f"calls (of the last {KEPT_INCIDENTS} incidents)"
        source = "parameter or transform" if any(each.transform for each in self.incidents) else "parameter"
        rows = [("cause", source, heading), *((*key, _as_ranges(each)) for key, each in calls.items())]
        width = max(len(parameter) for _, parameter, _ in rows)
        table = [f"{cause:<8}  {parameter:<{width}}  {where}" for cause, parameter, where in rows]
        advice = [f"{cause}: {_MEANINGS[cause]}" for cause in dict.fromkeys(cause for cause, _ in calls)]
        return "\n".join([totals, "", *table, "", *advice])


def _as_ranges(numbers: list[int]) -> str:
    """As in "3, 7-12, 40, 41"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs)


class NonFiniteError(FloatingPointError):
    """Raised after `max_skips` non-finite updates in a row. The weights are those of the last good one."""

    report: Report | None = None
