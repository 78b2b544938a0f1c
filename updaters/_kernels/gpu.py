"""The two passes on CUDA and ROCm: this lists the tensors in a table, and launches the Triton kernels over it.

Nothing here waits for the device. Triton is imported at the first launch.
"""

import ctypes
import importlib.util
import os
import shutil
import sysconfig
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache, reduce
from itertools import accumulate
from operator import iadd
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from .job import DTYPES, Batch, Columns, words
from .table import ROW, THREADS, step_rows

# A compiler may fuse different multiplies and adds in a kernel's aligned and unaligned loops. Results would then
# depend on addresses, and a resumed run could differ in its last bits.
_OPTIONS = {"enable_fp_fusion": False}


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


def missing_build_tool() -> str | None:
    """What Triton lacks to compile the C code that launches kernels. It looks where `triton.runtime.build` does."""
    from triton import knobs

    if knobs.build.impl or knobs.runtime.interpret:
        return None
    if (compiler := os.environ.get("CC")) is not None and not shutil.which(compiler):
        return f"Triton needs a C compiler, and CC={compiler!r} is not a program (correct CC, or unset it)"
    if compiler is None and not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and found none (install gcc or clang, or set CC)"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    folders = sysconfig.get_paths(scheme)["include"], *knobs.build.backend_dirs
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return f"Triton needs Python.h, which is not in {folders[0]} (install Python's headers, such as python3-dev)"
    return None


def norms(tensors: Sequence[Tensor], columns: Columns) -> Tensor:
    kernels, (sizes, addresses) = _kernels(), columns
    starts = _first_programs(tuple(sizes), kernels.NORM_CHUNK, kernels.MAX_NORM_PROGRAMS)
    rows, programs, device = len(sizes), starts[-1], tensors[0].device
    with torch.cuda.device_of(tensors[0]):
        table = _upload(starts + words(sizes) + words(addresses), device, spare_words=programs)
        result = torch.empty(rows + 1, dtype=torch.float64, device=device)
        kernels.sum_squares[(programs,)](
            table, rows, DTYPES.index(tensors[0].dtype), num_warps=_warps(device), **_OPTIONS
        )
        kernels.finish_norms[(rows + 1,)](table, rows, result, num_warps=1, **_OPTIONS)
    return result


def step(batches: Sequence[Batch], divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> None:
    if not batches:
        return
    kernels, variants = _kernels(), defaultdict(list)
    for batch in batches:
        variants[_variant(batch)].append(batch)

    rates = []  # A converted rate must stay alive until the launch, since the table has only its address.
    parts, launches, row_count = [], [], 0
    for variant, alike in variants.items():
        sizes, rows = [], []
        for batch in alike:
            lr = batch.settings.lr
            rates.append(lr.float() if isinstance(lr, Tensor) else lr)
            rows.append(step_rows(batch, rates[-1], divisor, skip, ema_rate))
            sizes += batch.sizes
        starts = _first_programs(tuple(sizes), kernels.STEP_TILES.value * variant[0])
        parts.append(reduce(iadd, rows))
        parts[-1][::ROW] = starts[:-1]
        launches.append((starts[-1], row_count, len(sizes), variant))
        row_count += len(sizes)

    weight = batches[0].tensors["weight"][0]
    with torch.cuda.device_of(weight):
        table = _upload(reduce(iadd, parts), weight.device)
        # With more warps than one, they could race for a step count.
        kernels.prepare_step[(row_count,)](table, num_warps=1, **_OPTIONS)
        for programs, first_row, count, variant in launches:
            kernels.step[(programs,)](table, first_row, count, *variant, num_warps=_warps(weight.device), **_OPTIONS)


@cache
def _kernels() -> ModuleType:
    from . import triton_kernels

    return triton_kernels


def _variant(batch: Batch) -> tuple[int, ...]:
    """What the step kernel is compiled for, in the order of its arguments. All other options are in the table."""
    tensors = batch.tensors
    optional = ("exp_avg_sq", "exp_avg", "exp_avg_scale", "max_exp_avg_sq", "extra_bits", "ema")
    dtypes = DTYPES.index(tensors["weight"][0].dtype), DTYPES.index(tensors["grad"][0].dtype)
    has_l2_decay = bool(batch.settings.weight_decay) and not batch.settings.decoupled
    # A thread takes 16 bytes of the widest dtype. With more, threads would trade elements through shared memory.
    wide = any(column[0].dtype is torch.float32 for name, column in tensors.items() if name != "step")
    return THREADS * (4 if wide else 8), *dtypes, *map(tensors.__contains__, optional), has_l2_decay


@cache
def _warps(device: torch.device) -> int:
    """A warp has 32 threads, but 64 on AMD's data center GPUs."""
    return THREADS // (torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32)


@lru_cache(maxsize=16)
def _first_programs(sizes: tuple[int, ...], chunk: int, most: int = 2**31) -> array:
    """The number of each tensor's first program, and last the number of programs."""
    return words(list(accumulate((min(-(-size // chunk), most) for size in sizes), initial=0)))


def _upload(rows: array, device: torch.device, spare_words: int = 0) -> Tensor:
    """The rows as int64 words on `device`, followed by uninitialized ones.

    A copy from pinned memory does not wait. The source is new each time, and torch's allocator hands it out again
    only after the copy has finished.
    """
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():  # A replay would copy from memory that has been freed.
        raise RuntimeError("The Triton kernels cannot be captured in a CUDA graph. Update outside of the graph.")
    source = torch.empty(len(rows) + spare_words, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
    ctypes.memmove(source.data_ptr(), rows.buffer_info()[0], 8 * len(rows))
    return source.to(device, non_blocking=True)
