"""The one pipeline that every update goes through, on every device. Start at `update_weights`."""

from typing import Any

import torch
from torch import Tensor

from .._base.contexts import phase
from .._base.optimizers import is_second_order, mean_rate
from .._base.scalars import Scalar
from .._gradients.clipping import clip
from .._gradients.scaled import ScaledGradients
from .._gradients.transforming import run_transforms
from .._gradients.update import Update
from .._health.monitor import Evidence
from .._health.watch import Watch
from .._post_step.post_step import Pending
from .._step.closure import ClosureStepper
from .._step.stepper import Stepper
from .._step.take import skip_if_too_large, skips_on_device, take_step
from .._weights.storage import WeightStorage
from ..result import StepResult
from .fields import shows_gradients
from .run import Run


def update_weights(run: Run, closure: ClosureStepper | None = None) -> StepResult:
    """End the window with an update. The window is closed however that ends."""
    try:
        run.post_step.settle()
        update = closure.first_evaluation() if closure else collect(run)
        if run.fields.check_replicas:
            run.checks.compare_replicas(run.when_readable)
        watch = run.checks.before_step(update.grads, run.fields.watch_every)
        transform(run, update)
        clip_gradients(run, update)
        with phase("step"):
            averaged = step(run, update, closure, watch)
        share(run, update)
        with phase("finish"):
            follow(run, update, averaged)
            return finish(run, update, watch)
    finally:
        run.planner.release()
        run.accumulator.reset()


def backward(run: Run, loss: Tensor, weight: Scalar | None, options: dict[str, Any], ends_window: bool) -> None:
    """Add one micro-batch to the window, which comes before all of the above."""
    fields, accumulator = run.fields, run.accumulator
    run.parameters.refresh()
    weighed = weight is not None and (run.ranks.many or not ends_window)  # Against other micro-batches.
    accumulator.check_loss(loss, multiplied=run.scaler is not None or weighed)
    accumulator.check_gradients()
    if not accumulator.window.count:
        accumulator.open(fields.reduction, run.scaler.current() if run.scaler else 1.0, weight is not None)
    if fields.create_graph or any(map(is_second_order, run.optimizers)):
        options = {"create_graph": True, **options}
    weight = None if weight is None else run.device.sample_weight(weight)
    run.reducer.shows_gradients = shows_gradients(fields)
    accumulator.add(loss, weight, options, run.backend(), ends_window)


def collect(run: Run, pool_loss: bool = False) -> Update:
    """Reduce the window's gradients over the ranks, measure them, and check them for inf and NaN."""
    fields, accumulator, backend = run.fields, run.accumulator, run.backend()
    clips = fields.clip_value is not None
    accumulator.first_pass.check_update(run.scaler is not None or accumulator.window.mean or clips)
    run.parameters.masters.start_anew()
    run.reducer.shows_gradients = shown = shows_gradients(fields)
    scattered = accumulator.reduce(backend)
    # A norm clip only changes the gradients' divisor. All else may replace the tensors before the step.
    replaced = shown or fields.clip_fn not in (None, "norm") or fields.clip_params_fn is not None
    untouched = not (pool_loss or accumulator.in_graph or replaced or run.parameters.parts)
    known = run.planner.checked_gradients() if untouched and backend.measures_in_float64 else None
    grads = ScaledGradients(run.parameters.storages, backend, known, scattered)
    measured = fields.skip_nonfinite or clips or bool(fields.transforms)
    return accumulator.close(grads, fields.norm_type, measured, fields.skip_nonfinite, pool_loss)


def transform(run: Run, update: Update) -> None:
    if run.fields.transforms:
        with phase("transforms"):
            run_transforms(run.fields.transforms, update, run.parameters, run.ranks, run.post_step.num_updates)


def clip_gradients(run: Run, update: Update) -> None:
    fields = run.fields
    if fields.clip_value is not None:
        with phase("clip"):
            chosen = fields.clip_params_fn() if fields.clip_params_fn else None
            clip(update, fields.clip_fn or "norm", fields.clip_value, chosen, run.parameters, run.ranks)


def step(run: Run, update: Update, closure: ClosureStepper | None, watch: Watch | None) -> set[WeightStorage]:
    """Step each optimizer, unless the update is skipped. Returns the parameters whose first average has moved too."""
    update.rate = mean_rate(run.optimizers)
    if update.skip is True:
        return set()
    update.grads.release()
    if update.grads.exposed:  # The user's code may have added a parameter group.
        run.parameters.refresh()
    run.parameters.placement.before_step(run.parameters)
    for follower in (followers := run.followers()):
        follower.prepare(run.post_step.num_updates + 1)
    steppers: list[Stepper] = [closure] if closure else run.device.steppers(run.planner, run.step_options(), update)
    averaged = set[WeightStorage]()
    if followers and not any(each.runs_user_code for each in steppers):  # That code may change the weights later.
        averaged.update(*(each.move_averages(followers[0].rate) for each in steppers))
    skip_if_too_large(update, steppers, strictest=run.parameters.placement.has_owners)
    if isinstance(update.skip, Tensor) and not closure and not skips_on_device(update, steppers):
        run.device.launch()
    with run.checks.around_step(update, steppers):
        take_step(update, steppers, run.planner, watch.parts if watch else None)
    return averaged


def share(run: Run, update: Update) -> None:
    """Where tensors have owners, those send their new weights. A host that runs ahead cannot wait to see a skip."""
    if run.parameters.placement.has_owners and update.skip is not True:
        with phase("share"):
            run.parameters.placement.send_weights(run.parameters.trained)


def follow(run: Run, update: Update, averaged: set[WeightStorage]) -> None:
    """Bring along what depends on the weights and on the batch: BatchNorm's statistics, the averages and the EMA."""
    torch.clear_autocast_cache()  # A caller's autocast block would go on with casts of the old weights.
    if run.fields.skip_nonfinite and run.stats:
        run.stats.repair(update.grads.backend.to_scalar, update.outcome().blames_the_batch(run.scaler is not None))
    if update.skip is not True:
        for at, follower in enumerate(run.followers()):
            follower.move(update, () if at else averaged)


def finish(run: Run, update: Update, watch: Watch | None) -> StepResult:
    """Build the result, and hand the outcome to the loss scale, the count and the schedulers."""
    result = update.result(watch.figures(run.ranks) if watch else ())
    evidence = Evidence(run.accumulator.call, update.history, update.grads.norms, update.culprit, update.vetoes)
    outcome = run.device.fetch(update.outcome(), run.scaler)
    pending = Pending(outcome, evidence, update.undo, run.scaler, run.fields.max_skips)
    run.post_step.follow(pending, update.skip, run.fields.scheduler)
    if not run.device.runs_ahead:
        run.post_step.settle()
    if update.error is not None:
        raise update.error
    return result
