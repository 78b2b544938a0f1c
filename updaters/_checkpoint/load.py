"""A load that takes all of a state or none of it.

It checks all that it can first. Then it loads other people's objects, which may still refuse, and can be taken back.
Only then does it write to anything in place.
"""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._base.checks import as_tuple, brief, check_count, check_flag
from .._base.optimizers import State
from .._base.snapshot import Snapshot
from .._base.tensors import copy_like, is_dtensor
from .._base.warnings import warn
from .._post_step.schedulers import timm_schedulers
from .._weights.eight_bit_state import has_more_digits
from .damage import check_contents, check_values, count_states, warn_of_nonfinite_moments
from .optimizer_state import OptimizerLoad
from .parts import Parts
from .placeholders import drop_placeholders

_VERSIONS = (1, 2)
_REST = "The rest stays as it was built, and with no scheduler the learning rate stays at its saved value."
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
    try:
        loading = _Load(parts, optimizers, scaler, own, strict)
        loading.load_what_may_refuse()
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        raise ValueError(
            f"state does not fit this updater: {reason.rstrip('.')}. Nothing was loaded. Build the model, the "
            "optimizer and the updater as in the run that saved it, and make changes after loading."
        ) from error
    loading.commit(num_updates)


class _Load:
    def __init__(self, parts: Parts, optimizers: Any, scaler: State | None, own: State | None, strict: bool) -> None:
        self._parts, self._parameters, self._scaler, self._own = parts, parts.parameters, scaler, own
        self._saved = [_merge_twin_keys(dict(each)) for each in as_tuple(optimizers)]
        if len(self._saved) != len(parts.parameters.optimizers):
            raise ValueError(
                f"it has {len(self._saved)} optimizer(s), and the updater has {len(parts.parameters.optimizers)}"
            )
        self._helpers: list[tuple[Any, State]] = []
        self._mismatches: list[str] = []
        self._ema = self._moves_schedule = False
        self._keeps_rates = False  # A torch scheduler that starts anew goes on from the rate that it finds.
        self._rates = [{key: x[key] for key in x.keys() & _RATES} for x in _groups(parts)]
        self._window = copy.copy(parts.accumulator.window)
        self._window.count = 0
        self._masters: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        if own is not None:
            self._check_own(own)
        if self._mismatches and strict:
            raise ValueError(f"{self._mismatches[0]}; strict=False loads what both have")
        check_values({"optimizer": self._saved, "updater": own})
        if parts.scaler is not None and scaler:
            copy.copy(parts.scaler).load_state_dict(scaler)
        pairs = zip(parts.parameters.optimizers, self._saved, strict=True)
        self._loads = [OptimizerLoad(optimizer, saved, parts.parameters) for optimizer, saved in pairs]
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
        for (_, shape), storage in zip(own["parameters"], storages, strict=True):
            if tuple(shape) != (now := tuple(storage.optimizer_param.shape)):
                self._parameters.name_storages(again=True)
                raise ValueError(f"{storage.name} has shape {now}, and was saved with {tuple(shape)}")
        for kind, helpers in parts.helpers.items():
            self._match(kind, helpers, own[kind])
        self._ema = own["ema"] is not None and parts.ema is not None
        if (own["ema"] is None) != (parts.ema is None):
            self._mismatches.append(f"only the {'state' if parts.ema is None else 'updater'} has an ema")
        elif self._ema and _shapes(own["ema"]) != _shapes(parts.ema.state_dict()):
            self._ema = False
            self._mismatches.append("its ema has other tensors than the updater's")
        if not all(isinstance(each, Tensor) for each in own["running_stats"]):
            raise ValueError("its running_stats are not tensors")
        for saved, placeholders, count in zip(self._saved, own["placeholders"], own["state_counts"], strict=True):
            drop_placeholders(saved, placeholders)
            if count_states(saved) != count:
                raise ValueError(
                    f"it was saved with the optimizer state of {count} parameters, and holds that of "
                    f"{count_states(saved)}; torch.distributed.checkpoint fills only what the receiving state has, "
                    "so make one update before loading"
                )
        self._masters = self._by_index(own["masters"])
        if own["window"] is not None:
            if parts.accumulator.reducer.ranks.many:
                raise ValueError("it has an open window, which ranks cannot share; call flush() before saving")
            self._gradients = self._by_index(own["window"]["gradients"])
            self._window.load_state_dict(own["window"])

    def _match(self, kind: str, helpers: list[Any], entries: list[State]) -> None:
        """Pair schedulers or transforms with the saved ones of their class, in order."""
        then, now = [entry["class"] for entry in entries], [type(each).__name__ for each in helpers]
        if then != now:
            self._mismatches.append(f"it has the {kind} {then}, and the updater has {now}")
        left = list(entries)
        for helper in helpers:
            at = next((at for at, entry in enumerate(left) if entry["class"] == type(helper).__name__), None)
            saved = None if at is None else _merge_twin_keys(copy.deepcopy(left.pop(at)["state"]))
            if type(helper).__module__.startswith("timm.") or saved is None:
                # As in timm's own script, its schedulers keep the settings that they were built with.
                self._keeps_rates |= saved is None and kind == "schedulers" and not hasattr(helper, "step_update")
                self._moves_schedule |= hasattr(helper, "step_update") and repr(saved) != repr(helper.state_dict())
            else:
                self._helpers.append((helper, saved))

    def _by_index(self, values: Mapping[str, Tensor]) -> dict[int, Tensor]:
        for index, value in values.items():
            held = self._parameters.storages[int(index)].optimizer_param
            if held.shape != value.shape or is_dtensor(held) != is_dtensor(value):
                raise ValueError("a master weight or a gradient has another shape or sharding than its parameter")
        return {int(index): value for index, value in values.items()}

    def load_what_may_refuse(self) -> None:
        parameters = self._parameters
        snapshot, masters = Snapshot(parameters.optimizers, values=False), len(parameters.masters)
        before = [(helper, copy.deepcopy(helper.state_dict())) for helper, _ in self._helpers]
        try:
            # A layer that had been unfrozen may be frozen again in the new process.
            parameters.rebuild(
                {
                    id(storage.param)
                    for index, storage in enumerate(parameters.storages)
                    if index in self._masters or has_more_digits(self._entries.get(storage.param, {}))
                }
            )
            for helper, saved in self._helpers:
                helper.load_state_dict(saved)
            dtypes = [dtype for dtype, _ in self._own["parameters"]] if self._own else []
            exact = {
                id(x.optimizer_param)
                for x, dtype in zip(parameters.storages, dtypes, strict=False)
                if str(x.optimizer_param.dtype) == dtype
            }
            for each in self._loads:
                each.begin(exact)
            parameters.check()  # The saved groups may have options that a storage cannot go with.
        except BaseException:
            for helper, saved in before:
                helper.load_state_dict(saved)
            snapshot.restore()
            parameters.drop_masters(keep=masters)
            raise

    def commit(self, num_updates: int | None) -> None:
        parts, own, storages = self._parts, self._own, self._parameters.storages
        parts.accumulator.reset(self._window)
        masters = {storages[index]: master for index, master in self._masters.items()}
        for each in self._loads:
            each.finish(masters)
        for index, storage in enumerate(storages):
            if index in self._gradients:
                storage.grad = copy_like(self._gradients[index], storage.optimizer_param, storage.gradient_dtype)
            storage.load(self._entries.get(storage.param, {}), self._masters.get(index))
        for group, rates in zip(_groups(parts), self._rates, strict=True) if self._keeps_rates else ():
            group.update(rates)
        if parts.scaler is not None and self._scaler:
            parts.scaler.load_state_dict(self._scaler)
        parts.stats.load_state_dict(own["running_stats"] if own else [], open_window=self._window.count > 0)
        if own and self._ema:
            ema = parts.ema.state_dict()  # For its `_metadata`, without which some modules refuse to load.
            ema.update(own["ema"])
            parts.ema.load_state_dict(ema)
        post_step, monitor = parts.post_step, parts.post_step.monitor
        (post_step.num_updates, monitor.streak), monitor.stuck = self._counts if own else (0, 0), None
        if num_updates is not None or self._moves_schedule:
            post_step.set_count(post_step.num_updates if num_updates is None else int(num_updates))
        if self._mismatches:
            new_ema = parts.ema is not None and not self._ema
            advice = " So load the model's weights into ema.module, unless it was built from them." if new_ema else ""
            parts_left_out = "; ".join(self._mismatches)
            warn(f"The state was loaded in part: {parts_left_out}. {_REST}{advice}")
        warn_of_nonfinite_moments(self._saved)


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


def _merge_twin_keys(state: Any) -> Any:
    """torch.distributed.checkpoint puts the Python values that belong under the key 3 under "3"."""
    if not isinstance(state, dict):
        return state
    merged = copy.copy(state)
    for key, value in state.items():
        if isinstance(key, int) and str(key) in state:
            twin = merged.pop(str(key))
            merged[key] = {**value, **twin} if isinstance(value, dict) else twin
        elif key in merged:
            merged[key] = _merge_twin_keys(value)
    return merged
