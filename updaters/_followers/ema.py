"""Updating an EMA from the precise weights."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import brief
from .._base.tensors import HALF, for_each
from .._weights.model import places, swapped
from .._weights.slot import Slot
from .._weights.weights import Weights

Ema = Any
"""timm's `ModelEmaV3`, torch's `AveragedModel`, or a module with the method of either."""


def check_ema(name: str, ema: Ema) -> None:
    method = getattr(ema, "update_parameters", None) or getattr(ema, "update", None)
    if not isinstance(ema, nn.Module) or not callable(method) or not inspect.signature(method).parameters:
        raise TypeError(
            f"{name}={brief(ema)} is not an EMA that can be updated from a model. Pass timm's ModelEmaV3 or torch's "
            "AveragedModel, or leave it out and update yours after each real update."
        )
    if any(parameter.dtype in HALF for parameter in ema.parameters()):
        raise ValueError(
            f"{name}={type(ema).__name__} is in half precision, where small changes round away and the "
            "average stops moving. Call ema.float() first."
        )


class EmaStep:
    """The step that an EMA owes for one update, which will be number `count` if it is real."""

    def __init__(self, ema: Ema, weights: Weights, count: int) -> None:
        self.ema, self._weights, self._count = ema, weights, count
        self._pairs: list[tuple[Tensor, Tensor]] | None = None
        self._done: set[Slot] = set()

    def offer(self) -> tuple[dict[Slot, Tensor], float]:
        """The averages that a kernel may move as it steps, and the rate. Only timm's own formula is known."""
        ema, model, kind = self.ema, self._weights.model, type(self.ema)
        if (kind.__module__, kind.__name__) != ("timm.utils.model_ema", "ModelEmaV3") or "update" in vars(ema):
            return {}, 0.0
        if ema.exclude_buffers:
            pairs = zip(ema.module.parameters(), model.parameters(), strict=False)
        else:  # timm pairs them by their order too, so a tied weight is moved twice.
            pairs = zip(*(each.state_dict(keep_vars=True).values() for each in (ema.module, model)), strict=False)
        self._pairs, by_id = list(pairs), self._weights.by_id
        averages = {by_id[id(source)]: average for average, source in reversed(self._pairs) if id(source) in by_id}
        return averages, 1 - ema.get_decay(self._count)

    def leave_out(self, slots: Iterable[Slot]) -> None:
        """A kernel moves the averages of these."""
        self._done.update(slots)

    @property
    def is_heavy(self) -> bool:
        """Whether `take` makes float32 copies of parameters."""
        mastered = {id(slot.weight) for slot in (*self._weights.masters, *self._done)}
        return any(each.dtype in HALF and id(each) not in mastered for each in self._weights.model.parameters())

    @torch.no_grad()
    def take(self, stand_ins: dict[int, Tensor]) -> None:
        """`stand_ins` take the place of some of the model's buffers, found by `id`."""
        if self._done:
            self._take_the_rest(stand_ins)
            return
        ema, model = self.ema, self._weights.model
        # An EMA reads the model itself, so the model has to show it the precise values for a while.
        swaps = [(place, self._precise(place[0][place[1]], stand_ins)) for place in places(model)]
        with swapped((place, value) for place, value in swaps if value is not place[0][place[1]]):
            if hasattr(ema, "update_parameters"):
                ema.update_parameters(model)
            elif "step" in inspect.signature(ema.update).parameters:
                ema.update(model, step=self._count)
            else:
                ema.update(model)  # timm's ModelEmaV2

    def _take_the_rest(self, stand_ins: dict[int, Tensor]) -> None:
        ema, done, by_id = self.ema, set(self._done), self._weights.by_id
        moved: tuple[list[Tensor], list[Tensor]] = ([], [])
        copied: tuple[list[Tensor], list[Tensor]] = ([], [])
        rate = 1 - ema.get_decay(self._count)
        if ema.exclude_buffers:
            for average, source in zip(ema.module.buffers(), self._weights.model.buffers(), strict=False):
                average.copy_(stand_ins.get(id(source), source))
        for average, source in self._pairs or ():
            if (slot := by_id.get(id(source))) in done:
                done.remove(slot)
            elif source.dtype in HALF or average.device != source.device:  # One at a time, to hold one copy at most.
                value = stand_ins.get(id(source), source) if slot is None else slot.precise()
                average.lerp_(value.to(average), rate) if average.is_floating_point() else average.copy_(value)
            else:
                targets, sources = moved if average.is_floating_point() else copied
                targets.append(average)
                sources.append(stand_ins.get(id(source), source).to(average.dtype))
        for_each(partial(torch._foreach_lerp_, weight=rate), *moved)
        for_each(torch._foreach_copy_, *copied)

    def _precise(self, tensor: Tensor, known: dict[int, Tensor]) -> Tensor:
        if id(tensor) not in known:  # Stored, so that tied weights stay tied.
            slot = self._weights.by_id.get(id(tensor))
            value = tensor if slot is None else slot.precise()
            known[id(tensor)] = value.float() if value.dtype in HALF else value
        return known[id(tensor)]
