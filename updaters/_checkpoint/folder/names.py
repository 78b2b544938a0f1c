"""A folder knows parameters by name, and an optimizer by position. This translates between the two."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.optimizers import State, optimizer_params
from ..._weights.owners import this_ranks_part
from ..._weights.parameters import Parameters
from ..._weights.transfer import Entries

Names = dict[int, str]
"""By the `id` of the model's parameter, and by that of the optimizer's."""

# The lists in which torch's schedulers keep one value for each parameter group.
_PER_GROUP = re.compile(r"\w+_lrs?|lr_lambdas|\w+_momentums")


def name_parameters(parameters: Parameters, entries: Entries, preferred: Container[str] = ()) -> Names:
    """A tied weight goes by the first of its names that is `preferred`, or else by its first."""
    aliases = defaultdict(list)
    for key, value in entries.values.items():
        aliases[id(value)].append(key)
    names = {key: next((x for x in each if x in preferred), each[0]) for key, each in aliases.items()}
    for storage in parameters.in_model_order():  # A hook may keep a parameter out of the model's `state_dict()`.
        names[id(storage.optimizer_param)] = names.setdefault(id(storage.param), storage.name)
    return names


def by_name(optimizer: Any, names: Names) -> State:
    """The optimizer's state, as a folder has it."""
    tensors = optimizer_params([optimizer])
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO would gather all ranks' state first.
        state = {at: optimizer.optim.state.get(tensor) for at, tensor in enumerate(tensors)}
        saved = {**Optimizer.state_dict(optimizer), "state": state}
    else:
        with this_ranks_part():
            saved = dict(optimizer.state_dict())
    named: State = {"params": [names[id(tensor)] for tensor in tensors], "state": {}, "groups": None, "other": saved}
    if "param_groups" in saved:  # Otherwise it is a wrapper with a layout of its own.
        groups, saved["state"] = saved.pop("param_groups"), dict(saved.get("state", {}))
        name_at = dict(zip([at for group in groups for at in group["params"]], named["params"], strict=True))
        named["state"] = {name: entry for at, name in name_at.items() if (entry := saved["state"].pop(at, None))}
        named["groups"] = [{**group, "params": [name_at[at] for at in group["params"]]} for group in groups]
    return named


def match_groups(named: State, optimizer: Optimizer, names: Names) -> list[int | None]:
    """For each of the optimizer's groups, the saved group that had most of its parameters, if any had."""
    saved = named["groups"] or []
    group_of = {name: at for at, group in enumerate(saved) for name in group["params"]}
    matches: list[int | None] = []
    for at, group in enumerate(optimizer.param_groups):
        votes = Counter(group_of[name] for x in group["params"] if (name := names[id(x)]) in group_of)
        still_empty = not group["params"] and at < len(saved) and not saved[at]["params"]
        matches.append(votes.most_common(1)[0][0] if votes else at if still_empty else None)
    return matches


def by_position(named: State, optimizer: Optimizer, names: Names, entry_of: Callable[[Tensor], State]) -> State:
    """The state as this optimizer would have saved it. `entry_of` gives that of one of its tensors."""
    tensors = optimizer_params([optimizer])
    is_flat = named["groups"] is None or isinstance(optimizer, torch.optim.LBFGS)
    if is_flat and named["params"] != [names[id(tensor)] for tensor in tensors]:
        raise ValueError(f"{type(optimizer).__name__} needs the same parameters as when it was saved, in their order")
    if named["groups"] is None:
        return named["other"]
    groups: list[State] = []
    for group, match in zip(optimizer.param_groups, match_groups(named, optimizer, names), strict=True):
        options = group if match is None else named["groups"][match]
        start = sum(len(each["params"]) for each in groups)
        groups.append({key: value for key, value in options.items() if key != "param_names"})
        groups[-1]["params"] = list(range(start, start + len(group["params"])))
    state = {at: entry for at, tensor in enumerate(tensors) if (entry := entry_of(tensor))}
    return {**named["other"], "state": named["other"]["state"] | state, "param_groups": groups}


def follow_groups(saved: Any, live: Any, matches: Sequence[int | None], key: object = "") -> Any:
    """A scheduler's saved state, for groups that have moved. A new group keeps what the `live` state has for it."""
    if isinstance(saved, list) and isinstance(live, list):
        if _PER_GROUP.fullmatch(str(key)) and len(live) == len(matches):
            return [new if at is None or at >= len(saved) else saved[at] for new, at in zip(live, matches, strict=True)]
        if len(saved) == len(live):
            return [follow_groups(*pair, matches) for pair in zip(saved, live, strict=True)]
    if type(saved) is dict and isinstance(live, dict):
        return {name: follow_groups(value, live.get(name), matches, name) for name, value in saved.items()}
    return saved
