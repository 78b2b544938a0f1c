"""Telling at little cost that tensors are still laid out as they were when they were checked."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import is_
from typing import Any

import torch
from torch import Tensor

Guard = Any
"""It knows the type, dtype, device, shape, strides and `requires_grad` of some tensors, but holds none of them.

`torch.compile` guards its graphs with the same class, whose comparison runs in C++.
"""

# A guard would otherwise take a dispatch mode, such as a FLOP counter, for a change to its tensors.
_without_modes = torch._C._DisableTorchDispatch


def make_guard(tensors: Sequence[Tensor]) -> Guard | None:
    """None for tensors that have no strides. Those have to be checked in full each time."""
    with suppress(AttributeError, RuntimeError), _without_modes():
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return None


def all_hold(guards: Sequence[Guard], columns: Iterable[Sequence[Tensor | None]]) -> bool:
    """Whether each guard accepts its row of these columns."""
    with _without_modes():
        return guards[0] is not None and all(map(type(guards[0]).check, guards, *columns))


def holds(guard: Guard | None, tensors: Sequence[Tensor]) -> bool:
    with _without_modes():
        return guard is not None and guard.check(*tensors)


def same_objects(now: Sequence[object], before: Sequence[object]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))
