"""What `apply` returns."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import NamedTuple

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


@dataclass(frozen=True, eq=False)
class StepResult:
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

    _details = Details()

    def metrics(self) -> dict[str, float]:
        """One flat dict for a logger. It reads the tensors, so call it inside `after_step`."""
        lr, names, figures = self._details
        scalars = {field.name: getattr(self, field.name) for field in fields(self)[1:]} | {"lr": lr}
        metrics = {name: float(read(value)) for name, value in scalars.items() if value is not None}
        if figures is not None:
            for kind, row in zip(_PER_PARAMETER, figures.cpu().tolist(), strict=True):
                pairs = zip(names, row, strict=True)
                metrics.update({f"{kind}/{name}": value for name, value in pairs if name is not None})
        return metrics

    def _with(self, details: Details) -> "StepResult":
        vars(self)["_details"] = details
        return self

    def _map_tensors(self, fn: Callable[[Tensor], object]) -> "StepResult":
        values = map_tensors(fn, [getattr(self, field.name) for field in fields(self)])
        return type(self)(*values)._with(map_tensors(fn, self._details))
