"""Updating an EMA from the precise weights."""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import brief
from .._base.tensors import HALF, for_each, local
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


def check_ema_covers(ema: Ema, modules: nn.Module) -> None:
    """For an updater that was given a list of modules or None. An EMA pairs tensors by their order alone."""
    if ema is not None and [x.shape for x in ema.parameters()] != [x.shape for x in modules.parameters()]:
        raise ValueError(
            f"ema={type(ema).__name__} does not have the parameters of model. Build it from "
            "torch.nn.ModuleList(model), or pass as model the one module that it averages."
        )


class EmaStep:
    """The step that an EMA owes for one update, which will be number `count` if it is real."""

    def __init__(self, ema: Ema, weights: Weights, count: int) -> None:
        self.ema, self._weights, self._count = ema, weights, count

    @property
    def copies_weights(self) -> bool:
        """Whether `take` holds a float32 copy of many parameters at once."""
        mastered = {id(slot.weight) for slot in self._weights.masters}
        return any(each.dtype in HALF and id(each) not in mastered for each in self._weights.model.parameters())

    def take(self, stand_ins: dict[int, Tensor]) -> None:
        """`stand_ins` take the place of some of the model's buffers, found by `id`."""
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

    def _precise(self, tensor: Tensor, known: dict[int, Tensor]) -> Tensor:
        if id(tensor) not in known:  # Stored, so that tied weights stay tied.
            slot = self._weights.by_id.get(id(tensor))
            value = tensor if slot is None else slot.precise()
            known[id(tensor)] = value.float() if value.dtype in HALF else value
        return known[id(tensor)]


class TimmPairs:
    """Each tensor of a `ModelEmaV3` with the model's, paired as timm does. That is slow, so it is done seldom."""

    def __init__(self, ema: Ema, model: nn.Module) -> None:
        self._ema, self._excluded, roots = ema, ema.exclude_buffers, (ema.module, model)
        modules = [*ema.modules(), *model.modules()]
        self._tables: list[dict] = [table for x in modules for table in (x._modules, x._parameters, x._buffers)]
        self._contents = list(self._look())
        self.copied: list[tuple[Tensor, Tensor]] = []
        if self._excluded:
            self.averaged = list(zip(*(root.parameters() for root in roots), strict=False))
            self.copied = list(zip(*(root.buffers() for root in roots), strict=False))
        else:  # A tied weight comes twice, and timm moves it twice.
            self.averaged = list(zip(*(root.state_dict(keep_vars=True).values() for root in roots), strict=False))
        held = set(map(id, self._contents))
        self.usable = all(
            id(x) in held and id(y) in held and x.shape == y.shape and x.dtype not in HALF for x, y in self.averaged
        )
        """False if timm rounds a half average at random, or a hook puts something else into a `state_dict()`."""

    def still_hold(self, ema: Ema) -> bool:
        same = ema is self._ema and ema.exclude_buffers == self._excluded
        return same and len(now := list(self._look())) == len(self._contents) and all(map(is_, now, self._contents))

    def _look(self) -> Iterator[object]:
        return chain.from_iterable(map(dict.values, self._tables))


class TimmEmaStep(EmaStep):
    """The formula of timm's own class is known, so a kernel can take a part of it, and the rest needs no copies."""

    copies_weights = False

    def __init__(self, ema: Ema, weights: Weights, count: int, pairs: TimmPairs) -> None:
        super().__init__(ema, weights, count)
        self._pairs, self._in_kernel = pairs, set[Slot]()
        self.rate: float = 1 - ema.get_decay(count)

    def averages(self) -> dict[Slot, Tensor]:
        """This rank's part of each trained weight's average."""
        by_id = self._weights.by_id
        return {by_id[id(x)]: local(average) for average, x in reversed(self._pairs.averaged) if id(x) in by_id}

    def leave_to_kernel(self, slots: Iterable[Slot]) -> None:
        self._in_kernel.update(slots)

    def take(self, stand_ins: dict[int, Tensor]) -> None:
        in_kernel, by_id = self._in_kernel, self._weights.by_id
        rate = self.rate if in_kernel else 1 - self.ema.get_decay(self._count)
        moved: list[tuple[Tensor, Tensor]] = []
        copied = [(average, stand_ins.get(id(source), source)) for average, source in self._pairs.copied]
        for average, source in self._pairs.averaged:
            if (slot := by_id.get(id(source))) in in_kernel:
                in_kernel.remove(slot)
                continue
            value = stand_ins.get(id(source), source) if slot is None else slot.precise()
            if not average.is_floating_point():
                copied.append((average, value))
            elif (
                value.dtype is average.dtype and value.device == average.device and (slot is None or value is slot.held)
            ):
                moved.append((local(average), local(value)))
            else:  # One at a time, since each is or needs a copy.
                average.lerp_(value.to(average.device, average.dtype), rate)
        for operator, pairs in ((partial(torch._foreach_lerp_, weight=rate), moved), (torch._foreach_copy_, copied)):
            for_each(operator, [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def is_timms_own(ema: Ema) -> bool:
    exact = (type(ema).__module__, type(ema).__name__) == ("timm.utils.model_ema", "ModelEmaV3")
    return exact and "update" not in vars(ema)
