"""A step for a device that records a graph, where reading the skip flag would cut that graph in two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.scalars import Flag, Scalar
from .._base.snapshot import Snapshot, reachable
from .._base.tensors import local
from .._gradients.update import Update
from .._rules import rule_of
from .._step.stepper import Stepper
from .._weights.masters.masters import Masters
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage


@contextmanager
def undone_if(skip: Flag | None, changed: object, undo: list[Callable[[], None]]) -> Iterator[None]:
    """What the block does to the tensors under `changed` has no effect if the tensor `skip` is true.

    `undo` gets what takes back the rest.
    """
    if not isinstance(skip, Tensor):
        yield
        return
    snapshot = Snapshot(changed)
    try:
        yield
    finally:
        undo.append(snapshot.restore_where(skip))


def _has_hooks(optimizer: Optimizer) -> bool:
    """Whether it has step hooks, or wraps an optimizer that has."""
    inner = [optimizer] if is_torchs_own(optimizer) else reachable(optimizer)
    return any(any(step_hooks(each)) for each in inner if isinstance(each, Optimizer))


class UndoingStepper(Stepper):
    """Always steps, and takes the step back with `torch.where`. Only step hooks make the host read the flag first."""

    def __init__(self, optimizer: Optimizer, parameters: Parameters, update: Update) -> None:
        super().__init__(optimizer, parameters)
        self.runs_user_code, self.can_split = True, False
        self.can_skip = not _has_hooks(optimizer)  # What a hook does cannot be taken back.
        self._update = update

    def step(self, storages: list[WeightStorage], *, divisor: Scalar, skip: Tensor | None) -> None:
        if skip is not None and not rule_of(self.optimizer):
            for grad in (local(storage.grad) for storage in storages if storage.grad is not None):
                grad.copy_(torch.where(skip, 0, grad))  # NaN can make a matrix factorisation raise.
        undo: list[Callable[[], None]] = []
        try:
            with self._lent(storages), undone_if(skip, self.optimizer, undo):
                super().step(storages, divisor=divisor, skip=skip)
        finally:
            self._update.undo += [partial(_with_masters, self._parameters.masters, each) for each in undo]

    def _call_optimizer(self) -> None:
        self.optimizer.step()


def _with_masters(masters: Masters, undo: Callable[[], None]) -> None:
    with masters.in_optimizers():
        undo()
