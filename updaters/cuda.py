"""The updaters for CUDA and ROCm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ._base.outcome import FetchedOutcome, Later, Outcome
from ._base.tensors import is_dtensor, map_tensors
from ._kernels.loader import KernelLookup, triton_kernels
from ._post_step.post_step import Pending
from .updater import Updater, UpdaterWithScaler

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class UpdaterCuda(Updater):
    """An `Updater` whose host runs ahead of the device.

    Whether to skip is decided inside the step's kernel. The host learns it from a copy at its next call, when the
    device has the next forward pass to work on. Over a CPU model the same lines run, with the same delays.
    """

    _runs_ahead: ClassVar[bool] = True

    def _begin_call(self) -> None:
        """The device has the next forward pass to work on, so the last update's outcome can be read."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "An updater cannot be captured in a CUDA graph, since its host decides what follows each update. "
                "Capture the model alone, with torch.cuda.make_graphed_callables."
            )
        self._post_step.apply_outcome()
        # The activations are at their peak now. An EMA that copies or gathers weights waits for the update.
        ema = self._post_step.waiting_ema
        if ema is not None and not self._reducer.gathers and not ema.copies_weights:
            self._post_step.finish()
        super()._begin_call()

    def _queue_post_step(self, outcome: Outcome, pending: Pending) -> None:
        """Start one copy of the outcome to the host, and leave the rest to the next call."""
        pending.outcome = FetchedOutcome(outcome, _SentToHost)
        if self.scaler is not None:
            self.scaler.follow_later(pending.outcome)
        if pending.ema is not None and self.skip_nonfinite:
            pending.ema.stand_ins = self._stats.as_saved  # By then the buffers hold the next batch, perhaps a NaN one.
        self._post_step.pending = pending

    def _defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._deferred.add(self._stats.as_of_now(fn), _SentToHost(args))

    def _find_kernels(self) -> KernelLookup:
        if self.fuse == "kernels" or self._parameters.needs_kernels:
            return triton_kernels(self._device)
        return KernelLookup(None, "torch's fused step is the default until ours has been timed on a GPU")


@dataclass(eq=False, repr=False)
class UpdaterCudaWithScaler(UpdaterCuda, UpdaterWithScaler):
    """An `UpdaterCuda` that scales the loss."""


class _SentToHost(Later[T]):
    """Starts copies to the host. `get` waits for these copies, and for no later work."""

    def __init__(self, value: T) -> None:
        devices = set()

        def start(tensor: Tensor) -> Tensor:
            tensor = tensor.detach() if tensor.requires_grad else tensor
            if is_dtensor(tensor):  # Its collectives work only on its mesh's device.
                return tensor.clone()
            if tensor.is_cuda:
                devices.add(tensor.device)
            # Only a CUDA copy has an event below to say when it has arrived.
            return tensor.to("cpu", non_blocking=tensor.is_cuda or tensor.is_meta, copy=True)

        super().__init__(map_tensors(start, value))
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def get(self) -> T:
        while self._events:
            self._events.pop().synchronize()
        return map_tensors(_unpinned, self._value)

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": self.get(), "_events": []}


def _unpinned(tensor: Tensor) -> Tensor:
    """Pinned memory is scarce, and the caller may keep the tensor for good."""
    return tensor if is_dtensor(tensor) else tensor.clone()
