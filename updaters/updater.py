"""The fields, and the one pipeline that every class runs. A subclass overrides the hooks at the end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._base.checks import brief, check_callable, check_count
from ._base.contexts import PlainModes, SignalsHeld, never_compiled, phase
from ._base.optimizers import is_second_order, mean_rate, needs_closure
from ._base.scalars import Scalar, as_tensor, negate, nonfinite, read
from ._base.verdict import Later, Verdict
from ._base.warnings import Warner
from ._checkpoint.load import load
from ._checkpoint.parts import Parts
from ._checkpoint.save import save
from ._followers.deferred import DeferredCalls, KeptOnDevice
from ._followers.ema import Ema, EmaStep, TimmEmaStep, check_ema_covers
from ._followers.followers import Followers, Pending
from ._followers.schedulers import Schedulers, SchedulerStep, warn_if_idle
from ._gradients.accumulator import Accumulator
from ._gradients.clipping import ClipFn, clip
from ._gradients.norms import Norms, kernel_norms, measure_now
from ._gradients.scaled import Meter
from ._gradients.transforming import need_gradients, run_transforms
from ._gradients.update import Update
from ._gradients.window import check_loss, check_reported_loss, read_weight
from ._health.inspection import Inspector
from ._health.monitor import Evidence, Monitor
from ._health.watch import Watch
from ._kernels.loader import Found, native_kernels
from ._options.fields import FIXED, checked, warn_of_near_miss
from ._options.precision import Precision, autocast, resolve_precision, uses_float16, with_current_autocast
from ._ranks.find import find_reducer
from ._ranks.ranks import Ranks
from ._ranks.reducer import Reducer
from ._step.choose import Fuse, choose_stepper, foresee, require_kernels
from ._step.closure import ClosureStepper
from ._step.kernels import KernelStepper
from ._step.stepper import Stepper
from ._step.take import all_at_once, take_step
from ._weights.batchnorm import RunningStats
from ._weights.masters import write_to_model
from ._weights.model import check_pair, compute_devices
from ._weights.weights import Weights
from .progress import Report
from .result import Details, StepResult, with_details
from .scaler import LossScaler
from .transforms import Transform

Stepped = tuple[Scalar, EmaStep | None, BaseException | None]
"""A step's learning rate, the EMA's step that it owes, and an error to raise once the update is complete."""


@dataclass(eq=False, repr=False)
class Updater:
    """Does everything between a loss and the next forward pass, on the CPU or any other eager device.

    >>> model = torch.nn.Linear(2, 1)
    >>> updater = Updater(model, torch.optim.SGD(model.parameters(), lr=0.1), accum_steps=2)
    >>> [updater.apply(model(torch.ones(2)).sum()).accumulated for _ in range(2)]
    [True, False]
    """

    model: nn.Module | Any  # Not `Model`, with which a type checker would refuse `updater.model(inputs)`.
    """Plain, compiled, or wrapped in DDP or FSDP2; or a list of modules, or None. It is never moved or cast."""
    optimizer: Optimizer | Sequence[Optimizer]
    """Several share one norm and one skip decision."""
    clip_fn: ClipFn | None = None
    """One of "norm", "value", "agc", or `fn(parameters, clip_value)`."""
    clip_value: float | None = None
    """The threshold. Given alone, it means "norm"."""
    _: KW_ONLY
    norm_type: float = 2.0
    """The order of the norm, `inf` included."""
    clip_params_fn: Callable[[], Iterable[Tensor]] | None = None
    """Returns the model's parameters to clip. By default all, and for "agc" all but a timm model's head."""
    create_graph: bool = False
    """Keep the gradients differentiable. An optimizer's `is_second_order` turns it on too."""
    after_step_closure: bool | None = None
    """Whether `after_step` is deferred. None means that it is on CUDA and XLA."""
    precision: Precision | None = None
    """One of "fp32", "bf16-mixed", "fp16-mixed", "bf16-true" or "fp16-true". None reads it off the weights."""
    scaler_kwargs: Mapping[str, Any] | None = None
    """Arguments for the `LossScaler`, on the classes that have one."""
    accum_steps: int = 1
    """Micro-batches per update."""
    reduction: str | None = None
    """One of "sum" or "mean" over a window. None is the mean with `accum_steps > 1` or a `weight`, else the sum."""
    skip_nonfinite: bool = True
    """Skip an update whose gradients hold inf or NaN."""
    max_skips: int | None = 50
    """This many non-finite updates in a row raise `NonFiniteError`. None means never."""
    fuse: Fuse = True
    """True takes the fastest safe step. "kernels" insists on ours, "torch" rules them out, and False fuses nothing."""
    master_weights: bool | None = None
    """Keep float32 masters of trained half-precision parameters. None means wherever there are such."""
    scheduler: Schedulers = None
    """One of torch's or timm's, or a sequence. Stepped after each real update."""
    ema: Ema = None
    """timm's `ModelEmaV3` or torch's `AveragedModel`, in float32. Updated after each real update."""
    transforms: Sequence[Transform] = ()
    """Called with the `Gradients` of each update, before clipping. A true answer vetoes the update."""
    watch_every: int | None = None
    """Every so many windows, `result.metrics()` also has figures for each parameter."""
    state_bits: int = 32
    """With 8, the moments of SGD, Adam and AdamW take 8 bits each, and so does what stands for a master."""
    pipeline_group: "torch.distributed.ProcessGroup | None" = None
    """The other stages of a pipeline, which share the norm and skip together."""

    _scales: ClassVar[bool] = False
    _defers: ClassVar[bool] = False
    """The default of `after_step_closure`."""

    @never_compiled
    def apply(
        self, loss: Tensor, accumulate: bool | None = None, *, weight: Scalar | None = None, **backward_kwargs: Any
    ) -> StepResult:
        """Add the loss's gradients to the window, and update once it is full.

        `accumulate=True` never updates, and `False` updates now. `weight` is the number of samples or tokens
        that the loss is the mean of. Other arguments go to `loss.backward`.
        """
        if accumulate not in (None, True, False):
            raise TypeError(f"accumulate={brief(accumulate)} is not a bool or None. Pass a count by name, as weight=.")
        self._check_plain_optimizers()
        loss, weight = check_loss(loss), None if weight is None else self._check_weight(weight)
        self._accumulator.check_call(weight is not None, self.reduction, backward_kwargs)
        self._reducer.check_backward(weight is not None, self._ends_window(accumulate))
        with self._call():
            self._accumulator.call += 1
            ends = self._ends_window(accumulate)
            self._backward(loss, weight, backward_kwargs, self.accum_steps, ends)
            if ends:
                return self._update(self._collect)
            self._accumulator.prepare(self.accum_steps)
            window = self._accumulator.window
            return self._result(as_tensor(loss, self._device, window.dtype, copy=True), window.scale)

    def _update(self, collect: Callable[[], Update], stepper: Stepper | None = None) -> StepResult:
        """The whole update. Ctrl-C waits for its end, and the window is closed however it ends."""
        with nullcontext() if stepper else SignalsHeld(), self._closing_window():  # A closure's step can be undone.
            if stepper or not self._steps_ahead():
                self._catch_up()  # The last update's scheduler and EMA come before this one.
            self._reducer.reshard()
            update = collect()
            watch = Watch(update.grads, self._weights) if self._inspector.is_due(self.watch_every) else None
            self._inspector.check_update(bool(update.grads.slots))
            self._transform(update)
            self._clip(update)
            with phase("step"):
                rate, ema, error = self._step(update, stepper, watch)
            with phase("finish"):
                figures = watch.figures(self._reducer.ranks) if watch else ()
                result = self._finish(update, ema, Details(rate, *figures))
            if error is not None:
                raise error
            return result

    @never_compiled
    def apply_closure(self, closure: Callable[[], Tensor]) -> StepResult:
        """Update with an optimizer that evaluates the loss itself. `closure()` only returns the loss."""
        check_callable("closure", closure)
        if len(self._optimizers) > 1:
            raise ValueError("apply_closure steps one optimizer, and this updater has several. Use apply.")
        if self.state_bits == 8:
            raise ValueError("apply_closure calls the optimizer's own step, which cannot read 8-bit state. Use apply.")
        self._check_closed("apply_closure")
        self._reducer.check_backward(weighted=False, ends=True)
        evaluate = partial(self._evaluate, with_current_autocast(closure, self._device))
        with self._call():
            self._accumulator.call += 1
            stepper = ClosureStepper(self._weights, evaluate, self._clip, self._reducer.ranks, self.scaler)
            return self._update(stepper.evaluate, stepper)

    @never_compiled
    def apply_gradients(self, loss: Tensor | None = None) -> StepResult:
        """Update from the gradients that are already in `.grad`, and divide them by nothing. `loss` is reported."""
        if self.scaler is not None:
            raise RuntimeError(
                "apply_gradients cannot go with a loss scaler, since the updater did not scale these gradients. Use "
                "bfloat16 or float32, or pass loss_scale=False to create_updater."
            )
        self._check_plain_optimizers()
        self._check_closed("apply_gradients")
        loss = as_tensor(0.0, self._device, torch.float32) if loss is None else check_reported_loss(loss)
        self._reducer.adopt()
        with self._call():
            self._accumulator.call += 1
            self._weights.refresh()
            self._accumulator.adopt(loss)
            return self._update(self._collect)

    @never_compiled
    def after_step(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn(*args)` with the values that the tensors have now: at once, or if deferred, without a stall."""
        check_callable("fn", fn)
        if self.after_step_closure:
            self._defer(fn, args)
        else:
            fn(*args)

    @never_compiled
    def flush(self) -> StepResult | None:
        """End a short window with an update, if one is open, and run all deferred work."""
        self._accumulator.check_intact()
        self._reducer.check_update()
        with PlainModes(self._device):
            self._catch_up()
        result = None
        with self._call():
            self._weights.refresh()
            if self._accumulator.window.count:
                result = self._update(self._collect)
        with PlainModes(self._device):
            self._catch_up()
            self._reducer.reshard()
            self._inspector.check_model()
        self._deferred.run()
        self._monitor.raise_if_stuck()
        return result

    @never_compiled
    def reset(self) -> None:
        """Drop the gradients and the open window, and any inf or NaN that it left in BatchNorm's statistics."""
        with self._closing_window(), PlainModes(self._device):
            if self.skip_nonfinite:
                self._stats.repair(self._to_scalar, skipped=False, keep=False)

    def report(self) -> Report:
        """What this object has done so far. This may wait for the device."""
        with PlainModes(self._device):
            self._settle()
        return self._monitor.report()

    def autocast(self) -> AbstractContextManager[Any]:
        """The context for the forward pass."""
        self._stats.before_forward()
        return autocast(str(self.precision), self._device)

    def no_sync(self) -> AbstractContextManager[None]:
        """Around the forward pass of a micro-batch that goes in with `accumulate=True`, spares DDP a reduction."""
        return self._reducer.no_sync()

    def sync_weights(self) -> None:
        """Carry an edit that was made through the optimizer, such as schedule-free's `eval()`, to the model."""
        with PlainModes(self._device):
            self._reducer.reshard()
            self._merge_model_writes(keep_edits=True)
            write_to_model(self._weights.masters)
        torch.clear_autocast_cache()

    def get_average_lr(self) -> float:
        """The mean over the parameter groups that have a learning rate."""
        return float(mean_rate(self._optimizers))

    @property
    def num_updates(self) -> int:
        """The count of real updates. On CUDA and XLA it can trail by one until `flush` or `state_dict`."""
        return self._followers.num_updates

    @num_updates.setter
    def num_updates(self, count: int) -> None:
        check_count("num_updates", count, least=0)
        self._check_closed("Assigning num_updates")
        with PlainModes(self._device):
            self._catch_up()
            self._followers.set_count(int(count), self.scheduler)

    def state_dict(self) -> dict[str, Any]:
        """All that a bit-identical resume needs, but for the model. Like torch's, it shares large tensors."""
        self._accumulator.check_intact()
        with PlainModes(self._device):
            return save(self._parts(), several=isinstance(self.optimizer, list | tuple))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, *, num_updates: int | None = None) -> None:
        """Load an updater's state, an optimizer's, or a timm checkpoint: all of it, or on ValueError none.

        With `strict=False`, a scheduler, EMA or transform that only one side has is a warning and no error.
        """
        with PlainModes(self._device):
            load(self._parts(), state, strict, num_updates)
        self._accumulator.prepare(self.accum_steps)

    # Building.

    def __post_init__(self) -> None:
        if self.clip_fn is not None and self.clip_value is None:
            raise ValueError(f"clip_fn={brief(self.clip_fn)} needs a threshold. Pass clip_value too.")
        module, optimizers = check_pair(self.model, self.optimizer)
        self._optimizers, self._device = optimizers, compute_devices(module, optimizers)[0]
        self.precision = resolve_precision(self.precision, module, optimizers)
        if self.after_step_closure is None:
            self.after_step_closure = self._defers
        self.scaler = LossScaler(**self.scaler_kwargs or {}) if self._scales else None
        self._warner = warner = Warner()
        self._weights = weights = Weights(
            module, optimizers, warner, masters=self.master_weights is not False, state_bits=self.state_bits
        )
        weights.expects_float16 = self._scales or uses_float16(self.precision, module, optimizers)
        if callable(self.clip_fn) or need_gradients(self.transforms):
            weights.check_gradients_can_be_shown()
        if module is not self.model:
            check_ema_covers(self.ema, module)
        if self.fuse == "kernels":
            require_kernels(weights, self._kernels())
        self._reducer = self._find_reducer()
        self._reducer.check_optimizers(optimizers, warner)
        if self.pipeline_group is not None:
            self._reducer.ranks.stages = Ranks([self.pipeline_group], self._device)
        warn_if_idle(self.scheduler, optimizers)
        self._wants_closure = [type(each).__name__ for each in optimizers if needs_closure(each)]
        self._stats, self._inspector = RunningStats(module), Inspector(weights, warner)
        self._monitor = Monitor(weights, self._reducer.ranks, warner)
        self._followers, self._deferred = Followers(self._monitor), DeferredCalls()
        self._last_steps: list[str] = []
        self._accumulator = Accumulator(weights, self._reducer, self._device, warner)
        # Last, because these are the first to change anything of the user's.
        weights.refresh()
        self._accumulator.prepare(self.accum_steps)
        if self.master_weights is None:
            self._inspector.check_masters()

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_accumulator" in vars(self) and not name.startswith("_")
        if built and name in FIXED:
            raise AttributeError(f"{name} cannot change once the updater is built. Build a new updater.")
        if built and not hasattr(self, name):
            warn_of_near_miss(name, ["num_updates", *(field.name for field in fields(Updater))])
        if built and name == "ema" and self._weights.model is not self.model:
            check_ema_covers(checked(name, value, self._scales), self._weights.model)
        if built and name == "scaler" and value is not None:
            checked("skip_nonfinite", self.skip_nonfinite, scales=True)
        super().__setattr__(name, checked(name, value, self._scales or vars(self).get("scaler") is not None))
        if built and name == "accum_steps":
            self._accumulator.prepare(value)
        elif built and name == "scheduler":
            warn_if_idle(value, self._optimizers)
        elif built and name == "fuse":
            self._last_steps = []

    def __repr__(self) -> str:
        steps = self._last_steps or self._foresee_steps()
        return (
            f"{type(self).__name__}({type(self._weights.model).__name__ if self.model is not None else None}, "
            f"{'+'.join(type(each).__name__ for each in self._optimizers)}, precision={self.precision!r}, "
            f"clip_value={self.clip_value}, accum_steps={self.accum_steps}, step={'+'.join(steps)!r})"
        )

    # The stages, in their order.

    def _check_plain_optimizers(self) -> None:
        if self._wants_closure:
            raise TypeError(
                f"optimizer={self._wants_closure[0]} evaluates the loss itself. Call apply_closure(closure), where "
                "closure() returns the loss."
            )

    def _check_closed(self, action: str) -> None:
        if self._accumulator.window.count:
            raise RuntimeError(f"{action} cannot join an open window. Call flush() or reset() first.")

    def _ends_window(self, accumulate: bool | None) -> bool:
        return self._accumulator.window.count + 1 >= self.accum_steps if accumulate is None else not accumulate

    @contextmanager
    def _call(self) -> Iterator[None]:
        self._begin_call()
        with PlainModes(self._device):
            yield
        # A rank that reports or saves learns of an error early. All ranks know of it once they have updated.
        stuck = self._monitor.stuck is not None and not self._accumulator.window.count
        self._end_call()
        if stuck:
            self._monitor.raise_if_stuck()

    def _backward(self, loss: Tensor, weight: Scalar | None, options: dict[str, Any], steps: int, ends: bool) -> None:
        self._weights.refresh()
        if not self._accumulator.window.count:
            weighted = weight is not None
            mean = self.reduction == "mean" if self.reduction else weighted or steps > 1
            scale = self.scaler.current() if self.scaler else 1.0
            self._accumulator.open(mean=mean, steps=steps, scale=scale, weighted=weighted)
        if self.create_graph or any(map(is_second_order, self._optimizers)):
            options = {"create_graph": True, **options}
        self._accumulator.add(loss, weight, options, self._meter(), ends=ends, reads_half=self._reads_half_gradients())

    def _evaluate(self, closure: Callable[[], Tensor]) -> Update:
        """One evaluation for `apply_closure`: a window of one micro-batch."""
        self._accumulator.reset()
        self._accumulator.prepare(1)
        torch.clear_autocast_cache()
        with torch.enable_grad():
            loss = check_loss(closure())
        self._backward(loss, None, {}, steps=1, ends=True)
        update = self._collect(pool_loss=True)
        self._cut_graph()
        return update

    def _collect(self, pool_loss: bool = False) -> Update:
        clips = self.clip_value is not None
        self._accumulator.bystanders.check(self._scales or self._accumulator.window.mean or clips)
        self._merge_model_writes()
        measured = self.skip_nonfinite or clips or bool(self.transforms)
        update = self._accumulator.collect(self._meter(), self.norm_type, measured=measured, pool_loss=pool_loss)
        self._check_finite(update)
        return update

    def _check_finite(self, update: Update) -> None:
        update.checks_finite = self.skip_nonfinite
        if self.skip_nonfinite and update.norm is not None:
            update.skip_if(nonfinite(update.norm), nonfinite=True)

    def _transform(self, update: Update) -> None:
        if self.transforms:
            with phase("transforms"):
                run_transforms(self.transforms, update, self._weights, self._reducer.ranks)
                self._check_finite(update)

    def _clip(self, update: Update) -> None:
        if self.clip_value is not None:
            with phase("clip"):
                chosen = self.clip_params_fn() if self.clip_params_fn else None
                clip(update, self.clip_fn or "norm", self.clip_value, chosen, self._weights, self._reducer.ranks)

    def _step(self, update: Update, given: Stepper | None, watch: Watch | None) -> Stepped:
        rate = mean_rate(self._optimizers)
        ema = self._followers.next_ema_step(self.ema, self._weights)
        if update.skip is True:
            return rate, ema, None
        update.grads.release()
        if update.grads.shown:  # The user's code may have added a parameter group.
            self._weights.refresh()
        steppers = [given] if given else [self._stepper(each) for each in self._optimizers]
        self._last_steps[:] = [each.name for each in steppers]
        if isinstance(ema, TimmEmaStep) and not any(each.runs_user_code for each in steppers):
            for each in steppers:
                if isinstance(each, KernelStepper):
                    ema.leave_to_kernel(each.take_averages(ema.averages(), ema.rate))
        error = take_step(update, steppers, watch.parts if watch else all_at_once)
        if not update.grads.shown and (self._accumulator.window.count > 1 or not self._reads_half_gradients()):
            self._weights.keep_gradient_memory()
        return rate, ema, error

    def _finish(self, update: Update, ema: EmaStep | None, details: Details) -> StepResult:
        torch.clear_autocast_cache()  # A caller's autocast block would go on with casts of the old weights.
        verdict = update.verdict()
        if self.skip_nonfinite and self._stats:
            # An overflow of the loss scale is no fault of the batch.
            suspect = verdict.skipped
            if self._scales:
                suspect = suspect & (negate(verdict.nonfinite) | nonfinite(verdict.loss))
            self._stats.repair(self._to_scalar, suspect)
        norm = None if update.first_norm is None else update.grads.reported(update.first_norm)
        skipped = as_tensor(update.skip, self._device, torch.bool)
        bad = skipped if update.nonfinite is update.skip else as_tensor(update.nonfinite, self._device, torch.bool)
        result = self._result(update.loss, update.loss_scale, norm, skipped, bad, details=details)
        evidence = Evidence(self._accumulator.call, update.history, update.grads.norms, update.culprit)
        scheduler = SchedulerStep(self.scheduler, self._optimizers)
        self._hand_over(verdict, Pending(Later(verdict), evidence, scheduler, ema, self.max_skips))
        return result

    @contextmanager
    def _closing_window(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._accumulator.reset()
            self._accumulator.prepare(self.accum_steps)

    def _settle(self) -> None:
        """Read the last update's verdict, count that update, and step the schedulers."""
        self._followers.settle(self.scheduler, self.scaler)

    def _catch_up(self) -> None:
        """Settle, and move the EMA too."""
        self._settle()
        ema, self._followers.owed_ema = self._followers.owed_ema, None
        if ema is not None:
            self._reducer.reshard()
            ema.take(self._statistics_for_ema())

    def _meter(self) -> Meter:
        return Meter(self._device, self._to_scalar, self._measure)

    def _kernels(self) -> Found:
        found = self._find_kernels() if self.fuse in (True, "kernels") else Found(None, "fuse rules them out")
        if found.broken and self.fuse is True:
            self._warner.once(
                "kernels", f"The updater takes a slower step than its kernels, as {found.reason}. Please report this."
            )
        return found

    def _reads_half_gradients(self) -> bool:
        return self.state_bits == 8 or self._kernels().kernels is not None

    def _parts(self) -> Parts:
        self._catch_up()
        self._weights.refresh()
        self._inspector.check_state_keys()
        return Parts(
            self._accumulator, self._followers, self._stats, self.scaler, self.scheduler, self.transforms, self.ema
        )

    # Hooks: what an eager device does.

    def _to_scalar(self, value: Scalar) -> Scalar:
        """The host reads each number as soon as there is one."""
        return read(value)

    def _measure(self, tensors: list[Tensor], order: float) -> Norms:
        each = kernel_norms(self._kernels().kernels, tensors, order) if tensors[0].is_cpu else None
        return measure_now(tensors, order) if each is None else Norms(each.tolist()[-1], each)

    def _check_weight(self, weight: Scalar) -> Scalar:
        return read_weight(weight)

    def _find_reducer(self) -> Reducer:
        return find_reducer(self._weights.model, self._optimizers, self._device)

    def _find_kernels(self) -> Found:
        return native_kernels(self._device)

    def _steps_ahead(self) -> bool:
        """Whether `_step` settles the last update itself, later than at the start of this one."""
        return False

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        return choose_stepper(optimizer, self._weights, self.fuse, self._kernels(), self._device)

    def _foresee_steps(self) -> list[str]:
        return foresee(self._weights, self.fuse, self._kernels(), self._device)

    def _merge_model_writes(self, keep_edits: bool = False) -> None:
        for slot in self._weights.masters:
            slot.merge_model_write(keep_edits)

    def _hand_over(self, verdict: Verdict, pending: Pending) -> None:
        """Pass an update to its followers. Its verdict is known, so the scale, count, scheduler and EMA move now."""
        if self.scaler is not None:
            self.scaler.follow(verdict)
        self._followers.pending = pending
        self._catch_up()

    def _statistics_for_ema(self) -> dict[int, Tensor]:
        """Stand-ins for BatchNorm's buffers."""
        return {}

    def _result(
        self, loss: Tensor, scale: Scalar, *at_update: Tensor | None, details: Details | None = None
    ) -> StepResult:
        result = StepResult(not at_update, loss, as_tensor(scale, self._device, torch.float32, copy=True), *at_update)
        return result if details is None else with_details(result, details)

    def _defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._deferred.add(self._stats.as_of_now(fn), KeptOnDevice(args))

    def _begin_call(self) -> None:
        self._deferred.run()

    def _end_call(self) -> None:
        """Runs when a call's gradients and snapshots are gone."""

    def _cut_graph(self) -> None:
        """Launch the work that a lazy device has recorded."""


@dataclass(eq=False, repr=False)
class UpdaterWithScaler(Updater):
    """An `Updater` that scales the loss, so that small float16 gradients do not underflow."""

    _scales: ClassVar[bool] = True
