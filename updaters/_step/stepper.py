"""The interface of a step, and its plain key: the optimizer's own `step()`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.scalars import FLOAT32_MAX, Flag, Scalar
from .._base.snapshot import reachable
from .._gradients.update import Update
from .._rules import RULES
from .._weights.counters import place_counters
from .._weights.masters import merge_model_writes, write_to_model
from .._weights.parameters import Parameters
from .._weights.storage import Storage
from .table import Rows


class Stepper:
    """Steps one optimizer. It lasts as long as its `Plan`."""

    name = "plain"
    can_skip = False
    """Whether it can skip on the device, with no read by the host."""
    can_divide = False
    """Whether it folds the unscale, the mean and the clip into the step."""
    is_required = False
    """Whether no other step can read the state. Its gradients then stay half, even where others' are exposed."""
    largest_divisor = FLOAT32_MAX

    def __init__(self, optimizer: Optimizer, parameters: Parameters) -> None:
        self.optimizer, self._parameters, self.storages = optimizer, parameters, parameters.of(optimizer)
        wraps = [] if is_torchs_own(optimizer) else reachable(vars(optimizer))
        self._inner = [each for each in wraps if isinstance(each, Optimizer) and each is not optimizer]
        self._hooked = any(step_hooks(optimizer))
        self.runs_user_code = self._hooked or not is_torchs_own(optimizer)
        self.can_split = not self.runs_user_code
        """Whether `step` may be called for a few parameters at a time."""
        self.moved = False
        """Whether weights have changed in this update. This is known even if `step` raises."""

    def checked_rows(self) -> list[Rows] | None:
        """This update's tensors, if they all pass guards that are there already. `prepare` then has nothing to do."""
        return None

    def prepare(self, again: bool = False) -> str | None:
        """Look at this update's gradients and state, perhaps `again`. Returns the reason if it cannot take them."""
        return None

    def would_overflow(self, update: Update) -> Flag:
        """Whether finite gradients are too large for this step."""
        return False

    def move_averages(self, rate: float) -> list[Storage]:
        """Move the plan's averages in this update's step, where it can. Returns the parameters that those belong to."""
        return []

    def run_pre_hooks(self) -> bool:
        """For a step that runs the optimizer's hooks itself. Returns whether there were any."""
        return False

    def release(self) -> None:
        """Let go of what `prepare` has collected."""

    def step(self, storages: list[Storage], *, divisor: Scalar, skip: Tensor | None) -> None:
        """Step these parameters, and leave the model's weights up to date."""
        self._versions = {storage: storage.optimizer_param._version for storage in storages}
        try:
            with self._restricted_to(storages), self._around_hooks(), self._checking_inner_step(), torch.enable_grad():
                self._call_optimizer()
            self.moved = True
        finally:
            self.moved = self.moved or self._wrote()
            write_to_model(storages)

    def _call_optimizer(self) -> None:
        if type(self.optimizer) in RULES and RULES[type(self.optimizer)].counts_steps:
            place_counters(self.optimizer)
        self.optimizer.step()

    @contextmanager
    def _restricted_to(self, storages: list[Storage]) -> Iterator[None]:
        groups = [] if storages is self.storages else [(x, x["params"]) for x in self.optimizer.param_groups]
        try:
            for group, params in groups:
                wanted = {id(storage.optimizer_param) for storage in storages}
                group["params"] = [param for param in params if id(param) in wanted]
            yield
        finally:
            for group, params in groups:
                group["params"] = params

    @contextmanager
    def _around_hooks(self) -> Iterator[None]:
        """Step hooks may use the model or the optimizer's tensors. With masters, the two are kept alike for them."""
        if not self._hooked or not hasattr(self.optimizer, "_optimizer_step_post_hooks"):
            yield
            return
        masters = self._parameters.masters

        def before_step(*_: object) -> None:
            for storage in masters:
                storage.take_grad_from_model()
            with torch.no_grad():
                merge_model_writes(masters, keep_edits=True)

        def after_step(*_: object) -> None:
            self.moved = True  # A post-hook may raise after a fused step, which leaves no trace in the versions.
            with torch.no_grad():
                write_to_model(self.storages)
            show_gradients()

        def show_gradients() -> None:
            for storage in masters:
                storage.show_grad_on_model()

        with ExitStack() as stack:
            stack.enter_context(self.optimizer.register_step_pre_hook(before_step))
            first = stack.enter_context(self.optimizer.register_step_post_hook(after_step))
            self.optimizer._optimizer_step_post_hooks.move_to_end(first.id, last=False)  # type: ignore[attr-defined]
            stack.callback(before_step)
            show_gradients()
            yield

    @contextmanager
    def _checking_inner_step(self) -> Iterator[None]:
        """A wrapper may decide by itself not to step, and the gradients are dropped all the same."""
        steps = []
        with ExitStack() as hooks:
            for inner in self._inner:
                if hasattr(inner, "_optimizer_step_post_hooks"):
                    hooks.enter_context(inner.register_step_post_hook(lambda *_: steps.append(True)))
            yield
        if self._inner and not steps and not self._wrote():
            self._parameters.warner.once(
                "dropped step",
                f"{type(self.optimizer).__name__} did not step the {type(self._inner[0]).__name__} inside it, so this "
                "update's gradients are lost. Give the updater that optimizer itself, and accumulate with accum_steps.",
            )

    def _wrote(self) -> bool:
        return any(storage.optimizer_param._version != version for storage, version in self._versions.items())
