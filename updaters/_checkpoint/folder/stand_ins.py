"""A folder's tensors, as the loader sees them: on the meta device for its checks, and read when it commits."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from ..._base.optimizers import State
from ..._base.tensors import is_dtensor, local, map_tensors, merged
from ..._weights.eight_bit_state import from_eight_bit, join_weight, splits_by_rows
from ..._weights.model import load_entries, places
from ..damage import describe_if_odd
from ..source import Source
from .index import KEY, Keys, layout, map_leaves
from .reader import Reader, shard_of

T = TypeVar("T")


class StandIns(Source):
    """Each method that takes a marker returns a stand-in. `like` is the live tensor that it belongs to."""

    lazy = True

    def __init__(self, reader: Reader, params: Sequence[Tensor], device: torch.device) -> None:
        self._reader, self._device = reader, device
        self._sharded = {(x.shape, str(layout(x))): x for x in params if is_dtensor(x)}
        self._reads: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def read(self, value: T) -> T:
        return map_tensors(lambda x: self._reads[id(x)][1]() if id(x) in self._reads else x, value)

    def load_module(self, module: nn.Module, state: State) -> None:
        """`load_state_dict` would need all values at once, so it gets only those that cannot be copied in place."""
        targets = _in_place_targets(module, state)
        for key in {id(target): key for key, target in targets.items()}.values():
            targets[key].copy_(self.read(state[key]))
        load_entries(module, self.read({key: value for key, value in state.items() if key not in targets}))

    def try_module(self, module: nn.Module, state: State, undo: ExitStack) -> None:
        """Load the part of the same state that the module may refuse."""
        targets = _in_place_targets(module, state)
        if others := {key: value for key, value in state.items() if key not in targets}:
            load_entries(module, copy.deepcopy(self.read(others)), undo)

    def tensor(self, marker: State, like: Tensor, checked: bool = True) -> Tensor:
        """One that is split as `like` is. If it is `checked`, an inf or a NaN in it gets a warning."""
        return self._stand_in(marker, like, like.placements if is_dtensor(like) else None, checked)

    def weight(self, marker: State, digits: State, like: Tensor, dtype: torch.dtype) -> Tensor:
        """The precise weight, from the model's and the `master` or the `extra_bits` among `digits`."""
        template = _template(marker["shape"], dtype, like, like.placements if is_dtensor(like) else None)

        def read() -> Tensor:
            weight = self._reader.read(marker, template)
            if "master" in digits:
                weight = merged(weight, self._reader.read(digits["master"], template))
            elif "extra_bits" in digits:
                weight = join_weight(weight, self._reader.read(digits["extra_bits"], template))
            return weight.to(dtype)

        return self._add(template, read, like.device)

    def entry(self, markers: State, like: Tensor, was_sharded: bool) -> State:
        """One parameter's optimizer state."""

        def stand_in(path: Keys, marker: State) -> Tensor:
            if not is_dtensor(like) or (marker["layout"] is None and (was_sharded or not marker["shape"])):
                return self._stand_in(marker, like, None, checked=True)
            is_scale = path[0].endswith("_scale") and path[0].replace("_scale", "_8bit") in markers
            return self._stand_in(marker, like, like.placements if is_scale else _placements(marker, like), True)

        markers, decoded = dict(markers), {}
        for key in [key.removesuffix("_8bit") for key in markers if str(key).endswith("_8bit")]:
            if is_dtensor(like) and not _blocks_survive(markers[f"{key}_scale"], like):
                decoded[key] = self._decoded(key, {x: markers.pop(x) for x in (f"{key}_8bit", f"{key}_scale")}, like)
        return map_leaves(stand_in, markers) | decoded

    def tree(self, markers: Any) -> Any:
        """Values of no known parameter. A DTensor among them is split as a parameter of its shape is."""

        def stand_in(_: Keys, marker: State) -> Tensor:
            if marker["layout"] is None or not self._sharded:
                return self._stand_in(marker, None, None, checked=False)
            alike = [x for x in self._sharded.values() if list(x.shape) == marker["shape"]] or self._sharded.values()
            like = max(alike, key=lambda x: layout(x) == marker["layout"])
            return self._stand_in(marker, like, _placements(marker, like), checked=False)

        return map_leaves(stand_in, markers)

    def _stand_in(self, marker: State, like: Any, placements: Sequence[Placement] | None, checked: bool) -> Tensor:
        """A single number is read at once, since the loader checks counts."""
        template = _template(marker["shape"], marker["dtype"], like, placements)
        if marker["pickled"] and marker["layout"] != layout(template):
            raise ValueError(f"{marker[KEY]} is a tensor subclass or sparse, so it loads only as it was sharded")

        def read() -> Tensor:
            part = self._reader.read(marker, template)
            if checked and not self.odd:
                self.odd = describe_if_odd(tuple(marker[KEY].split(".")), part)
            return part

        on_host = marker["on_host"] and placements is None
        stand_in = self._add(template, read, None if on_host else self._device if like is None else like.device)
        return self.read(stand_in) if template.numel() == 1 else stand_in

    def _decoded(self, key: str, markers: State, like: DTensor) -> Tensor:
        """This rank's shard of an 8-bit moment in float32, for which it decodes the whole."""
        template = _template(like.shape, torch.float32, like, like.placements)

        def read() -> Tensor:
            state = {name: self._reader.read(marker) for name, marker in markers.items()}
            whole = from_eight_bit(state, torch.empty(like.shape, dtype=torch.float32, device="cpu"), False)[key]
            return shard_of(whole, template).clone()

        return self._add(template, read, like.device)

    def _add(self, template: Tensor, read: Callable[[], Tensor], device: torch.device | None) -> Tensor:
        def placed() -> Tensor:
            part = read() if device is None or device.type in ("cpu", "xla") else read().to(device)
            return DTensor(part, template._spec, requires_grad=False) if is_dtensor(template) else part

        self._reads[id(template)] = template, placed
        return template


def _in_place_targets(module: nn.Module, state: State) -> dict[str, Tensor]:
    """All but what a module makes up as it is saved, and the buffers that it has to resize."""
    live, own = module.state_dict(keep_vars=True), {id(table[name]) for table, name in places(module)}
    return {key: live[key] for key, x in state.items() if id(live[key]) in own and live[key].shape == x.shape}


def _template(shape: Sequence[int], dtype: torch.dtype, like: Any, placements: Sequence[Placement] | None) -> Tensor:
    whole = torch.empty(shape, dtype=dtype, device="meta")
    if placements is None:
        return whole
    sizes, mesh = tuple(local(like).shape), like.device_mesh
    if (whole.shape, placements) != (like.shape, like.placements):
        sizes, _ = compute_local_shape_and_global_offset(whole.shape, mesh, placements)
    # `from_local` would move a shard to the mesh's device, where FSDP2's CPU offload does not keep it.
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(whole.shape, whole.stride(), dtype))
    return DTensor(torch.empty(sizes, dtype=dtype, device="meta"), spec, requires_grad=False)


def _placements(marker: State, like: DTensor) -> Sequence[Placement]:
    """State of another shape than its parameter's is split as it was on a mesh like this one, and else replicated."""
    if marker["shape"] == list(like.shape):
        return like.placements
    if [size for size, _ in marker["layout"] or ()] != list(like.device_mesh.shape):
        return [Replicate()] * like.device_mesh.ndim
    pairs = zip(marker["layout"], like.placements, strict=True)
    return [
        Replicate() if dim is None else x if getattr(x, "dim", None) == dim else Shard(dim) for (_, dim), x in pairs
    ]


def _blocks_survive(scales: State, like: DTensor) -> bool:
    """Whether each block of an 8-bit moment lies within one shard of `like`. Scales in a matrix follow the rows."""
    return all(x.is_replicate() for x in like.placements) or (splits_by_rows(like) and len(scales["shape"]) == 2)
