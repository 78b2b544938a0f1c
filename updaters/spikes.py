"""The built-in transform that skips gradient spikes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ._base.checks import check_count, check_number
from ._base.scalars import Flag, Scalar, as_tensor, finite, read
from .transforms import Gradients

MAX_VETOES = 10


@dataclass(eq=False)
class SkipSpikes:
    """Vetoes an update whose gradient norm is far above the recent ones. It never waits for the device.

    "Recent" is a running geometric mean. A spike enters it as `factor` times the mean, so one spike moves
    it little. Ten spikes in a row mean that the weights are at fault and not the batches. Only updates can mend
    those, so the warm-up then starts again at the new level, and the updater warns.
    """

    factor: float = 10.0
    """How many times the recent norms a spike is."""
    memory: int = 50
    """About how many updates count as recent."""
    warmup: int = 5
    """How many updates to watch before the first veto."""

    def __post_init__(self) -> None:
        check_number("factor", self.factor, above=1)
        check_count("memory", self.memory)
        check_count("warmup", self.warmup)
        self._state: tuple[Scalar, ...] = 0.0, 0.0, 0.0  # The norms' mean logarithm, their count, and spikes in a row.
        self._restarted: Flag = False

    def __call__(self, grads: Gradients) -> Tensor:
        mean, count, streak = (as_tensor(each, grads.norm.device, torch.float32) for each in self._state)
        limit = math.log(self.factor)
        excess = grads.norm.float().log() - mean
        watching = count < self.warmup
        bounded = torch.where(watching, excess, excess.clamp(-limit, limit))
        spike = excess > bounded
        usable = finite(excess)  # A norm of 0, inf or NaN says nothing about the usual size.
        # In the warm-up, a norm that is very far from the others is left out, and takes one off the count.
        # If the first norm was the odd one, the count so returns to 0, and the mean starts anew.
        far = excess.abs() - limit * max(self.warmup, 2) / 2 > 0  # A compiler would compare with a float in float64.
        outlier = usable & watching & (count > 0) & far
        usable = usable ^ outlier
        mean = torch.where(usable, mean + bounded / (count + 1).clamp(max=self.memory), mean)
        count = (count + usable - outlier.float()).clamp(max=max(self.memory, self.warmup))
        streak = torch.where(usable, (streak + 1) * spike, streak)
        self._restarted = streak >= MAX_VETOES
        self._state = mean, count.masked_fill(self._restarted, 0), streak
        return spike

    def state_dict(self) -> dict[str, float]:
        return dict(zip(("log_mean", "count", "streak"), map(read, self._state), strict=True))

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Formats 1 to 3 have the streak as the count's sixteenths."""
        count, sixteenths = divmod(float(state["count"]), 1)
        self._state = float(state["log_mean"]), count, float(state.get("streak", sixteenths * 16))
