"""One trained tensor, and the window's gradient of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from .._base.tensors import for_each, is_dtensor, local

# On the CPU, adding half to float32 first makes a float32 copy. Pieces of this length keep that copy small.
_PIECE = 2**17
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]


class HasGrad(Protocol):
    grad: Tensor | None


class Slot:
    """A weight that the optimizer steps as it is. Subclasses keep a half weight's precise value elsewhere."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        """The model's."""
        self.held = weight
        """The tensor that the optimizer holds."""
        self.total: HasGrad = weight
        """Its `.grad` is where the gradients of a window add up. For a half weight, that sum is float32."""
        self.spare: Tensor | None = None
        """The memory of an earlier sum that no user code has seen."""
        self.name, self.position = "", 0
        """As in the model's `named_parameters()`."""
        self.shape = None if torch.nn.parameter.is_lazy(weight) else weight.shape

    @property
    def grad(self) -> Tensor | None:
        """The window's gradient: the sum, or a half gradient that nothing had to be added to."""
        grad = self.total.grad
        return self.weight.grad if grad is None else grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if self.total is self.weight or (grad is not None and grad.dtype is not torch.float32):
            self.total.grad, self.weight.grad = None, grad
        else:
            self.total.grad, self.weight.grad = grad, None

    @property
    def gradient_dtype(self) -> torch.dtype | None:
        """That of the window's sum, where it is not the weight's own."""
        return getattr(self.weight, "grad_dtype", None) if self.total is self.weight else torch.float32

    def precise(self) -> Tensor:
        """The weight with all the digits that are kept of it. Do not write to it."""
        return self.held

    def precise_copy(self) -> Tensor:
        """A copy of this rank's part of `precise()`."""
        return local(self.held).clone()

    def subtract_precise_from(self, copy: Tensor) -> None:
        """Turn an earlier `precise_copy()` into its difference from the weight as it is now."""
        copy.sub_(local(self.precise()))

    def show_gradient(self) -> None:
        """Make `held.grad` the window's gradient, for the user's code. It has been widened and unscaled."""

    def resize(self) -> None:
        """Follow a weight that was given another shape in place."""
        self.shape, self.spare = self.weight.shape, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a parameter has no gradient, so a copy of a slot takes it along."""
        grad = self.grad
        return {**vars(self), "spare": None, "grad": None if grad is None else grad.detach()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        grad = state.pop("grad")
        vars(self).update(state)
        self.grad = grad


def widen_gradients(slots: Sequence[Slot], at_once: bool = False) -> bool:
    """Move half gradients into their float32 sums, and say whether there were any.

    `at_once` takes few operators, but holds all of both for a moment.
    """
    copies: tuple[list[Tensor], list[Tensor]] = ([], [])
    sums: tuple[list[Tensor], list[Tensor]] = ([], [])
    found = False
    for slot in slots:
        grad, total = slot.weight.grad, slot.total.grad
        if grad is None or slot.total is slot.weight:
            continue
        found = True
        if not at_once or grad.is_sparse or is_dtensor(grad) or (total is not None and total.is_sparse):
            _widen(slot)
            continue
        targets, sources = copies if total is None else sums
        if total is None:
            total = torch.empty_like(slot.held, dtype=torch.float32) if slot.spare is None else slot.spare
            slot.spare = None
        slot.grad = total
        targets.append(total)
        sources.append(grad)
    for_each(torch._foreach_copy_, *copies)
    for_each(torch._foreach_add_, *sums)
    return found


@contextmanager
def widening_on_arrival(slots: Sequence[Slot]) -> Iterator[None]:
    """During a backward pass, add each half gradient to its sum at once, so that both never exist for all."""
    with ExitStack() as hooks:
        for slot in slots:
            if slot.weight.requires_grad:
                hooks.enter_context(slot.weight.register_post_accumulate_grad_hook(partial(_widen, slot)))
        yield


@torch.no_grad()
def _widen(slot: Slot, *_: Tensor) -> None:
    grad, total = slot.weight.grad, slot.total.grad
    if grad is None:
        return
    if total is None:
        spare, slot.spare = None if grad.is_sparse else slot.spare, None
        total = grad.to(torch.float32, copy=True) if spare is None else spare.copy_(grad)
    elif total.is_sparse or is_dtensor(total):
        total = grad.float() + total  # torch adds sparse to dense, not the reverse.
    elif grad.is_sparse:
        total.add_(grad.float())
    elif grad.is_cpu and grad.numel() > _PIECE and grad.is_contiguous() and total.is_contiguous():
        for target, piece in zip(total.view(-1).split(_PIECE), grad.view(-1).split(_PIECE), strict=True):
            target.add_(piece)
    else:
        total.add_(grad)
    slot.grad = total


def gradient_versions(slots: Sequence[Slot]) -> list[tuple[int, int, int]]:
    """A list that changes whenever a gradient does."""
    return [(id(grad), id(slot.weight.grad), grad._version) for slot in slots if (grad := slot.grad) is not None]


def separate_gradients(slots: Sequence[Slot]) -> int:
    """Give each gradient memory of its own, and count them.

    Autograd lets `a` and `b` in `a[None] + b[None]` share a gradient, which would take each write twice.
    """
    grads = [grad for slot in slots if (grad := slot.grad) is not None]
    usual = set(map(type, grads)) == {Tensor} and set(map(attrgetter("layout"), grads)) == {torch.strided}
    if not usual or len(set(map(_storage_id, grads))) < len(grads):
        seen = set()
        for slot in slots:
            if type(grad := slot.grad) is Tensor and grad.layout is torch.strided:
                if (address := (_storage_id(grad), grad.storage_offset())) in seen:
                    slot.grad = grad.clone()
                seen.add(address)
    return len(grads)
