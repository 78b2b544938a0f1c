"""The step through our own kernels: one pass that unscales, clips, steps, rounds and moves the EMA."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import Hooks, is_stock, moment_keys, step_hooks
from .._base.scalars import Scalar, as_tensor, wide_dtype
from .._base.tensors import local
from .._kernels import reference
from .._kernels.job import Job, Kernels, is_dense, same_order
from .._weights.eight_bit import State, refuse_step
from .._weights.masters import MasterSlot, write_to_model
from .._weights.slot import Slot
from .._weights.weights import Weights
from .jobs import full_job, narrow_job, settings_of
from .stepper import Stepper

# An option that a later torch adds could change the step, so with one that is unknown torch's own step runs.
_OPTIONS = {"lr", "weight_decay", "maximize", "foreach", "fused", "capturable", "differentiable"}
_OPTIONS |= {"betas", "eps", "amsgrad", "decoupled_weight_decay", "momentum", "dampening", "nesterov"}


def why_no_kernels(optimizer: Optimizer, weights: Weights) -> str | None:
    """What keeps this optimizer from the kernels, whatever its tensors are like."""
    if not is_stock(optimizer):
        return f"{type(optimizer).__name__} is not torch's own SGD, Adam or AdamW"
    if unknown := optimizer.defaults.keys() - _OPTIONS:
        return f"they do not know the option {unknown.pop()}"
    if any(group["differentiable"] for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    if weights.repeated:
        return "a parameter is stepped twice"
    return "the optimizer has step hooks" if optimizer not in weights.eight_bit and any(step_hooks(optimizer)) else None


class KernelStepper(Stepper):
    """Without `kernels` it runs their reference in torch operators, as 8-bit state needs on other devices."""

    reads_half = True
    largest_divisor = math.inf

    def __init__(self, optimizer: Optimizer, weights: Weights, kernels: Kernels | None, device: torch.device) -> None:
        self.optimizer, self.slots, self.moved = optimizer, weights.of(optimizer), False
        self.name = "kernels" if kernels else "plain"
        self._weights, self._kernels, self._device = weights, kernels or reference, device
        self._hooks: Sequence[Hooks] = ([], [])
        if optimizer in weights.eight_bit:  # No other step could take over, so this one runs the user's hooks.
            self._hooks = [[hook for hook in hooks if hook is not refuse_step] for hooks in step_hooks(optimizer)]
        self.runs_user_code = any(self._hooks)
        self.can_divide = not self.runs_user_code
        self._jobs: dict[Slot, Job] = {}
        self._new_state: dict[Slot, State] = {}
        self._ema_rate = 0.0
        self.unfit = None if self.runs_user_code else self._make_jobs()
        """A slot whose tensors the kernels cannot take."""
        self.can_skip = self.can_divide and not self._new_state  # A skipped first step must leave no state behind.

    @property
    def can_split(self) -> bool:
        return not self.runs_user_code

    def take_averages(self, averages: dict[Slot, Tensor], rate: float) -> list[Slot]:
        """Move these tensors of an EMA in the same pass, where they fit. Returns the slots that it will do so for."""
        self._ema_rate, taken = rate, []
        for slot, job in self._jobs.items():
            if slot in averages and _lies_like(average := local(averages[slot]), job.weight):
                job.ema = average
                taken.append(slot)
        return taken

    def step(self, slots: list[Slot], *, divisor: Scalar, skip: Tensor | None) -> None:
        if self.runs_user_code:
            self._run(self._hooks[0])
            self._make_jobs()
        by_device, stepped, idle = defaultdict(list), [], []
        for slot in slots:
            if (job := self._jobs.get(slot)) is None:
                idle.append(slot)
            else:
                by_device[job.weight.device].append(job)
                stepped.append(slot)
        for device, jobs in by_device.items():
            self._launch(jobs, device, divisor, skip)
        self.moved = self.optimizer._opt_called = True  # type: ignore[attr-defined]  # torch's schedulers ask.
        # The kernels write without telling autograd, which could then not catch a stale graph.
        torch.autograd.graph.increment_version([slot.weight for slot in stepped])
        for slot in stepped:
            if slot in self._new_state:
                self.optimizer.state[slot.held] = self._new_state.pop(slot)
            if isinstance(slot, MasterSlot):
                slot.note_agreement()
        if idle:
            write_to_model(idle)
        self._run(self._hooks[1])

    def _make_jobs(self) -> Slot | None:
        optimizer, by_id, on_cpu = self.optimizer, self._weights.by_id, self._device.type == "cpu"
        make = narrow_job if optimizer in self._weights.eight_bit else full_job
        for group in optimizer.param_groups:
            settings, moments = settings_of(optimizer, group), moment_keys(optimizer, group)
            for held in group["params"]:
                slot = by_id[id(held)]
                if (grad := slot.grad) is None:
                    continue
                job, new_state = make(optimizer, slot, grad, settings, moments)
                if job is None or (make is full_job and held.is_cpu != on_cpu):
                    return slot
                self._jobs[slot] = job
                if new_state is not None:
                    self._new_state[slot] = new_state
        return None

    def _launch(self, jobs: list[Job], device: torch.device, divisor: Scalar, skip: Tensor | None) -> None:
        if isinstance(divisor, Tensor):
            divisor = as_tensor(divisor, device, wide_dtype(device))
        skip = None if skip is None else as_tensor(skip, device, torch.bool)
        for job in jobs:
            if isinstance(rate := job.settings.lr, Tensor) and rate.device != device:
                job.settings = replace(job.settings, lr=rate.to(device))
        if empty := [job for job in jobs if not job.weight.numel()]:  # Such a shard still counts its steps.
            reference.step(empty, divisor, skip, 0.0)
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
