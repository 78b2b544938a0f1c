"""Collectives over many tensors, a bucket at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .._kernels.job import DTYPES

# DDP's default, which bounds the extra memory as well.
BUCKET_BYTES = 25 * 2**20
# On the CPU, copying a tensor of this size into a bucket and out again takes longer than a call of its own.
_ALONE_ON_CPU = 2**22


def buckets(
    tensors: Iterable[Tensor], kind: Callable[[Tensor], object] = attrgetter("device", "dtype"), limit: int = 0
) -> Iterator[list[Tensor]]:
    """Lists of tensors of one `kind`, with at most `limit` bytes. A large or a sparse one is alone; none is empty."""
    filling: dict[object, list[Tensor]] = {}
    room: dict[object, int] = {}
    limit = limit or BUCKET_BYTES
    for tensor in filter(Tensor.numel, tensors):
        if tensor.is_sparse or (size := tensor.nbytes) >= limit or (size >= _ALONE_ON_CPU and tensor.is_cpu):
            yield [tensor]
            continue
        if size > room.get(key := kind(tensor), -1):
            if key in filling:
                yield filling[key]
            filling[key], room[key] = [], limit
        filling[key].append(tensor)
        room[key] -= size
    yield from filling.values()


class InFlight:
    """Collectives that have been started, each with what is to follow it. Only `limit` of them are left running.

    That depends on their number alone and never on timing, so what follows may itself start a collective.
    """

    def __init__(self, limit: float) -> None:
        self._limit, self._running = limit, deque[tuple[Any, Iterable[Callable[[], object]]]]()

    def add(self, work: Any, *then: Callable[[], object]) -> None:
        self._running.append((work, then))
        self.wait(self._limit)

    def wait(self, left: float = 0) -> None:
        while len(self._running) > left:
            work, then = self._running.popleft()
            work.wait()
            for each in then:
                each()


def all_reduce_mean(tensors: list[Tensor], group: "dist.ProcessGroup", device: torch.device) -> None:
    """Average in place, on `device`. Dividing first keeps a sum of half-precision gradients from overflowing."""
    size = dist.get_world_size(group)
    for bucket in buckets(tensors):
        if bucket[0].is_sparse:
            mean = bucket[0].coalesce() / size
            dist.all_reduce(mean, group=group)
            bucket[0].copy_(mean)
            continue
        flat = _flatten(bucket, device).div_(size)
        dist.all_reduce(flat, group=group)
        _unpack(bucket, flat, changed=True)


def broadcast(sends: Iterable[tuple[int, list[Tensor]]], group: "dist.ProcessGroup", device: torch.device) -> None:
    """Give all ranks the values that a rank of the group has in a bucket, for each such pair. They travel on `device`.

    A tensor that travels in its own memory overlaps with all others. Of the rest, two buckets exist at a time.
    """
    rank, in_place, packed = dist.get_rank(group), InFlight(math.inf), InFlight(1)
    for source, bucket in sends:
        flat = _flatten(bucket, device) if source == rank else _room_for(bucket, device)
        sent = flat if flat.dtype in DTYPES else flat.view(torch.uint8)  # Every backend knows bytes.
        work = dist.broadcast(sent, group=group, group_src=source, async_op=True)
        flight = in_place if flat.data_ptr() == bucket[0].data_ptr() else packed
        flight.add(work, partial(_unpack, bucket, flat, changed=source != rank))
    packed.wait()
    in_place.wait()


def free(buffer: Tensor) -> None:
    """The backend's thread may hold on to the tensor, whose memory would then stand beside the next bucket's."""
    buffer.untyped_storage().resize_(0)


def _flatten(bucket: list[Tensor], device: torch.device) -> Tensor:
    return _flatten_dense_tensors(bucket).resolve_conj().data.to(device)


def _room_for(bucket: list[Tensor], device: torch.device) -> Tensor:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        return _flatten(bucket, device)
    return torch.empty(sum(map(Tensor.numel, bucket)), dtype=bucket[0].dtype, device=device)


def _unpack(bucket: list[Tensor], flat: Tensor, changed: bool) -> None:
    copied = flat.data_ptr() != bucket[0].data_ptr()  # One contiguous tensor was not copied to flatten it.
    if changed and copied:
        torch._foreach_copy_(bucket, _unflatten_dense_tensors(flat.to(bucket[0].device), bucket))
    elif changed:
        torch.autograd.graph.increment_version(bucket)
    if copied:
        free(flat)
