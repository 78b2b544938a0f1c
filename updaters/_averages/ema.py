"""`ema=`: a second model of the user's, which follows the precise weights."""

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .._base.optimizers import State
from .._base.parts import Commit, Load, nothing
from .._base.saved import LeftOut
from .._base.scalars import Flag
from .._base.tensors import HALF, for_each, local
from .._base.wrapping import is_replaced, own_method, unwrap_all, wrap
from .._gradients.update import Update
from .._step.plan import NO_AVERAGES
from .._weights.batchnorm import STATISTICS
from .._weights.model import plain_names, swapped
from .._weights.modules import check_module
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .ema_pairs import TIMM, Ema, Pairs, precise_weights, update_name
from .follower import Follower, move_in_bulk, move_one

UnlessSkipped = Callable[[Update, Callable[[], None], object], None]
"""See `Device.unless_skipped`."""


class EmaFollower(Follower):
    """The formula of timm's `ModelEmaV3` is known, so it is skipped on the device. Any other EMA runs its own code."""

    def __init__(self, ema: Ema, parameters: Parameters, unless_skipped: UnlessSkipped) -> None:
        self._ema, self._parameters, self._unless_skipped = ema, parameters, unless_skipped
        self._pairs: Any = None
        self._method = update_name(ema)

    def start(self) -> None:
        if self._ema is not None and hasattr(type(self._ema), self._method):
            wrap(self._ema, self._method, self, _refuse_update)

    def stop(self) -> None:
        if self._ema is not None:
            unwrap_all(self._ema, self)

    def __bool__(self) -> bool:
        return self._ema is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pairs": None}

    def prepare(self, count: int) -> None:
        ema, self._count = self._ema, count
        if self._pairs is None or not self._pairs.still_hold(ema, self._parameters):
            self._pairs = Pairs(ema, self._parameters)
        is_timms = (type(ema).__module__, type(ema).__name__) == (TIMM, "ModelEmaV3") and not is_replaced(ema, "update")
        self._known = is_timms and self._pairs.in_place
        self.tensors, self.rate = (self._pairs.averages, 1 - ema.get_decay(count)) if self._known else (NO_AVERAGES, 0)

    def move(self, update: Update, moved: Collection[WeightStorage]) -> None:
        self._parameters.masters.merge()
        if self._known:
            self._move_as_timm(update.skip, set(moved))
        else:
            self._unless_skipped(update, self._run_its_code, [*self._ema.parameters(), *self._ema.buffers()])
        self._pairs.copy_frozen()

    def _move_as_timm(self, skip: Flag, moved: set[WeightStorage]) -> None:
        by_id, in_bulk, copied = precise_weights(self._parameters), [], list(self._pairs.copied)
        for (average, source), fits in zip(self._pairs.averaged, self._pairs.in_bulk, strict=True):
            if (storage := by_id.get(id(source))) in moved:
                moved.remove(storage)
                continue
            weight = source if storage is None else storage.read()
            if not average.is_floating_point():
                copied.append((average, weight))
            elif fits:
                in_bulk.append((local(average), local(weight)))
            else:
                move_one(average, weight, self.rate, skip)
        move_in_bulk(in_bulk, self.rate, skip)
        for_each(partial(_copy_unless, skip), [local(x) for x, _ in copied], [local(x) for _, x in copied])

    def _run_its_code(self) -> None:
        """An EMA reads the model itself, so the model has to show it the precise values for a while."""
        ema, model, by_id = self._ema, self._parameters.model, precise_weights(self._parameters)
        with swapped((place, None) for place in self._pairs.hidden):  # type: ignore[misc]
            shown = [(place, tensor) for place in self._pairs.places if (tensor := place[0][place[1]]) is not None]
            precise = {id(x): by_id[id(x)].read() if id(x) in by_id else x for _, x in shown}  # Ties stay ties.
            precise = {key: x.float() if x.dtype in HALF else x for key, x in precise.items()}
            with swapped((place, precise[id(x)]) for place, x in shown):
                update = own_method(ema, self._method)
                counts = self._method == "update" and "step" in inspect.signature(update).parameters
                update(model, **{"step": self._count} if counts else {})

    def state(self) -> State | None:
        if self._ema is None:
            return None
        state = self._ema.state_dict()
        return dict(zip(plain_names(self._ema, state), state.values(), strict=True))

    def check(self, saved: State | None, load: Load) -> Commit:
        ema, advice = self._ema, " (so load the model's weights into ema.module, unless it was built from them)"
        if saved is None or ema is None:
            if load.complete and saved is not ema:
                load.mismatches.append("only the state has an ema" if saved else f"only the updater has an ema{advice}")
            return nothing
        live = ema.state_dict(keep_vars=True)
        keys = dict(zip(plain_names(ema, live), live, strict=True))
        saved = {keys.get(key, key): value for key, value in saved.items()}
        if _shapes(saved) != _shapes(live):
            load.mismatches.append(f"its ema has other tensors than the updater's{advice}")
            return nothing

        def read(key: str, target: Tensor) -> Tensor:
            value = saved[key].read(target)
            learned = isinstance(target, nn.Parameter) or key.endswith(STATISTICS)  # A mask may hold inf by design.
            return load.inspect(f"{key} of the ema", value) if learned else value

        return check_module(ema, {k: x for k, x in saved.items() if not isinstance(x, LeftOut)}, live, read, load)


def _refuse_update(_: EmaFollower, call: "partial[Any]") -> None:
    raise RuntimeError(
        f"An updater has this EMA as ema=, and moves it after each real update, so {call.func.__name__}() would move "
        "it twice. Remove this call. To move the EMA yourself, set updater.ema = None."
    )


def _shapes(state: State) -> dict[str, object]:
    return {key: getattr(value, "shape", None) for key, value in state.items()}


def _copy_unless(skip: Flag, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if isinstance(skip, Tensor):
        old = _flatten_dense_tensors(targets)
        new = torch.where(skip.to(old.device), old, _flatten_dense_tensors(sources).to(old))
        sources = _unflatten_dense_tensors(new, targets)
    torch._foreach_copy_(list(targets), list(sources))
