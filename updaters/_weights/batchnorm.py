"""Keeping BatchNorm's running statistics through a bad batch."""

import logging
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .._base.guards import same_objects
from .._base.optimizers import State
from .._base.parts import Commit, Load
from .._base.saved import read_all
from .._base.scalars import Flag, Scalar, finite
from .._base.tensors import for_each, is_dtensor
from .model import Place, plain_names, swapped

# A statistic has jumped if one window took it beyond this many times its old size plus 1.
_JUMP = 10
STATISTICS = ("running_mean", "running_var")


class RunningStats:
    """Each running mean and variance as of the last update, in one flat tensor per device.

    A bad batch reaches these in the forward pass, before any updater can skip it, and then stays in them.
    """

    def __init__(self, model: nn.Module) -> None:
        found = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in STATISTICS and not is_dtensor(buffer)
        ]
        self._model, self._layers = model, list(dict.fromkeys(module for module, _ in found))
        self._places: list[Place] = [(module._buffers, name) for module, name in found]  # type: ignore[misc]
        self._seen: list[object] = []
        self._groups: list[list[Tensor]] = []
        self._ids: list[int] = []
        self._saved: list[Tensor] = []
        self._provisional = self._resumes_window = False
        self.is_loading = False
        """Whether the updater itself loads the model. It then sets the saved values, or takes the load back."""
        self._restart([], open_window=False)
        self._watch_loads()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch_loads()

    def __bool__(self) -> bool:
        return bool(self._places)

    def before_forward(self) -> None:
        """Before the first update, the statistics may still have been set by other means than a load."""
        if self._provisional:
            self.note_load()
            self._provisional = False

    @torch.inference_mode(False)
    def note_load(self) -> None:
        """Keep the finite values that the model has now, before a forward pass can spoil them."""
        groups = self._buffers()
        if any(buffers[0].is_inference() for buffers in groups):  # Such a model is no longer trained.
            return
        if self._resumes_window:
            self._versions = self._read_versions()
        else:
            self.repair(Tensor.detach, skipped=False, write=False)

    def repair(
        self, to_scalar: Callable[[Tensor], Scalar], skipped: Flag, write: bool = True, keep: bool = True
    ) -> None:
        """Put the saved values in the place of non-finite ones, and of all if a skipped window made one jump.

        The result goes to the buffers with `write`, and becomes the saved values with `keep`.
        """
        groups, saved = self._buffers(), []
        versions = self._read_versions()
        for index, buffers in enumerate(groups):
            values = torch.cat(buffers)
            if index < len(self._saved) and (old := self._saved[index]).shape == values.shape and not old.is_meta:
                # BatchNorm's own writes leave the version alone. The user's do not, and their values must stay.
                revert_jumps = skipped if self._versions == versions else False
                total = to_scalar(values.sum()) if revert_jumps is False else math.nan
                if isinstance(total, Tensor) or not math.isfinite(total):
                    values = _repaired(values, old.to(values), revert_jumps)
                    if write:
                        _write(buffers, values)
            saved.append(values)
        if keep:
            self._saved, self._versions = saved, versions
        if keep and write:  # An update has ended.
            self._provisional = self._resumes_window = False

    @torch.inference_mode(False)
    def as_of_now(self, fn: Callable[..., object]) -> Callable[..., object]:
        """`fn`, made to see the statistics as they are now, since a deferred call follows the next forward pass."""
        copies: list[tuple[Place, Tensor]] = []
        for some in self._grouped_by("device", "dtype"):
            # This copies all in one launch. They are no views of one tensor, which safetensors would refuse.
            copies += zip(some, torch._foreach_mul([table[name] for table, name in some], 1), strict=True)
        return partial(_call_with, copies, fn) if copies else fn

    def state(self) -> State:
        """`names` are those of the buffers, in their order in the flat `values`."""
        names = {id(buffer): name for name, buffer in self._model.named_buffers()}
        wrapped = [names.get(id(buffer), "") for buffers in self._buffers() for buffer in buffers]
        return {"names": plain_names(self._model, wrapped), "values": list(self._saved)}

    def check(self, saved: State | None, load: Load) -> Commit:
        values = read_all(saved["values"]) if saved and saved["names"] in (None, self.state()["names"]) else []
        if not all(type(each) is Tensor and not each.is_sparse for each in values):
            raise ValueError("its running_stats are not plain tensors")
        for each in values:
            load.inspect("running_stats", each)
        return partial(self._restart, values, open_window=load.tree.get("window") is not None)

    def _restart(self, saved: list[Tensor], open_window: bool) -> None:
        """Without values that fit, start from the model as it is."""
        groups = self._buffers()
        self._saved, self._versions = list(map(torch.cat, groups)), self._read_versions()
        self._provisional = [each.shape for each in saved] != [each.shape for each in self._saved]
        # The model that was saved in an open window has later statistics, and may be loaded after this.
        self._resumes_window = open_window and not self._provisional
        if not self._provisional:
            self._saved = [new.to(old, copy=True) for new, old in zip(saved, self._saved, strict=True)]

    def _watch_loads(self) -> None:
        for layer in self._layers:
            weakref.finalize(self, layer.register_load_state_dict_post_hook(_LoadHook(self)).remove)

    def _buffers(self) -> list[list[Tensor]]:
        """One list for each device. Moving or casting a model replaces its buffers."""
        now: list[Any] = list(starmap(dict.get, self._places))
        if not same_objects(now, self._seen):
            self._groups = [[table[name] for table, name in some] for some in self._grouped_by("device")]
            self._seen, self._ids = [] if any(map(nn.parameter.is_lazy, now)) else now, list(map(id, now))
        return self._groups

    def _read_versions(self) -> list[list[int]]:
        return [self._ids, *map(_versions, self._groups)]

    def _grouped_by(self, *attributes: str) -> list[list[Place]]:
        found, key = defaultdict(list), attrgetter(*attributes)
        for place in self._places:
            buffer = place[0].get(place[1])
            if buffer is not None and type(buffer) is not nn.UninitializedBuffer and buffer.ndim == 1:
                found[key(buffer)].append(place)
        return list(found.values())


class _LoadHook:
    def __init__(self, stats: RunningStats) -> None:
        self._stats = weakref.ref(stats)

    def __call__(self, *_: object) -> None:
        if (stats := self._stats()) is not None and not stats.is_loading:
            stats.note_load()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model gets a function that does nothing, so its pickle opens without this package."""
        return partial, (logging.NullHandler.emit,)


def _repaired(values: Tensor, saved: Tensor, skipped: Flag) -> Tensor:
    good = finite(values)
    if skipped is not False:
        calm = (values.abs() <= _JUMP * (saved.abs() + 1)).all()
        good = good & (calm | ~skipped.to(calm.device) if isinstance(skipped, Tensor) else calm)
    return torch.where(good, values, saved)  # type: ignore[arg-type]


def _write(buffers: list[Tensor], values: Tensor) -> None:
    # Like BatchNorm's own writes, or another updater's graph through these layers would be stale.
    with torch.autograd._unsafe_preserve_version_counter(tuple(buffers)):
        alike = len(set(map(attrgetter("dtype"), buffers))) == 1
        copy: Any = torch._foreach_copy_ if alike else partial(for_each, torch._foreach_copy_)
        copy(buffers, values.split_with_sizes(_sizes(buffers)))


def _call_with(copies: list[tuple[Place, Tensor]], fn: Callable[..., object], *args: object) -> None:
    """Call `fn` with copies in the buffers' places. What it writes to them is passed on."""
    buffers = [table[name] for (table, name), _ in copies]
    with torch.inference_mode(False):  # The model may have been cast or moved since.
        parts = [part.to(buffer) for (_, part), buffer in zip(copies, buffers, strict=True)]
    versions = _versions(parts)
    try:
        with swapped(zip((place for place, _ in copies), parts, strict=True)):
            fn(*args)
    finally:
        written = [at for at, version in enumerate(_versions(parts)) if version != versions[at]]
        for_each(torch._foreach_copy_, [buffers[at].data for at in written], [parts[at] for at in written])


def _sizes(buffers: list[Tensor]) -> list[int]:
    return list(map(Tensor.numel, buffers))


def _versions(buffers: list[Tensor]) -> list[int]:
    return list(map(attrgetter("_version"), buffers))
