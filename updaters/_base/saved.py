"""A tensor in a checkpoint. Its form is known at once, and its values are read only when they are needed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Any

import torch
from torch import Tensor

from .._devices.traits import traits
from .tensors import PLAIN, is_dtensor, local, storage_id

Path = tuple[Any, ...]
"""The keys and positions that lead to a value in a tree of dicts, lists and tuples."""
Layout = list[tuple[int, int | None]] | None
"""For each dimension of a DTensor's mesh, its size and the dimension of the tensor that it splits."""


class SavedTensor(ABC):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, layout: Layout, opaque: bool) -> None:
        self.shape, self.dtype, self.layout = torch.Size(shape), dtype, layout
        self.opaque = opaque
        """Whether it is sparse or of a subclass, and so cannot be converted or cut into other shards."""

    @abstractmethod
    def can_read(self, like: Tensor) -> bool:
        """Whether it can be sharded as `like` is."""

    @abstractmethod
    def read(self, like: Tensor | None = None, placements: Sequence[Any] | None = None, own: bool = False) -> Tensor:
        """The values. If `like` is a DTensor, they are split on its mesh, as it is or else by `placements`.

        The caller may keep the result and write to it only with `own`.
        """


class LeftOut(SavedTensor):
    """A parameter of which `frozen=False` has saved only the form."""

    def can_read(self, like: Tensor) -> bool:
        return False

    def read(self, like: Tensor | None = None, placements: Sequence[Any] | None = None, own: bool = False) -> Tensor:
        raise ValueError("it was saved with frozen=False, and lacks a tensor that is needed")


def memory_of(tensor: Tensor) -> object:
    """Equal for tensors that are the same view of the same memory. None where that cannot be told."""
    if type(tensor) not in PLAIN or tensor.layout is not torch.strided or traits(tensor.device).records_graph:
        return None
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def layout_of(tensor: object) -> Layout:
    if not is_dtensor(tensor):
        return None
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return [(size, getattr(placement, "dim", None)) for size, placement in pairs]


def is_opaque(tensor: Tensor) -> bool:
    return type(part := local(tensor)) not in PLAIN or part.layout is not torch.strided


def check_like(name: str, value: object, like: Tensor, may_be_sparse: bool = False) -> None:
    """Refuse a saved value that could not be copied into `like`."""
    if not isinstance(value, SavedTensor):
        raise ValueError(f"{name} is a {type(value).__name__}, and not a tensor")
    if value.shape != like.shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, and needs {tuple(like.shape)}")
    if value.opaque and not may_be_sparse and not is_opaque(like):
        raise ValueError(f"{name} is sparse or a tensor subclass, and needs to be a plain tensor")
    if not value.can_read(like):
        raise ValueError(
            f"{name} is sharded in another way than it was saved, which only a folder of plain tensors can convert"
        )


def read_all(tree: Any) -> Any:
    """A copy with tensors that are the caller's own."""
    return map_leaves(lambda _, saved: saved.read(own=True), tree, SavedTensor)


def map_leaves(fn: Callable[[Path, Any], object], tree: Any, kind: type | UnionType, path: Path = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `fn(path, leaf)` in the place of each instance of `kind`."""
    if isinstance(tree, kind):
        return fn(path, tree)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # Keeps the class, and a defaultdict's factory.
        for key, item in tree.items():
            mapped[key] = map_leaves(fn, item, kind, (*path, key))
        return mapped
    if isinstance(tree, list | tuple):
        items = [map_leaves(fn, item, kind, (*path, at)) for at, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def leaves(tree: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(item, (*path, key))
    else:
        yield path, tree
