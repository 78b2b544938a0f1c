"""The surroundings that an update runs in, whatever those of the caller are."""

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
