"""What the hardware behind a tensor can do. One model may have tensors on several kinds, as with CPU offload."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _filled_in(value: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype, device=device)


def _sent_as_data(value: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor([value], dtype=dtype).to(device)[0]


def _hidden_from_xla(tensor: Tensor) -> None:
    sys.modules["torch_xla"]._XLAC._xla_optimization_barrier_([tensor])


class Traits(NamedTuple):
    wide_dtype: torch.dtype = torch.float32
    """The dtype for bookkeeping. MPS has no float64, and a TPU only emulates it."""
    has_fused_step: bool = False
    """Whether torch's fused optimizers work. Those of MPS ignore `grad_scale` and `found_inf`."""
    records_graph: bool = False
    """Whether operators are compiled later. Tensors then have no addresses, and files are best made on the host."""
    has_launches: bool = True
    """If so, an operator costs the host more than memory does, so it pays to work on many tensors at once."""
    pins_memory: bool = False
    """Whether a copy from the host needs pinned memory in order not to wait."""
    make_scalar: Callable[[float, torch.device, torch.dtype], Tensor] = _filled_in
    """A copy from the host would wait. But in a recorded graph, each new constant would cost a compilation."""
    current_stream: Callable[[torch.device], Any] = str
    """Gives what the device's work is queued on."""
    keep_rounding: Callable[[Tensor], object] = id
    """Makes sure that a tensor that was cast to half is really rounded. A compiler may keep its other digits."""


_TRAITS = {
    "cpu": Traits(torch.float64, has_fused_step=True, has_launches=False),
    "cuda": Traits(torch.float64, has_fused_step=True, pins_memory=True, current_stream=torch.cuda.current_stream),
    "meta": Traits(torch.float64, has_fused_step=True),
    "xla": Traits(records_graph=True, make_scalar=_sent_as_data, keep_rounding=_hidden_from_xla),
}


@cache
def traits(device: torch.device) -> Traits:
    return _TRAITS.get(device.type, Traits())


def off_graph(tensor: Tensor) -> Tensor:
    """On the host, if further work on the tensor's own device would have to be compiled."""
    return tensor.cpu() if traits(tensor.device).records_graph else tensor
