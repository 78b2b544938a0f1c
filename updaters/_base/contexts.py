"""The surroundings that an update runs in, whatever those of the caller are."""

import _signal  # type: ignore[import-not-found]  # The `signal` module's enums would cost more than a tiny step.
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])

_NOTHING = nullcontext()


def phase(name: str) -> AbstractContextManager[object]:
    """A range called `updater.<name>`. It costs microseconds, so it exists only while a profiler runs."""
    return torch.profiler.record_function(f"updater.{name}") if torch.autograd._profiler_enabled() else _NOTHING


def never_compiled(method: F) -> F:
    """Keep `torch.compile` out. This is `torch.compiler.disable`, without its slow import."""
    return torch._disable_dynamo(method)  # type: ignore[return-value]


def autocast_is_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


@contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """No autograd, no autocast that would round the optimizer's products, and no inference tensors as state."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING,
        torch.autocast(device.type, enabled=False) if autocast_is_on(device) else _NOTHING,
        torch.no_grad(),
    ):
        yield


@contextmanager
def signals_held() -> Iterator[None]:
    """Hold Ctrl-C and a Python handler of SIGTERM until the block ends. A second signal goes through at once."""
    numbers = (_signal.SIGINT, _signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := _signal.getsignal(number))}
    held: dict[int, object] = {}

    def hold(number: int, frame: object) -> None:
        if number in held:
            handlers[number](number, held.pop(number))
        else:
            held[number] = frame

    try:
        for number in handlers:
            _signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        while held:
            number, frame = held.popitem()
            handlers[number](number, frame)
