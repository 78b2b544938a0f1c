"""Adam's `step` tensors. A kernel needs them in float32 beside the weight, and the plain step on the host."""

from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import remove_hooks


def place_counters(optimizer: Optimizer) -> None:
    """Put them where each group's flags say, which torch does not do by itself."""
    for group in optimizer.param_groups:
        tensors = group["params"]
        for tensor in tensors if group["fused"] else filterfalse(attrgetter("is_cpu"), tensors):
            state = optimizer.state.get(tensor)
            if state and (group["fused"] or group["capturable"]):
                place_counter(optimizer, state, tensor.device)
            elif state and not state["step"].is_cpu:
                state["step"] = state["step"].cpu()


def place_counter(optimizer: Optimizer, state: dict[str, Tensor], device: torch.device) -> None:
    if state["step"].device != device or state["step"].dtype is not torch.float32:
        state["step"] = state["step"].to(device, torch.float32)
    if not state["step"].is_cpu:
        save_counters_on_host(optimizer)


def save_counters_on_host(optimizer: Optimizer) -> None:
    """From now on, leave `optimizer.state_dict()` as a plain loop would have written it."""
    if _to_host not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_to_host, prepend=True)


def give_counters_back(optimizer: Optimizer) -> None:
    if _to_host in getattr(optimizer, "_optimizer_state_dict_post_hooks", {}).values():
        place_counters(optimizer)
        remove_hooks(optimizer._optimizer_state_dict_post_hooks, _to_host)


def _to_host(_: Optimizer, saved: dict[str, Any]) -> None:
    for group in saved["param_groups"]:
        if group.get("fused") or group.get("capturable"):
            continue
        for index in group["params"]:
            if "step" in (state := saved["state"].get(index, {})):
                saved["state"][index] = {**state, "step": state["step"].cpu()}
