"""torch's fused SGD, Adam and AdamW: when they are safe, and the two ways to call them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, rate_of
from .._base.scalars import Flag, Scalar, as_tensor, is_one
from .._base.tensors import HALF, is_dtensor, local
from .._devices.traits import traits
from .._gradients.update import Update
from .._kernels.job import fills_memory, same_order
from .._rules import Rule
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .batched import BatchStepper
from .stepper import Stepper
from .table import Row, Rows

# The square of a larger gradient is not a float32, and CUDA's fused Adam would make NaN weights of it.
_LARGEST_NORM = 1e19
_KIND = attrgetter("layout", "dtype", "device", "shape")


class _Kind(NamedTuple):
    """What the rows of one call of the fused operator have in common."""

    device: torch.device
    is_here: bool
    dtype: torch.dtype
    grad_dtype: torch.dtype
    bucket: int | None


class FusedStepper(BatchStepper):
    """Hands the table's columns to torch's fused operator, and so spares the loops in `optimizer.step()`."""

    name = "torch"

    def __init__(self, optimizer: Optimizer, rule: Rule, parameters: Parameters, device: torch.device) -> None:
        super().__init__(optimizer, rule, parameters, averages={})
        self._device, self._masters = device, parameters.masters

    def why_unfit(self, storage: WeightStorage) -> str | None:
        param = storage.stepped
        # Half weights only where the user chose this step, since it rounds differently.
        half = self.rule.fuses_all_tensors and all(group["fused"] for group in self.optimizer.param_groups)
        if param.dtype not in (torch.float32, torch.float64, *(HALF if half else ())):
            return f"is {param.dtype}"
        if not traits(param.device).has_fused_step or (is_dtensor(param) and not self.rule.fuses_all_tensors):
            return "is sharded or on another device"
        # A subclass that wraps other tensors has kernels of its own.
        wraps = hasattr(local(param), "__tensor_flatten__")
        return "is not dense in memory" if wraps or not fills_memory(local(param)) else None

    def _finish_prepare(self) -> str | None:
        if self.table.new_state and not self.rule.fuses_all_tensors:
            return "some parameters have no state yet"
        kinds = [rows.key.fit for rows in self.table.rows]
        here = all(kind.is_here for kind in kinds)
        # `grad_scale` is a float32, which is too coarse for float64.
        self.can_divide = here and torch.float64 not in [kind.dtype for kind in kinds]
        self.can_skip = here and not self.table.new_state  # A skipped first step must leave no state behind.
        return None

    def _fit(self, storage: WeightStorage, group: State, row: Row) -> object:
        """The kernels are silently wrong, or crash, unless all tensors are dense, of one shape and in one order."""
        stepped, grad = row["master" if "master" in row else "weight"], row["grad"]
        widens = "master" in row and grad.dtype in HALF
        if self.why_unfit(storage) or grad.layout is not torch.strided or ("step" in row and row["step"].numel() != 1):
            return None
        for name, tensor in row.items():
            if name not in ("weight", "step") and not (widens and name == "grad") and not _lies_like(tensor, stepped):
                return None
        bucket = self._masters.scratch.bucket_of(storage) if "master" in row else None
        device = stepped.device
        return _Kind(device, device.type == self._device.type, row["weight"].dtype, grad.dtype, bucket)

    def _launch(self, batches: list[Rows], divisor: Scalar, skip: Tensor | None) -> None:
        scalars_on: dict[torch.device, State] = {}
        for rows in batches:
            group, tensors = self.optimizer.param_groups[rows.key.group], rows.tensors
            if (device := rows.storages[0].stepped.device) not in scalars_on:
                scalars_on[device] = {
                    "grad_scale": None if is_one(divisor) else as_tensor(divisor, device, torch.float32),
                    "found_inf": None if skip is None else as_tensor(skip, device, torch.float32),
                }
            rate = rate_of(group)
            rate = as_tensor(rate, device, torch.float32) if isinstance(rate, Tensor) else rate
            scalars = {"lr": rate, **scalars_on[device]}
            if "master" not in tensors:
                self.rule.fused_step(group, tensors, **scalars)
            else:
                self._masters.merge_alike(rows.storages, tensors["weight"], tensors["master"])
                with self._in_float32(rows.storages, tensors["grad"]) as (_, grads):
                    self.rule.fused_step(group, {**tensors, "weight": tensors["master"], "grad": grads}, **scalars)
                torch._foreach_copy_(tensors["weight"], tensors["master"])
            self.moved = True

    def _in_float32(self, storages: list[WeightStorage], grads: list[Tensor]) -> AbstractContextManager[Any]:
        half = grads[0].dtype in HALF
        return self._masters.scratch.copies(storages, grads, torch.float32) if half else nullcontext((None, grads))


class FusedFlagStepper(Stepper):
    """The optimizer's own `step()`, with each group's `fused` flag set for the time of the call.

    With `fused`, the step is fused wherever that stepper finds it safe. This serves an optimizer that has hooks, or
    options that we do not know. Without it, nothing is fused, even if the user asked for that.
    """

    def __init__(self, optimizer: Optimizer, parameters: Parameters, fused: FusedStepper | None = None) -> None:
        super().__init__(optimizer, parameters)
        self._fused, self.name = fused, "torch" if fused else "plain"

    def prepare(self, again: bool = False) -> str | None:
        if self._fused is None:
            return None
        reason, rows = self._fused.prepare(again), self._fused.table.rows
        self._fused.release()
        sharded = {(each.key.group, each.key.sharded) for each in rows}
        return reason or ("only some parameters are sharded" if len(dict(sharded)) < len(sharded) else None)

    def _call_optimizer(self) -> None:
        with self._flags_set():
            super()._call_optimizer()
        if self._fused:  # torch's kernel writes without telling autograd.
            stepped = [x.param for x in self.storages if x.param is x.stepped and x.grad is not None]
            torch.autograd.graph.increment_version(stepped)

    @contextmanager
    def _flags_set(self) -> Iterator[None]:
        changes: list[tuple[State, str, object, object]] = []
        for index, group in enumerate(self.optimizer.param_groups):
            if self._fused and index in self._fused.groups:
                changes.append((group, "fused", group["fused"], True))
                if isinstance(rate_of(group), Tensor):  # On a device, the kernel takes only float32.
                    changes.append((group, "lr", group["lr"], group["lr"].float()))
            elif group.get("fused"):  # With False, torch would not pick its multi-tensor step.
                changes.append((group, "fused", group["fused"], None))
        try:
            for group, key, _, value in changes:
                group[key] = value
            yield
        finally:
            for group, key, original, value in changes:
                if group[key] is value:  # Unless a hook has set it.
                    group[key] = original


def squares_would_overflow(update: Update) -> Flag:
    """Whether finite gradients are too large for torch's fused Adam."""
    norm, grads = update.norm, update.grads
    on_gpu = isinstance(norm, Tensor) or traits(grads.backend.device).has_launches
    unbounded = on_gpu and not grads.has_float64 and update.bound > _LARGEST_NORM
    return unbounded and norm is not None and norm > _LARGEST_NORM


def _lies_like(tensor: Tensor, other: Tensor) -> bool:
    return _KIND(tensor) == _KIND(other) and same_order(tensor, other)
