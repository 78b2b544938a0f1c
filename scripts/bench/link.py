"""The link between gloo ranks: the bytes on the wire, and a step's time where it is slow. It needs Linux and cc."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import resident
from .counting import Operators
from .sharded import Run, Way, check_agreement
from .workloads import Workload

RATE = 1e9 / 8
"""What each rank can send, in bytes per second."""
FORWARD, BACKWARD = 0.015, 0.030
"""The seconds that a layer sleeps in the place of a GPU's work."""


def can_measure(device: torch.device) -> bool:
    return device.type == "cpu" and sys.platform == "linux" and shutil.which("cc") is not None


@contextmanager
def preloaded() -> Iterator[None]:
    """The ranks that are started in this block send through link.c."""
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/link.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl", "-lpthread"], check=True)
        with patch.dict(os.environ, LD_PRELOAD=library):
            yield


def _rate() -> ctypes.c_double:
    return ctypes.c_double.in_dll(ctypes.CDLL(None), "link_rate")


def _sent_by_all() -> int:
    dist.barrier()
    dist.all_reduce(sent := torch.tensor(ctypes.c_longlong.in_dll(ctypes.CDLL(None), "link_sent").value))
    return int(sent)


class _Sleep(torch.autograd.Function):
    """Only while the link is slow, so that warming up takes no time."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        time.sleep(FORWARD if _rate().value else 0)
        return inputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        time.sleep(BACKWARD if _rate().value else 0)
        return gradient


class _SleepingLayer(nn.Module):
    """It has 2 million parameters and next to no arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2048, 1024).mul_(0.02).bfloat16())

    def forward(self, inputs: Tensor) -> Tensor:
        return _Sleep.apply(inputs + (self.weight[0] * inputs).tanh())


def sleeping_layers(layers: int) -> Workload:
    torch.manual_seed(0)
    model = nn.Sequential(*(_SleepingLayer() for _ in range(layers)))
    inputs = torch.randn(1024, generator=torch.Generator().manual_seed(dist.get_rank())).bfloat16()
    return Workload(model, lambda model: model(inputs).float().square().mean())


def step_times(ways: dict[str, Way], layers: int, rounds: int) -> dict[str, list[float]]:
    """The seconds of whole steps. In each round every way takes one, in an order that all ranks share."""
    runs = {name: Run(sleeping_layers(layers), way).train(2) for name, way in ways.items()}
    check_agreement(sleeping_layers(layers).model.parameters(), runs)
    times, order, chance = {name: list[float]() for name in ways}, list(ways), random.Random(0)
    _rate().value = RATE
    for _ in range(rounds):
        chance.shuffle(order)
        for name in order:
            dist.barrier()
            begin = time.perf_counter()
            runs[name].train(1)
            dist.barrier()
            times[name].append(time.perf_counter() - begin)
    _rate().value = 0
    return times


def on_the_wire(setup: resident.Setup, ways: dict[str, Way]) -> dict[str, tuple[int, float]]:
    """The collectives of one update, and the bytes that all ranks send for it, in models * (N - 1)."""
    found, unit = {}, sum(setup.sizes()) * setup.dtype.itemsize * (dist.get_world_size() - 1)
    for name, way in ways.items():
        run = Run(setup.workload(), way).train(2)
        before = _sent_by_all()
        with Operators() as seen:
            run.train(1)
        found[name] = seen.count("c10d."), (_sent_by_all() - before) / unit
    return found
