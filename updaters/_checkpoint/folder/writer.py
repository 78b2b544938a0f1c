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
from . import files
from .index import VERSION, Keys, prefix
from .offers import Offer, Offering
from .team import Team


@dataclass
class _Task:
    key: str
    """As the rank that writes it has offered it."""
    path: Keys
    offer: Offer
    position: int


def write(folder: object, team: Team, sections: Callable[[], tuple[State, State]]) -> None:
    """Replace the folder's checkpoint. On an error, which all ranks get, the old one stays.

    `sections()` gives what every rank has, and the parts of those sections that this rank alone has.
    """
    offering, header = Offering(team), {"version": VERSION, "stages": team.stages, "ranks": team.ranks}
    owned = team.share(lambda: offering.add_tensors(*sections()))
    offers = team.share(lambda: offering.add_indices(owned[team.stage * team.ranks :][: team.ranks], header))
    values = offering.values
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
