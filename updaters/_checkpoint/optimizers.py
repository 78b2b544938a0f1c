"""The optimizers' part of a checkpoint. It knows parameters by name, where torch knows them by position."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.checks import some_of
from .._base.optimizers import State, optimizer_params
from .._base.parts import ByName, Commit, Load
from .._rules import rule_of
from .._weights.parameters import Parameters
from .optimizer_load import OptimizerLoad
from .placeholders import room_for


def by_name(state: State, names: Sequence[str]) -> State:
    """From an optimizer's `state_dict()`. `other` is all of it if the optimizer has a layout of its own."""
    named: State = {"params": list(names), "state": ByName(), "groups": None, "other": (other := dict(state))}
    if "param_groups" in other:
        groups, other["state"] = other.pop("param_groups"), dict(other.get("state", {}))
        if sum(sizes := [len(group["params"]) for group in groups]) != len(names):
            raise ValueError(f"it has parameter groups of sizes {sizes}, for {len(names)} parameters")
        name_at = dict(zip([at for group in groups for at in group["params"]], names, strict=True))
        entries = {name: other["state"].pop(at, None) for at, name in name_at.items()}
        named["state"].update({name: entry for name, entry in entries.items() if entry})
        named["groups"] = [{**group, "params": [name_at[at] for at in group["params"]]} for group in groups]
    return named


def by_position(named: State) -> State:
    """The reverse."""
    if named["groups"] is None:
        return named["other"]
    position = {name: at for at, name in reversed(list(enumerate(named["params"])))}
    state = {position[name]: entry for name, entry in named["state"].items()}
    groups = [{**group, "params": [position[name] for name in group["params"]]} for group in named["groups"]]
    return {**named["other"], "state": named["other"]["state"] | state, "param_groups": groups}


class Optimizers:
    """With `per_rank`, an optimizer whose state is split among the ranks gives this rank's part."""

    def __init__(self, parameters: Parameters, per_rank: bool, num_updates: int) -> None:
        self._parameters, self._per_rank, self._num_updates = parameters, per_rank, num_updates

    def state(self) -> list[State]:
        by_id, optimizers = self._parameters.by_id, self._parameters.optimizers
        with self._parameters.placement.saving_part(), self._parameters.masters.left_alone():
            return [by_name(self._state_of(x), [by_id[id(p)].name for p in optimizer_params([x])]) for x in optimizers]

    def room(self) -> list[State]:
        """Where the parameters are sharded, the state that a first step would make."""
        parameters = self._parameters
        return [room_for(each, parameters) for each in parameters.optimizers] if parameters.sharded else []

    def check(self, saved: list[State], load: Load) -> Commit:
        optimizers, commits = self._parameters.optimizers, []
        if len(saved) != len(optimizers):
            raise ValueError(f"it has {len(saved)} optimizer(s), and the updater has {len(optimizers)}")
        with_state = {name for named in saved for name in named["state"]}
        for at, (named, optimizer) in enumerate(zip(saved, optimizers, strict=True)):
            names = [load.names[id(x)] for x in optimizer_params([optimizer])]
            if moved := [name for name in names if name in with_state and name not in named["state"]]:
                load.mismatches.append(
                    f"it has the state of {some_of(moved, 3)} under another optimizer than number {at}"
                )
            if (named["groups"] is None or isinstance(optimizer, torch.optim.LBFGS)) and named["params"] != names:
                raise ValueError(
                    f"{type(optimizer).__name__} needs the parameters that it was saved with, in their order"
                )
            load.groups[id(optimizer)] = matches = _match_groups(named["groups"] or [], optimizer, load)
            _check_decay(named["groups"] or [], optimizer, matches, load)
            state = self._as_its_own(named, optimizer, names, matches)
            commits.append(OptimizerLoad(optimizer, self._parameters, load).check(state))
        self._parameters.check()  # The saved groups may have options that a storage cannot go with.
        return lambda: [commit() for commit in commits]

    def _state_of(self, optimizer: Any) -> State:
        if self._per_rank and hasattr(optimizer, "consolidate_state_dict"):  # ZeRO would need all ranks' state.
            state = {at: optimizer.optim.state.get(x) for at, x in enumerate(optimizer_params([optimizer]))}
            return {**Optimizer.state_dict(optimizer), "state": state}
        return optimizer.state_dict()

    def _as_its_own(self, named: State, optimizer: Optimizer, names: list[str], matches: list[int | None]) -> State:
        """The state as this optimizer, with its own groups, would have saved it."""
        if named["groups"] is None:
            return named["other"]
        remaining, known = iter(names), set(named["params"])
        groups = [
            {key: x for key, x in (group if at is None else named["groups"][at]).items() if key != "param_names"}
            | {"params": [next(remaining) for _ in group["params"]]}
            for group, at in zip(optimizer.param_groups, matches, strict=True)
        ]
        params = zip(names, optimizer_params([optimizer]), strict=True)
        state = {name: named["state"].get(name) if name in known else self._initial(optimizer, x) for name, x in params}
        return by_position(named | {"params": names, "groups": groups, "state": {k: v for k, v in state.items() if v}})

    def _initial(self, optimizer: Optimizer, param: Tensor) -> State | None:
        """The state that a constructor has made, as Adagrad's does, and that its step cannot do without."""
        entry = getattr(optimizer, "state", {}).get(param)
        return entry if entry and not rule_of(optimizer) and entry.get("step", self._num_updates) == 0 else None


def _check_decay(saved: list[State], optimizer: Optimizer, matches: list[int | None], load: Load) -> None:
    """Only this option tells the state of torch's AdamW from that of its Adam."""
    key = "decoupled_weight_decay"
    for group, at in zip(optimizer.param_groups, matches, strict=True):
        if at is not None and key in group and (then := saved[at].get(key, group[key])) != group[key]:
            name = type(optimizer).__name__
            load.mismatches.append(f"it has {key}={then}, as from {'AdamW' if then else 'Adam'}, unlike this {name}")
            return


def _match_groups(saved: list[State], optimizer: Optimizer, load: Load) -> list[int | None]:
    """For each of the optimizer's groups, the saved group that had most of its parameters, if any had."""
    group_of = {name: at for at, group in enumerate(saved) for name in group["params"]}
    matches: list[int | None] = []
    for at, group in enumerate(optimizer.param_groups):
        votes = Counter(group_of[name] for x in group["params"] if (name := load.names[id(x)]) in group_of)
        still_empty = not group["params"] and at < len(saved) and not saved[at]["params"]
        matches.append(votes.most_common(1)[0][0] if votes else at if still_empty else None)
    return matches
