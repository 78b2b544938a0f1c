"""The table of contents of a checkpoint: where each value lies, and its checksum.

Its file has a pickle for torch, the same table as JSON for us, and a seal over both. Only format 3 needs the pickle.
"""

import json
import math
import pickle
import struct
import zlib
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ..transaction import Damaged, check_version

HEADER = "updaters"
"""The key that marks a checkpoint as ours."""
MARKER = "$tensor"
"""In the dict that an index has for a tensor, the key under which that tensor is stored."""
DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_END = b"updaters"
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


class Chunk(NamedTuple):
    """A pickled value, a tensor, or a box cut out of one."""

    offsets: list[int]
    sizes: list[int]
    writer: int
    """The position of the rank in whose file it lies."""
    start: int
    length: int
    crc: int | None
    """None in format 3."""


class Entry(NamedTuple):
    path: list[str]
    dtype: str | None
    """None for a pickled value."""
    shape: list[int]
    chunks: list[Chunk]


class Contents(NamedTuple):
    version: int
    token: str
    """That of the save, which all its files have in their names."""
    entries: dict[str, Entry]


def data_name(token: str, writer: int) -> str:
    return f"updaters-{token}-{writer}.distcp"


def prefix(stages: int, stage: int, rank: int) -> tuple[str, ...]:
    """What comes before the keys of a pipeline's stage, and before those whose values differ from rank 0's."""
    return (*([f"stage{stage}"] if stages > 1 else []), *([f"rank{rank}"] if rank else []))


def sealed(contents: Contents) -> bytes:
    table = json.dumps(contents, separators=(",", ":")).encode()
    data = pickle.dumps(_for_torch(contents), protocol=4) + table + _LENGTH.pack(len(table))
    return data + _CHECKSUM.pack(zlib.crc32(data)) + _END


def is_sealed(data: bytes) -> bool:
    return data.endswith(_END)


def unsealed(data: bytes, name: str) -> Contents:
    """`name` is that of the file."""
    end = len(data) - len(_END) - _CHECKSUM.size
    if end < _LENGTH.size or data[end:] != _CHECKSUM.pack(zlib.crc32(memoryview(data)[:end])) + _END:
        raise Damaged(f"its file {name} is cut short or has changed")
    end -= _LENGTH.size
    version, *rest = json.loads(data[end - _LENGTH.unpack_from(data, end)[0] : end])
    check_version(version)
    token, table = rest
    entries = {key: Entry._make([*form, list(map(Chunk._make, chunks))]) for key, (*form, chunks) in table.items()}
    return checked(Contents(version, token, entries), name)


def checked(contents: Contents, name: str) -> Contents:
    """Refuse a table that would leave a part of a tensor unfilled, or that claims more than its bytes can hold."""
    for key, entry in contents.entries.items():
        if key != ".".join(entry.path) or not _adds_up(entry):
            raise Damaged(f"what its file {name} says of {key} does not add up")
    return contents


def _adds_up(entry: Entry) -> bool:
    if entry.dtype is None:
        return len(entry.chunks) == 1
    for chunk in entry.chunks:
        sides = zip(chunk.offsets, chunk.sizes, entry.shape, strict=True)
        inside = all(0 <= offset <= offset + size <= whole for offset, size, whole in sides)
        if not inside or math.prod(chunk.sizes) * DTYPES[entry.dtype].itemsize > chunk.length:
            return False
    distinct = {tuple(chunk.offsets): math.prod(chunk.sizes) for chunk in entry.chunks}
    return sum(distinct.values()) == math.prod(entry.shape)


def tensor_metadata(entry: Any) -> dcp.TensorStorageMetadata:
    boxes = [dcp.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in entry.chunks]
    return dcp.TensorStorageMetadata(dcp.TensorProperties(DTYPES[entry.dtype]), torch.Size(entry.shape), boxes)


def _for_torch(contents: Contents) -> dcp.Metadata:
    metadata = dcp.Metadata({}, {}, {}, dcp.StorageMeta(save_id=contents.token), version="1.0.0")
    writers = {chunk.writer for entry in contents.entries.values() for chunk in entry.chunks}
    names = {writer: data_name(contents.token, writer) for writer in writers}  # pickle writes one object once.
    for key, entry in contents.entries.items():
        metadata.planner_data[key] = tuple(entry.path)
        metadata.state_dict_metadata[key] = tensor_metadata(entry) if entry.dtype else dcp.BytesStorageMetadata()
        for at, chunk in enumerate(entry.chunks):
            index = dcp.MetadataIndex(key, chunk.offsets, at) if entry.dtype else dcp.MetadataIndex(key)
            metadata.storage_data[index] = _StorageInfo(names[chunk.writer], chunk.start, chunk.length)
    return metadata
