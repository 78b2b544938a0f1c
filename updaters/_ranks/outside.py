"""Trained tensors that DDP or FSDP2 does not reduce, such as a learned temperature or an expert of one rank."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._base.saved import is_opaque
from .._base.tensors import is_dtensor
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .averaging import average_gradients
from .buckets import all_reduce_mean, broadcast, buckets
from .ranks import Ranks


class Outside:
    """One that the wrapper was told to ignore belongs to its rank. One that it does not know is averaged here."""

    def __init__(self, known: Iterable[Tensor], ignored: dict[int, int], ranks: Ranks, device: torch.device) -> None:
        """`ignored` has, by a tensor's `id`, the number of ranks that have one of their own."""
        self._known = {id(weight): weight for weight in known}
        self._ignored, self._ranks, self._device = ignored, ranks, device
        self._found: tuple[object, list[WeightStorage]] = None, []

    def __contains__(self, weight: Tensor) -> bool:
        return id(weight) not in self._known and id(weight) not in self._ignored and not is_dtensor(weight)

    @torch.no_grad()
    def start(self, parameters: Parameters) -> None:
        """They start from the first rank's values, as those inside DDP do."""
        if self._ranks.many:
            parameters.parts = self._ignored
            tensors = [x.param for x in parameters.storages if x.param in self and x.shape is not None]
            tensors = [each for each in dict.fromkeys(tensors) if not is_opaque(each) and not each.is_meta]
            for group in self._ranks.groups:
                broadcast(((0, bucket) for bucket in buckets(tensors)), group, self._device)

    def trained(self, parameters: Parameters) -> list[WeightStorage]:
        if self._found[0] is not parameters.trained:
            self._found = parameters.trained, [x for x in parameters.trained if x.param in self and self._ranks.many]
        return self._found[1]

    def average(self, parameters: Parameters) -> None:
        def mean(tensors: list[Tensor]) -> None:
            for group in self._ranks.groups:
                all_reduce_mean(tensors, group, self._device)

        average_gradients(parameters, self.trained(parameters), mean, self._ranks.to_host)
