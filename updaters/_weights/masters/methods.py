"""Letting the user call an optimizer's own methods between updates, with the results that they have in float32.

Schedule-free's `eval()` and Lookahead's sync write to the weights, and `load_state_dict` casts the state to their
dtype. So each such method is wrapped, and finds the masters in the parameters' places.
"""

import inspect
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from ..._base.optimizers import State, optimizer_params
from ..._base.snapshot import optimizers_in
from ..._base.tensors import local
from ..._base.wrapping import Around, unwrap_all, wrap
from ..saved import take_masters, with_masters
from .containers import containers, replace
from .masters import Masters
from .storage import widen_state


class HasMasters(Protocol):
    masters: Masters

    def refresh(self) -> None: ...


def wrap_methods(owner: HasMasters) -> None:
    for optimizer in optimizers_in(owner.masters.optimizers):
        added = {name for name, _ in inspect.getmembers(type(optimizer), inspect.isfunction)} - set(dir(Optimizer))
        calls = dict.fromkeys(added, _call) | {"state_dict": _save, "load_state_dict": _load}
        for name, call in calls.items():
            if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(type(optimizer), name, None)):
                wrap(optimizer, name, owner, partial(_unless_busy, call))


def unwrap_methods(owner: HasMasters) -> None:
    for optimizer in optimizers_in(owner.masters.optimizers):
        unwrap_all(optimizer, owner)


def _unless_busy(call: Around, owner: HasMasters, method: "partial[Any]") -> Any:
    masters = owner.masters
    if masters.busy:
        return _call_on_copies(masters, method) if masters.shows_average and call is _call else method()
    owner.refresh()  # A layer may have been thawed or added.
    return call(masters, method)


@torch.no_grad()
def _call_on_copies(masters: Masters, method: "partial[Any]") -> Any:
    """The model's weights are not those that the masters stand for, and the state is still float32."""
    pairs = [(storage.param, storage.param.float()) for storage in masters.storages]
    replace(containers(masters.optimizers), {id(half): wide for half, wide in pairs})
    masters.shows_average = False
    try:
        return method()
    finally:
        masters.shows_average = True
        replace(containers(masters.optimizers), {id(wide): half for half, wide in pairs})
        for half, wide in pairs:
            half.copy_(wide)


def _call(masters: Masters, method: "partial[Any]") -> Any:
    halves = [storage.param for storage in masters.storages]
    masters.start_anew()
    try:
        # The method may only have read, between a forward and a backward pass.
        with torch.autograd._unsafe_preserve_version_counter((*halves, *map(local, halves))), masters.lent():
            return method()
    finally:
        masters.start_anew()


def _by_position(masters: Masters, optimizer: Optimizer) -> dict[int, Any]:
    by_id = {id(storage.param): storage for storage in masters.storages}
    return {at: by_id[id(param)] for at, param in enumerate(optimizer_params([optimizer])) if id(param) in by_id}


def _save(masters: Masters, method: "partial[State]") -> State:
    widen_state(masters.storages, masters.optimizers)
    with masters.left_alone():
        state = method()
    saved = {at: storage.read_merged() for at, storage in _by_position(masters, method.args[0]).items()}
    return with_masters(state, saved, takes_any_entry=isinstance(method.args[0], torch.optim.SGD))


def _load(masters: Masters, method: "partial[Any]") -> Any:
    optimizer, *args = method.args
    state = dict(args[0] if args else method.keywords["state_dict"])
    saved = take_masters(state)
    with masters.in_optimizers():
        result = method.func(optimizer, state, *args[1:])
    for at, storage in _by_position(masters, optimizer).items():
        if at in saved and saved[at].shape == storage.shape:
            storage.extra_bits = None
            storage.stepped.detach().copy_(saved[at])
    return result
