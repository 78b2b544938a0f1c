"""The figures for each parameter that `watch_every` asks for."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from .._base.scalars import as_tensor, wide_dtype
from .._base.tensors import is_dtensor, local, shard_count
from .._gradients.norms import measure_each
from .._gradients.scaled import ScaledGradients
from .._ranks.ranks import Ranks
from .._step.stepper import Stepper
from .._weights.slot import Slot
from .._weights.weights import Weights


class Watch:
    """Follows one update, with 2-norms of this rank's tensors. The host reads none of them."""

    def __init__(self, grads: ScaledGradients) -> None:
        self._meter, self._divisor, self._slots = grads.meter, grads.divisor, set(grads.slots)
        self._gradients: dict[Slot, Tensor] = {}
        self._weights: dict[Slot, Tensor] = {}
        self._changes: dict[Slot, Tensor] = {}
        for group in grads.groups.values():
            self._gradients.update(self._norms(dict(zip(*group, strict=True))))

    def parts(self, stepper: Stepper) -> Iterator[list[Slot]]:
        """The slots to step next. Their old weights are kept meanwhile, so they come a few at a time if they can."""
        for slots in _portions(stepper.slots) if stepper.can_split else [stepper.slots]:
            before = {slot: _copy_of(slot) for slot in slots if slot in self._slots}
            self._weights = self._norms(before) | self._weights
            yield slots
            self._changes.update(self._norms({slot: old.sub_(local(slot.precise())) for slot, old in before.items()}))
            before.clear()

    def figures(self, weights: Weights, ranks: Ranks) -> tuple[tuple[str, ...], Tensor | None]:
        """The names, and rows of gradient norms, weight norms and update ratios."""
        for slot in self._slots - self._weights.keys():  # The update was skipped.
            self._weights.update(self._norms({slot: local(slot.precise())}))
        slots, device = weights.in_model_order(), self._meter.device
        sharded = ranks.many and any(is_dtensor(slot.weight) for slot in slots)
        # All ranks must gather rows of one length, whichever gradients they have.
        slots = slots if sharded else [slot for slot in slots if slot in self._slots]
        if not slots:
            return (), None
        zero, rows = as_tensor(0.0, device, wide_dtype(device)), (self._gradients, self._weights, self._changes)
        columns = [[row.get(slot, zero) for row in rows] for slot in slots]
        if sharded:
            columns = [[x * shard_count(s.weight) ** 0.5 for x in c] for s, c in zip(slots, columns, strict=True)]
        table = torch.stack([norm for column in columns for norm in column])
        if sharded:
            table = ranks.gather(table).square().mean(0).sqrt()
            table = torch.cat(
                [x for slot, x in zip(slots, table.split(3), strict=True) if slot in self._slots] or [table[:0]]
            )
        gradient, weight, change = table.view(-1, 3).unbind(1)
        figures = [gradient / self._divisor, weight, torch.where(weight > 0, change / weight, 0.0)]
        return tuple(slot.name for slot in slots if slot in self._slots), torch.stack(figures)

    def _norms(self, tensors: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        alike: dict[object, dict[Slot, Tensor]] = defaultdict(dict)
        for slot, tensor in tensors.items():
            if tensor.numel():
                alike[tensor.device, tensor.dtype][slot] = tensor
        norms: dict[Slot, Tensor] = {}
        for group in alike.values():
            each = self._meter.measure(list(group.values()), 2).each
            each = measure_each(list(group.values()), 2).each if each is None else each
            assert each is not None
            norms.update(zip(group, as_tensor(each, self._meter.device, wide_dtype(self._meter.device)), strict=False))
        return norms


def _copy_of(slot: Slot) -> Tensor:
    precise = slot.precise()
    return local(precise).clone() if precise is slot.held else local(precise)


def _portions(slots: list[Slot]) -> Iterator[list[Slot]]:
    """Runs of slots, none with more elements than the largest tensor."""
    limit = max((slot.weight.numel() for slot in slots if slot.grad is not None), default=0)
    portion: list[Slot] = []
    size = 0
    for slot in slots:
        count = 0 if slot.grad is None else slot.weight.numel()
        if size + count > limit:
            yield portion
            portion, size = [], 0
        portion.append(slot)
        size += count
    yield portion
