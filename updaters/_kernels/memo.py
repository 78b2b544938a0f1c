"""Sparing an update the check of tensors that are laid out exactly like those that passed it last time."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not

import torch
from torch import Tensor

from .job import have_memory


class LayoutMemo:
    """Remembers each tensor's type, dtype, device, shape and strides, but neither the tensor nor its address.

    The comparison is the one that `torch.compile` guards its graphs with. It runs in C++, ten times as fast as ours.
    """

    def __init__(self) -> None:
        self._outline: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def remember(self, items: Sequence[Tensor | None], also: object = None) -> None:
        if guards := getattr(torch._C._dynamo.guards, "TensorGuards", None):
            self._guards = guards(*_present(items), dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._outline = list(map(type, items)), also

    def matches(self, items: Sequence[Tensor | None], also: object = None) -> bool:
        """`also` is anything else that the check depended on."""
        if self._outline != (list(map(type, items)), also):
            return False
        tensors = _present(items)
        return self._guards.check(*tensors) and have_memory(tensors)


def _present(items: Sequence[Tensor | None]) -> list[Tensor]:
    return list(compress(items, map(is_not, items, repeat(None))))  # type: ignore[arg-type]
