"""A save that goes on while the run trains."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._devices.traits import off_graph, traits

logger = logging.getLogger("updaters")


class Background:
    """At most one save is under way, and the next one uses its memory again."""

    def __init__(self) -> None:
        self._future: Future[Path] | None = None
        self._copies: dict[str, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()

    def copy_to_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The copies are complete when this returns."""
        copies = self._copies = {key: x for key, x in self._copies.items() if _fits(x, tensors.get(key))}
        for key, tensor in tensors.items():
            pinned = traits(tensor.device).pins_memory
            tensor = off_graph(tensor)
            if key not in copies:
                with torch.inference_mode(False):  # The next save may be outside of it.
                    copies[key] = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
            copies[key].copy_(tensor, non_blocking=pinned)
        for device in {tensor.device for tensor in tensors.values()}:
            if traits(device).pins_memory:
                traits(device).current_stream(device).synchronize()
        return copies

    def start(self, write: Callable[[], Path]) -> "Future[Path]":
        future = self._future = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(write())
            except BaseException as error:
                logger.error("A save in the background has failed: %s", error)  # The program may never ask.
                future.set_exception(error)

        if threading.main_thread().is_alive():
            threading.Thread(target=work, name="updaters-save", daemon=False).start()
        else:  # The interpreter is exiting, and would wait for no new thread.
            work()
        return future

    def wait(self) -> None:
        """For the save that is under way. Its error is raised once."""
        if self._future is not None:
            error, self._future = self._future.exception(), None
            if error is not None:
                raise error

    def close(self) -> None:
        self.wait()
        self._copies = {}


def _fits(copy: Tensor, tensor: Tensor | None) -> bool:
    """The order in memory is saved too."""
    if tensor is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
        return False
    return copy.stride() == tensor.stride() or copy.stride() == torch.empty_like(tensor, device="meta").stride()
