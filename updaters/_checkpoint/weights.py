"""The parts of a checkpoint that hold weights: the model, and what the storages keep beside it."""

from collections.abc import Collection
from functools import partial

from torch import Tensor, nn

from .._base.checks import some_of
from .._base.optimizers import State
from .._base.parts import ByName, Commit, Load, nothing
from .._base.saved import LeftOut, SavedTensor
from .._base.snapshot import Snapshot
from .._weights.modules import check_module
from .._weights.parameters import Parameters
from .._weights.saved import SavedWeight
from .._weights.transfer import Entries


class Model:
    """With the trained tensors outside it. `elsewhere` are the keys of a pipeline's other stages."""

    def __init__(self, parameters: Parameters, entries: Entries, elsewhere: Collection[str]) -> None:
        self._module, self._entries, self._elsewhere = parameters.model, entries, elsewhere

    def state(self) -> State:
        return self._entries.values

    def check(self, saved: State, load: Load) -> Commit:
        live, wrapped = self._entries.values, self._entries.wrapped_keys
        if missing := [key for key in live if key not in saved]:
            load.mismatches.append(f"its model lacks {some_of(missing, 3)}")
        if unknown := [key for key in saved if key not in live and key not in self._elsewhere]:
            load.mismatches.append(f"its model has the unknown {some_of(unknown, 3)}")
        values = {key: saved[load.model_keys.get(id(x), key)] for key, x in live.items() if key in saved}
        for key, value in values.items():
            _check_shape(key, value, live[key])
        values = {key: value for key, value in values.items() if not isinstance(value, LeftOut)}

        def read(value: SavedTensor, target: Tensor) -> Tensor:
            weight = SavedWeight(target, load) if value.dtype != target.dtype else None
            precise = weight.precise() if weight and weight.digits else None
            return value.read(target) if precise is None else precise

        inside = {wrapped[key]: value for key, value in values.items() if key in wrapped}
        targets = {wrapped[key]: live[key] for key in values if key in wrapped}
        commit_module = check_module(self._module, inside, targets, lambda key, x: read(inside[key], x), load)

        def commit() -> None:
            for key in [key for key in values if key not in wrapped]:
                live[key].copy_(read(values[key], live[key]))
            commit_module()

        return commit


def _check_shape(key: str, saved: object, target: object) -> None:
    if not isinstance(target, Tensor) or key.endswith("_extra_state"):
        return
    if target.is_meta or nn.parameter.is_lazy(target):
        raise ValueError(f"the model's {key} has no memory yet; call to_empty(), or make a lazy layer's first pass")
    shape = tuple(saved.shape) if isinstance(saved, SavedTensor) else None
    if shape != target.shape and (shape is None or isinstance(target, nn.Parameter)):  # A module may resize a buffer.
        raise ValueError(
            f"{key} has shape {tuple(target.shape)}, and was saved with {shape}; to start a new run from the other "
            "weights, drop that key from updaters.read_weights(folder), and pass the rest to import_weights()"
        )


class Ties:
    """For each further name of a tied weight, its first."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries

    def state(self) -> dict[str, str]:
        first: dict[int, str] = {}
        weights = {key: x for key, x in self._entries.values.items() if isinstance(x, nn.Parameter)}
        return {key: name for key, x in weights.items() if (name := first.setdefault(id(x), key)) != key}

    def check(self, saved: dict[str, str], load: Load) -> Commit:
        live, then, now = self.state(), dict[str, str](), dict[str, str]()
        for key in [key for key in self._entries.values if key in load.tree["model"]]:
            firsts = then.setdefault(saved.get(key, key), key), now.setdefault(live.get(key, key), key)
            if firsts[0] != firsts[1]:
                load.mismatches.append(f"{key} is tied to {firsts[firsts[0] == key]} in only one of the two models")
        return nothing


class Storages:
    """For each of the optimizers' tensors: the dtype in which it is stepped, its shape, and its state's order."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def state(self) -> ByName:
        storages = self._parameters.storages
        return ByName({x.name: [str(x.stepped.dtype), list(x.stepped.shape), x.saved_order()] for x in storages})

    def check(self, saved: State | None, load: Load) -> Commit:
        """A layer that was trained may be frozen in this run. It gets the storage that it would have if it were not."""
        parameters = self._parameters
        for storage, (_, shape, _) in parameters.matched(saved or {}, load).items():
            if tuple(shape) != (now := tuple(storage.param.shape)):
                raise ValueError(f"{storage.name} has shape {now}, and was saved with {tuple(shape)}")
        load.undo.callback(parameters.restore, parameters.storages, parameters.masters.all())
        load.undo.callback(Snapshot([parameters.optimizers, parameters.placement.owners], values=False).restore)
        parameters.rebuild({id(x.param) for x in parameters.storages if SavedWeight(x.param, load).was_trained})
        parameters.name_storages()
        return nothing


class MasterWeights:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def state(self) -> ByName:
        kept = [storage for storage in self._parameters.storages if not storage.is_remote]
        return ByName({x.name: master for x in kept if (master := x.saved_master()) is not None})

    def check(self, saved: State | None, load: Load) -> Commit:
        weights = {storage: SavedWeight(storage.param, load) for storage in self._parameters.storages}
        for storage, weight in weights.items():
            weight.check(storage.name)
            storage.check_saved(weight)
        return partial(self._commit, {x: weight for x, weight in weights.items() if not x.is_remote}, load)

    def _commit(self, weights: dict, load: Load) -> None:
        for storage, weight in weights.items():
            storage.load_master(weight, load)
        self._parameters.masters.were_loaded = True
