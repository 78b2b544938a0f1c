"""Finding the kernels for a device. They are checked against the reference at their first use in a process."""

from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import gpu, native
from .job import Kernels
from .verify import agrees


class KernelLookup(NamedTuple):
    kernels: Kernels | None
    reason: str = ""
    """Why there are none."""
    broken: bool = False
    """Whether they are there, but wrong."""
    slower: bool = False
    """Whether torch's fused step is faster than they are."""


@cache
def native_kernels(device: torch.device) -> KernelLookup:
    if device.type != "cpu":
        return KernelLookup(None, f"the native kernel runs on the CPU, and the model is on {device}")
    if not native.load():
        return KernelLookup(None, "the package was installed without a C compiler, so it has no native kernel")
    return _verified(native, device)


@cache
def triton_kernels(device: torch.device) -> KernelLookup:
    reason = gpu.unavailable(device)
    return KernelLookup(None, reason) if reason else _verified(gpu, device)


def _verified(kernels: Kernels, device: torch.device) -> KernelLookup:
    with _disable_current_modes(), torch.inference_mode(False):
        difference = agrees(kernels, device)
    if difference:
        return KernelLookup(None, f"they failed their check. {difference.rstrip('.')}", broken=True)
    return KernelLookup(kernels)
