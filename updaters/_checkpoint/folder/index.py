"""A section of a folder is a tree of values. Its tensors are stored apart, and its index has a marker for each."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._base.optimizers import State
from ..._base.tensors import PLAIN, is_dtensor, local

VERSION = 3
KEY = "$tensor"
"""In a marker, it has the key under which the tensor is stored."""

Keys = tuple[str, ...]
Layout = list[tuple[int, int | None]] | None
"""For each dimension of a DTensor's mesh, its size and the dimension of the tensor that it splits."""


def marker(key: str, tensor: Tensor) -> State:
    """A subclass or a sparse tensor cannot be cut into other shards, so it is pickled as it is."""
    part = local(tensor)
    pickled = type(part) not in PLAIN or part.layout is not torch.strided
    form = {"shape": list(tensor.shape), "dtype": tensor.dtype, "layout": layout(tensor)}
    return {KEY: key, **form, "on_host": tensor.device.type in ("cpu", "xla"), "pickled": pickled}


def is_marker(value: object) -> bool:
    return isinstance(value, dict) and KEY in value and "layout" in value


def layout(tensor: Tensor | None) -> Layout:
    if not is_dtensor(tensor):
        return None
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return [(size, getattr(placement, "dim", None)) for size, placement in pairs]


def map_leaves(fn: Callable[[Keys, Any], object], value: Any, path: Keys = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `fn(path, leaf)` in the place of each tensor or marker."""
    if isinstance(value, Tensor) or is_marker(value):
        return fn(path, value)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_leaves(fn, item, (*path, str(key)))
        return mapped
    if isinstance(value, list | tuple):
        items = [map_leaves(fn, item, (*path, str(at))) for at, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def prefix(stages: int, stage: int, rank: int) -> Keys:
    """What comes before the keys of a pipeline's stage, and before those whose values differ from rank 0's."""
    return (*([f"stage{stage}"] if stages > 1 else []), *([f"rank{rank}"] if rank else []))
