"""A load that takes all of a state or none of it.

It checks all that it can first. Then it loads other people's objects, which may still refuse, and can be taken back.
It tries each conversion of a tensor and drops the result, since keeping them all would be a second copy of the state.
Only then does it write to anything in place. The tensors of a folder are read at that point, one at a time.
"""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from .._base.checks import as_tuple, brief, check_count, check_flag
from .._base.optimizers import State
from .._base.snapshot import Snapshot
from .._base.tensors import HALF, PLAIN, local
from .._base.warnings import warn
from .._post_step.schedulers import timm_schedulers
from .._weights.batchnorm import STATISTICS
from .._weights.eight_bit import has_eight_bits
from .._weights.eight_bit_state import DIGITS, check_like, has_more_digits, with_memory_order
from .._weights.model import load_entries
from ..averages import describe
from .damage import check_contents, check_order, check_values, count_states, find_odd_value, read_orders
from .optimizer_state import OptimizerLoad, copy_for
from .parts import Parts
from .placeholders import drop_placeholders
from .source import Source

_VERSIONS = (1, 2, 3)
_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}


def load(parts: Parts, state: Mapping[str, Any], strict: bool, num_updates: int | None) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state={brief(state)} is not a mapping. Pass what state_dict() or torch.load() gave.")
    check_flag("strict", strict)
    if num_updates is not None:
        check_count("num_updates", num_updates, least=0)
    optimizers, scaler, own = _sections(state)
    if own is None and num_updates is None and (timm_schedulers(parts.schedulers) or hasattr(parts.ema, "update")):
        raise ValueError(
            "state holds no count of updates, which timm's scheduler and EMA need. Pass num_updates=, for "
            "example the finished epochs times the updates per epoch."
        )
    with refusing("state"), ExitStack() as undo:
        loading = Load(parts, optimizers, scaler, own, strict, Source())
        loading.load_what_may_refuse(undo)
        undo.pop_all()
    loading.commit(num_updates)
    loading.give_warnings()


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(
            f"{subject} does not fit this updater: {reason.rstrip('.')}. Nothing was loaded. Build the model, the "
            "optimizer and the updater as in the run that saved it, and make changes after loading."
        ) from error


class Load:
    """Building it checks the state. `mismatches` are those that the caller has found, and that `strict` refuses."""

    def __init__(
        self,
        parts: Parts,
        optimizers: Any,
        scaler: State | None,
        own: State | None,
        strict: bool,
        source: Source,
        mismatches: Sequence[str] = (),
    ) -> None:
        self._source = source
        self._parts, self._parameters, self._scaler, self._own = parts, parts.parameters, scaler, own
        self._saved = list(map(_optimizer_state, as_tuple(optimizers)))
        if len(self._saved) != len(parts.parameters.optimizers):
            raise ValueError(
                f"it has {len(self._saved)} optimizer(s), and the updater has {len(parts.parameters.optimizers)}"
            )
        self._helpers: list[tuple[Any, State]] = []
        self._mismatches = list(mismatches)
        self._ema: State = {}
        self._moves_schedule = False
        self._keeps_rates = False  # A torch scheduler that starts anew goes on from the rate that it finds.
        self._rates = [{key: x[key] for key in x.keys() & _RATES} for x in _groups(parts)]
        self._window = copy.copy(parts.accumulator.window)
        self._window.count = 0
        self._masters: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        self._averages: list[dict[int, Tensor]] = []
        check_values({"optimizer": self._saved, "updater": own}, source.lazy)
        if own is not None:
            self._check_own(own)
        if self._mismatches and strict:
            raise ValueError(f"{self._mismatches[0]}; strict=False loads what both have")
        if parts.scaler is not None and scaler:
            copy.copy(parts.scaler).load_state_dict(scaler)
        self._follow_orders(read_orders(own))
        pairs = zip(parts.parameters.optimizers, self._saved, strict=True)
        self._loads = [OptimizerLoad(optimizer, saved, parts.parameters, source) for optimizer, saved in pairs]
        if own is not None:
            check_contents(own, self._saved)
        # The saved optimizer state of each weight. In 8-bit form it also has what stands for the master.
        self._entries = {
            parts.parameters.by_id[id(x)].param: entry for each in self._loads for x, entry in each.entries
        }

    def _check_own(self, own: State) -> None:
        parts, storages = self._parts, self._parameters.storages
        if own["version"] not in _VERSIONS:
            raise ValueError(f"its format version is {own['version']!r}, which this release predates; upgrade updaters")
        self._counts = int(own["num_updates"]), int(own["nonfinite_streak"])
        if len(own["parameters"]) != len(storages):
            raise ValueError(f"it has {len(own['parameters'])} parameters, and the optimizer has {len(storages)}")
        for (_, shape), storage, name in zip(own["parameters"], storages, parts.names(), strict=True):
            if tuple(shape) != (now := tuple(storage.optimizer_param.shape)):
                raise ValueError(f"{name} has shape {now}, and was saved with {tuple(shape)}")
        for kind, helpers in parts.helpers.items():
            self._match(kind, helpers, own[kind])
        if (own["ema"] is None) != (parts.ema is None):
            self._mismatches.append(f"only the {'state' if parts.ema is None else 'updater'} has an ema")
        elif parts.ema is not None:
            self._check_ema(own["ema"])
        if not all(type(each) in PLAIN and not each.is_sparse for each in own["running_stats"]):
            raise ValueError("its running_stats are not plain tensors")
        for saved, placeholders, count in zip(self._saved, own["placeholders"], own["state_counts"], strict=True):
            drop_placeholders(saved, placeholders)
            if count_states(saved) != count:
                raise ValueError(
                    f"it was saved with the optimizer state of {count} parameters, and holds that of "
                    f"{count_states(saved)}; torch.distributed.checkpoint fills only what the receiving state has, "
                    "so make one update before loading"
                )
        self._masters = self._by_index("master weight", own.get("masters", {}), _try_copy)
        self._check_averages(own.get("averages", []))
        if own["window"] is not None:
            if parts.accumulator.reducer.ranks.many:
                raise ValueError("it has an open window, which ranks cannot share; call flush() before saving")
            self._gradients = self._by_index("gradient", own["window"].get("gradients", {}), copy_for)
            self._window.load_state_dict(own["window"])

    def _check_averages(self, saved: list[State]) -> None:
        then, now = [entry["setting"] for entry in saved], list(map(describe, self._parts.averages.settings))
        if then != now:
            self._mismatches.append(f"it has the averages {then}, and the updater has {now}")
        for entry in saved[: len(now)]:
            started = {str(index): entry["values"][str(index)] for index in entry["started"]}
            self._averages.append(self._by_index("average", started, copy_for))

    def _check_ema(self, saved: State) -> None:
        ema = self._parts.ema.state_dict()  # With its `_metadata`, without which some modules refuse to load.
        if _shapes(saved) != _shapes(ema):
            self._mismatches.append("its ema has other tensors than the updater's")
            return
        for key, tensor in ema.items():
            if isinstance(tensor, Tensor):
                check_like(f"{key} of its ema", saved[key], tensor)
                _try_copy(saved[key], tensor)
        ema.update(saved)
        self._ema = ema

    def _follow_orders(self, orders: State) -> None:
        """Refuse parameters that are in another order, and give 8-bit state its order in memory."""
        optimizers = self._parameters.optimizers
        for at, (optimizer, saved) in enumerate(zip(optimizers, self._saved, strict=True)):
            # torch's way to load in another order is a hook, which cannot reorder our part.
            hooked = getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None) and not has_eight_bits(optimizer)
            if self._masters or self._gradients or any(self._averages) or (saved.get("state") and not hooked):
                check_order(orders["names"], self._parts.names())
                check_order(_names(saved.get("param_groups", [])), _names(optimizer.param_groups))
            for index, entry in saved.get("state", {}).items() if orders["memory"] else ():
                saved["state"][index] = with_memory_order(entry, orders["memory"].get(f"{at}/{index}"))

    def _match(self, kind: str, helpers: list[Any], entries: list[State]) -> None:
        """Pair schedulers or transforms with the saved ones of their class, in order."""
        then, now = [entry["class"] for entry in entries], [type(each).__name__ for each in helpers]
        if then != now:
            self._mismatches.append(f"it has the {kind} {then}, and the updater has {now}")
        left = list(entries)
        for helper in helpers:
            at = next((at for at, entry in enumerate(left) if entry["class"] == type(helper).__name__), None)
            entry = None if at is None else copy.deepcopy(left.pop(at))
            saved = entry and _unflattened(entry, {"state": helper.state_dict()})["state"]
            if type(helper).__module__.startswith("timm.") or saved is None:
                # As in timm's own script, its schedulers keep the settings that they were built with.
                self._keeps_rates |= saved is None and kind == "schedulers" and not hasattr(helper, "step_update")
                self._moves_schedule |= hasattr(helper, "step_update") and repr(saved) != repr(helper.state_dict())
            else:
                self._helpers.append((helper, saved))

    def _by_index(self, kind: str, values: State, trial: Callable[[Tensor, Tensor], object]) -> dict[int, Tensor]:
        for index, value in values.items():
            param = self._parameters.storages[int(index)].optimizer_param
            check_like(f"the {kind} of parameter {index}", value, param)
            if not value.is_meta:
                trial(value, param)
        return {int(index): value for index, value in values.items()}

    def load_what_may_refuse(self, undo: ExitStack) -> None:
        """Leaves on `undo` what takes it back."""
        parameters, ema = self._parameters, self._parts.ema
        undo.callback(parameters.drop_masters, keep=len(parameters.masters))
        undo.callback(Snapshot(parameters.optimizers, values=False).restore)
        if parameters.owners:
            undo.callback(setattr, parameters.owners, "dealt", dict(parameters.owners.dealt))
        # A layer that had been unfrozen may be frozen again in the new process.
        parameters.rebuild(
            {
                id(storage.param)
                for index, storage in enumerate(parameters.storages)
                if index in self._masters or _was_trained(storage.param, self._entries.get(storage.param, {}))
            }
        )
        for helper, saved in self._helpers:
            undo.callback(helper.load_state_dict, copy.deepcopy(helper.state_dict()))
            helper.load_state_dict(saved)
        if extra_state := {key: value for key, value in self._ema.items() if not isinstance(value, Tensor)}:
            load_entries(ema, self._source.read(extra_state), undo)
        dtypes = [dtype for dtype, _ in self._own["parameters"]] if self._own else []
        exact = {
            id(x.optimizer_param)
            for x, dtype in zip(parameters.storages, dtypes, strict=False)
            if str(x.optimizer_param.dtype) == dtype
        }
        masters = {parameters.storages[index]: master for index, master in self._masters.items()}
        for each in self._loads:
            each.begin(exact, masters)
        parameters.check()  # The saved groups may have options that a storage cannot go with.

    def commit(self, num_updates: int | None) -> None:
        parts, own, storages = self._parts, self._own, self._parameters.storages
        read = self._source.read
        parts.accumulator.reset(self._window)
        for each in self._loads:
            each.finish()
        for index, storage in enumerate(storages):
            if index in self._gradients:
                storage.grad = copy_for(read(self._gradients[index]), storage.optimizer_param, storage.gradient_dtype)
            if storage.optimizer_param is not storage.param:  # Any other has its digits in the optimizer's state.
                entry = self._entries.get(storage.param, {})
                storage.load(read({key: entry[key] for key in DIGITS if key in entry}), read(self._masters.get(index)))
        if own is not None:
            mine = [{at: x for at, x in each.items() if not storages[at].is_remote} for each in self._averages]
            parts.averages.load([((storages[at], read(x)) for at, x in each.items()) for each in mine])
        for group, rates in zip(_groups(parts), self._rates, strict=True) if self._keeps_rates else ():
            group.update(rates)
        if parts.scaler is not None and self._scaler:
            parts.scaler.load_state_dict(self._scaler)
        parts.stats.load_state_dict(own["running_stats"] if own else [], open_window=self._window.count > 0)
        if self._ema:
            self._source.load_module(parts.ema, self._ema)
        post_step, monitor = parts.post_step, parts.post_step.monitor
        (post_step.num_updates, monitor.streak), monitor.stuck = self._counts if own else (0, 0), None
        if num_updates is not None or self._moves_schedule:
            post_step.set_count(post_step.num_updates if num_updates is None else int(num_updates))

    def give_warnings(self) -> None:
        parts, own = self._parts, self._own or {}
        if self._mismatches:
            new_ema = parts.ema is not None and not self._ema
            advice = " So load the model's weights into ema.module, unless it was built from them." if new_ema else ""
            rate = "" if parts.post_step.schedulers else " With no scheduler, the learning rate stays as it was saved."
            left_out = "; ".join(self._mismatches)
            warn(f"The state was loaded in part: {left_out}. The rest stays as it was built.{advice}{rate}")
        # Other buffers may hold inf by design, as may the gradients and the loss of an open window.
        weights = dict(parts.ema.named_parameters()) if self._ema else {}
        others = {
            "masters": self._masters,
            "averages": self._averages,
            "ema": {key: value for key, value in self._ema.items() if key in weights or key.endswith(STATISTICS)},
            "window": {key: (own.get("window") or {}).get(key) for key in ("scale", "peak", "shares")},
            "running_stats": own.get("running_stats"),
        }
        if odd := self._source.odd or find_odd_value(self._saved, others):
            warn(odd)


def _was_trained(param: Tensor, entry: State) -> bool:
    """A half weight that was trained without more digits must not get a master."""
    return has_more_digits(entry) if param.dtype in HALF else bool(entry)


def _groups(parts: Parts) -> list[State]:
    return [group for optimizer in parts.parameters.optimizers for group in optimizer.param_groups]


def _sections(state: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """The states of the optimizers, the scaler and the updater, from any layout that is known."""
    inner = state.get("optimizer")
    if isinstance(inner, Mapping) and "updater" in inner:  # timm's CheckpointSaver, given the updater.
        return _sections(inner)
    if "param_groups" in state:
        return state, None, None
    if inner is None:
        raise ValueError(
            f"state has no 'optimizer' among its keys, which begin {list(state)[:3]}. Pass the whole state of an "
            "updater or an optimizer, or a timm checkpoint. If you saved it under a key of your own, pass that entry."
        )
    recipes = state.get("scaler")  # The key in torch's recipe, where others keep a scaler of their data.
    recipes = recipes if isinstance(recipes, Mapping) and "_growth_tracker" in recipes else None
    return inner, state.get("grad_scaler") or state.get("amp_scaler") or recipes, state.get("updater")


def _shapes(state: Mapping[str, Any]) -> dict[str, object]:
    return {key: getattr(value, "shape", None) for key, value in state.items()}


def _names(groups: list[State]) -> list[str]:
    return [name for group in groups for name in group.get("param_names", ())]


def _try_copy(value: Tensor, target: Tensor) -> None:
    """Raise what `target.copy_(value)` would."""
    if type(local(target)) in PLAIN and not value.is_meta:
        torch.empty_like(target).copy_(value)


def _optimizer_state(saved: Mapping[str, Any]) -> State:
    indices = [index for group in saved.get("param_groups", ()) for index in group["params"]]
    restored = _unflattened(dict(saved), {"state": dict.fromkeys(indices)})
    return {"state": {}, **restored} if indices else restored


def _unflattened(state: Any, like: Any) -> Any:
    """A copy of `state` without the traces of torch.distributed.checkpoint. `like` shows how it was built.

    That makes strings of all keys, and leaves out empty dicts. Where it loads in place, the Python values that belong
    under the key 3 end up beside it, under "3".
    """
    if type(state) is list:
        likes = like if isinstance(like, list) and len(like) == len(state) else [None] * len(state)
        return list(map(_unflattened, state, likes))
    if not isinstance(state, dict):
        return state
    like = like if isinstance(like, dict) else {}
    keys = {str(key): key for key in (*like, *state) if not isinstance(key, str)}
    restored: dict[Any, Any] = copy.copy(like if isinstance(like, Counter) else state)
    restored.clear()
    for key, value in state.items():
        if isinstance(like, Counter) and isinstance(key, str) and key not in like:  # The milestones may have changed.
            with suppress(ValueError, SyntaxError):
                key = ast.literal_eval(key)
        key = keys.get(key, key)
        value = _unflattened(value, like.get(key))
        restored[key] = {**restored[key], **value} if isinstance(restored.get(key), dict) else value
    for key, value in like.items():
        if isinstance(value, dict) and not value:
            restored.setdefault(key, copy.copy(value))
    return restored
