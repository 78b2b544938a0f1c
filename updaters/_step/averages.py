"""The moving averages of the precise weights. They move within the update, so they never trail."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._base.scalars import Flag, as_tensor
from .._base.tensors import PLAIN, copy_like, for_each, local
from .._kernels.job import is_dense, same_order
from .._weights.parameters import Parameters
from .._weights.storage import Storage
from ..averages import Average
from .stepper import Stepper


class Averages:
    """One float32 tensor for each `Average` and each trained parameter."""

    def __init__(self, settings: Sequence[Average], parameters: Parameters) -> None:
        self.settings, self._parameters = tuple(settings), parameters
        self.values: list[dict[Storage, Tensor]] = [{} for _ in settings]
        """A dict is replaced when its tensors are, since a plan knows the first one by its identity."""
        self._new: list[set[Storage]] = [set() for _ in settings]
        self._new_at = 0  # While this is the count of updates, the new ones have seen none.
        self._version, self._dense = -1, set[Storage]()
        self._rates: tuple[int, list[float]] = 0, []
        self._in_kernel: set[Storage] = set()

    def __bool__(self) -> bool:
        return bool(self.settings)

    @property
    def needs_count(self) -> bool:
        """Whether `prepare` has to be given the true count, and not one that trails by an update."""
        starting = any(self._new) or self._version != self._parameters.version
        return bool(self) and (starting or any(callable(each.decay) for each in self.settings))

    def started(self, index: int, count: int) -> dict[Storage, Tensor]:
        """The tensors of one average that have seen a real update, after `count` of them."""
        by_id, new = self._parameters.by_id, self._new[index] if count == self._new_at else ()
        pairs = ((by_id.get(id(x.param)), value) for x, value in self.values[index].items() if x not in new)
        return {x: value for x, value in pairs if x and x.shape == value.shape and not x.is_remote}

    def prepare(self, count: int) -> None:
        """Start from the weight each average that has seen no update, and follow parameters that have changed."""
        if not self or (not any(self._new) and self._version == self._parameters.version):
            return
        started = [self.started(index, count) for index in range(len(self.settings))]
        kept = [x for x in self._parameters.storages if _is_trained(x) or any(x in each for each in started)]
        for storage in kept:
            if type(part := local(storage.optimizer_param)) not in PLAIN and hasattr(part, "__tensor_flatten__"):
                name = self._parameters.name_of(storage.param)
                raise TypeError(f"averages need plain tensors, and {name} is a {type(part).__name__}. Use ema=.")
        self._new, self._new_at = [set(kept).difference(each) for each in started], count
        for index, values in enumerate(started):
            self.values[index].clear()  # So that each old tensor is freed as its successor is made.
            self.values[index] = {storage: _laid_out(values.pop(storage, None), storage) for storage in kept}
        self._version, self._dense = self._parameters.version, set(filter(_is_dense_float32, kept))

    def recount(self, old: int, new: int) -> None:
        """The count has changed, though there was no update."""
        self._new_at += new - old

    def load(self, saved: Sequence[Iterable[tuple[Storage, Tensor]]]) -> None:
        """What is not among these starts anew, from the weights as they are before the next update."""
        for index, old in enumerate(self.values):
            loaded = saved[index] if index < len(saved) else ()
            self.values[index] = {x: _copied(value, old.pop(x, None), x) for x, value in loaded}
        self._new, self._version = [set() for _ in self.settings], -1

    def share_with(self, steppers: list[Stepper], count: int) -> None:
        """Let our kernels move the first average in their pass. If this update is real, it will be number `count`."""
        self._rates = count, [1 - each.decay_at(count) for each in self.settings]
        self._in_kernel = set()
        if not any(each.runs_user_code for each in steppers):  # That code may change the weights after the pass.
            self._in_kernel.update(*(each.move_averages(self._rates[1][0]) for each in steppers))

    def move(self, count: int, skip: Flag) -> None:
        """Move all that the kernels have not, unless `skip` is true."""
        if skip is True or not self:
            return
        rates = self._rates[1] if self._rates[0] == count else [1 - each.decay_at(count) for each in self.settings]
        if len(rates) == 1 and len(self._in_kernel) == len(self.values[0]):
            return
        pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in rates]
        for storage in self.values[0]:
            if (first := int(storage in self._in_kernel)) == len(rates):
                continue
            weight = local(storage.read())
            for index in range(first, len(rates)):
                average = local(self.values[index][storage])
                if storage in self._dense:
                    pairs[index].append((average, weight))
                else:  # One at a time, since the precise weight is or needs a copy.
                    rate = as_tensor(rates[index], average.device, average.dtype)
                    rate = rate * ~skip.to(rate.device) if isinstance(skip, Tensor) else rate
                    average.lerp_(weight.to(average.dtype), rate)
        for some, rate_of_all in zip(pairs, rates, strict=True):
            _move_dense(some, rate_of_all, skip)


def _move_dense(pairs: list[tuple[Tensor, Tensor]], rate: float, skip: Flag) -> None:
    def lerp(averages: list[Tensor], weights: list[Tensor]) -> None:
        if not isinstance(skip, Tensor):
            torch._foreach_lerp_(averages, weights, rate)
            return
        # Only a fused step can skip on the device. This one is `average -= rate * (average - weight)`.
        options = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False, "maximize": True}
        found_inf = as_tensor(skip, averages[0].device, torch.float32)
        with torch.autograd._unsafe_preserve_version_counter(tuple(weights)):
            torch._fused_sgd_(averages, weights, [], weight_decay=1.0, lr=rate, found_inf=found_inf, **options)  # type: ignore[call-overload]

    for_each(lerp, [pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _is_trained(storage: Storage) -> bool:
    return storage.param.requires_grad and storage.shape is not None and not storage.is_remote


def _is_dense_float32(storage: Storage) -> bool:
    param = local(storage.optimizer_param)
    return param.dtype is torch.float32 and param.device.type in ("cpu", "cuda") and is_dense(param)


def _laid_out(average: Tensor | None, storage: Storage) -> Tensor:
    """The average, or else the weight, on the parameter's device and in its order in memory."""
    param = storage.optimizer_param
    if average is not None and average.device == param.device and same_order(local(average), local(param)):
        return average
    return _copied(average, None, storage)


def _copied(source: Tensor | None, target: Tensor | None, storage: Storage) -> Tensor:
    source = storage.read_merged() if source is None else source
    if target is not None and target.shape == source.shape:
        return target.copy_(source)
    return copy_like(source, storage.optimizer_param, torch.complex64 if source.is_complex() else torch.float32)
