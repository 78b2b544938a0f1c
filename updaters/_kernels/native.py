"""The two passes on the CPU, through the C library in csrc/."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_double, c_int, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from .job import DTYPES, Batch, Columns, words
from .table import ROW, step_rows

PATH = Path(__file__).parent / "csrc" / "libnative.so"


@functools.cache
def load() -> bool:
    """Whether the package was built with the library. One that is there but broken raises in the first pass."""
    return PATH.exists()


def norms(tensors: Sequence[Tensor], columns: Columns) -> Tensor:
    _require_cpu(tensors[0])
    table, dtype = words(columns[0]) + words(columns[1]), DTYPES.index(tensors[0].dtype)
    result = (c_double * (len(tensors) + 1))()
    if not _library().updaters_norms(table.buffer_info()[0], len(tensors), dtype, result, *_resources()):
        raise MemoryError
    return torch.frombuffer(result, dtype=torch.float64)


def step(batches: Sequence[Batch], divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> None:
    if not batches or skip:
        return
    _require_cpu(batches[0].tensors["weight"][0])
    table = words(())
    for batch in batches:
        table += step_rows(batch, float(batch.settings.lr), float(divisor), None, ema_rate)
    if not _library().updaters_step(table.buffer_info()[0], len(table) // ROW, *_resources()):
        raise MemoryError


@functools.cache
def instruction_set() -> int:
    """The best that this CPU has: 0 is portable C, 1 is AVX2 and 2 is AVX-512. All give the same bits."""
    return _library().updaters_best_instruction_set()


@functools.cache
def thread_pool() -> c_void_p | None:
    """The function that runs work on torch's OpenMP threads, if there is one.

    It is looked up as torch's own calls to it are: first in the whole process, where a preloaded runtime would be.
    """
    if sys.platform == "linux" and torch.backends.openmp.is_available():
        for scope in (None, torch._C.__file__):
            with suppress(AttributeError):
                return ctypes.cast(ctypes.CDLL(scope).GOMP_parallel, c_void_p)
    return None


def _resources() -> tuple[c_void_p | None, int, int]:
    return thread_pool(), torch.get_num_threads(), instruction_set()


def _require_cpu(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"The native kernel runs on the CPU, but the tensors are on {tensor.device}.")


@functools.cache
def _library() -> ctypes.CDLL:
    return open_library(PATH)


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    if not hasattr(library, "updaters_row_size") or library.updaters_row_size() != 8 * ROW:
        raise OSError(f"{path} was built from other sources. Install the package again.")
    library.updaters_norms.argtypes = (c_void_p, c_int, c_int, c_void_p, c_void_p, c_int, c_int)
    library.updaters_step.argtypes = (c_void_p, c_int, c_void_p, c_int, c_int)
    return library
