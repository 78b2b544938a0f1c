"""Reading a checkpoint's indices, and any shard of any of its tensors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ..._base.optimizers import State
from ..._base.saved import LeftOut, SavedTensor, layout_of
from ..._base.tensors import box, is_dtensor, local
from ..._devices.traits import traits
from .. import older
from ..transaction import Damaged
from .contents import DTYPES, HEADER, MARKER, Chunk, prefix, tensor_metadata
from .data import DataFiles
from .files import HIDDEN
from .values import decode


class Reader:
    """Reads for one rank of one stage: its own value of a key if that was saved, and else rank 0's."""

    def __init__(self, data: DataFiles) -> None:
        self.data, self._entries = data, data.contents.entries
        header = self.unpickle(HEADER)
        self.version, self.stages, self.per_stage = header["version"], header["stages"], header["ranks"]
        if self.version != data.contents.version:
            raise Damaged(f"its file {HIDDEN} has lost its checksums")
        self.device = torch.device("cpu")
        """Where a tensor goes that was saved from an accelerator."""
        self.sharded: Sequence[DTensor] = ()
        """A saved DTensor that belongs to no known parameter is split as one of these is."""

    def differing(self) -> list[list[str]]:
        """The paths at which some rank, in any stage, saved another value than rank 0."""
        paths = (entry.path[self.stages > 1 :] for entry in self._entries.values())
        return [path[1:] for path in paths if path and path[0].startswith("rank")]

    def tree(self, stage: int, rank: int, is_wanted: Callable[[str], bool]) -> State:
        """Some of the sections, in today's form whatever the format."""
        start = [*prefix(self.stages, stage, 0), "index"]
        names = [entry.path[-1] for entry in self._entries.values() if entry.path[:-1] == start]
        tree = {name: self.section(name, stage, rank) for name in filter(is_wanted, names)}
        return older.read_folder(tree) if self.version == 3 else tree

    def section(self, name: str, stage: int, rank: int) -> Any:
        """It has a `SavedTensor` for each tensor, and is None if it was not saved."""

        def stored(key: str) -> str:
            keys = [".".join((*prefix(self.stages, stage, each), key)) for each in (rank, 0)]
            return keys[0] if keys[0] in self._entries else keys[1]

        def with_tensors(value: Any) -> Any:
            if isinstance(value, dict) and MARKER in value and "layout" in value:
                if value[MARKER] is None:
                    return LeftOut(value["shape"], value["dtype"], value["layout"], opaque=False)
                return self._tensor(stored(value[MARKER]), value)
            if isinstance(value, dict):
                value = copy.copy(value)
                for key, item in value.items():
                    value[key] = with_tensors(item)
            elif isinstance(value, list | tuple):
                items = list(map(with_tensors, value))
                value = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
            return value

        key = stored(f"index.{name}")
        return with_tensors(self.unpickle(key)) if key in self._entries else None

    def read(self, key: str, like: Tensor) -> Tensor:
        """A new tensor on the host. If `like` is a DTensor, it is the shard that this rank has of that."""
        entry = self._entries[key]
        whole = ChunkStorageMetadata(torch.Size([0] * len(entry.shape)), torch.Size(entry.shape))
        (wanted,) = like.__create_chunk_list__() if is_dtensor(like) else [whole]
        chunks = {tuple(each.offsets): each for each in entry.chunks}
        if (same := chunks.get(tuple(wanted.offsets))) and same.sizes == list(wanted.sizes):
            return self._read_chunk(key, same)  # This keeps the order in memory too.
        part = torch.zeros(wanted.sizes, dtype=like.dtype, device="cpu")
        if part.numel():
            for item in create_read_items_for_chunk_list(key, tensor_metadata(entry), [wanted]):
                chunk = self._read_chunk(key, chunks[tuple(item.storage_index.offset or ())])
                box(part, item.dest_offsets, item.lengths).copy_(box(chunk, item.storage_offsets, item.lengths))
        return part

    def unpickle(self, key: str) -> Any:
        with self.data.value(key, self._entries[key].chunks[0]) as file:
            return decode(file, key.removeprefix("index."))

    def check_classes(self) -> None:
        """A tensor subclass that may not be built has to be refused before a load has changed anything."""
        for key, entry in self._entries.items():
            if entry.dtype is None and entry.path[-2:-1] != ["index"]:
                with self.data.value(key, entry.chunks[0]) as file:
                    is_known = not torch.serialization.get_unsafe_globals_in_checkpoint(file)
                if not is_known:
                    self.unpickle(key)

    def _read_chunk(self, key: str, chunk: Chunk) -> Tensor:
        with self.data.value(key, chunk) as file:
            tensor = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        if list(tensor.shape) != chunk.sizes:
            raise Damaged(f"{key} has another shape than its file {HIDDEN} says")
        return tensor

    def _tensor(self, key: str, marker: State) -> SavedTensor:
        entry = self._entries.get(key)
        form = entry and entry.dtype and (DTYPES[entry.dtype], entry.shape)
        if entry is None or form != (None if marker["pickled"] else (marker["dtype"], marker["shape"])):
            raise Damaged(f"its file {HIDDEN} does not list {key} as it was saved")
        return _InFolder(self, key, marker)


class _InFolder(SavedTensor):
    def __init__(self, reader: Reader, key: str, marker: State) -> None:
        super().__init__(marker["shape"], marker["dtype"], marker["layout"], marker["pickled"])
        self._reader, self._key, self._on_host = reader, key, marker["on_host"]
        self._number: Tensor | None = None

    def can_read(self, like: Tensor) -> bool:
        return not self.opaque or self.layout == layout_of(like)

    def read(self, like: Any = None, placements: Sequence[Placement] | None = None, own: bool = False) -> Tensor:
        reader = self._reader
        if self._number is not None and not is_dtensor(like):  # A count is read for its check, and then again.
            return self._number.clone()
        if like is None and self.layout is not None and reader.sharded:
            alike = [each for each in reader.sharded if each.shape == self.shape] or reader.sharded
            like = max(alike, key=lambda each: layout_of(each) == self.layout)
        template = self._template(like, placements)
        if not self.can_read(template):
            raise ValueError(f"{self._key} is a tensor subclass or sparse, so it loads only as it was sharded")
        part = reader.unpickle(self._key) if self.opaque else reader.read(self._key, template)
        if is_dtensor(template):
            return DTensor(part.to(like.device), template._spec, requires_grad=False)
        device = reader.device if like is None else like.device
        part = part if self._on_host or traits(device).records_graph else part.to(device)
        self._number = None if self.shape or self.layout else part.clone()
        return part

    def _template(self, like: Any, placements: Sequence[Placement] | None) -> Tensor:
        """The result, on the meta device."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="meta")
        if not is_dtensor(like):
            return whole
        placements, sizes, mesh = (
            tuple(placements or self._placements(like)),
            tuple(local(like).shape),
            like.device_mesh,
        )
        if (whole.shape, placements) != (like.shape, like.placements):
            sizes, _ = compute_local_shape_and_global_offset(whole.shape, mesh, placements)
        # `from_local` would move a shard to the mesh's device, where FSDP2's CPU offload does not keep it.
        spec = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), self.dtype))
        return DTensor(torch.empty(sizes, dtype=self.dtype, device="meta"), spec, requires_grad=False)

    def _placements(self, like: DTensor) -> Sequence[Placement]:
        """State of another shape than its parameter's is split as it was on a mesh like this, or else not at all."""
        if self.shape == like.shape:
            return like.placements
        if self.layout is None or [size for size, _ in self.layout] != list(like.device_mesh.shape):
            return [Replicate()] * like.device_mesh.ndim
        pairs = zip(self.layout, like.placements, strict=True)
        return [
            Replicate() if dim is None else x if getattr(x, "dim", None) == dim else Shard(dim) for (_, dim), x in pairs
        ]
