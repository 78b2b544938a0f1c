"""The optimizers' classes and options as the run was built, so that a resume with others does not pass in silence."""

import warnings
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._base.checks import as_tuple, builtin
from .._base.optimizers import State
from .._base.parts import Commit, Load
from .._base.snapshot import reachable
from .._base.tensors import map_tensors
from .._post_step.schedulers import Schedulers, step_schedulers, timm_schedulers
from .._weights.parameters import Parameters
from .optimizer_load import OF_THE_OPTIMIZER
from .stateful import load_now

_SCHEDULED = {"lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum"}
# Beside options, a group may hold an optimizer's running counts. These keys never are such.
_OPTIONS = {*_SCHEDULED, "weight_decay", "eps"}

Record = list[list[tuple[list[Tensor], State]]]
"""For each optimizer, some of its parameters and their options."""


class Built:
    """The groups and the schedulers of a run, as they were before it trained."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Schedulers) -> None:
        self.optimizers = optimizers
        self.start(schedulers, 0)

    def start(self, schedulers: Schedulers, count: int) -> None:
        """For a new run, or for schedulers that it gets after `count` updates."""
        self.schedulers, self.count = as_tuple(schedulers), count
        self.states = [(each, _copy(each.state_dict())) for each in self.schedulers if hasattr(each, "state_dict")]
        self.groups: Record = [
            [(list(group["params"]), _copy({**group, "params": None})) for group in each.param_groups]
            for each in self.optimizers
        ]
        if not count:
            self.own: Record = [[(params, _plain(group)) for params, group in each] for each in self.groups]
            self.in_force = self.own
            """A load may have put a checkpoint's in the place of the run's `own`."""


class Options:
    """A group that was added later has no record, so it takes the saved options as in torch."""

    def __init__(self, built: Built, parameters: Parameters) -> None:
        self._built, self._parameters = built, parameters
        self._before = [_copy({**group, "params": None}) for group in self._groups()]

    def state(self) -> list[State]:
        def names(params: list[Tensor]) -> list[str]:
            return [storage.name for x in params if (storage := self._parameters.by_id.get(id(x)))]

        return [
            {"class": _class_of(optimizer), "groups": [{"params": names(x), "options": y} for x, y in groups]}
            for optimizer, groups in zip(self._built.optimizers, self._built.in_force, strict=True)
        ]

    def check(self, saved: list[State] | None, load: Load) -> Commit:
        """The optimizers have their saved groups by now. Format 3 has no record."""
        built = self._built
        for each, optimizer in zip(saved or (), built.optimizers, strict=False):
            if each["class"] != _class_of(optimizer):
                load.mismatches.append(f"its optimizer is {each['class']}, and the updater's is {_class_of(optimizer)}")
        record = self._matched(saved, load) if saved else built.own
        changes = self._changes(record, built.own)
        if load.options is None and changes and self._changes(record, built.in_force):
            key, (param, then, now) = next(iter(changes.items()))
            raise ValueError(
                f"its run was built with {key}={then!r} for {self._parameters.name_of(param)}, and this one with "
                f"{key}={now!r}; pass options='saved' to go on as that run would, or options='built' to take this "
                "run's options and schedule"
            )
        if load.options != "built":
            return lambda: setattr(built, "in_force", record)
        keys = self._keys_to_take(set(changes), bool(saved), load)
        options = self._replay(keys, load)

        def commit() -> None:
            built.in_force = built.own
            self._assign(options, keys)

        return commit

    def _matched(self, saved: list[State], load: Load) -> Record:
        """A parameter of which the checkpoint has no record keeps this run's."""
        by_name = {load.names[id(x.param)]: x.param for x in self._parameters.storages}
        record: Record = []
        for each, own in zip(saved, self._built.own, strict=True):
            groups = [
                ([by_name[x] for x in group["params"] if x in by_name], group["options"]) for group in each["groups"]
            ]
            known = {id(param) for params, _ in groups for param in params}
            record.append(
                groups + [(new, y) for params, y in own if (new := [x for x in params if id(x) not in known])]
            )
        return record

    @staticmethod
    def _changes(saved: Record, live: Record) -> dict[str, tuple[Tensor, object, object]]:
        """For each option that differs: a parameter for which it does, the saved value, and this run's."""
        changes: dict[str, tuple[Tensor, object, object]] = {}
        for saved_groups, live_groups in zip(saved, live, strict=True):
            options = {id(param): group for params, group in saved_groups for param in params}
            for param, now in ((param, group) for params, group in live_groups for param in params):
                then = options.get(id(param), now)
                for key in [key for key in now if then.get(key, now[key]) != now[key]]:
                    changes.setdefault(key, (param, then[key], now[key]))
        return changes

    def _keys_to_take(self, changed: set[str], has_record: bool, load: Load) -> list[set[str]]:
        """For each group. A rate that only the loop moves stays as the loop left it, unless another was asked for."""
        built, keys = self._built, []
        changed |= {"initial_lr"} if "lr" in changed else set()
        for optimizer in built.optimizers:
            groups = optimizer.param_groups
            is_scheduled = any(getattr(x, "optimizer", optimizer).param_groups is groups for x in built.schedulers)
            was_scheduled = bool(load.tree["schedulers"]) and not built.schedulers
            everything = is_scheduled or was_scheduled or not has_record
            keys += [changed | _OPTIONS if everything else changed] * len(optimizer.param_groups)
        return keys

    def _replay(self, keys: list[set[str]], load: Load) -> list[State]:
        """Put the groups and the schedulers back to their start, and step to the saved count. Returns the groups."""
        built, count, starts = self._built, load.tree["num_updates"], []
        for optimizer, groups in zip(built.optimizers, built.groups, strict=True):
            by_id = {id(param): group for params, group in groups for param in params}
            starts += [by_id.get(id(next(iter(group["params"]), None))) for group in optimizer.param_groups]
        self._assign([start or now for start, now in zip(starts, self._before, strict=True)], keys)
        for scheduler, state in built.states:
            load_now(scheduler, _copy(state), load)
        counting = [each for each in built.schedulers if not hasattr(each, "step_update")]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*`optimizer.step", UserWarning)  # Of steps without the optimizer's.
            for number in range(built.count, count if counting else 0):
                step_schedulers(counting, number)
        step_schedulers(timm_schedulers(built.schedulers), count)
        return [dict(group) for group in self._groups()]

    def _assign(self, options: list[State], keys: list[set[str]]) -> None:
        for group, source, its_keys in zip(self._groups(), options, keys, strict=True):
            for key in (_SCHEDULED & its_keys) - source.keys():
                group.pop(key, None)
            group.update({key: _copy(source[key]) for key in its_keys & source.keys()})

    def _groups(self) -> list[State]:
        return [group for optimizer in self._built.optimizers for group in optimizer.param_groups]


def _class_of(optimizer: Optimizer) -> str:
    """That of the optimizer inside any wrappers."""
    *_, innermost = (each for each in reachable(optimizer) if hasattr(each, "param_groups"))
    return type(innermost).__name__


def _copy(value: Any) -> Any:
    """Of tensors, only rates are written in place."""
    return map_tensors(lambda tensor: tensor.detach().clone() if tensor.numel() == 1 else tensor, value)


def _plain(group: State) -> State:
    """The options that can be compared. A scheduler has moved the rate that was asked for to `initial_lr`."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return ... if ... in (items := tuple(map(plain, value))) else items
        if isinstance(value, Tensor):
            return float(f"{value.item():.6g}") if value.numel() == 1 and not value.is_meta else ...
        is_plain = type(value) in (str, bool, type(None)) or (isinstance(value, Real) and value == value)
        return builtin(value) if is_plain else ...

    group = group | ({"lr": group["initial_lr"]} if "initial_lr" in group else {})
    left_out = {"params", "param_names", "initial_lr", *OF_THE_OPTIMIZER}
    return {key: value for key in group if key not in left_out and (value := plain(group[key])) is not ...}
