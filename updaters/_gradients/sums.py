"""Keeping the gradients of a window fit to be added to: in float32, and each in memory of its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import cast

import torch
from torch import Tensor

from .._base.tensors import for_each, is_dtensor, overlapping, storage_id
from .._devices.traits import traits
from .._weights.storage import HasGrad, WeightStorage, gradients
from .backend import Backend

# On the CPU, adding half to float32 first makes a float32 copy. Pieces of this length keep that copy small.
_PIECE = 2**17

Versions = list[tuple[int, int]]
"""The `id` and the version of each gradient."""


class Widener:
    """Moves half gradients into their float32 sums, about `bucket` elements at a time.

    That takes few launches, and yet each half gradient is freed soon after its sum is made.
    """

    def __init__(self, bucket: int) -> None:
        self._bucket, self._waiting, self._elements = bucket, dict[WeightStorage, None](), 0

    @torch.no_grad()
    def add(self, storage: WeightStorage) -> None:
        grad, total = storage.param.grad, storage.grad_owner.grad
        if grad is None or storage.grad_owner is storage.param:
            return
        if grad.is_sparse or is_dtensor(grad) or (total is not None and total.is_sparse):
            storage.grad = _add_irregular(total, grad)
        elif grad.numel() >= self._bucket:
            storage.grad = _new_sum(storage).copy_(grad) if total is None else _add_dense(total, grad)
        else:
            self._waiting[storage], self._elements = None, self._elements + grad.numel()
            if self._elements >= self._bucket:
                self.flush()

    def flush(self) -> None:
        """`_foreach_add_` would launch a kernel for each pair of two dtypes, so all gradients are copied first."""
        waiting, self._waiting, self._elements = self._waiting, {}, 0
        copies, sums, additions = list(map(_new_sum, waiting)), [], []
        for_each(torch._foreach_copy_, copies, [storage.param.grad for storage in waiting])  # type: ignore[misc]
        for storage, copy in zip(waiting, copies, strict=True):
            if (total := storage.grad_owner.grad) is not None:
                sums.append(total)
                additions.append(copy)
            storage.grad = copy if total is None else total
        for_each(torch._foreach_add_, sums, additions)


def widen_gradients(storages: Iterable[WeightStorage], bucket: int) -> None:
    widener = Widener(bucket)
    for storage in storages:
        widener.add(storage)
    widener.flush()


@contextmanager
def widening_on_arrival(storages: Sequence[WeightStorage], bucket: int) -> Iterator[None]:
    """Widen during a backward pass, so that the half gradients never exist all at once. Some may be left over."""
    wideners: dict[object, Widener] = defaultdict(partial(Widener, bucket))

    def arrived(storage: WeightStorage, param: Tensor) -> None:
        # Each device has a thread of its own, and a gradient is ready only on the stream that it arrives on.
        wideners[traits(param.device).current_stream(param.device)].add(storage)

    with ExitStack() as hooks:
        for storage in storages:
            if storage.param.requires_grad:
                hooks.enter_context(storage.param.register_post_accumulate_grad_hook(partial(arrived, storage)))
        yield


def _new_sum(storage: WeightStorage) -> Tensor:
    return torch.empty_like(storage.stepped, dtype=torch.float32)


def _add_dense(total: Tensor, grad: Tensor) -> Tensor:
    if not (grad.is_cpu and grad.numel() > _PIECE and grad.is_contiguous() and total.is_contiguous()):
        return total.add_(grad)
    for target, piece in zip(total.view(-1).split(_PIECE), grad.view(-1).split(_PIECE), strict=True):
        target.add_(piece)
    return total


def _add_irregular(total: Tensor | None, grad: Tensor) -> Tensor:
    wide = grad.to(torch.float32, copy=True)
    if total is None:
        return wide
    return wide + total if total.is_sparse or is_dtensor(total) else total.add_(wide)  # Sparse has to come second.


def gradient_versions(owners: Sequence[HasGrad]) -> Versions:
    """A list that changes whenever a gradient of these does."""
    return [(id(grad), grad._version) for owner in owners if (grad := owner.grad) is not None]


def separate_gradients(storages: Sequence[WeightStorage]) -> tuple[list[WeightStorage], list[Tensor]]:
    """The parameters that have a gradient, and those gradients, after each was given memory of its own.

    Autograd lets `a` and `b` in `a[None] + b[None]` share a gradient, and in `cat([a, b]) + c` a part of one. That
    would take each write twice.
    """
    found = gradients(storages)
    present = [grad is not None for grad in found]
    owners, grads = list(compress(storages, present)), cast(list[Tensor], list(compress(found, present)))
    for at in overlapping(grads):
        grads[at] = owners[at].grad = grads[at].clone()
    return owners, grads


def own_gradients(storages: Sequence[WeightStorage], backend: Backend) -> None:
    """Copy those first gradients of a window that the next backward pass might overwrite before it adds to them.

    Autograd keeps the buffer that it was given as `.grad`. A CUDA graph fills the same buffer each time, and need not
    hold a reference to it, so on a GPU all are copied.
    """
    if traits(backend.device).records_graph:
        return
    buckets: dict[object, list[WeightStorage]] = defaultdict(list)
    elements = 0
    for storage in storages:
        grad = storage.param.grad
        if type(grad) is not Tensor or grad.layout is not torch.strided or grad.requires_grad:
            continue
        if backend.has_launches or torch._C._storage_Use_Count(storage_id(grad)) > 1:
            elements += grad.numel()
            buckets[grad.device, grad.dtype, elements // max(backend.bucket, 1)].append(storage)
    for bucket in buckets.values():
        for storage, copy in zip(bucket, torch._foreach_mul(gradients(bucket), 1), strict=True):  # type: ignore[arg-type]
            storage.param.grad = copy
