"""The window: the micro-batches of one update, and their sum or mean."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.checks import brief, check_count, is_number
from .._base.scalars import Flag, Scalar, as_tensor, finite, is_one, nonzero, over, times, where, wide_dtype
from .._base.tensors import HALF, is_dtensor
from ..result import StepResult

History = list[tuple[int, Scalar, Scalar]]
"""Each call of a window, with the sum of the losses and the window's `_trace` up to it."""


def check_reported_loss(loss: object) -> Tensor:
    """The loss as a plain 0-dim tensor."""
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        raise TypeError(f"loss={brief(loss)} is not a floating-point tensor. Pass the loss, without .item().")
    if loss.numel() != 1:
        raise ValueError(f"loss has shape {tuple(loss.shape)}. Reduce it to one number, with .mean().")
    loss = loss.full_tensor() if is_dtensor(loss) else loss
    return loss.reshape(()) if loss.ndim else loss


def check_loss(loss: object) -> Tensor:
    """The same, for a loss to run backward from."""
    checked = check_reported_loss(loss)
    if not checked.requires_grad:
        raise ValueError(
            "loss does not require grad. Compute it outside torch.no_grad(), from trained parameters, "
            "and do not detach it."
        )
    return checked


_WEIGHT_FIX = "Pass the number of samples or tokens that the loss is the mean of."


def check_sample_weight(weight: Scalar, device: torch.device, runs_ahead: bool) -> Scalar:
    """A number, or for a host that runs ahead, a tensor that stays on its device.

    That one cannot be checked, so a bad value makes the update non-finite.
    """
    if runs_ahead and isinstance(weight, Tensor) and (weight.device == device or not weight.is_cpu):
        weight = _one_real(weight).to(device, wide_dtype(device))
        root = weight.sqrt()
        return weight + (root - root)  # NaN if the weight is negative or not finite.
    number = float(_one_real(weight)) if isinstance(weight, Tensor) else weight
    if not is_number(number):
        raise TypeError(f"weight={brief(number)} is not a number or a 0-dim tensor. {_WEIGHT_FIX}")
    if not 0 <= number < math.inf:
        raise ValueError(f"weight={number!r} is negative or not finite. {_WEIGHT_FIX}")
    return float(number)


def _one_real(weight: Tensor) -> Tensor:
    if weight.numel() != 1 or weight.is_complex():
        raise ValueError(f"weight={brief(weight)} is not one real number. {_WEIGHT_FIX}")
    return weight.detach().reshape(())


class Window:
    """Says what to multiply each loss by, and what to divide the gradients by at the end.

    The gradients hold `scale / unit * sum(relative weight * gradient)`. A micro-batch's relative weight is 1, or its
    weight over `peak`. Where float16 could overflow, that is the largest weight so far, so that none exceeds 1.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.dtype = torch.float32  # Of the loss that is reported.
        self.start(mean=False, unit=1, scale=1.0, weighted=False)

    def start(self, *, mean: bool, unit: int, scale: Scalar, weighted: bool) -> None:
        self.count = 0
        self.mean, self.unit = mean, unit
        # Widened, or it would round every number that it is multiplied by to float32.
        self.scale = scale.to(wide_dtype(self._device)) if isinstance(scale, Tensor) else scale
        self.weighted = weighted
        self.peak: Scalar = 0.0
        self._weights: Scalar = 0.0
        self._losses: Scalar = 0.0
        self._trace: Scalar = 0.0  # It turns NaN if a loss with a weight of 0 is not finite.
        self.history: History = []

    def raise_peak(self, peak: Scalar) -> Scalar:
        """Take a new largest weight, and return the factor that the gradients so far need."""
        factor = where(self.peak > 0, self.peak / nonzero(peak), 1.0) if self.count else 1.0
        self.peak, self._weights, self._losses = peak, times(self._weights, factor), times(self._losses, factor)
        return factor

    def relative_weight(self, weight: Scalar | None) -> Scalar:
        return 1.0 if weight is None else weight / nonzero(self.peak)

    def backward(self, loss: Tensor, weight: Scalar, options: Mapping[str, Any]) -> None:
        factor = over(times(self.scale, weight), self.unit)
        if not is_one(factor):
            if loss.dtype in HALF:
                with torch.enable_grad():
                    loss = loss.float()
            seed, given = as_tensor(factor, loss.device, loss.dtype, copy=True), options.get("gradient")
            options = {**options, "gradient": seed if given is None else seed * given}
        loss.backward(**options)

    def add(self, loss: Tensor, weight: Scalar, call: int) -> None:
        """Count a micro-batch whose backward pass has run."""
        self.dtype = torch.float64 if loss.dtype is torch.float64 else torch.float32
        part: Scalar = as_tensor(loss, self._device, self.dtype, copy=True)
        if isinstance(weight, Tensor) or weight == 0:
            self._trace = self._trace * part
        if not is_one(weight):  # The mean over no tokens is NaN, and must add nothing.
            part = where(weight == 0, 0.0, part * weight)
        self._losses = self._losses + part if self.count else part
        self._weights = self._weights + weight
        self.count += 1
        self.history.append((call, self._losses, self._trace))

    def result(self, loss: Tensor) -> StepResult:
        """That of a micro-batch which leaves the window open."""
        reported = as_tensor(loss, self._device, self.dtype, copy=True)
        return StepResult(True, reported, as_tensor(self.scale, self._device, torch.float32, copy=True))

    def totals(self, norm: Scalar = 0.0) -> list[Scalar]:
        """The sum of the weights and the sum of the losses, for the ranks to average.

        If the gradients' `norm` is not finite, a NaN loss with a weight of 0 is the likely cause, so then it counts.
        """
        if isinstance(self._trace, Tensor):
            return [self._weights, where(finite(norm), self._losses, self._losses + self._trace)]
        return [self._weights, self._losses]

    def close(self, weights: Scalar, losses: Scalar, pool_loss: bool) -> tuple[Tensor, Scalar, Flag]:
        """From the ranks' totals: the loss, the gradients' divisor, and whether all weights are 0."""
        weightless = self.weighted and weights == 0
        weights = where(weightless, 1.0, weights)
        divisor = times(self.scale, over(weights, self.unit)) if self.mean else self.scale
        if not self.weighted and not pool_loss:
            weights, losses = self.totals()
        return as_tensor(over(losses, weights) if self.mean else losses, self._device, self.dtype), divisor, weightless

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "mean": self.mean,
            "unit": self.unit,
            "scale": self.scale,
            "peak": self.peak if self.weighted else None,
            "weights": self._weights,
            "losses": self._losses,
            "float64": self.dtype is torch.float64,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        def placed(value: Scalar) -> Scalar:
            if not isinstance(value, Tensor):
                return float(value)
            return value.to(self._device, wide_dtype(self._device) if value.dtype is torch.float64 else None, copy=True)

        check_count("the window's count", state["count"], least=0)
        check_count("the window's unit", state["unit"])
        self.count, self.mean, self.unit = int(state["count"]), bool(state["mean"]), int(state["unit"])
        self.dtype = torch.float64 if state["float64"] else torch.float32
        self.weighted, self.history = state["peak"] is not None, []
        self.scale, self.peak = placed(state["scale"]), placed(state["peak"] if self.weighted else 0.0)
        self._weights, self._losses = placed(state["weights"]), placed(state["losses"])
