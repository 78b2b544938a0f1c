"""Noticing that the optimizer does not train what the user thinks it does."""

import re

from torch import Tensor

from .._base.checks import some_of
from .._base.warnings import Warner
from .._weights.weights import Weights

_SAVES_MEMORY = re.compile(r"\dbit|fp8|kahan|bitsandbytes", re.IGNORECASE)


class Inspector:
    def __init__(self, weights: Weights, warner: Warner) -> None:
        self._weights, self._warner = weights, warner
        # Strong references, because torch cannot swap a tensor that has a weak one.
        self._known: list[Tensor] = list(weights.model.parameters())
        self._windows = 0
        self._state_sizes: list[int] = []

    def check_masters(self) -> None:
        """For an updater that was not told whether to keep masters."""
        for optimizer in self._weights.optimizers:
            options = [key for key, value in getattr(optimizer, "defaults", {}).items() if value is not False]
            mastered = any(slot.held is not slot.weight for slot in self._weights.of(optimizer))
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

    def check_update(self, has_gradients: bool) -> None:
        if not has_gradients:
            self._weights.check_attached()
            self._warner.once(
                "no gradients",
                "No trained parameter has a gradient, so this update trains nothing. Check that the loss comes from "
                "the optimizer's parameters, and that they are not frozen, detached or left out of inputs=.",
            )
        if self.is_due(100):
            self.check_model()
        self.check_state_keys()
        self._windows += 1

    def check_model(self) -> None:
        """FSDP2 must have resharded."""
        known, named = {*map(id, self._known), *self._weights.by_id}, list(self._weights.model.named_parameters())
        self._known = [weight for _, weight in named if id(weight) in known]
        if new := [name for name, weight in named if weight.requires_grad and id(weight) not in known]:
            self._warner.once(
                "new parameters",
                f"Nothing trains {some_of(new, 3)}, which the model got after the updater was built. Change the "
                "model before you build the optimizer and the updater, or call optimizer.add_param_group().",
            )

    def check_state_keys(self) -> None:
        """Looking up a weight that has a master leaves an entry behind, which `state_dict()` would choke on."""
        by_id = self._weights.by_id
        states = [getattr(each, "state", {}) for each in self._weights.optimizers] if self._weights.masters else []
        for state in states if list(map(len, states)) != self._state_sizes else ():
            for weight in [key for key in state if id(key) in by_id and by_id[id(key)].held is not key]:
                del state[weight]
                self._warner.once(
                    "state by weight",
                    "optimizer.state was looked up by a half-precision weight, which has no effect: the optimizer "
                    "holds float32 masters in the weights' places. Use the tensors in optimizer.param_groups.",
                )
        self._state_sizes = list(map(len, states))
