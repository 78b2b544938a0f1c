"""Loading one optimizer's state, in either width."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from .._base.optimizers import State, is_torchs_own
from .._base.snapshot import reachable
from .._base.tensors import HALF, copy_like, is_dtensor, local, map_tensors
from .._kernels.job import same_order
from .._rules import RULES, rule_of
from .._weights.eight_bit_state import check_like, check_saved, memory_order
from .._weights.parameters import Parameters
from .._weights.storage import Storage
from .damage import MOMENTS
from .placeholders import claim
from .source import Source

# How a step is computed is the business of the optimizer in hand, not of the one that was saved.
_KERNEL_FLAGS = ("fused", "foreach", "capturable")


class OptimizerLoad:
    """`begin` may raise, and a `Snapshot` can take it back. `finish` only repeats what `begin` has tried."""

    def __init__(self, optimizer: Optimizer, saved: State, parameters: Parameters, source: Source) -> None:
        self._optimizer, self._saved, self._parameters, self._source = optimizer, saved, parameters, source
        # torch's own load would hold the old state and a copy of the new one at once.
        self._by_tensor = bool(parameters.storage_class(optimizer).needs_kernels) or (
            rule_of(optimizer) is not None
            and not optimizer._optimizer_load_state_dict_pre_hooks
            and not optimizer._optimizer_load_state_dict_post_hooks
        )
        self._needs_no_copy = {id(each) for each in reachable(getattr(optimizer, "state", None))}
        if not source.lazy:
            self._needs_no_copy |= {id(each) for each in reachable(saved) if isinstance(each, Tensor) and claim(each)}
        self._old: dict[Tensor, State] = {}
        self.entries: list[tuple[Tensor, State]] = []
        """Each of the optimizer's tensors, with its saved state."""
        if "param_groups" not in saved:  # A wrapper with a layout of its own.
            return
        sizes = [[len(group["params"]) for group in x] for x in (saved["param_groups"], optimizer.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"it has parameter groups of sizes {sizes[0]}, and the optimizer has {sizes[1]}")
        for group, current in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for index, tensor in zip(group["params"], current["params"], strict=True):
                self.entries.append((tensor, saved["state"].get(index) or {}))
                self._check(index, tensor, self.entries[-1][1])

    def begin(self, exact: set[int], masters: Mapping[Storage, Tensor]) -> None:
        """Tensors whose `id` is in `exact` had their present dtype in the saved run. `masters` are the saved ones."""
        self._exact, self._masters = exact, masters
        if self._parameters.remote and "param_groups" in self._saved:
            indices = [index for group in self._saved["param_groups"] for index in group["params"]]
            remote = {at for at, (_, tensor) in zip(indices, self._held(), strict=True) if self._is_remote(tensor)}
            self._saved = {**self._saved, "state": {k: v for k, v in self._saved["state"].items() if k not in remote}}
        if not self._source.lazy:
            self._load(self._saved)
        elif "param_groups" in self._saved:  # A folder's state is read when it can replace the old one.
            self._old = dict(self._optimizer.state) if self._by_tensor else {}
            self._load(self._source.read({**self._saved, "state": {}}))

    def _load(self, state_dict: State) -> None:
        optimizer = self._optimizer
        if "param_groups" not in state_dict:
            optimizer.load_state_dict(map_tensors(self._own, state_dict))
            return
        live, required = [dict(group) for group in optimizer.param_groups], set(optimizer.defaults)
        saved = map_tensors(self._own, {**state_dict, "state": {}})
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        if not self._by_tensor:
            held = dict(zip(indices, self._held(), strict=True))
            for index, entry in state_dict["state"].items():
                converted = rule_of(optimizer) and self._converted(entry, held[index][1], held[index][0])
                saved["state"][index] = converted or map_tensors(self._own, entry)
        for group, current in zip(saved["param_groups"], live, strict=True):
            group.update({flag: current[flag] for flag in _KERNEL_FLAGS if flag in current})
        sources = [dict(saved["state"].get(index) or {}) for index in indices]
        optimizer.load_state_dict(saved)

        holders = [item for item in reachable(optimizer) if isinstance(item, Optimizer)]
        for group, current in zip(optimizer.param_groups, live, strict=True):
            if lacking := sorted(required & current.keys() - group.keys()):
                raise ValueError(f"it lacks {', '.join(lacking)}, so it is not from a {type(optimizer).__name__}")
            group.update({key: value for key, value in current.items() if key not in group})
        for (group, tensor), index, source, (_, entry) in zip(
            self._held(), indices, sources, self.entries, strict=True
        ):
            if rule := rule_of(optimizer):
                try:
                    check_saved(entry, tensor, rule.moments(group), rule.counts_steps and self._by_tensor)
                except ValueError as error:
                    raise ValueError(f"in the state of parameter {index}, {error}") from None
            if self._by_tensor and not self._source.lazy and not self._is_remote(tensor):
                self._new_entry(entry, tensor, group)  # The result is dropped, since the old state is still alive.
            for state in filter(None, (holder.state.get(tensor) for holder in holders)):
                self._undo_casts(state, source, tensor, group)

    def finish(self) -> None:
        if self._by_tensor:
            for (group, tensor), (_, entry) in zip(self._held(), self.entries, strict=True):
                old = self._old.pop(tensor, {})
                if not self._is_remote(tensor) and (state := self._new_entry(self._source.read(entry), tensor, group)):
                    self._optimizer.state[tensor] = {key: _moved_into(old.get(key), x) for key, x in state.items()}
        elif self._source.lazy:
            self._load(self._source.read(self._saved))

    def _new_entry(self, entry: State, tensor: Tensor, group: State) -> State:
        state = self._converted(entry, tensor, group)
        if state is None:
            state = {key: self._placed(key, value, tensor, group) for key, value in entry.items()}
            if not RULES[type(self._optimizer)].counts_steps:
                state.pop("step", None)  # 8-bit state counts the steps of every rule.
        return state

    def _converted(self, entry: State, tensor: Tensor, group: State) -> State | None:
        storage = self._parameters.by_id[id(tensor)]
        master = self._source.read(self._masters.get(storage)) if storage.needs_kernels else None
        return storage.convert(entry, master, RULES[type(self._optimizer)], group)

    def _is_remote(self, tensor: Tensor) -> bool:
        """The state of another rank's tensor is checked, so that all ranks refuse alike, but it is not read."""
        return self._parameters.by_id[id(tensor)].is_remote

    def _held(self) -> list[tuple[State, Tensor]]:
        return [(group, tensor) for group in self._optimizer.param_groups for tensor in group["params"]]

    def _check(self, index: int, tensor: Tensor, entry: State) -> None:
        if not type(self._optimizer).__module__.startswith(("torch.", "timm.")):
            return
        rule = rule_of(self._optimizer)
        if rule and torch.as_tensor(entry.get("step", 0)).numel() != 1:
            raise ValueError(f"step of parameter {index} is not one number")
        if not rule and memory_order(entry) is not None:
            raise ValueError(f"it has 8-bit state, which {type(self._optimizer).__name__} cannot take")
        for key in MOMENTS:
            # NovoGrad has one second moment for a whole tensor.
            if (value := entry.get(key)) is not None and (rule is not None or getattr(value, "ndim", 0) > 0):
                check_like(f"{key} of parameter {index}", value, tensor)

    def _placed(self, key: str, value: Any, tensor: Tensor, group: State) -> Any:
        if key == "step":
            device = tensor.device if group.get("fused") or group.get("capturable") else "cpu"
            return torch.as_tensor(value).to(device, torch.float32, copy=True)
        if not isinstance(value, Tensor) or value.shape != tensor.shape:
            return map_tensors(lambda each: each.to(tensor.device, copy=True), value)
        dtype = value.dtype if self._keeps_dtype(key, value, tensor) else tensor.dtype
        alike = value.layout is torch.strided and (value.device, value.dtype) == (tensor.device, dtype)
        if alike and same_order(value, tensor) and self._may_keep(value):
            return value
        return copy_for(value, tensor, dtype)

    def _keeps_dtype(self, key: str, value: object, tensor: Tensor) -> bool:
        """Many optimizers choose the dtypes of their state. torch's own need the parameter's, unless that is half."""
        is_moment = isinstance(value, Tensor) and value.is_floating_point() and (value.ndim > 0 or key in MOMENTS)
        must_match = is_moment and tensor.dtype not in HALF and is_torchs_own(self._optimizer)
        return id(tensor) in self._exact and not must_match

    def _undo_casts(self, state: State, source: State, tensor: Tensor, group: State) -> None:
        """torch has cast all state to the parameter's dtype and device, whatever it was before."""
        for key in source.keys() & state.keys() - {"step"}:
            if key == "mu_product" and not group.get("capturable"):  # NAdam reads it on the host.
                state[key] = source[key].cpu()
            elif self._keeps_dtype(key, source[key], tensor) and _dtypes(state[key]) != _dtypes(source[key]):
                state[key] = map_tensors(lambda each: each.to(tensor.device), source[key])

    def _may_keep(self, tensor: Tensor) -> bool:
        return self._source.lazy or id(tensor) in self._needs_no_copy

    def _own(self, tensor: Tensor) -> Tensor:
        """torch would share memory with the caller's copy."""
        if self._may_keep(tensor):
            return tensor
        if is_traceable_wrapper_subclass(tensor) and not is_dtensor(tensor):  # It may have no `clone` of its own.
            return transform_subclass(tensor, lambda _, inner: inner.clone())
        return tensor.clone()


def copy_for(value: Tensor, param: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in the parameter's layout, which the kernels need. A subclass with its own operators has no such one."""
    if type(local(param)).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return copy_like(value, param, dtype)
    return value.to(param.device, dtype or param.dtype, copy=True)


def _moved_into(old: Any, new: Any) -> Any:
    """If the old tensor were freed, glibc would keep its memory, and could not always fit a new one into it."""
    target, source = local(old), local(new)
    if not all(type(x) is Tensor and x.is_cpu and x.ndim and x.layout is torch.strided for x in (target, source)):
        return new
    if (old.shape, target.shape, target.stride(), old.dtype) != (new.shape, source.shape, source.stride(), new.dtype):
        return new
    target.copy_(source)
    return old


def _dtypes(value: object) -> list[torch.dtype]:
    return [item.dtype for item in reachable(value) if isinstance(item, Tensor)]
