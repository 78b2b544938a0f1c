"""The checks of a run that need no outcome, and when each of them runs."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from .._base.checks import some_of
from .._base.warnings import Warner
from .._gradients.scaled import ScaledGradients
from .._gradients.update import Update
from .._ranks.ranks import collective_count
from .._ranks.reducer import Reducer
from .._step.stepper import Stepper
from .._weights.model import check_still_on_meta
from .._weights.parameters import Parameters
from .replicas import ReplicaCheck
from .watch import Watch

Reader = Callable[[Callable[..., object], tuple[object, ...]], None]
"""Calls a function with some tensors, as soon as they can be read without a stall."""

_EVERY = 100
_SAVES_MEMORY = re.compile(r"\dbit|fp8|kahan|bitsandbytes", re.IGNORECASE)
_NOTHING = nullcontext()


class Checks:
    """Each public method is a moment of the run, in their order, and lists what is checked then."""

    def __init__(self, parameters: Parameters, reducer: Reducer, device: torch.device, warner: Warner) -> None:
        self._parameters, self._ranks, self._device, self._warner = parameters, reducer.ranks, device, warner
        self.replicas = ReplicaCheck(parameters, reducer, device, warner)
        # Strong references, because torch cannot swap a tensor that has a weak one.
        self._known: list[Tensor] = list(parameters.model.parameters())
        self._windows = 0
        self._stepped = self._built_on_meta = False

    def when_built(self, chose_masters: bool) -> None:
        self._built_on_meta = self._device.type == "meta" or any(x.param.is_meta for x in self._parameters.halves)
        if not chose_masters:
            self._check_masters()

    def before_call(self) -> None:
        if self._built_on_meta:
            check_still_on_meta(self._parameters.model)

    def before_step(self, grads: ScaledGradients, watch_every: int | None, when_readable: Reader) -> Watch | None:
        """Returns what is to follow this update, if it is one to be watched."""
        window, self._windows = self._windows, self._windows + 1
        if self.replicas.has_replicas and (window == 0 or self._windows % _EVERY == 0):
            when_readable(self.replicas.warn, self.replicas.gather())
        if not grads.storages:
            self._parameters.check_attached()
            self._warner.once(
                "no gradients",
                "No trained parameter has a gradient, so this update trains nothing. Check that the loss comes from "
                "the optimizer's parameters, and that they are not frozen, detached or left out of inputs=.",
            )
        if window % _EVERY == 0:
            self._check_model()
        return Watch(grads, self._parameters) if watch_every and window % watch_every == 0 else None

    def around_step(self, update: Update, steppers: list[Stepper]) -> AbstractContextManager[None]:
        return _NOTHING if self._stepped else self._counting_collectives(update, steppers)

    def at_flush(self) -> None:
        self._check_model()

    def _check_masters(self) -> None:
        """For an updater that was not told whether to keep masters."""
        for optimizer in self._parameters.optimizers:
            options = [key for key, value in getattr(optimizer, "defaults", {}).items() if value is not False]
            mastered = any(storage.stepped is not storage.param for storage in self._parameters.of(optimizer))
            if mastered and _SAVES_MEMORY.search(f"{type(optimizer)} {options}"):
                self._warner.once(
                    "low memory",
                    f"{type(optimizer).__name__} is made to save memory, but it now holds float32 masters in the place "
                    "of the half weights, and settings that it keeps by weight do not reach them. Pass "
                    "master_weights=False, or master_weights=True to keep them without this warning.",
                )

    @contextmanager
    def _counting_collectives(self, update: Update, steppers: list[Stepper]) -> Iterator[None]:
        """Notice, in the first step that runs, an optimizer that talks to ranks of which the updater knows nothing."""
        # Without a norm, nothing is skipped or clipped.
        before = collective_count() if update.norm is not None and self._ranks.has_unseen_ranks() else None
        yield
        self._stepped = any(each.moved for each in steppers)
        if before is not None and collective_count() > before:
            self._warner.once(
                "ranks disagree",
                "The optimizer's step communicates with other ranks, but the model is not wrapped, so each rank clips "
                "and skips on its own. If one rank alone skips, the ranks mix different updates and then hang. Pass "
                "process_group or a wrapped model, or use skip_nonfinite=False with no clip, scaler or transform.",
            )

    def _check_model(self) -> None:
        """FSDP2 must have resharded."""
        known, named = {*map(id, self._known), *self._parameters.by_id}, list(self._parameters.named().items())
        self._known = [weight for _, weight in named if id(weight) in known]
        if new := [name for name, weight in named if weight.requires_grad and id(weight) not in known]:
            self._warner.once(
                "new parameters",
                f"Nothing trains {some_of(new, 3)}, which the model got after the updater was built. Change the "
                "model before you build the optimizer and the updater, or call optimizer.add_param_group().",
            )
