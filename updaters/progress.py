"""What an updater says of its run: the report, and the error that ends a hopeless one."""

from dataclasses import dataclass

_MEANINGS = {
    "loss": "the loss was not finite. Check that call's batch, then the forward pass and the learning rate.",
    "gradient": "the loss was finite and a gradient was not. Look between the named parameter and the loss. "
    "With a loss scaler, a few such overflows are normal.",
    "veto": "a transform vetoed the update.",
    "empty": "every micro-batch of the window had a weight of 0.",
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
        lines = [
            f"{self.updates} updates ({self.clipped} clipped), {self.skipped} skipped, {self.nonfinite} not finite"
        ]
        if self.incidents:
            rows = [("call", "cause", "parameter"), *((x.call, x.cause, x.parameter or "") for x in self.incidents)]
            lines += ["", *(f"{call:>8}  {cause:<8}  {parameter}".rstrip() for call, cause, parameter in rows), ""]
            lines += [f"{cause}: {_MEANINGS[cause]}" for cause in dict.fromkeys(x.cause for x in self.incidents)]
        return "\n".join(lines)


class NonFiniteError(FloatingPointError):
    """Raised after `max_skips` non-finite updates in a row. The weights are those of the last good one."""

    report: Report | None = None
