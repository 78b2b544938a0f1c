"""Averaging buckets of gradients over the ranks: for all of them, or for each tensor's owner alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .._base.scalars import Scalar, as_tensor
from .._base.tensors import HALF, copy_for
from .._devices.traits import traits
from .._weights.storage import HasGrad, WeightStorage
from .buckets import BUCKET_BYTES, InFlight, buckets, free

# A tensor whose length is a multiple of this leaves the next one in a bucket aligned for vectorised kernels.
_ALIGNED = 16
# What an owner may receive from the other ranks at once, in buckets. On up to 4 ranks it cannot be more.
_LARGEST_INFLOW = 3
# Elements that a CPU has room for in its cache.
_CACHED = 2**18


class Piece(NamedTuple):
    """What one collective carries of a bucket."""

    start: int
    shares: list[int]
    """How many of its elements each rank owns."""
    relayed: bool
    """Whether all ranks' copies of a share would be too much for its owner's link and memory."""


class Bucket:
    """Gradients that travel as one vector, in which each owner's lie together."""

    def __init__(self, storages: list[WeightStorage], owner: Callable[[Tensor], int], ranks: int) -> None:
        self.in_model_order = [storage.param for storage in reversed(storages)]
        self.storages = sorted(storages, key=lambda x: (owner(x.param), x.param.numel() % _ALIGNED > 0))
        self.params = [storage.param for storage in self.storages]
        self.device, self.dtype, self.wide_dtype = _kind(storages[0])
        self.owned: list[list[WeightStorage]] = [[] for _ in range(ranks)]
        for storage in self.storages:
            self.owned[owner(storage.param)].append(storage)
        self.bounds = [0, *accumulate(sum(x.param.numel() for x in each) for each in self.owned)]
        """Where each rank's part of the vector begins, and where the last ends."""

    def pieces(self, length: int) -> Iterator[Piece]:
        """Equal ones of at most `length` elements. Only a large tensor makes more than one."""
        size = self.bounds[-1]
        for start, end in pairwise(_cuts(size, math.ceil(size / length)) if size else ()):
            shares = _overlaps(self.bounds, start, end)
            yield Piece(start, shares, relayed=max(shares) * (len(shares) - 1) > _LARGEST_INFLOW * length)


def _kind(storage: WeightStorage) -> tuple[torch.device, torch.dtype, torch.dtype]:
    """The device, the dtype of one backward pass's gradient, and that of a window's sum."""
    dtype = getattr(storage.param, "grad_dtype", None) or storage.param.dtype
    return storage.param.device, dtype, storage.gradient_dtype or dtype


class Exchange:
    """Takes gradients out of `.grad`, and keeps their means until the window ends. This class all-reduces them."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        self._group, self._device, self._rank, self._ranks = group, device, group.rank(), group.size()
        self.limit = BUCKET_BYTES
        """The size of a bucket in bytes."""
        self._flights = [InFlight(math.inf)]  # A bucket takes the place of its gradients, so it costs no memory.
        self._means: dict[Bucket, Tensor] = {}
        self.sent: set[int] = set()
        """The `id` of each parameter for which this rank has sent a gradient, and not zeros."""

    def buckets(self, storages: Sequence[WeightStorage]) -> list[Bucket]:
        """From the model's last tensors to its first, which is about the order of a backward pass."""
        by_id = {id(storage.param): storage for storage in reversed(storages)}
        place = {identity: at for at, identity in enumerate(by_id)}
        params = [storage.param for storage in by_id.values()]
        found = [*buckets(params, lambda x: _kind(by_id[id(x)]), self.limit), *([x] for x in params if not x.numel())]
        found.sort(key=lambda each: place[id(each[-1])])
        return [Bucket([by_id[id(x)] for x in each], self._owner, self._ranks) for each in found]

    def send(self, bucket: Bucket, wide: bool) -> None:
        """Start to average what this rank has. With `wide`, the float32 sums of half gradients go too, in float32."""
        flat = self._take(bucket, bucket.params, bucket.dtype)
        if wide and bucket.wide_dtype is not bucket.dtype:
            sums = self._take(bucket, [storage.grad_owner for storage in bucket.storages], bucket.wide_dtype)
            flat = flat if sums is None else sums if flat is None else sums.add_(flat)
        dtype = bucket.wide_dtype if wide else bucket.dtype
        if flat is None:
            flat = torch.zeros(bucket.bounds[-1], dtype=dtype, device=self._device)
        self._start(bucket, flat.to(self._device, dtype))

    def wait(self) -> None:
        """On a GPU it is the stream that waits, and not the host."""
        for flight in self._flights:
            flight.wait()

    def multiply(self, factor: Scalar) -> None:
        for mean in self._means.values():
            mean.mul_(as_tensor(factor, mean.device, mean.dtype))

    def deliver(self, present: set[int]) -> None:
        """Put the means in `.grad`, for the parameters whose `id` is `present`. The others' are zeros."""
        for storage, mean in self._each_mean():
            if id(param := storage.param) in present:
                mean = mean if param.is_contiguous() else copy_for(mean, param, mean.dtype)
                earlier = storage.grad
                storage.grad = mean if earlier is None else earlier + mean

    def clear(self) -> None:
        self._means.clear()
        self.sent.clear()

    def _owner(self, param: Tensor) -> int:
        return 0

    def _take(self, bucket: Bucket, holders: Sequence[HasGrad], dtype: torch.dtype) -> Tensor | None:
        """Their dense gradients as one vector, with zeros for the rest. None if there are none."""
        grads, found = [], False
        for param, holder in zip(bucket.params, holders, strict=True):
            if (grad := holder.grad) is not None and not grad.is_sparse:
                holder.grad, found = None, True
                self.sent.add(id(param))
            else:
                grad = None
            grads.append(grad)
        if not found:
            return None
        zeros = partial(torch.zeros, dtype=dtype, device=bucket.device)
        parts = [zeros(x.numel()) if grad is None else grad for x, grad in zip(bucket.params, grads, strict=True)]
        return _flatten_dense_tensors(parts).resolve_conj().detach()

    def _start(self, bucket: Bucket, flat: Tensor) -> None:
        # Dividing first keeps a half sum from overflowing. A lone gradient is no copy, and autograd may still read it.
        self._means[bucket] = flat = flat.div_(self._ranks) if len(bucket.params) > 1 else flat / self._ranks
        if flat.numel():
            self._flights[0].add(dist.all_reduce(flat, group=self._group, async_op=True))

    def _kept(self, bucket: Bucket, mean: Tensor) -> tuple[list[WeightStorage], Tensor]:
        """The storages that this rank has the means of, and those in the form that the step takes."""
        return bucket.storages, mean.to(bucket.device)

    def _each_mean(self) -> Iterator[tuple[WeightStorage, Tensor]]:
        for bucket in list(self._means):
            storages, mean = self._kept(bucket, self._means.pop(bucket))
            yield from zip(storages, _unflatten_dense_tensors(mean, [x.param for x in storages]), strict=True)


class OwnerExchange(Exchange):
    """Each gradient goes to its owner, which adds them up in float32.

    A bucket has few owners, so on many ranks it may be relayed: each rank adds up an equal slice of it, and sends that
    sum on to its owner.
    """

    def __init__(self, group: "dist.ProcessGroup", device: torch.device, owners: dict[int, tuple[Tensor, int]]) -> None:
        super().__init__(group, device)
        self._owners = owners
        self._flights = [InFlight(1), InFlight(1)]  # The gradients, and the sums that are relayed.

    def _owner(self, param: Tensor) -> int:
        return self._owners[id(param)][1]

    def _start(self, bucket: Bucket, flat: Tensor) -> None:
        first, last = bucket.bounds[self._rank : self._rank + 2]
        if bucket.owned[self._rank] and bucket not in self._means:
            self._means[bucket] = flat.new_zeros(last - first, dtype=_sum_dtype(flat.dtype))
        mean = self._means.get(bucket, flat.new_empty(0, dtype=_sum_dtype(flat.dtype)))
        for start, shares, relayed in bucket.pieces(self.limit // flat.itemsize):
            piece, target = flat[start : start + sum(shares)], mean[max(start - first, 0) :][: shares[self._rank]]
            if relayed:
                slices = _cuts(len(piece), self._ranks)
                self._scatter(piece, _overlaps(slices, 0, len(piece)), partial(self._relay, target, slices, shares))
            else:
                self._scatter(piece, shares, partial(self._add_up, target))

    def _scatter(self, piece: Tensor, shares: list[int], then: Callable[[Tensor], None]) -> None:
        """Send each rank its share. `then` gets this rank's, as a row from each rank."""
        rows = piece.new_empty(self._ranks, shares[self._rank])
        work = dist.all_to_all_single(rows.view(-1), piece, [rows.shape[1]] * self._ranks, shares, self._group, True)
        self._flights[0].add(work, partial(then, rows))

    def _add_up(self, target: Tensor, rows: Tensor) -> None:
        if not rows.numel():
            return
        # The CPU first makes a float32 copy of what it adds, so there it takes a block that stays in the cache.
        block = len(target) if traits(self._device).has_launches else max(_CACHED // self._ranks, 1)
        for part, columns in zip(target.split(block), rows.split(block, dim=1), strict=True):
            part.add_(columns.sum(0, dtype=target.dtype), alpha=1 / self._ranks)
        free(rows)

    def _relay(self, target: Tensor, slices: list[int], shares: list[int], rows: Tensor) -> None:
        self._add_up(mine := target.new_zeros(rows.shape[1]), rows)
        bounds, received = [0, *accumulate(shares)], torch.empty_like(target)
        incoming = _overlaps(slices, *bounds[self._rank : self._rank + 2])
        outgoing = _overlaps(bounds, *slices[self._rank : self._rank + 2])
        work = dist.all_to_all_single(received, mine, incoming, outgoing, self._group, True)
        self._flights[1].add(work, partial(target.add_, received))

    def _kept(self, bucket: Bucket, mean: Tensor) -> tuple[list[WeightStorage], Tensor]:
        return bucket.owned[self._rank], mean.to(bucket.device, bucket.wide_dtype)


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def _cuts(size: int, parts: int) -> list[int]:
    """The bounds of that many equal parts."""
    return [size * at // parts for at in range(parts + 1)]


def _overlaps(bounds: list[int], start: int, end: int) -> list[int]:
    """How much of the range from `start` to `end` lies between each two neighbours of `bounds`."""
    return [max(min(high, end) - max(low, start), 0) for low, high in pairwise(bounds)]
