"""What we know of each kind of optimizer that our kernels can step: its options, its state and its formula."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer

from ._base.optimizers import State, is_torchs_own, rate_of
from ._kernels.job import Settings

_COMMON_OPTIONS = frozenset(("lr", "weight_decay", "maximize", "foreach", "fused", "differentiable"))


class Rule(ABC):
    options: ClassVar[frozenset[str]]
    """An option that a later torch adds could change the step, so with any other the optimizer's own step runs."""
    elementwise: ClassVar[bool] = True
    """If not, the step needs whole matrices, and torch has no fused one."""
    counts_steps: ClassVar[bool] = False
    """Whether each parameter's state has a `step`."""
    squares_gradients: ClassVar[bool] = False
    fuses_all_tensors: ClassVar[bool] = False
    """Whether torch's fused step is right on half weights, on DTensors, and where only some parameters have state."""

    @abstractmethod
    def moments(self, group: State) -> dict[str, str]:
        """The keys of the state that has its parameter's shape, each with the field of `Job` that it fills."""

    @abstractmethod
    def settings(self, group: State) -> Settings:
        """The group's options, for our kernels."""

    def fused_step(self, group: State, tensors: dict[str, list[Tensor]], **scalars: Any) -> None:
        """Call torch's fused step on columns of a `Batch`. The `scalars` are `lr`, `grad_scale` and `found_inf`."""
        raise NotImplementedError


class SgdRule(Rule):
    options = _COMMON_OPTIONS | {"momentum", "dampening", "nesterov"}

    def moments(self, group: State) -> dict[str, str]:
        return {"momentum_buffer": "exp_avg"} if group["momentum"] else {}

    def settings(self, group: State) -> Settings:
        options = {key: group[key] for key in ("maximize", "dampening", "nesterov")}
        return Settings(False, rate_of(group), group["momentum"], weight_decay=float(group["weight_decay"]), **options)

    def fused_step(self, group: State, tensors: dict[str, list[Tensor]], **scalars: Any) -> None:
        options = {key: group[key] for key in ("weight_decay", "momentum", "dampening", "nesterov", "maximize")}
        columns = tensors["weight"], tensors["grad"], tensors.get("exp_avg", [])
        torch._fused_sgd_(*columns, is_first_step=False, **options, **scalars)  # type: ignore[call-overload]


class AdamRule(Rule):
    options = _COMMON_OPTIONS | {"betas", "eps", "amsgrad", "decoupled_weight_decay", "capturable"}
    counts_steps = squares_gradients = fuses_all_tensors = True

    def moments(self, group: State) -> dict[str, str]:
        return {key: key for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]}

    def settings(self, group: State) -> Settings:
        (beta1, beta2), decay = map(float, group["betas"]), float(group["weight_decay"])
        decoupled, maximize = group["decoupled_weight_decay"], group["maximize"]
        return Settings(True, rate_of(group), beta1, beta2, group["eps"], decay, decoupled, maximize)

    def fused_step(self, group: State, tensors: dict[str, list[Tensor]], **scalars: Any) -> None:
        names = ("weight", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        options = {key: group[key] for key in ("amsgrad", "weight_decay", "eps", "maximize")}
        options["beta1"], options["beta2"] = map(float, group["betas"])
        steps, step = tensors["step"], torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        torch._foreach_add_(steps, 1)
        step(*[tensors.get(name, []) for name in names], **options, **scalars)  # type: ignore[call-overload]
        if scalars["found_inf"] is not None:
            torch._foreach_sub_(steps, [scalars["found_inf"]] * len(steps))


class MuonRule(Rule):
    options = _COMMON_OPTIONS | {"momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"}
    elementwise = False

    def moments(self, group: State) -> dict[str, str]:
        return {"momentum_buffer": "exp_avg"}

    def settings(self, group: State) -> Settings:
        """For the first pass of `MuonStepper`. At a rate of -1, SGD adds its direction to a tensor of zeros."""
        return Settings(False, -1.0, float(group["momentum"]), nesterov=group["nesterov"])


RULES: dict[type, Rule] = {SGD: SgdRule(), Adam: AdamRule(), AdamW: AdamRule(), Muon: MuonRule()}
KNOWN_OPTIMIZERS = "torch's own SGD, Adam or AdamW, or its Muon"


def rule_of(optimizer: Optimizer) -> Rule | None:
    """None for any other optimizer, and for a subclass or a patched `step`, which may use the gradients itself."""
    return RULES[type(optimizer)] if type(optimizer) in RULES and is_torchs_own(optimizer) else None
