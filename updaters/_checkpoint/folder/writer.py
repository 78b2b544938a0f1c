"""Writing trees of values as a torch.distributed.checkpoint, one tensor at a time.

torch's own writer spans one process group, replaces a checkpoint in place, and keeps the host's copy of each tensor
until it has written them all. This one writes the same files.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ..._base.optimizers import State
from ..transaction import VERSION
from . import files
from .items import WriteItem, WriteItems
from .ranks import AllRanks


@dataclass
class _Task:
    key: str
    """As the rank that writes it has listed it."""
    path: tuple[str, ...]
    item: WriteItem
    position: int


def write(folder: object, ranks: AllRanks, sections: Callable[[], tuple[State, State]]) -> None:
    """Replace the folder's checkpoint. On an error, which all ranks get, the old one stays.

    `sections()` gives what every rank has, and the parts of those sections that this rank alone has.
    """
    mine, header = WriteItems(ranks), {"version": VERSION, "stages": ranks.stages, "ranks": ranks.per_stage}
    owned = ranks.results(lambda: mine.add_tensors(*sections()))
    items = ranks.results(lambda: mine.add_indices(owned[ranks.stage * ranks.per_stage :][: ranks.per_stage], header))
    values = mine.values
    path = ranks.run(lambda: files.as_path(folder))
    tasks = ranks.run(lambda: _assign(items, ranks))
    first, older = ranks.position == 0, list[Path]()

    def begin() -> None:
        with _explained(path):
            older.extend(files.begin_save(path, ranks.token) if first else ())

    def write_mine() -> list[tuple[int, int]]:
        with _explained(path):
            return _write_file(path, ranks, [values[task.key] for task in tasks if task.position == ranks.position])

    def commit() -> None:
        with _explained(path):
            if first:
                files.commit(path, ranks.token, _metadata(tasks, places, ranks), older)

    ranks.run(begin)
    try:
        places = ranks.results(write_mine)
        ranks.run(commit)
    except Exception:
        if first:
            with suppress(OSError):
                files.drop_unfinished(path)
        raise


def _assign(items: list[dict[str, WriteItem]], ranks: AllRanks) -> list[_Task]:
    """Whatever several ranks have is written once, by the one with the least to write. All ranks get the same list."""
    holders: dict[tuple[tuple[str, ...], tuple[int, ...]], list[_Task]] = {}
    for position, listed in enumerate(items):
        stage, rank = divmod(position, ranks.per_stage)
        for key, item in listed.items():
            common = item.checksum is None or item == items[position - rank].get(key)
            path = (
                item.path
                if key == files.HEADER
                else files.prefix(ranks.stages, stage, 0 if common else rank) + item.path
            )
            if item.nbytes or not math.prod(item.shape) or item.dtype is None:  # An empty shard is left out.
                holders.setdefault((path, item.offsets), []).append(_Task(key, path, item, position))
    loads, tasks, lacking = [0] * len(items), [], dict[tuple[str, ...], int]()
    for candidates in holders.values():
        tasks.append(task := min(candidates, key=lambda each: loads[each.position]))
        loads[task.position] += task.item.nbytes
        lacking[task.path] = lacking.get(task.path, math.prod(task.item.shape)) - math.prod(task.item.sizes)
    if path := next((path for path, count in lacking.items() if count), ()):
        raise ValueError(
            f"The shards of {'.'.join(path)} on the updater's ranks do not make up one whole tensor. Save only "
            "DTensors that lie on the model's ranks, under the same key on each."
        )
    return tasks


def _write_file(folder: Path, ranks: AllRanks, values: list[Any]) -> list[tuple[int, int]]:
    """Returns the offset and the length of each value."""
    if not files.pending_file(folder, ranks.token).exists():
        raise OSError("this rank does not see the folder that the first rank writes to")
    places = []
    with (folder / files.data_name(ranks.token, ranks.position)).open("xb") as file:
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


def _metadata(tasks: list[_Task], places: list[list[tuple[int, int]]], ranks: AllRanks) -> dcp.Metadata:
    metadata = dcp.Metadata({}, {}, {}, dcp.StorageMeta(save_id=ranks.token), version="1.0.0")
    sources = [(files.data_name(ranks.token, position), iter(each)) for position, each in enumerate(places)]
    for task in tasks:
        key, item, (name, remaining) = ".".join(task.path), task.item, sources[task.position]
        if item.dtype is None:
            metadata.state_dict_metadata[key], index = dcp.BytesStorageMetadata(), dcp.MetadataIndex(key)
        else:
            new = dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), [])
            entry: Any = metadata.state_dict_metadata.setdefault(key, new)
            index = dcp.MetadataIndex(key, item.offsets, len(entry.chunks))
            entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes)))
        metadata.planner_data[key], metadata.storage_data[index] = task.path, _StorageInfo(name, *next(remaining))
    return metadata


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
