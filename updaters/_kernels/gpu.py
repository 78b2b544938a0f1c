"""The two passes on CUDA and ROCm: this lists the tensors in a table, and launches the Triton kernels over it.

Nothing here waits for the device. Triton is imported at the first launch.
"""

import ctypes
import importlib.util
import math
import os
import struct
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .job import DTYPES, Job, Settings

# A compiler may fuse different multiplies and adds in a kernel's aligned and unaligned loops. Results would then
# depend on addresses, and a resumed run could differ in its last bits.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# The warps of one program could race for a step count.
_ONE_WARP = _OPTIONS | {"num_warps": 1}


def unavailable(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and device.type != "cpu":  # It would follow the table's addresses on the host.
        return f"TRITON_INTERPRET=1 runs them on CPU tensors only, and these are on {device}"
    if not interpreted and device.type != "cuda":
        return f"Triton needs a CUDA or ROCm device (or TRITON_INTERPRET=1 on the CPU), and the tensors are on {device}"
    return None


def norms(tensors: Sequence[Tensor]) -> Tensor:
    from . import triton_kernels as kernels

    rows, programs = [], 0
    for tensor in tensors:
        count = tensor.numel()
        rows += [programs, count, tensor.data_ptr(), DTYPES.index(tensor.dtype)]
        programs += min(-(-count // kernels.NORM_CHUNK), kernels.MAX_NORM_PROGRAMS)
    rows += [programs, 0, 0, 0]  # This row tells where the last tensor's programs end.

    device = tensors[0].device
    with torch.cuda.device_of(tensors[0]):
        table = _upload(struct.pack(f"{len(rows)}q", *rows), device, spare_words=programs)
        result = torch.empty(len(tensors) + 1, dtype=torch.float64, device=device)
        kernels.sum_squares[(programs,)](table, len(tensors), **_OPTIONS)
        kernels.finish_norms[(len(tensors) + 1,)](table, len(tensors), result, **_OPTIONS)
    return result


def step(jobs: Sequence[Job], divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> None:
    from . import triton_kernels as kernels

    if not jobs:
        return
    groups = {job.settings for job in jobs}
    # A converted rate must stay alive until the launch, since the table has only its address.
    rates = {group: group.lr.float() if isinstance(group.lr, Tensor) else group.lr for group in groups}
    settings = {group: _settings_columns(group, rates[group], divisor, skip, ema_rate) for group in groups}

    variants = defaultdict(list)
    for job in jobs:
        variants[_variant(job)].append(job)
    rows: list[bytes] = []
    launches = []
    for variant, members in variants.items():
        first_row, programs = len(rows), 0
        for job in members:
            rows.append(_job_columns(job, programs) + settings[job.settings])
            programs += -(-job.weight.numel() // kernels.STEP_CHUNK.value)
        launches.append((programs, first_row, len(members), variant))

    with torch.cuda.device_of(jobs[0].weight):
        table = _upload(b"".join(rows), jobs[0].weight.device)
        kernels.prepare_step[(len(jobs),)](table, **_ONE_WARP)
        for programs, first_row, row_count, variant in launches:
            kernels.step[(programs,)](table, first_row, row_count, *variant, **_OPTIONS)


def _variant(job: Job) -> tuple[int | bool, ...]:
    """What the step kernel is compiled for, in the order of its arguments. All other options are in the table."""
    return (
        DTYPES.index(job.weight.dtype),
        DTYPES.index(job.grad.dtype),
        job.settings.adam,
        job.exp_avg is not None,
        job.exp_avg_scale is not None,
        job.max_exp_avg_sq is not None,
        job.extra_bits is not None,
        job.ema is not None,
    )


def _job_columns(job: Job, first_program: int) -> bytes:
    """The start of a row. `triton_kernels` names the columns."""
    vectors = (
        job.weight,
        job.grad,
        job.exp_avg,
        job.exp_avg_sq,
        job.max_exp_avg_sq,
        job.master,
        job.extra_bits,
        job.ema,
    )
    addresses = [_address(tensor) for tensor in vectors]
    return struct.pack(
        "16q",
        first_program,
        job.weight.numel(),
        *addresses,
        _address(job.exp_avg_scale),
        _address(job.exp_avg_sq_scale),
        _address(job.step),
        math.gcd(*addresses) % 16 == 0,
        job.first_step,
        job.weight_leads,
    )


def _settings_columns(
    settings: Settings, lr: float | Tensor, divisor: float | Tensor, skip: Tensor | None, ema_rate: float
) -> bytes:
    """The rest of a row, which ends with room for what `prepare_step` computes."""
    return struct.pack(
        "5q11d40x",
        _address(lr),
        _address(divisor),
        _address(skip),
        settings.maximize,
        settings.nesterov,
        0.0 if isinstance(lr, Tensor) else lr,
        0.0 if isinstance(divisor, Tensor) else divisor,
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


def _address(value: float | Tensor | None) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else 0


def _upload(rows: bytes, device: torch.device, spare_words: int = 0) -> Tensor:
    """The rows as int64 words on `device`, followed by uninitialized ones.

    A copy from pinned memory does not wait. The source is new each time, and torch's allocator hands it out again
    only after the copy has finished.
    """
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():  # A replay would copy from memory that has been freed.
        raise RuntimeError("The Triton kernels cannot be captured in a CUDA graph. Update outside of the graph.")
    source = torch.empty(len(rows) // 8 + spare_words, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    ctypes.memmove(source.data_ptr(), rows, len(rows))
    return source.to(device, non_blocking=True)
