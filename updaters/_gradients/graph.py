"""Reading a loss's autograd graph, before its backward pass."""

import dis
import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._base.checks import as_tuple

_TRUSTED = ("torch.nn.", "torch.distributed.")


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Each node, once."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            yield node


def is_custom_loss(node: Any) -> bool:
    """Whether an `autograd.Function` makes a scalar here. A compiled function is one too, and may hold another."""
    is_custom = hasattr(node, "_forward_cls") and not node._forward_cls.__module__.startswith(_TRUSTED)
    return is_custom and any(math.prod(each.shape) == 1 for each in node._input_metadata)


def ignores_incoming_gradient(node: Any) -> bool:
    """Whether the code of that function's `backward` never names a gradient."""
    code = getattr(inspect.unwrap(node._forward_cls.backward), "__code__", None)
    if code is None or not code.co_argcount:
        return False
    _, *gradients = code.co_varnames[: code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    of_variables = [each for each in dis.get_instructions(code) if each.opcode in dis.haslocal + dis.hasfree]
    return {name for each in of_variables for name in as_tuple(each.argval)}.isdisjoint(gradients)
