"""An optimizer's tensors in columns, as a fused step takes them, and the guard that keeps wrong ones from it."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._base.guards import Guard, all_hold, holds, make_guard, same_objects
from .._base.optimizers import State
from .._base.tensors import is_dtensor, local
from .._kernels.survey import survey
from .._rules import Rule
from .._weights.storage import HasGrad, WeightStorage, gradients

Row = dict[str, Any]
"""One parameter's tensors, by the names of the fields of `Job`. Of a DTensor it has this rank's part."""

Fit = Callable[[WeightStorage, State, Row], object]
"""Takes a parameter, its group and its row. Returns None if the step cannot take them, or else a key.

Only rows with equal keys are put together. It may take `ema` out of the row, or put a copy in the place of `grad`.
"""

_NO_STATE: State = {}


class BatchKey(NamedTuple):
    """What the rows that are stepped together have in common."""

    group: int
    state_keys: tuple[tuple[str, str], ...]
    state_length: int
    fields: tuple[str, ...]
    sharded: bool
    empty: bool
    fit: Any
    """What the stepper's `Fit` returned."""


@dataclass(slots=True, eq=False)
class Rows:
    key: BatchKey
    storages: list[WeightStorage]
    guards: list[Guard]
    sizes: list[int]
    tensors: dict[str, list[Any]]
    first_step: bool = False
    addresses: dict[str, array] | None = None
    """Those of `tensors`, if this update has read them."""

    def select(self, mask: list[bool]) -> "Rows":
        storages, guards, sizes = compress(self.storages, mask), compress(self.guards, mask), compress(self.sizes, mask)
        tensors = {name: list(compress(column, mask)) for name, column in self.tensors.items()}
        return Rows(self.key, list(storages), list(guards), list(sizes), tensors, self.first_step)


@dataclass(slots=True, eq=False)
class _Section:
    """Rows with one key that have guards, and what makes them quick to collect."""

    rows: Rows
    """Without their gradients and state."""
    sums: list[HasGrad] | None
    """Where the gradients of half weights add up."""
    places: Sequence[int] = ()
    """Of each row's entry among the optimizer's state, or -1."""
    guard: Guard | None = None
    """Over the tensors of all rows."""


class Table:
    """Remembers how each parameter's tensors were laid out when they were found to fit.

    It keeps no gradient, no state and no address for a later update. So none can be stale, or is kept in memory.
    Each row has its own guard, so it costs nothing that only some parameters have a gradient.
    """

    def __init__(
        self, optimizer: Optimizer, rule: Rule, by_id: Mapping, averages: Mapping, reads_addresses: bool = False
    ) -> None:
        self._optimizer, self._rule, self._averages, self._reads_addresses = optimizer, rule, averages, reads_addresses
        self._groups = [[by_id[id(param)] for param in group["params"]] for group in optimizer.param_groups]
        self._guard_of: dict[tuple[int, WeightStorage], tuple[BatchKey, Guard, int]] = {}
        self._sections: list[_Section] = []
        self._placed: list[Tensor] | None = None  # The keys of the state that the sections' places refer to.
        self._fingerprints: dict[WeightStorage, int] = {}  # Of each row, when its guard last held.
        self._unfit: list[tuple[int, WeightStorage]] = []
        self._unguarded = [storage for group in self._groups for storage in group]
        self.release()

    def release(self) -> None:
        """Let go of this update's tensors."""
        self.rows: list[Rows] = []
        """Those of the parameters that have a gradient."""
        self.new_state: dict[WeightStorage, State] = {}
        """To be stored once the update is real."""

    def collect_if_unchanged(self) -> bool:
        """Collect this update's `rows`, and say whether all are laid out like rows that were checked."""
        if self._unguarded and any(grad is not None for grad in gradients(self._unguarded)):
            return False
        found, entries = [], self._entries(self._optimizer.state)
        for section in self._sections:
            rows = self._collect(section, entries)
            if rows is None or (rows.storages and not self._still_fit(rows, section)):
                return False
            if rows.storages:
                found.append(rows)
        self.rows = found
        return True

    def check_and_collect(self, fit: Fit, groups: Iterable[int]) -> WeightStorage | None:
        """Check each row of these groups that has a gradient, and collect `rows`. Returns the first that is unfit."""
        self.release()
        new_state, grads, guards = {}, {}, dict[object, Guard]()
        places = [(index, storage) for index in groups for storage in self._groups[index]]
        # One that is still unfit is found first, before the others' step counts have been moved to the device.
        for index, storage in dict.fromkeys([*self._unfit, *places]):
            if storage.grad is None:
                continue
            group = self._optimizer.param_groups[index]
            if (state := storage.prepare_state(self._rule, group)) is not None:
                new_state[storage] = state
            state = state or self._optimizer.state.get(storage.param) or _NO_STATE
            keys = storage.state_keys(self._rule, group)
            row: Row = self._own_tensors(storage) | {"grad": storage.grad} | {keys[x]: state.get(x) for x in keys}
            row = {name: local(tensor) for name, tensor in row.items()}
            if not all(isinstance(x, Tensor) for x in row.values()) or (fits := fit(storage, group, row)) is None:
                self._unfit = [(index, storage)]
                return storage
            grads[storage] = row["grad"]
            layout = tuple((type(x), x.dtype, x.device, x.shape, x.stride(), x.requires_grad) for x in row.values())
            # Alike rows get one guard, since many small allocations between the gradients would fragment the heap.
            guard = guards[layout] = guards.get(layout) or make_guard(list(row.values()))
            size, sharded = row["weight"].numel(), is_dtensor(storage.param)
            state_keys = tuple((sys.intern(name), field) for name, field in keys.items())  # Each update looks them up.
            key = BatchKey(index, state_keys, len(state), tuple(row), sharded, not size, fits)
            self._guard_of[index, storage] = key, guard, size
        self._sort_into_sections()
        self.new_state = new_state
        states = {**self._optimizer.state, **{storage.param: state for storage, state in new_state.items()}}
        entries = self._entries(states)
        for rows in filter(None, (self._collect(section, entries) for section in self._sections)):
            rows.tensors["grad"] = [grads[storage] for storage in rows.storages]
            new = rows.select([storage in new_state for storage in rows.storages])
            new.first_step = True
            old = rows.select([storage not in new_state for storage in rows.storages])
            self.rows += [each for each in (old, new) if each.storages]
        return None

    def _still_fit(self, rows: Rows, section: _Section) -> bool:
        """Ask the rows' guards, unless the survey that reads the addresses finds no change since they last held."""
        if not self._reads_addresses or (found := survey(rows.tensors)) is None:
            return self._guards_hold(rows, section)
        if found.fingerprints != list(map(self._fingerprints.get, rows.storages)):
            if not all_hold(rows.guards, rows.tensors.values()):
                return False
            self._fingerprints.update(zip(rows.storages, found.fingerprints, strict=True))
        rows.addresses = found.addresses
        return True

    def _guards_hold(self, rows: Rows, section: _Section) -> bool:
        """Where all of a section has gradients, one guard over all its tensors is quicker than one for each row."""
        if len(rows.storages) < len(section.rows.storages):
            return all_hold(rows.guards, rows.tensors.values())
        tensors = tuple(chain.from_iterable(rows.tensors.values()))
        if section.guard is None and all_hold(rows.guards, rows.tensors.values()):
            section.guard = make_guard(tensors)
        return holds(section.guard, tensors)

    def _entries(self, states: Mapping[Tensor, State]) -> list[State]:
        """In the order of the sections' `places`. To look each one up would call Python for its tensor's hash."""
        params = list(states)
        if self._placed is None or not same_objects(params, self._placed):
            self._placed, places = params, {id(param): at for at, param in enumerate(params)}
            for section in self._sections:
                section.places = [places.get(id(param), -1) for param in section.rows.tensors["weight"]]
        return [*states.values(), _NO_STATE]

    def _own_tensors(self, storage: WeightStorage) -> Row:
        """Those that stay the same objects for as long as the plan holds."""
        row = {"weight": storage.param, "master": storage.stepped, "ema": self._averages.get(storage)}
        return {name: x for name, x in row.items() if x is not None and (name == "weight" or x is not storage.param)}

    def _sort_into_sections(self) -> None:
        sections, self._unguarded, self._sections = defaultdict(list), [], []
        self._placed, self._fingerprints = None, {}
        for index, group in enumerate(self._groups):
            for storage in group:
                if (entry := self._guard_of.get((index, storage))) is None:
                    self._unguarded.append(storage)
                else:
                    sections[entry[0]].append((storage, *entry[1:]))
        for key, entries in sections.items():
            storages, guards, sizes = map(list, zip(*entries, strict=True))
            own = list(map(self._own_tensors, storages))
            tensors = {name: [each[name] for each in own] for name in own[0] if name in key.fields}
            sums = None if storages[0].grad_owner is storages[0].param else [x.grad_owner for x in storages]
            self._sections.append(_Section(Rows(key, storages, guards, sizes, tensors), sums))

    def _collect(self, section: _Section, all_entries: list[State]) -> Rows | None:
        """The rows that have a gradient, with that and their state. None if some state has gained or lost a key."""
        kept, key, params = section.rows, section.rows.key, section.rows.tensors["weight"]
        if section.sums is None:
            grads = [param.grad for param in params]
        else:
            pairs = zip(params, section.sums, strict=True)
            grads = [param.grad if (total := owner.grad) is None else total for param, owner in pairs]
        rows = Rows(key, kept.storages, kept.guards, kept.sizes, {**kept.tensors, "grad": grads})
        if not all(present := [grad is not None for grad in grads]):
            rows = rows.select(present)
        tensors = rows.tensors
        if key.state_keys and rows.storages:
            entries = [all_entries[at] for at in compress(section.places, present)]
            if set(map(len, entries)) != {key.state_length}:
                return None
            for name, field in key.state_keys:
                tensors[field] = list(map(dict.get, entries, repeat(name)))
        if key.sharded:
            rows.tensors = {name: list(map(local, column)) for name, column in tensors.items()}
        return rows
