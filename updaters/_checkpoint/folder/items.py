"""What each rank could write. From these items the ranks see what they have in common, and who writes it.

Each key of the tree has an index, which is its value with a marker in the place of each tensor.
"""

import hashlib
import io
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.optimizers import State
from ..._base.saved import Path, is_opaque, layout_of, map_leaves
from ..._base.tensors import is_dtensor, local
from ..._devices.traits import off_graph, traits
from . import files
from .ranks import AllRanks, raw_bytes

_ROW = 1021 * 8  # An odd number of words, so that a change of sign in each does not cancel.


class WriteItem(NamedTuple):
    """What a rank tells the others of a tensor, of its shard of one, or of a pickled value."""

    path: Path
    nbytes: int
    checksum: bytes | None = None
    """None for a shard, and for what only its owner has."""
    dtype: torch.dtype | None = None
    """None for a pickled value."""
    shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


class WriteItems:
    def __init__(self, ranks: AllRanks) -> None:
        self._ranks, self._items, self._indices = ranks, dict[str, WriteItem](), dict[str, Any]()
        self.values: dict[str, Any] = {}
        """What this rank could write under each key."""

    def add_tensors(self, common: State, owned: State) -> State:
        """Returns the index of what this rank alone has."""
        self._indices = map_leaves(partial(self._add_tensor, owned=False), common, Tensor)
        return map_leaves(partial(self._add_tensor, owned=True), owned, Tensor)

    def add_indices(self, owned: Sequence[State], header: State) -> dict[str, WriteItem]:
        """Each index also lists what the `owned` indices of the stage's ranks do. Returns all of this rank's items."""
        for name, index in reduce(_merged, owned, self._indices).items():
            self._add_pickled(("index", name), index)
        self._add_pickled((files.HEADER,), header)
        return self._items

    def _add_pickled(self, path: Path, value: object, nbytes: int = 0, owned: bool = False) -> None:
        digest = None if owned else _pickle_checksum(path, value) if self._ranks.per_stage > 1 or not nbytes else b""
        self._add(value, WriteItem(path, nbytes, digest))

    def _add_tensor(self, path: Path, tensor: Tensor, owned: bool) -> object:
        path = tuple(map(str, path))
        while (key := ".".join(path)) in self.values:  # As with the keys 1 and "1" of one dict.
            path = (*path[:-1], path[-1] + "'")
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{key} has no values yet. Initialise the model before you save it.")
        part, shape = local(tensor.detach()), tuple(tensor.shape)
        nbytes = part.numel() * part.itemsize
        if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"{key} is a DTensor of partial values. Redistribute it before you save it.")
        if is_opaque(tensor):
            self._add_pickled(path, part, nbytes, owned)
        elif is_dtensor(tensor):
            (chunk,) = tensor.__create_chunk_list__()
            self._add(part, WriteItem(path, nbytes, None, part.dtype, shape, tuple(chunk.offsets), tuple(chunk.sizes)))
        else:
            digest = None if owned else _checksum(part) if self._ranks.per_stage > 1 else b""
            self._add(part, WriteItem(path, nbytes, digest, part.dtype, shape, (0,) * part.ndim, shape))
        on_host = tensor.is_cpu or traits(tensor.device).records_graph
        form = {"shape": list(shape), "dtype": tensor.dtype, "layout": layout_of(tensor)}
        return {files.MARKER: key, **form, "on_host": on_host, "pickled": is_opaque(tensor)}

    def _add(self, value: object, item: WriteItem) -> None:
        key = ".".join(item.path)
        self.values[key], self._items[key] = value, item


def _merged(index: Any, part: Any) -> Any:
    """Two trees of one shape, whose innermost dicts have different keys."""
    if isinstance(index, list):
        return list(map(_merged, index, part))
    return index | {key: _merged(index[key], value) if key in index else value for key, value in part.items()}


def _checksum(tensor: Tensor) -> bytes:
    """A hash of the sums of the rows and of the columns of its words, which the tensor's own device can add up."""
    data = off_graph(tensor).contiguous().view(-1)
    if data.nbytes < 4 * _ROW:
        return hashlib.sha256(raw_bytes(data)).digest()
    data = (data.clone() if data.storage_offset() else data).view(torch.uint8)
    end = len(data) // _ROW * _ROW
    words = data[:end].view(torch.int64).view(-1, _ROW // 8)
    return hashlib.sha256(b"".join(map(raw_bytes, (words.sum(0), words.sum(1), data[end:])))).digest()


def _pickle_checksum(path: Path, value: object) -> bytes:
    try:
        torch.save(_without_sets(value), file := io.BytesIO())
    except Exception as error:
        raise TypeError(f"A value in {path[-1]} cannot be pickled: {error}. Use plain values and tensors.") from error
    return hashlib.sha256(file.getbuffer()).digest()


def _without_sets(value: object) -> object:
    """The order of a set of strings differs between processes."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value) is dict:
        return {key: _without_sets(item) for key, item in value.items()}
    return list(map(_without_sets, value)) if isinstance(value, list | tuple) else value
