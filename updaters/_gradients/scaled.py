"""The gradients of one update, with the division that they still owe."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.scalars import Scalar, as_tensor, is_one, times, wide_dtype
from .._base.tensors import HALF, is_dtensor, safe_norm, shard_count
from .._weights.slot import Slot, widen_gradients
from .norms import Measure

_KIND = attrgetter("layout", "dtype", "device")
_SMALLEST_FACTOR = 2.0**-126


class Meter(NamedTuple):
    """How a class measures its gradients."""

    device: torch.device
    to_scalar: Callable[[Scalar], Scalar]
    """Reads a 0-dim tensor, or leaves it on the device if the host must not wait."""
    measure: Measure


class Group(NamedTuple):
    """Gradients of one device and dtype that are split over equally many ranks."""

    slots: list[Slot]
    tensors: list[Tensor]


class ScaledGradients:
    """The gradients that some slots have, as dense local tensors, grouped for multi-tensor calls.

    Unscaling, the window's mean and a norm clip are each a division. They gather in `divisor`, so that
    together they cost one pass over the gradients, or none when the step takes the divisor along.
    """

    def __init__(self, slots: Iterable[Slot], meter: Meter, divisor: Scalar = 1.0) -> None:
        self.meter, self.divisor = meter, divisor
        self.norms: list[tuple[list[Slot], Tensor]] = []
        """Slots with their norms, wherever one might not be finite."""
        self.shown = False
        """Whether the user's code has seen them. It may have kept one, or put another in its place."""
        self.regroup(slots)

    def regroup(self, slots: Iterable[Slot]) -> None:
        """Look at the gradients again, after they may have been replaced."""
        found = {slot: grad for slot in slots if (grad := slot.grad) is not None}
        self.slots, grads, self._released = list(found), list(found.values()), False
        self.groups: dict[tuple[torch.device, torch.dtype, int], Group] = defaultdict(lambda: Group([], []))
        if _are_alike(grads):
            self.groups[grads[0].device, grads[0].dtype, 1] = Group(self.slots, grads)
            return
        for slot, grad in found.items():
            values = _dense_values(slot, grad)
            if values.numel():  # A shard or a sparse gradient can be empty.
                group = self.groups[values.device, values.dtype, shard_count(slot.weight)]
                group.slots.append(slot)
                group.tensors.append(values)

    def part(self, slots: Iterable[Slot]) -> "ScaledGradients":
        return ScaledGradients(slots, self.meter, self.divisor)

    def values(self) -> list[Tensor]:
        """Dense tensors through which the gradients can be changed in place."""
        return [tensor for group in self.groups.values() for tensor in group.tensors]

    @property
    def has_float64(self) -> bool:
        return any(dtype in (torch.float64, torch.complex128) for _, dtype, _ in self.groups)

    def reported(self, norm: Scalar) -> Tensor:
        """A norm as users get it: a copy in float32, or in float64 if some gradient is."""
        return as_tensor(norm, self.meter.device, torch.float64 if self.has_float64 else torch.float32, copy=True)

    def local_norm(self, order: float) -> Scalar:
        """The norm before the division. A shard counts once for each shard of its tensor, since ranks take a mean."""
        norms, device = [], self.meter.device
        for (_, _, shards), group in self.groups.items():
            joint, each = self.meter.measure(group.tensors, order)
            if each is not None:
                self.norms.append((group.slots, each))
            norms.append(times(self.meter.to_scalar(joint), shards ** (1 / order)))
        if len(norms) == 1 and not isinstance(norms[0], Tensor):
            return norms[0]
        tensors = [as_tensor(norm, device, wide_dtype(device)) for norm in norms or [0.0]]
        return tensors[0] if len(tensors) == 1 else safe_norm(torch.stack(tensors), order)

    def widen(self) -> None:
        if self._released or any(slot.total is not slot.weight and slot.weight.grad is not None for slot in self.slots):
            self.release()
            widen_gradients(self.slots)
            self.regroup(self.slots)

    def release(self) -> None:
        """Let go of the tensors until `regroup`, so that each is freed as soon as it is replaced."""
        self._released = True
        for group in self.groups.values():
            group.tensors.clear()

    def divide(self) -> None:
        """Carry out the division, so that the slots hold the true gradients, in float32 beside half weights."""
        self.widen()
        divisor, self.divisor = self.divisor, 1.0
        self.multiply(1 / divisor)

    def show(self) -> None:
        """Put the true gradients in the `.grad` of the optimizer's tensors, for the user's code."""
        self.divide()
        self.shown = True
        for slot in self.slots:
            slot.show_gradient()

    def multiply(self, factor: Scalar) -> None:
        if is_one(factor):
            return
        if not isinstance(factor, Tensor) and 0 < factor < _SMALLEST_FACTOR:  # float32 would lose its digits.
            factor = factor**0.5
            self.multiply(factor)
        for (device, dtype, _), group in self.groups.items():
            if dtype in HALF:
                # CUDA would round the factor to half first, and 2**-25 is 0 in float16.
                wide = as_tensor(factor, device, torch.float32)
                for tensor in group.tensors:
                    tensor.copy_(tensor.float() * wide)
            else:
                torch._foreach_mul_(group.tensors, as_tensor(factor, device, dtype))

    def multiply_in_graph(self, factor: Scalar) -> None:
        """Multiply out of place, so that derivatives of a `create_graph` gradient are multiplied too."""
        with torch.enable_grad():
            for slot in self.slots:
                if (grad := slot.grad) is not None:
                    wide = grad.float() if grad.dtype in HALF else grad
                    slot.grad = (wide * as_tensor(factor, grad.device, wide.dtype)).to(grad.dtype)
        self.regroup(self.slots)


def _are_alike(grads: list[Tensor]) -> bool:
    """Whether these are plain, dense, real and not empty, of one dtype on one device. The loops run in C."""
    return (
        set(map(type, grads)) == {Tensor}
        and grads[0].layout is torch.strided
        and not grads[0].is_complex()
        and len(set(map(_KIND, grads))) == 1
        and all(map(Tensor.numel, grads))
    )


def _dense_values(slot: Slot, grad: Tensor) -> Tensor:
    if is_dtensor(grad):
        if is_dtensor(weight := slot.weight) and grad.placements != weight.placements:
            # Tensor parallelism can leave a partial sum. This all-reduces it, as the optimizer would.
            grad = slot.grad = grad.redistribute(placements=weight.placements)
        return grad.to_local()
    if grad.is_sparse:
        grad = slot.grad = grad.coalesce()  # Repeated indices must be summed before they are squared.
    elif grad.is_conj():
        grad = slot.grad = grad.resolve_conj()
    return grad if grad.layout is torch.strided else grad.values()
