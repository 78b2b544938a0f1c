"""`averages=`: moving averages of the precise weights, with no second model."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from .._base.checks import check_count
from .._base.optimizers import State
from .._base.parts import ByName, Commit, Load
from .._base.saved import check_like
from .._base.tensors import PLAIN, copy_like, local
from .._gradients.update import Update
from .._kernels.job import same_order
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from ..averages import Average, describe
from .follower import Follower, can_move_in_bulk, move_in_bulk, move_one

Values = dict[WeightStorage, Tensor]


class Averages(Follower):
    """One float32 tensor for each `Average` and each trained parameter. Our kernels may move the first."""

    def __init__(self, settings: Sequence[Average], parameters: Parameters) -> None:
        self._settings, self._parameters = tuple(settings), parameters
        self._values: list[Values] = [{} for _ in settings]
        self._new: list[set[WeightStorage]] = [set() for _ in settings]  # Those that have seen no real update.
        self._version, self._in_bulk = -1, set[WeightStorage]()

    def __bool__(self) -> bool:
        return bool(self._settings)

    def started(self, index: int) -> Values:
        """The tensors of one average that have seen a real update."""
        check_count("average", index, least=0)
        if index >= (count := len(self._settings)):
            raise IndexError(f"There is no average {index}. The updater has {count} in averages=, counted from 0.")
        by_id, new = self._parameters.by_id, self._new[index]
        pairs = ((by_id.get(id(x.param)), value) for x, value in self._values[index].items() if x not in new)
        return {x: value for x, value in pairs if x and x.shape == value.shape and not x.is_remote}

    def prepare(self, count: int) -> None:
        self._rates = [1 - each.decay_at(count) for each in self._settings]
        self._allocate()
        self.tensors, self.rate = self._values[0], self._rates[0]

    def move(self, update: Update, moved: Collection[WeightStorage]) -> None:
        if any(self._new):
            update.undo.append(partial(setattr, self, "_new", self._new))
            self._new = [set() for _ in self._settings]
        if len(self._rates) == 1 and len(moved) == len(self.tensors):
            return
        self._parameters.masters.merge()
        pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in self._rates]
        for storage in self.tensors:
            if (first := int(storage in moved)) == len(pairs):
                continue
            weight = local(storage.read())
            for index in range(first, len(pairs)):
                if storage in self._in_bulk:
                    pairs[index].append((local(self._values[index][storage]), weight))
                else:  # The precise weight is or needs a copy, and only one such is to exist at a time.
                    move_one(self._values[index][storage], weight, self._rates[index], update.skip)
        for some, rate in zip(pairs, self._rates, strict=True):
            move_in_bulk(some, rate, update.skip)

    def state(self) -> list[State]:
        return [
            {"setting": describe(setting), "values": ByName({x.name: value for x, value in self.started(at).items()})}
            for at, setting in enumerate(self._settings)
        ]

    def room(self) -> list[State]:
        """All the tensors, for torch.distributed.checkpoint to fill."""
        self._allocate()
        return [{"values": {x.name: value for x, value in values.items()}} for values in self._values]

    def check(self, saved: list[State] | None, load: Load) -> Commit:
        """An average that the checkpoint lacks starts anew, from the weights as they are before the next update."""
        then, now = [entry["setting"] for entry in saved or ()], list(map(describe, self._settings))
        if saved is not None and then != now:
            load.mismatches.append(f"it has the averages {then}, and the updater has {now}")
        tables = [self._parameters.matched(entry.get("values", {}), load) for entry in (saved or [])[: len(now)]]
        for table in tables:
            for storage, value in table.items():
                check_like(f"the average of {storage.name}", value, storage.param)

        def commit() -> None:
            old = self._values
            self.clear()
            for table, values, reusable in zip(tables, self._values, old, strict=False):
                for storage in (each for each in table if not each.is_remote):
                    value = load.inspect(f"average of {storage.name}", table[storage].read(storage.param))
                    values[storage] = _copied(value, reusable.pop(storage, None), storage)

        return commit

    def clear(self) -> None:
        self._values, self._new = [{} for _ in self._settings], [set() for _ in self._settings]
        self.tensors, self._version = {}, -1

    def _allocate(self) -> None:
        """Start from the weight each average that has seen no update, and follow parameters that have changed."""
        if not self or (not any(self._new) and self._version == self._parameters.version):
            return
        started = list(map(self.started, range(len(self._settings))))
        kept = [x for x in self._parameters.storages if _is_trained(x) or any(x in each for each in started)]
        for storage in kept:
            if type(part := local(storage.stepped)) not in PLAIN and hasattr(part, "__tensor_flatten__"):
                name = self._parameters.name_of(storage.param)
                raise TypeError(f"averages need plain tensors, and {name} is a {type(part).__name__}. Use ema=.")
        self._new = [set(kept).difference(each) for each in started]
        for index, values in enumerate(started):
            self._values[index].clear()  # So that each old tensor is freed as its successor is made.
            self._values[index] = {storage: _laid_out(values.pop(storage, None), storage) for storage in kept}
        self._version = self._parameters.version
        self._in_bulk = {storage for storage in kept if can_move_in_bulk(storage.stepped, storage.stepped)}


def _is_trained(storage: WeightStorage) -> bool:
    return storage.param.requires_grad and storage.shape is not None and not storage.is_remote


def _laid_out(average: Tensor | None, storage: WeightStorage) -> Tensor:
    """The average, or else the weight, on the parameter's device and in its order in memory."""
    param = storage.stepped
    if average is not None and average.device == param.device and same_order(local(average), local(param)):
        return average
    return _copied(storage.read_merged() if average is None else average, None, storage)


def _copied(source: Tensor, target: Tensor | None, storage: WeightStorage) -> Tensor:
    if target is not None and target.shape == source.shape:
        return target.copy_(source)
    return copy_like(source, storage.stepped, torch.complex64 if source.is_complex() else torch.float32)
