"""Taking the step of one update, with all its optimizers."""

from collections.abc import Callable, Iterable

from torch import Tensor

from .._gradients.update import Update
from .._weights.slot import Slot
from .stepper import Stepper

Parts = Callable[[Stepper], Iterable[list[Slot]]]
"""Gives a stepper's slots in the portions that they are to be stepped in."""


def all_at_once(stepper: Stepper) -> Iterable[list[Slot]]:
    return [stepper.slots]


def take_step(update: Update, steppers: list[Stepper], parts: Parts) -> BaseException | None:
    """Step, unless the update is skipped.

    An exception that comes after weights have moved is returned, so that the update can be completed first.
    """
    grads = update.grads
    for stepper in steppers:
        stepper.prepare(update)
    divisor, largest = grads.divisor, min(stepper.largest_divisor for stepper in steppers)
    if isinstance(update.clip_norm, Tensor) and largest < float("inf") and not grads.has_float64:
        update.skip_if(divisor - largest >= 0, nonfinite=True)  # A clip by more than float32 can express.
    skip = update.skip if isinstance(update.skip, Tensor) and all(each.can_skip for each in steppers) else None
    if skip is None and update.skip:  # If it is a tensor, the host waits.
        return None

    fits = isinstance(divisor, Tensor) or divisor < largest
    others = [each for each in steppers if not (each.can_divide and fits)]
    if others:
        part = grads.part(dict.fromkeys(slot for each in others for slot in each.slots))
        if any(each.runs_user_code for each in others):
            part.show()
            grads.shown = True
        else:
            part.divide()

    error = None
    for stepper in steppers:
        try:
            for slots in parts(stepper):
                stepper.step(slots, divisor=1.0 if stepper in others else divisor, skip=skip)
        except BaseException as raised:
            if not any(each.moved for each in steppers):
                raise
            error = error or raised
    return error
