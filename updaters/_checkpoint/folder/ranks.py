"""The ranks that save or load one folder, and how they fail together."""

import ctypes
import pickle
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._ranks.ranks import Ranks
from .store import Mailbox, default_store, error_of, failure_of, timeout_of, wait_for_all

T = TypeVar("T")


class AllRanks:
    """An updater's own ranks, in all stages of its pipeline. To build it is a collective, and so is each method."""

    def __init__(self, ranks: Ranks, device: torch.device, action: str) -> None:
        self._levels, self.device = [each for each in (ranks, ranks.stages) if each and each.many], device
        self.per_stage, self.stages = ranks.count, ranks.stages.count if ranks.stages else 1
        self.count = self.per_stage * self.stages
        self._groups = [group for level in self._levels for group in level.groups]
        for group in self._groups:
            wait_for_all(group, action)
        tokens = self.gather(token := uuid.uuid4().hex)
        self.position, self.token = tokens.index(token), tokens[0]
        """`token` is new for each save or load, and the same on all ranks."""
        self.stage, self.rank = divmod(self.position, self.per_stage)

    def gather(self, value: T) -> list[T]:
        """Each rank's value, stage by stage."""
        values = [value]
        for level in self._levels:
            values = [each for data in self._gather_bytes(level, pickle.dumps(values)) for each in pickle.loads(data)]
        return values

    def results(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result of `work()`. If it raises on any rank, this raises on all."""
        result: Any = None
        try:
            result, error = work(), None
        except Exception as caught:
            error = caught
        outcomes = self.gather((result, None if error is None else failure_of(error, self.position)))
        if error is not None:
            raise error
        for _, failure in outcomes:
            if failure:
                raise error_of(failure)
        return [result for result, _ in outcomes]

    def run(self, work: Callable[[], T]) -> T:
        """This rank's result of `work()`. If it raises on any rank, this raises on all."""
        results = []
        self.results(lambda: results.append(work()))
        return results[0]

    def check_alike(self, action: str, **arguments: object) -> None:
        for at, theirs in enumerate(everyone := self.gather(arguments)):
            if theirs != everyone[0]:
                raise ValueError(f"{action}() got {everyone[0]} on rank 0, and {theirs} on rank {at}. Pass the same.")

    def mailbox(self, file: Path) -> Mailbox:
        """XLA's replicas may have no store. They get one in this `file`."""
        store = None
        if self.count > 1 and dist.is_initialized():
            store = default_store()
        elif self.count > 1:
            store = dist.FileStore(str(file), -1)
        timeout = max(map(timeout_of, self._groups), default=1800.0)
        return Mailbox(store, self.token, self.position, self.count, timeout)

    def _gather_bytes(self, level: Ranks, data: bytes) -> Sequence[bytes]:
        longest = int(self._gather_words(level, torch.tensor([len(data)], dtype=torch.int32)).max())
        # pickle ignores the padding. With few different lengths, a compiler gets few graphs.
        padded = bytearray(data.ljust(1 << max(longest.bit_length(), 8), b"\0"))
        return list(map(raw_bytes, self._gather_words(level, torch.frombuffer(padded, dtype=torch.int32))))

    def _gather_words(self, level: Ranks, words: Tensor) -> Tensor:
        return level.to_host(level.gather(words.to(self.device)))


def raw_bytes(tensor: Tensor) -> bytes:
    host = tensor.cpu().contiguous()
    return ctypes.string_at(host.data_ptr(), host.nbytes)
