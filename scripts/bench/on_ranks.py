"""Calling a function on several new processes: over gloo on the CPU, and over NCCL with one GPU for each."""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def can_start(count: int, device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and torch.cuda.device_count() >= count)


def on_ranks(function: Callable[[], T], count: int, device: torch.device) -> list[T]:
    """Each rank's result. As under torchrun, a rank has one thread."""
    with TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (function, count, device, folder), count)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _run(rank: int, function: Callable[[], object], count: int, device: torch.device, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", f"file://{folder}/store", None, count, rank)
    Path(folder, str(rank)).write_bytes(pickle.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()
