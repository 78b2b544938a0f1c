"""An optimizer's state as plain torch keeps it for a float16 weight, where the square of a gradient below 2e-4 is 0."""

import math

import torch

from .._base.tensors import local
from .storage import WeightStorage

_LARGEST_LOST = 2.0**-25


def restore_underflow(storage: WeightStorage) -> None:
    """For a storage that takes over such state. Left at 0, a second moment would make the next steps huge.

    Adam's first moments tell its size: where gradients are noise, their mean square is `(1 - b1) / (1 + b1)` of it.
    RMSprop and Adagrad get the largest value that it can have had.
    """
    state = getattr(storage.optimizer, "state", {}).get(storage.param)
    if storage.grad_owner is storage.param or not isinstance(state, dict):
        return
    for key in [key for key in ("square_avg", "sum") if getattr(state.get(key), "dtype", None) is torch.float16]:
        state[key] = state[key].float().clamp(min=_LARGEST_LOST)
    if "exp_avg" not in state:
        return
    beta1, beta2 = map(float, getattr(storage.optimizer, "defaults", {}).get("betas", (0.9, 0.999))[:2])
    for key in ("exp_avg_sq", "max_exp_avg_sq"):
        if key in state and state[key].dtype is torch.float16 and state[key].shape == state["exp_avg"].shape:
            state[key] = state[key].float()
            second, squares = local(state[key]), local(state["exp_avg"]).float().square()
            lost = (second == 0) & (squares > 0)
            typical = (squares * lost).sum() / lost.sum().clamp(min=1) * (1 + beta1) / (1 - beta1)
            typical *= 1 - beta2 ** state.get("step", math.inf)  # Early on, it has not yet grown to that.
            second.copy_(torch.where(lost, squares.maximum(typical.clamp(max=_LARGEST_LOST)), second))
