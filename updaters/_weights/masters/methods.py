"""Letting the user call an optimizer's own methods between updates, with the results that they have in float32.

Schedule-free's `eval()` and Lookahead's sync write to the weights, and `load_state_dict` casts the state to their
dtype. So each such method is wrapped, and finds the masters in the parameters' places.
"""

import inspect
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..._base.optimizers import State, optimizer_params
from ..._base.snapshot import reachable
from ..._base.tensors import local
from .masters import Masters

MASTERS_KEY = "master_weights"
"""Beside `state` in an optimizer's `state_dict()`, the masters by their positions. torch's own load passes it over."""


class _Method:
    """It keeps neither the optimizer nor the masters alive, and a copy of it is the plain method."""

    def __init__(self, optimizer: Optimizer, name: str, masters: Masters) -> None:
        self._optimizer, self._name, self._masters = weakref.ref(optimizer), name, weakref.ref(masters)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(type(self._optimizer()), self._name), self._optimizer())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, masters = self._optimizer(), self._masters()
        method = partial(getattr(type(optimizer), self._name), optimizer)
        if masters is None or masters.busy:
            return method(*args, **kwargs)
        call = {"state_dict": _save, "load_state_dict": _load}.get(self._name, _call)
        return call(masters, partial(method, *args, **kwargs))


def wrap_methods(masters: Masters) -> None:
    for optimizer in _holders(masters.optimizers):
        added = {name for name, _ in inspect.getmembers(type(optimizer), inspect.isfunction)} - set(dir(Optimizer))
        for name in {*added, "state_dict", "load_state_dict"} - vars(optimizer).keys():
            if not name.startswith("_") and inspect.isfunction(inspect.getattr_static(type(optimizer), name, None)):
                vars(optimizer)[name] = _Method(optimizer, name, masters)


def unwrap_methods(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in _holders(optimizers):
        for name in [name for name, value in vars(optimizer).items() if isinstance(value, _Method)]:
            del vars(optimizer)[name]


def _holders(optimizers: Sequence[Optimizer]) -> list[Any]:
    return [each for each in reachable(optimizers) if hasattr(each, "param_groups")]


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
    with masters.left_alone():
        state = method()
    saved = {at: storage.read_merged() for at, storage in _by_position(masters, method.args[0]).items()}
    return {**state, MASTERS_KEY: saved} if saved else state


def _load(masters: Masters, method: "partial[Any]") -> Any:
    optimizer, *args = method.args
    state = dict(args[0] if args else method.keywords["state_dict"])
    saved = {int(at): master for at, master in state.pop(MASTERS_KEY, {}).items()}
    with masters.in_optimizers():
        result = method.func(optimizer, state, *args[1:])
    for at, storage in _by_position(masters, optimizer).items():
        if at in saved and saved[at].shape == storage.shape:
            storage.extra_bits = None
            storage.stepped.detach().copy_(saved[at])
    return result
