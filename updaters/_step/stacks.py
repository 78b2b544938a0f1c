"""Orthogonalising many matrices at once: in stacks of one shape, and each on one rank if they are sharded."""

from collections.abc import Iterable, Sequence
from heapq import heapreplace
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.optimizers import State
from .._base.splits import Split, split_of
from .._base.tensors import local
from .._devices.traits import traits
from .._weights.storage import WeightStorage

# In elements for each rank, which take about 8 bytes each. Large buckets save launches and collectives.
_BUCKET, _BUCKET_WITHOUT_LAUNCHES = 2**24, 2**21


class Bucket(NamedTuple):
    """Matrices that are stepped together."""

    split: Split | None
    storages: list[WeightStorage]


class Stack:
    """Values for matrices that have one shape, one layout and one parameter group. They start as float32 zeros."""

    def __init__(self, storages: list[WeightStorage], group: State) -> None:
        self.storages, self.group, self.shape = storages, group, storages[0].param.shape
        self._weight = local(storages[0].param)
        self.values = empty_stack(self._weight, len(storages), torch.float32).zero_()
        """This rank's part of each, laid out like its weight, as the kernels need."""

    def store(self, values: Tensor, dtype: torch.dtype) -> None:
        self.values = empty_stack(self._weight, len(values), dtype).copy_(values)


def empty_stack(like: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided((count, *like.shape), (like.numel(), *like.stride()), dtype=dtype)


def into_buckets(storages: Iterable[WeightStorage]) -> list[Bucket]:
    """The cheapest matrices come first, so that alike ones meet. A full bucket has equally many for each rank."""
    buckets: list[Bucket] = []
    filling: dict[Split | None, tuple[Bucket, int]] = {}
    for storage in sorted(storages, key=lambda each: (_cost(each.param.shape), each.param.shape)):
        param, split = storage.param, split_of(storage.param)
        ranks = split.ranks.size() if split else 1
        limit = ranks * (_BUCKET if split or traits(param.device).has_launches else _BUCKET_WITHOUT_LAUNCHES)
        bucket, size = filling.get(split, (None, 0))
        if bucket is None or (len(bucket.storages) % ranks == 0 and size + ranks * param.numel() > limit):
            bucket, size = Bucket(split, []), 0
            buckets.append(bucket)
        bucket.storages.append(storage)
        filling[split] = bucket, size + param.numel()
    return buckets


def orthogonalised(matrices: Tensor, group: State) -> Tensor:
    """torch's Newton-Schulz iteration, with the same roundings, on a bfloat16 stack that it overwrites."""
    a, b, c = group["ns_coefficients"]
    is_tall = matrices.size(1) > matrices.size(2)
    wide = matrices.mT if is_tall else matrices
    wide.div_(torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp_(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = torch.bmm(wide, wide.mT)
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        wide = torch.baddbmm(wide, gram, wide, beta=a)
    return wide.mT if is_tall else wide


def orthogonalised_by_owners(stacks: Sequence[Stack], split: Split, device: torch.device) -> list[Tensor]:
    """This rank's shards of the results. One exchange brings each matrix to its owner, and one brings it back.

    Shards travel padded to one size, so an owner gets equally much from each rank, also from one that has no rows.
    """
    ranks, rank, dim = split.ranks.size(), split.ranks.rank(), split.dim + 1  # A stack has one more dimension.
    shapes = [_padded_shard(stack.shape, split) for stack in stacks]
    owned = _owned_counts(stacks, ranks)
    # What one rank has of each owner's matrices in each stack, in elements.
    sizes = [[count * shape.numel() for count, shape in zip(counts, shapes, strict=True)] for counts in owned]
    for_each_owner, from_each_rank = list(map(sum, sizes)), [sum(sizes[rank])] * ranks

    pieces = [
        _padded(stack.values, dim, shape[split.dim]).flatten().split(for_owners)
        for stack, shape, for_owners in zip(stacks, shapes, zip(*sizes, strict=True), strict=True)
    ]
    mine = torch.cat(list(chain.from_iterable(zip(*pieces, strict=True)))).to(device)
    gathered = mine.new_empty(ranks, from_each_rank[0])
    dist.all_to_all_single(gathered.view(-1), mine, from_each_rank, for_each_owner, split.ranks)

    for stack, shape, count, part in zip(stacks, shapes, owned[rank], gathered.split(sizes[rank], 1), strict=True):
        if count:
            shards = part.view(ranks, count, *shape).movedim(0, dim)
            whole = shards.flatten(dim, dim + 1).narrow(dim, 0, stack.shape[split.dim])
            whole = _padded(orthogonalised(whole, stack.group), dim, ranks * shape[split.dim])
            shards.copy_(whole.unflatten(dim, (ranks, shape[split.dim])))

    dist.all_to_all_single(mine, gathered.view(-1), for_each_owner, from_each_rank, split.ranks)
    results = mine.split(list(chain.from_iterable(sizes)))
    return [
        torch.cat(results[at :: len(stacks)]).view(len(stack.storages), *shape).narrow(dim, 0, stack.values.size(dim))
        for at, (stack, shape) in enumerate(zip(stacks, shapes, strict=True))
    ]


def _cost(shape: torch.Size) -> int:
    return shape.numel() * min(shape, default=0)


def _owned_counts(stacks: Sequence[Stack], ranks: int) -> list[list[int]]:
    """How many of each stack's matrices each rank owns. From the dearest on, each goes to the rank with least work."""
    counts, loads = [[0] * len(stacks) for _ in range(ranks)], [(0, rank) for rank in range(ranks)]
    for at, stack in reversed(list(enumerate(stacks))):
        for _ in stack.storages:
            load, rank = loads[0]
            heapreplace(loads, (load + _cost(stack.shape), rank))
            counts[rank][at] += 1
    return counts


def _padded_shard(shape: torch.Size, split: Split) -> torch.Size:
    return torch.Size(-(-size // split.ranks.size()) if dim == split.dim else size for dim, size in enumerate(shape))


def _padded(stack: Tensor, dim: int, size: int) -> Tensor:
    missing = size - stack.size(dim)
    return torch.constant_pad_nd(stack, (0, 0, 0, missing) if dim == 1 else (0, missing)) if missing else stack
