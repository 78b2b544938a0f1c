"""All the tensors that an updater trains."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.optimizers import held_tensors
from .._base.tensors import HALF
from .._base.warnings import Warner
from .._kernels.memo import LayoutMemo
from .eight_bit import FLOAT16_GRADIENTS, EightBitSlot, has_eight_bits, qualifying, refuse_load, refuse_step
from .loads import watch_loads
from .masters import MasterSlot, adopt
from .model import trains_none_of
from .slot import Slot

_SHAPE, _DTYPE, _TRAINED = attrgetter("weight.shape"), attrgetter("dtype"), attrgetter("requires_grad")


class Weights:
    """One `Slot` for each tensor that the optimizers step. Nothing of the user's changes before `refresh`."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], warner: Warner, *, masters: bool, state_bits: int
    ) -> None:
        self.model, self.optimizers, self._warner = model, optimizers, warner
        self.wants_masters = masters
        self.eight_bit = qualifying(optimizers, masters) if state_bits == 8 else []
        """The optimizers whose state is stored in 8 bits."""
        self.slots: list[Slot] = []
        """In the optimizers' order, each once."""
        self.halves: list[Slot] = []
        """Those whose gradients add up in float32, apart from the weight's own."""
        self.masters: list[MasterSlot] = []
        """Also those that have left their optimizer, and may come back."""
        self.by_id: dict[int, Slot] = {}
        """By the `id` of the weight, and by that of the tensor that the optimizer holds."""
        self.repeated = False
        """Whether some tensor is stepped twice."""
        self.memos: defaultdict[object, LayoutMemo] = defaultdict(LayoutMemo)
        """What the kernels have been found to fit."""
        self._signature: list[object] = []
        self._shapes: list[torch.Size | None] = []
        self._named = False
        self.expects_float16 = True
        """If False, a weight that turns out to be float16 gets a warning."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has other ids, and a copy of an optimizer has no hooks."""
        vars(self).update(state, _signature=[])
        self._index()
        watch_loads(self.model, self.masters)

    def refresh(self) -> None:
        """Catch up with `add_param_group`, and with layers that were unfrozen, cast, initialised or resized."""
        if self._look() != self._signature or None in self._shapes:  # A lazy module's weights have no shape yet.
            self._rebuild()
        if None not in self._shapes and list(map(_SHAPE, self.slots)) != self._shapes:
            for slot in self.slots:
                if slot.weight.shape != slot.shape:
                    self._resize(slot)
            self._index()

    def give_masters(self, weights: Sequence[Tensor]) -> None:
        """Frozen weights cost nothing until they thaw, unless they are named here."""
        if self.eight_bit:
            eight_bit = set(map(id, held_tensors(self.eight_bit)))
            weights = [weight for weight in weights if id(weight) not in eight_bit]
        weights = [each for each in weights if each.dtype in HALF and not nn.parameter.is_lazy(each)]
        if not weights or not self.wants_masters:
            return
        if any(isinstance(self.by_id.get(id(weight)), MasterSlot) for weight in weights):
            raise ValueError("A parameter was added to the optimizer twice. Leave it out of the new group.")
        new = adopt(self.optimizers, weights)
        self.masters += new
        watch_loads(self.model, new)
        self._index()

    def drop_masters(self, keep: int) -> None:
        """Forget all but the first masters, after the optimizers got their own weights back."""
        del self.masters[keep:]
        self.slots, self._signature = [slot for slot in self.slots if not isinstance(slot, MasterSlot)], []
        self._index()
        self.refresh()

    def of(self, optimizer: Optimizer) -> list[Slot]:
        return self.slots if len(self.optimizers) == 1 else self.among(held_tensors([optimizer]))

    def among(self, weights: Iterable[Tensor]) -> list[Slot]:
        """The slots of those of the model's parameters that are trained."""
        wanted = {self.by_id.get(id(weight)) for weight in weights}
        return [slot for slot in self.slots if slot in wanted]

    def name_slots(self, again: bool = False) -> None:
        """FSDP2 must have resharded, since gathered weights hide the real ones."""
        if self._named and not again:
            return
        names = {id(weight): (name, at) for at, (name, weight) in enumerate(self.model.named_parameters())}
        for index, slot in enumerate(self.slots):
            slot.name, slot.position = names.get(id(slot.weight), (f"optimizer parameter {index}", len(names) + index))
        self._named = True

    def in_model_order(self) -> list[Slot]:
        self.name_slots(again=True)
        return sorted(self.slots, key=attrgetter("position"))

    def check_attached(self) -> None:
        if trains_none_of(self.model, [slot.weight for slot in self.slots]):
            raise RuntimeError(
                "The model's parameters were replaced after the optimizer was built, so nothing would be trained. "
                "Build the optimizer and the updater after model.to(), sharding or load_state_dict(assign=True)."
            )

    def check_gradients_can_be_shown(self) -> None:
        if any(each.dtype is torch.float16 and each.requires_grad for each in held_tensors(self.eight_bit)):
            raise ValueError(FLOAT16_GRADIENTS)

    def keep_gradient_memory(self) -> None:
        """Let the next window reuse this one's float32 sums, if it had any. No code of the user's has seen them."""
        for slot in self.halves:
            grad = slot.total.grad
            slot.spare = grad if type(grad) is Tensor and not grad.is_sparse else None

    def drop_gradients(self) -> None:
        for tensor in held_tensors(self.optimizers):
            tensor.grad = None
        for slot in self.halves:
            slot.total.grad = slot.weight.grad = None
        for optimizer in self.optimizers:
            # torch's own does no more than the loop above, at more cost. Another may clear more.
            if getattr(type(optimizer), "zero_grad", Optimizer.zero_grad) is not Optimizer.zero_grad:
                optimizer.zero_grad()

    def _look(self) -> list[object]:
        held = held_tensors(self.optimizers)
        return [*map(id, held), *map(_DTYPE, held), *map(_TRAINED, held)]

    def _rebuild(self) -> None:
        if self.eight_bit:
            qualifying(self.optimizers, self.wants_masters)
        self.give_masters([each for each in held_tensors(self.optimizers) if each.requires_grad])
        slots = [self._slot(tensor, each) for each in self.optimizers for tensor in held_tensors([each])]
        self.slots = list({id(slot.held): slot for slot in slots}.values())
        self.repeated, self._named, self._signature = len(self.slots) < len(slots), False, self._look()
        self._index()
        if not self.expects_float16 and any(slot.weight.dtype is torch.float16 for slot in self.halves):
            self._warner.once(
                "float16",
                "The model became float16 after the updater was built, so it has no loss scaler, and small "
                "gradients will underflow. Cast the model first.",
            )
        for optimizer in self.eight_bit:
            if not has_eight_bits(optimizer):
                optimizer.register_step_pre_hook(refuse_step)
                optimizer.register_load_state_dict_pre_hook(refuse_load)

    def _slot(self, held: Tensor, optimizer: Optimizer) -> Slot:
        eight_bit, known = optimizer in self.eight_bit, self.by_id.get(id(held))
        was_cast = eight_bit and known is not None and (known.total is held) == (held.dtype in HALF)
        if known is not None and known.shape is not None and not was_cast:
            return known
        return EightBitSlot(held, optimizer) if eight_bit else Slot(held)

    def _index(self) -> None:
        everyone = [*self.slots, *self.masters]
        self.by_id = {id(tensor): slot for slot in everyone for tensor in (slot.weight, slot.held)}
        self._shapes = [slot.shape for slot in self.slots]
        self.halves = [slot for slot in dict.fromkeys(everyone) if slot.total is not slot.weight]

    def _resize(self, slot: Slot) -> None:
        slot.resize()
        self.name_slots()
        for optimizer in self.optimizers:
            getattr(optimizer, "state", {}).pop(slot.held, None)
        self._warner.once(
            "resized",
            f"{slot.name} was resized after the updater was built, so its optimizer state starts "
            "anew. Resize it before you build the optimizer and the updater.",
        )
