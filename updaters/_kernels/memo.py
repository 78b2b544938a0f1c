"""Sparing an update the check of tensors that are laid out exactly like those that passed it last time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress, repeat
from operator import is_not

import torch
from torch import Tensor

from .job import have_memory


class LayoutMemo:
    """Remembers each tensor's type, dtype, device, shape and strides, but neither the tensor nor its address.

    The comparison is the one that `torch.compile` guards its graphs with. It runs in C++, and so is much cheaper.
    """

    def __init__(self) -> None:
        self._outline: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def remember(self, items: Sequence[Tensor | None], also: object = None) -> None:
        # Another thread has another heap. In this one's, the guards' many small allocations would land between the
        # gradients, whose memory glibc could then never use again. Without guards, each update is checked in full.
        with suppress(AttributeError, RuntimeError), ThreadPoolExecutor(1) as thread:
            guards, dims = torch._C._dynamo.guards.TensorGuards, ("dynamic_dims_sizes", "dynamic_dims_strides")
            self._guards = thread.submit(guards, *_present(items), **dict.fromkeys(dims)).result()
            self._outline = list(map(type, items)), also

    def matches(self, items: Sequence[Tensor | None], also: object = None) -> bool:
        """`also` is anything else that the check depended on."""
        if self._outline != (list(map(type, items)), also):
            return False
        tensors = _present(items)
        return self._guards.check(*tensors) and have_memory(tensors)


def _present(items: Sequence[Tensor | None]) -> list[Tensor]:
    return list(compress(items, map(is_not, items, repeat(None))))  # type: ignore[arg-type]
