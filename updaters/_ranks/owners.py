"""`shard_state`: one rank alone keeps and steps each tensor's state, and passes on what only it has."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import remove_hooks, step_hooks
from .._base.saved import is_opaque
from .._base.snapshot import reachable
from .._base.tensors import PLAIN, map_tensors, overlapping
from .._weights.parameters import Parameters
from .._weights.placement import Placement
from .._weights.storage import WeightStorage
from .buckets import broadcast, buckets
from .reducer import Reducer

_REFUSALS = {
    "state_dict": "With shard_state, a state_dict() would hold only this rank's part of the optimizer's state. Call "
    "updater.save(folder) on every rank, or updater.close() to get the whole optimizer back.",
    "apply_closure": "apply_closure evaluates the model within a step, which shard_state rules out. Use apply.",
}
# A collective carries about this share of the trained weights' bytes, within the bounds that follow.
_BUCKETS = 64
_BUCKET_BYTES = 2**22, 2**27
_SAVING_PART = ContextVar("saving_part", default=False)


class Owners(Placement):
    """All ranks assign the same tensors in the same order, so they agree without a word. A tensor keeps its owner."""

    has_owners = True

    def __init__(self, reducer: Reducer, optimizers: Sequence[Optimizer], device: torch.device, forced: bool) -> None:
        super().__init__()
        self._reducer, self._optimizers, self._device, self._forced = reducer, optimizers, device, forced
        self._group: Any = reducer.group
        self._rank, self._count = dist.get_rank(self._group), reducer.ranks.count
        self._route: tuple[Sequence[WeightStorage], list[tuple[int, list[Tensor]]]] = (), []

    def assign(self, params: Sequence[Sequence[Tensor]], name_of: Callable[[Tensor], str]) -> None:
        params = [[x for x in each if not is_opaque(x) and self._reducer.is_replicated(x)] for each in params]
        everything = list({id(param): param for each in params for param in each}.values())
        if tied := overlapping(everything):
            raise ValueError(
                f"{name_of(everything[tied[0]])} shares its memory with another parameter, and with shard_state one "
                "would overwrite the other's step. Tie weights by assigning the same Parameter to both layers."
            )
        for optimizer, each in zip(self._optimizers, params, strict=True):
            assign_evenly(each, self.owners, self._count, _cost_of_a_step(optimizer))
            hooks = getattr(optimizer, "_optimizer_state_dict_pre_hooks", None)
            if hooks is not None and _refuse_state_dict not in hooks.values():
                optimizer.register_state_dict_pre_hook(_refuse_state_dict, prepend=True)

    def is_remote(self, param: Tensor) -> bool:
        return self._owner(param) not in (None, self._rank)

    def require_whole_state(self, method: str) -> None:
        raise (RuntimeError if method == "state_dict" else ValueError)(_REFUSALS[method])

    @contextmanager
    def saving_part(self) -> Iterator[None]:
        token = _SAVING_PART.set(True)
        try:
            yield
        finally:
            _SAVING_PART.reset(token)

    def before_step(self, parameters: Parameters) -> None:
        """No optimizer steps a tensor that has no gradient."""
        for storage in parameters.remote:
            storage.grad = None
        parameters.refuse_frozen_gradients()
        if not self._forced and any(any(step_hooks(each)) for each in self._optimizers):
            raise RuntimeError(
                "With shard_state, an optimizer's step hooks would see the gradients and the new weights of this "
                "rank's tensors alone. Use a transform or edit_weights, or if that is enough, shard_state='force'."
            )

    def send_weights(self, storages: Sequence[WeightStorage]) -> None:
        if storages is not self._route[0]:  # Those lists are made anew whenever a tensor has changed.
            owned: dict[int | None, list[Tensor]] = {rank: [] for rank in (*range(self._count), None)}
            for storage in storages:
                owned[self._owner(storage.param)].append(storage.param)
            limit = bucket_bytes(storages)
            # The owners take turns, so that a link carries weights in both directions at once.
            turns = zip_longest(*(buckets(owned[rank], limit=limit) for rank in range(self._count)))
            self._route = storages, [(rank, each) for turn in turns for rank, each in enumerate(turn) if each]
        broadcast(self._route[1], self._group, self._device)

    def fetch(self, storage: WeightStorage, read: Callable[[], Any]) -> Any:
        if (owner := self._owner(storage.param)) is None:
            return read()
        tensors: list[Tensor] = []
        device = storage.param.device

        def describe(tensor: Tensor) -> Tensor:
            if type(tensor) not in PLAIN or tensor.layout is not torch.strided or tensor.device != device:
                return tensor.cpu()  # Such as a step count on the host. It is pickled.
            tensors.append(tensor)
            return torch.empty_like(tensor, device="meta")

        def make_room(described: Tensor) -> Tensor:
            if not described.is_meta:
                return described.to(device) if described.ndim else described
            tensors.append(torch.empty_like(described, device=device))
            return tensors[-1]

        value = None if storage.is_remote else read()
        message = [map_tensors(describe, value)]
        dist.broadcast_object_list(message, group=self._group, group_src=owner, device=self._device)
        value = map_tensors(make_room, message[0]) if storage.is_remote else value
        broadcast(((owner, bucket) for bucket in buckets(tensors)), self._group, self._device)
        return value

    def close(self, storages: Collection[WeightStorage]) -> None:
        self.send_weights(list(storages))
        for optimizer in [each for each in reachable(self._optimizers) if isinstance(each, Optimizer)]:
            remove_hooks(getattr(optimizer, "_optimizer_state_dict_pre_hooks", {}), _refuse_state_dict)
            for storage in storages:
                if state := self.fetch(storage, partial(optimizer.state.get, storage.param)):
                    optimizer.state[storage.param] = state

    def _owner(self, param: Tensor) -> int | None:
        """None for a tensor that every rank steps for itself."""
        return self.owners[id(param)][1] if id(param) in self.owners else None


def bucket_bytes(storages: Sequence[WeightStorage]) -> int:
    """Small against the model, so that the buckets in flight do not undo what sharding saves."""
    least, most = _BUCKET_BYTES
    return min(max(sum(storage.param.nbytes for storage in storages) // _BUCKETS, least), most)


def _cost_of_a_step(optimizer: Optimizer) -> Callable[[Tensor], int]:
    return orthogonalising_cost if isinstance(optimizer, torch.optim.Muon) else Tensor.numel


def orthogonalising_cost(matrix: Tensor) -> int:
    """Newton-Schulz multiplies by a square of the shorter side, so it takes about `max * min**2`."""
    return matrix.numel() * min(matrix.shape, default=1)


def assign_evenly(
    params: Sequence[Tensor], owners: dict[int, tuple[Tensor, int]], ranks: int, cost: Callable[[Tensor], int]
) -> None:
    """Add to `owners` those of one optimizer's parameters that are not among them.

    Each optimizer is split by itself, since Muon takes far longer for each element than AdamW does. The portions
    `cost` about the same, as far as memory allows: none exceeds the mean size by more than the largest tensor. The
    largest portion goes to the rank that has least.
    """
    new = list({id(param): param for param in params if id(param) not in owners}.values())
    room = sum(map(Tensor.numel, new)) / ranks + max(map(Tensor.numel, new), default=0)
    portions: list[list[Tensor]] = [[] for _ in range(ranks)]
    costs, sizes, totals = [0] * ranks, [0] * ranks, [0] * ranks
    for param in sorted(new, key=cost, reverse=True):
        fullest = room - param.numel()
        cheapest = min((at for at in range(ranks) if sizes[at] <= fullest), key=costs.__getitem__)
        portions[cheapest].append(param)
        costs[cheapest] += cost(param)
        sizes[cheapest] += param.numel()
    for param, rank in owners.values():
        totals[rank] += param.numel()
    largest_first = sorted(zip(sizes, portions, strict=True), key=itemgetter(0), reverse=True)
    for rank, (_, portion) in zip(sorted(range(ranks), key=totals.__getitem__), largest_first, strict=True):
        owners.update({id(param): (param, rank) for param in portion})


def _refuse_state_dict(_: Optimizer) -> None:
    if not _SAVING_PART.get():
        raise RuntimeError(_REFUSALS["state_dict"])
