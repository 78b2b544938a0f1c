"""The figures for each parameter that `watch_every` asks for."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from .._base.scalars import Scalar, as_tensor, times, wide_dtype
from .._base.tensors import is_dtensor, local, shard_count
from .._gradients.scaled import ScaledGradients
from .._ranks.ranks import Ranks
from .._step.stepper import Stepper
from .._weights.slot import Slot
from .._weights.weights import Weights

BySlot = dict[Slot, Tensor]

# In elements. Smaller portions would cost a step each, and save no memory to speak of.
_SMALLEST_PORTION = 2**16


class Watch:
    """Follows one update, and takes 2-norms of the gradients, the weights and their changes."""

    def __init__(self, grads: ScaledGradients, weights: Weights) -> None:
        self._meter, self._divisor, self._weights = grads.meter, grads.divisor, weights
        self._watched = dict.fromkeys(grads.slots)
        gradients = {slot: grad for group in grads.groups.values() for slot, grad in zip(*group, strict=True)}
        self._gradient_norms = self._norms(gradients)
        self._weight_norms: BySlot = {}
        self._change_norms: BySlot = {}
        self._earlier_changes: BySlot = {}

    def parts(self, stepper: Stepper) -> Iterator[list[Slot]]:
        """The slots to step next. Their old weights are kept meanwhile, so they come a few at a time if they can."""
        for slots in _portions(stepper.slots) if stepper.can_split else [stepper.slots]:
            copies = {slot: slot.precise_copy() for slot in slots if slot in self._watched}
            self._weight_norms = self._norms(copies) | self._weight_norms
            yield slots
            self._measure_changes(copies)
            copies.clear()

    def figures(self, ranks: Ranks) -> tuple[tuple[str | None, ...], Tensor]:
        """The `names` and `figures` of a result's `Details`."""
        for slot in self._watched:
            if slot not in self._weight_norms:  # The update was skipped.
                self._weight_norms |= self._norms({slot: local(slot.precise())})
        # Each slot gets a column, so that all ranks gather tables of one shape, whichever gradients they have.
        slots, zero = self._weights.in_model_order(), self._on_device(0.0)
        rows = self._gradient_norms, self._weight_norms, self._change_norms
        table = torch.stack([row.get(slot, zero) for row in rows for slot in slots])
        if ranks.many and any(is_dtensor(slot.weight) for slot in slots):
            table = ranks.gather(table).square().mean(0).sqrt()
        gradient, weight, change = table.view(len(rows), -1)
        names = tuple(slot.name if slot in self._watched else None for slot in slots)
        return names, torch.stack([gradient / self._divisor, weight, torch.where(weight > 0, change / weight, 0.0)])

    def _measure_changes(self, copies: BySlot) -> None:
        """Turn copies of the old weights into their differences from the new ones, and take those norms."""
        for slot, copy in copies.items():
            slot.subtract_precise_from(copy)
            if self._weights.repeated:  # A second optimizer may step the same tensor.
                self._earlier_changes[slot] = copy.add_(self._earlier_changes.get(slot, 0))
        self._change_norms |= self._norms(copies)

    def _norms(self, tensors: BySlot) -> BySlot:
        """Of a shard, the norm is scaled so that its root mean square over the ranks is the whole tensor's."""
        groups: dict[tuple[torch.device, torch.dtype, int], BySlot] = defaultdict(dict)
        for slot, tensor in tensors.items():
            if tensor.numel():
                groups[tensor.device, tensor.dtype, shard_count(slot.weight)][slot] = tensor
        norms: BySlot = {}
        for (_, _, shards), group in groups.items():
            each = self._on_device(times(self._measure_each(list(group.values())), shards**0.5))
            norms.update(zip(group, each, strict=False))
        return norms

    def _measure_each(self, tensors: list[Tensor]) -> Tensor:
        measure = self._meter.measure
        each = measure(tensors, 2).each
        return torch.stack([self._on_device(measure([x], 2).joint) for x in tensors]) if each is None else each

    def _on_device(self, value: Scalar) -> Tensor:
        return as_tensor(value, self._meter.device, wide_dtype(self._meter.device))


def _portions(slots: list[Slot]) -> Iterator[list[Slot]]:
    """Runs of slots, each with at most as many elements as the largest tensor."""
    sizes = [0 if slot.grad is None else slot.weight.numel() for slot in slots]
    limit, start, total = max([_SMALLEST_PORTION, *sizes]), 0, 0
    for at, size in enumerate(sizes):
        if total + size > limit:
            yield slots[start:at]
            start, total = at, 0
        total += size
    yield slots[start:]
