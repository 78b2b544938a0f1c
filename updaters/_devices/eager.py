"""A device whose results the host reads at once: the CPU, and any other that has no class of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.outcome import Later, Outcome
from .._base.scalars import Scalar, read
from .._gradients.update import Update
from .._health.replicas import ReplicaCheck
from .._kernels.loader import KernelLookup, native_kernels
from .._post_step.deferred import KeptOnDevice
from .._post_step.post_step import PostStep
from .._ranks.ranks import Ranks
from .._ranks.reducer import Reducer
from .._step.plan import StepOptions
from .._step.planner import Planner
from .._step.stepper import Stepper
from .._weights.batchnorm import RunningStats
from ..result import StepResult
from ..scaler import LossScaler

Call = tuple[Callable[..., object], Later[tuple[object, ...]]]
"""A function, and its arguments."""


class Device:
    """How an outcome is read, an update skipped and a call deferred. A subclass overrides what its device changes."""

    runs_ahead: ClassVar[bool] = False
    """Whether the host runs ahead of the device, so that reading a result of this update would make it wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.ranks = Ranks([], device)
        """The run sets its own, once it knows them."""

    # Building a run.

    def check_fields(self, fields: Mapping[str, Any]) -> None:
        """Refuse what the device cannot do."""

    def reducer(self, found: Reducer) -> Reducer:
        """`found` is the one that the model's wrappers call for."""
        return found

    def start(self, replicas: ReplicaCheck) -> None:
        """Runs once, when the run has been built."""

    def adopt(self, scaler: LossScaler) -> None:
        """Make a new scaler ready."""

    def kernels(self, required: bool) -> KernelLookup:
        return native_kernels(self._device)

    # One call of the updater.

    def begin_call(self, post_step: PostStep) -> None:
        post_step.deferred.run()

    def catch_up(self, post_step: PostStep) -> None:
        """Runs after `begin_call`, once signals are held."""

    def sample_weight(self, weight: Scalar) -> Scalar:
        return weight

    def launch(self) -> None:
        """Start the work so far, since the host is about to read a result of it."""

    def steppers(self, planner: Planner, options: StepOptions, update: Update) -> list[Stepper]:
        return planner.steppers(options)

    def step_names(self, planner: Planner, options: StepOptions) -> tuple[str, ...]:
        return tuple(plan.last.name for plan in planner.plans or planner.expected(options))

    def unless_skipped(self, update: Update, work: Callable[[], None], changed: object) -> None:
        """Run code that knows nothing of skips, and that writes to the tensors under `changed`."""
        if not read(update.skip):
            work()

    def fetch(self, outcome: Outcome, scaler: LossScaler | None) -> Later[Outcome]:
        """Bring an outcome to the host, and have the loss scale follow it."""
        return self._fetch(outcome._replace(stop=self.ranks.stop), scaler)

    def _fetch(self, outcome: Outcome, scaler: LossScaler | None) -> Later[Outcome]:
        if scaler is not None:
            scaler.follow(outcome)
        return Later(outcome._replace(stop=outcome.stop.item()) if isinstance(outcome.stop, Tensor) else outcome)

    def end_call(self, post_step: PostStep, result: StepResult | None) -> None:
        """Runs when a call's gradients and snapshots are gone."""

    def deferred(self, fn: Callable[..., object], args: tuple[object, ...], stats: RunningStats) -> Call:
        """The call as it is to be made later, with the values that its tensors have now."""
        return stats.as_of_now(fn), KeptOnDevice(args)

    # Checkpoints.

    def random_state(self) -> dict[str, Any]:
        """That of the device's own generator, if it has one, under the name of its type."""
        module = getattr(torch, self._device.type, None)
        if module is None or not hasattr(module, "get_rng_state"):
            return {}
        return {self._device.type: module.get_rng_state(self._device).tolist()}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        if (numbers := state.get(self._device.type)) is not None:
            saved = torch.tensor(numbers, dtype=torch.uint8, device="cpu")
            getattr(torch, self._device.type).set_rng_state(saved, self._device)

    def after_load(self, optimizers: Sequence[Optimizer]) -> None:
        """Runs when the optimizers have their new state."""
