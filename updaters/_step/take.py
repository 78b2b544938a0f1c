"""Taking the step of one update, with all its optimizers."""

import math
from collections.abc import Callable, Iterable
from typing import cast

from torch import Tensor

from .._base.scalars import FLOAT32_MAX, reaches
from .._gradients.update import Update
from .._rules import RULES
from .._weights.storage import WeightStorage
from .fused import FusedStepper, squares_would_overflow
from .planner import Planner
from .stepper import Stepper

Portions = Callable[[Stepper], Iterable[list[WeightStorage]]]
"""Gives a stepper's parameters in the portions that they are to be stepped in."""


def skip_if_too_large(update: Update, steppers: list[Stepper], strictest: bool) -> None:
    """Skip if a kernel would overflow. Where the ranks' steppers may differ, the `strictest` has to count."""
    if not update.checks_finite:
        return
    squaring = [each for each in steppers if (rule := RULES.get(type(each.optimizer))) and rule.squares_gradients]
    if any(strictest or each.name == FusedStepper.name for each in squaring):
        update.skip_if(squares_would_overflow(update), nonfinite=True)
    largest = FLOAT32_MAX if strictest else min((each.largest_divisor for each in steppers), default=math.inf)
    divisor, unread_clip = update.grads.divisor, isinstance(update.clip_norm, Tensor)
    if unread_clip and isinstance(divisor, Tensor) and largest < math.inf and not update.grads.has_float64:
        update.skip_if(reaches(divisor, largest), nonfinite=True)


def skips_on_device(update: Update, steppers: list[Stepper]) -> bool:
    """Whether the steps can read the skip flag themselves, where the host has not seen it."""
    return isinstance(update.skip, Tensor) and all(each.can_skip for each in steppers)


def take_step(update: Update, steppers: list[Stepper], planner: Planner, portions: Portions | None) -> None:
    """Step, unless the update is skipped. An exception that comes after weights have moved goes to `update.error`."""
    divisor = update.grads.divisor
    skip = cast(Tensor, update.skip) if skips_on_device(update, steppers) else None
    if skip is None and update.skip:  # If it is a tensor, the host waits.
        if isinstance(update.skip, Tensor):
            for stepper in steppers:
                stepper.sit_out()
        return
    divided, user_code_ran = _divide_beforehand(update, steppers), False
    for index, stepper in enumerate(steppers):
        is_divided = stepper in divided
        try:
            # A hook, or another optimizer's step, may change anything that this stepper has collected.
            user_code_ran |= stepper.run_pre_hooks()
            if is_divided or user_code_ran:
                stepper = steppers[index] = planner.plan_again(index, stepper, user_code_ran)
            for storages in portions(stepper) if portions else [stepper.storages]:
                stepper.step(storages, divisor=1.0 if is_divided else divisor, skip=skip)
        except BaseException as error:
            if not any(each.moved for each in steppers):
                raise
            update.error = update.error or error
        user_code_ran |= stepper.runs_user_code


def _divide_beforehand(update: Update, steppers: list[Stepper]) -> set[Stepper]:
    """Divide the gradients of the steppers that cannot do so themselves, and return those steppers."""
    grads, divisor = update.grads, update.grads.divisor
    exposed = any(each.runs_user_code for each in steppers)  # That code may look at any optimizer's gradients.
    divided = [
        each
        for each in steppers
        if not each.can_divide
        or (exposed and not each.is_required)
        or not (isinstance(divisor, Tensor) or divisor < each.largest_divisor)
    ]
    if divided:
        for each in divided:
            each.release()
        part = grads.part(list(dict.fromkeys(storage for each in divided for storage in each.storages)))
        part.divide()
        if exposed:
            part.expose_unscaled_grads()
        grads.exposed |= exposed
    return set(divided)
