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
from .._ranks.find import is_pipeline_stage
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
_COMMUNICATES = (
    "The optimizer's step communicates with other ranks, but the model is not wrapped, so each rank clips and skips on "
    "its own. If one rank alone skipped, the ranks would mix different updates and then hang. Pass process_group or a "
    "wrapped model, or use skip_nonfinite=False with no clip, scaler or transform."
)


class Checks:
    """Each public method is a moment of the run, in their order, and lists what is checked then."""

    def __init__(self, parameters: Parameters, reducer: Reducer, device: torch.device, warner: Warner) -> None:
        self._parameters, self._ranks, self._device, self._warner = parameters, reducer.ranks, device, warner
        self.replicas = ReplicaCheck(parameters, reducer, device)
        # Strong references, because torch cannot swap a tensor that has a weak one.
        self._known: list[Tensor] = list(parameters.model.parameters())
        self._windows = 0
        self._stepped = self._communicates = self._built_on_meta = False

    def when_built(self, chose_masters: bool) -> None:
        self._built_on_meta = self._device.type == "meta" or any(x.param.is_meta for x in self._parameters.halves)
        if not chose_masters:
            self._check_masters()

    def before_call(self) -> None:
        if self._built_on_meta:
            check_still_on_meta(self._parameters.model)
        self._parameters.check_not_displaced()

    def before_own_gradients(self, skips: bool) -> None:
        """For `apply_gradients`. `skips`: whether the update is clipped, or may be skipped."""
        if skips and not self._windows and self._ranks.has_unseen_ranks() and is_pipeline_stage(self._parameters.model):
            raise RuntimeError(
                "The model is one stage of a pipeline, and each stage would clip and skip on its own. Pass the stages' "
                "process group as pipeline_group."
            )

    def compare_replicas(self, when_readable: Reader) -> None:
        """The first comparison is waited for, and so is one after a failure, so that no update goes before it."""
        if self.replicas.has_replicas and (self._windows == 0 or self.replicas.failed):
            self.replicas.compare(*self.replicas.gather())
        elif self.replicas.has_replicas and (self._windows + 1) % _EVERY == 0:
            when_readable(self.replicas.compare, self.replicas.gather())

    def before_step(self, grads: ScaledGradients, watch_every: int | None) -> Watch | None:
        """Returns what is to follow this update, if it is one to be watched."""
        window, self._windows = self._windows, self._windows + 1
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
                    f"{type(optimizer).__name__} is made to save memory, but it now steps float32 masters in the place "
                    "of the half weights, and settings that it keeps by weight do not reach them. Pass "
                    "master_weights=False, or master_weights=True to keep them without this warning.",
                )

    @contextmanager
    def _counting_collectives(self, update: Update, steppers: list[Stepper]) -> Iterator[None]:
        """Notice, in the first step that runs, an optimizer that talks to ranks of which the updater knows nothing."""
        alone = update.norm is not None and self._ranks.has_unseen_ranks()  # Without a norm, nothing is skipped.
        if alone and self._communicates:
            raise RuntimeError(_COMMUNICATES)
        before = collective_count() if alone else None
        yield
        self._communicates = before is not None and collective_count() > before
        self._stepped = any(each.moved for each in steppers) and not self._communicates
        if self._communicates:
            update.error = update.error or RuntimeError(_COMMUNICATES)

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
