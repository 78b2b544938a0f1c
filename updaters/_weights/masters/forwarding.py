"""Keeping a half parameter and its master as one weight, while the user's code can reach both.

For that time the parameter becomes an instance of a subclass. It stays the same object with the same data. Its `grad`
is the master's, since torch refuses a float32 `.grad` on a half tensor. And just before an operator uses it, it gets
the master's value, so that what the operator then changes can be added to the master.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._base.tensors import local


class _Link:
    def __init__(self, param: Tensor, master: Tensor) -> None:
        self.param, self.master, self.own_class = param, master, type(param)
        self._shown: Tensor | None = None  # The master as it was when the parameter last got its value.

    @torch.no_grad()
    def take_writes(self) -> None:
        if self._shown is not None:
            half, master, shown, self._shown = local(self.param), local(self.master), self._shown, None
            master.copy_(torch.where(shown.to(half.dtype) == half, master, half.float() + (master - shown)))

    @torch.no_grad()
    def show_master(self) -> None:
        self.take_writes()
        self._shown = local(self.master).clone()
        local(self.param).data.copy_(self._shown)  # A graph that has just used the parameter stays valid.


_LINKS: dict[int, _Link] = {}
"""By the `id` of the parameter."""


def forward(param: Tensor, master: Tensor) -> None:
    if id(param) not in _LINKS:
        _LINKS[id(param)] = _Link(param, master)
        param.__class__ = _forwarding_class(type(param))


def stop_forwarding(param: Tensor) -> None:
    if (link := _LINKS.pop(id(param), None)) is not None:
        param.__class__ = link.own_class
        link.take_writes()


def _as_themselves(fn: Any, *args: Any, uses_values: bool = True, **kwargs: Any) -> Any:
    """Call `fn` while each forwarding parameter among the arguments is of its own class."""
    links = {_LINKS[id(x)]: type(x) for x in tree_leaves((args, kwargs)) if id(x) in _LINKS}
    try:
        for link in links:
            link.param.__class__ = link.own_class
            if uses_values:
                link.show_master()
        return fn(*args, **kwargs)
    finally:
        for link, forwarding in links.items():
            link.param.__class__ = forwarding


@cache
def _forwarding_class(cls: Any) -> type:
    def get_grad(param: Tensor) -> Tensor | None:
        return _LINKS[id(param)].master.grad

    def set_grad(param: Tensor, grad: Tensor | None = None) -> None:
        _LINKS[id(param)].master.grad = None if grad is None else grad.float()

    def torch_function(_: type, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        describes = fn.__name__ == "__get__" and getattr(fn.__self__, "__name__", "") not in ("data", "T", "mT")
        return _as_themselves(fn, *args, uses_values=not describes, **kwargs or {})

    def as_itself(name: str) -> Any:
        return lambda param, *args: _as_themselves(getattr(cls, name), param, *args)

    members = {"__slots__": (), "grad": property(get_grad, set_grad, set_grad)}
    members |= {name: as_itself(name) for name in ("__deepcopy__", "__reduce_ex__", "to_local") if hasattr(cls, name)}
    return type(cls)(cls.__name__, (cls,), members | {"__torch_function__": classmethod(torch_function)})
