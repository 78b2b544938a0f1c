"""Finding what is missing or impossible in a saved state, by the name of its key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import is_number
from .._base.optimizers import State
from .._base.tensors import PLAIN, local
from .._base.warnings import warn

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf")
"""State that torch and timm keep in the shape of its parameter."""

_LEAST = {"num_updates": 0, "nonfinite_streak": 0, "count": 0, "step": 0, "unit": 1}
# The list of contents is one string among the placeholders. A key of its own would lock out sharded checkpoints.
_CONTENTS = "contents: "


def count_states(saved: Mapping[str, Any]) -> int:
    return sum(map(bool, saved.get("state", {}).values()))


def write_contents(own: State, optimizers: Sequence[State]) -> None:
    if {"state", "param_groups"} <= optimizers[0].keys():
        own["placeholders"][0].append(_CONTENTS + " ".join(sorted(_contents(own, optimizers))))


def check_contents(own: State, optimizers: Sequence[State]) -> None:
    present, missing = _contents(own, optimizers), []
    for entry in own["placeholders"][0]:
        if isinstance(entry, str) and entry.startswith(_CONTENTS):
            missing += sorted(set(entry.removeprefix(_CONTENTS).split()) - present)
    if missing:
        raise ValueError(f"it was saved with {missing[0]}, which is missing")


def check_values(state: object) -> None:
    for path, value in _leaves(state):
        name = "/".join(path)
        if isinstance(value, Tensor) and value.is_meta:
            raise ValueError(f"{name} is a meta tensor, which has no values")
        single = is_number(value) or (type(value) is Tensor and value.numel() == 1)
        ours = not {"schedulers", "transforms", "ema"} & set(path[:2])
        if ours and single and path[-1] in _LEAST and not value >= _LEAST[path[-1]]:
            raise ValueError(f"the count {name} is {float(value)}")


def warn_of_nonfinite_moments(optimizers: Sequence[State]) -> None:
    """A real run can have saved one, so it is no reason to refuse."""
    for path, value in _leaves([saved.get("state") for saved in optimizers]):
        if (
            path[-1].removesuffix("_scale") in MOMENTS
            and isinstance(value, Tensor)
            and type(part := local(value)) in PLAIN
        ):
            plain = part.layout is torch.strided and part.is_floating_point() and part.numel()
            if plain and not torch.stack(part.aminmax()).isfinite().all():
                warn(
                    f"The loaded {path[-1]} of parameter {path[-2]} is not finite, so that parameter will stop "
                    "training or turn NaN. Load an earlier checkpoint, or clear its entry in optimizer.state."
                )
                return


def _contents(own: State, optimizers: Sequence[State]) -> set[str]:
    sections = {
        "optimizer": [saved.get("state") for saved in optimizers],
        "masters": own["masters"],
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
