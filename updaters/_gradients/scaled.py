"""The gradients of one update, with the number that they still have to be divided by."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.scalars import Scalar, as_tensor, is_one, times, wide_dtype
from .._base.tensors import HALF, is_dtensor, safe_norm, shard_count
from .._weights.storage import WeightStorage
from .backend import Backend
from .sums import separate_gradients, widen_gradients

_SMALLEST_FACTOR = 2.0**-126


class Group(NamedTuple):
    """Gradients of one device and dtype that are split over equally many ranks."""

    storages: list[WeightStorage]
    tensors: list[Tensor]
    sizes: list[int]
    addresses: list[int]
    """This and `sizes` are complete only if a guard has found the tensors fit for our kernels."""


Groups = dict[tuple[torch.device, torch.dtype, int], Group]


class ScaledGradients:
    """The gradients that some storages have, as dense local tensors, grouped for multi-tensor calls.

    Unscaling, the window's mean and a norm clip are each a division. They gather in `divisor`, so that
    together they cost one pass over the gradients, or none when the step takes the divisor along.
    """

    def __init__(self, storages: Sequence[WeightStorage], backend: Backend, groups: Groups | None = None) -> None:
        """`groups` are the gradients of these storages, if the caller has sorted them already."""
        self.backend, self._released = backend, False
        self.divisor: Scalar = 1.0
        self.norms: list[tuple[list[WeightStorage], Tensor]] = []
        """Parameters with their norms, wherever one might not be finite."""
        self.exposed = False
        """Whether the user's code has seen them. It may have kept one, or put another in its place."""
        if groups is None:
            self.regroup(storages)
        else:
            self.groups = groups
            self.storages = list(chain.from_iterable(group.storages for group in groups.values()))

    def regroup(self, storages: Sequence[WeightStorage]) -> None:
        """Look at the gradients again, after they may have been replaced."""
        (self.storages, grads), self._released = separate_gradients(storages), False
        self.groups = defaultdict(lambda: Group([], [], [], []))
        for storage, grad in zip(self.storages, grads, strict=True):
            plain = type(grad) is Tensor and grad.layout is torch.strided and not grad.is_conj()
            values = grad if plain else _dense_values(storage, grad)
            shards = storage.parts if plain else storage.parts * shard_count(storage.param)
            if values.numel():  # A shard or a sparse gradient can be empty.
                group = self.groups[values.device, values.dtype, shards]
                group.storages.append(storage)
                group.tensors.append(values)

    def part(self, storages: Sequence[WeightStorage]) -> "ScaledGradients":
        part = ScaledGradients(storages, self.backend)
        part.divisor = self.divisor
        return part

    def values(self) -> list[Tensor]:
        """Dense tensors through which the gradients can be changed in place."""
        return [tensor for group in self.groups.values() for tensor in group.tensors]

    @property
    def has_float64(self) -> bool:
        return any(dtype in (torch.float64, torch.complex128) for _, dtype, _ in self.groups)

    def reported(self, norm: Scalar) -> Tensor:
        """A norm as users get it: a copy in float32, or in float64 if some gradient is."""
        return as_tensor(norm, self.backend.device, torch.float64 if self.has_float64 else torch.float32, copy=True)

    def local_norm(self, order: float) -> Scalar:
        """The norm before the division. A shard counts once for each shard of its tensor, since ranks take a mean."""
        norms, device = [], self.backend.device
        for (_, _, shards), group in self.groups.items():
            joint, each = self.backend.measure(group.tensors, order, group.sizes, group.addresses)
            if each is not None:
                self.norms.append((group.storages, each))
            norms.append(times(self.backend.to_scalar(joint), shards ** (1 / order)))
        if len(norms) == 1 and not isinstance(norms[0], Tensor):
            return norms[0]
        tensors = [as_tensor(norm, device, wide_dtype(device)) for norm in norms or [0.0]]
        return tensors[0] if len(tensors) == 1 else safe_norm(torch.stack(tensors), order)

    def widen(self) -> None:
        if self._released or any(x.grad_owner is not x.param and x.param.grad is not None for x in self.storages):
            self.release()
            widen_gradients(self.storages, self.backend.bucket)
            self.regroup(self.storages)

    def release(self) -> None:
        """Let go of the tensors until `regroup`, so that each is freed as soon as it is replaced."""
        self._released = True
        for group in self.groups.values():
            group.tensors.clear()

    def divide(self) -> None:
        """Carry out the division, so that the storages hold the true gradients, in float32 beside half weights."""
        self.widen()
        divisor, self.divisor = self.divisor, 1.0
        self.multiply(1 / divisor)

    def expose_unscaled_grads(self) -> None:
        """Put the true gradients in the `.grad` of the tensors that are stepped, for the user's code."""
        self.divide()
        self.exposed = True
        for storage in self.storages:
            storage.expose_grad()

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
            for storage in self.storages:
                if (grad := storage.grad) is not None:
                    wide = grad.float() if grad.dtype in HALF else grad
                    storage.grad = (wide * as_tensor(factor, grad.device, wide.dtype)).to(grad.dtype)
        self.regroup(self.storages)


def _dense_values(storage: WeightStorage, grad: Tensor) -> Tensor:
    if is_dtensor(grad):
        if is_dtensor(weight := storage.param) and grad.placements != weight.placements:
            # Tensor parallelism can leave a partial sum. This all-reduces it, as the optimizer would.
            grad = storage.grad = grad.redistribute(placements=weight.placements)
        return grad.to_local()
    if grad.is_sparse:
        grad = storage.grad = grad.coalesce()  # Repeated indices must be summed before they are squared.
    elif grad.is_conj():
        grad = storage.grad = grad.resolve_conj()
    return grad if grad.layout is torch.strided else grad.values()
