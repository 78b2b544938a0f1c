"""The gradients in `.grad` are the window's. Whatever else adds to them, changes them or steps on them is refused."""

import weakref
from functools import cache, partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._base.optimizers import optimizer_params
from .._base.snapshot import with_hook_tables
from .._base.tensors import local
from .._weights.parameters import Parameters
from .sums import Versions, gradient_versions

_UNFINISHED = "_updaters_unfinished"


class WindowGradients:
    """Knows what the last micro-batch left in `.grad`."""

    def __init__(self, parameters: Parameters, wrapper_moves_them: bool) -> None:
        self._parameters, self._wrapper_moves_them = parameters, wrapper_moves_them
        self._hookable = with_hook_tables(parameters.optimizers)
        self._left: Versions | None = None
        self._hooks: list[weakref.finalize] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_left": None, "_hooks": []}  # A copy's tensors have other versions.

    def leave(self) -> None:
        """The window stays open, and the user's loop goes on."""
        self._left = gradient_versions(self._parameters.grad_owners)
        if not self._hooks:
            hook = partial(_refuse_step, weakref.ref(self))
            self._hooks = [weakref.finalize(self, x.register_step_pre_hook(hook).remove) for x in self._hookable]

    def release(self) -> None:
        """The window ends."""
        self._left = None
        while self._hooks:
            self._hooks.pop()()

    def check(self, is_open: bool) -> Versions:
        """Refuse gradients that are not as the window left them. Returns their versions."""
        now = gradient_versions(self._parameters.grad_owners)
        if not is_open and now and not self._are_zeros():
            raise RuntimeError(
                "The parameters have gradients from elsewhere, which would join this update. Remove any "
                "loss.backward() before apply(). If another loss runs through this model, as in a GAN, use detach() "
                "or give its apply() inputs= with that loss's own parameters. To drop the gradients, call reset(). To "
                "update from backward passes of your own, call apply_gradients() in the place of apply()."
            )
        if self._left is not None and now != self._left and not self._were_moved(now):
            raise RuntimeError(
                "The gradients of the open window were changed after its last micro-batch. Remove zero_grad(), "
                "clip_grad_norm_() and backward() from the loop: the updater does all three. To change gradients, use "
                "a transform, and give another loss inputs=. Call reset() to drop this window."
            )
        return now

    def is_untouched(self) -> bool:
        return self._left == gradient_versions(self._parameters.grad_owners)

    def _are_zeros(self) -> bool:
        """As `zero_grad(set_to_none=False)` leaves them. The host waits."""
        return not any(local(x.grad).any() for x in self._parameters.grad_owners if x.grad is not None)

    def _were_moved(self, now: Versions) -> bool:
        """Once, in a forward pass, DDP copies them all into new buckets."""
        left = self._left or []
        return self._wrapper_moves_them and len(now) == len(left) and dict(now).keys() != dict(left).keys()


def _refuse_step(reference: "weakref.ref[WindowGradients]", *_: object) -> None:
    if (gradients := reference()) is not None and gradients.is_untouched():
        raise RuntimeError(
            "An updater's window is open, and its gradients are not yet unscaled, averaged or clipped. Remove "
            "optimizer.step() from the loop: apply() steps it. To end the window, call flush() or reset()."
        )


class StrayGradients:
    """Those of parameters that the loss reaches and the updater does not train, such as a backbone under a probe.

    Nothing unscales or averages them. That does no harm until another optimizer steps on them.
    """

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self._hooks: dict[int, weakref.finalize] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": {}}

    def note_backward(self, before: Versions) -> None:
        """For a backward pass whose gradients are not final as they are. `before` are the versions before it."""
        untouched = set(before)
        for param in self.params:
            if (grad := param.grad) is not None and (id(grad), grad._version) not in untouched:
                setattr(grad, _UNFINISHED, True)
                if id(param) not in self._hooks:
                    _install_hook()
                    hook = param.register_post_accumulate_grad_hook(_unmark)  # Another loss is the user's business.
                    self._hooks[id(param)] = weakref.finalize(self, hook.remove)

    def note_final(self) -> None:
        """The window has ended, and its gradients needed no division after all."""
        for param in self.params:
            _unmark(param)


def _unmark(param: Tensor) -> None:
    getattr(param.grad, "__dict__", {}).pop(_UNFINISHED, None)


def refuse_unfinished(optimizer: Optimizer, *_: object) -> None:
    grads = [param.grad for param in optimizer_params([optimizer])] if _install_hook.cache_info().currsize else []
    if any(grad is not None and hasattr(grad, _UNFINISHED) and local(grad).any() for grad in grads):
        raise RuntimeError(
            f"The gradients of this {type(optimizer).__name__} come from the apply() of an updater that does not have "
            "it, so they are still scaled, or are not the window's mean. Give that updater a list of optimizers, as in "
            "create_updater(model, [optimizer, other]), and do not step them yourself."
        )


@cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(refuse_unfinished)
