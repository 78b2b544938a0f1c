"""The three ways of training bfloat16 weights that the experiments on 8-bit state compare."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from updaters import create_updater

CLIP = 1.0

Arm = Callable[[nn.Module, list[Optimizer]], Callable[[Tensor], object]]
"""Takes a model and its optimizers, and gives the function that updates them from a loss."""


def with_updater(model: nn.Module, optimizers: list[Optimizer], **fields: int) -> Callable[[Tensor], object]:
    return create_updater(model, optimizers, "norm", CLIP, **fields).apply  # type: ignore[arg-type]


def plain_loop(model: nn.Module, optimizers: list[Optimizer]) -> Callable[[Tensor], object]:
    """The weights and the moments stay in the model's dtype."""

    def update(loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return update


ARMS: dict[str, Arm] = {
    "32-bit state": with_updater,
    "8-bit state": partial(with_updater, state_bits=8),
    "plain bfloat16": plain_loop,
}
