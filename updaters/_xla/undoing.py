"""A step for a device that records a graph, where reading the skip flag would cut that graph in two."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.scalars import Flag, Scalar
from .._base.snapshot import Snapshot, reachable
from .._base.tensors import local
from .._post_step.post_step import PostStep
from .._rules import rule_of
from .._step.stepper import Stepper
from .._weights.masters import write_to_model
from .._weights.parameters import Parameters
from .._weights.storage import Storage


@contextmanager
def undone_if(skip: Flag | None, changed: object, post_step: PostStep) -> Iterator[None]:
    """What the block does to the tensors under `changed` has no effect if the tensor `skip` is true."""
    if not isinstance(skip, Tensor):
        yield
        return
    snapshot = Snapshot(changed)
    try:
        yield
    finally:
        post_step.undo.append(snapshot.restore_where(skip))


def has_hooks(optimizer: Optimizer) -> bool:
    """Whether it has step hooks, or wraps an optimizer that has."""
    inner = [optimizer] if is_torchs_own(optimizer) else reachable(optimizer)
    return any(any(step_hooks(each)) for each in inner if isinstance(each, Optimizer))


class UndoingStepper(Stepper):
    """Always steps, and takes the step back with `torch.where`. Only step hooks make the host read the flag first."""

    def __init__(self, optimizer: Optimizer, parameters: Parameters, post_step: PostStep) -> None:
        super().__init__(optimizer, parameters)
        self.runs_user_code, self.can_split = True, False
        self.can_skip = not has_hooks(optimizer)  # What a hook does cannot be taken back.
        self._post_step = post_step

    def step(self, storages: list[Storage], *, divisor: Scalar, skip: Tensor | None) -> None:
        if skip is not None and not rule_of(self.optimizer):
            for grad in (local(storage.grad) for storage in storages if storage.grad is not None):
                grad.copy_(torch.where(skip, 0, grad))  # NaN can make a matrix factorisation raise.
        try:
            with undone_if(skip, self.optimizer, self._post_step):
                super().step(storages, divisor=divisor, skip=skip)
        finally:
            write_to_model(storages)

    def _call_optimizer(self) -> None:
        self.optimizer.step()
