"""Room for flat copies of many tensors, on which an operator takes one launch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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
    """

    def __init__(self, storages: Sequence[WeightStorage], runs_ahead: bool) -> None:
        self._places: dict[WeightStorage, tuple[int, int]] = {}  # A bucket, and an offset in it.
        self._lengths = [0]
        for storage in storages:
            master = local(storage.stepped)
            limit = _GPU_BUCKET if runs_ahead or traits(master.device).has_launches else _CPU_BUCKET
            if self._lengths[-1] + master.numel() > limit:
                self._lengths.append(0)
            self._places[storage] = len(self._lengths) - 1, self._lengths[-1]
            self._lengths[-1] += master.numel() + -master.numel() % _ALIGNMENT
        self._buckets: dict[object, tuple[Tensor, dict[WeightStorage, Tensor]]] = {}

    def bucket_of(self, storage: WeightStorage) -> int:
        return self._places[storage][0]

    @contextmanager
    def copies(
        self, storages: list[WeightStorage], tensors: list[Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """A bucket, and in it a copy of each tensor, laid out like its storage's master. Those must be dense."""
        key = index, device, _ = self.bucket_of(storages[0]), tensors[0].device, dtype
        if key not in self._buckets:
            self._buckets[key] = torch.empty(self._lengths[index], dtype=dtype, device=device), {}
        bucket, views = self._buckets[key]
        bucket.untyped_storage().resize_(bucket.nbytes)
        try:
            try:
                copies = list(map(views.__getitem__, storages))
            except KeyError:
                for storage in storages:
                    master = local(storage.stepped)
                    views[storage] = bucket.as_strided(master.shape, master.stride(), self._places[storage][1])
                copies = list(map(views.__getitem__, storages))
            torch._foreach_copy_(copies, tensors)
            yield bucket, copies
        finally:
            bucket.untyped_storage().resize_(0)
