"""The ways to train: from a loss, from a closure, from gradients that are already there, and to the window's end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.checks import brief, check_callable
from .._base.scalars import Scalar
from .._gradients.update import Update
from .._gradients.window import check_loss, check_reported_loss, check_sample_weight
from .._step.closure import ClosureStepper
from ..result import StepResult
from .pipeline import backward, clip_gradients, collect, update_weights
from .precision import with_current_autocast
from .run import CLOSED, Run


def apply(
    run: Run, loss: Tensor, accumulate: bool | None, weight: Scalar | None, options: dict[str, Any]
) -> StepResult:
    accumulator = run.accumulator
    if accumulate not in (None, True, False):
        raise TypeError(f"accumulate={brief(accumulate)} is not a bool or None. Pass a count by name, as weight=.")
    _refuse_closure_optimizers(run)
    loss = check_loss(loss)
    weight = None if weight is None else check_sample_weight(weight, run.torch_device, run.device.runs_ahead)
    accumulator.check_call(weight is not None, run.fields.reduction, options)
    run.reducer.check_backward(weight is not None, accumulator.ends_window(accumulate))

    def micro_batch() -> StepResult:
        ends_window = accumulator.ends_window(accumulate)
        accumulator.call += 1
        backward(run, loss, weight, options, ends_window)
        return update_weights(run) if ends_window else accumulator.window.result(loss)

    return run.call(micro_batch)


def apply_closure(run: Run, closure: Callable[[], Tensor]) -> StepResult:
    check_callable("closure", closure)
    if len(run.optimizers) > 1:
        raise ValueError("apply_closure steps one optimizer, and this updater has several. Use apply.")
    if run.parameters.needs_kernels:
        raise ValueError("apply_closure calls the optimizer's own step, which cannot read 8-bit state. Use apply.")
    run.parameters.placement.require_whole_state("apply_closure")
    run.accumulator.check_closed("apply_closure")
    run.reducer.check_backward(weighted=False, ends=True)
    evaluate = partial(_evaluate, run, with_current_autocast(closure, run.torch_device))

    def update() -> StepResult:
        run.accumulator.check_gradients()
        run.accumulator.call += 1
        run.post_step.settle()
        stepper = ClosureStepper(run.parameters, evaluate, partial(clip_gradients, run), run.ranks, run.scaler)
        with run.accumulator.single_batches():
            return update_weights(run, stepper)

    return run.call(update)


def _evaluate(run: Run, closure: Callable[[], Tensor]) -> Update:
    """One evaluation, which is a window of one micro-batch."""
    run.accumulator.reset()
    torch.clear_autocast_cache()
    with torch.enable_grad():
        loss = check_loss(closure())
    backward(run, loss, None, {}, ends_window=True)
    update = collect(run, pool_loss=True)
    run.device.launch()  # The optimizer is about to read it.
    return update


def apply_gradients(run: Run, loss: Tensor | None) -> StepResult:
    if run.scaler is not None:
        raise RuntimeError(
            "apply_gradients cannot go with a loss scaler, since the updater did not scale these gradients. Use "
            "bfloat16 or float32, or pass loss_scale=False to create_updater."
        )
    _refuse_closure_optimizers(run)
    run.accumulator.check_closed("apply_gradients")
    reported = None if loss is None else check_reported_loss(loss)
    run.checks.before_own_gradients(skips=run.fields.skip_nonfinite or run.fields.clip_value is not None)
    run.reducer.adopt()

    def update() -> StepResult:
        run.accumulator.adopt(reported)
        return update_weights(run)

    return run.call(update)


def flush(run: Run) -> StepResult | None:
    def update() -> StepResult | None:
        run.parameters.refresh()
        if not run.accumulator.window.count:
            return None
        run.accumulator.check_gradients()
        return update_weights(run)

    result = None
    if run.refusal != CLOSED:
        run.accumulator.check_intact()
        run.reducer.check_update()
        run.post_step.settle()
        result = run.call(update, trains=run.accumulator.window.count > 0)
        with run.access():
            run.checks.at_flush()
    run.post_step.deferred.run()
    run.monitor.raise_if_stuck()
    return result


def reset(run: Run) -> None:
    with run.access(settles=False):
        run.accumulator.reset()
        if run.fields.skip_nonfinite:
            run.stats.repair(run.backend().to_scalar, skipped=False, keep=False)


def _refuse_closure_optimizers(run: Run) -> None:
    if run.wants_closure:
        raise TypeError(
            f"optimizer={run.wants_closure[0]} evaluates the loss itself. Call apply_closure(closure), where "
            "closure() returns the loss."
        )
