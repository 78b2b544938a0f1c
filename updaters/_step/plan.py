"""Choosing how each optimizer is stepped, once and not in every update."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, is_torchs_own, step_hooks
from .._devices.traits import traits
from .._kernels.loader import KernelLookup
from .._rules import KNOWN_OPTIMIZERS, MuonRule, Rule, rule_of
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .batched import BatchStepper
from .fused import FusedFlagStepper, FusedStepper
from .kernels import KernelStepper
from .stepper import Stepper

_CHOICES = ("fused", "foreach", "differentiable", "amsgrad")
NO_AVERAGES: Mapping[WeightStorage, Tensor] = {}


class StepOptions(NamedTuple):
    """What a plan depends on, beside its optimizer."""

    fuse: bool | str
    lookup: KernelLookup
    device: torch.device
    averages: Mapping[WeightStorage, Tensor]
    """The moving averages that our kernels may move."""


class Plan:
    """All that stays the same from one update of an optimizer to the next.

    That is the steppers that may serve it, the fastest first: our kernels, torch's fused step, and the plain one.
    `still_holds` guards that choice. A fused stepper has a `Table`, which guards the tensors.
    """

    def __init__(self, optimizer: Optimizer, parameters: Parameters, options: StepOptions) -> None:
        self._optimizer, self._parameters, self.options = optimizer, parameters, options
        self._rule, self._storages = rule_of(optimizer), parameters.of(optimizer)
        self._is_elementwise = self._rule is None or self._rule.elementwise
        self._kernels_required_by = parameters.storage_class(optimizer).needs_kernels
        if options.fuse == "kernels":
            self._kernels_required_by = "fuse='kernels'", "fuse=True"
        self.obstacle: str | None = None
        """Why our kernels cannot run, if they were wanted."""
        self._steppers = self._kernel_steppers() + ([] if self._kernels_required_by else self._torch_steppers())
        self._planned_for, self._is_new = self._signature(options), True
        self.last = self._steppers[0] if self._steppers else Stepper(optimizer, parameters)
        """The stepper of the last update, or before any update, the one that is expected."""

    def still_holds(self, options: StepOptions) -> bool:
        return self._planned_for == self._signature(options) and options.averages is self.options.averages

    def stepper(self, again: bool = False) -> Stepper:
        """The first that can take this update's gradients and state. See `Stepper.prepare` for `again`."""
        reason = None if self._steppers else self.obstacle
        for stepper in self._steppers:
            if reason or self._is_new:
                self._check_shapes()
            if not (reason := stepper.prepare(again)):
                self.last, stepper.moved = stepper, False
                return stepper
            stepper.release()
        raise RuntimeError(self.refusal(str(reason)))

    def release(self) -> None:
        for stepper in self._steppers:
            stepper.release()

    def refusal(self, reason: str) -> str:
        option, other = self._kernels_required_by or ("", "")
        return f"{option} needs the kernels, which cannot run: {reason}. Change that, or pass {other}."

    def _signature(self, options: StepOptions) -> list[object]:
        """All that the choice of steppers depends on."""
        optimizer = self._optimizer
        signature = [self._parameters.version, options[:3], options.lookup.slower, is_torchs_own(optimizer)]
        signature += step_hooks(optimizer)
        if self._rule is not None:
            signature += [id(optimizer.state), *optimizer.defaults]
        for group in optimizer.param_groups:
            signature.append(len(group["params"]))
            if self._rule is not None:
                signature += [*map(group.get, _CHOICES), _may_fuse(group), self._rule.moments(group)]
        return signature

    def _kernel_steppers(self) -> list[Stepper]:
        optimizer, (fuse, lookup, _, _) = self._optimizer, self.options
        fastest = lookup.kernels is not None and not lookup.slower
        if not self._is_elementwise:  # Stacking the matrices is the gain, whichever kernels take the passes.
            fastest = fastest or (fuse is True and self._has_fused_step())
        if not (self._kernels_required_by or (fastest and all(map(_may_fuse, optimizer.param_groups)))):
            return []
        self.obstacle = (lookup.reason if fuse == "kernels" else None) or self._why_no_kernels()
        if self.obstacle or self._rule is None:
            return []
        stepper = self._kernel_stepper(self._rule)
        if stepper.runs_user_code and not stepper.is_required:
            self.obstacle = "the optimizer has step hooks"
            return []
        self.obstacle = self._unfit_parameter(stepper)  # It does no harm for as long as it has no gradient.
        return [stepper] if self._kernels_required_by or not self.obstacle else []

    def _kernel_stepper(self, rule: Rule) -> KernelStepper:
        optimizer, parameters, (_, lookup, device, averages) = self._optimizer, self._parameters, self.options
        if not isinstance(rule, MuonRule):
            return KernelStepper(optimizer, rule, parameters, averages, lookup.kernels, device)
        # It needs a private name of torch's, which no other step should depend on.
        from .muon import FusedMuonStepper, MuonStepper

        if self._kernels_required_by or (lookup.kernels and not lookup.slower):
            return MuonStepper(optimizer, rule, parameters, averages, lookup.kernels, device)
        return FusedMuonStepper(optimizer, rule, parameters, device)

    def _has_fused_step(self) -> bool:
        return all(traits(x.param.device).has_fused_step for x in self._storages if x.param.requires_grad)

    def _why_no_kernels(self) -> str | None:
        optimizer = self._optimizer
        if self._rule is None:
            return f"{type(optimizer).__name__} is not {KNOWN_OPTIMIZERS}"
        if unknown := optimizer.defaults.keys() - self._rule.options:
            return f"they do not know the option {min(unknown)}"
        if any(group.get("differentiable") for group in optimizer.param_groups):
            return "the optimizer is differentiable"
        return "a parameter is stepped twice" if self._parameters.repeated else None

    def _torch_steppers(self) -> list[Stepper]:
        optimizer, parameters, groups = self._optimizer, self._parameters, self._optimizer.param_groups
        wanted = [at for at, x in enumerate(groups) if x.get("fused") or (self.options.fuse and _may_fuse(x))]
        asked = any(group.get("fused") for group in groups)
        may_fuse = self._is_elementwise and (asked or len(wanted) == len(groups)) and self._has_fused_step()
        if self._rule is None or not may_fuse:
            return [Stepper(optimizer, parameters)]
        fused = FusedStepper(optimizer, self._rule, parameters, self.options.device)
        unfused, (before, after) = FusedFlagStepper(optimizer, parameters), step_hooks(optimizer)
        # A hook that runs before the step could give a gradient another layout, after it was checked.
        if before or parameters.repeated or self._unfit_parameter(fused):
            return [unfused]
        if after or len(wanted) < len(groups) or self._why_no_kernels():
            fused.groups = wanted
            return [FusedFlagStepper(optimizer, parameters, fused), unfused]
        return [fused, unfused]

    def _unfit_parameter(self, stepper: BatchStepper) -> str | None:
        for storage in self._storages:
            if storage.param.requires_grad and storage.shape is not None and (reason := stepper.why_unfit(storage)):
                return f"{self._parameters.name_of(storage.param)} {reason}"
        return None

    def _check_shapes(self) -> None:
        """torch's own step would notice halfway through the parameters, and its fused step not at all."""
        if self._rule is None:
            return
        moments = {key for group in self._optimizer.param_groups for key in self._rule.moments(group)}
        for storage in self._storages:
            for key, value in self._optimizer.state.get(storage.param, {}).items():
                shape = storage.param.shape
                if key in moments and isinstance(value, Tensor) and value.shape != shape and storage.grad is not None:
                    raise RuntimeError(
                        f"The size of the optimizer's {key}, {tuple(value.shape)}, must match the size of "
                        f"{self._parameters.name_of(storage.param)}, {tuple(shape)}. Load the state that was saved "
                        "with this model, or delete that parameter's entry in optimizer.state."
                    )
        self._is_new = False


def _may_fuse(group: State) -> bool:
    """Whether the user has not chosen an implementation, and no setting rules a fused one out."""
    return (
        group.get("fused") is None
        and group.get("foreach") is None
        and not group.get("differentiable")
        and Tensor not in map(type, (*group.get("betas", ()), group.get("weight_decay")))
    )
