"""All the masters of a run: taking in writes to the model, and lending them to the optimizer's own code."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.tensors import for_each, local, merged
from ..._devices.traits import traits
from ..._kernels.job import flat, is_dense, same_order
from ..storage import WeightStorage
from .containers import containers, replace
from .forwarding import forward, stop_forwarding
from .scratch import Scratch
from .storage import MasterStorage

_WORTH_A_VIEW = 2**13


class Masters:
    """The optimizers hold the model's own parameters, except while the masters are `lent` to them."""

    def __init__(self, optimizers: Sequence[Optimizer], runs_ahead: bool) -> None:
        self.optimizers, self._runs_ahead = optimizers, runs_ahead
        self.storages: list[MasterStorage] = []
        """Those that this rank keeps, also if they have left their optimizer and may come back."""
        self.remote: list[MasterStorage] = []
        self.up_to_date: set[WeightStorage] = set()
        """Those that this update has merged or stepped."""
        self.busy = False
        """Whether the masters are lent, or for another reason must be left alone."""
        self.were_loaded = self.shows_average = False
        self._lent: tuple[Sequence[WeightStorage], bool] = (), False

    def __bool__(self) -> bool:
        return bool(self.storages or self.remote)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "scratch"}

    @cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.storages)

    def all(self) -> list[MasterStorage]:
        return [*self.storages, *self.remote]

    def follow(self, storages: Iterable[WeightStorage]) -> None:
        """Keep the masters among these."""
        masters = [storage for storage in storages if isinstance(storage, MasterStorage)]
        self.storages, self.remote = [x for x in masters if not x.is_remote], [x for x in masters if x.is_remote]
        vars(self).pop("scratch", None)

    def start_anew(self) -> None:
        """The user's code has run, and may have written to the model."""
        self.up_to_date.clear()
        if self.were_loaded:
            self.were_loaded = False
            for storage in self.storages:
                storage.take_extra_bits()

    def merge(self, storages: Sequence[WeightStorage] | None = None) -> None:
        """Take in writes to the model, by default for all masters. Elements that they left alone keep their digits."""
        alike = defaultdict(list)
        for storage in self.storages if storages is None else storages:
            if storage.stepped is not storage.param and storage not in self.up_to_date:
                master = local(storage.stepped)
                place = self.scratch.bucket_of(storage) if is_dense(master) else storage
                alike[place, master.device, storage.dtype].append(storage)
        for some in alike.values():
            self.merge_alike(some, [local(x.param) for x in some], [local(x.stepped) for x in some])

    def merge_alike(self, storages: list[WeightStorage], halves: list[Tensor], masters: list[Tensor]) -> None:
        """The same for this rank's parts of tensors that have one device, one dtype and one bucket of the scratch."""
        if self.up_to_date.issuperset(storages):
            return
        self.up_to_date.update(storages)
        if not self._runs_ahead and not traits(masters[0].device).has_launches:
            for half, master in zip(halves, masters, strict=True):
                if not _rounds_to(master, half):
                    master.copy_(merged(half, master))
        elif len(masters) == 1 and is_dense(masters[0]):
            merged(halves[0], masters[0], out=masters[0])
        elif len(masters) == 1:
            masters[0].copy_(merged(halves[0], masters[0]))
        else:
            with (
                self.scratch.copies(storages, halves, halves[0].dtype) as (half, _),
                self.scratch.copies(storages, masters, torch.float32) as (master, results),
            ):
                merged(half, master, out=master)
                torch._foreach_copy_(masters, results)

    @contextmanager
    def lent(self, storages: Sequence[WeightStorage] | None = None) -> Iterator[None]:
        """In this block the optimizers hold the masters, and afterwards the model gets their rounded values.

        Without `storages` it is for the user's code. That gets all masters, and finds their gradients on the model too.
        """
        if not self or self.busy:
            yield
            return
        mine = self.storages if storages is None else [x for x in storages if x.stepped is not x.param]
        self._lend(mine, storages is None)
        try:
            yield
        finally:
            self._take_back()

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        """Inside `lent`, for a forward and a backward pass."""
        if not self:
            yield
            return
        loan = self._lent
        self._take_back()
        try:
            yield
        finally:
            self.start_anew()
            self._lend(*loan)

    @contextmanager
    def in_optimizers(self) -> Iterator[None]:
        """Only put them in the parameters' places, for code that looks at the state and not at the weights."""
        storages = [] if self.busy else self.storages
        self._swap(storages, to_masters=True)
        try:
            with self.left_alone():
                yield
        finally:
            self._swap(storages, to_masters=False)

    @contextmanager
    def left_alone(self, shows_average: bool = False) -> Iterator[None]:
        before, self.busy, self.shows_average = (self.busy, self.shows_average), True, shows_average
        try:
            yield
        finally:
            self.busy, self.shows_average = before

    def show_in_model(self) -> None:
        """Inside `lent`, give the model the masters' values as they are now."""
        loan = self._lent
        self._take_back()
        self._lend(*loan)

    @torch.no_grad()
    def _lend(self, storages: Sequence[WeightStorage], to_user: bool) -> None:
        self.merge(storages)
        for storage in storages:
            if type(storage.param) is nn.Parameter:  # Some optimizers read tags that the user has put there.
                storage.stepped.__dict__ = storage.param.__dict__
        self._swap(storages, to_masters=True)
        self.busy, self._lent = True, (storages, to_user)
        if to_user:
            remote = [storage for storage in self.remote if storage.grad is not None]
            for storage in remote:  # All ranks run the same transforms, on tensors of the same dtype.
                storage.stepped.data = storage.param.detach().float()
            for storage in (*storages, *remote):
                forward(storage.param, storage.stepped)

    @torch.no_grad()
    def _take_back(self) -> None:
        (storages, to_user), self._lent, self.busy = self._lent, ((), False), False
        self._swap(storages, to_masters=False)
        if to_user:
            for storage in (*storages, *self.remote):
                stop_forwarding(storage.param)
            for storage in self.remote:
                storage.stepped.data = storage.initial_values()
        for_each(torch._foreach_copy_, [local(x.param) for x in storages], [local(x.stepped) for x in storages])

    def _swap(self, storages: Sequence[WeightStorage], to_masters: bool) -> None:
        if storages:
            pairs = [(x.param, x.stepped) if to_masters else (x.stepped, x.param) for x in storages]
            replace(containers(self.optimizers), {id(old): new for old, new in pairs})


def _rounds_to(master: Tensor, half: Tensor) -> bool:
    """The host waits. `torch.equal` takes one element at a time, so it gets four weights as one where it can."""
    if not is_dense(master):
        return False
    rounded = master.to(half.dtype)
    in_fours = half.numel() % 4 == half.storage_offset() % 4 == 0
    if in_fours and half.numel() >= _WORTH_A_VIEW and same_order(half, master):
        rounded, half = flat(rounded).view(torch.int64), flat(half).view(torch.int64)
    return torch.equal(rounded, half)
