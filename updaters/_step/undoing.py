"""A step for a device that records a graph, where reading the skip flag would cut that graph in two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import is_stock, is_torchs_own, step_hooks
from .._base.scalars import Flag, Scalar
from .._base.snapshot import Snapshot, reachable
from .._base.tensors import local
from .._gradients.update import Update
from .._weights.masters import write_to_model
from .._weights.slot import Slot
from ..devices import cut_xla_graph
from .stepper import Stepper

Undo = list[Callable[[], None]]
"""What to take back on the host, if an update turns out to have been skipped."""


@contextmanager
def undone_if(skip: Flag | None, changed: object, undo: Undo) -> Iterator[None]:
    """What the block does to the tensors under `changed` has no effect if the tensor `skip` is true."""
    if not isinstance(skip, Tensor):
        yield
        return
    snapshot = Snapshot(changed)
    try:
        yield
    finally:
        undo.append(snapshot.restore_where(skip))


def has_hooks(optimizer: Optimizer) -> bool:
    """Whether it has step hooks, or wraps an optimizer that has."""
    inner = [optimizer] if is_torchs_own(optimizer) else reachable(optimizer)
    return any(any(step_hooks(each)) for each in inner if isinstance(each, Optimizer))


class UndoingStepper(Stepper):
    """Always steps, and takes the step back with `torch.where`. Only step hooks make the host read the flag first."""

    can_split = False

    def __init__(self, optimizer: Optimizer, slots: list[Slot], undo: Undo) -> None:
        super().__init__(optimizer, slots)
        self.runs_user_code = True  # So no gradient's memory is kept, which a graph would have to carry along.
        self.can_skip = not has_hooks(optimizer)  # What a hook does cannot be taken back.
        self._undo = undo

    def prepare(self, update: Update) -> None:
        if not self.can_skip and isinstance(update.skip, Tensor):
            cut_xla_graph()  # Or the forward and backward passes would run for the flag, and again for the step.

    def step(self, slots: list[Slot], *, divisor: Scalar, skip: Tensor | None) -> None:
        if skip is not None and not is_stock(self.optimizer):
            for grad in (local(slot.grad) for slot in slots if slot.grad is not None):
                grad.copy_(torch.where(skip, 0, grad))  # NaN can make a matrix factorisation raise.
        try:
            with undone_if(skip, self.optimizer, self._undo):
                super().step(slots, divisor=divisor, skip=skip)
        finally:
            write_to_model(slots)

    def _call_optimizer(self, divisor: Scalar, skip: Tensor | None) -> None:
        self.optimizer.step()
