"""Other code that works inside the backward pass, where it sees gradients before the updater has finished them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._base.optimizers import is_torchs_own
from .._base.tensors import local
from .._base.warnings import Warner
from .._weights.parameters import Parameters


class BackwardHookCheck:
    """Compares the weights before and after an updater's first backward pass."""

    def __init__(self, parameters: Parameters, warner: Warner) -> None:
        self._parameters, self._warner = parameters, warner
        self.done = False
        self._kept_in: str | None = None

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        weights = [storage.param for storage in self._parameters.storages if storage.param.requires_grad]
        versions, attached = [weight._version for weight in weights], _attached_gradients(weights)
        # A hook may write through `.data`, which leaves the version alone.
        hooked = [weight for weight in weights if weight._post_accumulate_grad_hooks]
        sums = _sums(hooked)
        yield
        self.done = True
        if versions != [weight._version for weight in weights] or sums != _sums(hooked):
            self._warner.once(
                "stepped in backward",
                "A hook changed the weights inside the backward pass. Gradients there are not yet unscaled, averaged, "
                "clipped or checked for NaN. Turn off the optimizer's gradient release, or remove the hook.",
            )
        if not all(map(is_torchs_own, self._parameters.optimizers)):
            self._kept_in = min((name for name, *_ in _attached_gradients(weights) - attached), default=None)

    def check(self, changes_gradients: bool) -> None:
        if self._kept_in and self._parameters.masters:
            raise RuntimeError(
                f"The backward pass leaves gradients in each parameter's .{self._kept_in}, as Opacus does, and the "
                "optimizer holds float32 masters that lack them. Pass master_weights=False, or use float32 weights."
            )
        if self._kept_in and changes_gradients:
            raise RuntimeError(
                f"The backward pass leaves gradients in each parameter's .{self._kept_in}, as Opacus does, where the "
                "updater cannot unscale, average or clip them. Use no loss scaler, clip, accum_steps or weight."
            )


def _sums(weights: list[Tensor]) -> list[str]:
    return [str(local(weight).sum(dtype=torch.promote_types(weight.dtype, torch.float32)).item()) for weight in weights]


def _attached_gradients(weights: list[Tensor]) -> set[tuple[str, int, int]]:
    """Attributes that are tensors of their parameter's shape, or a batch of such."""
    return {
        (name, id(value), value._version)
        for weight in weights
        for name, value in vars(weight).items()
        if isinstance(value, Tensor) and weight.shape in (value.shape, value.shape[1:])
    }
