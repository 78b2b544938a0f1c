"""The updaters for CUDA and ROCm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ._base.contexts import PlainModes
from ._base.scalars import Scalar
from ._base.tensors import is_dtensor, map_tensors
from ._base.verdict import FetchedVerdict, Later, Verdict
from ._followers.followers import Pending
from ._gradients.norms import Norms, kernel_norms, measure_each, measure_now
from ._gradients.window import unread_weight
from ._kernels.loader import Found, triton_kernels
from .updater import Updater, UpdaterWithScaler

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class UpdaterCuda(Updater):
    """An `Updater` whose host runs ahead of the device.

    Whether to skip is decided inside the step's kernel. The host learns it from a copy at its next call, when the
    device has the next forward pass to work on. Over a CPU model the same lines run, with the same delays.
    """

    _defers: ClassVar[bool] = True

    def _to_scalar(self, value: Scalar) -> Scalar:
        return value

    def _measure(self, tensors: list[Tensor], order: float) -> Norms:
        if tensors[0].is_cpu and self._device.type != "cpu":  # Reading offloaded gradients stalls no device.
            return measure_now(tensors, order)
        each = kernel_norms(self._kernels().kernels, tensors, order)
        return measure_each(tensors, order) if each is None else Norms(each[-1], each)

    def _check_weight(self, weight: Scalar) -> Scalar:
        return unread_weight(weight, self._device)

    def _find_kernels(self) -> Found:
        if self.fuse == "kernels" or self.state_bits == 8:
            return triton_kernels(self._device)
        return Found(None, "torch's fused step is the default until ours has been timed on a GPU")

    def _hand_over(self, verdict: Verdict, pending: Pending) -> None:
        pending.verdict = FetchedVerdict(verdict, _SentToHost)
        if self.scaler is not None:
            self.scaler.follow_later(pending.verdict)
        self._followers.pending = pending

    def _statistics_for_ema(self) -> dict[int, Tensor]:
        # By now the buffers themselves hold the next batch, perhaps a NaN one.
        return self._stats.as_saved() if self.skip_nonfinite else {}

    def _defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._deferred.add(self._stats.as_of_now(fn), _SentToHost(args))

    def _begin_call(self) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "An updater cannot be captured in a CUDA graph, since its host decides what follows each update. "
                "Capture the model alone, with torch.cuda.make_graphed_callables."
            )
        with PlainModes(self._device):
            self._settle()
            # The activations are at their peak now. An EMA that copies or gathers weights waits for the update.
            ema = self._followers.owed_ema
            if ema is not None and not self._reducer.gathers and not ema.copies_weights:
                self._catch_up()
        super()._begin_call()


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
