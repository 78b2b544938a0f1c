"""Finding devices."""

import importlib.util
import os

import torch

from ._devices.xla_runtime import import_xla


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """The named device, if it is present. "auto" is the best one: a TPU, another accelerator, the CPU."""
    if name == "auto":
        name = best_type()
    device = parse_device(name)
    if device.type == "xla":
        xla = import_xla()
        if device.index is None:
            return xla.device()
        count = xla.runtime.addressable_device_count()
    elif device.type in ("cpu", "meta"):
        return device
    else:
        backend = getattr(torch, device.type, None)
        count = backend.device_count() if backend and hasattr(backend, "is_available") and backend.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"device={str(name)!r} is not present: torch finds {count} {device.type} device(s). "
            "Pass 'auto' for the best one that is."
        )
    return device


def parse_device(name: object) -> torch.device:
    fix = "Pass 'auto' or a name such as 'cpu', 'cuda:0', 'mps' or 'xla'."
    if not isinstance(name, str | torch.device):
        raise TypeError(f"device={name!r} is not a device. {fix}")
    try:
        return torch.device(name)
    except RuntimeError:
        raise ValueError(f"device={name!r} is unknown. {fix}") from None


def best_type() -> str:
    # Look for signs of an accelerator first, so that a CPU run never imports torch_xla.
    wanted = os.environ.get("PJRT_DEVICE") or ("TPU" if importlib.util.find_spec("libtpu") else "CPU")
    if (
        wanted != "CPU"
        and importlib.util.find_spec("torch_xla")
        and import_xla().runtime.device_type() not in (None, "CPU")
    ):
        return "xla"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None or accelerator.type == "xla" else accelerator.type
