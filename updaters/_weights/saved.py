"""What a checkpoint has of one parameter, in the format of whichever storage wrote it."""

from typing import Any

import torch
from torch import Tensor

from .._base.optimizers import State
from .._base.parts import Load
from .._base.saved import SavedTensor, check_like, map_leaves
from .._base.tensors import HALF, is_dtensor, local, merged
from .._rules import Rule
from .eight_bit import saved as eight_bit
from .eight_bit.entry import PRECISE_KEYS, from_eight_bit, has_more_digits, is_eight_bit, join_weight, off_the_tie

MASTERS_KEY = "master_weights"
"""In an optimizer's own `state_dict()`, the key of a master. torch's step passes it over."""


def with_masters(state: State, masters: dict[int, Tensor], takes_any_entry: bool) -> State:
    """Each goes into its entry, since torch's `get_state_dict` keeps nothing else, or else beside the entries.

    Most optimizers would take an entry with nothing else in it for one that they have filled.
    """
    entries, beside = dict(state.get("state", {})), {}
    for at, master in masters.items():
        if "param_groups" in state and (entries.get(at) or takes_any_entry):
            entries[at] = {**entries.get(at, {}), MASTERS_KEY: master}
        else:
            beside[at] = master
    return state | ({"state": entries} if "state" in state else {}) | ({MASTERS_KEY: beside} if beside else {})


def take_masters(state: State) -> dict[int, Any]:
    """The reverse, by position. It changes `state`, but none of the dicts in it."""
    masters, entries = dict(state.pop(MASTERS_KEY, {})), state.get("state", {})
    masters |= {at: x[MASTERS_KEY] for at, x in entries.items() if isinstance(x, dict) and MASTERS_KEY in x}
    if masters and entries:
        rest = {
            at: {k: v for k, v in x.items() if k != MASTERS_KEY} if at in masters else x for at, x in entries.items()
        }
        state["state"] = {at: entry for at, entry in rest.items() if at not in masters or entry}
    keys = [str(key) for group in state.get("param_groups", ()) for key in group["params"]]
    positions = {key: at for at, key in reversed(list(enumerate(keys)))}  # torch's helpers put names in their places.
    return {positions[str(key)] if keys else int(key): master for key, master in masters.items()}


class SavedWeight:
    def __init__(self, param: Tensor, load: Load) -> None:
        self._param, self.name = param, load.names.get(id(param))
        self.rounded: Any = load.tree["model"][load.model_keys[id(param)]] if id(param) in load.model_keys else None
        """The model's tensor. Only a folder has it."""
        self.was_cast = isinstance(self.rounded, SavedTensor) and self.rounded.dtype != param.dtype
        record: Any = load.tree.get("parameters", {}).get(self.name) or (None, None, None)
        self.stepped_dtype, _, self._order = record
        entries = [entry for each in load.tree["optimizers"] if (entry := each["state"].get(self.name))]
        self.digits = {key: x[key] for x in entries if has_more_digits(x) for key in PRECISE_KEYS if key in x}
        """The `master` or the `extra_bits` of a half weight."""
        if self.name in load.tree.get("masters", {}):
            self.digits = {"master": load.tree["masters"][self.name]}
        self.was_trained = bool(self.digits or (entries and param.dtype not in HALF))
        """A half weight that was trained without more digits must not get any."""

    def check(self, name: str) -> None:
        for key, value in self.digits.items():
            check_like(f"the {key} of {name}", value, self._param)

    def precise(self) -> Tensor | None:
        """The weight with all its saved digits. None if that takes the model's, which the checkpoint lacks."""
        if "master" in self.digits and not self.was_cast:
            return self.digits["master"].read(self._param)
        if not isinstance(self.rounded, SavedTensor) or self.rounded.opaque:
            return None
        weight = self.rounded.read(self._param)
        if not self.digits:
            return weight
        ((key, saved),), precise = self.digits.items(), torch.empty_like(weight, dtype=torch.float32)
        digits = local(saved.read(self._param))
        if key == "extra_bits" and not self.was_cast:
            digits = off_the_tie(digits)
        local(precise).copy_((merged if key == "master" else join_weight)(local(weight), digits))
        return precise

    def check_entry(self, entry: State, optimizer: str, rule: Rule | None, group: State) -> None:
        if rule is not None:
            eight_bit.check_entry(entry, self._param, rule.moments(group), rule.counts_steps)
        elif any(str(key).endswith("_8bit") for key in entry):
            raise ValueError(f"it is in 8 bits, which {optimizer} cannot take")

    def read_entry(self, entry: State) -> State:
        """The parameter's state in one optimizer, for that to keep, sharded as the parameter now is."""
        if self.was_cast and has_more_digits(entry):
            entry = {key: value for key, value in entry.items() if key not in PRECISE_KEYS}
        entry = eight_bit.read_blocks(entry, self._param, self._order)
        return map_leaves(lambda _, saved: self._read(saved), entry, SavedTensor)

    @staticmethod
    def as_torchs(entry: State, like: Tensor, rule: Rule) -> State | None:
        """A new entry that torch's own step can read, or None if this is one."""
        return from_eight_bit(entry, like, rule.counts_steps) if is_eight_bit(entry) else None

    def _read(self, saved: SavedTensor) -> Tensor:
        """A plain tensor stays one if it is a single number, or if it was one beside a sharded parameter."""
        was_sharded = getattr(self.rounded, "layout", None) is not None
        stays_plain = is_dtensor(self._param) and saved.layout is None and (was_sharded or not saved.shape)
        return saved.read(None if stays_plain else self._param, own=True)
