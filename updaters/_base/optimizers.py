"""Facts about optimizers that several parts need."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .scalars import Scalar

State = dict[str, Any]
Hooks = list[Callable[..., object]]


def held_tensors(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [tensor for each in optimizers for group in each.param_groups for tensor in group["params"]]


def is_stock(optimizer: Optimizer) -> bool:
    """Whether this is torch's own SGD, Adam or AdamW. A subclass or a patch may use the gradients itself."""
    return type(optimizer) in (SGD, Adam, AdamW) and is_torchs_own(optimizer)


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether the class and its `step` come from torch.optim."""
    if not type(optimizer).__module__.startswith("torch.optim"):
        return False
    step = vars(optimizer).get("step", type(optimizer).step)
    while step is not None:  # torch and its schedulers wrap it too. `wraps` copies all but a function's globals.
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch.optim."):
            return False
        step = getattr(step, "__wrapped__", None)
    return True


def moment_keys(optimizer: Optimizer, group: dict[str, object]) -> tuple[str, ...]:
    """The state that a stock optimizer keeps in the shape of each parameter."""
    if type(optimizer) is SGD:
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def is_second_order(optimizer: Optimizer) -> bool:
    """timm's mark for an optimizer that differentiates the gradients."""
    return getattr(optimizer, "is_second_order", False)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer evaluates the loss itself, as L-BFGS and SAM do."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    required = closure is not None and closure.default is inspect.Parameter.empty
    return required or hasattr(optimizer, "second_step")


def step_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks that run before `step`, and those that run after it."""
    before = [*_global_optimizer_pre_hooks.values(), *getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()]
    after = [*getattr(optimizer, "_optimizer_step_post_hooks", {}).values(), *_global_optimizer_post_hooks.values()]
    return before, after


def rate_of(group: State) -> Scalar:
    """A group's learning rate as a number, unless it is on a device, where it is not read."""
    rate = group["lr"]
    return rate.reshape(()) if isinstance(rate, Tensor) and not rate.is_cpu else float(rate)


def mean_rate(optimizers: Sequence[Optimizer]) -> Scalar:
    """The mean over the groups that have a learning rate."""
    rates = [rate_of(group) for each in optimizers for group in each.param_groups if group.get("lr") is not None]
    return sum(rates) / max(len(rates), 1)
