"""Reading a folder's indices, and any shard of any of its tensors."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.utils import _create_file_view

from ..._base.optimizers import State
from ..._base.tensors import is_dtensor
from .files import HEADER
from .index import KEY, VERSION, Keys, prefix


class Reader:
    """Reads for one rank of one stage: its own value of a key if that was saved, and else rank 0's."""

    def __init__(self, folder: Path, metadata: dcp.Metadata, closing: ExitStack) -> None:
        self._folder, self._metadata, self._closing = folder, metadata, closing
        self._files: dict[str, IO[bytes]] = {}
        header = self._load(dcp.MetadataIndex(HEADER))
        if header["version"] != VERSION:
            raise ValueError(
                f"its format version is {header['version']!r}, which this release predates; upgrade updaters"
            )
        self.stages, self.ranks = header["stages"], header["ranks"]
        self.token = metadata.storage_meta and metadata.storage_meta.save_id
        self._prefixes: list[Keys] = [()]

    def select(self, stage: int, rank: int) -> None:
        self._prefixes = [prefix(self.stages, stage, rank), prefix(self.stages, stage, 0)]

    def differing(self) -> list[Keys]:
        """The paths at which some rank, in any stage, saved another value than rank 0."""
        paths = (path[self.stages > 1 :] for path in self._metadata.planner_data.values())
        return [path[1:] for path in paths if path and path[0].startswith("rank")]

    def index(self, section: str) -> Any:
        """None if the section was not saved."""
        key = self._stored_key(f"index.{section}")
        return self._load(dcp.MetadataIndex(key)) if key in self._metadata.state_dict_metadata else None

    def read(self, marker: State, like: Tensor | None = None) -> Tensor:
        """A new tensor on the host. If `like` is a DTensor, it is the shard that this rank has of that."""
        key = self._stored_key(marker[KEY])
        if marker["pickled"]:
            return self._load(dcp.MetadataIndex(key))
        entry: Any = self._metadata.state_dict_metadata[key]
        whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(entry.size)), entry.size)
        (wanted,) = like.__create_chunk_list__() if is_dtensor(like) else [whole]
        if wanted in entry.chunks:  # This keeps the order in memory too, which 8-bit state depends on.
            return self._load(dcp.MetadataIndex(key, wanted.offsets), weights_only=True)
        part = torch.empty(wanted.sizes, dtype=entry.properties.dtype, device="cpu")
        for item in create_read_items_for_chunk_list(key, entry, [wanted]) if part.numel() else ():
            chunk = self._load(item.storage_index, weights_only=True)
            _box(part, item.dest_offsets, item.lengths).copy_(_box(chunk, item.storage_offsets, item.lengths))
        return part

    def _stored_key(self, key: str) -> str:
        keys = [".".join((*each, key)) for each in self._prefixes]
        return keys[0] if keys[0] in self._metadata.state_dict_metadata else keys[-1]

    def _load(self, index: dcp.MetadataIndex, weights_only: bool = False) -> Any:
        place = self._metadata.storage_data[index]
        if (name := place.relative_path) not in self._files:
            self._files[name] = self._closing.enter_context((self._folder / name).open("rb"))
        view: Any = _create_file_view(self._files[name], place.offset, place.length)  # type: ignore[arg-type]
        try:
            return torch.load(view, map_location="cpu", weights_only=weights_only, mmap=False)
        except Exception as error:
            raise ValueError(f"{index.fqn} cannot be read from its file {name} ({error!r})") from error


def shard_of(whole: Tensor, like: Any) -> Tensor:
    """The part of `whole` that this rank has of the DTensor `like`."""
    (chunk,) = like.__create_chunk_list__()
    return _box(whole, chunk.offsets, chunk.sizes)


def _box(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
