"""Choosing how each optimizer is stepped, once and not in every update."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, is_torchs_own, step_hooks
from .._base.tensors import overlapping
from .._gradients.scaled import Group, Groups
from .._kernels.loader import KernelLookup
from .._rules import KNOWN_OPTIMIZERS, rule_of
from .._weights.parameters import Parameters
from .._weights.storage import Storage
from .batched import BatchStepper
from .fused import FUSED_DEVICES, FlaggedStepper, FusedStepper
from .kernels import KernelStepper
from .stepper import Stepper

_CHOICES = ("fused", "foreach", "differentiable", "amsgrad")
NO_AVERAGES: Mapping[Storage, Tensor] = {}


class StepOptions(NamedTuple):
    """What a plan depends on, beside its optimizer."""

    fuse: bool | str
    lookup: KernelLookup
    device: torch.device
    averages: Mapping[Storage, Tensor]
    """The tensors of an EMA that our kernels may move."""


class Plan:
    """All that stays the same from one update of an optimizer to the next.

    That is the steppers that may serve it, the fastest first: our kernels, torch's fused step, and the plain one.
    `still_holds` guards that choice. A fused stepper has a `Table`, which guards the tensors.
    """

    def __init__(self, optimizer: Optimizer, parameters: Parameters, options: StepOptions) -> None:
        self._optimizer, self._parameters, self._options = optimizer, parameters, options
        self._rule, self._storages = rule_of(optimizer), parameters.of(optimizer)
        self._required_by = parameters.storage_class(optimizer).needs_kernels
        if options.fuse == "kernels":
            self._required_by = "fuse='kernels'", "fuse=True"
        self.obstacle: str | None = None
        """Why our kernels cannot run, if some field insists on them."""
        self._steppers = self._kernel_steppers()
        if not self._required_by:
            self._steppers += self._torch_steppers()
        self._conditions, self._is_new = self._look(options), True
        self.last = next(iter(self._steppers), Stepper(optimizer, parameters))
        """The stepper of the last update, or before any update, the one that is expected."""

    def still_holds(self, options: StepOptions) -> bool:
        return self._conditions == self._look(options) and options.averages is self._options.averages

    def stepper(self) -> Stepper:
        """The first that can take this update's gradients and state."""
        reason = self.obstacle
        for stepper in self._steppers:
            if reason or self._is_new:
                self._check_shapes()
            if not (reason := stepper.prepare()):
                self.last, stepper.moved = stepper, False
                return stepper
            stepper.release()
        raise RuntimeError(self.refusal(str(reason)))

    def release(self) -> None:
        for stepper in self._steppers:
            stepper.release()

    def refusal(self, reason: str) -> str:
        wish, fix = self._required_by or ("", "")
        return f"{wish} needs the kernels, which cannot run: {reason}. Change that, or pass {fix}."

    def _look(self, options: StepOptions) -> list[object]:
        optimizer = self._optimizer
        looks = [
            self._parameters.version,
            options[:3],
            options.lookup.slower,
            is_torchs_own(optimizer),
            step_hooks(optimizer),
        ]
        if self._rule is not None:
            looks += [id(optimizer.state), *optimizer.defaults]
        for group in optimizer.param_groups:
            looks.append(len(group["params"]))
            if self._rule is not None:
                looks += [*map(group.get, _CHOICES), _leaves_choice_open(group), self._rule.moments(group)]
        return looks

    def _kernel_steppers(self) -> list[Stepper]:
        optimizer, (fuse, lookup, device, averages) = self._optimizer, self._options
        chosen = (
            lookup.kernels is not None and not lookup.slower and all(map(_leaves_choice_open, optimizer.param_groups))
        )
        if not chosen and not self._required_by:
            return []
        self.obstacle = (lookup.reason if fuse == "kernels" else None) or self._why_no_kernels()
        if self.obstacle or self._rule is None:
            return []
        stepper = KernelStepper(optimizer, self._rule, self._parameters, averages, lookup.kernels, device)
        if stepper.runs_user_code and not stepper.saves_memory:
            self.obstacle = "the optimizer has step hooks"
        elif fuse == "kernels" or not stepper.saves_memory:
            self.obstacle = self._unfit_parameter(stepper)
        return [] if self.obstacle else [stepper]

    def _why_no_kernels(self) -> str | None:
        optimizer = self._optimizer
        if self._rule is None:
            return f"{type(optimizer).__name__} is not {KNOWN_OPTIMIZERS}"
        if unknown := optimizer.defaults.keys() - self._rule.options:
            return f"they do not know the option {min(unknown)}"
        if any(group["differentiable"] for group in optimizer.param_groups):
            return "the optimizer is differentiable"
        return "a parameter is stepped twice" if self._parameters.repeated else None

    def _torch_steppers(self) -> list[Stepper]:
        optimizer, rule, parameters, groups = (
            self._optimizer,
            self._rule,
            self._parameters,
            self._optimizer.param_groups,
        )
        before, after = step_hooks(optimizer)
        # A hook that runs before the step could give a gradient another layout, after it was checked.
        may_choose = self._options.fuse and not before and not parameters.repeated
        wanted = [at for at, x in enumerate(groups) if x.get("fused") or (may_choose and _leaves_choice_open(x))]
        asked = any(group.get("fused") for group in groups)
        trained = (storage.optimizer_param for storage in self._storages if storage.param.requires_grad)
        if rule is None or not (asked or len(wanted) == len(groups)) or _elsewhere(trained):
            return [Stepper(optimizer, parameters)]
        fused = FusedStepper(optimizer, rule, parameters, self._options.device)
        unfused = FlaggedStepper(optimizer, parameters)
        if self._unfit_parameter(fused):
            return [unfused]
        if before or after or len(wanted) < len(groups) or self._why_no_kernels():
            fused.groups = wanted
            return [FlaggedStepper(optimizer, parameters, fused), unfused]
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
            for key, value in self._optimizer.state.get(storage.optimizer_param, {}).items():
                shape = storage.optimizer_param.shape
                if key in moments and isinstance(value, Tensor) and value.shape != shape and storage.grad is not None:
                    raise RuntimeError(
                        f"The size of the optimizer's {key}, {tuple(value.shape)}, must match the size of "
                        f"{self._parameters.name_of(storage.param)}, {tuple(shape)}. Load the state that was saved "
                        "with this model, or delete that parameter's entry in optimizer.state."
                    )
        self._is_new = False


def _elsewhere(params: Iterable[Tensor]) -> bool:
    return any(param.device.type not in FUSED_DEVICES for param in params)


def _leaves_choice_open(group: State) -> bool:
    """Whether the user has not chosen an implementation, and no setting rules a fused one out."""
    return (
        group.get("fused") is None
        and group.get("foreach") is None
        and not group.get("differentiable")
        and Tensor not in map(type, (*group.get("betas", ()), group.get("weight_decay")))
    )


class Planner:
    """Keeps a plan for each optimizer. A copy of it starts anew."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self.plans, self._version = parameters, list[Plan](), -1

    def __reduce__(self) -> tuple[type, tuple[Parameters]]:
        return type(self), (self._parameters,)

    def refresh(self, options: StepOptions) -> list[Plan]:
        """Make new plans in the place of those that no longer hold."""
        parameters, self._version = self._parameters, self._parameters.version
        self.plans = [
            plan if plan and plan.still_holds(options) else Plan(optimizer, parameters, options)
            for optimizer, plan in zip_longest(parameters.optimizers, self.plans)
        ]
        return self.plans

    def checked_gradients(self) -> Groups | None:
        """All gradients, sorted for their norm, if the guards of the last update's steppers vouch for them.

        That spares the norm a look of its own at each gradient. Nothing may replace one between here and the step.
        """
        if not self.plans or self._version != self._parameters.version:
            return None
        groups: Groups = {}
        for plan in self.plans:
            if (batches := plan.last.checked_rows()) is None or any(x.form.sharded or x.form.empty for x in batches):
                self.release()
                return None
            for rows in batches:
                grads = rows.tensors["grad"]
                group = groups.setdefault((grads[0].device, grads[0].dtype, 1), Group([], [], [], []))
                group.storages.extend(rows.storages)
                group.tensors.extend(grads)
                if rows.addresses:
                    group.sizes.extend(rows.sizes)
                    group.addresses.extend(rows.addresses["grad"])
        if any(overlapping(group.tensors) for group in groups.values()):
            self.release()
            return None
        return groups

    def release(self) -> None:
        """Let go of an update's gradients and state."""
        for plan in self.plans:
            plan.release()

    def require_kernels(self, options: StepOptions) -> None:
        """Raise if some optimizer cannot have them. This works before the storages are attached."""
        for optimizer in self._parameters.optimizers:
            if (plan := Plan(optimizer, self._parameters, options)).obstacle:
                raise ValueError(plan.refusal(plan.obstacle))
