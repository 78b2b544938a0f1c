"""Trained tensors that DDP or FSDP2 does not reduce, such as a learned temperature or an expert of one rank."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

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
        self._started: dict[int, Tensor] = {}
        self._found: tuple[object, list[WeightStorage]] = None, []

    def __contains__(self, weight: Tensor) -> bool:
        return id(weight) not in self._known and id(weight) not in self._ignored and not is_dtensor(weight)

    def start(self, parameters: Parameters) -> None:
        if self._ranks.many:
            parameters.parts = self._ignored
            self._copy_first_ranks(parameters.storages)

    def trained(self, parameters: Parameters) -> list[WeightStorage]:
        if self._found[0] is not parameters.trained:
            self._found = parameters.trained, [x for x in parameters.trained if x.param in self and self._ranks.many]
            self._copy_first_ranks(self._found[1])
        return self._found[1]

    @torch.no_grad()
    def _copy_first_ranks(self, storages: list[WeightStorage]) -> None:
        """A new one starts from the first rank's values, as those inside DDP do."""
        new = {id(x.param): x.param for x in storages if x.param in self and x.shape is not None}
        new = {key: x for key, x in new.items() if key not in self._started and not is_opaque(x) and not x.is_meta}
        self._started |= new
        for group in self._ranks.groups:
            broadcast(((0, bucket) for bucket in buckets(new.values())), group, self._device)

    def average(self, parameters: Parameters) -> None:
        def mean(tensors: list[Tensor]) -> None:
            for group in self._ranks.groups:
                all_reduce_mean(tensors, group, self._device)

        average_gradients(parameters, self.trained(parameters), mean, self._ranks.to_host)


def check_order_outside(parameters: Parameters, ranks: Ranks, device: torch.device) -> None:
    """Tensors outside the model are paired by the optimizers' order. Refuse ranks that have them in another."""
    named = [(name, x) for name, x in parameters.named().items() if name.startswith("outside_model.")]
    named = [(name, x) for name, x in named if not (is_dtensor(x) or is_opaque(x) or x.is_meta or is_lazy(x))]
    if len(named) < 2 or not ranks.groups:
        return
    given = [name for name, _ in named if not name.rpartition(".")[2].isdigit()]
    marks = [name if name in given else (x.shape, x.dtype, x.detach().sum().item()) for name, x in named]
    rows = ranks.gather(torch.tensor([zlib.crc32(repr(mark).encode()) for mark in marks], device=device)).tolist()
    if any(row != rows[0] and sorted(row) == sorted(rows[0]) for row in rows):
        raise ValueError(
            "The ranks' optimizers list the tensors that are outside the model in different orders, as a set would. "
            "List them alike on all ranks, or put them into a module of the model."
        )
