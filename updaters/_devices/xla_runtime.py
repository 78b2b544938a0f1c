"""Importing torch_xla, and launching what it has recorded."""

from types import ModuleType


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
