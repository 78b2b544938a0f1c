"""What a transform is: code that sees the true gradients of an update, and may change or veto it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Gradients:
    """What a transform is called with. The gradients are reduced and unscaled, and not yet clipped."""

    norm: Tensor
    """Their norm before any transform."""
    nonfinite: Tensor
    """Whether they hold inf or NaN."""
    _named: Callable[[], Iterator[tuple[str, Tensor]]] = field(repr=False)
    loss: Tensor = field(default_factory=partial(torch.zeros, ()))
    """The window's, the same on all ranks. In a pipeline it is the mean over the stages that passed one."""
    num_updates: int = 0
    """The count of real updates before this one."""

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """The model's names, with the tensors that have a `.grad`. Masters stand for half weights."""
        return self._named()


Transform = Callable[[Gradients], object]
