"""float32 master weights for half-precision parameters."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.optimizers import is_second_order
from .._base.snapshot import reachable
from .._base.tensors import HALF, copy_like, for_each, is_dtensor, local, merged
from .eight_bit import join_weight
from .slot import Slot

logger = logging.getLogger("updaters")

_MARK = "_updaters_master"
_LOADED = -1  # No weight has this version, so a loaded master is always compared with its weight.


class MasterSlot(Slot):
    """The optimizer steps a float32 master, and the model's half weight is its rounded copy.

    A write to either side shows in its `_version`, which is how the two are kept in step.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        self.held = self.total = nn.Parameter(weight.detach().float())
        if type(weight) is nn.Parameter:
            vars(self.held).update(vars(weight))  # Some optimizers read tags that the user put on a parameter.
        setattr(self.held, _MARK, True)
        self._extra_bits: Tensor | None = None
        self.note_agreement()
        self.trained = False
        """Whether the master may have digits that the weight lacks."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has other tensors, with other versions and without the mark."""
        super().__setstate__(state)
        self._versions = _LOADED, _version(self.held)
        setattr(self.held, _MARK, True)

    def note_agreement(self) -> None:
        """Record that the weight is the rounded master now."""
        self._versions, self.trained = (_version(self.weight), _version(self.held)), True

    @property
    def loaded(self) -> bool:
        return self._versions[0] == _LOADED

    def merge_model_write(self, keep_edit: bool = False, via: Callable[[Tensor], Tensor] = local) -> None:
        """Take in a load or a clamp of the weight. Elements that it left alone keep their extra digits.

        With `keep_edit`, a master that was itself written to stays. `via` gives the tensors to compute with.
        """
        if self._model_was_written(keep_edit):
            self.merge(via)

    def to_save(self) -> Tensor:
        """The master as a merge would leave it. The live one stays, since the write may be about to be taken back."""
        if self._model_was_written(keep_edit=True) and self._extra_bits is not None:
            self.merge()
        saved = self.held.detach()
        if self._model_was_written(keep_edit=True):
            values = merged(local(self.weight), local(saved))
            if not torch.equal(values, local(saved)):
                saved = saved.clone()
                local(saved).copy_(values)
        return saved

    def _model_was_written(self, keep_edit: bool) -> bool:
        weight_version, master_version = self._versions
        return _version(self.weight) != weight_version and not (keep_edit and _version(self.held) != master_version)

    def merge(self, via: Callable[[Tensor], Tensor] = local) -> None:
        half, full, trained = via(self.weight), via(self.held), self.trained
        if self._extra_bits is not None:
            # At -128 the value lies halfway to the weight's neighbour, and torch might round it there.
            full, self._extra_bits = join_weight(half, via(self._extra_bits).clamp(min=-127)), None
        local(self.held).copy_(merged(half, full))
        self.note_agreement()
        self.trained = trained

    def load(self, master: Tensor | None, extra_bits: Tensor | None) -> None:
        """Take a saved precise value in either form, or none. The model may be loaded before or after this."""
        self.trained = master is not None or extra_bits is not None
        self._extra_bits = None if extra_bits is None else copy_like(extra_bits, self.weight, torch.int8)
        if master is not None:
            self.held.copy_(master)
        if self.trained:
            self._versions = _LOADED, _version(self.held)
        else:
            self.merge()

    def resize(self) -> None:
        super().resize()
        self.held.data = self.weight.detach().float()
        self.note_agreement()


def is_master(tensor: Tensor) -> bool:
    return hasattr(tensor, _MARK)


def write_to_model(slots: Sequence[Slot]) -> None:
    """Round the masters among these into the model's weights."""
    masters = [slot for slot in slots if isinstance(slot, MasterSlot)]
    for_each(torch._foreach_copy_, [local(slot.weight) for slot in masters], [local(slot.held) for slot in masters])
    for slot in masters:
        slot.note_agreement()


def adopt(optimizers: Sequence[Optimizer], weights: Sequence[Tensor]) -> list[MasterSlot]:
    """Put new masters in the places of `weights` wherever the optimizers refer to them, and widen their state."""
    _check_optimizers(optimizers)
    slots = [MasterSlot(weight) for weight in {id(weight): weight for weight in weights}.values()]
    masters = {id(slot.weight): slot.held for slot in slots}
    for container in list(reachable(optimizers)):
        if isinstance(container, list):
            container[:] = [masters.get(id(item), item) for item in container]
        elif isinstance(container, dict) and any(id(item) in masters for item in (*container, *container.values())):
            items = list(container.items())
            container.clear()
            for key, value in items:
                value = _widen(value) if id(key) in masters else masters.get(id(value), value)
                container[masters.get(id(key), key)] = value
    count = sum(local(master).numel() for master in masters.values())
    logger.info("Keeping float32 master weights for %d half-precision values: %.1f MiB.", count, count * 4 / 2**20)
    return slots


def _widen(state: object) -> object:
    if isinstance(state, dict):
        return {key: _widen(value) for key, value in state.items()}
    if isinstance(state, list):
        return [_widen(value) for value in state]
    return state.float() if isinstance(state, Tensor) and state.dtype in HALF else state


def _version(tensor: Tensor) -> int:
    # A write through `to_local()` shows in the local tensor alone.
    if type(tensor) is nn.Parameter or not is_dtensor(tensor):
        return tensor._version
    return tensor._version + tensor._local_tensor._version


def _check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if is_second_order(optimizer):
            raise ValueError(
                f"optimizer={name} differentiates gradients by its own parameters, and master weights are not in "
                "the graph. Keep float32 weights with a mixed precision, or pass master_weights=False."
            )
        if getattr(optimizer, "parameters_as_bucket_view", False):
            raise ValueError(
                f"optimizer={name} with parameters_as_bucket_view=True sends half-precision buckets, which "
                "master weights are not in. Pass parameters_as_bucket_view=False."
            )
