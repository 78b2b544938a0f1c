"""What the kernels are given: a `Job` is one tensor's step, and a `Batch` is many jobs that are alike."""

import math
import struct
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Protocol

import torch
from torch import Tensor, bfloat16, float16, float32, int8, strided, uint8

from .._base.tensors import PLAIN

BLOCK = 32
"""This many elements of an 8-bit moment, in memory order, share one scale."""

DTYPES = (float32, bfloat16, float16)
# The place in an address of its bits 40 to 47. If one of them is set, it lies beyond any offset from address 0.
_HIGH_BYTE = 5 if sys.byteorder == "little" else 2


@dataclass(slots=True, eq=False)
class Settings:
    """The options of one parameter group, with torch's meanings."""

    adam: bool
    lr: float | Tensor
    """A tensor is 0-dim and on the weights' device, and is not read on the host."""
    beta1: float
    """For SGD, the momentum."""
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    decoupled: bool = False
    maximize: bool = False
    dampening: float = 0.0
    nesterov: bool = False

    @property
    def ratio_bound(self) -> float:
        """The largest `exp_avg / sqrt(exp_avg_sq)` that exact Adam can reach. 8-bit moments are held to it."""
        if self.beta1**2 >= self.beta2:
            return math.inf
        return (1 - self.beta1) / math.sqrt((1 - self.beta2) * (1 - self.beta1**2 / self.beta2))


@dataclass(slots=True, eq=False)
class Job:
    """All that one tensor's step reads and writes. A kernel may be given only a job that `fits`."""

    settings: Settings
    weight: Tensor
    """The model's. If it is half, there is either a `master` or `extra_bits`."""
    grad: Tensor
    """float32 or half. It is never written."""
    step: Tensor | None = None
    """The float32 count of steps, which the kernel raises. Adam and all 8-bit storage need it. See `next_count`."""
    exp_avg: Tensor | None = None
    """float32, or int8 with `exp_avg_scale`. For SGD, the momentum buffer if there is one."""
    exp_avg_sq: Tensor | None = None
    """float32, or uint8 with `exp_avg_sq_scale`."""
    max_exp_avg_sq: Tensor | None = None
    """float32, for amsgrad."""
    master: Tensor | None = None
    extra_bits: Tensor | None = None
    exp_avg_scale: Tensor | None = None
    exp_avg_sq_scale: Tensor | None = None
    ema: Tensor | None = None
    """A float32 average, which moves toward the new precise weight."""
    first_step: bool = False
    """SGD's momentum buffer is new, and becomes the gradient itself."""
    model_write_wins: bool = False
    """Where the master no longer rounds to the weight, someone wrote to the weight, and that value counts."""

    def fits(self) -> bool:
        """Whether the tensors are what a walk over raw memory assumes: dense, in one order, of these dtypes."""
        weight, grad, adam, eight_bit = self.weight, self.grad, self.settings.adam, self.exp_avg_scale is not None
        if not (
            (self.master is not None) + (self.extra_bits is not None) == (weight.dtype is not float32)
            and (self.exp_avg is not None or not (adam or eight_bit))
            and (self.exp_avg_sq is not None) == adam
            and (self.exp_avg_sq_scale is not None) == (adam and eight_bit)
            and (self.max_exp_avg_sq is None or (adam and not eight_bit))
            and (self.step is not None or not (adam or eight_bit or self.extra_bits is not None))
            and weight.dtype in DTYPES
            and (grad_dtype := grad.dtype) in DTYPES
            and is_dense(weight)
        ):
            return False
        on_cpu, device, shape, contiguous = weight.is_cpu, weight.device, weight.shape, weight.is_contiguous()
        for tensor, dtype in (
            (grad, grad_dtype),
            (self.exp_avg, int8 if eight_bit else float32),
            (self.exp_avg_sq, uint8 if eight_bit else float32),
            (self.max_exp_avg_sq, float32),
            (self.master, float32),
            (self.extra_bits, int8),
            (self.ema, float32),
        ):
            if tensor is not None and not (
                _is_plain(tensor)
                and tensor.dtype is dtype
                and (tensor.is_cpu if on_cpu else tensor.device == device)
                and tensor.shape == shape
                and (tensor.is_contiguous() if contiguous else same_order(tensor, weight))
            ):
                return False
        if eight_bit:
            for scales in (self.exp_avg_scale, self.exp_avg_sq_scale):
                if not _is_vector(scales, bfloat16, -(-weight.numel() // BLOCK), device):
                    return False
        return _is_vector(self.step, float32, 1, device)


TENSOR_FIELDS = tuple(field.name for field in fields(Job) if field.type in (Tensor, Tensor | None))


@dataclass(slots=True, eq=False)
class Batch:
    """Jobs with the same settings, flags, device and dtypes, as one list for each kind of tensor.

    A kernel's table can be filled from these lists a column at a time, which costs far less Python than a row does.
    """

    settings: Settings
    tensors: dict[str, list[Tensor]]
    """By the name of the field of `Job`. A field that is None in these jobs is left out."""
    addresses: Mapping[str, Sequence[int]]
    """The `data_ptr()` of each of those tensors, as read in this update."""
    sizes: list[int]
    """The number of elements of each weight."""
    first_step: bool = False
    model_write_wins: bool = False

    @classmethod
    def of(cls, *jobs: Job) -> "Batch":
        first = jobs[0]
        names = [name for name in TENSOR_FIELDS if getattr(first, name) is not None]
        tensors = {name: [getattr(job, name) for job in jobs] for name in names}
        sizes = [job.weight.numel() for job in jobs]
        return cls(first.settings, tensors, addresses_of(tensors), sizes, first.first_step, first.model_write_wins)

    def jobs(self) -> Iterator[Job]:
        for row in zip(*self.tensors.values(), strict=True):
            tensors = dict(zip(self.tensors, row, strict=True))
            yield Job(self.settings, **tensors, first_step=self.first_step, model_write_wins=self.model_write_wins)


def words(numbers: Sequence[int]) -> array:
    """As int64, the form that the kernels read. `array` itself converts numbers more slowly than `struct` does."""
    return numbers if isinstance(numbers, array) else array("q", struct.Struct(f"{len(numbers)}q").pack(*numbers))


def addresses_of(tensors: dict[str, list[Tensor]]) -> dict[str, array]:
    return {name: words(tuple(map(Tensor.data_ptr, column))) for name, column in tensors.items()}


Columns = tuple[Sequence[int], Sequence[int]]
"""The sizes of some tensors, and their addresses."""


class Kernels(Protocol):
    """One formulation of the two passes. All tensors of a call are on one device, and none is empty."""

    def norms(self, tensors: Sequence[Tensor], columns: Columns) -> Tensor:
        """The 2-norm of each tensor, and last that of all together, in float64.

        The tensors are dense and share one of `DTYPES`. A norm is finite exactly when all of its elements are.
        """

    def step(self, batches: Sequence[Batch], divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> None:
        """Step with the gradients over `divisor`, or change nothing at all if the 0-dim bool `skip` is true.

        A tensor `divisor` is 0-dim and float64, and may lie beyond float32's range. Each `ema` moves by `ema_rate`
        of its distance to the weight. The caller tells autograd of the writes.
        """


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of real memory, in any order of the dimensions."""
    return _is_plain(tensor) and fills_memory(tensor)


def dense_columns(tensors: Sequence[Tensor]) -> Columns | None:
    """None if one of these strided tensors is of a subclass, or has gaps or no memory."""
    if set(map(type, tensors)) <= PLAIN and (
        all(map(Tensor.is_contiguous, tensors)) or all(map(fills_memory, tensors))
    ):
        addresses = words(tuple(map(Tensor.data_ptr, tensors)))
        return (list(map(Tensor.numel, tensors)), addresses) if have_memory(tensors, addresses) else None
    return None


def have_memory(tensors: Sequence[Tensor], addresses: array) -> bool:
    return 0 not in addresses.tobytes()[_HIGH_BYTE::8] or all(map(_has_memory, tensors))


def fills_memory(tensor: Tensor) -> bool:
    """Whether the strides leave no gaps and no overlaps."""
    return tensor.layout is strided and (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or _in_memory_order(tensor).is_contiguous()
    )


def flat(tensor: Tensor) -> Tensor:
    """A view of a dense tensor as a vector, in memory order."""
    return (tensor if tensor.is_contiguous() else _in_memory_order(tensor)).view(-1)


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape lie alike in memory. The stride of a dimension of size 1 means nothing."""
    ours, theirs = first.stride(), second.stride()
    return ours == theirs or all(a == b for size, a, b in zip(first.shape, ours, theirs, strict=True) if size > 1)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is strided and not tensor.is_neg() and _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    """Memory starts at address 0 in a recorded graph, and where sharding or offloading has freed it."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize or tensor.numel() == 0


def _is_vector(tensor: Tensor | None, dtype: torch.dtype, length: int, device: torch.device) -> bool:
    return tensor is None or (
        _is_plain(tensor)
        and tensor.dtype is dtype
        and tensor.numel() == length
        and tensor.device == device
        and tensor.is_contiguous()
    )
