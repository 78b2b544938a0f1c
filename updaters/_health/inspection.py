"""Noticing that the optimizer does not train what the user thinks it does."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from .._base.checks import some_of
from .._base.warnings import Warner
from .._gradients.scaled import ScaledGradients
from .._gradients.update import Update
from .._ranks.ranks import Ranks, collective_count
from .._step.stepper import Stepper
from .._weights.parameters import Parameters
from .watch import Watch

_SAVES_MEMORY = re.compile(r"\dbit|fp8|kahan|bitsandbytes", re.IGNORECASE)
_NOTHING = nullcontext()


class Inspector:
    def __init__(self, parameters: Parameters, warner: Warner) -> None:
        self._parameters, self._warner = parameters, warner
        # Strong references, because torch cannot swap a tensor that has a weak one.
        self._known: list[Tensor] = list(parameters.model.parameters())
        self._windows = 0
        self._stepped = False

    def check_masters(self) -> None:
        """For an updater that was not told whether to keep masters."""
        for optimizer in self._parameters.optimizers:
            options = [key for key, value in getattr(optimizer, "defaults", {}).items() if value is not False]
            mastered = any(storage.optimizer_param is not storage.param for storage in self._parameters.of(optimizer))
            if mastered and _SAVES_MEMORY.search(f"{type(optimizer)} {options}"):
                self._warner.once(
                    "low memory",
                    f"{type(optimizer).__name__} is made to save memory, but it now holds float32 masters in the place "
                    "of the half weights, and settings that it keeps by weight do not reach them. Pass "
                    "master_weights=False, or master_weights=True to keep them without this warning.",
                )

    def is_due(self, every: int | None) -> bool:
        """Whether the window at hand is one of every so many, starting with the first."""
        return every is not None and self._windows % every == 0

    def inspect(self, grads: ScaledGradients, watch_every: int | None) -> Watch | None:
        """Look at an update's gradients. Returns what is to follow that update, if it is one to be watched."""
        watch = Watch(grads, self._parameters) if self.is_due(watch_every) else None
        if not grads.storages:
            self._parameters.check_attached()
            self._warner.once(
                "no gradients",
                "No trained parameter has a gradient, so this update trains nothing. Check that the loss comes from "
                "the optimizer's parameters, and that they are not frozen, detached or left out of inputs=.",
            )
        if self.is_due(100):
            self.check_model()
        self._windows += 1
        return watch

    def around_step(self, update: Update, steppers: list[Stepper], ranks: Ranks) -> AbstractContextManager[None]:
        """Notice, in the first step that runs, an optimizer that talks to ranks of which the updater knows nothing."""
        return _NOTHING if self._stepped else self._counting_collectives(update, steppers, ranks)

    @contextmanager
    def _counting_collectives(self, update: Update, steppers: list[Stepper], ranks: Ranks) -> Iterator[None]:
        # Without a norm, nothing is skipped or clipped.
        before = collective_count() if update.norm is not None and ranks.has_unseen_ranks() else None
        yield
        self._stepped = any(each.moved for each in steppers)
        if before is not None and collective_count() > before:
            self._warner.once(
                "ranks disagree",
                "The optimizer's step communicates with other ranks, but the model is not wrapped, so each rank clips "
                "and skips on its own. If one rank alone skips, the ranks mix different updates and then hang. Pass "
                "process_group or a wrapped model, or use skip_nonfinite=False with no clip, scaler or transform.",
            )

    def check_model(self) -> None:
        """FSDP2 must have resharded."""
        known, named = {*map(id, self._known), *self._parameters.by_id}, list(self._parameters.model.named_parameters())
        self._known = [weight for _, weight in named if id(weight) in known]
        if new := [name for name, weight in named if weight.requires_grad and id(weight) not in known]:
            self._warner.once(
                "new parameters",
                f"Nothing trains {some_of(new, 3)}, which the model got after the updater was built. Change the "
                "model before you build the optimizer and the updater, or call optimizer.add_param_group().",
            )
