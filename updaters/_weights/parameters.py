"""All the tensors that an updater trains."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.guards import Guard, holds, make_guard, same_objects
from .._base.optimizers import optimizer_params
from .._base.parts import Load
from .._base.tensors import is_dtensor
from .counters import give_counters_back
from .eight_bit.storage import EightBitStorage
from .float16 import restore_underflow
from .masters.masters import Masters
from .masters.methods import unwrap_methods, wrap_methods
from .masters.storage import MasterStorage
from .model import plain_names, sparse_weights, trains_none_of
from .placement import Placement
from .storage import HasGrad, WeightStorage

_WITH_HALVES: "weakref.WeakSet[Parameters]" = weakref.WeakSet()
_JOINING = threading.Lock()  # XLA's replicas may be threads, which build their updaters at the same moment.


def storage_classes(master_weights: bool | None, state_bits: int) -> list[type[WeightStorage]]:
    """Those that the fields ask for. An optimizer gets the first that serves it."""
    wanted = {EightBitStorage: state_bits == 8, MasterStorage: master_weights is not False, WeightStorage: True}
    return [cls for cls in wanted if wanted[cls]]


class Parameters:
    """One `WeightStorage` for each tensor that the optimizers step. Nothing of the user's changes before `refresh`."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        classes: list[type[WeightStorage]],
        exposed: bool,
        runs_ahead: bool,
    ) -> None:
        """`exposed` says that the user's code will get the gradients."""
        self.model, self.optimizers, self._classes = model, optimizers, classes
        masters = MasterStorage in classes
        self._served = [next(cls for cls in classes if cls.serves(each, masters, exposed)) for each in optimizers]
        self.needs_kernels = any(cls.needs_kernels for cls in self._served)
        self.placement = Placement()
        """It may be replaced before the first `refresh`."""
        self.storages = [WeightStorage(tensor, each) for each in optimizers for tensor in optimizer_params([each])]
        """Each once, in the model's order, which is the same on all ranks. Tensors outside the model come last."""
        self.halves: list[WeightStorage] = []
        """Those whose gradients add up in float32, apart from the parameter's own."""
        self.masters = Masters(optimizers, runs_ahead)
        self.remote: list[WeightStorage] = []
        """Those that another rank owns."""
        self.trained: list[WeightStorage] = []
        """Those that require a gradient, or did at some time in this window."""
        self._thawed = self.trained
        self.sparse: set[WeightStorage] = set()
        """Those of embeddings with `sparse=True`."""
        self.by_id: dict[int, WeightStorage] = {}
        """By the `id` of the model's parameter, and by that of its master."""
        self._index()
        self.repeated = len(self.by_id) < len(self.storages)
        """Whether some tensor is stepped twice."""
        self.version = 0
        """It rises whenever the tensors or their layouts have changed."""
        self.parts: dict[int, int] = {}
        """By a tensor's `id`, the `parts` of its storage, where that is not 1."""
        self._rival: tuple[weakref.ref[Parameters], Tensor] | None = None
        self._listed: list[Tensor] = []  # The optimizers' tensors, as `_guard` last saw them.
        self._counts: list[int] = []
        self._guard: Guard | None = None
        self._state_sizes: list[int] = []
        self._named = -1  # The version at which the storages got their names.
        self._names: tuple[list[str], list[str]] = [], []  # With the wrappers' prefixes, and without.
        self.check(exposed)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None, "_rival": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has other ids, and a copy of an optimizer has no hooks."""
        vars(self).update(state)
        self._index()
        if self._listed:  # Or they were never attached, or are no longer.
            self._attach(self._everyone())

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
        if self.masters.busy:
            return
        same = same_objects(optimizer_params(self.optimizers), self._listed)
        if not (same and self._counts == self._count_params() and holds(self._guard, self._listed)):
            self.rebuild()
        if self.remote:
            self._drop_remote_state()

    def start_window(self) -> None:
        self.trained = self._thawed

    def rebuild(self, thawed: Collection[int] = ()) -> None:
        """A frozen parameter is stored as torch stores it, unless its `id` is among `thawed`."""
        self.check()
        self._check_sizes()
        order = {id(param): at for at, param in enumerate(self.model.parameters())}

        def ordered(tensors: Iterable[Tensor]) -> list[Tensor]:
            return sorted(tensors, key=lambda tensor: order.get(id(tensor), len(order)))

        params = [optimizer_params([optimizer]) for optimizer in self.optimizers]
        self.placement.assign(
            [[x for x in ordered(each) if x.requires_grad or id(x) in thawed] for each in params], self.name_of
        )
        # Once it has a master or an owner, all ranks go on storing it alike.
        thawed = {*thawed, *self.placement.owners, *(id(storage.param) for storage in self.masters.all())}
        new: dict[int, WeightStorage] = {}
        for optimizer, cls, tensors in zip(self.optimizers, self._served, params, strict=True):
            for tensor in tensors:
                wanted = cls if cls.takes(tensor, tensor.requires_grad or id(tensor) in thawed) else WeightStorage
                known, is_remote = self.by_id.get(id(tensor)), self.placement.is_remote(tensor)
                if id(tensor) not in new and not _is_stored_as(known, wanted, is_remote):
                    new[id(tensor)] = storage = wanted(tensor, optimizer, is_remote)
                    if known and known.shape is not None:
                        storage.shape = known.shape  # So that a resize is still noticed.
                elif known:
                    known.optimizer = optimizer
        by_id = self.by_id | new
        for storage in new.values():
            restore_underflow(storage)
        self._attach(new.values())
        self._listed, self._counts = optimizer_params(self.optimizers), self._count_params()
        self.storages = list(dict.fromkeys(by_id[id(tensor)] for tensor in ordered(self._listed)))
        self.masters.follow(dict.fromkeys([*self.storages, *(by_id[id(x.param)] for x in self.masters.all())]))
        self.repeated = len(self.storages) < len(self._listed)
        self._index()
        before, self._state_sizes = {id(storage.param) for storage in self.trained}, []
        self._thawed = [storage for storage in self.storages if storage.param.requires_grad]
        self.trained = [x for x in self.storages if x.param.requires_grad or id(x.param) in before]
        for storage in self.storages:
            if storage.shape is not None and storage.shape != storage.param.shape:
                storage.resize()
            storage.parts = self.parts.get(id(storage.param), 1)
            if storage.stepped is not storage.param:
                storage.stepped.requires_grad_(storage.param.requires_grad)
        self.sparse = set(self.among(sparse_weights(self.model)))
        self._guard = make_guard(self._listed)
        self.version += 1
        self._displace_others(new.values())

    def restore(self, storages: list[WeightStorage], masters: Sequence[WeightStorage]) -> None:
        """Go back to the storages from before a `rebuild` for a load that then failed."""
        self.storages = storages
        self.masters.follow(masters)
        self._index()
        self.rebuild()

    def detach(self) -> None:
        """Give the optimizers back as plain torch would have them. Nothing is trained from here on."""
        for cls, alike in _by_class(self._everyone()).items():
            cls.detach(alike, self.optimizers)
        unwrap_methods(self)
        for optimizer in self.optimizers:
            give_counters_back(optimizer)
        for storage in self._everyone():  # They stay, since the report knows parameters by them.
            storage.stepped = storage.grad_owner = storage.param
        self.masters.follow([])
        self._listed = []
        self._index()
        self.placement.close(self.storages)

    def storage_class(self, optimizer: Optimizer) -> type[WeightStorage]:
        return self._class_by_id[id(optimizer)]

    def of(self, optimizer: Optimizer) -> list[WeightStorage]:
        """The storages that this rank steps with it."""
        storages = dict.fromkeys(self.by_id[id(tensor)] for tensor in optimizer_params([optimizer]))
        return [storage for storage in storages if not storage.is_remote]

    def among(self, params: Iterable[Tensor]) -> list[WeightStorage]:
        """The storages of those of the model's parameters that are trained."""
        wanted = {self.by_id.get(id(param)) for param in params}
        return [storage for storage in self.storages if storage in wanted]

    def matched(self, table: Mapping[str, Any], load: Load) -> dict[WeightStorage, Any]:
        """The entries of a saved table, by the storages that they belong to."""
        return {x: table[name] for x in self.storages if (name := load.names[id(x.param)]) in table}

    def named(self) -> dict[str, Tensor]:
        """The model's parameters and the trained tensors outside it, under the one name that each has everywhere.

        FSDP2 must have resharded, since gathered parameters hide the real ones.
        """
        wrapped = dict(self.model.named_parameters())
        if list(wrapped) != self._names[0]:
            self._names = list(wrapped), plain_names(self.model, wrapped)
        named: dict[str, Tensor] = dict(zip(self._names[1], wrapped.values(), strict=True))
        inside = set(map(id, wrapped.values()))
        if outside := {id(x.param): x.param for x in self.storages if id(x.param) not in inside}:
            groups = [group for each in self.optimizers for group in each.param_groups if "param_names" in group]
            pairs = [pair for group in groups for pair in zip(group["params"], group["param_names"], strict=False)]
            given = {id(getattr(self.by_id.get(id(x)), "param", x)): name for x, name in pairs}
            for index, (identity, param) in enumerate(outside.items()):
                name = f"outside_model.{given.get(identity, index)}"
                named[f"{name}.{index}" if name in named else name] = param
        return named

    def name_of(self, param: Tensor) -> str:
        return next((name for name, each in self.named().items() if each is param), "a parameter")

    def name_storages(self, again: bool = True) -> None:
        if self._named == self.version and not again:
            return
        self._named = self.version
        for position, (name, param) in enumerate(self.named().items()):
            if storage := self.by_id.get(id(param)):
                storage.name, storage.position = name, position

    def in_model_order(self) -> list[WeightStorage]:
        self.name_storages()
        return sorted(self.storages, key=attrgetter("position"))

    def check_not_displaced(self) -> None:
        if self._rival and (rival := self._rival[0]()) and rival.halves:
            raise RuntimeError(
                f"A later updater trains {self.name_of(self._rival[1])} too, and with state_bits=8 each would drop the "
                "other's extra digits of it. Use state_bits=32 in both, or close() the one that is not needed."
            )

    def check_attached(self) -> None:
        if trains_none_of(self.model, [storage.param for storage in self.storages]):
            raise RuntimeError(
                "The model's parameters were replaced after the optimizer was built, so nothing would be trained. "
                "Build the optimizer and the updater after model.to(), sharding or load_state_dict(assign=True)."
            )

    def drop_gradients(self) -> None:
        self.masters.up_to_date.clear()
        grown = self._counts != self._count_params()  # A hook may have added a group since the last `refresh`.
        for owner in [*self.grad_owners, *optimizer_params(self.optimizers)] if grown else self.grad_owners:
            owner.grad = None
        for optimizer in self.optimizers:
            # torch's own does no more than the loop above, at more cost. Another may clear more.
            if getattr(type(optimizer), "zero_grad", Optimizer.zero_grad) is not Optimizer.zero_grad:
                optimizer.zero_grad()

    def refuse_frozen_gradients(self) -> None:
        """The ranks exchange only what is trained, so a step of any other tensor would make them drift apart."""
        if len(self.trained) == len(self.storages):
            return
        trained = set(self.trained)
        for storage in self.storages:
            if storage not in trained and storage.grad is not None:
                raise RuntimeError(
                    f"{self.name_of(storage.param)} is frozen and yet has a gradient, which the ranks do not exchange. "
                    "To train it, set its requires_grad on all ranks. If not, set its .grad to None."
                )

    def _everyone(self) -> list[WeightStorage]:
        return list(dict.fromkeys([*self.storages, *self.masters.all()]))

    def _count_params(self) -> list[int]:
        return [len(group["params"]) for optimizer in self.optimizers for group in optimizer.param_groups]

    def _attach(self, storages: Iterable[WeightStorage]) -> None:
        for cls, alike in _by_class(storages).items():
            cls.attach(alike, self.optimizers)
            if cls is MasterStorage:
                wrap_methods(self)

    def _index(self) -> None:
        self._class_by_id = dict(zip(map(id, self.optimizers), self._served, strict=True))
        everyone = self._everyone()
        self.by_id = {id(tensor): each for each in everyone for tensor in (each.param, each.stepped)}
        self.remote = [storage for storage in self.storages if storage.is_remote]
        self.halves = [storage for storage in everyone if storage.grad_owner is not storage.param]
        self.grad_owners: list[HasGrad] = [each.param for each in everyone] + [each.grad_owner for each in self.halves]
        """All places where a gradient can be."""

    def _check_sizes(self) -> None:
        for storage in self.storages:
            resized = storage.shape is not None and storage.shape != storage.param.shape
            if resized and any(getattr(each, "state", {}).get(storage.param) for each in self.optimizers):
                raise RuntimeError(
                    f"{self.name_of(storage.param)} was resized, and its optimizer state has the old size. To start "
                    "that anew, call optimizer.state.pop() with the parameter."
                )

    def _displace_others(self, storages: Iterable[WeightStorage]) -> None:
        """Two updaters can share a weight's master, but not digits that are kept in an optimizer's state."""
        halves = [storage for storage in storages if storage.grad_owner is not storage.param]
        if not halves:
            return
        with _JOINING:
            others = set(_WITH_HALVES) - {self}
            _WITH_HALVES.add(self)
        for other in others:
            for storage in halves:
                theirs = other.by_id.get(id(storage.param))
                if theirs and theirs.grad_owner is not theirs.param and (theirs.needs_kernels or storage.needs_kernels):
                    other._rival = weakref.ref(self), storage.param

    def _drop_remote_state(self) -> None:
        """An optimizer's constructor or its own `load_state_dict` may make state that is another rank's to keep."""
        states = [getattr(each, "state", {}) for each in self.optimizers]
        if list(map(len, states)) != self._state_sizes:
            for state in states:
                for storage in self.remote:
                    state.pop(storage.param, None)
            self._state_sizes = list(map(len, states))


def _is_stored_as(known: WeightStorage | None, cls: type[WeightStorage], is_remote: bool) -> bool:
    if known is None or known.shape is None:
        return False
    return (type(known), known.is_remote, known.dtype) == (cls, is_remote, known.param.dtype)


def _by_class(storages: Iterable[WeightStorage]) -> dict[type[WeightStorage], list[WeightStorage]]:
    by_class = defaultdict(list)
    for storage in dict.fromkeys(storages):
        by_class[type(storage)].append(storage)
    return by_class
