"""From an optimizer's groups and state to the jobs that the kernels read."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from .._base.tensors import HALF, PLAIN, copy_like, local
from .._kernels.job import DTYPES, Job, Settings, is_dense
from .._weights.eight_bit import State, has_blocks, narrow_state
from .._weights.slot import Slot
from .counters import place_counter


def settings_of(optimizer: Optimizer, group: dict[str, Any]) -> Settings:
    rate, decay = group["lr"], float(group["weight_decay"])
    rate = rate.reshape(()) if isinstance(rate, Tensor) and not rate.is_cpu else float(rate)
    if type(optimizer) is SGD:
        settings = Settings(False, rate, group["momentum"], dampening=group["dampening"], nesterov=group["nesterov"])
    else:
        beta1, beta2 = map(float, group["betas"])
        settings = Settings(True, rate, beta1, beta2, group["eps"], decoupled=group["decoupled_weight_decay"])
    settings.weight_decay, settings.maximize = decay, group["maximize"]
    return settings


def why_unfit(slot: Slot, narrow: bool) -> str | None:
    """What keeps this weight from the kernels, whatever its gradient and state are like."""
    weight = slot.weight
    if weight.dtype not in DTYPES:
        return f"is {weight.dtype}"
    if weight.dtype in HALF and slot.held is weight and not narrow:
        return "is in half precision and has no master"
    return None if is_dense(local(weight.detach())) else "is not a plain tensor that is dense in memory"


def full_job(
    optimizer: Optimizer, slot: Slot, grad: Tensor, settings: Settings, moments: tuple[str, ...]
) -> tuple[Job | None, State | None]:
    """A job on torch's own state, if the tensors fit. With it comes the state to store, if that is new."""
    held, state, new = slot.held, optimizer.state.get(slot.held) or {}, None
    if moments and (state.get(moments[0]) is None):
        if why_unfit(slot, narrow=False):
            return None, None
        counter = {"step": torch.zeros((), dtype=torch.float32, device=held.device)} if settings.adam else {}
        state = new = {**state, **counter, **{key: torch.zeros_like(held) for key in moments}}
    job = Job(settings, slot.weight, grad)
    if held is not slot.weight:
        job.master = held
    if settings.adam:
        if not held.is_cpu or state["step"].dtype is not torch.float32:
            place_counter(optimizer, state, held.device)
        job.step, job.exp_avg, job.exp_avg_sq = state["step"], state["exp_avg"], state["exp_avg_sq"]
        job.max_exp_avg_sq = state["max_exp_avg_sq"] if len(moments) == 3 else None
    elif moments:
        job.exp_avg, job.first_step = state["momentum_buffer"], new is not None
    return (job, new) if _localised(job).fits() else (None, None)


def narrow_job(
    optimizer: Optimizer, slot: Slot, grad: Tensor, settings: Settings, moments: tuple[str, ...]
) -> tuple[Job | None, State | None]:
    """The same for 8-bit state, which no other step can read. So here the tensors are made to fit."""
    weight, state = slot.weight, optimizer.state.get(slot.weight) or {}
    first = bool(moments) and state.get(moments[0]) is None and f"{moments[0]}_8bit" not in state
    job = _on_narrow_state(settings, weight, grad, state, moments)
    if state and not first and job.step is not None and (job.exp_avg is not None or not moments) and job.fits():
        return job, None
    new = narrow_state(state, weight, moments)
    if state and not first:
        optimizer.state[weight] = new  # At once, so that no second copy of all the state builds up.
    job = _on_narrow_state(settings, weight, grad, new, moments)
    if not job.fits():
        job.grad = copy_like(local(grad).to_dense(), job.weight, grad.dtype if grad.dtype in DTYPES else torch.float32)
    job.first_step = first
    return job if job.fits() else None, new if first or not state else None


def _on_narrow_state(settings: Settings, weight: Tensor, grad: Tensor, state: State, moments: tuple[str, ...]) -> Job:
    blocks = has_blocks(weight)
    job = Job(settings, weight, grad, state.get("step"))
    job.exp_avg, job.exp_avg_sq = [*(state.get(f"{key}_8bit" if blocks else key) for key in moments), None, None][:2]
    if blocks and moments:
        job.exp_avg_scale, job.exp_avg_sq_scale = state.get(f"{moments[0]}_scale"), state.get("exp_avg_sq_scale")
    job.master, job.extra_bits, job.weight_leads = state.get("master"), state.get("extra_bits"), True
    return _localised(job)


def _localised(job: Job) -> Job:
    """The kernels work on this rank's part of each DTensor."""
    if type(job.weight) not in PLAIN:
        for name in Job.__slots__:
            setattr(job, name, local(getattr(job, name)))
    return job
