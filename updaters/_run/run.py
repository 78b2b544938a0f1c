"""The parts of one training run, and the ways in to them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from .._averages.averages import Averages
from .._averages.ema import EmaFollower
from .._averages.ema_pairs import check_ema_covers
from .._averages.follower import Follower
from .._base.checks import as_tuple, brief
from .._base.contexts import no_grad_no_autocast
from .._base.optimizers import needs_closure
from .._base.parts import Part
from .._base.signals import hold_signals
from .._base.warnings import Warner
from .._checkpoint.notes import CheckpointNotes
from .._checkpoint.optimizers import Optimizers
from .._checkpoint.stateful import ScalerState, SchedulerStates, Stateful
from .._checkpoint.weights import MasterWeights, Storages
from .._devices.eager import Device
from .._gradients.accumulator import Accumulator
from .._gradients.backend import Backend
from .._health.checks import Checks
from .._health.monitor import Monitor
from .._kernels.loader import KernelLookup
from .._post_step.post_step import PostStep
from .._post_step.schedulers import Positions, check_not_idle
from .._ranks.find import find_reducer
from .._ranks.outside import check_order_outside
from .._ranks.ranks import Ranks
from .._ranks.shardable import find_placement
from .._step.plan import NO_AVERAGES, StepOptions
from .._step.planner import Planner
from .._weights.batchnorm import RunningStats
from .._weights.model import check_pair, compute_devices
from .._weights.parameters import Parameters, storage_classes
from ..result import StepResult
from ..scaler import LossScaler
from .fields import Fields, shows_gradients
from .precision import resolve_precision, uses_float16

R = TypeVar("R", bound=StepResult | None)

CLOSED = "This updater is closed. Build a new one, which can take over the same model and optimizer."
HALF_LOADED = "A load failed halfway, so the run is part old and part new. Load a checkpoint before you go on."


class Run:
    """It owns the parts. `call` surrounds whatever trains, and `access` whatever else reads or changes them."""

    def __init__(self, fields: Fields, device_class: type[Device], scaler: LossScaler | None) -> None:
        module, optimizers = check_pair(fields.model, fields.optimizer)
        self.fields, self.optimizers, self.scaler = fields, optimizers, scaler
        self.torch_device = place = compute_devices(module, optimizers)[0]
        self.device = device = device_class(place)
        device.check_fields(vars(fields))
        fields.precision = resolve_precision(fields.precision, module, optimizers)
        if fields.after_step_closure is None:
            fields.after_step_closure = device.runs_ahead
        _check_scaler(scaler, fields.skip_nonfinite)
        self.refusal: str | None = None
        """Why the run cannot be used now."""
        self.warner = warner = Warner()
        classes = storage_classes(fields.master_weights, fields.state_bits)
        parameters = Parameters(module, optimizers, classes, shows_gradients(fields), device.runs_ahead)
        self.parameters, self.planner = parameters, Planner(parameters)
        self.averages, self.ema = Averages(fields.averages, parameters), self._follower_of(fields.ema)
        if fields.fuse == "kernels":
            self.planner.require_kernels(self.step_options())
        self.reducer = reducer = device.reducer(find_reducer(module, optimizers, place, fields.process_group))
        reducer.check_optimizers(optimizers)
        self.ranks = device.ranks = reducer.ranks
        if fields.pipeline_group is not None:
            self.ranks.stages = Ranks([fields.pipeline_group], place)
        parameters.placement = find_placement(fields.shard_state, module, optimizers, reducer, place)
        check_not_idle(fields.scheduler, optimizers)
        if self.ranks.many:
            reducer.reshard()
            check_order_outside(parameters, self.ranks, place)
        self.wants_closure = [type(each).__name__ for each in optimizers if needs_closure(each)]
        self.checks, self.monitor = Checks(parameters, reducer, place, warner), Monitor(parameters, self.ranks, warner)
        self.post_step = PostStep(self.monitor, optimizers, place)
        self.accumulator = Accumulator(parameters, reducer, place)
        self.accumulator.first_pass.expects_float16 = uses_float16(fields.precision, module, optimizers)
        self.idle_clip_fn = self.stop_requested = False
        self.notes = CheckpointNotes(parameters, fields.scheduler)
        self.shown_average: int | None = None
        """The one that the model holds inside `averaged()`."""
        self._start()

    def _start(self) -> None:
        """All arguments have been accepted, so now the user's objects may change."""
        self.reducer.start(self.parameters, self.fields.ema)
        if self.fields.check_replicas:
            self.device.start(self.checks.replicas)
        self.stats = RunningStats(self.parameters.model)
        self.parameters.refresh()
        self.ema.start()
        self.accumulator.set_steps(self.fields.accum_steps)
        self.checks.when_built(chose_masters=self.fields.master_weights is not None)
        self.set_scaler(self.scaler)

    def parts(self, per_rank: bool) -> dict[str, Part]:
        """All that has a state, but for the model, by its key in a checkpoint and in the order in which it loads."""
        return {
            "parameters": Storages(self.parameters),
            "masters": MasterWeights(self.parameters),
            "optimizers": Optimizers(self.parameters, per_rank, self.post_step.num_updates),
            "grad_scaler": ScalerState(self.scaler),
            "window": self.accumulator,
            "averages": self.averages,
            "ema": self.ema,
            "running_stats": self.stats,
            "num_updates": self.post_step,
            "nonfinite_streak": self.monitor,
            "schedulers": SchedulerStates(as_tuple(self.fields.scheduler), self.optimizers),
            "transforms": Stateful("transforms", self.fields.transforms),
        }

    def call(self, work: Callable[[], R], trains: bool = True) -> R:
        """Run what may add to the window or update. Ctrl-C and a handler that saves the run wait for its end."""
        self.check_usable()
        self.device.begin_call(self.post_step)
        self.check_usable()  # A deferred function may have closed the updater.
        with hold_signals(), no_grad_no_autocast(self.torch_device), self.post_step.ahead():
            if trains:
                self._check_ready()
            self.device.catch_up(self.post_step)
            self.notes.thread, self.ranks.stop = threading.get_ident(), float(self.stop_requested)
            result = work()
            self.notes.ever_trained.follow(window_is_open=bool(self.accumulator.window.count))
        # A rank that reports or saves learns of an error early. All ranks know of it once they have updated.
        stuck = self.monitor.stuck is not None and not self.accumulator.window.count
        self.device.end_call(self.post_step, result)
        if stuck:
            self.monitor.raise_if_stuck()
        return result

    @contextmanager
    def access(self, closed_for: str | None = None, loads: bool = False, settles: bool = True) -> Iterator[None]:
        """In this block, the last update is settled, and the parameters are the real ones and have their names.

        With `closed_for`, that action needs the window to be closed. A block that `loads` may follow one that failed.
        What does not depend on the last update's outcome need not wait for it, and passes `settles=False`.
        """
        self.check_usable(loads)
        if closed_for:
            self.accumulator.check_closed(closed_for)
        with hold_signals(), no_grad_no_autocast(self.torch_device), self.post_step.ahead():
            if settles:
                self.post_step.settle()
            self.reducer.reshard()
            self.parameters.refresh()
            self.parameters.name_storages()
            try:
                self.stats.is_loading = loads
                yield
            finally:
                self.stats.is_loading = False
                torch.clear_autocast_cache()  # A caller's autocast block would go on with casts of the old weights.
            if loads:
                self.device.after_load(self.optimizers)

    def check_usable(self, loads: bool = False) -> None:
        if self.refusal and not (loads and self.refusal == HALF_LOADED):
            raise RuntimeError(self.refusal)

    def note_load(self, halfway: bool) -> None:
        self.refusal = HALF_LOADED if halfway else None

    def close(self) -> None:
        self.notes.background.close()
        with self.access():
            self.parameters.detach()
            self.reducer.close()
            self.post_step.close()
            self.averages.clear()
            self.planner.plans = []
            self._follow(None)
            self.stats, self.refusal = RunningStats(torch.nn.Module()), CLOSED
        self.device.end_call(self.post_step, None)

    def assign(self, name: str, value: Any) -> None:
        """Give a field a new value, which has passed its own check."""
        if name == "skip_nonfinite":
            _check_scaler(self.scaler, value)
        elif name == "ema":
            self._follow(value)
        elif name == "scheduler":
            check_not_idle(value, self.optimizers)
            self.post_step.positions = Positions(None)
            self.notes.built.start(value, self.post_step.true_count())
        elif name == "accum_steps" and self.refusal != CLOSED:
            self.accumulator.set_steps(value)
        elif name == "fuse":
            self.planner.plans = []
        elif name in ("clip_fn", "clip_value"):  # A threshold of None alone is the way to turn a clip off.
            self.idle_clip_fn = name == "clip_fn" and value is not None and self.fields.clip_value is None
        setattr(self.fields, name, value)

    def set_scaler(self, scaler: LossScaler | None) -> None:
        _check_scaler(scaler, self.fields.skip_nonfinite)
        self.accumulator.check_closed("Assigning scaler")
        if scaler is not None:
            self.device.adopt(scaler)
            self.accumulator.first_pass.expects_float16 = True
        self.scaler = scaler

    def defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self.post_step.deferred.add(*self.device.deferred(fn, args, self.stats))

    def when_readable(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        """Call `fn(*args)` as soon as it can read those tensors without a stall."""
        if self.device.runs_ahead:
            self.defer(fn, args)
        else:
            fn(*args)

    def followers(self) -> list[Follower]:
        return [each for each in (self.averages, self.ema) if each]

    def backend(self) -> Backend:
        return Backend(self.torch_device, self.device.runs_ahead, self._kernels().kernels)

    def step_options(self) -> StepOptions:
        """The kernels' pass has room for one average, which is the first follower's."""
        averages = next((each.tensors for each in self.followers()), NO_AVERAGES)
        return StepOptions(self.fields.fuse, self._kernels(), self.torch_device, averages)

    def step_names(self) -> tuple[str, ...]:
        if self.refusal == CLOSED:
            return ("plain",) * len(self.optimizers)
        if not self.planner.plans and not self.parameters.placement.has_owners:  # One rank alone must not assign any.
            self.parameters.refresh()
        return self.device.step_names(self.planner, self.step_options())

    def _check_ready(self) -> None:
        if self.idle_clip_fn:
            raise ValueError(f"clip_fn={brief(self.fields.clip_fn)} needs a threshold. Assign clip_value too.")
        self.checks.before_call()
        self.post_step.positions.check_not_stepped()

    def _kernels(self) -> KernelLookup:
        fuse = self.fields.fuse
        if fuse not in (True, "kernels"):
            return KernelLookup(None, "fuse rules them out")
        lookup = self.device.kernels(required=fuse == "kernels" or self.parameters.needs_kernels)
        if fuse is True and lookup.warning:
            self.warner.once("kernels", lookup.warning)
        return lookup

    def _follow(self, ema: Any) -> None:
        follower = self._follower_of(ema)
        self.ema.stop()
        self.ema = follower
        follower.start()

    def _follower_of(self, ema: Any) -> EmaFollower:
        if self.parameters.model is not self.fields.model:
            check_ema_covers(ema, self.parameters.model)
        return EmaFollower(ema, self.parameters, self.device.unless_skipped)


def _check_scaler(scaler: object, skip_nonfinite: bool) -> None:
    if not isinstance(scaler, LossScaler | None):
        raise TypeError(
            f"scaler={brief(scaler)} is not a LossScaler. To go on from a GradScaler, call "
            "updater.scaler.load_state_dict() with its state_dict()."
        )
    if scaler is not None and scaler.dynamic and not skip_nonfinite:
        raise ValueError(
            "skip_nonfinite=False cannot go with a dynamic loss scaler, which finds its scale by overflowing. "
            "Leave it True, or pass a number or False as loss_scale to create_updater."
        )
