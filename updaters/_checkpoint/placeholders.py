"""Room for torch.distributed.checkpoint, which fills only the entries that the receiving state already has."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, is_second_order, needs_closure
from .._base.saved import Path
from .._base.snapshot import Snapshot, reachable
from .._base.tensors import map_tensors
from .._rules import RULES
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage

_UNCLAIMED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def room_for(optimizer: Optimizer, parameters: Parameters) -> State:
    """Zeroed state for the parameters that have none yet, and for the groups the keys that a first step adds."""
    wraps = sum(hasattr(item, "param_groups") for item in reachable(optimizer)) > 1
    if wraps or needs_closure(optimizer) or is_second_order(optimizer):
        return {}
    room: State = {"state": {}, "groups": [{} for _ in optimizer.param_groups]}
    untouched = Snapshot(optimizer, values=False)
    for group in optimizer.param_groups:
        for storage in (parameters.by_id[id(x)] for x in group["params"] if x.requires_grad):
            if storage.needs_kernels:
                room["state"][storage.name] = storage.prepare_state(RULES[type(optimizer)], group) or {}
            elif not optimizer.state.get(storage.param):
                room["state"][storage.name], room["groups"] = _after_one_step(optimizer, storage, room["groups"])
    untouched.restore()
    _UNCLAIMED.update({id(each): each for each in reachable(room) if isinstance(each, Tensor)})
    return room


def fill(tree: Any, room: Any, path: Path = ()) -> Iterator[list[Any]]:
    """Put into `tree` what only `room` has, and give the path of each such placeholder."""
    for key, value in room.items() if isinstance(room, dict) else enumerate(room):
        if isinstance(tree, dict) and key not in tree:
            if not isinstance(value, dict) or value:
                tree[key] = value
                yield [*path, key]
        elif isinstance(value, dict | list) and isinstance(tree[key], dict | list):
            yield from fill(tree[key], value, (*path, key))


def drop(tree: Any, paths: Sequence[Sequence[Any]]) -> None:
    for *way, last in paths:
        with suppress(KeyError):  # The state that it was loaded into may have had no room for it.
            del reduce(getitem, way, tree)[last]


def claim(tensor: Tensor) -> bool:
    """Whether this is a placeholder that no optimizer has taken yet. Such a one needs no copy."""
    return _UNCLAIMED.pop(id(tensor), None) is not None


def _after_one_step(optimizer: Optimizer, storage: WeightStorage, groups: list[State]) -> tuple[State, list[State]]:
    """Zeros like the tensor's state, and the groups, after a scratch optimizer has stepped a dummy in its place."""
    tensor, dummy = storage.param, torch.nn.Parameter(torch.ones_like(storage.stepped))
    dummy.grad = torch.ones_like(dummy)
    scratch: Any = object.__new__(type(optimizer))
    vars(scratch).update({name: value for name, value in vars(optimizer).items() if not hasattr(type(optimizer), name)})
    scratch.state = defaultdict(dict)
    scratch._optimizer_step_pre_hooks = scratch._optimizer_step_post_hooks = OrderedDict()
    scratch.param_groups = [
        map_tensors(Tensor.clone, {**group, "params": []}) | {"params": [dummy for x in group["params"] if x is tensor]}
        for group in optimizer.param_groups
    ]
    scratch.step()
    groups = [old | {**new, "params": []} for old, new in zip(groups, scratch.param_groups, strict=True)]
    return map_tensors(torch.zeros_like, scratch.state.get(dummy, {})), groups
