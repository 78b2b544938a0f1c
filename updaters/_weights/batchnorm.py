"""Keeping BatchNorm's running statistics through a bad batch."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import starmap
from operator import attrgetter

import torch
from torch import Tensor, nn

from .._base.scalars import Flag, Scalar, finite
from .._base.tensors import for_each, is_dtensor
from .model import Place, swapped

# A statistic has jumped if one window took it beyond this many times its old size plus 1.
_JUMP = 10


class RunningStats:
    """Each running mean and variance as of the last update, in one flat tensor per device.

    A bad batch reaches these in the forward pass, before any updater can skip it, and then stays in them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places: list[Place] = [
            (module._buffers, name)  # type: ignore[misc]
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var") and not is_dtensor(buffer)
        ]
        self._key: list[object] = []
        self._groups: list[list[Tensor]] = []
        self.restart()

    def __bool__(self) -> bool:
        return bool(self._places)

    def restart(self) -> None:
        """Start from the model as it is. It may still be loaded, so `before_forward` looks once more."""
        groups = self._buffers()
        self._saved = [torch.cat(buffers) for buffers in groups]
        self._versions = list(map(_versions, groups))
        self._provisional = True

    def before_forward(self) -> None:
        if self._provisional:
            with torch.inference_mode(False):
                self.repair(torch.Tensor.detach, skipped=False, write=False)

    def repair(
        self, to_scalar: Callable[[Tensor], Scalar], skipped: Flag, write: bool = True, keep: bool = True
    ) -> None:
        """Put the saved values in the place of non-finite ones, and of all if a skipped window made one jump.

        The result goes to the buffers with `write`, and becomes the saved values with `keep`.
        """
        groups, saved = self._buffers(), []
        versions = list(map(_versions, groups))
        for index, buffers in enumerate(groups):
            values = torch.cat(buffers)
            if index < len(self._saved) and self._saved[index].shape == values.shape:
                # BatchNorm's own writes leave the version alone. A load does not, and its values must stay.
                revert_jumps = skipped if self._versions[index] == versions[index] else False
                total = to_scalar(values.sum()) if revert_jumps is False else math.nan
                if isinstance(total, Tensor) or not math.isfinite(total):
                    values = _repaired(values, self._saved[index].to(values), revert_jumps)
                    if write:
                        _write(buffers, values)
            saved.append(values)
        if keep:
            self._saved, self._versions, self._provisional = saved, versions, False

    def as_saved(self) -> dict[int, Tensor]:
        """Each buffer's value at the last update, by its `id`, in float32 or wider."""
        values: dict[int, Tensor] = {}
        for buffers, saved in zip(self._buffers(), self._saved, strict=False):
            if sum(sizes := _sizes(buffers)) == len(saved):
                wide = saved.to(torch.promote_types(saved.dtype, torch.float32))
                values.update(zip(map(id, buffers), wide.split(sizes), strict=True))
        return values

    def as_of_now(self, fn: Callable[..., object]) -> Callable[..., object]:
        """`fn`, made to see the statistics as they are now, since a deferred call follows the next forward pass."""
        copies = [(some, torch.cat([table[name] for table, name in some])) for some in self._by_device()]
        return partial(_call_with, copies, fn) if copies else fn

    def state_dict(self) -> list[Tensor]:
        return list(self._saved)

    def load_state_dict(self, saved: list[Tensor]) -> None:
        self.restart()
        if [each.shape for each in saved] == [each.shape for each in self._saved]:
            self._saved = [new.to(old, copy=True) for new, old in zip(saved, self._saved, strict=True)]
            self._provisional = False

    def _buffers(self) -> list[list[Tensor]]:
        now = list(starmap(dict.get, self._places))
        key = [*map(id, now), *map(type, now)]
        if key != self._key:
            self._key, self._groups = key, [[table[name] for table, name in some] for some in self._by_device()]
        return self._groups

    def _by_device(self) -> list[list[Place]]:
        # Looked up each time, since moving or casting a model replaces its buffers.
        found = defaultdict(list)
        for place in self._places:
            buffer = place[0].get(place[1])
            if buffer is not None and type(buffer) is not nn.UninitializedBuffer and buffer.ndim == 1:
                found[buffer.device].append(place)
        return list(found.values())


def _repaired(values: Tensor, saved: Tensor, skipped: Flag) -> Tensor:
    good = finite(values)
    if skipped is not False:
        calm = (values.abs() <= _JUMP * (saved.abs() + 1)).all()
        good = good & (calm | ~skipped.to(calm.device) if isinstance(skipped, Tensor) else calm)
    return torch.where(good, values, saved)  # type: ignore[arg-type]


def _write(buffers: list[Tensor], values: Tensor) -> None:
    # Like BatchNorm's own writes, or another updater's graph through these layers would be stale.
    with torch.autograd._unsafe_preserve_version_counter(tuple(buffers)):
        for_each(torch._foreach_copy_, buffers, values.split(_sizes(buffers)))


def _call_with(copies: list[tuple[list[Place], Tensor]], fn: Callable[..., object], *args: object) -> None:
    """Call `fn` with copies in the buffers' places. What it writes to them is passed on."""
    swaps = []
    for some, values in copies:
        buffers = [table[name] for table, name in some]
        parts = values.split(_sizes(buffers))
        for place, buffer, part in zip(some, buffers, parts, strict=True):
            with torch.inference_mode(False):
                part = part.to(buffer, copy=True)  # safetensors refuses views of one tensor.
            swaps.append((place, buffer, part, part._version))
    try:
        with swapped((place, part) for place, _, part, _ in swaps):
            fn(*args)
    finally:
        for _, buffer, part, version in swaps:
            if part._version != version:
                buffer.data.copy_(part)


def _sizes(buffers: list[Tensor]) -> list[int]:
    return list(map(Tensor.numel, buffers))


def _versions(buffers: list[Tensor]) -> list[int]:
    return [*map(id, buffers), *map(attrgetter("_version"), buffers)]
