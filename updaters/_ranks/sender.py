"""The way of a window's gradients under `process_group`: out in buckets, and back into `.grad` as the ranks' mean."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress

import torch
import torch.distributed as dist

from .._base.scalars import Scalar
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage, gradients
from .arrivals import Arrivals
from .buckets import all_reduce_mean
from .exchange import Bucket, Exchange, OwnerExchange
from .hosts import Hosts
from .owners import bucket_bytes
from .reducer import Scattered


class Sender:
    """What is in a bucket follows from the model alone, so a resumed run adds the same numbers in the same order.

    The buckets leave in the order in which the group's first rank filled them in the update before. Whatever misses
    its bucket goes in a second round at the window's end, on which the ranks' hosts agree.
    """

    def __init__(self, parameters: Parameters, group: "dist.ProcessGroup", hosts: Hosts, device: torch.device) -> None:
        self._parameters, self._group, self._hosts, self._device = parameters, group, hosts, device
        self.is_open = False
        self.to_owners = False
        """Whether this window's gradients go to their owners alone."""
        self._exchange = Exchange(group, device)
        self._laid_out: tuple[list[WeightStorage] | None, bool] = None, False  # What the buckets were made for.
        self._all_owned = False
        self._contents: object = None
        self._buckets: list[Bucket] = []
        self._times = array("I")  # When each was filled: on this rank, and as agreed.
        self._agreed_times = array("I")
        self._trusts_graph = False  # Until a pass has shown that it has no others inside it.

    def open(self, shows_gradients: bool) -> None:
        """Follow the trained tensors. A window's first call also chooses where their gradients go."""
        trained, placement = self._parameters.trained, self._parameters.placement
        if trained is not self._laid_out[0]:  # That list is made anew whenever a tensor has changed.
            self._all_owned = placement.has_owners and all(id(x.param) in placement.owners for x in trained)
        if not self.is_open:
            self.is_open, self.to_owners = True, self._all_owned and not shows_gradients
        elif self.to_owners and not self._all_owned:
            raise RuntimeError(
                "A tensor subclass, which has no owner under shard_state, was thawed or added inside a window whose "
                "gradients go to their owners. Do that between windows, and call reset() to drop this one."
            )
        if trained is not self._laid_out[0] or self.to_owners is not self._laid_out[1]:
            self._lay_out(trained)

    @contextmanager
    def sending(self, wide: bool, overlaps: bool) -> Iterator[None]:
        """Around a backward pass. `wide` says that float32 sums of earlier passes go along."""
        arrivals = Arrivals(self._in_order(), partial(self._exchange.send, wide=wide), self._device, self._trusts_graph)
        try:
            with arrivals.following(overlaps):
                yield
        finally:
            self._exchange.wait()
        self._trusts_graph = not arrivals.nested
        if self._group.rank() == 0:
            self._times = array("I", map(arrivals.filled_at, self._buckets))

    def send_all(self, wide: bool) -> None:
        """For gradients that no backward pass has sent."""
        for bucket in self._in_order():
            self._exchange.send(bucket, wide)
        self._exchange.wait()

    def multiply(self, factor: Scalar) -> None:
        self._exchange.multiply(factor)

    def deliver(self, shows_gradients: bool) -> Scattered:
        """End the window. A gradient that some ranks lack counts as 0 there, and one that all lack stays None."""
        parameters, exchange = self._parameters, self._exchange
        parameters.refuse_frozen_gradients()
        dense, left = self._agree()
        present = {id(storage.param) for storage in dense}
        late, sparse = ([x for x in left if (id(x.param) in present) is wanted] for wanted in (True, False))
        if late:
            self._send_late(late)
        if sparse:
            self._average_sparse(sparse)
        exchange.deliver(present)
        if not self.to_owners:
            return Scattered()
        if shows_gradients:  # A transform was added inside the window.
            for storage in dense:
                storage.grad = parameters.placement.fetch(storage, partial(getattr, storage, "grad"))
            return Scattered()
        for storage in sparse:
            storage.grad = None if storage.is_remote else storage.grad
        return Scattered([*dense, *sparse], self._group.size())

    def reset(self) -> None:
        self.is_open = False
        self._exchange.clear()

    def _lay_out(self, trained: list[WeightStorage]) -> None:
        if self.to_owners is not self._laid_out[1]:
            owners = self._parameters.placement.owners
            self._exchange = (
                OwnerExchange(self._group, self._device, owners)
                if self.to_owners
                else Exchange(self._group, self._device)
            )
        if self.to_owners:
            self._exchange.limit = bucket_bytes(trained)
        self._laid_out = trained, self.to_owners
        self._buckets = self._exchange.buckets([x for x in trained if x not in self._parameters.sparse])
        # One rank alone may have made its list anew, and must then keep the order that the others have.
        contents = [[id(param) for param in bucket.params] for bucket in self._buckets]
        if contents != self._contents:
            self._contents, self._times = contents, array("I", [0] * len(contents))
            self._agreed_times = self._times

    def _in_order(self) -> list[Bucket]:
        return [self._buckets[at] for at in sorted(range(len(self._buckets)), key=self._agreed_times.__getitem__)]

    def _agree(self) -> tuple[list[WeightStorage], list[WeightStorage]]:
        """Those of which any rank has had a dense gradient, and those of which any still has one in `.grad`."""
        trained, sent = self._parameters.trained, self._exchange.sent
        if not (count := len(trained)):
            return [], []
        grads = gradients(trained)
        dense = [
            id(x.param) in sent or (grad is not None and not grad.is_sparse)
            for x, grad in zip(trained, grads, strict=True)
        ]
        left = [grad is not None for grad in grads]
        agreed = self._hosts.union(bytes(dense) + bytes(left) + self._times.tobytes())
        self._agreed_times = array("I", agreed[2 * count :])
        return list(compress(trained, agreed[:count])), list(compress(trained, agreed[count : 2 * count]))

    def _send_late(self, storages: list[WeightStorage]) -> None:
        for storage in storages:
            if storage.grad is not None and storage.grad.is_sparse:  # It is tied to a dense layer.
                storage.grad = storage.grad.to_dense()
        for bucket in self._exchange.buckets(storages):
            self._exchange.send(bucket, wide=True)
        self._exchange.wait()

    def _average_sparse(self, storages: list[WeightStorage]) -> None:
        for storage in storages:
            dtype = storage.gradient_dtype or storage.param.dtype
            grad = torch.zeros_like(storage.param).to_sparse(1) if storage.grad is None else storage.grad
            storage.grad = grad.to(dtype)
        all_reduce_mean(gradients(storages), self._group, self._device)  # type: ignore[arg-type]
