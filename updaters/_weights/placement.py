"""Where a trained tensor's state lives, whatever format it is in."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from .storage import WeightStorage


class Placement:
    """Each rank keeps the state of all its tensors, or of its shards of them. `Owners` gives a tensor to one rank."""

    has_owners = False

    def __init__(self) -> None:
        self.owners: dict[int, tuple[Tensor, int]] = {}
        """By the `id` of a parameter that one rank alone steps: that parameter, and the rank."""

    def assign(self, params: Sequence[Sequence[Tensor]], name_of: Callable[[Tensor], str]) -> None:
        """Place those of each optimizer's trained parameters that are new."""

    def is_remote(self, param: Tensor) -> bool:
        return False

    def require_whole_state(self, method: str) -> None:
        """Refuse a method of the updater's that needs all the state on this rank."""

    def saving_part(self) -> AbstractContextManager[None]:
        """In this block, an optimizer's `state_dict()` gives what this rank has."""
        return nullcontext()

    def before_step(self, parameters: Any) -> None:
        """Leave gradients only on the tensors that this rank is to step."""

    def send_weights(self, storages: Sequence[WeightStorage]) -> None:
        """Give every rank the model's weights as the ranks that step them have them."""

    def fetch(self, storage: WeightStorage, read: Callable[[], Any]) -> Any:
        """What `read()` gives on the rank that keeps the state: a tensor, or nested values."""
        return read()

    def close(self, storages: Collection[WeightStorage]) -> None:
        """Give every rank's optimizers the whole state, once the storages are detached."""
