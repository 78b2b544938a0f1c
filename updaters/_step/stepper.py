"""The interface of a step, and its plainest kind: the optimizer's own `step()`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.scalars import FLOAT32_MAX, Scalar
from .._rules import RULES
from .._weights.counters import place_counters
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .table import Rows
from .user_code import UserCode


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
        self._user_code = UserCode(optimizer, parameters)
        self.runs_user_code = any(step_hooks(optimizer)) or not is_torchs_own(optimizer)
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

    def move_averages(self, rate: float) -> list[WeightStorage]:
        """Move the plan's averages in this update's step, where it can. Returns the parameters that those belong to."""
        return []

    def run_pre_hooks(self) -> bool:
        """For a step that runs the optimizer's hooks itself. Returns whether there were any."""
        return False

    def release(self) -> None:
        """Let go of what `prepare` has collected."""

    def step(self, storages: list[WeightStorage], *, divisor: Scalar, skip: Tensor | None) -> None:
        """Step these parameters, and leave the model's weights up to date."""
        with self._restricted_to(storages), self._lent(storages), self._stepping(storages):
            self._call_optimizer()

    def sit_out(self) -> None:
        """In place of `step`, when this host has read a skip that other ranks may leave to their devices."""

    def _lent(self, storages: list[WeightStorage]) -> AbstractContextManager[None]:
        return self._parameters.masters.lent(None if self.runs_user_code else storages)

    @contextmanager
    def _stepping(self, storages: list[WeightStorage]) -> Iterator[None]:
        """Around the optimizer's own `step()`."""
        versions = [storage.stepped._version for storage in storages]

        def wrote() -> bool:
            return versions != [storage.stepped._version for storage in storages]

        try:
            with self._user_code.around_step(wrote) if self.runs_user_code else nullcontext(), torch.enable_grad():
                yield
            self.moved = True
        finally:
            self.moved = self.moved or (self.runs_user_code and self._user_code.stepped) or wrote()

    def _call_optimizer(self) -> None:
        if type(self.optimizer) in RULES and RULES[type(self.optimizer)].counts_steps:
            place_counters(self.optimizer)
        self.optimizer.step()

    @contextmanager
    def _restricted_to(self, storages: list[WeightStorage]) -> Iterator[None]:
        groups = [] if storages is self.storages else [(x, x["params"]) for x in self.optimizer.param_groups]
        try:
            for group, params in groups:
                wanted = {id(storage.param) for storage in storages}
                group["params"] = [param for param in params if id(param) in wanted]
            yield
        finally:
            for group, params in groups:
                group["params"] = params
