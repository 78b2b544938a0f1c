"""Who averages the gradients over the ranks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from torch.optim import Optimizer

from .._base.optimizers import is_second_order
from .._base.warnings import Warner
from .._weights.weights import Weights
from .ranks import Ranks


class Reducer:
    """For one rank alone, or for tensor parallelism, which needs no steering. A wrapper has a subclass."""

    gathers = False
    """Whether the model may show gathered copies in the place of its weights, until `reshard`."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def check_optimizers(self, optimizers: Sequence[Optimizer], warner: Warner) -> None:
        for optimizer in filter(is_second_order, optimizers if self.ranks.many else ()):
            raise ValueError(
                f"optimizer={type(optimizer).__name__} measures curvature on each rank's own batch, so the "
                "ranks would drift apart. Use one process, or a first-order optimizer."
            )

    def check_backward(self, weighted: bool, ends: bool) -> None:
        """Refuse a micro-batch that the wrapper is not set up for. `ends` says whether an update follows it."""

    def check_update(self) -> None:
        """Refuse to update from the gradients as they are."""

    def prepare(self, last: bool, widened: bool) -> None:
        """Prepare for a micro-batch that is or is not its window's last. `widened`: its gradients leave the model."""

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()

    def will_reduce(self) -> bool:
        """Whether the coming backward pass may mix the ranks' gradients."""
        return self.ranks.many

    def after_backward(self, widened: bool) -> None:
        """Take note of a backward pass."""

    def owes_average(self) -> bool:
        """Whether some gradients still differ between ranks. The answer is the same on every rank."""
        return False

    def average(self, weights: Weights) -> None:
        """Average those gradients."""

    def reshard(self) -> None:
        """Drop gathered copies of the weights, which would hide the real ones or outlive a change to them."""

    def reset(self, failed: bool) -> None:
        """Forget the window. `failed` says that a backward pass ended in an exception."""
