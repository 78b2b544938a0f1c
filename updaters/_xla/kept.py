"""Keeping the values of XLA tensors for later, without a change to any graph."""

from typing import TypeVar

from torch import Tensor

from .._base.tensors import map_tensors
from .._post_step.deferred import KeptOnDevice
from ..devices import import_xla

T = TypeVar("T")

_FINAL = "_updaters_final"


def mark_final(value: T) -> T:
    """Note that nothing will write to these tensors, so that they need no copy."""
    map_tensors(lambda tensor: setattr(tensor, _FINAL, True), value)
    return value


class KeptOnXla(KeptOnDevice[T]):
    """A copy would be one more output of the next graph, and so cost a compilation. A buffer is shared instead."""

    @staticmethod
    def _keep(tensor: Tensor) -> Tensor:
        if hasattr(tensor, _FINAL):
            return tensor
        native, copy = import_xla()._XLAC, tensor.detach().clone()
        if tensor.device.type != "xla" or native._check_tensor_need_materialization([copy])[0]:
            return copy
        for shared in native._get_tensors_xla_device_data_node([copy])[1]:
            if (shared.dtype, shared.shape) == (copy.dtype, copy.shape):
                # XLA writes in place only for a buffer's owner, which is the last tensor to have started using it.
                # This use makes `shared` the owner, so a later write to `tensor` goes to a new buffer.
                shared.clone()
                return shared
        return copy
