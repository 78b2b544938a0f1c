"""The two passes on the CPU, through the C library in csrc/. Addresses are read anew in each call."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from .job import DTYPES, Job, Settings

_PATH = Path(__file__).parent / "csrc" / "libnative.so"
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
# The structs of native.c. A Job ends with its Settings.
_ARRAY = struct.Struct("2qP")
_JOB = struct.Struct("2q11P3q")
_SETTINGS = struct.Struct("7d4q")


@functools.cache
def load() -> bool:
    """Whether the package was built with the library. One that is there but broken raises in the first pass."""
    return _PATH.exists()


def norms(tensors: Sequence[Tensor]) -> Tensor:
    if tensors:
        _require_cpu(tensors[0])
    table = [_ARRAY.pack(each.numel(), _DTYPE_CODES[each.dtype], each.data_ptr()) for each in tensors]
    result = (c_double * (len(table) + 1))()
    if not _library().updaters_norms(b"".join(table), len(table), result, torch.get_num_threads(), instruction_set()):
        raise MemoryError
    return torch.frombuffer(result, dtype=torch.float64)


def step(jobs: Sequence[Job], divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> None:
    if not jobs or skip:
        return
    _require_cpu(jobs[0].weight)
    table: list[bytes] = []
    settings, packed = None, b""
    for job in jobs:
        if job.settings is not settings:
            settings, packed = job.settings, _pack_settings(job.settings)
        table += _pack_job(job), packed
    if not _library().updaters_step(
        b"".join(table), len(jobs), float(divisor), ema_rate, torch.get_num_threads(), instruction_set()
    ):
        raise MemoryError


@functools.cache
def instruction_set() -> int:
    """The best that this CPU has: 0 is portable C, 1 is AVX2 and 2 is AVX-512. All give the same bits."""
    return _library().updaters_best_instruction_set()


def _pack_job(job: Job) -> bytes:
    weight, grad = job.weight, job.grad
    return _JOB.pack(
        weight.numel(),
        _DTYPE_CODES[grad.dtype],
        grad.data_ptr(),
        weight.data_ptr(),
        0 if job.exp_avg is None else job.exp_avg.data_ptr(),
        0 if job.exp_avg_sq is None else job.exp_avg_sq.data_ptr(),
        0 if job.step is None else job.step.data_ptr(),
        0 if job.max_exp_avg_sq is None else job.max_exp_avg_sq.data_ptr(),
        0 if job.master is None else job.master.data_ptr(),
        0 if job.ema is None else job.ema.data_ptr(),
        0 if job.extra_bits is None else job.extra_bits.data_ptr(),
        0 if job.exp_avg_scale is None else job.exp_avg_scale.data_ptr(),
        0 if job.exp_avg_sq_scale is None else job.exp_avg_sq_scale.data_ptr(),
        _DTYPE_CODES[weight.dtype],
        job.first_step,
        job.weight_leads,
    )


def _pack_settings(of: Settings) -> bytes:
    numbers = (of.lr, of.beta1, of.beta2, of.eps, of.weight_decay, of.dampening, of.ratio_bound)
    return _SETTINGS.pack(*numbers, of.adam, bool(of.decoupled), bool(of.maximize), bool(of.nesterov))


def _require_cpu(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"The native kernel runs on the CPU, but the tensors are on {tensor.device}.")


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_PATH))  # After torch, so that it finds torch's OpenMP runtime loaded, and shares it.
    if library.updaters_job_size() != _JOB.size + _SETTINGS.size:
        raise OSError(f"{_PATH} was built from other sources. Install the package again.")
    library.updaters_norms.argtypes = (c_char_p, c_int, c_void_p, c_int, c_int)
    library.updaters_step.argtypes = (c_char_p, c_int, c_double, c_double, c_int, c_int)
    return library
