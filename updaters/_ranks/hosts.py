"""How the ranks' hosts tell each other what they know, without waiting for their devices."""

from functools import reduce
from operator import or_

import torch
import torch.distributed as dist


class Hosts:
    """They talk over gloo where the group has it. Over NCCL an answer would queue behind the whole backward pass, so
    they use the group's store."""

    def __init__(self, group: "dist.ProcessGroup", name: str) -> None:
        """`name` is the same on all ranks, and new: a store can outlive a job that is restarted."""
        self._group, self._round = group, 0
        self._store: dist.Store | None = None
        if "cpu:gloo" not in dist.get_backend_config(group):
            # A connection of its own, since one that waits is closed to other threads.
            self._store = dist.PrefixStore(f"updaters/{name}", group.get_group_store().clone())

    def union(self, bits: bytes) -> bytes:
        """The bits that any rank has set. All ranks pass equally many."""
        if self._store is not None:
            return self._through_store(self._store, bits)
        merged = bytearray(bits)
        dist.all_reduce(torch.frombuffer(merged, dtype=torch.uint8), dist.ReduceOp.BOR, self._group)
        return bytes(merged)

    def _through_store(self, store: "dist.Store", bits: bytes) -> bytes:
        """The last rank to arrive works out the answer, and clears away the round before."""
        self._round += 1
        store.append("bits", bits.hex() + " ")  # type: ignore[attr-defined]
        if store.add("arrivals", 1) == self._round * self._group.size():
            merged = reduce(or_, (int(each, 16) for each in store.get("bits").split()))
            store.delete_key("bits")
            store.delete_key(f"answer {self._round - 1}")
            store.set(f"answer {self._round}", f"{merged:x}")
        return int(store.get(f"answer {self._round}"), 16).to_bytes(len(bits), "big")
