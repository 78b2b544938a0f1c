"""What `apply` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ._base.scalars import Scalar, read
from ._base.tensors import map_tensors

_PER_PARAMETER = ("grad_norm", "weight_norm", "update_ratio")


class Details(NamedTuple):
    """What `metrics()` has beyond the fields."""

    lr: Scalar | None = None
    names: tuple[str | None, ...] = ()
    """Of the trained parameters. None stands for one that had no gradient."""
    figures: Tensor | None = None
    """A row for each of `_PER_PARAMETER`, and a column for each of `names`."""


class _WithDetails:
    __slots__ = ("_details",)  # Neither a field nor in `vars()`, since programs unpack both.


@dataclass(frozen=True, eq=False)
class StepResult(_WithDetails):
    """Detached 0-dim tensors that stay on the device until they are read. Later calls never change them."""

    accumulated: bool
    """True if the call only added to the gradients."""

    loss: Tensor
    """Unscaled. At an update it is the window's sum or mean, which spans the ranks only with `weight`."""

    loss_scale: Tensor
    """The scale that this call used; 1 without a scaler."""

    grad_norm: Tensor | None = None
    """Of all trained parameters, unscaled, before transforms and clipping. None if nothing needed it."""

    skipped: Tensor | None = None
    """Whether there was no update. None while accumulating."""

    nonfinite: Tensor | None = None
    """Whether inf or NaN was the reason. None while accumulating."""

    def metrics(self) -> dict[str, float]:
        """One flat dict for a logger. It reads the tensors, so call it inside `after_step`."""
        details = _details_of(self)
        scalars = {**vars(self), "accumulated": None, "lr": details.lr}
        metrics = {name: float(read(value)) for name, value in scalars.items() if value is not None}
        if details.figures is not None:
            for kind, row in zip(_PER_PARAMETER, details.figures.cpu().tolist(), strict=True):
                pairs = zip(details.names, row, strict=True)
                metrics.update({f"{kind}/{name}": value for name, value in pairs if name is not None})
        return metrics

    def _map_tensors(self, fn: Callable[[Tensor], object]) -> "StepResult":
        return with_details(type(self)(**map_tensors(fn, vars(self))), map_tensors(fn, _details_of(self)))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_details": tuple(_details_of(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with_details(self, Details(*state.pop("_details", ())))
        vars(self).update(state)


def with_details(result: StepResult, details: Details) -> StepResult:
    object.__setattr__(result, "_details", details)
    return result


def _details_of(result: StepResult) -> Details:
    return getattr(result, "_details", Details())
