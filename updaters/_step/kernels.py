"""The step through our own kernels: one pass that unscales, clips, steps, rounds and moves the EMA."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import Hooks, is_stock, step_hooks
from .._base.scalars import Scalar, as_tensor, wide_dtype
from .._kernels import reference
from .._kernels.job import Job, Kernels, is_dense, same_order
from .._weights.eight_bit import refuse_step
from .._weights.masters import MasterSlot, write_to_model
from .._weights.slot import Slot
from .._weights.weights import Weights
from .jobs import Jobs
from .stepper import Stepper

# An option that a later torch adds could change the step, so with one that is unknown torch's own step runs.
_OPTIONS = {"lr", "weight_decay", "maximize", "foreach", "fused", "capturable", "differentiable"}
_OPTIONS |= {"betas", "eps", "amsgrad", "decoupled_weight_decay", "momentum", "dampening", "nesterov"}
_WEIGHT, _SETTINGS, _DEVICE = attrgetter("weight"), attrgetter("settings"), attrgetter("weight.device")


def why_no_kernels(optimizer: Optimizer, weights: Weights) -> str | None:
    """What keeps this optimizer from the kernels, whatever its tensors are like."""
    if not is_stock(optimizer):
        return f"{type(optimizer).__name__} is not torch's own SGD, Adam or AdamW"
    if not optimizer.defaults.keys() <= _OPTIONS:
        return f"they do not know the option {min(optimizer.defaults.keys() - _OPTIONS)}"
    if any(map(itemgetter("differentiable"), optimizer.param_groups)):
        return "the optimizer is differentiable"
    if weights.repeated:
        return "a parameter is stepped twice"
    return "the optimizer has step hooks" if optimizer not in weights.eight_bit and any(step_hooks(optimizer)) else None


class KernelStepper(Stepper):
    """Without `kernels` it runs their reference in torch operators, as 8-bit state needs on other devices."""

    largest_divisor = math.inf

    def __init__(self, optimizer: Optimizer, weights: Weights, kernels: Kernels | None, device: torch.device) -> None:
        self.optimizer, self.slots, self.moved = optimizer, weights.of(optimizer), False
        self.name = "kernels" if kernels else "plain"
        self._weights, self._kernels, self._device = weights, kernels or reference, device
        self._hooks: Sequence[Hooks] = ([], [])
        self.saves_memory = optimizer in weights.eight_bit
        if self.saves_memory:  # No other step could take over, so this one runs the user's hooks.
            self._hooks = [[hook for hook in hooks if hook is not refuse_step] for hooks in step_hooks(optimizer)]
        self.runs_user_code = any(self._hooks)
        self.jobs = Jobs(optimizer, weights, device)
        self._ema_rate = 0.0
        self.can_divide = not self.runs_user_code
        self.can_skip = self.can_divide and not self.jobs.new_state  # A skipped first step must leave no state behind.

    @property
    def can_split(self) -> bool:
        return not self.runs_user_code

    def take_averages(self, averages: dict[Slot, Tensor], rate: float) -> list[Slot]:
        """Move these tensors of an EMA in the same pass, where they fit. Returns the slots that it will do so for."""
        jobs, memo = self.jobs.by_slot, self._weights.memos[self._weights.optimizers.index(self.optimizer), "ema"]
        slots = list(filter(averages.__contains__, jobs))
        layout = [*map(averages.__getitem__, slots), *map(_WEIGHT, map(jobs.__getitem__, slots))]
        if not memo.matches(layout):
            slots = [slot for slot in slots if _lies_like(averages[slot], jobs[slot].weight)]
            if 2 * len(slots) == len(layout):
                memo.remember(layout)
        for slot in slots:
            jobs[slot].ema = averages[slot]
        self._ema_rate = rate
        return slots

    def notice_new_gradients(self) -> None:
        old, self.jobs = self.jobs.by_slot, Jobs(self.optimizer, self._weights, self._device)
        if self.jobs.unfit:
            raise RuntimeError(f"The kernels cannot go on, since a parameter {self.jobs.unfit[1]}.")
        for slot in old.keys() & self.jobs.by_slot.keys():
            self.jobs.by_slot[slot].ema = old[slot].ema

    def step(self, slots: list[Slot], *, divisor: Scalar, skip: Tensor | None) -> None:
        if self._hooks[0]:
            self._run(self._hooks[0])
            self.notice_new_gradients()
        by_slot, new_state = self.jobs.by_slot, self.jobs.new_state
        stepped = list(filter(by_slot.__contains__, slots))
        jobs = list(map(by_slot.__getitem__, stepped))
        devices = set(map(_DEVICE, jobs))
        for device in devices:
            some = jobs if len(devices) == 1 else [job for job in jobs if job.weight.device == device]
            self._launch(some, device, divisor, skip)
        self.moved = self.optimizer._opt_called = True  # type: ignore[attr-defined]  # torch's schedulers ask.
        # The kernels write without telling autograd, which could then not catch a stale graph.
        torch.autograd.graph.increment_version(list(map(_WEIGHT, stepped)))
        for slot in filter(new_state.__contains__, stepped) if new_state else ():
            self.optimizer.state[slot.held] = new_state[slot]
        if self._weights.masters:
            for slot in stepped:
                if type(slot) is MasterSlot:
                    slot.note_agreement()
            if len(stepped) < len(slots):
                write_to_model([slot for slot in slots if slot not in by_slot])
        self._run(self._hooks[1])

    def _launch(self, jobs: list[Job], device: torch.device, divisor: Scalar, skip: Tensor | None) -> None:
        if isinstance(divisor, Tensor):
            divisor = as_tensor(divisor, device, wide_dtype(device))
        skip = None if skip is None else as_tensor(skip, device, torch.bool)
        for settings in set(map(_SETTINGS, jobs)):
            if isinstance(settings.lr, Tensor) and settings.lr.device != device:
                moved = replace(settings, lr=settings.lr.to(device))
                jobs = [replace(job, settings=moved) if job.settings is settings else job for job in jobs]
        if not all(map(Tensor.numel, map(_WEIGHT, jobs))):  # An empty shard still counts its steps.
            reference.step([job for job in jobs if not job.weight.numel()], divisor, skip, 0.0)
            jobs = [job for job in jobs if job.weight.numel()]
        kernels = self._kernels if device == self._device or device.type == self._device.type else reference
        kernels.step(jobs, divisor, skip, self._ema_rate)

    def _run(self, hooks: Hooks) -> None:
        for hook in hooks:
            hook(self.optimizer, (self.optimizer,), {})


def _lies_like(average: Tensor, weight: Tensor) -> bool:
    return (
        average.dtype is torch.float32
        and average.device == weight.device
        and average.shape == weight.shape
        and is_dense(average)
        and same_order(average, weight)
    )
