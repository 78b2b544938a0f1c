"""One update on its way down the pipeline."""

import math
from dataclasses import dataclass

from torch import Tensor

from .._base.scalars import Flag, Scalar, either
from .._base.verdict import Verdict
from .scaled import ScaledGradients


@dataclass(slots=True)
class Update:
    grads: ScaledGradients
    loss: Tensor
    pooled_loss: Scalar
    """Finite if the loss was finite on every rank."""
    loss_scale: Scalar
    order: float
    first_norm: Scalar | None
    """None if nothing needs a norm."""
    norm: Scalar | None
    """The same as `first_norm`, until a transform changes the gradients."""
    history: list[tuple[int, Scalar]]
    """Each call of the window, with the sum of the losses up to it."""
    culprit: Scalar = -1
    """Under sharding, the last position in the model at which some rank has inf or NaN."""
    skip: Flag = False
    nonfinite: Flag = False
    empty: Flag = False
    clip_norm: Scalar = 0.0
    clip_limit: float = math.inf
    bound: float = math.inf
    """No element is larger than this, after the clip."""
    checks_finite: bool = False

    def skip_if(self, flag: Flag, nonfinite: bool = False) -> None:
        flag = self.grads.meter.to_scalar(flag)  # type: ignore[assignment]
        self.skip = either(self.skip, flag)
        if nonfinite:
            self.nonfinite = either(self.nonfinite, flag)

    def verdict(self) -> Verdict:
        norm = 0.0 if self.norm is None else self.norm
        loss = 0.0 if self.norm is None else self.grads.meter.to_scalar(self.pooled_loss)
        return Verdict(self.skip, self.nonfinite, self.empty, loss, norm, self.clip_norm, self.clip_limit)
