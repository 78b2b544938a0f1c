"""An optimizer's tensors in columns, as a fused step takes them, and the guard that keeps wrong ones from it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._base.guards import Guard, all_hold, make_guard
from .._base.optimizers import State
from .._base.tensors import is_dtensor, local
from .._rules import Rule
from .._weights.storage import Storage, gradients

Row = dict[str, Any]
"""One parameter's tensors, by the names of the fields of `Job`. Of a DTensor it has this rank's part."""

Fit = Callable[[Storage, State, Row], object]
"""Takes a parameter, its group and its row. Returns None if the step cannot take them, or else a key.

Only rows with equal keys are put together. It may take `ema` out of the row, or put a copy in the place of `grad`.
"""

_NO_STATE: State = {}


class Form(NamedTuple):
    """What the rows that are stepped together have in common."""

    group: int
    state_keys: tuple[tuple[str, str], ...]
    state_length: int
    fields: tuple[str, ...]
    sharded: bool
    empty: bool
    key: object


@dataclass(slots=True, eq=False)
class Rows:
    form: Form
    storages: list[Storage]
    guards: list[Guard]
    sizes: list[int]
    tensors: dict[str, list[Any]]
    first_step: bool = False
    addresses: dict[str, list[int]] | None = None
    """Those of `tensors`, if this update has read them."""

    def where(self, mask: list[bool]) -> "Rows":
        storages, guards, sizes = compress(self.storages, mask), compress(self.guards, mask), compress(self.sizes, mask)
        tensors = {name: list(compress(column, mask)) for name, column in self.tensors.items()}
        return Rows(self.form, list(storages), list(guards), list(sizes), tensors, self.first_step)


class Table:
    """Remembers how each parameter's tensors were laid out when they were found to fit.

    It keeps no gradient, no state and no address between updates. So none can be stale, and none is kept in memory.
    Each row has its own guard, so it costs nothing that only some parameters have a gradient.
    """

    def __init__(self, optimizer: Optimizer, rule: Rule, by_id: Mapping[int, Storage], averages: Mapping) -> None:
        self._optimizer, self._rule, self._averages = optimizer, rule, averages
        self._groups = [[by_id[id(param)] for param in group["params"]] for group in optimizer.param_groups]
        self._checked: dict[tuple[int, Storage], tuple[Form, Guard, int]] = {}
        self._known: list[Rows] = []
        self._unchecked = [storage for group in self._groups for storage in group]
        self.release()

    def release(self) -> None:
        """Let go of this update's tensors."""
        self.rows: list[Rows] = []
        """Those of the parameters that have a gradient."""
        self.new_state: dict[Storage, State] = {}
        """To be stored once the update is real."""

    def still_holds(self) -> bool:
        """Collect this update's `rows`, and say whether all are laid out like rows that were checked."""
        if any(grad is not None for grad in gradients(self._unchecked)):
            return False
        found = [self._collect(known, self._optimizer.state) for known in self._known]
        for rows in found:
            if rows is None or (rows.guards and not all_hold(rows.guards, rows.tensors.values())):
                return False
        self.rows = [rows for rows in found if rows and rows.storages]
        return True

    def check(self, fit: Fit, groups: Iterable[int]) -> Storage | None:
        """Check each row of these groups that has a gradient, and collect `rows`. Returns the first that is unfit."""
        self.release()
        new_state, grads, guards = {}, {}, dict[object, Guard]()
        for index in groups:
            group = self._optimizer.param_groups[index]
            for storage in self._groups[index]:
                if storage.grad is None:
                    continue
                if (state := storage.prepare_state(self._rule, group)) is not None:
                    new_state[storage] = state
                state = state or self._optimizer.state.get(storage.optimizer_param) or _NO_STATE
                keys = storage.state_keys(self._rule, group)
                row: Row = self._own_tensors(storage) | {"grad": storage.grad} | {keys[x]: state.get(x) for x in keys}
                row = {name: local(tensor) for name, tensor in row.items()}
                if not all(isinstance(x, Tensor) for x in row.values()) or (key := fit(storage, group, row)) is None:
                    return storage
                grads[storage] = row["grad"]
                layout = tuple((type(x), x.dtype, x.device, x.shape, x.stride(), x.requires_grad) for x in row.values())
                # Rows share their guards, since many small allocations between the gradients would fragment the heap.
                guard = guards[layout] = guards.get(layout) or make_guard(list(row.values()))
                size, sharded = row["weight"].numel(), is_dtensor(storage.param)
                form = Form(index, tuple(keys.items()), len(state), tuple(row), sharded, not size, key)
                self._checked[index, storage] = form, guard, size
        self._sort_by_form()
        self.new_state = new_state
        states = {**self._optimizer.state, **{storage.optimizer_param: state for storage, state in new_state.items()}}
        for rows in filter(None, (self._collect(known, states) for known in self._known)):
            rows.tensors["grad"] = [grads[storage] for storage in rows.storages]
            new = rows.where([storage in new_state for storage in rows.storages])
            new.first_step = True
            old = rows.where([storage not in new_state for storage in rows.storages])
            self.rows += [each for each in (old, new) if each.storages]
        return None

    def _own_tensors(self, storage: Storage) -> Row:
        """Those that stay the same objects for as long as the plan holds."""
        row = {"weight": storage.param, "master": storage.optimizer_param, "ema": self._averages.get(storage)}
        return {name: x for name, x in row.items() if x is not None and (name == "weight" or x is not storage.param)}

    def _sort_by_form(self) -> None:
        forms, self._unchecked, self._known = defaultdict(list), [], []
        for index, group in enumerate(self._groups):
            for storage in group:
                if (entry := self._checked.get((index, storage))) is None:
                    self._unchecked.append(storage)
                else:
                    forms[entry[0]].append((storage, *entry[1:]))
        for form, entries in forms.items():
            storages, guards, sizes = map(list, zip(*entries, strict=True))
            own = list(map(self._own_tensors, storages))
            tensors = {name: [each[name] for each in own] for name in own[0] if name in form.fields}
            self._known.append(Rows(form, storages, guards, sizes, tensors))

    def _collect(self, known: Rows, states: Mapping[Tensor, State]) -> Rows | None:
        """The rows that have a gradient, with that and their state. None if some state has gained or lost a key."""
        form, first = known.form, known.storages[0]
        has_sums = first.grad_owner is not first.param
        grads = gradients(known.storages) if has_sums else [param.grad for param in known.tensors["weight"]]
        rows = Rows(form, known.storages, known.guards, known.sizes, {**known.tensors, "grad": grads})
        if not all(present := [grad is not None for grad in grads]):
            rows = rows.where(present)
        tensors = rows.tensors
        if form.state_keys and rows.storages:
            entries = list(map(states.get, tensors.get("master") or tensors["weight"], repeat(_NO_STATE)))
            if set(map(len, entries)) != {form.state_length}:
                return None
            for key, field in form.state_keys:
                tensors[field] = list(map(dict.get, entries, repeat(key)))
        if form.sharded:
            rows.tensors = {name: list(map(local, column)) for name, column in tensors.items()}
        return rows
