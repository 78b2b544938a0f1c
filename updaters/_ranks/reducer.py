"""Who averages the gradients over the ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.optimizers import is_second_order
from .._base.scalars import Scalar
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .ranks import Ranks


class Scattered(NamedTuple):
    """An update's gradients, where each is on one of several ranks alone."""

    storages: Sequence[WeightStorage] = ()
    """All that have a gradient, on whichever rank."""
    ranks: int = 1


class Reducer:
    """For one rank alone, or for tensor parallelism, which needs no steering. A wrapper has a subclass."""

    gathers = False
    """Whether the model may show gathered copies in the place of its weights, until `reshard`."""
    averages_half = False
    """Whether `average` takes half gradients as they are."""
    shows_gradients = False
    """Whether the user's code is to see every gradient, on every rank."""
    moves_gradients = False
    """Whether the wrapper may put copies in the place of an open window's gradients."""
    group: "torch.distributed.ProcessGroup | None" = None
    """The ranks that have copies of this rank's weights."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        if not self.ranks.many:
            return
        if optimizer := next(filter(is_second_order, optimizers), None):
            raise ValueError(
                f"optimizer={type(optimizer).__name__} measures curvature on each rank's own batch, so the "
                "ranks would drift apart. Use one process, or a first-order optimizer."
            )

    def is_replicated(self, weight: Tensor) -> bool:
        """Whether this rank's part of the weight should be the same on the other ranks of `group`."""
        return self.group is not None

    def start(self, parameters: Parameters, ema: nn.Module | None) -> None:
        """Runs once, when the updater has accepted its arguments."""

    def check_backward(self, weighted: bool, ends: bool) -> None:
        """Refuse a micro-batch that the wrapper is not set up for. `ends` says whether an update follows it."""

    def check_update(self) -> None:
        """Refuse to update from the gradients as they are."""

    def adopt(self) -> None:
        """Take over the gradients of the user's own backward passes, or refuse them."""

    def prepare(self, last: bool, widened: bool) -> None:
        """Prepare for a micro-batch that is or is not its window's last. `widened`: its gradients leave the model."""

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def before_backward(self, loss: Tensor, ends: bool) -> None:
        """A backward pass is about to run, which `ends` its window or not."""

    def will_reduce(self) -> bool:
        """Whether the coming backward pass may mix the ranks' gradients, perhaps in a wrapper that is out of sight."""
        return self.ranks.many or self.ranks.has_unseen_ranks()

    def backward_pass(self) -> AbstractContextManager[None]:
        """Around each backward pass of the updater's."""
        return nullcontext()

    def after_backward(self, widened: bool) -> None:
        """Take note of a backward pass."""

    def multiply(self, factor: Scalar) -> None:
        """Multiply the window's gradients that have left `.grad`."""

    def before_update(self) -> None:
        """Runs before the first collective of an update."""
        self.reshard()

    def owes_average(self, parameters: Parameters) -> bool:
        """Whether some gradients still differ between ranks. The answer is the same on every rank."""
        return False

    def average(self, parameters: Parameters, widened: bool) -> None:
        """Average those gradients. `widened` says whether those of half weights are to be averaged in float32."""

    def deliver(self) -> Scattered:
        """Put the averages in `.grad`, if they are not there yet."""
        return Scattered()

    def reshard(self) -> None:
        """Drop gathered copies of the weights, which would hide the real ones or outlive a change to them."""

    def evaluation(self) -> AbstractContextManager[None]:
        """Around forward passes that are to leave no trace in the wrapper."""
        return nullcontext()

    def close(self) -> None:
        """Give the wrapper back as the user made it."""

    def reset(self, failed: bool) -> None:
        """Forget the window. `failed` says that a backward pass ended in an exception."""
