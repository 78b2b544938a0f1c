"""FSDP2, which keeps gathered weights and unreduced gradients where torch offers no public way to see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._base.tensors import is_dtensor
from .._weights.parameters import Parameters
from .outside import Outside
from .ranks import Ranks
from .reducer import Reducer

_HELD = "FSDP2 holds gradients back after set_requires_gradient_sync(False) or set_requires_all_reduce(False)"
# The switches with which a backward pass returns before its reductions end, as they are when it does not.
_FINISHING = {"is_last_backward": True, "manual_backward_finalization": False}


def sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]


def compute_dtype(module: Any) -> torch.dtype | None:
    return module._get_fsdp_state()._mp_policy.param_dtype


class FsdpReducer(Reducer):
    """FSDP2 reduces in every backward pass, unless the user tells it to hold the gradients back."""

    gathers = True

    def __init__(self, ranks: Ranks, modules: list[Any], device: torch.device) -> None:
        super().__init__(ranks)
        self._modules = modules
        weights = (weight for module in modules for weight in module.parameters())
        self.group = next(filter(None, map(_replica_group, weights)), None)
        self.reshard()
        ignored = [id(weight) for module in modules for weight in module.parameters() if not is_dtensor(weight)]
        self._outside = Outside((), dict.fromkeys(ignored, ranks.count), ranks, device)

    def is_replicated(self, weight: Tensor) -> bool:
        return self.group is not None and _replica_group(weight) is self.group

    def start(self, parameters: Parameters, ema: nn.Module | None) -> None:
        self._outside.start(parameters)

    def owes_average(self, parameters: Parameters) -> bool:
        return bool(self._outside.trained(parameters))

    def average(self, parameters: Parameters, widened: bool) -> None:
        self._outside.average(parameters)

    def check_backward(self, weighted: bool, ends: bool) -> None:
        if weighted and not self._reduces():
            raise ValueError(f"{_HELD}, where weight cannot be applied to them. Leave both True.")
        if weighted and not all(map(self._takes_the_mean, self._parameter_groups())):
            raise ValueError(
                "weight needs the ranks' mean of the gradients, and set_gradient_divide_factor() makes FSDP2 divide "
                "by another number. Remove that call: weight gives the mean over all ranks' tokens."
            )
        if ends and not self._reduces():
            raise RuntimeError(f"{_HELD}, and this call would update without them. Set both True for it.")

    def check_update(self) -> None:
        if self._holds_gradients():
            raise RuntimeError(
                f"{_HELD}, and flush() or apply_gradients() would update without them. Set both True for the last "
                "backward pass before it, or drop the gradients with reset()."
            )

    def adopt(self) -> None:
        for context in (root._state_ctx for root in self._roots()):
            if not context.is_last_backward or getattr(context, "manual_backward_finalization_active", False):
                raise RuntimeError(
                    "FSDP2 has not finished reducing these gradients. Call set_is_last_backward(True) before the last "
                    "backward pass, or with manual finalization, finalize_backward() after it."
                )
        self.check_update()

    def will_reduce(self) -> bool:
        return True

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """The updater reads the gradients right after each pass, so the pass must end with its reductions done."""
        contexts = [vars(root._state_ctx) for root in self._roots()]
        before = [(context, {key: context[key] for key in _FINISHING if key in context}) for context in contexts]
        for context, switches in before:
            context.update({key: _FINISHING[key] for key in switches})
        try:
            yield
        finally:
            for context, switches in before:
                context.update(switches)

    def reshard(self) -> None:
        for module in self._modules:
            module.reshard()

    def reset(self, failed: bool) -> None:
        # A backward pass of the user's own may have failed too, and then it has not run its final callback.
        failed = failed or any(root._state_ctx.post_backward_final_callback_queued for root in self._roots())
        if not failed and not self._holds_gradients():
            return
        for group in self._parameter_groups():
            group._partial_reduce_output = None
            for each in group.fsdp_params:
                if hasattr(each, "_unsharded_param"):
                    each._unsharded_param.grad = None
                if each.unsharded_accumulated_grad is not None:  # From torch 2.16, this is the gradient above.
                    each.unsharded_accumulated_grad = None
        for root in self._roots():
            if hasattr(root, "_reset_iter_state"):
                root._reset_iter_state()
            else:  # On torch 2.9. With the gradients gone, this ends the pass without a collective.
                root._root_post_backward_final_callback()

    def _takes_the_mean(self, group: Any) -> bool:
        """Under expert parallelism, a group that spans a part of the ranks divides by the number of all."""
        return group.gradient_divide_factor in (None, self.ranks.count, group.mesh_info.mesh.size())

    def _reduces(self) -> bool:
        """Whether a backward pass ends with the gradients in `.grad`."""
        return all(group.reduce_grads and group.all_reduce_grads for group in self._parameter_groups())

    def _holds_gradients(self) -> bool:
        return any(
            group._partial_reduce_output is not None or any(map(_has_unsharded_gradient, group.fsdp_params))
            for group in self._parameter_groups()
        )

    def _roots(self) -> list[Any]:
        """The states of the outermost modules. The first forward pass finds out which they are."""
        return [state for module in self._modules if (state := module._get_fsdp_state())._is_root]

    def _parameter_groups(self) -> list[Any]:
        groups: list[Any] = []
        for state in (module._get_fsdp_state() for module in self._modules):
            groups += getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # torch 2.9 has one.
        return [group for group in groups if group is not None]


def _replica_group(weight: Tensor) -> "torch.distributed.ProcessGroup | None":
    """Under hybrid sharding, the first dimension of the mesh replicates."""
    if is_dtensor(weight) and weight.device_mesh.ndim > 1 and weight.placements[0].is_replicate():
        return weight.device_mesh.get_group(0)
    return None


def _has_unsharded_gradient(parameter: Any) -> bool:
    gathered = getattr(parameter, "_unsharded_param", None)
    return gathered is not None and (gathered.grad is not None or parameter.unsharded_accumulated_grad is not None)
