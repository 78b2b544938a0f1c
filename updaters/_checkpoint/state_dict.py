"""A `state_dict()`: the tree without the model, and with the optimizers and the scaler in torch's own layouts."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from .._base.checks import as_tuple
from .._base.optimizers import State, is_ours, optimizer_params
from .._base.parts import ByName, Load, Part
from .._base.saved import Path, SavedTensor, is_opaque, layout_of, leaves, map_leaves
from .._base.snapshot import reachable
from .._base.tensors import copy_like, is_dtensor, map_tensors
from .._devices.traits import off_graph
from .._weights.parameters import Parameters
from . import older, placeholders
from .optimizers import by_name, by_position
from .stateful import unflattened
from .transaction import VERSION, check_version


class _InMemory(SavedTensor):
    """It stays the caller's, unless it is `ours` already."""

    def __init__(self, path: Path, tensor: Tensor, ours: bool) -> None:
        if tensor.is_meta:
            raise ValueError(f"{_joined(path)} is a meta tensor, which has no values")
        super().__init__(tensor.shape, tensor.dtype, layout_of(tensor), is_opaque(tensor))
        self._tensor, self._ours = tensor, ours

    def can_read(self, like: Tensor) -> bool:
        return is_dtensor(self._tensor) == is_dtensor(like)

    def read(self, like: Tensor | None = None, placements: Sequence[Any] | None = None, own: bool = False) -> Tensor:
        tensor = self._tensor
        if self._ours or not own:
            return tensor
        if is_traceable_wrapper_subclass(tensor) and not is_dtensor(tensor):  # It may have no `clone` of its own.
            return transform_subclass(tensor, lambda _, inner: inner.clone())
        return tensor.clone()


def write(parts: Mapping[str, Part], several: bool) -> State:
    """Large tensors are the run's own, as in torch's `state_dict`, but not the dicts that a step would change."""
    tree = map_tensors(off_graph, {key: part.state() for key, part in parts.items()})
    if tree["window"] is not None:
        tree["window"] = map_tensors(lambda tensor: copy_like(tensor, tensor), tree["window"])
    contents = _contents(tree, Tensor)
    room = {key: part.room() for key, part in parts.items() if hasattr(part, "room")}
    unfilled = list(placeholders.fill(tree, map_tensors(off_graph, room)))
    tree = map_leaves(lambda _, table: dict(table), tree, ByName)
    named, scaler = tree.pop("optimizers"), tree.pop("grad_scaler")
    names, optimizers = [each["params"] for each in named], list(map(by_position, named))
    own = {"version": VERSION, **tree, "names": names, "contents": contents, "placeholders": unfilled}
    state = {"optimizer": optimizers if several else optimizers[0], "updater": own}
    return state if scaler is None else state | {"grad_scaler": scaler}


def read(optimizers: Any, scaler: State | None, own: State | None, parameters: Parameters) -> Load:
    """From the three sections of a state in any format. Only ours have the third."""
    live = {id(each) for x in parameters.optimizers for each in reachable(getattr(x, "state", None))}

    def saved(path: Path, tensor: Tensor) -> SavedTensor:
        return _InMemory(path, tensor, ours=id(tensor) in live or placeholders.claim(tensor))

    sections = map_leaves(saved, {"optimizer": list(map(_with_positions, as_tuple(optimizers))), "": own}, Tensor)
    states, own = sections.values()
    if len(states) != len(parameters.optimizers):
        raise ValueError(f"it has {len(states)} optimizer(s), and the updater has {len(parameters.optimizers)}")
    if own is not None:
        check_version(own["version"])
    if own is None or own["version"] < VERSION:
        tree, names = older.read_state(states, own, parameters), {id(x.param): x.name for x in parameters.storages}
    else:
        tree, names = _read_own(states, own), _match_names(own["names"], states, parameters)
    return Load(tree | {"grad_scaler": scaler}, names, complete=own is not None)


def _read_own(states: list[State], own: State) -> State:
    tree = {"masters": {}, **own, "optimizers": [by_name(*pair) for pair in zip(states, own["names"], strict=True)]}
    placeholders.drop(tree, own["placeholders"])
    if missing := sorted(set(own["contents"]).difference(_contents(tree, SavedTensor))):
        raise ValueError(
            f"it was saved with {missing[0]}, which is missing; torch.distributed.checkpoint fills only what the "
            "receiving state has, so with that make one update before loading"
        )
    return tree


def _match_names(saved: list[list[str]], states: list[State], parameters: Parameters) -> dict[int, str]:
    """Parameters go by name. They go by position if layers were renamed, or if a load hook may put them in order."""
    params = [optimizer_params([each]) for each in parameters.optimizers]
    live = [[parameters.by_id[id(x)].name for x in each] for each in params]
    hooks = [
        x for each in parameters.optimizers for x in getattr(each, "_optimizer_load_state_dict_pre_hooks", {}).values()
    ]
    if list(map(sorted, saved)) == list(map(sorted, live)) and all(map(is_ours, hooks)):
        return {id(storage.param): storage.name for storage in parameters.storages}
    older.check_sizes(states, parameters.optimizers)
    return {id(x): name for pair in zip(params, saved, strict=True) for x, name in zip(*pair, strict=True)}


def _with_positions(state: Mapping[str, Any]) -> State:
    """torch.distributed.checkpoint makes strings of them."""
    positions = [at for group in state.get("param_groups", ()) for at in group["params"]]
    restored = unflattened(dict(state), {"state": dict.fromkeys(positions)})
    return {"state": {}, **restored} if positions else restored


def _contents(tree: State, kind: type) -> list[str]:
    """The tensors that nothing else would miss."""
    sections = {"state": [each["state"] for each in tree["optimizers"]], "masters": tree["masters"]}
    sections |= {"gradients": (tree["window"] or {}).get("gradients"), "averages": tree["averages"]}
    return sorted(_joined(path) for path, value in leaves(sections) if isinstance(value, kind))


def _joined(path: Path) -> str:
    return "/".join(str(key) for key in path if key != "" and isinstance(key, str | int))
