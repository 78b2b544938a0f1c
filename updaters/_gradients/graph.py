"""Reading a loss's autograd graph, before its backward pass."""

import dis
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import as_tuple


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Each node, once."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
            yield node


def passes_float16(nodes: Sequence[Any], trained: Sequence[Tensor]) -> bool:
    """A compiled function is one node. Autocast inside it shows in the float16 copies of weights that it has saved."""
    if any(each.dtype is torch.float16 for each in (*trained, *(x for node in nodes for x in node._input_metadata))):
        return True
    matrices = {tuple(sorted(each.shape)) for each in trained if each.ndim > 1}  # A copy may be transposed.
    saved = (each for node in nodes for each in _saved_by_function(node))
    return any(each.dtype is torch.float16 and tuple(sorted(each.shape)) in matrices for each in saved)


def custom_losses(nodes: Sequence[Any]) -> set[Any]:
    """The user's own `autograd.Function`s that make a scalar."""
    custom = (x for x in nodes if not getattr(x, "_forward_cls", Tensor).__module__.startswith("torch"))
    return {x._forward_cls for x in custom if any(math.prod(each.shape) == 1 for each in x._input_metadata)}


def ignores_incoming_gradient(function: Any) -> bool:
    """Whether its `backward` takes something from its context, and never names a gradient."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or not code.co_argcount:
        return False
    context, *gradients = code.co_varnames[: code.co_argcount + bool(code.co_flags & inspect.CO_VARARGS)]
    of_variables = [each for each in dis.get_instructions(code) if each.opcode in dis.haslocal + dis.hasfree]
    named = {name for each in of_variables for name in as_tuple(each.argval)}
    return context in named and named.isdisjoint(gradients)


def _saved_by_function(node: Any) -> list[Tensor]:
    """Not `saved_tensors`, which could compute a checkpointed layer again. torch 2.9 has no other way to see them."""
    packed = [getattr(each, "data", None) for each in getattr(node, "_raw_saved_tensors", ())]
    return [each for each in packed if isinstance(each, Tensor)]
