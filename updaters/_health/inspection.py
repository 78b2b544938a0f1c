"""Noticing that the optimizer does not train what the user thinks it does."""

import re

from torch import Tensor

from .._base.checks import some_of
from .._base.warnings import Warner
from .._gradients.scaled import ScaledGradients
from .._weights.parameters import Parameters
from .watch import Watch

_SAVES_MEMORY = re.compile(r"\dbit|fp8|kahan|bitsandbytes", re.IGNORECASE)


class Inspector:
    def __init__(self, parameters: Parameters, warner: Warner) -> None:
        self._parameters, self._warner = parameters, warner
        # Strong references, because torch cannot swap a tensor that has a weak one.
        self._known: list[Tensor] = list(parameters.model.parameters())
        self._windows = 0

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
