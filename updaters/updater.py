"""The fields, the public methods, and the one pipeline that every class runs. Start at `Updater._update`."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._base.checks import brief, check_callable, check_count, check_flag
from ._base.contexts import never_compiled, no_grad_no_autocast, phase
from ._base.optimizers import is_second_order, mean_rate, needs_closure
from ._base.outcome import Later, Outcome
from ._base.scalars import Scalar
from ._base.signals import hold_signals
from ._base.warnings import Warner
from ._checkpoint.folder.team import Team
from ._checkpoint.load import load
from ._checkpoint.parts import Parts
from ._checkpoint.save import save
from ._gradients.accumulator import Accumulator
from ._gradients.backend import Backend
from ._gradients.clipping import ClipFn, clip
from ._gradients.scaled import ScaledGradients
from ._gradients.transforming import need_gradients, run_transforms
from ._gradients.update import Update
from ._gradients.window import check_loss, check_reported_loss, check_sample_weight
from ._health.inspection import Inspector
from ._health.monitor import Evidence, Monitor
from ._health.replicas import ReplicaCheck
from ._health.watch import Watch
from ._kernels.loader import KernelLookup, native_kernels
from ._options.fields import checked, needs_assigning
from ._options.precision import Precision, autocast, resolve_precision, uses_float16, with_current_autocast
from ._post_step.deferred import DeferredCalls, KeptOnDevice
from ._post_step.ema import Ema, EmaPlanner, EmaStep, check_ema_covers
from ._post_step.post_step import Pending, PostStep
from ._post_step.schedulers import Schedulers, SchedulerStep, warn_if_idle
from ._ranks.find import find_reducer
from ._ranks.ranks import Ranks
from ._ranks.reducer import Reducer
from ._ranks.shardable import find_owners
from ._ranks.sharing import Sharing
from ._step.averages import Averages
from ._step.closure import ClosureStepper
from ._step.plan import NO_AVERAGES, StepOptions
from ._step.planner import Planner
from ._step.stepper import Stepper
from ._step.take import skip_if_too_large, take_step
from ._weights.batchnorm import RunningStats
from ._weights.data_writes import DataWriteCheck
from ._weights.masters import merge_model_writes, sync_masters
from ._weights.model import check_pair, check_still_on_meta, compute_devices
from ._weights.owners import PARTIAL_STATE
from ._weights.parameters import Parameters, storage_classes
from ._weights.storage import Storage
from ._weights.transfer import Import, edit_weights, export_weights, temporary_weights
from .averages import Average
from .progress import Report
from .result import StepResult
from .scaler import LossScaler
from .transforms import Transform

R = TypeVar("R", bound=StepResult | None)

_CLOSED = "This updater is closed. Build a new one, which can take over the same model and optimizer."
_HALF_LOADED = "A load failed halfway, so the run is part old and part new. Load a checkpoint before you go on."
_AVERAGED = "The model holds an average. Leave averaged() first. To export one, then pass average= to export_weights."


@dataclass(eq=False, repr=False)
class Updater:
    """Does everything between a loss and the next forward pass, on the CPU or any other eager device.

    >>> model = torch.nn.Linear(2, 1)
    >>> updater = Updater(model, torch.optim.SGD(model.parameters(), lr=0.1), accum_steps=2)
    >>> [updater.apply(model(torch.ones(2)).sum()).accumulated for _ in range(2)]
    [True, False]
    """

    model: nn.Module | Any  # Not a closer type, with which a type checker would refuse `updater.model(inputs)`.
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
    fuse: bool | str = True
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
    """With 8, the moments of SGD, Adam, AdamW and Muon take 8 bits each, and so does what stands for a master."""
    pipeline_group: "torch.distributed.ProcessGroup | None" = None
    """The other stages of a pipeline, which share the norm and skip together."""
    averages: Sequence[Average] = ()
    """Moving averages of the precise weights, with no second model. See `averaged` and `export_weights`."""
    process_group: "torch.distributed.ProcessGroup | None" = None
    """For a model that has no wrapper: the ranks that start from the same weights, and average their gradients."""
    shard_state: bool | str = False
    """With DDP or `process_group`, one rank alone keeps each tensor's state. "force" takes any optimizer."""

    _scales: ClassVar[bool] = False
    _runs_ahead: ClassVar[bool] = False
    """Whether the host runs ahead of the device, so that reading a result of this update would make it wait."""

    # The pipeline.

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
        self._refuse_closure_optimizers()
        loss = check_loss(loss)
        weight = None if weight is None else check_sample_weight(weight, self._device, self._runs_ahead)
        self._accumulator.check_call(weight is not None, self.reduction, backward_kwargs)
        self._reducer.check_backward(weight is not None, self._accumulator.ends_window(accumulate))

        def micro_batch() -> StepResult:
            self._accumulator.call += 1
            ends_window = self._accumulator.ends_window(accumulate)
            self._backward(loss, weight, backward_kwargs, ends_window)
            return self._update() if ends_window else self._accumulator.window.result(loss)

        return self._call(micro_batch)

    def _update(self, closure: ClosureStepper | None = None) -> StepResult:
        """The whole update. The window is closed however it ends."""
        try:
            self._finish_previous_update()
            update = closure.first_evaluation() if closure else self._collect()
            watch = self._inspect(update)
            self._transform(update)
            self._clip(update)
            with phase("step"):
                steppers, ema = self._plan(update, closure)
                self._step(update, steppers, watch)
            self._share(update)
            with phase("finish"):
                return self._finish(update, ema, watch)
        finally:
            self._planner.release()
            self._accumulator.reset()

    # Building, and the other public methods.

    def __post_init__(self) -> None:
        if self.clip_fn is not None and self.clip_value is None:
            raise ValueError(f"clip_fn={brief(self.clip_fn)} needs a threshold. Pass clip_value too.")
        module, optimizers = check_pair(self.model, self.optimizer)
        self._optimizers, self._device = optimizers, compute_devices(module, optimizers)[0]
        self.precision = resolve_precision(self.precision, module, optimizers)
        if self.after_step_closure is None:
            self.after_step_closure = self._runs_ahead
        self.scaler = LossScaler(**self.scaler_kwargs or {}) if self._scales else None
        self._warner = warner = Warner()
        classes = storage_classes(self.master_weights, self.state_bits)
        exposed = callable(self.clip_fn) or need_gradients(self.transforms)
        self._parameters = parameters = Parameters(module, optimizers, classes, warner, exposed)
        parameters.expects_float16 = self._scales or uses_float16(self.precision, module, optimizers)
        if module is not self.model:
            check_ema_covers(self.ema, module)
        self._planner, self._ema_planner = Planner(parameters), EmaPlanner(parameters)
        self._averages = Averages(self.averages, parameters)
        self._refusal: str | None = None
        if self.fuse == "kernels":
            self._planner.require_kernels(self._step_options(None))
        self._reducer = self._find_reducer()
        self._reducer.check_optimizers(optimizers, warner)
        self._ranks = self._reducer.ranks
        if self.pipeline_group is not None:
            self._ranks.stages = Ranks([self.pipeline_group], self._device)
        parameters.owners = find_owners(self.shard_state, module, optimizers, self._reducer)
        self._sharing = Sharing(parameters, self._reducer.group, self._device, forced=self.shard_state == "force")
        self._replicas = ReplicaCheck(parameters, self._reducer, self._device, warner)
        warn_if_idle(self.scheduler, optimizers)
        self._wants_closure = [type(each).__name__ for each in optimizers if needs_closure(each)]
        self._inspector = Inspector(parameters, warner)
        self._monitor, self._deferred = Monitor(parameters, self._ranks, warner), DeferredCalls()
        self._post_step = PostStep(self._monitor, self._reducer, self._device, self.scheduler)
        self._data_writes, self._idle_clip_fn = DataWriteCheck(parameters, warner), False
        self._accumulator = Accumulator(parameters, self._reducer, self._device, warner)
        # Last, because these are the first to change anything of the user's.
        self._reducer.start(parameters, self.ema)
        self._stats = RunningStats(module)
        parameters.refresh()
        self._accumulator.set_steps(self.accum_steps)
        self._data_writes.remember()
        self._built_on_meta = self._device.type == "meta" or any(x.optimizer_param.is_meta for x in parameters.masters)
        if self.master_weights is None:
            self._inspector.check_masters()

    @never_compiled
    def apply_closure(self, closure: Callable[[], Tensor]) -> StepResult:
        """Update with an optimizer that evaluates the loss itself. `closure()` only returns the loss."""
        check_callable("closure", closure)
        if len(self._optimizers) > 1:
            raise ValueError("apply_closure steps one optimizer, and this updater has several. Use apply.")
        if self._parameters.needs_kernels:
            raise ValueError("apply_closure calls the optimizer's own step, which cannot read 8-bit state. Use apply.")
        if self._parameters.owners:
            raise ValueError("apply_closure evaluates the model within a step, which shard_state rules out. Use apply.")
        self._accumulator.check_closed("apply_closure")
        self._reducer.check_backward(weighted=False, ends=True)
        evaluate = partial(self._evaluate, with_current_autocast(closure, self._device))

        def update() -> StepResult:
            self._accumulator.call += 1
            self._post_step.finish()
            with self._accumulator.single_batches():
                return self._update(ClosureStepper(self._parameters, evaluate, self._clip, self._ranks, self.scaler))

        return self._call(update)

    @never_compiled
    def apply_gradients(self, loss: Tensor | None = None) -> StepResult:
        """Update from the gradients that are already in `.grad`, and divide them by nothing. `loss` is reported."""
        if self.scaler is not None:
            raise RuntimeError(
                "apply_gradients cannot go with a loss scaler, since the updater did not scale these gradients. Use "
                "bfloat16 or float32, or pass loss_scale=False to create_updater."
            )
        self._refuse_closure_optimizers()
        self._accumulator.check_closed("apply_gradients")
        reported = None if loss is None else check_reported_loss(loss)
        self._reducer.adopt()

        def update() -> StepResult:
            self._accumulator.adopt(reported)
            return self._update()

        return self._call(update)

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
        if self._refusal == _CLOSED:
            return self._deferred.run()  # type: ignore[func-returns-value]
        self._accumulator.check_intact()
        self._reducer.check_update()
        self._post_step.finish()

        def update() -> StepResult | None:
            self._parameters.refresh()
            return self._update() if self._accumulator.window.count else None

        result = self._call(update)
        self._post_step.finish()
        self._reducer.reshard()
        self._inspector.check_model()
        self._deferred.run()
        self._monitor.raise_if_stuck()
        return result

    @never_compiled
    def reset(self) -> None:
        """Drop the gradients and the open window, and any inf or NaN that it left in BatchNorm's statistics."""
        with self._changing_state():
            self._accumulator.reset()
            if self.skip_nonfinite:
                self._stats.repair(self._backend().to_scalar, skipped=False, keep=False)

    def report(self) -> Report:
        """What this object has done so far. This may wait for the device."""
        self._post_step.apply_outcome()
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
        with self._on_weights():
            sync_masters(self._parameters.masters)
            self._sharing.send_weights()

    def export_weights(
        self, dtype: torch.dtype | None = None, *, average: int | None = None, rank0_only: bool = False
    ) -> dict[str, Any]:
        """A copy of the unwrapped model's `state_dict()`, whole and on the CPU, with all the digits that are kept.

        Trained half weights come as float32, unless a `dtype` is given. `average=0` gives that average in their place.
        """
        check_flag("rank0_only", rank0_only)
        with self._on_weights():
            averages = {} if average is None else self._average(average)
            keep = not rank0_only or self._ranks.is_first()
            return export_weights(self._parameters, dtype, averages, keep, self._sharing.fetch)

    def import_weights(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        """The reverse: all of `state`, or on an error none. It returns the keys that one side lacks, as torch does."""
        check_flag("strict", strict)
        self._accumulator.check_closed("import_weights")
        with self._on_weights():
            self._post_step.finish()
            collective = self._parameters.sharded or self._parameters.owners is not None
            with self._ranks.failing_together(collective, "import_weights"):
                loading = Import(self._parameters, state, strict)
            loading.commit()
            self._sharing.send_weights()
            self._stats.note_load()
        self._end_call(None)
        return loading.unmatched

    @never_compiled
    def edit_weights(self, fn: Callable[[str, Tensor], object]) -> None:
        """Call `fn(name, weight)` with each trained weight's precise value. What it leaves there is the new weight."""
        check_callable("fn", fn)
        self._accumulator.check_closed("edit_weights")
        with self._on_weights():
            try:
                edit_weights(self._parameters, fn)
            finally:
                self._sharing.send_weights()

    @contextmanager
    def averaged(self, index: int = 0) -> Iterator[None]:
        """In this block the model holds an average, for evaluation. Training then goes on as if it never had."""
        self._check_usable()
        self._post_step.finish()
        self._deferred.run()
        with self._on_weights():
            average = self._average(index)
        with ExitStack() as stack:
            stack.callback(self._end_call, None)
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(temporary_weights(self._parameters, average, self._device, self._sharing.send_weights))
            stack.enter_context(self._reducer.evaluation())
            stack.callback(self._reducer.reshard)
            stack.enter_context(self._refusing(_AVERAGED))
            yield

    def close(self) -> None:
        """Flush, and give the optimizer back as plain torch would have it. Extra digits and averages are dropped."""
        self.flush()
        if self._refusal != _CLOSED:
            with self._on_weights():
                self._parameters.detach()
                self._sharing.gather_state()
                self._reducer.close()
                self._averages.load([])
                self._planner.plans, self._ema_planner = [], EmaPlanner(self._parameters)
                self._stats, self._refusal = RunningStats(nn.Module()), _CLOSED
            self._end_call(None)

    def get_average_lr(self) -> float:
        """The mean over the parameter groups that have a learning rate."""
        return float(mean_rate(self._optimizers))

    @property
    def num_updates(self) -> int:
        """The count of real updates. On CUDA and XLA it can trail by one until `flush` or `state_dict`."""
        return self._post_step.num_updates

    @num_updates.setter
    def num_updates(self, count: int) -> None:
        check_count("num_updates", count, least=0)
        self._check_usable()
        self._accumulator.check_closed("Assigning num_updates")
        self._post_step.finish()
        self._averages.recount(self.num_updates, int(count))
        self._post_step.set_count(int(count))

    @property
    def step_names(self) -> tuple[str, ...]:
        """For each optimizer, the step that it took last, or is expected to take: "kernels", "torch" or "plain"."""
        if self._refusal == _CLOSED:
            return ("plain",) * len(self._optimizers)
        if not self._planner.plans and not self._parameters.owners:  # One rank alone must not deal out new tensors.
            self._parameters.refresh()
        return tuple(plan.last.name for plan in self._planner.plans or self._planner.expected(self._step_options(None)))

    @never_compiled
    def save(self, folder: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write the whole run to a folder, with the model and the caller's `extra`. Every rank must call it."""
        from ._checkpoint.folder.save import save_folder

        with self._on_weights():
            save_folder(self._parts(), Team(self._ranks, self._device), folder, extra)

    @never_compiled
    def load(self, folder: str | os.PathLike[str], strict: bool = True) -> Any:
        """Resume from what `save` wrote, also on other ranks or with other wrappers, and return the `extra`.

        With `strict=False`, a weight, scheduler, EMA, average or transform that only one side has is a warning.
        """
        from ._checkpoint.folder.load import load_folder

        def refuse(halfway: bool) -> None:
            self._refusal = _HALF_LOADED if halfway else None

        with self._loading():
            self._reducer.reshard()
            return load_folder(self._parts(), Team(self._ranks, self._device), folder, strict, refuse)

    def state_dict(self) -> dict[str, Any]:
        """All that a bit-identical resume needs, but for the model. Like torch's, it shares large tensors."""
        self._accumulator.check_intact()
        with self._changing_state():
            if self._parameters.owners:
                raise RuntimeError(PARTIAL_STATE)
            return save(self._parts(), several=isinstance(self.optimizer, list | tuple))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, *, num_updates: int | None = None) -> None:
        """Load an updater's state, an optimizer's, or a timm checkpoint: all of it, or on ValueError none.

        With `strict=False`, a scheduler, EMA or transform that only one side has is a warning and no error.
        """
        with self._loading():
            load(self._parts(), state, strict, num_updates)
            self._refusal = None

    # The stages, in their order. A subclass overrides those in which its device differs.

    def _call(self, work: Callable[[], R]) -> R:
        """What surrounds each public method that may update."""
        self._check_usable()
        if self._built_on_meta:
            check_still_on_meta(self._parameters.model)
        self._begin_call()
        with self._changing_state():
            result = work()
        # A rank that reports or saves learns of an error early. All ranks know of it once they have updated.
        stuck = self._monitor.stuck is not None and not self._accumulator.window.count
        self._end_call(result)
        if stuck:
            self._monitor.raise_if_stuck()
        return result

    def _begin_call(self) -> None:
        self._deferred.run()

    def _backward(self, loss: Tensor, weight: Scalar | None, options: dict[str, Any], ends_window: bool) -> None:
        self._parameters.refresh()
        if self._idle_clip_fn:
            self._warner.once("idle clip", f"clip_fn={brief(self.clip_fn)} has no effect until you assign clip_value.")
        if not self._accumulator.window.count:
            self._accumulator.open(self.reduction, self.scaler.current() if self.scaler else 1.0, weight is not None)
        if self.create_graph or any(map(is_second_order, self._optimizers)):
            options = {"create_graph": True, **options}
        self._accumulator.add(loss, weight, options, self._backend(), ends_window)

    def _evaluate(self, closure: Callable[[], Tensor]) -> Update:
        """One evaluation for `apply_closure`: a window of one micro-batch."""
        self._accumulator.reset()
        torch.clear_autocast_cache()
        with torch.enable_grad():
            loss = check_loss(closure())
        self._backward(loss, None, {}, ends_window=True)
        return self._collect(pool_loss=True)

    def _finish_previous_update(self) -> None:
        self._post_step.finish()  # Its scheduler and EMA come before this update.

    def _collect(self, pool_loss: bool = False) -> Update:
        """Reduce the window's gradients over the ranks, measure them, and check them for inf and NaN."""
        accumulator, backend, clips = self._accumulator, self._backend(), self.clip_value is not None
        accumulator.hook_check.check(self._scales or accumulator.window.mean or clips)
        merge_model_writes(self._parameters.masters)
        if found := self._data_writes.compare():
            self._defer(self._data_writes.warn, found)
        accumulator.reduce(backend)
        untouched = not (pool_loss or accumulator.in_graph or self._changes_gradients())
        known = self._planner.checked_gradients() if untouched and backend.measures_in_float64 else None
        grads = ScaledGradients(self._parameters.storages, backend, known)
        measured = self.skip_nonfinite or clips or bool(self.transforms)
        return accumulator.close(grads, self.norm_type, measured, self.skip_nonfinite, pool_loss)

    def _inspect(self, update: Update) -> Watch | None:
        if self._replicas.is_due():
            checksums = self._replicas.gather()
            if self._runs_ahead:
                self._defer(self._replicas.warn, checksums)
            else:
                self._replicas.warn(*checksums)
        return self._inspector.inspect(update.grads, self.watch_every)

    def _transform(self, update: Update) -> None:
        if self.transforms:
            with phase("transforms"):
                run_transforms(self.transforms, update, self._parameters, self._ranks, self.num_updates)

    def _clip(self, update: Update) -> None:
        if self.clip_value is not None:
            with phase("clip"):
                chosen = self.clip_params_fn() if self.clip_params_fn else None
                clip(update, self.clip_fn or "norm", self.clip_value, chosen, self._parameters, self._ranks)

    def _plan(self, update: Update, closure: ClosureStepper | None) -> tuple[list[Stepper], EmaStep | None]:
        """A stepper for each optimizer, and the EMA's step. An update that is known to be skipped needs neither."""
        if update.skip is True:
            return [], None
        update.grads.release()
        if update.grads.exposed:  # The user's code may have added a parameter group, or written to the model.
            self._parameters.refresh()
            merge_model_writes(self._parameters.masters)
        self._sharing.before_step()
        ema = self._ema_planner.next_step(self.ema)
        self._averages.prepare(self.num_updates)
        steppers: list[Stepper] = [closure] if closure else self._choose_steppers(ema)
        if in_kernel := self._averages or ema:  # The kernels' pass has room for one average.
            in_kernel.share_with(steppers, self.num_updates + 1)
        skip_if_too_large(update, steppers, sharded=self._parameters.owners is not None)
        return steppers, ema

    def _choose_steppers(self, ema: EmaStep | None) -> list[Stepper]:
        return self._planner.steppers(self._step_options(ema))

    def _step(self, update: Update, steppers: list[Stepper], watch: Watch | None) -> None:
        update.rate = mean_rate(self._optimizers)
        with self._inspector.around_step(update, steppers, self._ranks):
            take_step(update, steppers, self._planner, watch.parts if watch else None)
        if not update.grads.exposed:
            self._accumulator.keep_sums(update.grads.backend)

    def _share(self, update: Update) -> None:
        """With `shard_state`, the owners send their new weights. A host that runs ahead cannot wait to see a skip."""
        if self._parameters.owners and update.skip is not True:
            with phase("share"):
                self._sharing.send_weights(self._parameters.trained)

    def _finish(self, update: Update, ema: EmaStep | None, watch: Watch | None) -> StepResult:
        torch.clear_autocast_cache()  # A caller's autocast block would go on with casts of the old weights.
        self._averages.move(self.num_updates + 1, update.skip)
        self._data_writes.remember()
        outcome = update.outcome()
        if self.skip_nonfinite and self._stats:
            self._stats.repair(update.grads.backend.to_scalar, outcome.blames_the_batch(self._scales))
        result = update.result(watch.figures(self._ranks) if watch else ())
        evidence = Evidence(self._accumulator.call, update.history, update.grads.norms, update.culprit, update.vetoes)
        scheduler = SchedulerStep(self.scheduler, self._optimizers)
        self._queue_post_step(outcome, Pending(Later(outcome), evidence, scheduler, ema, self.scaler, self.max_skips))
        if update.error is not None:
            raise update.error
        return result

    def _queue_post_step(self, outcome: Outcome, pending: Pending) -> None:
        """The outcome is known, so the scale, the count, the scheduler and the EMA move now."""
        if self.scaler is not None:
            self.scaler.follow(outcome)
        self._post_step.pending = pending
        self._post_step.finish()

    def _end_call(self, result: StepResult | None) -> None:
        """Runs when a call's gradients and snapshots are gone."""

    def _defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._deferred.add(self._stats.as_of_now(fn), KeptOnDevice(args))

    # Assigning and copying, and what the stages are given.

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_accumulator" in vars(self) and not name.startswith("_")
        if built and not needs_assigning(self, name, value):
            return
        value = checked(self, name, value)
        if built and name == "ema" and self._parameters.model is not self.model:
            check_ema_covers(value, self._parameters.model)
        super().__setattr__(name, value)
        if built and name == "accum_steps" and self._refusal != _CLOSED:
            self._accumulator.set_steps(value)
        elif built and name == "scheduler":
            self._post_step.schedulers = value
            warn_if_idle(value, self._optimizers)
        elif built and name == "fuse":
            self._planner.plans = []
        elif built and name in ("clip_fn", "clip_value"):  # A threshold of None alone is the way to turn a clip off.
            self._idle_clip_fn = name == "clip_fn" and value is not None and self.clip_value is None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Updater":
        """An optimizer has one updater. So whoever copies a dataclass and keeps its fields gets this one back."""
        if memo.get(id(self.optimizer)) is self.optimizer:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({type(self._parameters.model).__name__ if self.model is not None else None}, "
            f"{'+'.join(type(each).__name__ for each in self._optimizers)}, precision={self.precision!r}, "
            f"clip_value={self.clip_value}, accum_steps={self.accum_steps}, step={'+'.join(self.step_names)!r})"
        )

    @contextmanager
    def _changing_state(self) -> Iterator[None]:
        """Ctrl-C and a handler that saves the run wait for the end of this block, in which autograd is off."""
        self._check_usable()
        with hold_signals(), no_grad_no_autocast(self._device):
            yield

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """The same for a load, which may follow one that failed."""
        if self._refusal != _HALF_LOADED:
            self._check_usable()
        with hold_signals(), no_grad_no_autocast(self._device):
            self._post_step.finish()
            before = self.num_updates
            yield
            self._averages.recount(before, self.num_updates)

    @contextmanager
    def _on_weights(self) -> Iterator[None]:
        """For a public method that reads or writes the weights."""
        with self._changing_state():
            self._reducer.reshard()
            self._parameters.refresh()
            try:
                yield
            finally:
                torch.clear_autocast_cache()

    @contextmanager
    def _refusing(self, reason: str) -> Iterator[None]:
        self._refusal = reason
        try:
            yield
        finally:
            self._refusal = None

    def _check_usable(self) -> None:
        if self._refusal:
            raise RuntimeError(self._refusal)

    def _average(self, index: int) -> dict[Storage, Tensor]:
        check_count("average", index, least=0)
        if index >= len(self.averages):
            raise IndexError(
                f"There is no average {index}. The updater has {len(self.averages)} in averages=, counted from 0."
            )
        self._post_step.apply_outcome()
        return self._averages.started(index, self.num_updates)

    def _find_reducer(self) -> Reducer:
        return find_reducer(self._parameters.model, self._optimizers, self._device, self.process_group)

    def _find_kernels(self) -> KernelLookup:
        return native_kernels(self._device)

    def _kernels(self) -> KernelLookup:
        lookup = self._find_kernels() if self.fuse in (True, "kernels") else KernelLookup(None, "fuse rules them out")
        if self.fuse is True and lookup.warning:
            self._warner.once("kernels", lookup.warning)
        return lookup

    def _backend(self) -> Backend:
        return Backend(self._device, self._runs_ahead, self._kernels().kernels)

    def _step_options(self, ema: EmaStep | None) -> StepOptions:
        averages = self._averages.values[0] if self._averages else ema.averages if ema else NO_AVERAGES
        return StepOptions(self.fuse, self._kernels(), self._device, averages)

    def _changes_gradients(self) -> bool:
        """Whether a transform or the clip works on the gradients themselves. A norm clip only changes their divisor."""
        return need_gradients(self.transforms) or self.clip_fn not in (None, "norm") or self.clip_params_fn is not None

    def _parts(self) -> Parts:
        self._post_step.finish()
        self._parameters.refresh()
        return Parts(
            self._accumulator, self._post_step, self._stats, self.scaler, self.transforms, self.ema, self._averages
        )

    def _refuse_closure_optimizers(self) -> None:
        if self._wants_closure:
            raise TypeError(
                f"optimizer={self._wants_closure[0]} evaluates the loss itself. Call apply_closure(closure), where "
                "closure() returns the loss."
            )


@dataclass(eq=False, repr=False)
class UpdaterWithScaler(Updater):
    """An `Updater` that scales the loss, so that small float16 gradients do not underflow."""

    _scales: ClassVar[bool] = True
