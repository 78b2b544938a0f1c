"""The parts of a checkpoint that are objects with a `state_dict()`: schedulers, transforms and the scaler."""

import ast
import copy
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch.optim import Optimizer

from .._base.optimizers import State
from .._base.parts import Commit, Load, nothing
from .._base.saved import read_all
from .._post_step.schedulers import step_schedulers, timm_schedulers
from ..scaler import LossScaler

_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}
# The lists in which torch's schedulers keep one value for each parameter group.
_PER_GROUP = re.compile(r"\w+_lrs?|lr_lambdas|\w+_momentums")


class Stateful:
    """Each object gets the saved state of one of its class, in order."""

    def __init__(self, kind: str, objects: Sequence[Any]) -> None:
        self._kind, self._objects = kind, [each for each in objects if hasattr(each, "state_dict")]

    def state(self) -> list[State]:
        return [{"class": type(each).__name__, "state": copy.deepcopy(each.state_dict())} for each in self._objects]

    def check(self, saved: list[State] | None, load: Load) -> Commit:
        for each, state in self._pairs(saved, load):
            load_now(each, state, load)
        return nothing

    def _pairs(self, saved: list[State] | None, load: Load) -> list[tuple[Any, State | None]]:
        if saved is None:
            return []
        then, now = [entry["class"] for entry in saved], [type(each).__name__ for each in self._objects]
        if then != now:
            load.mismatches.append(f"it has the {self._kind} {then}, and the updater has {now}")
        left, pairs = copy.deepcopy(read_all(saved)), []
        for each in self._objects:
            at = next((at for at, entry in enumerate(left) if entry["class"] == type(each).__name__), None)
            pairs.append(
                (each, None if at is None else unflattened(left.pop(at), {"state": each.state_dict()})["state"])
            )
        return pairs


class SchedulerStates(Stateful):
    def __init__(self, schedulers: Sequence[Any], optimizers: Sequence[Optimizer]) -> None:
        super().__init__("schedulers", schedulers)
        self._schedulers, self._optimizers = schedulers, optimizers
        self._rates = [{key: group[key] for key in group.keys() & _RATES} for group in self._groups()]

    def check(self, saved: list[State] | None, load: Load) -> Commit:
        if load.options == "built":  # `Options` steps them to the saved count.
            return nothing
        starts_anew = moves = False
        for scheduler, state in self._pairs(saved, load):
            keeps_settings = type(scheduler).__module__.startswith("timm.") and load.options is None
            if hasattr(scheduler, "step_update") and (state is None or keeps_settings):
                moves |= repr(state) != repr(scheduler.state_dict())  # As in timm's script, it keeps its settings.
                continue
            starts_anew |= state is None
            if matches := load.groups.get(id(getattr(scheduler, "optimizer", None))):
                state = _follow_groups(state, scheduler.state_dict(), matches)
            load_now(scheduler, state, load)
        if saved and not self._objects:
            load.mismatches[-1] += " (so the learning rate stays as it was saved)"

        def commit() -> None:
            if starts_anew:  # A torch scheduler goes on from the rate that it finds.
                for group, rates in zip(self._groups(), self._rates, strict=True):
                    group.update(rates)
            if moves:
                step_schedulers(timm_schedulers(self._schedulers), load.tree["num_updates"])

        return commit

    def _groups(self) -> list[State]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


class ScalerState:
    """A run may gain or lose its scaler with no mismatch, as it may change its precision."""

    def __init__(self, scaler: LossScaler | None) -> None:
        self._scaler = scaler

    def state(self) -> State | None:
        return None if self._scaler is None else self._scaler.state_dict()

    def check(self, saved: State | None, load: Load) -> Commit:
        if self._scaler is None or not saved:
            return nothing
        copy.copy(self._scaler).load_state_dict(saved)
        return partial(self._scaler.load_state_dict, saved)


def load_now(stateful: Any, state: State | None, load: Load) -> None:
    if state is not None:
        load.undo.callback(_put_back, stateful, copy.deepcopy(stateful.state_dict()))
        stateful.load_state_dict(state)


def _put_back(stateful: Any, state: State) -> None:
    with suppress(Exception):  # It may refuse every state, and the first refusal is the one to report.
        stateful.load_state_dict(state)


def _follow_groups(saved: Any, live: Any, matches: Sequence[int | None], key: object = "") -> Any:
    """A scheduler's saved state, for groups that have moved. A new group keeps what the `live` state has for it."""
    if isinstance(saved, list) and isinstance(live, list):
        if _PER_GROUP.fullmatch(str(key)) and len(live) == len(matches):
            return [new if at is None or at >= len(saved) else saved[at] for new, at in zip(live, matches, strict=True)]
        if len(saved) == len(live):
            return [_follow_groups(*pair, matches) for pair in zip(saved, live, strict=True)]
    if type(saved) is dict and isinstance(live, dict):
        return {name: _follow_groups(value, live.get(name), matches, name) for name, value in saved.items()}
    return saved


def unflattened(state: Any, like: Any) -> Any:
    """A copy of `state` without the traces of torch.distributed.checkpoint. `like` shows how it was built.

    That makes strings of all keys, and leaves out empty dicts. Where it loads in place, the Python values that belong
    under the key 3 end up beside it, under "3".
    """
    if type(state) is list:
        likes = like if isinstance(like, list) and len(like) == len(state) else [None] * len(state)
        return list(map(unflattened, state, likes))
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
        value = unflattened(value, like.get(key))
        restored[key] = {**restored[key], **value} if isinstance(restored.get(key), dict) else value
    for key, value in like.items():
        if isinstance(value, dict) and not value:
            restored.setdefault(key, copy.copy(value))
    return restored
