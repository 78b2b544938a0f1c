"""What the gradients' code needs to know of the device and its host."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.scalars import Scalar, read
from .._devices.traits import traits
from .._kernels.job import DTYPES, Kernels, dense_columns
from .norms import Norms, measure_each, measure_now


class Backend(NamedTuple):
    device: torch.device
    runs_ahead: bool
    """Whether the host runs ahead of the device, and so must not read what the device computes."""
    kernels: Kernels | None

    @property
    def has_launches(self) -> bool:
        """If so, an operator costs the host more than memory does, and the device's allocator reuses that memory."""
        return self.runs_ahead or traits(self.device).has_launches

    @property
    def bucket(self) -> int:
        """How many elements of small tensors to convert at once. On a GPU, the copies stay in its cache."""
        return 2**22 if self.has_launches else 0

    @property
    def measures_in_float64(self) -> bool:
        """If so, the order in which the tensors are measured has no effect on a float32 result."""
        return self.runs_ahead or self.kernels is not None

    def to_scalar(self, value: Scalar) -> Scalar:
        return value if self.runs_ahead else read(value)

    def measure(
        self, tensors: list[Tensor], order: float, sizes: Sequence[int] = (), addresses: Sequence[int] = ()
    ) -> Norms:
        """The tensors are strided and of one device and dtype, and none is empty. See `Group` for the rest."""
        first = tensors[0]
        here = first.device.type == self.device.type
        if self.kernels and here and order == 2 and first.dtype in DTYPES:
            columns = (sizes, addresses) if len(addresses) == len(tensors) else dense_columns(tensors)
            if columns is not None:
                each = self.kernels.norms(tensors, columns)
                return Norms(each[-1], each)
        may_wait = not self.runs_ahead or (first.is_cpu and not here)  # Reading offloaded gradients stalls no device.
        return (measure_now if may_wait else measure_each)(tensors, order)
