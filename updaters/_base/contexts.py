"""The surroundings that an update runs in, whatever those of the caller are."""

import _signal  # type: ignore[import-not-found]  # The `signal` module's enums would cost more than a tiny step.
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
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
    return _has_autocast(device) and torch.is_autocast_enabled(device.type)


@cache
def _has_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type)


class no_grad_no_autocast:  # Named like `torch.no_grad`.
    """No autograd, no autocast that would round the optimizer's products, and no inference tensors as state."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rare: ExitStack | None = None

    def __enter__(self) -> None:
        self._had_grad = torch.is_grad_enabled()
        if (autocast := autocast_is_on(self._device)) or torch.is_inference_mode_enabled():
            self._rare = ExitStack()
            self._rare.enter_context(torch.inference_mode(False))
            self._rare.enter_context(torch.autocast(self._device.type, enabled=False) if autocast else _NOTHING)
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        if self._rare is not None:
            self._rare.close()
        torch._C._set_grad_enabled(self._had_grad)


class hold_signals:
    """Hold Ctrl-C and a Python handler of SIGTERM until the block ends. A second signal goes through at once."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, object], object]] = {}
        self._held: dict[int, object] = {}
        if threading.get_ident() == threading.main_thread().ident:
            for number in (_signal.SIGINT, _signal.SIGTERM):
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._held.items():
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: object) -> None:
        if number in self._held:
            self._handlers[number](number, self._held.pop(number))
        else:
            self._held[number] = frame
