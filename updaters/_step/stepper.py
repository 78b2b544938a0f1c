"""The interface of a step, and its plain form: the optimizer's own `step()`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.scalars import FLOAT32_MAX, Scalar
from .._gradients.update import Update
from .._weights.masters import write_to_model
from .._weights.slot import Slot
from .counters import place_counters


class Stepper:
    """Steps one optimizer, once. It is chosen anew for each update, since layouts, state and hooks can change."""

    name = "plain"
    can_skip = False
    """Whether it can skip on the device, with no read by the host."""
    can_divide = False
    """Whether it folds the unscale, the mean and the clip into the step."""
    saves_memory = False
    """Whether its gradients are to be left as they are, even while another optimizer's code could look at them."""
    largest_divisor = FLOAT32_MAX

    def __init__(self, optimizer: Optimizer, slots: list[Slot]) -> None:
        self.optimizer, self.slots = optimizer, slots
        self._hooked = any(step_hooks(optimizer))
        self.runs_user_code = self._hooked or not is_torchs_own(optimizer)
        self.moved = False
        """Whether weights have changed. This is known even if `step` raises."""

    @property
    def can_split(self) -> bool:
        """Whether `step` may be called for a few slots at a time."""
        return not self._hooked and is_torchs_own(self.optimizer)

    def prepare(self, update: Update) -> None:
        """Skip an update that this step could not bear."""

    def notice_new_gradients(self) -> None:
        """The gradients were divided, and so perhaps replaced, since this stepper was made."""

    def step(self, slots: list[Slot], *, divisor: Scalar, skip: Tensor | None) -> None:
        """Step these slots, and leave the model's weights up to date."""
        versions = [slot.held._version for slot in slots]
        try:
            with self._restricted_to(slots), self._noting_the_end(), torch.enable_grad():
                self._call_optimizer(divisor, skip)
            self.moved = True
        finally:
            self.moved = self.moved or versions != [slot.held._version for slot in slots]
            write_to_model(slots)

    def _call_optimizer(self, divisor: Scalar, skip: Tensor | None) -> None:
        if type(self.optimizer) in (Adam, AdamW):
            place_counters(self.optimizer)
        self.optimizer.step()

    @contextmanager
    def _restricted_to(self, slots: list[Slot]) -> Iterator[None]:
        groups = [] if slots is self.slots else [(group, group["params"]) for group in self.optimizer.param_groups]
        try:
            for group, tensors in groups:
                wanted = {id(slot.held) for slot in slots}
                group["params"] = [tensor for tensor in tensors if id(tensor) in wanted]
            yield
        finally:
            for group, tensors in groups:
                group["params"] = tensors

    @contextmanager
    def _noting_the_end(self) -> Iterator[None]:
        """A post-hook may raise after a step that left no trace in the versions, as a fused one does."""
        if not self._hooked or not hasattr(self.optimizer, "_optimizer_step_post_hooks"):
            yield
            return
        with self.optimizer.register_step_post_hook(lambda *_: setattr(self, "moved", True)) as handle:
            self.optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
            yield
