"""The built-in transform that skips gradient spikes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ._base.checks import check_count, check_number
from ._base.scalars import finite
from .transforms import Gradients


@dataclass(eq=False)
class SkipSpikes:
    """Vetoes an update whose gradient norm is far above the recent ones. It never waits for the device.

    "Recent" is a running geometric mean. A spike enters it as `factor` times the mean, so one spike moves
    it little, and a norm that stays high is accepted after about `memory` updates for each such factor.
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
        self._state: Tensor | None = None  # The mean of the norms' logarithms, and their count.

    def __call__(self, grads: Gradients) -> Tensor:
        norm = grads.norm.float()
        mean, count = (norm.new_zeros(2) if self._state is None else self._state.to(norm.device)).unbind()
        limit = math.log(self.factor)
        excess = norm.log() - mean
        watching = count < self.warmup
        usable = finite(excess)  # A norm of 0, inf or NaN says nothing about the usual size.
        # In the warm-up, a norm that is very far from the others is left out, and takes one off the count.
        # If the first norm was the odd one, the count so returns to 0, and the mean starts anew.
        dissents = usable & watching & (count > 0) & (excess.abs() / limit * 2 > max(self.warmup, 2))
        usable = usable & ~dissents
        move = torch.where(watching, excess, excess.clamp(-limit, limit)) / (count + 1).clamp(max=self.memory)
        count = (count + usable - dissents.float()).clamp(max=max(self.memory, self.warmup))
        self._state = torch.stack([torch.where(usable, mean + move, mean), count])
        return (excess - limit > 0) & ~watching  # Comparing with a float would bring float64 into an XLA graph.

    def state_dict(self) -> dict[str, float]:
        mean, count = (0.0, 0.0) if self._state is None else self._state.cpu().tolist()
        return {"log_mean": mean, "count": count}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._state = torch.tensor([state["log_mean"], state["count"]], dtype=torch.float32)
