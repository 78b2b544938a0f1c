"""Readers of formats 1 to 3 and of other tools' files. Each gives today's tree, and nothing else knows of them."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch.optim import Optimizer

from .._base.optimizers import State, is_ours, optimizer_params
from .._base.saved import SavedTensor, leaves
from .._weights.batchnorm import STATISTICS
from .._weights.parameters import Parameters
from .._weights.saved import take_masters
from .optimizers import by_name

_SAME_IN_ALL = ("num_updates", "nonfinite_streak", "schedulers", "transforms")


def sections(state: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The states of the optimizers, the scaler and the updater, from any layout that is known."""
    inner = state.get("optimizer")
    if isinstance(inner, Mapping) and "updater" in inner:  # timm's CheckpointSaver, given the updater.
        return sections(inner)
    if "param_groups" in state:
        return state, None, None
    if inner is None:
        raise ValueError(
            f"state has no 'optimizer' among its keys, which begin {list(state)[:3]}. Pass the whole state of an "
            "updater or an optimizer, or a timm checkpoint. If you saved it under a key of your own, pass that entry."
        )
    recipes = state.get("scaler")  # The key in torch's recipe, where others keep a scaler of their data.
    recipes = recipes if isinstance(recipes, Mapping) and "_growth_tracker" in recipes else None
    return inner, state.get("grad_scaler") or state.get("amp_scaler") or recipes, state.get("updater")


def check_sizes(states: Sequence[State], optimizers: Sequence[Optimizer]) -> None:
    """For states that are paired with the parameters by position."""
    for state, optimizer in zip(states, optimizers, strict=True):
        now = [len(group["params"]) for group in optimizer.param_groups]
        if "param_groups" in state and (then := [len(group["params"]) for group in state["param_groups"]]) != now:
            raise ValueError(f"it has parameter groups of sizes {then}, and the optimizer has {now}")


def read_state(states: list[State], own: State | None, parameters: Parameters) -> State:
    """These know a parameter by its position, so it gets the name of the one that is there now."""
    check_sizes(states, parameters.optimizers)
    names = [[parameters.by_id[id(x)].name for x in optimizer_params([each])] for each in parameters.optimizers]
    tree: State = {"masters": {}}
    for state, optimizer, its_names in zip(states, parameters.optimizers, names, strict=True):
        tree["masters"] |= {its_names[at]: master for at, master in take_masters(state).items()}
        hooks = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", {}).values()  # torch's way to reorder.
        if state.get("state") and all(map(is_ours, hooks)):
            _check_order(_given_names(state.get("param_groups", [])), _given_names(optimizer.param_groups))
    if own is not None:
        tree |= _read_own(states, own, list(dict.fromkeys(chain(*names))), names)
    return tree | {"optimizers": [by_name(*pair) for pair in zip(states, names, strict=True)]}


def _read_own(states: list[State], own: State, names: list[str], by_optimizer: list[list[str]]) -> State:
    def named(table: Mapping[str, Any], indices: Sequence[Any] | None = None) -> State:
        return {names[int(at)]: table[str(at)] for at in (table if indices is None else indices)}

    if len(own["parameters"]) != len(names):
        raise ValueError(f"it has {len(own['parameters'])} parameters, and the optimizer has {len(names)}")
    # Two records are strings among the first optimizer's placeholders.
    records = dict(x.split(": ", 1) for x in own["placeholders"][0] if isinstance(x, str) and ": " in x)
    orders = json.loads(records.get("orders", '{"names": [], "memory": {}}'))
    _drop_placeholders(states, own)
    _check_contents(records.get("contents", ""), states, own)
    if own.get("masters") or own["window"] or own.get("averages") or any(state.get("state") for state in states):
        inside = [name for name in orders["names"] if not name.startswith("optimizer parameter ")]
        _check_order(inside, [name for name in names if not name.startswith("outside_model.")])
    memory = {
        by_optimizer[int(at)][int(index)]: x for key, x in orders["memory"].items() for at, index in [key.split("/")]
    }
    return {
        **{key: own[key] for key in (*_SAME_IN_ALL, "ema")},
        "parameters": {name: [*form, memory.get(name)] for name, form in zip(names, own["parameters"], strict=True)},
        "masters": named(own.get("masters", {})),
        "averages": [
            {"setting": x["setting"], "values": named(x.get("values", {}), x["started"])}
            for x in own.get("averages", [])
        ],
        "window": own["window"] and _window(own["window"], named(own["window"].get("gradients", {}))),
        "running_stats": {"names": None, "values": own["running_stats"]},
    }


def read_folder(saved: State) -> State:
    """From the sections of a folder in format 3."""
    run, model = saved["run"], saved["model"]
    stepped = {name: saved["masters"].get(name) or model.get(name) for x in saved["optimizers"] for name in x["params"]}
    ties = run.get("ties", {})
    firsts = {ties.get(name, name): name for name in stepped}
    names = {key: firsts[first] for key in model if (first := ties.get(key, key)) in firsts}
    trained = {*saved["masters"], *(name for each in saved["optimizers"] for name in each["state"])}
    keys = [key for key, name in names.items() if name in trained]
    return {
        "trained": {"ever": keys, "now": keys, "names": names, "never_cast": []},
        "options": None,
        **{key: saved[key] for key in ("model", "masters", "optimizers", "ema")},
        **{key: run[key] for key in (*_SAME_IN_ALL, "grad_scaler")},
        "ties": ties,
        "parameters": {name: [str(x.dtype), x.shape, None] for name, x in stepped.items() if x is not None},
        "averages": [{"setting": x, "values": y} for x, y in zip(run["averages"], saved["averages"], strict=True)],
        "window": run["window"] and _window(run["window"], saved["gradients"]),
        "running_stats": {"names": [key for key in model if key.endswith(STATISTICS)], "values": run["running_stats"]},
    }


def _window(saved: State, gradients: State) -> State:
    return {**saved, "weights": saved["shares"], "gradients": gradients}


def _drop_placeholders(states: list[State], own: State) -> None:
    for state, unfilled, count in zip(states, own["placeholders"], own["state_counts"], strict=True):
        if "param_groups" in state:
            state["state"] = {key: value for key, value in state["state"].items() if key not in unfilled}
            state["param_groups"] = [
                {key: value for key, value in group.items() if f"{at}.{key}" not in unfilled}
                for at, group in enumerate(state["param_groups"])
            ]
        if (found := sum(map(bool, state.get("state", {}).values()))) != count:
            raise ValueError(f"it was saved with the optimizer state of {count} parameters, and holds that of {found}")


def _check_contents(record: str, states: list[State], own: State) -> None:
    tree = {"optimizer": [state.get("state") for state in states], "masters": own.get("masters")}
    tree["gradients"] = (own["window"] or {}).get("gradients")
    paths = [path for path, value in leaves(tree) if isinstance(value, SavedTensor)]
    found = {"/".join(map(str, path)).replace(" ", "_") for path in paths}
    other_keys = not all(isinstance(key, str | int) for path in paths for key in path)  # Those were written otherwise.
    if not other_keys and (missing := sorted(set(record.split()) - found)):
        raise ValueError(f"it was saved with {missing[0]}, which is missing")


def _given_names(groups: Sequence[State]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def _check_order(saved: list[str], names: list[str]) -> None:
    """Names that merely differ are those of renamed layers, and a wrapper puts a prefix before all of them."""
    then, now = _unprefixed(saved), _unprefixed(names)
    if then != now and sorted(then) == sorted(now):
        at = next(at for at, name in enumerate(now) if name != then[at])
        raise ValueError(f"its parameters are in another order, with {names[now.index(then[at])]} for {names[at]}")


def _unprefixed(names: list[str]) -> list[str]:
    length = len(os.path.commonprefix(names))  # noqa: RUF071
    return [name[length:] for name in names]
