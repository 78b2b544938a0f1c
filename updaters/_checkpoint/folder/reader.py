"""Reading a folder's indices, and any shard of any of its tensors."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.utils import _create_file_view
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ..._base.optimizers import State
from ..._base.saved import SavedTensor, layout_of
from ..._base.tensors import box, is_dtensor, local
from ..._devices.traits import traits
from ..transaction import check_version
from .files import HEADER, MARKER, prefix


class Reader:
    """Reads for one rank of one stage: its own value of a key if that was saved, and else rank 0's."""

    def __init__(self, folder: Path, metadata: dcp.Metadata, closing: ExitStack) -> None:
        self._folder, self._metadata, self._closing = folder, metadata, closing
        self._files: dict[str, IO[bytes]] = {}
        header = self.load(dcp.MetadataIndex(HEADER))
        check_version(header["version"])
        self.version, self.stages, self.per_stage = header["version"], header["stages"], header["ranks"]
        self.token = metadata.storage_meta and metadata.storage_meta.save_id
        self.device = torch.device("cpu")
        """Where a tensor goes that was saved from an accelerator."""
        self.sharded: Sequence[DTensor] = ()
        """A saved DTensor that belongs to no known parameter is split as one of these is."""

    def differing(self) -> list[tuple[str, ...]]:
        """The paths at which some rank, in any stage, saved another value than rank 0."""
        paths = (path[self.stages > 1 :] for path in self._metadata.planner_data.values())
        return [path[1:] for path in paths if path and path[0].startswith("rank")]

    def sections(self, stage: int) -> list[str]:
        """The keys of the tree."""
        start = (*prefix(self.stages, stage, 0), "index")
        return [path[-1] for path in self._metadata.planner_data.values() if tuple(path[:-1]) == start]

    def section(self, name: str, stage: int, rank: int) -> Any:
        """It has a `SavedTensor` for each tensor, and is None if it was not saved."""

        def stored(key: str) -> str:
            keys = [".".join((*prefix(self.stages, stage, each), key)) for each in (rank, 0)]
            return keys[0] if keys[0] in self._metadata.state_dict_metadata else keys[1]

        def with_tensors(value: Any) -> Any:
            if isinstance(value, dict) and MARKER in value and "layout" in value:
                return _InFolder(self, stored(value[MARKER]), value)
            if isinstance(value, dict):
                value = copy.copy(value)
                for key, item in value.items():
                    value[key] = with_tensors(item)
            elif isinstance(value, list | tuple):
                items = list(map(with_tensors, value))
                value = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
            return value

        key = stored(f"index.{name}")
        return with_tensors(self.load(dcp.MetadataIndex(key))) if key in self._metadata.state_dict_metadata else None

    def read(self, key: str, like: Tensor) -> Tensor:
        """A new tensor on the host. If `like` is a DTensor, it is the shard that this rank has of that."""
        entry: Any = self._metadata.state_dict_metadata[key]
        whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(entry.size)), entry.size)
        (wanted,) = like.__create_chunk_list__() if is_dtensor(like) else [whole]
        if wanted in entry.chunks:  # This keeps the order in memory too.
            return self.load(dcp.MetadataIndex(key, wanted.offsets), weights_only=True)
        part = torch.empty(wanted.sizes, dtype=entry.properties.dtype, device="cpu")
        if part.numel():
            for item in create_read_items_for_chunk_list(key, entry, [wanted]):
                chunk = self.load(item.storage_index, weights_only=True)
                box(part, item.dest_offsets, item.lengths).copy_(box(chunk, item.storage_offsets, item.lengths))
        return part

    def load(self, index: dcp.MetadataIndex, weights_only: bool = False) -> Any:
        place = self._metadata.storage_data[index]
        if (name := place.relative_path) not in self._files:
            self._files[name] = self._closing.enter_context((self._folder / name).open("rb"))
        view: Any = _create_file_view(self._files[name], place.offset, place.length)  # type: ignore[arg-type]
        try:
            return torch.load(view, map_location="cpu", weights_only=weights_only, mmap=False)
        except Exception as error:
            raise ValueError(f"{index.fqn} cannot be read from its file {name} ({error!r})") from error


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
        part = reader.load(dcp.MetadataIndex(self._key)) if self.opaque else reader.read(self._key, template)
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
