"""FSDP2, which keeps gathered weights and unreduced gradients where torch offers no public way to see them."""

from typing import Any

import torch
from torch import nn

from .ranks import Ranks
from .reducer import Reducer

_HELD = "FSDP2 holds gradients back after set_requires_gradient_sync(False) or set_requires_all_reduce(False)"


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]


def compute_dtype(module: Any) -> torch.dtype | None:
    return module._get_fsdp_state()._mp_policy.param_dtype


class FsdpReducer(Reducer):
    """FSDP2 reduces in every backward pass, unless the user tells it to hold the gradients back."""

    gathers = True

    def __init__(self, ranks: Ranks, modules: list[Any]) -> None:
        super().__init__(ranks)
        self._modules = modules
        self._holding = False

    def check_backward(self, weighted: bool, ends: bool) -> None:
        if weighted and not self._reduces():
            raise ValueError(f"{_HELD}, where weight cannot be applied to them. Leave both True.")
        if ends and not self._reduces():
            raise RuntimeError(f"{_HELD}, and this call would update without them. Set both True for it.")

    def check_update(self) -> None:
        if self._holding:
            raise RuntimeError(
                f"{_HELD}, and flush() would update without them. Set both True for the last micro-batch of "
                "a short window too, or drop the window with reset()."
            )

    def will_reduce(self) -> bool:
        return True

    def after_backward(self, widened: bool) -> None:
        self._holding = not self._reduces()

    def reshard(self) -> None:
        for module in self._modules:
            module.reshard()

    def reset(self, failed: bool) -> None:
        for group in self._parameter_groups() if self._holding else ():
            group._partial_reduce_output = None
            for each in group.fsdp_params:
                each.unsharded_accumulated_grad = None
                if hasattr(each, "_unsharded_param"):
                    each._unsharded_param.grad = None
        self._holding = False

    def _reduces(self) -> bool:
        """Whether a backward pass ends with the gradients in `.grad`."""
        return all(group.reduce_grads and group.all_reduce_grads for group in self._parameter_groups())

    def _parameter_groups(self) -> list[Any]:
        groups: list[Any] = []
        for state in (module._get_fsdp_state() for module in self._modules):
            groups += getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # torch 2.9 has one.
        return [group for group in groups if group is not None]
