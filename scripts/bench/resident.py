"""Peak bytes per parameter, as the process's resident memory on the CPU and as allocated memory on CUDA.

Each function needs a process of its own, since the C library keeps memory that was freed.
"""

import gc
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from updaters import create_updater

from .contenders import CLIP, adamw, plain
from .workloads import Workload, transformer

_STATUS, _CLEAR = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def can_measure(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and _CLEAR.exists())


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    layers: int
    width: int = 768
    accum_steps: int = 1
    fuse: bool | str = "kernels"
    state_bits: int = 32

    def workload(self) -> Workload:
        return transformer(self.layers, self.width, self.dtype, self.device)

    def sizes(self) -> list[int]:
        """The number of elements in each parameter."""
        return [each.numel() for each in replace(self, device=torch.device("meta")).workload().model.parameters()]


class Meter:
    """Counts from the end of a rehearsal on a small model, which loads the code and starts the threads."""

    def __init__(self, setup: Setup, rehearse: Callable[[Setup], object]) -> None:
        self.on_cuda, self.count = setup.device.type == "cuda", sum(setup.sizes())
        rehearse(replace(setup, layers=1, width=64))
        gc.collect()
        self.peak()
        self.start = torch.cuda.memory_allocated() if self.on_cuda else _status("VmRSS")

    def bytes_per_parameter(self) -> float:
        """The peak since the last call."""
        return (self.peak() - self.start) / self.count

    def peak(self) -> int:
        if self.on_cuda:
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        else:
            peak = _status("VmHWM")
            _CLEAR.write_text("5")  # Linux starts its high-water mark again.
        return peak


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", _STATUS.read_text())[0])


class Trainer:
    def __init__(self, setup: Setup) -> None:
        self.workload = setup.workload()
        self.model: nn.Module = self.workload.model
        self.updater = create_updater(
            self.model,
            adamw(self.model.parameters(), fused=False),
            clip_value=CLIP,
            scaler_kwargs={"init_scale": 128.0} if setup.dtype is torch.float16 else None,
            accum_steps=setup.accum_steps,
            fuse=setup.fuse,
            state_bits=setup.state_bits,
        )

    def train(self, updates: int = 3) -> None:
        for _ in range(updates * self.updater.accum_steps):
            result = self.updater.apply(self.workload.loss(self.model))
            if not result.accumulated and result.skipped:
                raise RuntimeError("An update was skipped, so the peak would not be that of training.")

    def save(self, path: Path) -> None:
        torch.save({"model": self.model.state_dict(), "updater": self.updater.state_dict()}, path)

    def load(self, path: Path) -> None:
        checkpoint = torch.load(path, map_location="cpu")
        self.model.load_state_dict(checkpoint["model"])
        self.updater.load_state_dict(checkpoint["updater"])


def plain_loop(setup: Setup) -> float:
    """torch's fused AdamW holds four copies of the weights, so this shows the error of the method."""

    def train(setup: Setup) -> None:
        workload = setup.workload()
        contender = plain(workload.model, fused=True)
        for _ in range(3):
            contender.update(workload.loss(workload.model))

    meter = Meter(setup, train)
    train(setup)
    return meter.bytes_per_parameter()


def training(setup: Setup) -> float:
    """From building the model to the end of three updates."""
    meter = Meter(setup, lambda small: Trainer(small).train())
    Trainer(setup).train()
    return meter.bytes_per_parameter()


def saving(setup: Setup, path: Path) -> tuple[float, float]:
    """The peak of training, and that of saving afterwards."""

    def rehearse(small: Setup) -> None:
        trainer = Trainer(small)
        trainer.train()
        trainer.save(path)

    meter = Meter(setup, rehearse)
    trainer = Trainer(setup)
    trainer.train()
    trained = meter.bytes_per_parameter()
    trainer.save(path)
    return trained, meter.bytes_per_parameter()


def loading(setup: Setup, path: Path) -> tuple[float, float]:
    """The peak of loading into a new updater and making one update, and that of loading again after it."""
    meter = Meter(setup, lambda small: Trainer(small).train())
    trainer = Trainer(setup)
    trainer.load(path)
    trainer.train(1)  # It finishes the conversion of the weights.
    resumed = meter.bytes_per_parameter()
    trainer.load(path)
    return resumed, meter.bytes_per_parameter()


def transferring(setup: Setup) -> tuple[float, float, float]:
    """The peaks of training, of an export afterwards, and of importing what that gave."""

    def rehearse(small: Setup) -> None:
        trainer = Trainer(small)
        trainer.train()
        trainer.updater.import_weights(trainer.updater.export_weights())

    meter = Meter(setup, rehearse)
    trainer = Trainer(setup)
    trainer.train()
    trained = meter.bytes_per_parameter()
    weights = trainer.updater.export_weights()
    exported = meter.bytes_per_parameter()
    trainer.updater.import_weights(weights)
    return trained, exported, meter.bytes_per_parameter()
