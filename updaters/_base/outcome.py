"""What became of an update, and how a value gets to the host without a stall."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .scalars import Flag, Scalar, negate, nonfinite

T = TypeVar("T")


class Later(Generic[T]):
    """A value that the host will want later. A subclass fetches its tensors from a device."""

    def __init__(self, value: T) -> None:
        self._value = value

    def get(self) -> T:
        return self._value

    def peek(self) -> T:
        """The value without a wait, so its tensors may not have been fetched."""
        return self._value


class Outcome(NamedTuple):
    """The same on every rank. On a host that runs ahead, the fields are tensors until they are fetched."""

    skipped: Flag
    nonfinite: Flag
    """Whether inf or NaN was the reason to skip."""
    empty: Flag
    """Whether all of the window's weights were 0."""
    loss: Scalar
    """Finite if each loss was. It is looked at only after inf or NaN."""
    norm: Scalar
    clip_norm: Scalar
    """What the norm clip compared with `clip_limit`."""
    clip_limit: float
    spikes_persist: Flag = False
    """Whether `SkipSpikes` now takes the high norms for the usual ones. It is looked at only after a skip."""
    stop: Scalar = 0.0
    """1 if some rank has called `request_stop()`."""

    def blames_the_batch(self, scales: bool) -> Flag:
        """Whether it was skipped, and not just because a loss scale overflowed."""
        return self.skipped & (negate(self.nonfinite) | nonfinite(self.loss)) if scales else self.skipped


class FetchedOutcome(Later[Outcome]):
    """An outcome whose tensors go to the host together, in the one copy that `send` starts."""

    def __init__(self, outcome: Outcome, send: Callable[[Tensor], Later[Tensor]]) -> None:
        super().__init__(outcome)
        self._tensors = list({id(each): each for each in outcome if isinstance(each, Tensor)}.values())
        self._sent = send(torch.stack(self._tensors)) if self._tensors else None

    def get(self) -> Outcome:
        if self._sent is not None:
            pairs = zip(self._tensors, self._sent.get().tolist(), strict=True)
            numbers = {id(tensor): bool(number) if tensor.dtype is torch.bool else number for tensor, number in pairs}
            self._value = Outcome(*(numbers.get(id(each), each) for each in self._value))
            self._sent, self._tensors = None, []
        return self._value
