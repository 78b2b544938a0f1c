"""The tables of 8-byte words from which the C and the Triton kernels learn where the tensors are.

They are filled a column at a time, so that no Python runs for each tensor. Addresses are read anew in each call.
"""

import struct
from array import array

from torch import Tensor

from .job import DTYPES, TENSOR_FIELDS, Batch, words

# A job's row, which `Job` in native.c and the columns in triton_kernels.py follow. It begins with the number of its
# first chunk, its size and the addresses of `TENSOR_FIELDS`, and it ends with room for the kernels' own use.
_ROW = struct.Struct(f"{8 * (2 + len(TENSOR_FIELDS))}x9q11d48x")
_COLUMNS = {name: column for column, name in enumerate(TENSOR_FIELDS, 2)}
ROW = _ROW.size // 8
THREADS = 128
"""The threads of one Triton program."""


def step_rows(batch: Batch, lr: float | Tensor, divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> array:
    """A row for each job. A scalar that is a tensor goes in by its address, so it must outlive the call."""
    settings = batch.settings
    lr_address, lr = (lr.data_ptr(), 0.0) if isinstance(lr, Tensor) else (0, lr)
    divisor_address, divisor = (divisor.data_ptr(), 0.0) if isinstance(divisor, Tensor) else (0, divisor)
    template = _ROW.pack(
        DTYPES.index(batch.tensors["weight"][0].dtype),
        DTYPES.index(batch.tensors["grad"][0].dtype),
        batch.first_step,
        batch.model_write_wins,
        bool(settings.maximize),
        bool(settings.nesterov),
        lr_address,
        divisor_address,
        0 if skip is None else skip.data_ptr(),
        lr,
        divisor,
        settings.beta1,
        settings.beta2,
        1 - (settings.beta1 if settings.adam else settings.dampening),
        1 - settings.beta2,
        settings.eps,
        0.0 if settings.decoupled else settings.weight_decay,
        settings.weight_decay if settings.decoupled else 0.0,
        1 / settings.ratio_bound,
        ema_rate,
    )
    rows = array("q", template) * len(batch.sizes)
    rows[1::ROW] = words(batch.sizes)
    for name, addresses in batch.addresses.items():
        rows[_COLUMNS[name] :: ROW] = words(addresses)
    return rows
