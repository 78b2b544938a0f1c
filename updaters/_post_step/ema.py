"""Updating an EMA from the precise weights."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .._base.checks import brief
from .._base.guards import same_objects
from .._base.tensors import HALF, PLAIN, for_each, local
from .._ranks.fsdp import sharded_modules
from .._step.plan import NO_AVERAGES
from .._step.stepper import Stepper
from .._weights.model import places, swapped
from .._weights.parameters import Parameters
from .._weights.storage import Storage

Ema = Any
"""timm's `ModelEmaV3`, torch's `AveragedModel`, or a module with the method of either."""

_TIMM, _TORCH = "timm.utils.model_ema", "torch.optim.swa_utils"


def check_ema(name: str, ema: Ema) -> None:
    method = _update_method(ema)
    if not isinstance(ema, nn.Module) or not callable(method) or not inspect.signature(method).parameters:
        raise TypeError(
            f"{name}={brief(ema)} is not an EMA that can be updated from a model. Pass timm's ModelEmaV3 or torch's "
            "AveragedModel, or leave it out and update yours after each real update."
        )
    # `Pairs` looks at the rest, since the model says which parameters are frozen.
    _refuse_half(ema, (x for x in ema.parameters() if x.requires_grad or _library(ema) not in (_TIMM, _TORCH)))


def _update_method(ema: Ema) -> Any:
    return getattr(ema, "update_parameters", None) or getattr(ema, "update", None)


def _library(ema: Ema) -> str | None:
    """The module whose code updates this EMA."""
    return getattr(_update_method(ema), "__module__", None)


def _refuse_half(ema: Ema, averages: Iterable[Tensor]) -> None:
    if any(each.dtype in HALF for each in averages):
        fix = "Call ema.float() first."
        if any(map(_is_subclass, ema.parameters())):
            fix = "Set p.data = p.data.float() for each of its trained parameters, and leave quantised ones alone."
        raise ValueError(
            f"ema={type(ema).__name__} is in half precision, where small changes round away and the average stops "
            f"moving. {fix}"
        )


def _is_subclass(tensor: Tensor) -> bool:
    return type(local(tensor)) not in PLAIN


def check_ema_covers(ema: Ema, modules: nn.Module) -> None:
    """For an updater that was given a list of modules or None. An EMA pairs tensors by their order alone."""
    if ema is not None and [x.shape for x in ema.parameters()] != [x.shape for x in modules.parameters()]:
        raise ValueError(
            f"ema={type(ema).__name__} does not have the parameters of model. Build it from "
            "torch.nn.ModuleList(model), or pass as model the one module that it averages."
        )


def _zip_checked(averages: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pair an EMA's tensors with the model's by position, as timm and torch do, and refuse pairs that do not match."""
    # Wrappers such as DDP and torch.compile add parts to a name.
    paths = [
        [[x for x in name.split(".") if x != "module" and x[:1] != "_"] for name in d] for d in (averages, sources)
    ]
    # Modules may be named otherwise in the two. Their names count only if tensors have been added or reordered.
    moved = len(averages) != len(sources) or sorted(paths[0]) == sorted(paths[1])
    for name, other, path, other_path in zip(averages, sources, *paths, strict=False):
        parts = min(len(path), len(other_path)) if moved else 1
        # Pruning calls `weight` `weight_orig`, and a parametrization `weight.original`.
        renamed = path[-1:] != other_path[-1:] and "".join(path[-1:]) in ".".join(other_path[-2:])
        shapes = [[n for n in getattr(x, "shape", ()) if n != 1] for x in (averages[name], sources[other])]
        if (path[-parts:] != other_path[-parts:] and not renamed) or shapes[0] != shapes[1]:
            raise ValueError(
                f"The EMA pairs tensors by position, and its {name} no longer matches the model's {other} in name or "
                "shape. Make the same change to ema.module as to the model, or assign a new EMA to updater.ema."
            )
    return list(zip(averages.values(), sources.values(), strict=False))


def _must_be_copied(average: Tensor, source: Tensor, library: str | None) -> bool:
    """Averaging would round a frozen half weight, and destroy one whose elements are packed bits."""
    if not isinstance(source, nn.Parameter) or source.requires_grad:
        return False
    return average.dtype in HALF or _is_subclass(source) if average.is_floating_point() else library == _TORCH


def _precise_weights(parameters: Parameters) -> Mapping[int, Storage]:
    """By a parameter's `id`. With `shard_state` no rank has them all, so an EMA follows the model's own weights."""
    return {} if parameters.owners else parameters.by_id


class Pairs:
    """Each tensor of an EMA with the model's. Pairing is slow, so it is repeated only when either has changed."""

    def __init__(self, ema: Ema, parameters: Parameters) -> None:
        self._key, self._sharded = self._key_of(ema, parameters), sharded_modules(ema)
        self.reshard()
        modules, library = [*ema.modules(), *parameters.model.modules()], _library(ema)
        self._tables: list[dict] = [table for x in modules for table in (x._modules, x._parameters, x._buffers)]
        self._contents, self.places = self._look(), places(parameters.model)
        pairs, self.copied = self._pair(ema, parameters.model) if library in (_TIMM, _TORCH) else ([], [])
        self.frozen = [pair for pair in pairs if _must_be_copied(*pair, library)]
        frozen, held = set(map(id, chain(*self.frozen))), set(map(id, self._contents))
        by_id = _precise_weights(parameters)
        _refuse_half(ema, (each for each in ema.parameters() if id(each) not in frozen))
        self.hidden = [place for place in [*places(ema), *self.places] if id(place[0][place[1]]) in frozen]
        self.averaged = [pair for pair in pairs if id(pair[0]) not in frozen]
        self.in_place = all(id(x) in held and id(y) in held and x.dtype not in HALF for x, y in self.averaged)
        """False if timm rounds a half average at random, or a hook puts something else into a `state_dict()`."""
        self.averages = {by_id[id(x)]: average for average, x in reversed(self.averaged) if id(x) in by_id}

    def reshard(self) -> None:
        """A forward pass of a sharded EMA leaves gathered copies in the place of its averages."""
        for module in self._sharded:
            module.reshard()

    def still_hold(self, ema: Ema, parameters: Parameters) -> bool:
        self.reshard()
        return self._key == self._key_of(ema, parameters) and same_objects(self._look(), self._contents)

    def copy_frozen(self) -> None:
        for average, source in self.frozen:
            average.copy_(source)

    @staticmethod
    def _pair(ema: Ema, model: nn.Module) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor]]]:
        """The pairs that the EMA's own code averages, and those that it copies."""
        roots = ema.module, model
        if _library(ema) == _TIMM and not getattr(ema, "exclude_buffers", False):
            # A tied weight comes twice, and timm moves it twice.
            return _zip_checked(*(root.state_dict(keep_vars=True) for root in roots)), []
        if getattr(ema, "use_buffers", False):
            return _zip_checked(*(dict(chain(root.named_parameters(), root.named_buffers())) for root in roots)), []
        averaged = _zip_checked(*(dict(root.named_parameters()) for root in roots))
        return averaged, _zip_checked(*(dict(root.named_buffers()) for root in roots))

    @staticmethod
    def _key_of(ema: Ema, parameters: Parameters) -> object:
        return ema, _library(ema), getattr(ema, "exclude_buffers", None), parameters.version

    def _look(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._tables)))


class EmaStep:
    """The step of an EMA for one update."""

    averages: Mapping[Storage, Tensor] = NO_AVERAGES
    """The tensors that our kernels may move in their pass."""

    def __init__(self, ema: Ema, parameters: Parameters, pairs: Pairs) -> None:
        self.ema, self._parameters, self._pairs = ema, parameters, pairs
        self.stand_ins: Callable[[], dict[int, Tensor]] = dict
        """Gives tensors to take the place of some of the model's buffers, which are found by `id`."""

    @property
    def copies_weights(self) -> bool:
        """Whether `take` holds a float32 copy of many parameters at once."""
        mastered = {key for key, storage in _precise_weights(self._parameters).items() if storage.has_master}
        return any(each.dtype in HALF and id(each) not in mastered for each in self._parameters.model.parameters())

    def share_with(self, steppers: list[Stepper], count: int) -> None:
        """Let the kernels move the averages that they can. If this update is real, it will be number `count`."""

    def take(self, count: int) -> None:
        ema, model, stand_ins = self.ema, self._parameters.model, self.stand_ins()
        # On a deferring class, the user's code has run since the update.
        pairs = self._pairs if self._pairs.still_hold(ema, self._parameters) else Pairs(ema, self._parameters)
        # An EMA reads the model itself, so the model has to show it the precise values for a while.
        with swapped((place, None) for place in pairs.hidden):  # type: ignore[misc]
            shown = [(place, tensor) for place in pairs.places if (tensor := place[0][place[1]]) is not None]
            with swapped((place, value) for place, x in shown if (value := self._precise(x, stand_ins)) is not x):
                if hasattr(ema, "update_parameters"):
                    ema.update_parameters(model)
                elif "step" in inspect.signature(ema.update).parameters:
                    ema.update(model, step=count)
                else:
                    ema.update(model)  # timm's ModelEmaV2
        pairs.copy_frozen()

    def _precise(self, tensor: Tensor, known: dict[int, Tensor]) -> Tensor:
        if id(tensor) not in known:  # Stored, so that tied weights stay tied.
            storage = _precise_weights(self._parameters).get(id(tensor))
            value = tensor if storage is None else storage.read()
            known[id(tensor)] = value.float() if value.dtype in HALF else value
        return known[id(tensor)]


class TimmEmaStep(EmaStep):
    """The formula of timm's own class is known, so a kernel can take a part of it, and the rest needs no copies."""

    copies_weights = False

    def __init__(self, ema: Ema, parameters: Parameters, pairs: Pairs) -> None:
        super().__init__(ema, parameters, pairs)
        self.averages, self._in_kernel = pairs.averages, set[Storage]()

    def share_with(self, steppers: list[Stepper], count: int) -> None:
        if any(each.runs_user_code for each in steppers):  # That code may change the weights after the pass.
            return
        self._rate = 1 - self.ema.get_decay(count)
        for stepper in steppers:
            self._in_kernel.update(stepper.move_averages(self._rate))

    def take(self, count: int) -> None:
        self._pairs.reshard()
        self._pairs.copy_frozen()
        in_kernel, by_id, stand_ins = self._in_kernel, _precise_weights(self._parameters), self.stand_ins()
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
    """Makes each update's `EmaStep`, and keeps the pairs for as long as they hold."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._pairs: Pairs | None = None

    def next_step(self, ema: Ema) -> EmaStep | None:
        if ema is None:
            self._pairs = None
            return None
        if self._pairs is None or not self._pairs.still_hold(ema, self._parameters):
            self._pairs = Pairs(ema, self._parameters)
        exact = (type(ema).__module__, type(ema).__name__) == (_TIMM, "ModelEmaV3") and "update" not in vars(ema)
        return (TimmEmaStep if exact and self._pairs.in_place else EmaStep)(ema, self._parameters, self._pairs)
