"""One update on its way down the pipeline."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._base.outcome import Outcome
from .._base.scalars import Flag, Scalar, as_tensor, either, nonfinite
from ..result import Details, StepResult
from .scaled import ScaledGradients
from .window import History


@dataclass(slots=True)
class Update:
    """An update is skipped for one of three reasons, each of which comes in through `skip_if`.

    All of its sample weights were 0, a transform vetoed it, or its gradients are `nonfinite`. The last also covers
    finite gradients that would overflow inside the step. A flag is a tensor while the host must not read it.
    """

    grads: ScaledGradients
    loss: Tensor
    pooled_loss: Scalar
    """Finite if the loss was finite on every rank."""
    loss_scale: Scalar
    order: float
    checks_finite: bool
    history: History
    loss_parts: tuple[Scalar, Scalar, bool]
    """The ranks' mean of the window's losses, what that is to be divided by, and whether a loss was passed at all."""
    first_norm: Scalar | None = None
    """None if nothing needs a norm."""
    norm: Scalar | None = None
    """The same as `first_norm`, until a transform changes the gradients."""
    culprit: Scalar = -1
    """Under sharding, the last position in the model at which some rank has inf or NaN."""
    skip: Flag = False
    nonfinite: Flag = False
    empty: Flag = False
    vetoes: Sequence[tuple[str, Tensor]] = ()
    """The name and the answer of each transform that gave one."""
    spikes_persist: Flag = False
    clip_norm: Scalar = 0.0
    clip_limit: float = math.inf
    bound: float = math.inf
    """No element is larger than this, after the clip."""
    rate: Scalar = 0.0
    """The mean learning rate of the step."""
    error: BaseException | None = None
    """One that came after the weights had moved. It is raised once the update is complete."""
    undo: list[Callable[[], None]] = field(default_factory=list)
    """What takes back the host's part, if it went on as if the update were real and `skip` turns out to be true."""

    def skip_if(self, flag: Flag, nonfinite: bool = False) -> None:
        flag = self.grads.backend.to_scalar(flag)  # type: ignore[assignment]
        same, self.skip = self.nonfinite is self.skip, either(self.skip, flag)
        if nonfinite:
            self.nonfinite = self.skip if same else either(self.nonfinite, flag)

    def set_norm(self, norm: Scalar) -> None:
        """The norm is finite exactly when every element is, so it is the check for inf and NaN too."""
        self.norm = self.grads.backend.to_scalar(norm)
        if self.checks_finite:
            self.skip_if(nonfinite(self.norm), nonfinite=True)

    def outcome(self) -> Outcome:
        norm = 0.0 if self.norm is None else self.norm
        loss = 0.0 if self.norm is None else self.grads.backend.to_scalar(self.pooled_loss)
        clip = self.clip_norm, self.clip_limit
        return Outcome(self.skip, self.nonfinite, self.empty, loss, norm, *clip, self.spikes_persist)

    def result(self, figures: tuple[Any, ...]) -> StepResult:
        """`figures` are the names and the figures of `Details`, if this update was watched."""
        device = self.grads.backend.device
        scale = as_tensor(self.loss_scale, device, torch.float32, copy=True)
        norm = None if self.first_norm is None else self.grads.reported(self.first_norm)
        skipped = as_tensor(self.skip, device, torch.bool)
        bad = skipped if self.nonfinite is self.skip else as_tensor(self.nonfinite, device, torch.bool)
        return StepResult(False, self.loss, scale, norm, skipped, bad)._with(Details(self.rate, *figures))
