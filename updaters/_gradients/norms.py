"""Norms that are accurate on large tensors, and finite exactly when every element is."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.scalars import FLOAT32_MAX, Scalar, finite, nonfinite, wide_dtype
from .._base.tensors import HALF, safe_norm
from .._kernels.job import DTYPES, flat, is_dense

# A float32 sum drifts as it grows. A dot product of this length is within about 6e-5, even with outliers.
_DOT = 2**16
# A longer vector is measured in rows of this length, which is faster as well.
_ROW = 2**12
# Half-precision gradients are widened this many elements at a time.
_WIDENED = 2**19
# Up to this length, copying tensors together costs less than a call for each.
_SMALL = 2**12
# How many of those are copied together at a time.
_JOINED = 128
# Outside this range the squares of a float32 sum may have underflowed or overflowed.
_TRUSTED = (1e-14, 1e18)


class Norms(NamedTuple):
    joint: Scalar
    each: Tensor | None
    """It begins with the norm of each tensor. None where only `joint` was measured, which is then finite."""


def measure_now(tensors: list[Tensor], order: float) -> Norms:
    """For a host that may wait."""
    if order == 2 and tensors[0].dtype in (*DTYPES, torch.float64):
        norm = _quick_norm(tensors)
        if _TRUSTED[0] < norm < _TRUSTED[1]:
            return Norms(norm, None)
    return measure_each(tensors, order)


def measure_each(tensors: list[Tensor], order: float) -> Norms:
    """No value is read."""
    below_float64 = tensors[0].dtype in DTYPES
    if below_float64 and order in (1, 2, math.inf) and wide_dtype(tensors[0].device) is torch.float64:
        # One multi-tensor kernel on CUDA. The square of a float32 always fits in float64.
        each = torch.stack(torch._foreach_norm(tensors, order, dtype=torch.float64))
        return Norms(torch.linalg.vector_norm(each, order), each)
    each = (
        _two_range_norms(tensors)
        if below_float64 and order == 2
        else torch.stack([safe_norm(x, order) for x in tensors])
    )
    return Norms(safe_norm(each, order), each)


def _quick_norm(tensors: list[Tensor]) -> float:
    """The 2-norm in one read of the tensors, with no care for overflow. The host waits."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    if not tensors[0].is_cpu:
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))).item()
    vectors = _vectors(tensors)
    if tensors[0].dtype in HALF:
        vectors = (block.float() for vector in vectors for block in vector.split(_WIDENED))
    total, rows = 0.0, []
    for vector in vectors:
        if (size := vector.numel()) > _DOT:
            rows.append(torch.linalg.vector_norm(vector.unfold(0, _ROW, _ROW), dim=1))
            if not size % _ROW:
                continue
            vector = vector[-(size % _ROW) :]
        total += vector.dot(vector).item()
    return math.sqrt(total + (torch.cat(rows).double().square().sum().item() if rows else 0))


def _vectors(tensors: list[Tensor]) -> Iterator[Tensor]:
    """All elements, in few vectors."""
    small = []
    for tensor, size in zip(tensors, map(Tensor.numel, tensors), strict=True):
        if size <= _SMALL:
            small.append(tensor)
            continue
        yield flat(tensor) if is_dense(tensor) else tensor.reshape(-1)
    for start in range(0, len(small), _JOINED):
        # `cat` of flattened tensors, with the loop in C++.
        yield torch._utils._flatten_dense_tensors(small[start : start + _JOINED])


def _two_range_norms(tensors: list[Tensor]) -> Tensor:
    """2-norms without float64, in few operators: as they are, and shrunk in case that overflows."""
    shrink = 2.0**-80
    tensors = [tensor.float() for tensor in tensors]
    plain = torch.stack([torch.linalg.vector_norm(tensor) for tensor in tensors])
    shrunk = torch.stack([torch.linalg.vector_norm(tensor * shrink) for tensor in tensors])
    restored = (shrunk / shrink).clamp(max=FLOAT32_MAX)
    return torch.where(nonfinite(plain) & finite(shrunk), restored, plain)  # type: ignore[arg-type]
