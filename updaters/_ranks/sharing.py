"""`shard_state`: passing on what only a tensor's owner has."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import step_hooks
from .._base.snapshot import reachable
from .._base.tensors import PLAIN, map_tensors
from .._weights.parameters import Parameters
from .._weights.storage import Storage
from .buckets import broadcast, buckets


class Sharing:
    """If the tensors have no owners, each method does nothing. Otherwise all that send or fetch are collectives."""

    def __init__(self, parameters: Parameters, group: Any, device: torch.device, forced: bool) -> None:
        self._parameters, self._group, self._device, self._forced = parameters, group, device, forced
        self._route: tuple[Sequence[Storage], list[tuple[int, list[Tensor]]]] = (), []

    def before_step(self) -> None:
        """Drop the gradients of other ranks' tensors. No optimizer steps a tensor that has none."""
        if not self._parameters.owners:
            return
        for storage in self._parameters.remote:
            storage.grad = None
        self._parameters.drop_frozen_gradients()
        if not self._forced and any(any(step_hooks(each)) for each in self._parameters.optimizers):
            self._parameters.warner.once(
                "sharded hooks",
                "With shard_state, an optimizer's step hooks see the gradients and the new weights of this rank's "
                "tensors alone. Use a transform or edit_weights, or pass shard_state='force' if that is all they need.",
            )

    def send_weights(self, storages: Sequence[Storage] | None = None) -> None:
        """Copy the model's weights from their owners to all ranks: those of `storages`, or by default all."""
        if not (owners := self._parameters.owners):
            return
        storages = self._parameters.storages if storages is None else storages
        if storages is not self._route[0]:  # Those lists are made anew whenever a tensor has changed.
            shares: dict[int | None, list[Tensor]] = {rank: [] for rank in (*range(owners.count), None)}
            for storage in storages:
                shares[owners.of(storage.param)].append(storage.param)
            self._route = storages, [(rank, each) for rank in range(owners.count) for each in buckets(shares[rank])]
        broadcast(self._route[1], self._group, self._device)

    def fetch(self, storage: Storage, read: Callable[[], Any]) -> Any:
        """What `read()` gives on the tensor's owner: a tensor, or nested values."""
        owners = self._parameters.owners
        if not owners or (owner := owners.of(storage.param)) is None:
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

    def gather_state(self) -> None:
        """Give every rank's optimizers the whole state, once the storages are detached."""
        if not self._parameters.owners:
            return
        self.send_weights()
        for optimizer in [each for each in reachable(self._parameters.optimizers) if isinstance(each, Optimizer)]:
            for storage in self._parameters.storages:
                if state := self.fetch(storage, partial(optimizer.state.get, storage.param)):
                    optimizer.state[storage.param] = state
