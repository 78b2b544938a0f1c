"""The time and the memory of `save`, `load` and `read_weights`, and what mishaps leave of a checkpoint."""

import os
import shutil
import time
import tracemalloc
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from updaters import Updater, read_weights
from updaters._checkpoint.folder.contents import Contents, sealed
from updaters._checkpoint.folder.items import WriteItem
from updaters._checkpoint.folder.plan import Plan

from . import mishaps
from .fresh import in_fresh_process
from .resident import Meter, Setup, Trainer, can_measure
from .tables import table

KILLS, FLIPS, SAVES, ROUNDS = 200, 1000, 100, 5


def folders(args: Namespace) -> None:
    times(args)
    if can_measure(args.device):
        memory(args)
    planning()
    if hasattr(os, "fork"):
        in_fresh_process(faults, OMP_NUM_THREADS="1")


def times(args: Namespace) -> None:
    trainer = Trainer(setup := Setup(args.device, torch.float32, args.layers))
    trainer.train(1)
    updater: Any = trainer.updater
    tensors = {"model": trainer.model.state_dict(), "state": updater.state_dict()["optimizer"]["state"]}
    flat = [*tensors["model"].values(), *(x for state in tensors["state"].values() for x in state.values())]
    buffers = [each.to("cpu", copy=True) for each in flat]

    def torch_save(path: Path) -> None:
        with path.open("wb") as file:
            torch.save({"model": tensors["model"], "optimizer": updater.optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load(path: Path) -> None:
        saved = torch.load(path, map_location="cpu")
        twin.load_state_dict(saved["model"])
        twins_optimizer.load_state_dict(saved["optimizer"])

    twin = setup.workload().model
    twins_optimizer = torch.optim.AdamW(twin.parameters())
    with TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Of one process.
        works: dict[str, Callable[[], Any]] = {
            "background save": partial(updater.save, Path(name, "background"), background=True),
            "copy to new memory": lambda: [each.to("cpu", copy=True) for each in flat],
            "copy to old memory": lambda: [x.copy_(y) for x, y in zip(buffers, flat, strict=True)],
            "dcp.async_save": partial(dcp.async_save, tensors, checkpoint_id=Path(name, "dcp"), no_dist=True),
            "save": partial(updater.save, Path(name, "ours")),
            "load": partial(updater.load, Path(name, "ours")),
            "torch.save": partial(torch_save, Path(name, "torch")),
            "torch.load": partial(torch_load, Path(name, "torch")),
        }
        rounds = []
        for _ in range(ROUNDS + 1):  # Each save is to a new path.
            rounds.append({key: _seconds(work) for key, work in works.items()})
            shutil.rmtree(name)
            os.mkdir(name)
    pairs = [("background save", other) for other in list(works)[1:4]] + [
        ("save", "torch.save"),
        ("load", "torch.load"),
    ]

    def row(ours: str, theirs: str) -> list[str]:
        ratios = [each[ours] / each[theirs] for each in rounds[1:]]
        first, second = (f"{1e3 * median(each[key] for each in rounds[1:]):.0f}" for key in (ours, theirs))
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        return [ours, first, theirs, second, spread, f"{rounds[0][ours] / rounds[0][theirs]:.2f}"]

    table(
        f"How long each call blocks, the median of {ROUNDS} rounds after the first: {sum(setup.sizes()) / 1e6:.0f} "
        "million parameters in float32, AdamW",
        ["ours", "ms", "against", "ms", "ratio", "in the first round"],
        (row(*pair) for pair in pairs),
    )


def _seconds(work: Callable[[], Any]) -> float:
    """A write in the background ends before the next work starts."""
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    if hasattr(result, "result"):
        result.result()
    return seconds


def memory(args: Namespace) -> None:
    setups = [Setup(args.device, torch.bfloat16, args.layers, state_bits=bits) for bits in (32, 8)]
    sizes = setups[0].sizes()
    with TemporaryDirectory() as name:
        table(
            f"Peak bytes per parameter: {sum(sizes) / 1e6:.0f} million in bfloat16, AdamW. The largest tensor in "
            f"float32 is {4 * max(sizes) / sum(sizes):.2f}.",
            ["state_bits", "read_weights", "load anew", "training", "save", "load again", "background save"],
            ([x.state_bits, *in_fresh_process(partial(_peaks, x, Path(name)))] for x in setups),
        )
        table(
            "The same for one layer, in each of many background saves",
            ["first", "tenth", f"{SAVES}th"],
            [in_fresh_process(partial(_many_saves, Setup(args.device, torch.bfloat16, 1), Path(name)))],
        )


def _peaks(setup: Setup, folder: Path) -> list[str]:
    """The load comes first, while the C library has no freed memory to hide it in. Another process wrote its folder."""
    in_fresh_process(partial(_round_trip, setup, folder))
    peaks = [in_fresh_process(partial(_reading, setup, folder))]
    meter = Meter(setup, partial(_round_trip, folder=folder / "rehearsal"))
    trainer = Trainer(setup)
    load, save = partial(trainer.updater.load, folder), partial(trainer.updater.save, folder)
    for work in (load, trainer.train, save, load, partial(save, background=True)):
        _seconds(work)
        peaks.append(meter.bytes_per_parameter())
    return [f"{each:.2f}" for each in peaks]


def _reading(setup: Setup, folder: Path) -> float:
    meter = Meter(setup, partial(_round_trip, folder=folder / "rehearsal"))
    read_weights(folder)
    return meter.bytes_per_parameter()


def _many_saves(setup: Setup, folder: Path) -> list[str]:
    meter, peaks = Meter(setup, partial(_round_trip, folder=folder / "rehearsal")), []
    (trainer := Trainer(setup)).train(1)
    meter.peak()
    for _ in range(SAVES):
        _seconds(partial(trainer.updater.save, folder / "many", background=True, keep=1))
        peaks.append(meter.bytes_per_parameter())
    return [f"{peaks[at]:.2f}" for at in (0, 9, -1)]


def _round_trip(setup: Setup, folder: Path) -> None:
    trainer = Trainer(setup)
    trainer.train(1)
    trainer.updater.save(folder)
    trainer.updater.load(folder)


def planning() -> None:
    table(
        "Milliseconds for many tensors of 16 x 16 in one process, the least of 3 rounds",
        ["parameters", "a background save blocks", "save", "load"],
        ([count, *_many_tensors(count)] for count in (100, 1000)),
    )
    table(
        "The first rank's work for 400 sharded tensors, with imitated ranks",
        ["ranks", "planning, ms", "its peak, MiB", "the table of contents, ms"],
        ([count, *_many_ranks(count)] for count in (50, 500)),
    )


def _many_tensors(count: int) -> list[str]:
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(count)))
    updater = Updater(model, torch.optim.AdamW(model.parameters()))
    updater.apply(torch.stack([weight.square().mean() for weight in model.parameters()]).sum())
    with TemporaryDirectory() as name:
        works = partial(updater.save, name, background=True), partial(updater.save, name), partial(updater.load, name)
        return [f"{1e3 * min(_seconds(work) for _ in range(3)):.0f}" for work in works]


def _many_ranks(count: int) -> list[str]:
    def items(rank: int) -> list[WriteItem]:
        form: Any = 256, None, "torch.float32", [count, 64], [rank, 0], [1, 64]
        return [WriteItem(["model", str(at)], f"model.{at}", *form) for at in range(400)]

    def plan() -> Plan:
        return Plan(map(items, range(count)), 1, count)

    seconds = min(_seconds(plan) for _ in range(3))
    tracemalloc.start()
    made, peak = plan(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    places = [[(at, 1, 0) for at in range(400)]] * count
    listing = _seconds(lambda: sealed(Contents(4, "", made.entries(places))))
    return [f"{1e3 * seconds:.0f}", f"{peak / 2**20:.0f}", f"{1e3 * listing:.0f}"]


def faults() -> None:
    cases = [(ranks, background) for ranks in (1, 2) for background in (False, True)]
    kills = ((*case, mishaps.kill_saves(KILLS // len(cases), *case)) for case in cases)
    table(
        f"{KILLS} saves killed at random moments",
        ["ranks", "background", "the checkpoint before loads", "the new one", "neither"],
        ([*case, counts["old"], counts["new"], counts["neither"]] for *case, counts in kills),  # type: ignore[index]
    )
    flips = mishaps.flip_bits(FLIPS)
    table(
        f"{FLIPS} flipped bits",
        ["refused as damaged, with the file's name and nothing changed", "refused otherwise", "loaded"],
        [[flips["refused"], flips["other"], flips["loaded"]]],
    )
    table(
        "40 updates with dropout on 2 ranks, one of which gets a SIGTERM",
        ["seed", "the ranks stop after update", "ends bit for bit like the unbroken run"],
        ([seed, *mishaps.stop_and_resume(40, seed)] for seed in range(3)),
    )
