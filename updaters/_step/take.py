"""Taking the step of one update, with all its optimizers."""

import math
from collections.abc import Callable, Iterable

from torch import Tensor

from .._base.scalars import reaches
from .._gradients.update import Update
from .._weights.storage import Storage
from .stepper import Stepper

Portions = Callable[[Stepper], Iterable[list[Storage]]]
"""Gives a stepper's parameters in the portions that they are to be stepped in."""


def all_at_once(stepper: Stepper) -> Iterable[list[Storage]]:
    return [stepper.storages]


def skip_if_too_large(update: Update, steppers: list[Stepper]) -> None:
    """Skip if a kernel would overflow. The steppers of one name and rule all give the same answer."""
    if not update.checks_finite:
        return
    for stepper in {(each.name, type(each.optimizer)): each for each in steppers}.values():
        update.skip_if(stepper.would_overflow(update), nonfinite=True)
    largest = min((each.largest_divisor for each in steppers), default=math.inf)
    if (
        isinstance(update.clip_norm, Tensor)
        and isinstance(update.grads.divisor, Tensor)
        and largest < math.inf
        and not update.grads.has_float64
    ):
        update.skip_if(reaches(update.grads.divisor, largest), nonfinite=True)


def take_step(update: Update, steppers: list[Stepper], portions: Portions) -> None:
    """Step, unless the update is skipped. An exception that comes after weights have moved goes to `update.error`."""
    divisor, update.error = update.grads.divisor, None
    skip = update.skip if isinstance(update.skip, Tensor) and all(each.can_skip for each in steppers) else None
    if skip is None and update.skip:  # If it is a tensor, the host waits.
        return
    divided = _divide_beforehand(update, steppers)
    for stepper in steppers:
        try:
            for storages in portions(stepper):
                stepper.step(storages, divisor=1.0 if stepper in divided else divisor, skip=skip)
        except BaseException as error:
            if not any(each.moved for each in steppers):
                raise
            update.error = update.error or error


def _divide_beforehand(update: Update, steppers: list[Stepper]) -> set[Stepper]:
    """Divide the gradients of the steppers that cannot do so themselves, and return those steppers."""
    grads, divisor = update.grads, update.grads.divisor
    exposed = any(each.runs_user_code for each in steppers)  # That code may look at any optimizer's gradients.
    divided = [
        each
        for each in steppers
        if not each.can_divide
        or (exposed and not each.saves_memory)
        or not (isinstance(divisor, Tensor) or divisor < each.largest_divisor)
    ]
    if divided:
        for each in divided:
            each.release()
        part = grads.part(list(dict.fromkeys(storage for each in divided for storage in each.storages)))
        part.divide()
        if exposed:
            part.expose_unscaled_grads(on_model=False)
        grads.exposed |= exposed
        for each in divided:
            each.notice_divided_gradients()
    return set(divided)
