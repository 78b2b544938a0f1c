"""Finding devices."""

import importlib.util
import os
from types import ModuleType

import torch


def import_xla() -> ModuleType:
    """Import torch_xla. It is done late, because the import patches torch for the whole process."""
    try:
        import torch_xla.core.xla_model
        import torch_xla.runtime
    except ImportError as error:
        raise ImportError(
            "XLA needs torch_xla, in torch's own version: pip install torch==2.9.0 torch_xla==2.9.0"
        ) from error
    return torch_xla


def cut_xla_graph() -> None:
    """Launch what torch_xla has recorded. This is `mark_step`."""
    xla = import_xla()
    if not xla._XLAC._get_allow_execution():
        raise RuntimeError(
            "This update has to read a value halfway, as it does with optimizer step hooks, in apply_closure, or when "
            "a replica lacks a gradient. That takes two graphs, so drop full_graph=True from torch_xla.compile."
        )
    # The token of the last collective keeps the graph's inputs alive. `sync` would drop it after the launch,
    # and on the CPU runtime wait for the graph while holding the GIL, which the other replicas need.
    xla._XLAC._set_all_reduce_token(xla._XLAC._xla_get_default_device(), None)
    xla.sync(reset_scope=False)  # The caller may be inside a scope of XLA's profiler.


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
