"""Taking the precise weights out of a run and putting them in, one tensor at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from .._base.checks import brief, some_of
from .._base.contexts import no_grad_no_autocast
from .._base.signals import hold_signals
from .._base.tensors import HALF, PLAIN, is_dtensor, local, storage_id
from .masters import merge_model_writes, write_to_model
from .model import places, wrapper_prefixes
from .parameters import Parameters
from .storage import Storage


class Entries:
    """The model's `state_dict()` under the keys that it has without wrappers, and the tensors outside the model."""

    def __init__(self, parameters: Parameters) -> None:
        model, self._by_id = parameters.model, parameters.by_id
        state, prefixes = model.state_dict(keep_vars=True), wrapper_prefixes(model)
        self.wrapped_keys = {_without_wrappers(key, prefixes): key for key in state}
        self.values: dict[str, Any] = {key: state[wrapped] for key, wrapped in self.wrapped_keys.items()}
        self._live = {id(table[name]) for table, name in places(model)}
        for index, storage in enumerate(parameters.storages):
            if id(storage.param) not in self._live:
                self.values[f"optimizer parameter {index}"] = storage.param

    def is_plain(self, value: object) -> bool:
        """False for what is packed or quantised, and for what a module makes up as it is saved."""
        is_live = isinstance(value, Tensor) and (id(value) in self._live or id(value) in self._by_id)
        return is_live and type(local(value)) in PLAIN  # type: ignore[arg-type]


def export_weights(
    parameters: Parameters, dtype: torch.dtype | None, average: Mapping[Storage, Tensor], keep: bool
) -> dict[str, Any]:
    """Without `keep`, this rank only takes part in gathering the shards."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"dtype={brief(dtype)} is not a floating-point dtype. Pass one such as torch.bfloat16, or None."
        )
    entries, copies = Entries(parameters), dict[int, Any]()
    for value in entries.values.values():
        if id(value) in copies:
            continue
        storage = parameters.by_id.get(id(value))
        source = value if storage is None else average[storage] if storage in average else storage.read_merged()
        source = source.full_tensor() if is_dtensor(source) else source
        if not keep or not isinstance(source, Tensor):
            copies[id(value)] = copy.deepcopy(source) if keep else None
        elif entries.is_plain(value) and source.layout is torch.strided:
            widened = torch.float32 if storage and value.requires_grad and source.dtype in HALF else None
            cast = dtype if source.is_floating_point() and source.itemsize > 1 else None
            source = source.detach().cpu() if source.device.type == "xla" else source.detach()  # A cast would compile.
            copies[id(value)] = source.to("cpu", cast or widened, copy=True, memory_format=torch.contiguous_format)
        else:
            copies[id(value)] = source.detach().to("cpu", copy=True)
    return {key: copies[id(value)] for key, value in entries.values.items()} if keep else {}


class Import:
    """Building it checks everything, and changes nothing."""

    def __init__(self, parameters: Parameters, state: Mapping[str, Any], strict: bool) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(
                f"state={brief(state)} is not a mapping. Pass a state_dict(), or what export_weights() gave."
            )
        self._parameters, self._state, self._entries = parameters, state, Entries(parameters)
        targets = self._entries.values
        self._keys: dict[int, str] = {}  # By the `id` of a target, one of its names that the state has.
        for key in filter(state.__contains__, targets):
            self._check(key, targets[key], state[key])
            other = self._keys.setdefault(id(targets[key]), key)
            if state[other] is not state[key] and not _equal(state[other], state[key]):
                raise ValueError(f"{other} and {key} are one tied weight, but differ in state. Keep one of the two.")
        missing = [key for key, target in targets.items() if id(target) not in self._keys]
        self.unmatched = _IncompatibleKeys(missing, [key for key in state if key not in targets])
        for kind, keys in zip(("lacks", "has the unknown"), self.unmatched, strict=True):
            if strict and keys:
                raise ValueError(
                    f"state {kind} {some_of(list(map(str, keys)), 3)}, so nothing was imported. Use the keys of the "
                    "unwrapped model's state_dict(), or pass strict=False."
                )

    def commit(self) -> None:
        entries, state = self._entries, self._state
        plain = [key for key in self._keys.values() if entries.is_plain(entries.values[key])]
        if others := set(self._keys.values()).difference(plain):  # The modules may refuse these, so they come first.
            self._parameters.model.load_state_dict({entries.wrapped_keys[key]: state[key] for key in others}, False)
        for key in plain:
            target = entries.values[key]
            value, storage = _sharded_like(state[key], target), self._parameters.by_id.get(id(target))
            storage.write(value) if storage else target.copy_(value)

    def _check(self, key: str, target: object, value: object) -> None:
        if not isinstance(target, Tensor):
            return
        if not isinstance(value, Tensor) or value.is_meta or target.is_meta:
            problem = "is no tensor with values, or the model's is not"
        elif not self._entries.is_plain(target):
            return
        elif nn.parameter.is_lazy(target) or value.shape != target.shape:
            problem = f"has shape {tuple(value.shape)}, and the model's has {tuple(target.size())}"
        elif type(local(value)) not in PLAIN or value.layout != target.layout or value.is_quantized:
            problem = "is sparse or quantised, and the model's is not"
        elif not torch.can_cast(value.dtype, target.dtype):
            problem = f"is {value.dtype}, and the model's is {target.dtype}"
        else:
            return
        raise ValueError(f"{key} in state {problem}, so nothing was imported. Mend it, or drop it with strict=False.")


def edit_weights(parameters: Parameters, fn: Callable[[str, Tensor], object]) -> None:
    """If `fn` raises, what it has changed so far stays changed."""
    merge_model_writes(parameters.masters, keep_edits=True)
    try:
        for storage in parameters.in_model_order():
            if not storage.param.requires_grad or storage.shape is None:
                continue
            weight = storage.read()
            try:
                answer = fn(storage.name, weight)
            finally:
                storage.write_edit(weight)
            if isinstance(answer, Tensor) and answer.shape == weight.shape and not _same_memory(answer, weight):
                raise TypeError(f"fn returned a new tensor for {storage.name}. Change it in place, as with copy_().")
    finally:
        write_to_model(parameters.masters)


@contextmanager
def showing(model: nn.Module, weights: Mapping[Storage, Tensor], device: torch.device) -> Iterator[None]:
    """Put other weights into the model for a while. Afterwards it is as before, down to its buffers and versions."""
    buffers = [(table, name, table[name]) for table, name in places(model) if not isinstance(table[name], nn.Parameter)]
    tensors = [storage.param for storage in weights] + [x for *_, x in buffers if not nn.parameter.is_lazy(x)]
    tensors = [x for x in dict.fromkeys(tensors) if not x.is_inference()]
    with no_grad_no_autocast(device):
        originals, versioned = [x.clone() for x in tensors], (*tensors, *map(local, tensors))
    with torch.autograd._unsafe_preserve_version_counter(versioned):
        try:
            with no_grad_no_autocast(device):
                for storage, weight in weights.items():
                    storage.param.copy_(weight)
            yield
        finally:
            with hold_signals(), no_grad_no_autocast(device):
                for tensor, original in zip(tensors, originals, strict=True):
                    tensor.copy_(original) if tensor.shape == original.shape else tensor.set_(original)  # type: ignore[call-overload]
                for table, name, buffer in buffers:
                    table[name] = buffer


def _without_wrappers(key: str, prefixes: list[tuple[str, str]]) -> str:
    for outer, inner in prefixes:
        key = outer + key.removeprefix(inner) if key.startswith(inner) else key
    return key


def _sharded_like(value: Tensor, target: Tensor) -> Tensor:
    value = value.full_tensor() if is_dtensor(value) else value
    if not is_dtensor(target):
        return value
    distribute = torch.distributed.tensor.distribute_tensor  # Without a source, each rank cuts out its own part.
    return distribute(value, target.device_mesh, target.placements, src_data_rank=None).to(target.device)


def _equal(first: Tensor, second: Tensor) -> bool:
    """Up to the rounding of the narrower one."""
    if first.itemsize > second.itemsize:
        first, second = second, first
    first, second = local(first), local(second).to(local(first))
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _same_memory(first: Tensor, second: Tensor) -> bool:
    return first is second or first.device.type == "xla" or storage_id(local(first)) == storage_id(local(second))
