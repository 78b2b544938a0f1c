"""What each rank could write. From these items the first rank sees what they have in common, and who writes it.

Each key of the tree has an index, which is its value with a marker in the place of each tensor.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.optimizers import State
from ..._base.saved import LeftOut, Path, is_opaque, layout_of, map_leaves, memory_of
from ..._base.tensors import is_dtensor, local
from ..._devices.traits import off_graph, traits
from .contents import HEADER, MARKER
from .values import encode, tensor_digest, value_digest


class WriteItem(NamedTuple):
    """What a rank says of a tensor, of its shard of one, or of a pickled value."""

    path: list[str]
    source: str
    """The key of the value that is to be written. For a tied weight, that is the first of its keys."""
    nbytes: int
    digest: str | None
    """None for a shard, and for what only its owner has."""
    dtype: str | None
    """None for a pickled value."""
    shape: list[int]
    offsets: list[int]
    sizes: list[int]


class WriteItems:
    """With `compared`, other ranks may have replicas of this rank's values."""

    def __init__(self, compared: bool) -> None:
        self._compared, self._indices = compared, dict[str, Any]()
        self._first: dict[object, tuple[WriteItem, Tensor]] = {}  # By a tensor's memory, which this keeps in use.
        self._loadable: set[type] = set()
        self.items: dict[str, WriteItem] = {}
        self.values: dict[str, Tensor | bytes] = {}
        """By the items' sources."""

    def add_tensors(self, common: State, owned: State) -> State:
        """Returns the index of what this rank alone has."""
        self._indices = map_leaves(partial(self._add_tensor, owned=False), common, Tensor | LeftOut)
        return map_leaves(partial(self._add_tensor, owned=True), owned, Tensor)

    def add_indices(self, owned: Sequence[State], header: State) -> None:
        """Each index also lists what the `owned` indices of the stage's ranks do."""
        indices = {("index", name): index for name, index in reduce(_merged, owned, self._indices).items()}
        for path, value in (indices | {(HEADER,): header}).items():
            self.values[key := ".".join(path)] = encode(value, path[-1])
            digest = value_digest(value) if self._compared else ""
            self.items[key] = WriteItem(list(path), key, 0, digest, None, [], [], [])

    def _add_tensor(self, path: Path, tensor: Tensor | LeftOut, owned: bool) -> State:
        if isinstance(tensor, LeftOut):
            return {MARKER: None, "shape": list(tensor.shape), "dtype": tensor.dtype, "layout": tensor.layout}
        names = list(map(str, path))
        while (key := ".".join(names)) in self.items:  # As with the keys 1 and "1" of one dict.
            names[-1] += "'"
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{key} has no values yet. Initialise the model before you save it.")
        if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"{key} is a DTensor of partial values. Redistribute it before you save it.")
        if (memory := (memory_of(tensor) or id(tensor), owned)) not in self._first:
            self._first[memory] = self._describe(key, tensor, owned), tensor
        self.items[key] = self._first[memory][0]._replace(path=names)
        on_host = tensor.is_cpu or traits(tensor.device).records_graph
        form = {"shape": list(tensor.shape), "dtype": tensor.dtype, "layout": layout_of(tensor)}
        return {MARKER: key, **form, "on_host": on_host, "pickled": is_opaque(tensor)}

    def _describe(self, key: str, tensor: Tensor, owned: bool) -> WriteItem:
        self.values[key] = part = local(tensor.detach())
        nbytes, shape, digest = part.numel() * part.itemsize, list(tensor.shape), None if owned else ""
        if is_opaque(tensor):
            if type(part) not in self._loadable:
                encode(part, key)
                self._loadable.add(type(part))
            digest = value_digest(part) if self._compared and not owned else digest
            return WriteItem([], key, nbytes, digest, None, [], [], [])
        if is_dtensor(tensor):
            (chunk,) = tensor.__create_chunk_list__()
            return WriteItem([], key, nbytes, None, str(part.dtype), shape, list(chunk.offsets), list(chunk.sizes))
        digest = tensor_digest(off_graph(part)) if self._compared and not owned else digest
        return WriteItem([], key, nbytes, digest, str(part.dtype), shape, [0] * part.ndim, shape)


def _merged(index: Any, part: Any) -> Any:
    """Two trees of one shape, whose innermost dicts have different keys."""
    if isinstance(index, list):
        return list(map(_merged, index, part))
    for key, value in part.items():
        index[key] = _merged(index[key], value) if key in index else value
    return index
