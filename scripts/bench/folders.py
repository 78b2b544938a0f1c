"""The memory and the time of `save` and `load`, and what a save that is killed leaves behind."""

import os
import random
import signal
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from updaters import Updater

from .fresh import in_fresh_process
from .resident import Meter, Setup, Trainer, can_measure
from .tables import table

KILLS = 50


def folders(args: Namespace) -> None:
    with TemporaryDirectory() as name:
        if can_measure(args.device):
            setups = [Setup(args.device, torch.bfloat16, args.layers, state_bits=bits) for bits in (32, 8)]
            sizes = setups[0].sizes()
            table(
                f"Peak bytes per parameter: {sum(sizes) / 1e6:.0f} million in bfloat16, AdamW. The largest tensor in "
                f"float32 is {4 * max(sizes) / sum(sizes):.2f}.",
                ["state_bits", "load in a new updater", "training", "save", "load again"],
                ([x.state_bits, *in_fresh_process(partial(_peaks, x, Path(name, "memory")))] for x in setups),
            )
        table(
            "Milliseconds in one process, the least of 3 rounds: float32, AdamW",
            ["parameters", "save", "dcp.save", "ratio", "load", "dcp.load", "ratio"],
            (_times(*size, args.device, Path(name, str(size))) for size in [(100, 16), (1000, 16), (24, 1024)]),
        )
        if hasattr(os, "fork"):
            counts = in_fresh_process(partial(_kill_saves, Path(name, "killed")), OMP_NUM_THREADS="1")
            table(f"{KILLS} saves killed at random moments", ["loads as the old", "as the new", "as neither"], [counts])


def _peaks(setup: Setup, folder: Path) -> list[str]:
    """The load comes first, while the C library has no freed memory to hide it in. Another process wrote its folder."""
    in_fresh_process(partial(_round_trip, setup, folder))
    meter = Meter(setup, partial(_round_trip, folder=folder.with_name("rehearsal")))
    trainer, peaks = Trainer(setup), []
    load, save = partial(trainer.updater.load, folder), partial(trainer.updater.save, folder)
    for work in (load, trainer.train, save, load):
        work()
        peaks.append(f"{meter.bytes_per_parameter():.2f}")
    return peaks


def _round_trip(setup: Setup, folder: Path) -> None:
    trainer = Trainer(setup)
    trainer.train(1)
    trainer.updater.save(folder)
    trainer.updater.load(folder)


def _trained(count: int, width: int, device: torch.device) -> Updater:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False, device=device) for _ in range(count)))
    return _step(Updater(model, torch.optim.AdamW(model.parameters())))


def _step(updater: Updater) -> Updater:
    updater.apply(torch.stack([weight.square().mean() for weight in updater.model.parameters()]).sum())
    return updater


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _times(count: int, width: int, device: torch.device, folder: Path) -> list[str]:
    """torch gets the bare tensors, and loads them in place."""
    updater = _trained(count, width, device)
    tensors = {"model": updater.model.state_dict(), "state": updater.state_dict()["optimizer"]["state"]}
    works = [
        partial(updater.save, folder / "ours"),
        partial(dcp.save, tensors, checkpoint_id=folder / "torch", no_dist=True),
        partial(updater.load, folder / "ours"),
        partial(dcp.load, tensors, checkpoint_id=folder / "torch", no_dist=True),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of one process, and of writing over a checkpoint.
        least = list(map(min, zip(*([_seconds(work) for work in works] for _ in range(3)), strict=True)))
    cells = [(f"{1e3 * x:.0f}", f"{1e3 * y:.0f}", f"{x / y:.2f}") for x, y in (least[:2], least[2:])]
    return [f"{count} of {width} x {width}", *cells[0], *cells[1]]


def _kill_saves(folder: Path) -> list[int]:
    """Each is killed within the time that a whole one takes."""
    updater, resumed = (_trained(8, 128, torch.device("cpu")) for _ in range(2))

    def save_in_child(kill_after: float | None = None) -> None:
        if not (child := os.fork()):
            try:
                updater.save(folder)
            finally:
                os._exit(0)
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)

    updater.save(folder)
    counts, length, on_disk = [0, 0, 0], min(_seconds(save_in_child) for _ in range(3)), _flat(updater)
    for _ in range(KILLS):
        _step(updater)
        save_in_child(kill_after=random.uniform(0, length))
        resumed.load(folder)
        old, on_disk = on_disk, _flat(resumed)
        counts[[torch.equal(on_disk, old), torch.equal(on_disk, _flat(updater)), True].index(True)] += 1
    return counts


def _flat(updater: Updater) -> torch.Tensor:
    states = updater.state_dict()["optimizer"]["state"].values()
    tensors = [*updater.model.parameters(), *(state[key] for state in states for key in sorted(state))]
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
