"""Handing one optimizer its saved state, from any storage to any other."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, is_ours, is_torchs_own
from .._base.parts import Commit, Load, nothing
from .._base.saved import SavedTensor, check_like, read_all
from .._base.snapshot import reachable
from .._base.tensors import HALF, copy_for, map_tensors
from .._kernels.job import same_order
from .._rules import RULES, rule_of
from .._weights.parameters import Parameters
from .._weights.saved import SavedWeight

# How a step is computed is the business of the optimizer in hand, not of the one that was saved.
OF_THE_OPTIMIZER = ("fused", "foreach", "capturable", "decoupled_weight_decay")
_NEVER_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf")
# State that torch and timm keep in the shape of its parameter.
_MOMENTS = ("exp_avg", "momentum_buffer", *_NEVER_NEGATIVE)


class OptimizerLoad:
    def __init__(self, optimizer: Optimizer, parameters: Parameters, load: Load) -> None:
        self._optimizer, self._load, self._rule = optimizer, load, rule_of(optimizer)
        self._storages = [parameters.by_id[id(x)] for group in optimizer.param_groups for x in group["params"]]
        self._saved = [SavedWeight(storage.param, load) for storage in self._storages]
        tables = (getattr(optimizer, f"_optimizer_load_state_dict_{x}_hooks", {}) for x in ("pre", "post"))
        hooked = not all(is_ours(hook) for table in tables for hook in table.values())
        self._is_known = type(optimizer).__module__.startswith(("torch.", "timm."))
        # torch's own load would hold the old state and a copy of the new one at once.
        self._by_tensor = bool(parameters.storage_class(optimizer).needs_kernels or (self._rule and not hooked))
        self._can_wait = self._by_tensor or (load.streams and self._is_known and not hooked)

    def check(self, state: State) -> Commit:
        """`state` is in the optimizer's own layout. If its load may refuse the values, it gets them now."""
        if "param_groups" not in state:
            self._optimizer.load_state_dict(read_all(state))
            return nothing
        self._entries = {at: state["state"].get(at) or {} for at in range(len(self._storages))}
        self._rest = read_all({**state, "state": {k: v for k, v in state["state"].items() if k not in self._entries}})
        for at in self._entries:
            self._check_moments(at)
        self._call_its_load(with_state=not self._can_wait)
        for at, group in enumerate(self._groups()):
            try:
                self._saved[at].check_entry(self._entries[at], type(self._optimizer).__name__, self._rule, group)
            except ValueError as error:
                raise ValueError(f"in the state of {self._storages[at].name}, {error}") from None
        if self._by_tensor:
            return self._load_by_tensor
        return (lambda: self._call_its_load(with_state=True)) if self._can_wait else nothing

    def _groups(self) -> list[State]:
        """That of each tensor."""
        return [group for group in self._optimizer.param_groups for _ in group["params"]]

    def _check_moments(self, at: int) -> None:
        entry, storage = self._entries[at], self._storages[at]
        if self._rule and "step" in entry:
            step = torch.as_tensor(read_all(entry["step"]))
            if step.numel() != 1 or not step >= 0:
                raise ValueError(f"step of {storage.name} is not a count")
        for key in entry.keys() & _MOMENTS:
            # NovoGrad has one second moment for a whole tensor.
            is_whole = self._rule is not None or (isinstance(entry[key], SavedTensor) and entry[key].shape)
            if self._is_known and entry[key] is not None and is_whole:
                check_like(f"{key} of {storage.name}", entry[key], storage.param, may_be_sparse=True)

    def _read(self, at: int, group: State) -> tuple[State, bool]:
        """An entry that is ours to keep, and whether the storage has made it anew in its own format."""
        storage, saved = self._storages[at], self._saved[at]
        if storage.is_remote:  # Its state was checked, so that all ranks refuse alike.
            return {}, False
        entry = saved.read_entry(self._entries[at])
        for key, value in entry.items():
            if (moment := str(key).removesuffix("_scale")) in _MOMENTS:
                self._load.inspect(f"{key} of {storage.name}", value, moment in _NEVER_NEGATIVE)
        converted = storage.converted(entry, saved, self._rule, group) if self._rule else None
        return (entry, False) if converted is None else (converted, True)

    def _load_by_tensor(self) -> None:
        for at, (storage, group) in enumerate(zip(self._storages, self._groups(), strict=True)):
            entry, converted = self._read(at, group)
            if not converted:
                entry = {key: self._placed(key, value, at, group) for key, value in entry.items()}
                if not RULES[type(self._optimizer)].counts_steps:
                    entry.pop("step", None)  # Another storage may count the steps of every rule.
            if entry:
                self._optimizer.state[storage.param] = entry
            elif self._load.complete:  # The optimizer's own load has left a weight its extra digits.
                self._optimizer.state.pop(storage.param, None)

    def _call_its_load(self, with_state: bool) -> None:
        optimizer = self._optimizer
        live, required = [dict(group) for group in optimizer.param_groups], set(getattr(optimizer, "defaults", ()))
        entries = {at: self._read(at, group)[0] for at, group in enumerate(self._groups())} if with_state else {}
        state = self._rest["state"] | {at: dict(entry) for at, entry in entries.items() if entry}
        groups = [
            group | {flag: current[flag] for flag in OF_THE_OPTIMIZER if flag in current}
            for group, current in zip(self._rest["param_groups"], live, strict=True)
        ]
        optimizer.load_state_dict(self._rest | {"state": state, "param_groups": groups})
        for group, current in zip(optimizer.param_groups, live, strict=True):
            if lacking := sorted(required & current.keys() - group.keys()):
                raise ValueError(f"it lacks {', '.join(lacking)}, so it is not from a {type(optimizer).__name__}")
            group.update({key: value for key, value in current.items() if key not in group})
        holders = [item for item in reachable(optimizer) if isinstance(item, Optimizer)]
        for (at, entry), group in zip(entries.items(), self._groups(), strict=False):
            for loaded in filter(None, (holder.state.get(self._storages[at].param) for holder in holders)):
                self._undo_casts(loaded, entry, at, group)

    def _placed(self, key: str, value: Any, at: int, group: State) -> Any:
        tensor = self._storages[at].stepped
        if key == "step":
            device = tensor.device if group.get("fused") or group.get("capturable") else "cpu"
            return torch.as_tensor(value).to(device, torch.float32)
        if not isinstance(value, Tensor) or value.shape != tensor.shape:
            return map_tensors(lambda each: each.to(tensor.device), value)
        dtype = value.dtype if self._keeps_dtype(key, value, at) else tensor.dtype
        alike = value.layout is torch.strided and (value.device, value.dtype) == (tensor.device, dtype)
        return value if alike and same_order(value, tensor) else copy_for(value, tensor, dtype)

    def _keeps_dtype(self, key: str, value: object, at: int) -> bool:
        """Many optimizers choose the dtypes of their state. torch's own need the parameter's, unless that is half."""
        dtype = self._storages[at].stepped.dtype
        is_moment = isinstance(value, Tensor) and value.is_floating_point() and (value.ndim > 0 or key in _MOMENTS)
        must_match = is_moment and dtype not in HALF and is_torchs_own(self._optimizer)
        return self._saved[at].stepped_dtype == str(dtype) and not must_match

    def _undo_casts(self, state: State, source: State, at: int, group: State) -> None:
        """torch has cast all state to the parameter's dtype and device, whatever it was before."""
        storage = self._storages[at]
        for key in source.keys() & state.keys() - {"step"}:
            if key == "mu_product" and not group.get("capturable"):  # NAdam reads it on the host.
                state[key] = source[key].cpu()
            elif self._keeps_dtype(key, source[key], at) and _dtypes(state[key]) != _dtypes(source[key]):
                state[key] = map_tensors(lambda each: each.to(storage.param.device), source[key])


def _dtypes(value: object) -> list[torch.dtype]:
    return [item.dtype for item in reachable(value) if isinstance(item, Tensor)]
