"""The storage for `state_bits=8`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.optimizers import State, optimizer_params, remove_hooks
from ..._base.splits import can_gather
from ..._base.tensors import HALF, is_dtensor, local, map_tensors, merged
from ..._kernels.job import DTYPES, Job
from ..._rules import KNOWN_OPTIMIZERS, RULES, Rule, rule_of
from ..saved import SavedWeight, take_masters
from ..storage import GradientSum, WeightStorage
from .entry import (
    CODES,
    PRECISE_KEYS,
    check_dense,
    drop_replaced_codes,
    from_eight_bit,
    has_moment,
    has_more_digits,
    join_weight,
    memory_order,
    round_at_random,
    stored_keys,
    subtract_weight,
    to_eight_bit,
)

_UNCAST = "updaters_8bit"
_FLOAT16_GRADIENTS = (
    "With state_bits=8, transforms, a callable clip_fn and step hooks get the model's own parameters, and float16 "
    "cannot hold unscaled gradients. Use bfloat16 weights, or state_bits=32."
)


class EightBitStorage(WeightStorage):
    """The optimizer holds the model's own parameter. Its state has 8-bit moments, and the weight's extra bits."""

    needs_kernels = "state_bits=8", "state_bits=32"

    def __init__(self, param: Tensor, optimizer: Optimizer, is_remote: bool = False) -> None:
        super().__init__(param, optimizer, is_remote)
        if param.dtype in HALF:
            self.grad_owner = GradientSum()

    @classmethod
    def serves(cls, optimizer: Optimizer, masters: bool, exposed: bool) -> bool:
        """Beside another optimizer, a Muon that cannot have 8-bit state keeps its full state, as unknown ones do."""
        rule = rule_of(optimizer)
        return rule is not None and (rule.elementwise or not _refusal(optimizer, masters, exposed))

    @classmethod
    def check(cls, optimizers: Sequence[Optimizer], served: Sequence[Optimizer], masters: bool, exposed: bool) -> None:
        known, everything = served or list(filter(rule_of, optimizers)), optimizer_params(optimizers)
        if not known:
            names = " and ".join(f"{type(each).__name__} from {type(each).__module__}" for each in optimizers)
            raise ValueError(_say(f"needs {KNOWN_OPTIMIZERS}, with no subclass or patch, and the optimizer is {names}"))
        if len(set(map(id, everything))) < len(everything):
            raise ValueError(_say("cannot step one parameter twice, and the optimizers list one twice"))
        for optimizer in known:
            if refusal := _refusal(optimizer, masters, exposed):
                raise ValueError(refusal)

    @classmethod
    def attach(cls, storages: Sequence[WeightStorage], optimizers: Sequence[Optimizer]) -> None:
        for optimizer in {storage.optimizer for storage in storages}:
            if _refuse_step not in optimizer._optimizer_step_pre_hooks.values():
                optimizer.register_step_pre_hook(_refuse_step)
                optimizer.register_state_dict_pre_hook(_encode_assigned)
                optimizer.register_load_state_dict_pre_hook(_before_load)
                optimizer.register_load_state_dict_post_hook(_after_load, prepend=True)

    @classmethod
    def detach(cls, storages: Sequence["EightBitStorage"], optimizers: Sequence[Optimizer]) -> None:
        for storage in storages:
            state, optimizer = storage._state(), storage.optimizer
            drop_replaced_codes(state)
            _replace(state, from_eight_bit(state, storage.param, RULES[type(optimizer)].counts_steps))
            if state.keys() <= {"step"}:  # It held only the weight's extra digits.
                optimizer.state.pop(storage.param, None)
        for optimizer in optimizers:
            for table in ("step_pre", "state_dict_pre", "load_state_dict_pre", "load_state_dict_post"):
                hooks = getattr(optimizer, f"_optimizer_{table}_hooks", {})
                remove_hooks(hooks, _refuse_step, _encode_assigned, _before_load, _after_load)

    def write(self, value: Tensor) -> None:
        self.param.copy_(value)
        if self.dtype in HALF and (self.param.requires_grad or self._state()):
            digits = to_eight_bit({"master": value}, self.param, moments=())
            self.optimizer.state[self.param].update({**digits, "step": self._state().get("step", digits["step"])})

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        weight = self.read().float()
        try:
            yield weight
        finally:
            if "extra_bits" in (state := self._state()):
                state["extra_bits"] = round_at_random(weight, self.param, state["step"])
            elif weight is not self.param:
                self.write(weight)

    def read_merged(self) -> Tensor:
        """A weight that was set to 0, as by pruning, still has the extra bits of its old value."""
        precise = self.read()
        if precise is not self.param:
            local(precise).masked_fill_(local(self.param) == 0, 0)
        return precise

    def read(self) -> Tensor:
        state = self._state()
        if "master" in state and not is_dtensor(self.param):
            return merged(self.param, state["master"])
        if "master" in state:  # torch 2.9's `where` would forget the order of FSDP2's shards over tensor parallelism.
            precise = torch.empty_like(state["master"])
            local(precise).copy_(merged(local(self.param), local(state["master"])))
            return precise
        return join_weight(self.param, state["extra_bits"]) if "extra_bits" in state else self.param

    def read_copy(self) -> Tensor:
        precise = self.read()
        return local(precise).to(torch.float32, copy=precise is self.param)

    def subtract_from(self, copy: Tensor) -> None:
        if "extra_bits" in self._state():
            subtract_weight(copy, self.param, self._state()["extra_bits"])
        else:
            super().subtract_from(copy)

    def expose_grad(self) -> None:
        if self.param.dtype is torch.float16:
            raise ValueError(_FLOAT16_GRADIENTS)
        if (grad := self.grad) is not None and self.grad_owner is not self.param:
            self.grad_owner.grad, self.param.grad = None, grad.to(getattr(self.param, "grad_dtype", None) or self.dtype)

    def state_keys(self, rule: Rule, group: State) -> dict[str, str]:
        return stored_keys(self.param, rule.moments(group))

    def prepare_state(self, rule: Rule, group: State) -> State | None:
        """No other step can read this state, so it is converted until the kernels can."""
        state, moments, weight = self._state(), rule.moments(group), local(self.param)
        for key in state.keys() & moments.keys():  # The user may have assigned one.
            if state[key] is not None and (shape := getattr(state[key], "shape", ())) != self.param.shape:
                raise ValueError(f"The optimizer's {key} has shape {tuple(shape)}, and needs {tuple(self.param.shape)}")
        drop_replaced_codes(state)
        tensors: State = {field: state.get(key) for key, field in self.state_keys(rule, group).items()}
        was_cast = self.dtype not in HALF and has_more_digits(state)
        if all(isinstance(each, Tensor) for each in tensors.values()) and not was_cast:
            tensors = {field: local(each) for field, each in tensors.items()}
            if Job(rule.settings(group), weight, weight, **tensors).fits():
                return None
        converted = to_eight_bit(state, self.param, moments)
        if not state or not all(has_moment(state, key) for key in moments):
            return converted
        _replace(state, converted)  # At once, so that no second copy of all the state builds up.
        return None

    def saved_order(self) -> list[int]:
        codes = (self._state().get(f"{key}_8bit") for key in CODES)
        return memory_order(next((each for each in codes if each is not None), self.param))

    def check_saved(self, saved: SavedWeight) -> None:
        if saved.was_trained or self.param.requires_grad:
            check_dense(self.param)

    def converted(self, entry: State, saved: SavedWeight, rule: Rule, group: State) -> State:
        has_digits = saved.digits or (saved.was_cast and self.param.requires_grad)
        if self.dtype in HALF and has_digits and not has_more_digits(entry) and (master := saved.precise()) is not None:
            entry = {**entry, "master": master}
        entry = {key: x.to_dense() if isinstance(x, Tensor) and x.is_sparse else x for key, x in entry.items()}
        moments = [key for key in rule.moments(group) if has_moment(entry, key)]
        return to_eight_bit(entry, self.param, moments) if entry else {}

    def _state(self) -> State:
        return self.optimizer.state.get(self.param) or {}


def _refusal(optimizer: Optimizer, masters: bool, exposed: bool) -> str | None:
    params = optimizer_params([optimizer])
    dtypes = {param.dtype for param in params if param.requires_grad}
    if any(group.get("amsgrad") or group.get("differentiable") for group in optimizer.param_groups):
        return _say("cannot go with amsgrad, whose maximum would collect the rounding noise, or with differentiable")
    if others := dtypes - set(DTYPES):
        return _say(f"takes float32, bfloat16 and float16 weights, and the optimizer holds {others.pop()}")
    if not masters and dtypes.intersection(HALF):
        return _say("keeps 8 more bits of each half weight in place of a master, which master_weights=False forbids")
    if not RULES[type(optimizer)].elementwise and not all(map(can_gather, params)):
        return _say(f"cannot gather the matrices of {type(optimizer).__name__}, which are split in more than one way")
    return _FLOAT16_GRADIENTS if exposed and torch.float16 in dtypes else None


def _say(problem: str) -> str:
    return f"state_bits=8 {problem}. Change that, or use state_bits=32."


def _refuse_step(optimizer: Optimizer, *_: object) -> None:
    raise RuntimeError(
        f"This {type(optimizer).__name__} keeps 8-bit state, which its own step() cannot read. Call "
        "updater.apply(loss), or updater.close() to get the plain optimizer back."
    )


def _encode_assigned(optimizer: Optimizer) -> None:
    """A checkpoint holds a moment that was assigned since the last update in the same form as any other."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if drop_replaced_codes(state := optimizer.state.get(param, {})):
                moments = [key for key in RULES[type(optimizer)].moments(group) if has_moment(state, key)]
                _replace(state, to_eight_bit(state, param, moments))


def _replace(state: State, new: State) -> None:
    """The user may hold on to the entry, and assign to it again."""
    state.clear()
    state.update(new)


def _before_load(optimizer: Optimizer, state: State) -> State:
    """torch would cast the entries to the weights' dtype. It passes on untouched what is under a key of ours."""
    keys, entries = [key for group in state["param_groups"] for key in group["params"]], {}
    masters = take_masters(state := dict(state))
    for at, (key, param) in enumerate(zip(keys, optimizer_params([optimizer]), strict=False)):  # torch checks lengths.
        live = optimizer.state.get(param, {})
        saved = map_tensors(partial(Tensor.to, device=param.device, copy=True), state["state"].get(key, {}))
        if at in masters and param.dtype in HALF:
            saved = to_eight_bit(saved | {"master": masters[at]}, param, [x for x in CODES if has_moment(saved, x)])
        # An entry without more digits of the weight leaves those that it has.
        if entry := {name: live[name] for name in PRECISE_KEYS if name in live} | saved:
            entries[param] = {"step": torch.zeros((), device=param.device)} | entry
    return {**state, "state": {_UNCAST: entries}}


def _after_load(optimizer: Optimizer) -> None:
    optimizer.state.update(optimizer.state.pop(_UNCAST))  # type: ignore[call-overload]
