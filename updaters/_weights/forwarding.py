"""Letting `.grad` of a half parameter stand for that of its master, while the user's code runs inside an update.

torch refuses a float32 `.grad` on a half tensor. So for that time the parameter becomes an instance of a subclass,
whose `grad` is a property. It stays the same object with the same data, and there is no copy to keep in step.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_FORWARDED: dict[int, tuple[Tensor, type]] = {}
"""By the `id` of a parameter: its master, and its own class."""


def forward_grad(param: Tensor, master: Tensor) -> None:
    if id(param) not in _FORWARDED:
        _FORWARDED[id(param)] = master, type(param)
        param.__class__ = _forwarding_class(type(param))


def stop_forwarding(param: Tensor) -> None:
    if id(param) in _FORWARDED:
        _, param.__class__ = _FORWARDED.pop(id(param))


def any_forwarded() -> bool:
    return bool(_FORWARDED)


@cache
def _forwarding_class(cls: Any) -> type:
    def get_grad(param: Tensor) -> Tensor | None:
        return _FORWARDED[id(param)][0].grad

    def set_grad(param: Tensor, grad: Tensor | None = None) -> None:
        _FORWARDED[id(param)][0].grad = None if grad is None else grad.float()

    def as_its_own_class(name: str) -> Any:
        def method(param: Tensor, *args: Any) -> Any:
            forwarding, param.__class__ = param.__class__, cls
            try:
                return getattr(param, name)(*args)
            finally:
                param.__class__ = forwarding

        return method

    members = {"__slots__": (), "grad": property(get_grad, set_grad, set_grad)}
    members |= {name: as_its_own_class(name) for name in ("__deepcopy__", "__reduce_ex__")}
    if cls is Tensor:  # Or each result of an operator would be of the subclass too.
        members["__torch_function__"] = torch._C._disabled_torch_function_impl
    return type(cls)(cls.__name__, (cls,), members)
