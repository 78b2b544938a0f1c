"""Which EMAs an updater takes, and which of their tensors goes with which of the model's."""

import inspect
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .._base.checks import brief
from .._base.guards import holds, make_guard, same_objects
from .._base.tensors import HALF, PLAIN, local
from .._base.wrapping import is_replaced
from .._ranks.fsdp import sharded_modules
from .._weights.model import places
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .follower import can_move_in_bulk

Ema = Any
"""timm's `ModelEmaV3`, torch's `AveragedModel`, or a module with the method of either."""

TIMM, _TORCH = "timm.utils.model_ema", "torch.optim.swa_utils"


def check_ema(name: str, ema: Ema) -> None:
    method = _update_method(ema)
    if not isinstance(ema, nn.Module) or not callable(method) or not inspect.signature(method).parameters:
        raise TypeError(
            f"{name}={brief(ema)} is not an EMA that can be updated from a model. Pass timm's ModelEmaV3 or torch's "
            "AveragedModel, or leave it out and update yours after each real update."
        )
    # `Pairs` looks at the rest, since the model says which parameters are frozen.
    _refuse_half(ema, (x for x in ema.parameters() if x.requires_grad or _library(ema) not in (TIMM, _TORCH)))


def update_name(ema: Ema) -> str:
    return "update_parameters" if hasattr(ema, "update_parameters") else "update"


def _update_method(ema: Ema) -> Any:
    """That of its class, unless the user has replaced it."""
    name = update_name(ema)
    if isinstance(ema, nn.Module) and hasattr(type(ema), name) and not is_replaced(ema, name):
        return getattr(type(ema), name).__get__(ema)
    return getattr(ema, name, None)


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


def precise_weights(parameters: Parameters) -> Mapping[int, WeightStorage]:
    """By a parameter's `id`. Where they have owners no rank has them all, so an EMA follows the model's weights."""
    return {} if parameters.placement.has_owners else parameters.by_id


class Pairs:
    """Each tensor of an EMA with the model's. Pairing is slow, so it is repeated only when either has changed."""

    def __init__(self, ema: Ema, parameters: Parameters) -> None:
        self._key, self._sharded = self._key_of(ema, parameters), sharded_modules(ema)
        self.reshard()
        modules, library = [*ema.modules(), *parameters.model.modules()], _library(ema)
        self._tables: list[dict] = [table for x in modules for table in (x._modules, x._parameters, x._buffers)]
        self._contents, self.places = self._look(), places(parameters.model)
        pairs, self.copied = self._pair(ema, parameters.model) if library in (TIMM, _TORCH) else ([], [])
        self.frozen = [pair for pair in pairs if _must_be_copied(*pair, library)]
        frozen, held = set(map(id, chain(*self.frozen))), set(map(id, self._contents))
        by_id = precise_weights(parameters)
        _refuse_half(ema, (each for each in ema.parameters() if id(each) not in frozen))
        self.hidden = [place for place in [*places(ema), *self.places] if id(place[0][place[1]]) in frozen]
        self.averaged = [pair for pair in pairs if id(pair[0]) not in frozen]
        self.in_place = all(id(x) in held and id(y) in held and x.dtype not in HALF for x, y in self.averaged)
        """False if timm rounds a half average at random, or a hook puts something else into a `state_dict()`."""
        self.averages = {by_id[id(x)]: average for average, x in reversed(self.averaged) if id(x) in by_id}
        first: dict[int, int] = {}  # A tied weight's second move has to wait for its first.
        self.in_bulk = [
            first.setdefault(id(average), at) == at
            and can_move_in_bulk(average, getattr(by_id.get(id(x)), "stepped", x))
            for at, (average, x) in enumerate(self.averaged)
        ]
        self._guarded = [each for each in self._contents if isinstance(each, Tensor)]
        self._guard = make_guard(self._guarded)

    def reshard(self) -> None:
        """A forward pass of a sharded EMA leaves gathered copies in the place of its averages."""
        for module in self._sharded:
            module.reshard()

    def still_hold(self, ema: Ema, parameters: Parameters) -> bool:
        self.reshard()
        same = self._key == self._key_of(ema, parameters) and same_objects(self._look(), self._contents)
        return same and holds(self._guard, self._guarded)

    def copy_frozen(self) -> None:
        for average, source in self.frozen:
            average.copy_(source)

    @staticmethod
    def _pair(ema: Ema, model: nn.Module) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor]]]:
        """The pairs that the EMA's own code averages, and those that it copies."""
        roots = ema.module, model
        if _library(ema) == TIMM and not getattr(ema, "exclude_buffers", False):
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
