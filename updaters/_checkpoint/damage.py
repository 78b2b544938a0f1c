"""Finding what is missing or impossible in a saved state, by the name of its key."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .._base.checks import is_number
from .._base.optimizers import State
from .._base.tensors import PLAIN, local
from .._weights.eight_bit_state import memory_order, moment_of

_NEVER_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum", "exp_inf")
MOMENTS = ("exp_avg", "momentum_buffer", *_NEVER_NEGATIVE)
"""State that torch and timm keep in the shape of its parameter."""

_LEAST = {"num_updates": 0, "nonfinite_streak": 0, "count": 0, "step": 0, "unit": 1}
# These records are strings among the placeholders. A key of their own would lock out sharded checkpoints.
_CONTENTS, _ORDERS = "contents: ", "orders: "


def count_states(saved: Mapping[str, Any]) -> int:
    return sum(map(bool, saved.get("state", {}).values()))


def write_records(own: State, optimizers: Sequence[State], names: list[str]) -> None:
    if {"state", "param_groups"} <= optimizers[0].keys():
        memory = {
            f"{at}/{index}": order
            for at, saved in enumerate(optimizers if "state_bits" in own else ())
            for index, entry in saved.get("state", {}).items()
            if isinstance(entry, dict) and (order := memory_order(entry))
        }
        own["placeholders"][0].append(_CONTENTS + " ".join(sorted(_contents(own, optimizers))))
        own["placeholders"][0].append(_ORDERS + json.dumps({"names": _unprefixed(names), "memory": memory}))


def read_orders(own: State | None) -> State:
    """The parameters' `names`, and the `memory` order of 8-bit state. Older checkpoints have neither."""
    return json.loads(_record(own, _ORDERS) or '{"names": [], "memory": {}}')


def check_contents(own: State, optimizers: Sequence[State]) -> None:
    recorded = set(_record(own, _CONTENTS).split())
    if recorded and (missing := sorted(recorded - _contents(own, optimizers))):
        raise ValueError(f"it was saved with {missing[0]}, which is missing")


def check_order(saved: list[str], names: list[str]) -> None:
    """State is paired with parameters by position. Names that merely differ are those of renamed layers."""
    then, now = _unprefixed(saved), _unprefixed(names)
    if then != now and sorted(then) == sorted(now):
        at = next(at for at, name in enumerate(now) if name != then[at])
        raise ValueError(f"its parameters are in another order, with {names[now.index(then[at])]} for {names[at]}")


def check_values(state: object, lazy: bool) -> None:
    for path, value in _leaves(state):
        name = "/".join(path)
        if isinstance(value, Tensor) and value.is_meta:
            if lazy:
                continue
            raise ValueError(f"{name} is a meta tensor, which has no values")
        single = is_number(value) or (type(value) is Tensor and value.numel() == 1)
        ours = not {"schedulers", "transforms", "ema"} & set(path[:2])
        if ours and single and path[-1] in _LEAST and not value >= _LEAST[path[-1]]:
            raise ValueError(f"the count {name} is {float(value)}")


def find_odd_value(optimizers: Sequence[State], others: State) -> str | None:
    """The warning for a moment, or one of the `others`, that will spoil the run. A real run can have saved it."""
    leaves = _leaves({"optimizer": [saved.get("state") for saved in optimizers], **others})
    return next(filter(None, starmap(describe_if_odd, leaves)), None)


def describe_if_odd(path: tuple[str, ...], value: object) -> str | None:
    name = moment_of(path[-1])
    if (path[0].startswith("optimizer") and name not in MOMENTS) or getattr(value, "is_meta", False):
        return None
    if isinstance(value, Tensor) and type(part := local(value)) in PLAIN and part.layout is torch.strided:
        ends = [end.item() for end in part.aminmax()] if part.is_floating_point() and part.numel() else []
    else:
        ends = [value] if isinstance(value, float) else []
    negative = (name in _NEVER_NEGATIVE or path[0] == "window") and min(ends, default=0) < 0
    if not negative and all(map(math.isfinite, ends)):
        return None
    return (
        f"The loaded {'/'.join(path)} is {'negative' if negative else 'not finite'}, so what depends on it "
        "will stop training or turn NaN. Load an earlier checkpoint, or reset that value."
    )


def _record(own: State | None, prefix: str) -> str:
    entries = own["placeholders"][0] if own else ()
    return next((x.removeprefix(prefix) for x in entries if isinstance(x, str) and x.startswith(prefix)), "")


def _unprefixed(names: list[str]) -> list[str]:
    """A wrapper such as DDP puts a prefix before all names."""
    length = len(os.path.commonprefix(names))  # noqa: RUF071
    return [name[length:] for name in names]


def _contents(own: State, optimizers: Sequence[State]) -> set[str]:
    sections = {
        "optimizer": [saved.get("state") for saved in optimizers],
        "masters": own.get("masters"),
        "gradients": (own["window"] or {}).get("gradients"),
    }
    return {"/".join(path).replace(" ", "_") for path, value in _leaves(sections) if isinstance(value, Tensor)}


def _leaves(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping | list | tuple):
        for index, item in enumerate(value):
            key, item = (item, value[item]) if isinstance(value, Mapping) else (index, item)
            yield from _leaves(item, (*path, str(key if isinstance(key, str | int) else index)))
    else:
        yield path, value
