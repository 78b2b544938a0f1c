"""Choosing the stepper of each optimizer."""

import torch
from torch.optim import Optimizer

from .._kernels.loader import Found
from .._weights.slot import Slot, widen_gradients
from .._weights.weights import Weights
from .fused import leaves_choice_open, torch_stepper
from .jobs import why_unfit
from .kernels import KernelStepper, why_no_kernels
from .stepper import Stepper

Fuse = bool | str


def choose_stepper(optimizer: Optimizer, weights: Weights, fuse: Fuse, found: Found, device: torch.device) -> Stepper:
    """Our kernels where they can run, then torch's fused step, then the plain one."""
    eight_bit = optimizer in weights.eight_bit
    if eight_bit or _asks_for_kernels(optimizer, fuse, found):
        reason = why_no_kernels(optimizer, weights) or (found.reason if fuse == "kernels" else None)
        if not reason:
            stepper = KernelStepper(optimizer, weights, found.kernels, device)
            if stepper.jobs.unfit is None:
                return stepper
            slot, reason = stepper.jobs.unfit
            reason = _named(weights, slot, why_unfit(slot, eight_bit) or reason)
        if eight_bit or fuse == "kernels":
            raise RuntimeError(_refusal(eight_bit, reason))
    slots = weights.of(optimizer)
    widen_gradients(slots)
    theirs = torch_stepper(optimizer, slots, bool(fuse) and not weights.repeated, device)
    theirs.can_divide &= not weights.repeated  # torch writes the quotient back, where it would be divided again.
    return theirs


def foresee(weights: Weights, fuse: Fuse, found: Found, device: torch.device) -> list[str]:
    """The name of each optimizer's step, as far as it can be told without gradients."""
    names = []
    for optimizer in weights.optimizers:
        if optimizer in weights.eight_bit:
            names.append("kernels" if found.kernels else "plain")
        elif _asks_for_kernels(optimizer, fuse, found) and not _obstacle(optimizer, weights):
            names.append("kernels")
        else:
            names.append(torch_stepper(optimizer, weights.of(optimizer), bool(fuse), device).name)
    return names


def require_kernels(weights: Weights, found: Found) -> None:
    for optimizer in weights.optimizers:
        if reason := found.reason or _obstacle(optimizer, weights):
            raise ValueError(_refusal(False, reason))


def _asks_for_kernels(optimizer: Optimizer, fuse: Fuse, found: Found) -> bool:
    return fuse == "kernels" or (found.kernels is not None and all(map(leaves_choice_open, optimizer.param_groups)))


def _obstacle(optimizer: Optimizer, weights: Weights) -> str | None:
    if reason := why_no_kernels(optimizer, weights):
        return reason
    for group in optimizer.param_groups:
        for held in group["params"]:
            slot = weights.by_id.get(id(held)) or Slot(held)  # Before the updater is built, there is no slot yet.
            if held.requires_grad and slot.shape is not None and (reason := why_unfit(slot, weights.wants_masters)):
                return _named(weights, slot, reason)
    return None


def _named(weights: Weights, slot: Slot, reason: str) -> str:
    name = next((name for name, each in weights.model.named_parameters() if each is slot.weight), "a parameter")
    return f"{name} {reason}"


def _refusal(eight_bit: bool, reason: str) -> str:
    wish, fix = ("state_bits=8", "state_bits=32") if eight_bit else ("fuse='kernels'", "fuse=True")
    return f"{wish} needs the kernels, which cannot run: {reason}. Change that, or pass {fix}."
