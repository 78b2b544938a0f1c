"""The calls that `after_step` defers, and their arguments."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from .._base.tensors import map_tensors
from .._base.verdict import Later

T = TypeVar("T")

_FINAL = "_updaters_final"


class KeptOnDevice(Later[T]):
    """Copies that stay where the tensors are, until `get` fetches them to the host."""

    def __init__(self, value: T) -> None:
        super().__init__(map_tensors(lambda each: each if hasattr(each, _FINAL) else each.detach().clone(), value))

    def get(self) -> T:
        return map_tensors(Tensor.cpu, self._value)


def mark_final(value: T) -> T:
    """Spare tensors that nothing will change the copy. On XLA a pending copy can cost an execution."""
    map_tensors(lambda tensor: setattr(tensor, _FINAL, True), value)
    return value


class DeferredCalls:
    """Functions that wait to be called, each once and in order."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[..., object], Later[tuple[object, ...]]]] = deque()

    def add(self, fn: Callable[..., object], arguments: Later[tuple[object, ...]]) -> None:
        self._queue.append((fn, arguments))

    def run(self) -> None:
        """If one raises, those behind it stay for the next run. So do any that are added meanwhile."""
        for _ in range(len(self._queue)):
            if self._queue:  # A function may itself have called `flush`.
                fn, arguments = self._queue.popleft()
                fn(*arguments.get())
