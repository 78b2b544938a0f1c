"""Noticing that ranks which should hold the same weights do not."""

from collections import Counter
from operator import attrgetter

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.checks import some_of
from .._base.scalars import as_tensor
from .._base.tensors import PLAIN, local
from .._devices.traits import off_graph, traits
from .._ranks.buckets import buckets
from .._ranks.reducer import Reducer
from .._weights.parameters import Parameters

_BUCKET_BYTES = 2**23
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)


class ReplicaCheck:
    """Compares a checksum of each replicated weight."""

    def __init__(self, parameters: Parameters, reducer: Reducer, device: torch.device) -> None:
        self._parameters, self.reducer, self._device = parameters, reducer, device
        self.failed = False
        self.has_replicas = reducer.group is not None and dist.get_world_size(reducer.group) > 1

    def gather(self) -> tuple[list[str], Tensor]:
        """The arguments for `compare`. It is one collective. The host waits only on a device that records a graph."""
        names, weights = self._replicated_weights()
        device, sums = torch.device("cpu") if traits(self._device).records_graph else self._device, dict[int, Tensor]()
        for alike in buckets(weights, attrgetter("device", "dtype", "shape"), _BUCKET_BYTES):
            values = _checksums(list(map(off_graph, alike)))
            sums.update(zip(map(id, alike), values.to(device).unbind(), strict=True))
        # A row begins with its rank, and the first of the ranks that should have the same values. Not all know them.
        group, zero = self.reducer.group, as_tensor(0, device, torch.int64)
        ranks = (-1, 0) if group is None else (dist.get_rank(), dist.get_global_rank(group, 0))
        row = torch.stack([*(zero + rank for rank in ranks), *(sums.get(id(each), zero) for each in weights)])
        return names, self.reducer.ranks.gather(row.view(torch.int32).to(self._device))

    def compare(self, names: list[str], rows: Tensor) -> None:
        table, found = rows.cpu().view(torch.int64), []
        ranks = torch.where(table[:, 0] < 0, torch.arange(len(table), device="cpu"), table[:, 0])
        for first in table[:, 1].unique():
            sums, replicas = table[table[:, 1] == first, 2:], ranks[table[:, 1] == first].tolist()
            if columns := (sums != sums[0]).any(0).nonzero().flatten().tolist():
                found.append((columns[0], *_outliers(replicas, sums[:, columns[0]].tolist())))
        self.failed = bool(found)
        if found:
            column, outliers, others = min(found)
            raise RuntimeError(
                f"The weights differ between ranks that should hold the same ones. The first is {names[column]}, on "
                f"rank{'s' * (len(outliers) > 1)} {some_of(list(map(str, outliers)), 8)} against {others}. Look for a "
                "load or an edit that only some ranks made, an optimizer that draws random numbers, or faulty "
                "hardware. Then load a checkpoint on all ranks. If they are meant to differ, pass check_replicas=False."
            )

    def _replicated_weights(self) -> tuple[list[str], list[Tensor]]:
        """Their names, and this rank's parts. Packed and sparse ones are left out."""
        named = self._parameters.named()
        parts = {name: local(param) for name, param in named.items() if self.reducer.is_replicated(param)}
        plain = {
            name: x for name, x in parts.items() if type(x) in PLAIN and x.layout is torch.strided and not x.is_meta
        }
        return list(plain), list(plain.values())


def _outliers(ranks: list[int], sums: list[int]) -> tuple[list[int], str]:
    """The ranks that differ from the majority, or if there is none, from the first. And what they differ from."""
    usual, count = Counter(sums).most_common(1)[0]
    usual, others = (usual, "the majority") if 2 * count > len(sums) else (sums[0], f"rank {ranks[0]}")
    return [rank for rank, each in zip(ranks, sums, strict=True) if each != usual], others


def _checksums(weights: list[Tensor]) -> Tensor:
    """For tensors of one shape, the sums of their bits as integers. Those wrap around, so their order is no matter."""
    first = weights[0].detach()
    whole = len(weights) == 1 and not first.storage_offset()  # An offset may not be that of a whole word.
    rows = (first if whole else torch.stack(weights)).contiguous().view(-1).view(torch.uint8).view(len(weights), -1)
    word = next(each for each in _WORDS if rows.shape[1] % each.itemsize == 0)
    return rows.view(word).sum(1, dtype=word).long()
