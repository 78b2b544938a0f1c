"""A run's weights, straight from its checkpoint."""

import os
from typing import Any

import torch


def read_weights(
    folder: str | os.PathLike[str], dtype: torch.dtype | None = None, *, average: int | None = None
) -> dict[str, Any]:
    """What `export_weights` would have given when the folder was saved, in one process and with no model.

    It reads no moments of the optimizer. With `import_weights`, it starts a new run from an old one's weights.
    """
    from ._checkpoint.folder import export

    return export.read_weights(folder, dtype, average)
