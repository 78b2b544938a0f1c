"""Facts about optimizers that several parts need."""

import inspect
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .scalars import Scalar

_PACKAGE = __name__.partition(".")[0] + "."

State = dict[str, Any]
Hooks = list[Callable[..., object]]


def optimizer_params(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return list(chain.from_iterable([group["params"] for each in optimizers for group in each.param_groups]))


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether the class and its `step` come from torch.optim."""
    return type(optimizer).__module__.startswith("torch.optim") and has_own_step(optimizer)


def has_own_step(optimizer: Optimizer, *packages: str) -> bool:
    """Whether `step` and all its wrappers come from these packages, or from torch.optim."""
    step = vars(optimizer).get("step", type(optimizer).step)
    while step is not None:  # torch and its schedulers wrap it too. `wraps` copies all but a function's globals.
        module = getattr(step, "__globals__", {}).get("__name__", "")
        if not module.startswith((*packages, "torch.optim.", "torch.utils._contextlib")):
            return False
        step = getattr(step, "__wrapped__", None)
    return True


def is_second_order(optimizer: Optimizer) -> bool:
    """timm's mark for an optimizer that differentiates the gradients."""
    return getattr(optimizer, "is_second_order", False)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer evaluates the loss itself, as L-BFGS and SAM do."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    required = closure is not None and closure.default is inspect.Parameter.empty
    return required or hasattr(optimizer, "second_step")


def step_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    """The user's hooks that run before `step`, and those that run after it."""
    before = [*_global_optimizer_pre_hooks.values(), *getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()]
    after = [*getattr(optimizer, "_optimizer_step_post_hooks", {}).values(), *_global_optimizer_post_hooks.values()]
    return [hook for hook in before if not is_ours(hook)], after


def is_ours(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_PACKAGE)


def remove_hooks(table: dict[int, Any], *hooks: Callable[..., object]) -> None:
    """From one of the tables in which an optimizer or a module keeps its hooks."""
    for key in [key for key, hook in table.items() if hook in hooks]:
        del table[key]


def rate_of(group: State) -> Scalar:
    """A group's learning rate as a number, unless it is on a device, where it is not read."""
    rate = group["lr"]
    return rate.reshape(()) if isinstance(rate, Tensor) and not rate.is_cpu else float(rate)


def mean_rate(optimizers: Sequence[Optimizer]) -> Scalar:
    """The mean over the groups that have a learning rate."""
    rates = [rate_of(group) for each in optimizers for group in each.param_groups if group.get("lr") is not None]
    return sum(rates) / max(len(rates), 1)
