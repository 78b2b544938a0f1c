"""Finding the kernels for a device. They are checked against the reference at their first use in a process."""

from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import gpu, native
from .job import Kernels
from .verify import RAISED, agrees

CANNOT_RUN = "The kernels cannot run"


class KernelLookup(NamedTuple):
    kernels: Kernels | None
    reason: str = ""
    """Why there are none."""
    broken: bool = False
    """Whether they are there, but wrong."""
    fixable: bool = False
    """Whether a GPU lacks them for a `reason` that the user could mend."""

    @property
    def warning(self) -> str | None:
        """For an updater that would have taken them."""
        if self.broken:
            return f"The updater takes a slower step than its kernels, as {self.reason}. Please report this."
        return f"{CANNOT_RUN}, so each update takes thousands of launches: {self.reason}." if self.fixable else None

    @property
    def slower(self) -> bool:
        """Whether torch's fused step is faster now, because it has several threads and the native kernel has one."""
        return self.kernels is native and native.thread_pool() is None and torch.get_num_threads() > 1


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
    return KernelLookup(None, reason, fixable=device.type == "cuda") if reason else _verified(gpu, device)


def _verified(kernels: Kernels, device: torch.device) -> KernelLookup:
    with _disable_current_modes(), torch.inference_mode(False):
        difference = agrees(kernels, device)
    # Build tools are looked for only after a launch has failed, since with a warm cache Triton needs none.
    if difference and difference.startswith(RAISED) and kernels is gpu and (reason := gpu.missing_build_tool()):
        return KernelLookup(None, reason, fixable=True)
    if difference:
        return KernelLookup(None, f"they failed their check. {difference.rstrip('.')}", broken=True)
    return KernelLookup(kernels)
