"""Taking the step of one update, with all its optimizers."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from .._gradients.update import Update
from .._weights.slot import Slot
from .stepper import Stepper

Portions = Callable[[Stepper], Iterable[list[Slot]]]
"""Gives a stepper's slots in the portions that they are to be stepped in."""


def all_at_once(stepper: Stepper) -> Iterable[list[Slot]]:
    return [stepper.slots]


def take_step(update: Update, steppers: list[Stepper], portions: Portions) -> BaseException | None:
    """Step, unless the update is skipped.

    An exception that comes after weights have moved is returned, so that the update can be completed first.
    """
    divisor = update.grads.divisor
    for stepper in steppers:
        stepper.prepare(update)
        unread_clip = isinstance(update.clip_norm, Tensor) and update.checks_finite and not update.grads.has_float64
        if unread_clip and stepper.largest_divisor < math.inf:
            update.skip_if(divisor - stepper.largest_divisor >= 0, nonfinite=True)
    skip = update.skip if isinstance(update.skip, Tensor) and all(each.can_skip for each in steppers) else None
    if skip is None and update.skip:  # If it is a tensor, the host waits.
        return None

    divided, error = _divide_beforehand(update, steppers), None
    for stepper in steppers:
        try:
            for slots in portions(stepper):
                stepper.step(slots, divisor=1.0 if stepper in divided else divisor, skip=skip)
        except BaseException as raised:
            if not any(each.moved for each in steppers):
                raise
            error = error or raised
    return error


def _divide_beforehand(update: Update, steppers: list[Stepper]) -> list[Stepper]:
    """Divide the gradients of the steppers that cannot do so themselves, and return those steppers."""
    grads, divisor = update.grads, update.grads.divisor
    shown = any(each.runs_user_code for each in steppers)  # That code may look at any optimizer's gradients.
    divided = [
        each
        for each in steppers
        if not each.can_divide
        or (shown and not each.saves_memory)
        or not (isinstance(divisor, Tensor) or divisor < each.largest_divisor)
    ]
    if divided:
        part = grads.part(dict.fromkeys(slot for each in divided for slot in each.slots))
        (part.show if shown else part.divide)()
        grads.shown |= shown
        for each in divided:
            each.notice_new_gradients()
    return divided
