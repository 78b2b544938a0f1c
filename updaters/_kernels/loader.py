"""Finding the kernels for a device. They are checked against the reference at their first use in a process."""

from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import gpu, native
from .job import Kernels
from .verify import agrees


class Found(NamedTuple):
    kernels: Kernels | None
    reason: str = ""
    """Why there are none."""
    broken: bool = False
    """Whether they are there, but wrong."""


@cache
def native_kernels(device: torch.device) -> Found:
    if device.type != "cpu":
        return Found(None, f"the native kernel runs on the CPU, and the model is on {device}")
    if not native.load():
        return Found(None, "the package was installed without a C compiler, so it has no native kernel")
    return _verified(native, device)


@cache
def triton_kernels(device: torch.device) -> Found:
    reason = gpu.unavailable(device)
    return Found(None, reason) if reason else _verified(gpu, device)


def _verified(kernels: Kernels, device: torch.device) -> Found:
    with _disable_current_modes(), torch.inference_mode(False):
        difference = agrees(kernels, device)
    return Found(None, f"they failed their check. {difference.rstrip('.')}", True) if difference else Found(kernels)
