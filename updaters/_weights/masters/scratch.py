"""Room for flat copies of many tensors, on which an operator takes one launch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse

import torch
from torch import Tensor

from ..._base.tensors import local
from ..._devices.traits import traits
from ..storage import WeightStorage

# In elements. A CPU's bucket stays in its caches, and a GPU's takes longer to step than the host takes to launch it.
_CPU_BUCKET, _GPU_BUCKET = 2**19, 2**25
_ALIGNMENT = 64


class Scratch:
    """Each master has a place in a bucket, which has memory only while it is being used.

    So there is one allocation for many tensors, and no memory is held while the activations are at their peak.
    A large master has a bucket to itself, since it is worth launches of its own that need no copy of it.
    """

    def __init__(self, storages: Sequence[WeightStorage]) -> None:
        self._places: dict[WeightStorage, tuple[int, int]] = {}  # A bucket, and an offset in it.
        self._lengths, shared = [0], 0
        for storage in storages:
            master = local(storage.stepped)
            size = master.numel() + -master.numel() % _ALIGNMENT
            limit = _GPU_BUCKET if traits(master.device).has_launches else _CPU_BUCKET
            index, is_large = shared, size >= limit // 4
            if is_large or self._lengths[shared] + size > limit:
                index = len(self._lengths)
                self._lengths.append(0)
                shared = shared if is_large else index
            self._places[storage] = index, self._lengths[index]
            self._lengths[index] += size
        self._buckets: dict[object, _Bucket] = {}

    def bucket_of(self, storage: WeightStorage) -> int:
        return self._places[storage][0]

    @contextmanager
    def copies(
        self, storages: list[WeightStorage], tensors: list[Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """A bucket, and in it a copy of each tensor, laid out like its storage's master. Those must be dense."""
        key = index, device, _ = self.bucket_of(storages[0]), tensors[0].device, dtype
        if (bucket := self._buckets.get(key)) is None:
            bucket = self._buckets[key] = _Bucket(torch.empty(self._lengths[index], dtype=dtype, device=device))
        memory = bucket.flat.untyped_storage()
        memory.resize_(bucket.flat.nbytes)
        try:
            copies = bucket.views(storages, self._places)
            torch._foreach_copy_(copies, tensors)
            yield bucket.flat, copies
        finally:
            memory.resize_(0)


class _Bucket:
    def __init__(self, flat: Tensor) -> None:
        self.flat, self._view_of = flat, dict[WeightStorage, Tensor]()
        self._last: tuple[list[WeightStorage], list[Tensor]] = [], []

    def views(self, storages: list[WeightStorage], places: dict[WeightStorage, tuple[int, int]]) -> list[Tensor]:
        if storages != self._last[0]:
            for storage in filterfalse(self._view_of.__contains__, storages):
                master = local(storage.stepped)
                self._view_of[storage] = self.flat.as_strided(master.shape, master.stride(), places[storage][1])
            self._last = list(storages), list(map(self._view_of.__getitem__, storages))
        return self._last[1]
