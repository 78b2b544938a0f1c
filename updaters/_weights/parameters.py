"""All the tensors that an updater trains."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.guards import Guard, holds, make_guard, same_objects
from .._base.optimizers import optimizer_params
from .._base.tensors import is_dtensor, overlapping
from .._base.warnings import Warner
from .counters import give_counters_back
from .eight_bit import EightBitStorage
from .forwarding import any_forwarded
from .masters import MasterStorage
from .model import trains_none_of
from .owners import Owners, mark_sharded, mark_whole
from .remote import REMOTE
from .storage import HasGrad, Storage


def storage_classes(master_weights: bool | None, state_bits: int) -> list[type[Storage]]:
    """Those that the fields ask for. An optimizer gets the first that serves it."""
    wanted = {EightBitStorage: state_bits == 8, MasterStorage: master_weights is not False, Storage: True}
    return [cls for cls in wanted if wanted[cls]]


class Parameters:
    """One `Storage` for each tensor that the optimizers step. Nothing of the user's changes before `refresh`."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        classes: list[type[Storage]],
        warner: Warner,
        exposed: bool = False,
    ) -> None:
        """`exposed` says that the user's code will get the gradients."""
        self.model, self.optimizers, self._classes, self.warner = model, optimizers, classes, warner
        masters = MasterStorage in classes
        self._served = [next(cls for cls in classes if cls.serves(each, masters, exposed)) for each in optimizers]
        self.needs_kernels = any(cls.needs_kernels for cls in self._served)
        formats = [cls.format_of(each) for cls, each in zip(self._served, optimizers, strict=True)]
        self.format = max(formats, key=lambda each: each["version"])
        self.owners: Owners | None = None
        """Set for `shard_state` on several ranks, before the first `refresh`."""
        self.storages = [Storage(tensor, each) for each in optimizers for tensor in optimizer_params([each])]
        """In the optimizers' order, each once."""
        self.halves: list[Storage] = []
        """Those whose gradients add up in float32, apart from the parameter's own."""
        self.masters: list[MasterStorage] = []
        """Also those that have left their optimizer, and may come back."""
        self.remote: list[Storage] = []
        """Those that another rank owns."""
        self.trained: list[Storage] = []
        """Those that require a gradient, or did at some time in this window."""
        self._thawed = self.trained
        self.by_id: dict[int, Storage] = {}
        """By the `id` of the model's parameter, and by that of the optimizer's."""
        self._index()
        self.repeated = len(self.by_id) < len(self.storages)
        """Whether some tensor is stepped twice."""
        self.version = 0
        """It rises whenever the tensors or their layouts have changed."""
        self.expects_float16 = True
        """If False, a parameter that turns out to be float16 gets a warning."""
        self._listed: list[Tensor] = []  # The optimizers' tensors, as `_guard` last saw them.
        self._counts: list[int] = []
        self._guarded: list[Tensor] = []
        self._guard: Guard | None = None
        self._state_sizes: list[int] = []
        self._named = False
        self.check(exposed)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has other ids, and a copy of an optimizer has no hooks."""
        vars(self).update(state)
        self._index()
        if self._listed:  # Or they were never attached, or are no longer.
            self._attach([*self.storages, *self.masters])

    @property
    def sharded(self) -> bool:
        return any(is_dtensor(storage.param) for storage in self.storages)

    def check(self, exposed: bool = False) -> None:
        """Refuse what cannot be stored as the fields ask. `exposed`: the user's code will get the gradients."""
        for cls in self._classes:
            served = [each for each, server in zip(self.optimizers, self._served, strict=True) if server is cls]
            cls.check(self.optimizers, served, MasterStorage in self._classes, exposed)

    def refresh(self) -> None:
        """Catch up with `add_param_group`, and with layers that were unfrozen, cast, initialised or resized."""
        same = same_objects(optimizer_params(self.optimizers), self._listed)
        if not (same and self._counts == self._count_params() and holds(self._guard, self._guarded)):
            self.rebuild()
        if self.masters or self.remote:
            self._drop_stray_state()

    def start_window(self) -> None:
        self.trained = self._thawed

    def rebuild(self, thawed: Collection[int] = ()) -> None:
        """A frozen parameter is stored as torch stores it, unless its `id` is among `thawed`."""
        self.check()
        if self.owners:
            self._deal(self.owners, thawed)
            thawed = {*thawed, *self.owners.dealt}  # Once it has an owner, all ranks go on storing it alike.
        new: dict[int, Storage] = {}
        for optimizer, cls in zip(self.optimizers, self._served, strict=True):
            for tensor in optimizer_params([optimizer]):
                wanted = cls if cls.takes(tensor, tensor.requires_grad or id(tensor) in thawed) else Storage
                wanted = REMOTE[wanted] if self.owners and self.owners.is_remote(tensor) else wanted
                known = self.by_id.get(id(tensor))
                if id(tensor) not in new and _needs_storage(tensor, known, wanted):
                    new[id(tensor)] = storage = wanted(tensor, optimizer)
                    if known and known.shape is not None:
                        storage.shape = known.shape  # So that a resize is still noticed.
                elif known:
                    known.optimizer = optimizer
        self._attach(new.values())
        self.masters += [storage for storage in new.values() if isinstance(storage, MasterStorage)]
        by_id = self.by_id | {id(storage.optimizer_param): storage for storage in new.values()}
        self._listed, self._counts = optimizer_params(self.optimizers), self._count_params()
        self.storages = list(dict.fromkeys(by_id[id(tensor)] for tensor in self._listed))
        self.repeated, self._named = len(self.storages) < len(self._listed), False
        self._index()
        before, self._state_sizes = {id(storage.param) for storage in self.trained}, []
        self._thawed = [storage for storage in self.storages if storage.param.requires_grad]
        self.trained = [x for x in self.storages if x.param.requires_grad or id(x.param) in before]
        for storage in self.storages:
            if storage.shape is not None and storage.shape != storage.param.shape:
                self._resize(storage)
        self._guarded = list({id(x): x for each in self.storages for x in (each.param, each.optimizer_param)}.values())
        self._guard = make_guard(self._guarded)
        self.version += 1
        if not self.expects_float16 and any(storage.param.dtype is torch.float16 for storage in self.halves):
            self.warner.once(
                "float16",
                "The model became float16 after the updater was built, so it has no loss scaler, and small "
                "gradients will underflow. Cast the model first.",
            )

    def detach(self) -> None:
        """Give the optimizers back as plain torch would have them. Nothing is trained from here on."""
        for cls, alike in _by_class([*self.storages, *self.masters]).items():
            cls.detach(alike, self.model, self.optimizers)
        for optimizer in self.optimizers:
            give_counters_back(optimizer)
        mark_whole(self.optimizers)
        for storage in [*self.storages, *self.masters]:  # They stay, since the report knows parameters by them.
            storage.optimizer_param, storage.grad_owner, storage.spare = storage.param, storage.param, None
        self.masters, self._listed, self._guarded = [], [], []
        self._index()

    def drop_masters(self, keep: int) -> None:
        """Forget all but the first masters, after the optimizers got their own parameters back."""
        del self.masters[keep:]
        self.storages = [storage for storage in self.storages if not isinstance(storage, MasterStorage)]
        self._index()
        self.rebuild()

    def storage_class(self, optimizer: Optimizer) -> type[Storage]:
        return self._class_by_id[id(optimizer)]

    def of(self, optimizer: Optimizer) -> list[Storage]:
        """The storages that this rank steps with it."""
        storages = dict.fromkeys(self.by_id[id(tensor)] for tensor in optimizer_params([optimizer]))
        return [storage for storage in storages if not storage.is_remote]

    def among(self, params: Iterable[Tensor]) -> list[Storage]:
        """The storages of those of the model's parameters that are trained."""
        wanted = {self.by_id.get(id(param)) for param in params}
        return [storage for storage in self.storages if storage in wanted]

    def name_of(self, param: Tensor) -> str:
        return next((name for name, each in self.model.named_parameters() if each is param), "a parameter")

    def name_storages(self, again: bool = False) -> None:
        """FSDP2 must have resharded, since gathered parameters hide the real ones."""
        if self._named and not again:
            return
        names = {id(param): (name, at) for at, (name, param) in enumerate(self.model.named_parameters())}
        for index, each in enumerate(self.storages):
            each.name, each.position = names.get(id(each.param), (f"optimizer parameter {index}", len(names) + index))
        self._named = True

    def in_model_order(self) -> list[Storage]:
        self.name_storages(again=True)
        return sorted(self.storages, key=attrgetter("position"))

    def check_attached(self) -> None:
        if trains_none_of(self.model, [storage.param for storage in self.storages]):
            raise RuntimeError(
                "The model's parameters were replaced after the optimizer was built, so nothing would be trained. "
                "Build the optimizer and the updater after model.to(), sharding or load_state_dict(assign=True)."
            )

    def drop_gradients(self) -> None:
        if any_forwarded():  # The user's code has raised.
            for storage in self.halves:
                storage.take_grad_from_model()
        listed = optimizer_params(self.optimizers)  # A group may have been added since the last `refresh`.
        for owner in self.grad_owners if same_objects(listed, self._listed) else [*self.grad_owners, *listed]:
            owner.grad = None
        for optimizer in self.optimizers:
            # torch's own does no more than the loop above, at more cost. Another may clear more.
            if getattr(type(optimizer), "zero_grad", Optimizer.zero_grad) is not Optimizer.zero_grad:
                optimizer.zero_grad()

    def drop_frozen_gradients(self) -> None:
        """The ranks exchange only what is trained, so a step of any other tensor would make them drift apart."""
        if len(self.trained) == len(self.storages):
            return
        trained = set(self.trained)
        for storage in self.storages:
            if storage not in trained and storage.grad is not None:
                storage.grad = None
                self.warner.once(
                    "frozen gradient",
                    f"{self.name_of(storage.param)} is frozen and yet has a gradient. With process_group or "
                    "shard_state, such a gradient is dropped. To train it, set its requires_grad on all ranks.",
                )

    def _deal(self, owners: Owners, thawed: Collection[int]) -> None:
        trained = []
        for optimizer in self.optimizers:
            params = [self.by_id[id(x)].param if id(x) in self.by_id else x for x in optimizer_params([optimizer])]
            trained.append([x for x in params if (x.requires_grad or id(x) in thawed) and owners.takes(x)])
        everything = list({id(param): param for each in trained for param in each}.values())
        if shared := overlapping(everything):
            raise ValueError(
                f"{self.name_of(everything[shared[0]])} shares its memory with another parameter, and with shard_state "
                "one would overwrite the other's step. Tie weights by assigning the same Parameter to both layers."
            )
        for params in trained:
            owners.deal(params)
        mark_sharded(self.optimizers)

    def _count_params(self) -> list[int]:
        return [len(group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups]

    def _attach(self, storages: Iterable[Storage]) -> None:
        for cls, alike in _by_class(storages).items():
            cls.attach(alike, self.model, self.optimizers)

    def _index(self) -> None:
        self._class_by_id = dict(zip(map(id, self.optimizers), self._served, strict=True))
        everyone = dict.fromkeys([*self.storages, *self.masters])
        self.by_id = {id(tensor): each for each in everyone for tensor in (each.param, each.optimizer_param)}
        self.remote = [storage for storage in self.storages if storage.is_remote]
        self.halves = [storage for storage in everyone if storage.grad_owner is not storage.param]
        self.grad_owners: list[HasGrad] = [each.param for each in everyone] + [each.grad_owner for each in self.halves]
        """All places where a gradient can be."""

    def _resize(self, storage: Storage) -> None:
        storage.resize()
        for optimizer in self.optimizers:
            getattr(optimizer, "state", {}).pop(storage.optimizer_param, None)
        self.warner.once(
            "resized",
            f"{self.name_of(storage.param)} was resized after the updater was built, so its optimizer state starts "
            "anew. Resize it before you build the optimizer and the updater.",
        )

    def _drop_stray_state(self) -> None:
        """Looking up a parameter that has a master leaves an entry behind, on which `state_dict()` would fail.

        An optimizer's constructor or its own `load_state_dict` may also make state that is another rank's to keep.
        """
        states = [getattr(each, "state", {}) for each in self.optimizers]
        if list(map(len, states)) == self._state_sizes:
            return
        halves = {id(storage.param) for storage in self.masters}
        for state in states:
            for storage in self.remote:
                state.pop(storage.param, None)
            for param in [key for key in state if id(key) in halves]:
                del state[param]
                self.warner.once(
                    "state by weight",
                    "optimizer.state was looked up by a half-precision weight, which has no effect: the optimizer "
                    "holds float32 masters in the weights' places. Use the tensors in optimizer.param_groups.",
                )
        self._state_sizes = list(map(len, states))


def _needs_storage(tensor: Tensor, known: Storage | None, wanted: type[Storage]) -> bool:
    if known is None or not known.has_master:
        return type(known) is not wanted or known.shape is None or known.dtype is not tensor.dtype
    if known.is_remote:
        return not wanted.is_remote  # A load that gave it an owner was taken back.
    if tensor is known.param and wanted is not Storage:
        raise ValueError("A parameter was added to the optimizer twice. Leave it out of the new group.")
    return False


def _by_class(storages: Iterable[Storage]) -> dict[type[Storage], list[Storage]]:
    by_class = defaultdict(list)
    for storage in dict.fromkeys(storages):
        by_class[type(storage)].append(storage)
    return by_class
