"""The calls that `after_step` defers, and their arguments."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from .._base.outcome import Later
from .._base.tensors import map_tensors

T = TypeVar("T")


class KeptOnDevice(Later[T]):
    """Copies that stay where the tensors are, until `get` fetches them to the host."""

    def __init__(self, value: T) -> None:
        super().__init__(map_tensors(self._keep, value))

    def get(self) -> T:
        return map_tensors(Tensor.cpu, self._value)

    @staticmethod
    def _keep(tensor: Tensor) -> Tensor:
        return tensor.detach().clone()


class DeferredCalls:
    """Functions that wait to be called, each once and in order."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[..., object], Later[tuple[object, ...]]]] = deque()
        self.added = 0
        """How many functions there have been."""
        self.running = False

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, fn: Callable[..., object], arguments: Later[tuple[object, ...]]) -> None:
        self._queue.append((fn, arguments))
        self.added += 1

    def run(self, until: int | None = None) -> None:
        """Call those that are waiting now, or that were when `added` was `until`.

        If one raises, those behind it stay for the next run.
        """
        until = self.added if until is None else until
        while self.added - len(self._queue) < until:
            fn, arguments = self._queue.popleft()
            nested, self.running = self.running, True
            try:
                fn(*arguments.get())
            finally:
                self.running = nested
