"""Updating an EMA from the precise weights."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import brief
from .._base.guards import same_objects
from .._base.tensors import HALF, for_each, local
from .._step.plan import NO_AVERAGES
from .._step.stepper import Stepper
from .._weights.model import places, swapped
from .._weights.parameters import Parameters
from .._weights.storage import Storage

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
    """The step of an EMA for one update."""

    averages: Mapping[Storage, Tensor] = NO_AVERAGES
    """The tensors that our kernels may move in their pass."""

    def __init__(self, ema: Ema, parameters: Parameters) -> None:
        self.ema, self._parameters = ema, parameters
        self.stand_ins: Callable[[], dict[int, Tensor]] = dict
        """Gives tensors to take the place of some of the model's buffers, which are found by `id`."""

    @property
    def copies_weights(self) -> bool:
        """Whether `take` holds a float32 copy of many parameters at once."""
        mastered = {id(storage.param) for storage in self._parameters.masters}
        return any(each.dtype in HALF and id(each) not in mastered for each in self._parameters.model.parameters())

    def share_with(self, steppers: list[Stepper], count: int) -> None:
        """Let the kernels move the averages that they can. If this update is real, it will be number `count`."""

    def take(self, count: int) -> None:
        ema, model, stand_ins = self.ema, self._parameters.model, self.stand_ins()
        # An EMA reads the model itself, so the model has to show it the precise values for a while.
        swaps = [(place, self._precise(place[0][place[1]], stand_ins)) for place in places(model)]
        with swapped((place, value) for place, value in swaps if value is not place[0][place[1]]):
            if hasattr(ema, "update_parameters"):
                ema.update_parameters(model)
            elif "step" in inspect.signature(ema.update).parameters:
                ema.update(model, step=count)
            else:
                ema.update(model)  # timm's ModelEmaV2

    def _precise(self, tensor: Tensor, known: dict[int, Tensor]) -> Tensor:
        if id(tensor) not in known:  # Stored, so that tied weights stay tied.
            storage = self._parameters.by_id.get(id(tensor))
            value = tensor if storage is None else storage.read()
            known[id(tensor)] = value.float() if value.dtype in HALF else value
        return known[id(tensor)]


class TimmPairs:
    """Each tensor of a `ModelEmaV3` with the model's, paired as timm does. That is slow, so it is done seldom."""

    def __init__(self, ema: Ema, parameters: Parameters) -> None:
        self._key, roots = (id(ema), ema.exclude_buffers, parameters.version), (ema.module, parameters.model)
        modules = [*ema.modules(), *parameters.model.modules()]
        self._tables: list[dict] = [table for x in modules for table in (x._modules, x._parameters, x._buffers)]
        self._contents = self._look()
        self.copied: list[tuple[Tensor, Tensor]] = []
        if ema.exclude_buffers:
            self.averaged = list(zip(*(root.parameters() for root in roots), strict=False))
            self.copied = list(zip(*(root.buffers() for root in roots), strict=False))
        else:  # A tied weight comes twice, and timm moves it twice.
            self.averaged = list(zip(*(root.state_dict(keep_vars=True).values() for root in roots), strict=False))
        held, by_id = set(map(id, self._contents)), parameters.by_id
        self.usable = all(
            id(x) in held and id(y) in held and x.shape == y.shape and x.dtype not in HALF for x, y in self.averaged
        )
        """False if timm rounds a half average at random, or a hook puts something else into a `state_dict()`."""
        self.averages = {by_id[id(x)]: average for average, x in reversed(self.averaged) if id(x) in by_id}

    def still_hold(self, ema: Ema, parameters: Parameters) -> bool:
        same = self._key == (id(ema), ema.exclude_buffers, parameters.version)
        return same and same_objects(self._look(), self._contents)

    def _look(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))


class TimmEmaStep(EmaStep):
    """The formula of timm's own class is known, so a kernel can take a part of it, and the rest needs no copies."""

    copies_weights = False

    def __init__(self, ema: Ema, parameters: Parameters, pairs: TimmPairs) -> None:
        super().__init__(ema, parameters)
        self._pairs, self.averages, self._in_kernel = pairs, pairs.averages, set[Storage]()

    def share_with(self, steppers: list[Stepper], count: int) -> None:
        if any(each.runs_user_code for each in steppers):  # That code may change the weights after the pass.
            return
        self._rate = 1 - self.ema.get_decay(count)
        for stepper in steppers:
            self._in_kernel.update(stepper.move_averages(self._rate))

    def take(self, count: int) -> None:
        in_kernel, by_id, stand_ins = self._in_kernel, self._parameters.by_id, self.stand_ins()
        rate = self._rate if in_kernel else 1 - self.ema.get_decay(count)
        moved: list[tuple[Tensor, Tensor]] = []
        copied = [(average, stand_ins.get(id(source), source)) for average, source in self._pairs.copied]
        for average, source in self._pairs.averaged:
            if (storage := by_id.get(id(source))) in in_kernel:
                in_kernel.remove(storage)
                continue
            value = stand_ins.get(id(source), source) if storage is None else storage.read()
            is_copy = storage is not None and value is not storage.optimizer_param
            if not average.is_floating_point():
                copied.append((average, value))
            elif value.dtype is average.dtype and value.device == average.device and not is_copy:
                moved.append((local(average), local(value)))
            else:  # One at a time, since each is or needs a copy.
                average.lerp_(value.to(average.device, average.dtype), rate)
        for operator, pairs in ((partial(torch._foreach_lerp_, weight=rate), moved), (torch._foreach_copy_, copied)):
            for_each(operator, [pair[0] for pair in pairs], [pair[1] for pair in pairs])


class EmaPlanner:
    """Makes each update's `EmaStep`, and keeps timm's pairs for as long as they hold."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._pairs: TimmPairs | None = None

    def next_step(self, ema: Ema) -> EmaStep | None:
        exact = (type(ema).__module__, type(ema).__name__) == ("timm.utils.model_ema", "ModelEmaV3")
        if not exact or "update" in vars(ema):
            self._pairs = None
            return None if ema is None else EmaStep(ema, self._parameters)
        if self._pairs is None or not self._pairs.still_hold(ema, self._parameters):
            self._pairs = TimmPairs(ema, self._parameters)
        return TimmEmaStep(ema, self._parameters, self._pairs) if self._pairs.usable else EmaStep(ema, self._parameters)
