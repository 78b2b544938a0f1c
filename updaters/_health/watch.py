"""The figures for each parameter that `watch_every` asks for."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from .._base.scalars import Scalar, as_tensor, times, wide_dtype
from .._base.tensors import PLAIN, is_dtensor, local, shard_count
from .._gradients.scaled import ScaledGradients
from .._ranks.ranks import Ranks
from .._step.stepper import Stepper
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage

ByStorage = dict[WeightStorage, Tensor]

# In elements. Smaller portions would cost a step each, and save no memory to speak of.
_SMALLEST_PORTION = 2**16


class Watch:
    """Follows one update, and takes 2-norms of the gradients, the weights and their changes."""

    def __init__(self, grads: ScaledGradients, parameters: Parameters) -> None:
        self._backend, self._divisor, self._parameters = grads.backend, grads.divisor, parameters
        parameters.masters.merge()
        self._watched = dict.fromkeys(grads.scattered.storages or grads.storages)
        gradients = {x: grad for group in grads.groups.values() for x, grad in zip(*group[:2], strict=True)}
        self._gradient_norms = self._norms(gradients)
        self._weight_norms: ByStorage = {}
        self._change_norms: ByStorage = {}
        self._earlier_changes: ByStorage = {}

    def parts(self, stepper: Stepper) -> Iterator[list[WeightStorage]]:
        """The storages to step next. Their old weights are kept meanwhile, so they come a few at a time if they can."""
        for storages in _portions(stepper.storages) if stepper.can_split else [stepper.storages]:
            copies = {storage: _plain(storage.read_copy()) for storage in storages if storage in self._watched}
            self._weight_norms = self._norms(copies) | self._weight_norms
            yield storages
            self._measure_changes(copies)
            copies.clear()

    def figures(self, ranks: Ranks) -> tuple[tuple[str | None, ...], Tensor]:
        """The `names` and `figures` of a result's `Details`."""
        for storage in self._watched:
            if storage not in self._weight_norms and not storage.is_remote:  # The update was skipped.
                self._weight_norms |= self._norms({storage: _plain(local(storage.read()))})
        # Each storage gets a column, so that all ranks gather tables of one shape, whichever gradients they have.
        storages, zero = self._parameters.in_model_order(), self._on_device(0.0)
        rows = self._gradient_norms, self._weight_norms, self._change_norms
        table = torch.stack([row.get(storage, zero) for row in rows for storage in storages])
        if ranks.many and any(is_dtensor(storage.param) for storage in storages):
            table = ranks.gather(table).square().mean(0).sqrt()
        elif self._parameters.placement.has_owners:  # Only the owner has measured all three.
            table = ranks.gather(table).amax(0)
        gradient, weight, change = table.view(len(rows), -1)
        names = tuple(storage.name if storage in self._watched else None for storage in storages)
        return names, torch.stack([gradient / self._divisor, weight, torch.where(weight > 0, change / weight, 0.0)])

    def _measure_changes(self, copies: ByStorage) -> None:
        """Turn copies of the old weights into their differences from the new ones, and take those norms."""
        for storage, copy in copies.items():
            if type(local(storage.stepped)) in PLAIN:
                storage.subtract_from(copy)
            else:
                copy.sub_(_plain(local(storage.read())))
            if self._parameters.repeated:  # A second optimizer may step the same tensor.
                self._earlier_changes[storage] = copy.add_(self._earlier_changes.get(storage, 0))
        self._change_norms |= self._norms(copies)

    def _norms(self, tensors: ByStorage) -> ByStorage:
        """Of a shard, the norm is scaled so that its root mean square over the ranks is the whole tensor's."""
        groups: dict[tuple[torch.device, torch.dtype, int], ByStorage] = defaultdict(dict)
        for storage, tensor in tensors.items():
            if tensor.numel():
                groups[tensor.device, tensor.dtype, shard_count(storage.param)][storage] = tensor
        norms: ByStorage = {}
        for (_, _, shards), group in groups.items():
            each = self._on_device(times(self._measure_each(list(group.values())), shards**0.5))
            norms.update(zip(group, each, strict=False))
        return norms

    def _measure_each(self, tensors: list[Tensor]) -> Tensor:
        measure = self._backend.measure
        each = measure(tensors, 2).each
        return torch.stack([self._on_device(measure([x], 2).joint) for x in tensors]) if each is None else each

    def _on_device(self, value: Scalar) -> Tensor:
        return as_tensor(value, self._backend.device, wide_dtype(self._backend.device))


def _plain(tensor: Tensor) -> Tensor:
    """A tensor subclass, such as a quantised weight, has few operators. Copying its values out is one of them."""
    if type(tensor) in PLAIN:
        return tensor
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    values.copy_(tensor)
    return values


def _portions(storages: list[WeightStorage]) -> Iterator[list[WeightStorage]]:
    """Runs of storages, each with at most as many elements as the largest tensor."""
    sizes = [0 if storage.grad is None else storage.param.numel() for storage in storages]
    limit, start, total = max([_SMALLEST_PORTION, *sizes]), 0, 0
    for at, size in enumerate(sizes):
        if total + size > limit:
            yield storages[start:at]
            start, total = at, 0
        total += size
    yield storages[start:]
