"""Room for float32 copies of half gradients, which torch's fused step needs beside float32 masters."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._base.tensors import HALF, local
from .._weights.storage import Storage

# In elements. A CPU's bucket stays in its caches, and a GPU's takes longer to step than the host takes to launch it.
_CPU_BUCKET, _GPU_BUCKET = 2**21, 2**25
_ALIGNMENT = 64


class Float32Scratch:
    """The copies are views into a bucket, which has memory only while it is being stepped.

    So there is one allocation for many tensors, and no memory is held while the activations are at their peak.
    """

    def __init__(self, storages: list[Storage]) -> None:
        self._places: dict[Storage, tuple[int, int]] = {}  # A bucket, and an offset in it.
        self._lengths = [0]
        for storage in storages:
            if storage.optimizer_param is not storage.param:
                master = local(storage.optimizer_param)
                if self._lengths[-1] + master.numel() > (_CPU_BUCKET if master.is_cpu else _GPU_BUCKET):
                    self._lengths.append(0)
                self._places[storage] = len(self._lengths) - 1, self._lengths[-1]
                self._lengths[-1] += master.numel() + -master.numel() % _ALIGNMENT
        self._buckets: dict[tuple[int, torch.device], Tensor] = {}
        self._views: dict[Storage, Tensor] = {}

    def place(self, storage: Storage) -> int:
        """The bucket of a parameter whose layout has just been checked. Its view is made anew."""
        self._views.pop(storage, None)
        return self._places[storage][0]

    @contextmanager
    def in_float32(self, storages: list[Storage], grads: list[Tensor], masters: list[Tensor]) -> Iterator[list[Tensor]]:
        """The gradients of some parameters of one bucket, laid out like their masters."""
        if grads[0].dtype not in HALF:
            yield grads
            return
        key = index, device = self._places[storages[0]][0], masters[0].device
        if key not in self._buckets:
            self._buckets[key] = torch.empty(0, dtype=torch.float32, device=device)
        bucket, views = self._buckets[key], self._views
        bucket.untyped_storage().resize_(self._lengths[index] * bucket.itemsize)
        try:
            if not all(map(views.__contains__, storages)):
                for storage, master in zip(storages, masters, strict=True):
                    views[storage] = bucket.as_strided(master.shape, master.stride(), self._places[storage][1])
            copies = list(map(views.__getitem__, storages))
            torch._foreach_copy_(copies, grads)
            yield copies
        finally:
            bucket.untyped_storage().resize_(0)
