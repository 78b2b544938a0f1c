"""Writing trees of values as a torch.distributed.checkpoint, one tensor at a time.

torch's own writer spans one process group, replaces a checkpoint in place, and keeps the host's copy of each tensor
until it has written them all. This one writes the same files.
"""

import hashlib
import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ..._base.tensors import is_dtensor, local
from . import files
from .index import VERSION, Keys, map_leaves, marker, prefix
from .team import Team, raw_bytes

_ROW = 1021 * 8  # An odd number of words, so that a change of sign in each does not cancel.


class Offer(NamedTuple):
    """What a rank tells the others of a tensor, of its shard of one, or of a pickled value."""

    path: Keys
    nbytes: int
    checksum: bytes | None = None
    """None for a shard."""
    dtype: torch.dtype | None = None
    """None for a pickled value."""
    shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


@dataclass
class _Task:
    key: str
    """As the rank that writes it has offered it."""
    path: Keys
    offer: Offer
    position: int


def write(folder: object, team: Team, sections: Callable[[], Mapping[str, Any]]) -> None:
    """Replace the folder's checkpoint. On an error, which all ranks get, the old one stays."""
    values: dict[str, Any] = {}
    offers = team.share(lambda: _offer(sections(), values, team))
    path = team.run(lambda: files.as_path(folder))
    tasks = team.run(lambda: _assign(offers, team))
    first, older = team.position == 0, list[Path]()

    def begin() -> None:
        with _explained(path):
            older.extend(files.begin_save(path, team.token) if first else ())

    def write_mine() -> list[tuple[int, int]]:
        with _explained(path):
            return _write_file(path, team, [values[task.key] for task in tasks if task.position == team.position])

    def commit() -> None:
        with _explained(path):
            if first:
                files.commit(path, team.token, _metadata(tasks, places, team), older)

    team.run(begin)
    try:
        places = team.share(write_mine)
        team.run(commit)
    except Exception:
        if first:
            with suppress(OSError):
                files.drop_unfinished(path)
        raise


def _offer(sections: Mapping[str, Any], values: dict[str, Any], team: Team) -> dict[str, Offer]:
    """Fills `values` with what this rank could write under each key."""
    offers: dict[str, Offer] = {}
    compared = team.ranks > 1

    def add_pickled(path: Keys, value: object, nbytes: int = 0) -> None:
        key, digest = ".".join(path), _pickle_checksum(path, value) if compared or not nbytes else b""
        values[key], offers[key] = value, Offer(path, nbytes, digest)

    def add_tensor(path: Keys, tensor: Tensor) -> object:
        while (key := ".".join(path)) in values:  # As with the keys 1 and "1" of one dict.
            path = (*path[:-1], path[-1] + "'")
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{key} has no values yet. Initialise the model before you save it.")
        entry, part, shape = marker(key, tensor), local(tensor.detach()), tuple(tensor.shape)
        nbytes = part.numel() * part.itemsize
        if is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"{key} is a DTensor of partial values. Redistribute it before you save it.")
        if entry["pickled"]:
            add_pickled(path, part, nbytes)
        elif is_dtensor(tensor):
            (chunk,) = tensor.__create_chunk_list__()
            box = tuple(chunk.offsets), tuple(chunk.sizes)
            values[key], offers[key] = part, Offer(path, nbytes, None, part.dtype, shape, *box)
        else:
            digest = _checksum(part) if compared else b""
            values[key], offers[key] = part, Offer(path, nbytes, digest, part.dtype, shape, (0,) * part.ndim, shape)
        return entry

    for name, tree in sections.items():
        add_pickled(("index", name), map_leaves(add_tensor, tree, (name,)))
    add_pickled((files.HEADER,), {"version": VERSION, "stages": team.stages, "ranks": team.ranks})
    return offers


def _assign(offers: list[dict[str, Offer]], team: Team) -> list[_Task]:
    """Whatever several ranks have is written once, by the one with the least to write. All ranks get the same list."""
    holders: dict[tuple[Keys, tuple[int, ...]], list[_Task]] = {}
    for position, offered in enumerate(offers):
        stage, rank = divmod(position, team.ranks)
        for key, offer in offered.items():
            shared = offer.checksum is None or offer == offers[position - rank].get(key)
            path = offer.path if key == files.HEADER else prefix(team.stages, stage, 0 if shared else rank) + offer.path
            if offer.nbytes or not math.prod(offer.shape) or offer.dtype is None:  # An empty shard is left out.
                holders.setdefault((path, offer.offsets), []).append(_Task(key, path, offer, position))
    loads, tasks, lacking = [0] * len(offers), [], dict[Keys, int]()
    for candidates in holders.values():
        tasks.append(task := min(candidates, key=lambda each: loads[each.position]))
        loads[task.position] += task.offer.nbytes
        lacking[task.path] = lacking.get(task.path, math.prod(task.offer.shape)) - math.prod(task.offer.sizes)
    if path := next((path for path, count in lacking.items() if count), ()):
        raise ValueError(
            f"The shards of {'.'.join(path)} on the updater's ranks do not make up one whole tensor. Save only "
            "DTensors that lie on the model's ranks, under the same key on each."
        )
    return tasks


def _write_file(folder: Path, team: Team, values: list[Any]) -> list[tuple[int, int]]:
    """Returns the offset and the length of each value."""
    if not files.pending_file(folder, team.token).exists():
        raise OSError("this rank does not see the folder that the first rank writes to")
    places = []
    with (folder / files.data_name(team.token, team.position)).open("xb") as file:
        for value in values:
            start = file.tell()
            torch.save(_on_host(value), file)
            places.append((start, file.tell() - start))
        files.sync(file)
    return places


def _on_host(value: Any) -> Any:
    """Of a view, `torch.save` would write all the memory behind it."""
    if type(value) is not Tensor or value.layout is not torch.strided:
        return value
    value = value.cpu()
    return value if value.untyped_storage().nbytes() == value.nbytes else value.clone()


def _metadata(tasks: list[_Task], places: list[list[tuple[int, int]]], team: Team) -> dcp.Metadata:
    metadata = dcp.Metadata({}, {}, {}, dcp.StorageMeta(save_id=team.token), version="1.0.0")
    sources = [(files.data_name(team.token, position), iter(each)) for position, each in enumerate(places)]
    for task in tasks:
        key, offer, (name, remaining) = ".".join(task.path), task.offer, sources[task.position]
        if offer.dtype is None:
            metadata.state_dict_metadata[key], index = dcp.BytesStorageMetadata(), dcp.MetadataIndex(key)
        else:
            new = dcp.TensorStorageMetadata(dcp.TensorProperties(offer.dtype), torch.Size(offer.shape), [])
            entry: Any = metadata.state_dict_metadata.setdefault(key, new)
            index = dcp.MetadataIndex(key, offer.offsets, len(entry.chunks))
            entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(offer.offsets), torch.Size(offer.sizes)))
        metadata.planner_data[key], metadata.storage_data[index] = task.path, _StorageInfo(name, *next(remaining))
    return metadata


def _checksum(tensor: Tensor) -> bytes:
    """A hash of the sums of the rows and of the columns of its words, which the tensor's own device can add up."""
    data = (tensor.cpu() if tensor.device.type == "xla" else tensor).contiguous().view(-1)
    if data.nbytes < 4 * _ROW:
        return hashlib.sha256(raw_bytes(data)).digest()
    data = (data.clone() if data.storage_offset() else data).view(torch.uint8)
    end = len(data) // _ROW * _ROW
    words = data[:end].view(torch.int64).view(-1, _ROW // 8)
    return hashlib.sha256(b"".join(map(raw_bytes, (words.sum(0), words.sum(1), data[end:])))).digest()


def _pickle_checksum(path: Keys, value: object) -> bytes:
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


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # `torch.save` hides it behind its own.
        if not isinstance(cause, OSError):
            raise
        message = (
            f"The run could not be saved to {folder}: {cause.strerror or cause}. An earlier checkpoint there is "
            "unchanged. Pass a folder that all ranks share and can write to, with room for a second checkpoint."
        )
        raise (OSError(cause.errno, message) if cause.errno else OSError(message)) from error
