"""`shard_state`: which rank keeps the state of each trained tensor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import itemgetter

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import remove_hooks
from .._base.tensors import PLAIN

PARTIAL_STATE = (
    "With shard_state, a state_dict() would hold only this rank's part of the optimizer's state. Call "
    "updater.save(folder) on every rank, or updater.close() to get the whole optimizer back."
)
_WANTS_PART = ContextVar("wants_part", default=False)


class Owners:
    """All ranks deal the same tensors in the same order, so they agree without a word. A tensor keeps its owner."""

    def __init__(self, rank: int, count: int, is_replicated: Callable[[Tensor], bool]) -> None:
        self.rank, self.count, self._is_replicated = rank, count, is_replicated
        self.dealt: dict[int, tuple[Tensor, int]] = {}
        """By the `id` of the model's parameter: that parameter, and its owner."""

    def of(self, param: Tensor) -> int | None:
        """None for a tensor that every rank steps for itself."""
        return self.dealt[id(param)][1] if id(param) in self.dealt else None

    def is_remote(self, param: Tensor) -> bool:
        return self.of(param) not in (None, self.rank)

    def takes(self, param: Tensor) -> bool:
        return type(param) in PLAIN and param.layout is torch.strided and self._is_replicated(param)

    def deal(self, params: Iterable[Tensor]) -> None:
        """Give an owner to those of one optimizer's parameters that have none.

        Each optimizer is split evenly by itself, since Muon takes far longer for each element than AdamW does. Its
        largest share goes to the rank that has least, so the ranks' totals never differ by more than one tensor.
        """
        new = {id(param): param for param in params if id(param) not in self.dealt}
        shares: list[list[Tensor]] = [[] for _ in range(self.count)]
        sizes, totals = [0] * self.count, [0] * self.count
        for param in sorted(new.values(), key=Tensor.numel, reverse=True):
            shares[smallest := sizes.index(min(sizes))].append(param)
            sizes[smallest] += param.numel()
        for param, rank in self.dealt.values():
            totals[rank] += param.numel()
        largest_first = sorted(zip(sizes, shares, strict=True), key=itemgetter(0), reverse=True)
        for rank, (_, share) in zip(sorted(range(self.count), key=totals.__getitem__), largest_first, strict=True):
            self.dealt.update({id(param): (param, rank) for param in share})


def is_sharded(optimizer: Optimizer) -> bool:
    return _refuse_state_dict in getattr(optimizer, "_optimizer_state_dict_pre_hooks", {}).values()


def mark_sharded(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        if hasattr(optimizer, "_optimizer_state_dict_pre_hooks") and not is_sharded(optimizer):
            optimizer.register_state_dict_pre_hook(_refuse_state_dict, prepend=True)


def mark_whole(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in filter(is_sharded, optimizers):
        remove_hooks(optimizer._optimizer_state_dict_pre_hooks, _refuse_state_dict)


@contextmanager
def this_ranks_part() -> Iterator[None]:
    """In this block, a sharded optimizer's `state_dict()` gives what this rank has."""
    token = _WANTS_PART.set(True)
    try:
        yield
    finally:
        _WANTS_PART.reset(token)


def _refuse_state_dict(_: Optimizer) -> None:
    if not _WANTS_PART.get():
        raise RuntimeError(PARTIAL_STATE)
