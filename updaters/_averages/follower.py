"""The interface of whatever follows the weights, and the arithmetic of a moving average."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.parts import Commit, Load
from .._base.scalars import Flag, as_tensor
from .._base.tensors import for_each, local
from .._devices.traits import traits
from .._gradients.update import Update
from .._kernels.job import is_dense, same_order
from .._step.plan import NO_AVERAGES
from .._weights.storage import WeightStorage


class Follower(ABC):
    """It moves within each real update, so it never trails. It is false if it has nothing to do, and a `Part`."""

    tensors: Mapping[WeightStorage, Tensor] = NO_AVERAGES
    """Averages that our kernels could move in their pass. A plan knows this mapping by its identity."""
    rate = 0.0
    """The fraction of the way to the weights that those are to go in this update."""

    @abstractmethod
    def prepare(self, count: int) -> None:
        """Runs before the step, and may refuse it. If the update is real, it will be number `count`."""

    @abstractmethod
    def move(self, update: Update, moved: Collection[WeightStorage]) -> None:
        """Runs after the step, unless that is known to be skipped. The kernels have `moved` some of `tensors`."""

    @abstractmethod
    def state(self) -> Any: ...

    @abstractmethod
    def check(self, saved: Any, load: Load) -> Commit: ...


def can_move_in_bulk(average: Tensor, weight: Tensor) -> bool:
    average, weight = local(average), local(weight)
    alike = average.dtype is weight.dtype is torch.float32 and average.device == weight.device
    return alike and traits(weight.device).has_fused_step and is_dense(weight) and same_order(average, weight)


def move_in_bulk(pairs: Sequence[tuple[Tensor, Tensor]], rate: float, skip: Flag) -> None:
    """Move each average toward its weight, in few launches. They are local tensors that `can_move_in_bulk`."""

    def lerp(averages: list[Tensor], weights: list[Tensor]) -> None:
        if not isinstance(skip, Tensor):
            torch._foreach_lerp_(averages, weights, rate)
            return
        # Only a fused step can skip on the device. This one is `average -= rate * (average - weight)`.
        options = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False, "maximize": True}
        found_inf = as_tensor(skip, averages[0].device, torch.float32)
        with torch.autograd._unsafe_preserve_version_counter(tuple(weights)):
            torch._fused_sgd_(averages, weights, [], weight_decay=1.0, lr=rate, found_inf=found_inf, **options)  # type: ignore[call-overload]

    for_each(lerp, [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def move_one(average: Tensor, weight: Tensor, rate: float, skip: Flag) -> None:
    average = local(average)
    weight, fraction = local(weight).to(average.device, average.dtype), as_tensor(rate, average.device, average.dtype)
    if isinstance(skip, Tensor):
        average.copy_(torch.where(skip.to(average.device), average, average.lerp(weight, fraction)))
    else:
        average.lerp_(weight, fraction)
