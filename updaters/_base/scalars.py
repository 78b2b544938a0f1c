"""Arithmetic on single values, which may be Python numbers or 0-dim tensors.

A host that runs ahead of its device cannot know the norm or the skip flag, so for it they are tensors. An eager
host reads them anyway, and goes on with Python numbers, which are a hundred times cheaper. These lines serve both.
"""

import ctypes

import torch
from torch import Tensor

from .._devices.traits import traits

Scalar = float | Tensor
Flag = bool | Tensor

FLOAT32_MAX = torch.finfo(torch.float32).max


def wide_dtype(device: torch.device) -> torch.dtype:
    return traits(device).wide_dtype


def as_tensor(value: Scalar, device: torch.device, dtype: torch.dtype, copy: bool = False) -> Tensor:
    """To make one of a number, the host does not wait."""
    if isinstance(value, Tensor):
        value = value if value.device == device else value.to(device)
        return value.to(dtype) if value.dtype is not dtype else value.clone() if copy else value
    if dtype is torch.float32 and abs(value) > FLOAT32_MAX:
        value = ctypes.c_float(value).value  # torch refuses a number that would round to inf.
    return traits(device).make_scalar(value, device, dtype)


def read(value: Scalar) -> float:
    """The Python number or bool. For a tensor, the host waits."""
    return (value if value.is_cpu else value.cpu()).item() if isinstance(value, Tensor) else value


def to_float32(value: Scalar) -> Scalar:
    return value.float() if isinstance(value, Tensor) else ctypes.c_float(value).value


def finite(value: Scalar) -> Flag:
    """`isfinite`, in operators that every device has in float32."""
    return (value - value) == 0


def nonfinite(value: Scalar) -> Flag:
    return (value - value).bool() if isinstance(value, Tensor) else (value - value) != 0


def reaches(value: Tensor, limit: float) -> Tensor:
    """`value >= limit`. To compare a float32 with a Python number would bring float64 into a compiled graph."""
    return value >= limit if value.dtype is torch.float64 else value - limit >= 0


def negate(flag: Flag) -> Flag:
    return ~flag if isinstance(flag, Tensor) else not flag


def either(first: Flag, second: Flag) -> Flag:
    return second if first is False else first if second is False else first | second


def where(flag: Flag, yes: Scalar, no: Scalar) -> Scalar:
    return torch.where(flag, yes, no) if isinstance(flag, Tensor) else yes if flag else no


def at_least(value: Scalar, least: Scalar) -> Scalar:
    """NaN stays NaN."""
    if isinstance(value, Tensor):
        return value.clamp(min=least)  # type: ignore[arg-type]
    return least.clamp(min=value) if isinstance(least, Tensor) else max(value, least)


def at_most(value: Scalar, most: float) -> Scalar:
    return value.clamp(max=most) if isinstance(value, Tensor) else min(value, most)


def nonzero(value: Scalar) -> Scalar:
    """1 in the place of 0, for a divisor."""
    return where(value == 0, 1.0, value)


def is_one(value: Scalar) -> bool:
    """Whether the value is known to be 1 without reading a tensor."""
    return not isinstance(value, Tensor) and value == 1


def times(first: Scalar, second: Scalar) -> Scalar:
    return second if is_one(first) else first if is_one(second) else first * second


def over(first: Scalar, second: Scalar) -> Scalar:
    return first if is_one(second) else first / second
