"""Who writes what. Only the first rank works this out, in a time that is linear in the number of items."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from .contents import HEADER, Chunk, Entry, prefix
from .items import WriteItem


@dataclass(slots=True)
class _Task:
    item: WriteItem
    paths: set[tuple[str, ...]] = field(default_factory=set)
    holders: list[int] = field(default_factory=list)
    """The positions of the ranks that have it."""


class Plan:
    """Whatever several ranks have is written once, by the one with the least to write."""

    def __init__(self, listed: Iterable[Iterable[WriteItem]], stages: int, per_stage: int) -> None:
        tasks: dict[object, _Task] = {}
        first: dict[tuple[str, ...], WriteItem] = {}
        self._paths: dict[tuple[str, ...], int] = {}  # In the order of the tree, with how many elements each lacks.
        for position, items in enumerate(listed):
            stage, rank = divmod(position, per_stage)
            for item in items:
                if not rank:
                    first[tuple(item.path)] = item
                common = item.digest is None or item == first.get(tuple(item.path))
                start = () if item.source == HEADER else prefix(stages, stage, 0 if common else rank)
                self._paths.setdefault(path := (*start, *item.path), math.prod(item.shape))
                if item.nbytes or not math.prod(item.shape) or item.dtype is None:  # An empty shard is left out.
                    if (key := (start, item.source, *item.offsets)) not in tasks:
                        tasks[key] = _Task(item)
                    tasks[key].paths.add(path)
                    tasks[key].holders.append(position)
        loads = [0] * (stages * per_stage)
        self._tasks: list[list[_Task]] = [[] for _ in loads]
        for task in tasks.values():
            self._tasks[writer := min(task.holders, key=loads.__getitem__)].append(task)
            loads[writer] += task.item.nbytes
            for path in task.paths:
                self._paths[path] -= math.prod(task.item.sizes)
        if lacking := next((path for path, count in self._paths.items() if count), ()):
            raise ValueError(
                f"The shards of {'.'.join(lacking)} on the updater's ranks do not make up one whole tensor. Save only "
                "DTensors that lie on the model's ranks, under the same key on each."
            )

    def sources(self) -> list[list[str]]:
        """For each rank, what it is to write."""
        return [[task.item.source for task in tasks] for tasks in self._tasks]

    def entries(self, places: Iterable[Sequence[Sequence[int]]]) -> dict[str, Entry]:
        """`places` has the start, the length and the checksum of each of the `sources`."""
        entries: dict[tuple[str, ...], Entry] = {}
        for writer, (tasks, its_places) in enumerate(zip(self._tasks, places, strict=True)):
            for task, place in zip(tasks, its_places, strict=True):
                item = task.item
                for path in task.paths:
                    if path not in entries:
                        entries[path] = Entry(list(path), item.dtype, item.shape, [])
                    entries[path].chunks.append(Chunk(item.offsets, item.sizes, writer, *place))
        return {".".join(path): entries[path] for path in self._paths}
