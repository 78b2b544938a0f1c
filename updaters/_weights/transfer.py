"""Taking the precise weights out of a run and putting them in, one tensor at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from .._base.checks import brief, some_of
from .._base.contexts import no_grad_no_autocast
from .._base.saved import memory_of
from .._base.signals import hold_signals
from .._base.tensors import HALF, PLAIN, is_dtensor, local, storage_id, whole
from .._devices.traits import off_graph, traits
from .model import places, plain_names, swapped, unwrap
from .modules import copies_of_a_load, is_same, load_entries
from .parameters import Parameters
from .storage import WeightStorage


class Entries:
    """The model's `state_dict()` under the keys that it has without wrappers, and the tensors outside the model."""

    def __init__(self, parameters: Parameters) -> None:
        model, self._by_id = parameters.model, parameters.by_id
        state = model.state_dict(keep_vars=True)
        self.wrapped_keys = dict(zip(plain_names(model, state), state, strict=True))
        self.values: dict[str, Any] = {key: state[wrapped] for key, wrapped in self.wrapped_keys.items()}
        self._live = {id(table[name]) for table, name in places(model)}
        params = dict(model.named_parameters(remove_duplicate=False))
        for key, param in zip(plain_names(model, params), params.values(), strict=True):
            if _is_detached(self.values.get(key), param):
                self.values[key] = param
        made_up = {key: x for key, x in self.values.items() if type(x) is Tensor and id(x) not in self._live}
        if made_up:  # An adapter's `state_dict()` also gives them other names.
            by_memory = {at: param for param in params.values() if (at := memory_of(param))}
            self.values |= {key: by_memory.get(memory_of(x), x) for key, x in made_up.items()}
        self.values |= {name: x for name, x in parameters.named().items() if id(x) not in self._live}
        shown = set(map(id, self.values.values()))
        self.hidden = [x for x in parameters.storages if id(x.param) not in shown and x.shape is not None]
        """Trained parameters that the model saves in another form, as a hook does that splits a fused matrix."""

    def is_live(self, value: object) -> bool:
        """False for what a module makes up as it is saved."""
        return isinstance(value, Tensor) and (id(value) in self._live or id(value) in self._by_id)

    def is_plain(self, value: object) -> bool:
        """Whether it is live, and neither packed nor quantised."""
        return self.is_live(value) and type(local(value)) in PLAIN  # type: ignore[arg-type]


def export_weights(
    parameters: Parameters, dtype: torch.dtype | None, average: Mapping[WeightStorage, Tensor], keep: bool
) -> dict[str, Any]:
    """Without `keep`, this rank only takes part in gathering the shards."""
    check_export_dtype(dtype)
    entries, copies, fetch = Entries(parameters), dict[int, Any](), parameters.placement.fetch
    made_up = [key for key, value in entries.values.items() if isinstance(value, Tensor) and not entries.is_live(value)]
    if entries.hidden and made_up:
        precise = {id(x.param): fetch(x, partial(_precise, x, average, dtype)).detach() for x in entries.hidden}
        hidden = [
            (place, precise[at]) for place in places(parameters.model) if (at := id(place[0][place[1]])) in precise
        ]
        with swapped(hidden):
            state = parameters.model.state_dict()
        for key in made_up:
            value = state[entries.wrapped_keys[key]]
            is_precise = value.dtype is not entries.values[key].dtype
            entries.values[key] = value.to(dtype) if dtype and is_precise else value
    for value in entries.values.values():
        if id(value) in copies:
            continue
        storage = parameters.by_id.get(id(value))
        source = value if storage is None else fetch(storage, partial(_precise, storage, average, dtype))
        source = whole(source)
        if not keep or not isinstance(source, Tensor):
            copies[id(value)] = copy.deepcopy(source) if keep else None
        elif entries.is_plain(value) and source.layout is torch.strided:
            cast = export_dtype(source, dtype, trained=storage is not None and value.requires_grad)
            source = off_graph(source.detach())
            copies[id(value)] = source.to("cpu", cast, copy=True, memory_format=torch.contiguous_format)
        else:
            copies[id(value)] = source.detach().to("cpu", copy=True)
    return {key: copies[id(value)] for key, value in entries.values.items()} if keep else {}


def _precise(storage: WeightStorage, average: Mapping[WeightStorage, Tensor], dtype: torch.dtype | None) -> Tensor:
    if storage in average:
        return average[storage]
    # To round the precise value again could break a tie the other way.
    return storage.param if dtype is storage.stepped.dtype is storage.param.dtype else storage.read_merged()


def check_export_dtype(dtype: object) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"dtype={brief(dtype)} is not a floating-point dtype. Pass one such as torch.bfloat16, or None."
        )


def export_dtype(source: Tensor, asked: torch.dtype | None, trained: bool) -> torch.dtype:
    if asked is not None and source.is_floating_point() and source.itemsize > 1:
        return asked
    return torch.float32 if trained and source.dtype in HALF else source.dtype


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
            if isinstance(state[key], Tensor) and state[key].itemsize > state[other].itemsize:
                self._keys[id(targets[key])] = key
        unknown = [key for key in state if key not in targets]
        self._copies = {at: (targets[key], state[key]) for at, key in self._keys.items()}
        if unknown or self._entries.hidden or len(self._keys) < len(set(map(id, targets.values()))):
            unknown = self._ask_the_model(unknown)
        missing = [key for key, target in targets.items() if id(target) not in self._copies]
        self.unmatched = _IncompatibleKeys(missing, unknown)
        if unknown and len(unknown) == len(state):
            raise ValueError(
                f"state has none of the model's keys, so nothing was imported. It has {unknown[0]!r}, and the model "
                f"has {next(iter(targets), None)!r}. Use the keys of the unwrapped model's state_dict()."
            )
        kinds = zip(("lacks", "has the unknown"), self.unmatched, strict=True)
        faults = [f"{kind} {some_of(list(map(str, keys)), 3)}" for kind, keys in kinds if keys]
        if strict and faults:
            raise ValueError(
                f"state {', and '.join(faults)}, so nothing was imported. Use the keys of the unwrapped model's "
                f"state_dict(){', or pass strict=False' if self._keys else ''}."
            )

    def commit(self) -> None:
        entries = self._entries
        others = [key for key in self._keys.values() if not entries.is_plain(entries.values[key])]
        self._load_through_modules([key for key in others if not entries.is_live(entries.values[key])], undo=True)
        self._load_through_modules([key for key in others if entries.is_live(entries.values[key])], undo=False)
        for target, value in [pair for pair in self._copies.values() if entries.is_plain(pair[0])]:
            if (storage := self._parameters.by_id.get(id(target))) and not storage.is_remote:
                storage.write(_sharded_like(value, target))
            else:
                _copy(target, _sharded_like(value, target))
        load_entries(self._parameters.model, {})  # A load hook may compute something from the new weights.
        self._parameters.placement.send_weights(self._parameters.storages)

    def _ask_the_model(self, unknown: list[str]) -> list[str]:
        """Its load hooks may rename, join or make up entries. Returns those of the `unknown` keys that it leaves."""
        entries, model = self._entries, unwrap(self._parameters.model)
        own = dict(zip(plain_names(model, keys := model.state_dict(keep_vars=True)), keys, strict=True))

        def is_asked(key: str) -> bool:
            target = entries.values.get(key)
            return not (key.endswith("_extra_state") or (entries.is_live(target) and not entries.is_plain(target)))

        state = {own.get(key, key): x for key, x in self._state.items() if isinstance(key, str) and is_asked(key)}
        try:
            copies, left = copies_of_a_load(model, state)
        except Exception as error:
            raise ValueError(f"The model refused state: {error}. Nothing was imported.") from error
        self._copies = {id(target): (target, value) for target, value in copies} | self._copies
        return [key for key in unknown if key in left or key not in state]

    def _load_through_modules(self, keys: list[str], undo: bool) -> None:
        """Extra state and quantised weights. The modules may refuse them, so they come before all else."""
        entries = self._entries
        new = {key: self._state[key] for key in keys if not is_same(self._state[key], entries.values[key])}
        if not new:
            return
        try:
            with ExitStack() as back:
                wrapped = {entries.wrapped_keys[key]: value for key, value in new.items()}
                if ignored := load_entries(self._parameters.model, wrapped, back if undo else None):
                    raise ValueError(f"it cannot load {ignored[0]}")
                back.pop_all()
        except Exception as error:
            raise ValueError(
                f"The model refused {some_of(list(new), 3)}: {error}. Nothing was imported. Build it from those "
                "values, or leave them out with strict=False."
            ) from error

    def _check(self, key: str, target: object, value: object) -> None:
        if not isinstance(target, Tensor):
            return
        if not isinstance(value, Tensor) or value.is_meta or target.is_meta:
            problem = "is no tensor with values, or the model's is not"
        elif not self._entries.is_live(target):
            return
        elif nn.parameter.is_lazy(target) or value.shape != target.shape:
            problem = f"has shape {tuple(value.shape)}, and the model's has {tuple(target.size())}"
        elif not self._entries.is_plain(target):
            return
        elif type(local(value)) not in PLAIN or value.layout != target.layout or value.is_quantized:
            problem = "is sparse or quantised, and the model's is not"
        elif not torch.can_cast(value.dtype, target.dtype):
            problem = f"is {value.dtype}, and the model's is {target.dtype}"
        else:
            return
        raise ValueError(
            f"{key} in state {problem}, so nothing was imported. Mend it, or delete that key and pass strict=False."
        )


def edit_weights(parameters: Parameters, fn: Callable[[str, Tensor], object]) -> None:
    """If `fn` raises, what it has changed so far stays changed."""
    trained = [x for x in parameters.in_model_order() if x.param.requires_grad and x.shape is not None]
    trained = [storage for storage in trained if not storage.is_remote]
    parameters.masters.start_anew()
    try:
        with parameters.masters.lent(parameters.masters.storages):
            for storage in trained:
                with storage.editing() as weight:
                    answer = fn(storage.name, weight)
                if isinstance(answer, Tensor) and answer.shape == weight.shape and not _same_memory(answer, weight):
                    raise TypeError(
                        f"fn returned another tensor for {storage.name}. Change the one that fn gets, as with copy_()."
                    )
    finally:
        parameters.masters.start_anew()
        parameters.placement.send_weights(parameters.storages)


@contextmanager
def temporary_weights(
    parameters: Parameters, weights: Mapping[WeightStorage, Tensor], device: torch.device
) -> Iterator[None]:
    """Put other weights into the model for a while. Then its buffers, gradients and versions are restored too."""
    model = parameters.model
    buffers = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    tensors = [storage.param for storage in (*weights, *parameters.remote)] + list(model.buffers())
    tensors = [x for x in tensors if not nn.parameter.is_lazy(x) and not x.is_inference()]
    grads = [(owner, owner.grad) for owner in (*model.parameters(), *parameters.grad_owners)]
    with no_grad_no_autocast(device):
        originals, versioned = [x.clone() for x in tensors], (*tensors, *map(local, tensors))
    with torch.autograd._unsafe_preserve_version_counter(versioned), parameters.masters.left_alone(shows_average=True):
        try:
            with no_grad_no_autocast(device):
                for owner, _ in grads:
                    owner.grad = None
                for storage, weight in weights.items():
                    storage.param.copy_(weight)
                parameters.placement.send_weights(parameters.storages)
            yield
        finally:
            with hold_signals(), no_grad_no_autocast(device):
                for tensor, original in zip(tensors, originals, strict=True):
                    _copy(tensor if tensor.shape == original.shape else tensor.resize_(original.shape), original)
                for table, contents in buffers:
                    for name, buffer in contents.items():
                        table[name] = buffer
                for owner, grad in grads:
                    owner.grad = grad


def _copy(target: Tensor, value: Tensor) -> None:
    """Also into an expanded buffer, whose elements share memory."""
    for dim in range(target.ndim if target.layout is torch.strided else 0):
        if target.stride(dim) == 0 and target.size(dim) > 1:
            target, value = target.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    target.copy_(value)


def _is_detached(value: object, param: Tensor) -> bool:
    """Whether a module has saved this parameter as a tensor of its own over the same memory."""
    plain = type(value) is Tensor and type(param) is nn.Parameter and value.layout is param.layout is torch.strided
    return plain and value.shape == param.shape and _same_memory(value, param)  # type: ignore[attr-defined, arg-type]


def _sharded_like(value: Tensor, target: Tensor) -> Tensor:
    value = whole(value)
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
    return (
        first is second or traits(first.device).records_graph or storage_id(local(first)) == storage_id(local(second))
    )
