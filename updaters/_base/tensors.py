"""Facts about tensors that several parts need."""

import copy
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import torch
from torch import Tensor

from .._devices.traits import traits
from .scalars import wide_dtype

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

T = TypeVar("T")

HALF = (torch.float16, torch.bfloat16)
PLAIN = frozenset((Tensor, torch.nn.Parameter))
storage_id = torch._C._storage_id  # type: ignore[attr-defined]


def is_dtensor(tensor: object) -> "TypeGuard[DTensor]":
    if type(tensor) in PLAIN:
        return False
    # The module is slow to import, and no DTensor exists until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, in the same memory. Any other tensor is returned as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def whole(tensor: T) -> T:
    """All of a DTensor, on its mesh's device. Under FSDP2's CPU offload, the shards are not there."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[return-value, attr-defined]


def shard_of(tensor: Tensor, like: "DTensor") -> Tensor:
    """The part of a whole tensor that this rank has of `like`, as a view."""
    (chunk,) = like.__create_chunk_list__()
    return box(tensor, chunk.offsets, chunk.sizes)


def box(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def shard_count(tensor: Tensor) -> int:
    """The number of ranks that a tensor is split over."""
    count = 1
    if is_dtensor(tensor):
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
            count *= 1 if placement.is_replicate() else size
    return count


def overlapping(tensors: Sequence[Tensor], by_address: bool = False) -> list[int]:
    """The positions of those to leave out, so that no two of the rest share memory.

    They are compared by their storages, or `by_address` on a device whose addresses are those of memory.
    """
    with suppress(RuntimeError):  # A sparse tensor has no storage.
        if not by_address and len(set(map(storage_id, tensors))) == len(tensors):
            return []
    spans, found = [], []
    for at, x in enumerate(tensors):
        if type(x) in PLAIN and x.layout is torch.strided and (size := x.nbytes):
            if not x.is_contiguous():
                size = x.itemsize * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)))
            owner, start = (0, x.data_ptr()) if by_address else (storage_id(x), x.storage_offset() * x.itemsize)
            spans.append((owner, start, at, size))
    taken: tuple[Any, Any] = 0, 0
    for owner, start, at, size in sorted(spans):
        if (owner, start) < taken:
            found.append(at)
        else:
            taken = owner, start + size
    return found


def safe_norm(tensor: Tensor, order: float) -> Tensor:
    """The norm, taken in units of the largest element so that no power overflows."""
    size = tensor.abs()
    size = size.float() if size.dtype in HALF else size
    peak = size.max()
    relative = size / torch.where(peak > 0, peak, 1.0)
    # NaN and inf come through this sum. On some devices they do not come through `max`.
    total = relative.sum() if order == math.inf else relative.pow(order).sum()
    dtype = torch.promote_types(size.dtype, wide_dtype(size.device))
    norm = peak.to(dtype) if order == math.inf else peak.to(dtype) * total.to(dtype).pow(1 / order)
    return torch.where(total - total == 0, norm.clamp(max=torch.finfo(dtype).max), total)


def copy_like(source: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of `source` with the device and memory layout of `like`, and by default its dtype too."""
    if source.layout is not torch.strided:
        return source.to(like.device, dtype or like.dtype, copy=True)
    return torch.empty_like(like, dtype=dtype).copy_(source)


def copy_for(value: Tensor, param: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in the parameter's layout, which the kernels need. A subclass with its own operators has no such one."""
    if type(local(param)).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return copy_like(value, param, dtype)
    return value.to(param.device, dtype or param.dtype, copy=True)


def merged(half: Tensor, master: Tensor, out: Tensor | None = None) -> Tensor:
    """The master where it still rounds to the half weight. Elsewhere someone wrote to the weight, and that counts."""
    rounded = master.to(half.dtype)
    traits(half.device).keep_rounding(rounded)
    return torch.where(rounded == half, master, half.float(), out=out)


def for_each(operator: Callable[..., object], targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Call a `torch._foreach_*` operator once for each device and dtype. On a mix, CUDA's can be wrong."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        group = groups[target.device, target.dtype, source.device, source.dtype]
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        operator(*group)


def map_tensors(fn: Callable[[Tensor], object], value: T) -> T:
    """A copy of nested tuples, lists and dicts, with `fn` applied to each tensor.

    torch's `tree_map_only` would not enter subclasses of these. Another class joins in with a `_map_tensors` method.
    """
    mapped: Any = value
    if isinstance(value, Tensor):
        mapped = fn(value)
    elif isinstance(value, dict):
        mapped = copy.copy(value)  # Keeps the class, and a defaultdict's factory.
        for key, item in value.items():
            mapped[key] = map_tensors(fn, item)
    elif isinstance(value, list | tuple):
        items = [map_tensors(fn, item) for item in value]
        mapped = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif hasattr(type(value), "_map_tensors"):
        mapped = mapped._map_tensors(fn)
    return mapped
