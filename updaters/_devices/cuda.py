"""CUDA and ROCm, whose host runs ahead of the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.outcome import FetchedOutcome, Later, Outcome
from .._base.tensors import is_dtensor, map_tensors
from .._kernels.loader import KernelLookup, triton_kernels
from .._post_step.post_step import PostStep
from .._weights.batchnorm import RunningStats
from ..result import StepResult
from ..scaler import LossScaler
from .eager import Call, Device

T = TypeVar("T")

_NOT_BY_DEFAULT = KernelLookup(None, "torch's fused step is the default until ours has been timed on a GPU")


class CudaDevice(Device):
    """Whether to skip is decided inside the step's kernel.

    The host learns it from a copy at its next call, when the device has the next forward pass to work on. Over a CPU
    model the same lines run, with the same delays.
    """

    runs_ahead = True

    def kernels(self, required: bool) -> KernelLookup:
        return triton_kernels(self._device) if required else _NOT_BY_DEFAULT

    def begin_call(self, post_step: PostStep) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "An updater cannot be captured in a CUDA graph, since its host decides what follows each update. "
                "Capture the model alone, with torch.cuda.make_graphed_callables."
            )
        if post_step.deferred:
            post_step.settle()
            post_step.deferred.run()

    def catch_up(self, post_step: PostStep) -> None:
        post_step.settle()

    def _fetch(self, outcome: Outcome, scaler: LossScaler | None) -> Later[Outcome]:
        fetched = FetchedOutcome(outcome, _SentToPinnedMemory)
        if scaler is not None:
            scaler.follow_later(fetched)
        return fetched

    def end_call(self, post_step: PostStep, result: StepResult | None) -> None:
        if post_step.keeps_schedulers_waiting:
            post_step.settle()

    def deferred(self, fn: Callable[..., object], args: tuple[object, ...], stats: RunningStats) -> Call:
        return stats.as_of_now(fn), _SentToHost(args)


class _SentToPinnedMemory(Later[T]):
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
        return self._value

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": self.get(), "_events": []}


class _SentToHost(_SentToPinnedMemory[T]):
    """For a caller who may keep the tensors for good. Pinned memory is too scarce for that."""

    def get(self) -> T:
        return map_tensors(_unpinned, super().get())


def _unpinned(tensor: Tensor) -> Tensor:
    return tensor if is_dtensor(tensor) else tensor.clone()
