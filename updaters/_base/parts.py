"""What a checkpoint is made of: one tree, in which each part of a run has a key."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from .saved import is_opaque
from .tensors import local

Commit = Callable[[], object]


class Part(Protocol):
    """The model, the optimizers, the window, the averages, or anything else of a run that has a state."""

    def state(self) -> Any:
        """Nested Python values and tensors. Large tensors are the run's own, and no copies."""

    def check(self, saved: Any, load: "Load") -> Commit:
        """Raise if `saved` does not fit, or else return what takes it in, which must not refuse.

        `saved` has a `SavedTensor` in the place of each tensor, and is None if another tool wrote the checkpoint. Only
        other people's code can tell whether it accepts a state. That is run here, with a way back in `load.undo`.
        """


class ByName(dict[str, Any]):
    """A table in a part's state whose keys are parameters' names. Where a parameter has an owner, so has its entry."""


@dataclass
class Load:
    """What the parts know of the load that they take part in."""

    tree: dict[str, Any]
    names: dict[int, str]
    """By the `id` of each trained parameter, its name in the tree."""
    complete: bool = True
    """False for another tool's file. A part that it lacks stays as it is, or starts anew."""
    streams: bool = False
    """Whether the tensors are still on disk, so that to read them all would take the memory of a second run."""
    model_keys: dict[int, str] = field(default_factory=dict)
    """By a parameter's `id`, its key in the tree's model, if the tree has one."""
    groups: dict[int, list[int | None]] = field(default_factory=dict)
    """By an optimizer's `id`, the saved group that each of its own is matched with."""
    options: str | None = None
    """Whose options and schedule win: "saved" or "built". With None, they have to be the same."""
    undo: ExitStack = field(default_factory=ExitStack)
    mismatches: list[str] = field(default_factory=list)
    """What only one side has. With `strict`, that refuses the load."""
    spoiled: str | None = None
    """The first value that will spoil the run. A real run can have saved it, so it gets a warning."""

    def inspect(self, name: str, value: Any, never_negative: bool = False) -> Any:
        """Look for inf and NaN in a value that is being loaded, and return it."""
        if isinstance(value, Tensor):
            plain = not is_opaque(value) and value.is_floating_point() and local(value).numel()
            ends = [end.item() for end in local(value).aminmax()] if plain else []
        else:
            ends = [value] if isinstance(value, float) else []
        if never_negative and min(ends, default=0) < 0:
            self.spoiled = self.spoiled or f"{name} is negative"
        elif not all(map(math.isfinite, ends)):
            self.spoiled = self.spoiled or f"{name} is not finite"
        return value


def nothing() -> None:
    """The commit of a part that stays as it is."""
