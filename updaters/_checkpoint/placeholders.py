"""Room for torch.distributed.checkpoint, which fills only the entries that the receiving state already has."""

from collections import OrderedDict, defaultdict
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, is_second_order, needs_closure
from .._base.snapshot import Snapshot, reachable
from .._base.tensors import map_tensors
from .._rules import RULES
from .._weights.parameters import Parameters

_OFFERED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def add_placeholders(optimizer: Optimizer, saved: State, parameters: Parameters) -> list[int | str]:
    """Give zeroed state to the parameters that have none yet, and the groups the keys that a first step adds.

    Returns the parameters' indices, and "<group>.<key>" for each such key.
    """
    wraps = sum(hasattr(item, "param_groups") for item in reachable(optimizer)) > 1
    if wraps or needs_closure(optimizer) or is_second_order(optimizer):
        return []
    added: list[int | str] = []
    shared = Snapshot(optimizer, values=False)
    held = [(group, tensor) for group in optimizer.param_groups for tensor in group["params"]]
    for index, (group, tensor) in enumerate(held):
        storage, existing = parameters.by_id[id(tensor)], saved["state"].get(index)
        if not tensor.requires_grad or (existing and not storage.needs_kernels):
            continue
        if storage.needs_kernels:
            state, groups = storage.prepare_state(RULES[type(optimizer)], group), optimizer.param_groups
        else:
            state, groups = _after_one_step(optimizer, tensor)
        if state:
            saved["state"][index] = state
            _OFFERED.update({id(each): each for each in reachable(state) if isinstance(each, Tensor)})
            if not existing:  # 8-bit state that holds only an imported weight's extra digits is no placeholder.
                added.append(index)
        for number, (saved_group, stepped) in enumerate(zip(saved["param_groups"], groups, strict=True)):
            for key in sorted(stepped.keys() - saved_group.keys()):  # Lamb and Adan count their steps here.
                saved_group[key] = stepped[key]
                added.append(f"{number}.{key}")
    shared.restore()
    return added


def drop_placeholders(saved: State, placeholders: list[int | str]) -> None:
    if placeholders:
        saved["state"] = {key: value for key, value in saved["state"].items() if key not in placeholders}
        saved["param_groups"] = [
            {key: value for key, value in group.items() if f"{index}.{key}" not in placeholders}
            for index, group in enumerate(saved["param_groups"])
        ]


def claim(tensor: Tensor) -> bool:
    """Whether this is a placeholder that no optimizer has taken yet. Such a one needs no copy."""
    return _OFFERED.pop(id(tensor), None) is not None


def _after_one_step(optimizer: Optimizer, tensor: Tensor) -> tuple[State, list[State]]:
    """Zeros like the tensor's state, and the groups, after a scratch optimizer has stepped a dummy in its place."""
    dummy = torch.nn.Parameter(torch.ones_like(tensor))
    dummy.grad = torch.ones_like(dummy)
    scratch: Any = object.__new__(type(optimizer))
    vars(scratch).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    scratch.state = defaultdict(dict)
    scratch._optimizer_step_pre_hooks = scratch._optimizer_step_post_hooks = OrderedDict()
    scratch.param_groups = [
        map_tensors(Tensor.clone, {**group, "params": []}) | {"params": [dummy for x in group["params"] if x is tensor]}
        for group in optimizer.param_groups
    ]
    scratch.step()
    groups = [{**group, "params": []} for group in scratch.param_groups]
    return map_tensors(torch.zeros_like, scratch.state.get(dummy, {})), groups
