"""torch's fused SGD, Adam and AdamW: when they are safe, and how to borrow them for one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from operator import attrgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from .._base.optimizers import is_stock, moment_keys, step_hooks
from .._base.scalars import Scalar, as_tensor, is_one
from .._base.tensors import HALF, PLAIN, is_dtensor, local
from .._gradients.update import Update
from .._kernels.job import fills_memory, same_order
from .._weights.slot import Slot
from .counters import save_counters_on_host
from .stepper import Stepper

# MPS has fused kernels too, but they ignore `grad_scale` and `found_inf`. Meta stands in for CUDA in tests.
_DEVICES = ("cpu", "cuda", "meta")
# The square of a larger gradient is not a float32, and CUDA's fused Adam would make NaN weights of it.
_LARGEST_NORM = 1e19
_NO_STATE: dict[str, Tensor] = {}


class FusedStepper(Stepper):
    name = "torch"

    def __init__(self, optimizer: Optimizer, slots: list[Slot], device: torch.device) -> None:
        super().__init__(optimizer, slots)
        self._device = device

    def prepare(self, update: Update) -> None:
        norm = update.norm
        on_gpu = isinstance(norm, Tensor) or self._device.type != "cpu"
        squares = type(self.optimizer) is not SGD and not update.grads.has_float64
        if on_gpu and squares and update.checks_finite and norm is not None and update.bound > _LARGEST_NORM:
            update.skip_if(norm > _LARGEST_NORM, nonfinite=True)

    def _call_optimizer(self, divisor: Scalar, skip: Tensor | None) -> None:
        grad_scale = None if is_one(divisor) else as_tensor(divisor, self._device, torch.float32)
        found_inf = None if skip is None else skip.float()
        with _flagged(self.optimizer, True, grad_scale=grad_scale, found_inf=found_inf):
            super()._call_optimizer(divisor, skip)
        if self._device.type != "cpu":
            save_counters_on_host(self.optimizer)
        # The kernel writes without telling autograd, which could then not catch a stale graph.
        torch.autograd.graph.increment_version([slot.held for slot in self.slots if slot.grad is not None])


class UnfusedStepper(Stepper):
    """The plain step, even if the user asked for the fused one, which would be wrong on these tensors."""

    def _call_optimizer(self, divisor: Scalar, skip: Tensor | None) -> None:
        with _flagged(self.optimizer, None):  # With False, torch would not pick its multi-tensor step.
            super()._call_optimizer(divisor, skip)


def leaves_choice_open(group: dict[str, Any]) -> bool:
    """Whether the user has not chosen an implementation, and no setting rules a fused one out."""
    return (
        group.get("fused") is None
        and group.get("foreach") is None
        and not group.get("differentiable")
        and Tensor not in map(type, (*group.get("betas", ()), group.get("weight_decay")))
    )


def torch_stepper(optimizer: Optimizer, slots: list[Slot], fuse: bool, device: torch.device) -> Stepper:
    """The fused step where it is safe and wanted, and otherwise the plain one. The gradients have been widened."""
    if not is_stock(optimizer):
        return Stepper(optimizer, slots)
    groups, sgd = optimizer.param_groups, type(optimizer) is SGD
    before, after = step_hooks(optimizer)
    asked = [bool(group.get("fused")) for group in groups]
    # A hook that runs before the step could give a gradient another layout, after the check below.
    free = [fuse and not before and leaves_choice_open(group) for group in groups]
    if not any(asked) and not all(free):
        return Stepper(optimizer, slots)

    tables = [table for group in groups if (table := _table(optimizer, group))[0]]
    stepped = [tensor for table in tables for tensor in table[0]] or [x.held for x in slots if x.held.requires_grad]
    kinds = set(map(attrgetter("device", "dtype"), stepped))
    if any(place.type not in _DEVICES for place, _ in kinds):
        return Stepper(optimizer, slots)
    dtypes = {dtype for _, dtype in kinds}
    # Half weights only where the user chose the kernel, since it rounds differently. Its SGD is wrong on them.
    allowed = {torch.float32, torch.float64, *(HALF if all(asked) and not sgd else ())}
    usual = all(map(_is_usual, tables))
    fits = usual or all(_suits(table, sgd) for table in tables)
    complete = usual or not any(NoneType in map(type, column) for table in tables for column in table)
    # Fused SGD takes either all momentum buffers as new, or none.
    if not fits or not dtypes <= allowed or (sgd and not complete):
        return UnfusedStepper(optimizer, slots)
    if not all(one or other for one, other in zip(asked, free, strict=True)):
        return Stepper(optimizer, slots)
    stepper = FusedStepper(optimizer, slots, device)
    # Hooks must see final gradients, and real updates only.
    alone = not before and not after and all(place.type == device.type for place, _ in kinds)
    stepper.can_divide = alone and torch.float64 not in dtypes  # `grad_scale` is float32, too coarse for float64.
    stepper.can_skip = alone and complete  # A skipped first step would leave new state behind.
    return stepper


def _table(optimizer: Optimizer, group: dict[str, Any]) -> list[list[Any]]:
    """Columns: a group's tensors that have a gradient, those gradients, and each kind of moment or None."""
    tensors = [tensor for tensor in group["params"] if tensor.grad is not None]
    states = list(map(optimizer.state.get, tensors, repeat(_NO_STATE)))
    moments = ([state.get(key) for state in states] for key in moment_keys(optimizer, group))
    return [tensors, [tensor.grad for tensor in tensors], *moments]


def _is_usual(table: list[list[Any]]) -> bool:
    """Whether all tensors exist, and are plain, contiguous and of one dtype. The loops run in C."""
    tensors = list(chain(*table))
    return (
        set(map(type, tensors)) <= PLAIN
        and set(map(attrgetter("layout"), table[1])) == {torch.strided}
        and len(set(map(attrgetter("dtype"), tensors))) == 1
        and all(map(Tensor.is_contiguous, tensors))
    )


def _suits(table: list[list[Any]], sgd: bool) -> bool:
    """The kernels walk raw memory, and are silently wrong unless all of it is dense and in one order."""
    sharded = set(map(is_dtensor, table[0]))
    if True in sharded and (sgd or False in sharded):  # Fused SGD takes no DTensors, and Adam all or none.
        return False
    for row in zip(*table, strict=True):
        weight, *others = (local(tensor) for tensor in row if tensor is not None)
        # A subclass that wraps other tensors has kernels of its own.
        if hasattr(weight, "__tensor_flatten__") or not fills_memory(weight):
            return False
        if not all(x.layout is torch.strided and x.dtype is weight.dtype and same_order(x, weight) for x in others):
            return False
    return True


@contextmanager
def _flagged(optimizer: Optimizer, fused: bool | None, **attributes: Tensor | None) -> Iterator[None]:
    """Set the optimizer up for one step, and leave its settings as the user made them."""
    settings = [(group, group.get("fused"), group["lr"]) for group in optimizer.param_groups]
    try:
        for group, _, rate in settings:
            group["fused"] = fused
            if fused and isinstance(rate, Tensor) and not rate.is_cpu:
                group["lr"] = rate.float()  # The kernel takes no other dtype.
        vars(optimizer).update(attributes)
        yield
    finally:
        for name in attributes:
            vars(optimizer).pop(name, None)
        for group, flag, rate in settings:
            group["fused"] = flag
            if fused and isinstance(rate, Tensor):
                group["lr"] = rate
