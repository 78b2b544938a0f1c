"""The parts of the benchmark that count bytes and operators, and so do not depend on the machine's load."""

import importlib.util
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from updaters import Average, UpdaterCudaWithScaler, UpdaterWithScaler

from . import accelerators, chart, memory, resident, workloads
from . import contenders as who
from .contenders import OURS
from .fresh import in_fresh_process
from .tables import table


def peak_memory(args: Namespace) -> None:
    rows = []
    for name in args.models:
        build = partial(workloads.vision, name, args.device, args.images)
        plain, ours = (memory.peak_bytes(build, make, args.device) / 2**20 for make in (who.plain, who.ours))
        rows.append([name, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.3f}"])
    table("Peak memory in tensors, MiB.", ["", "plain loop", OURS, "ratio"], rows)
    classes = UpdaterWithScaler, UpdaterCudaWithScaler
    rows = [[cls.__name__, *map(str, memory.growth(cls, args.device, args.steps))] for cls in classes]
    table(f"Growth from step {args.steps // 10} to {args.steps}, with logging.", ["", "tensors", "Python bytes"], rows)


def bytes_per_parameter(args: Namespace) -> None:
    if not resident.can_measure(args.device):
        print("\nBytes per parameter are measured only on Linux's CPU and on CUDA.")
        return
    half = resident.Setup(args.device, torch.bfloat16, args.layers)
    full = replace(half, dtype=torch.float32)
    weights = {
        "bfloat16 weights": half,
        "float16 weights": replace(half, dtype=torch.float16),
        "bfloat16 weights, accum_steps=2": replace(half, accum_steps=2),
        "float32 weights": full,
    }
    peaks = {}
    for name, setup in weights.items():
        cells = {
            'fuse="torch"': replace(setup, fuse="torch"),
            'fuse="kernels"': setup,
            "state_bits=8": replace(setup, state_bits=8),
        }
        peaks[name] = {label: in_fresh_process(partial(resident.training, cell)) for label, cell in cells.items()}
    plain = in_fresh_process(partial(resident.plain_loop, full))
    title = (
        f"Peak bytes per parameter, of {sum(half.sizes()) / 1e6:.0f} million. "
        f"A plain float32 loop, which holds 16, measures {plain:.2f}."
    )
    table(title, ["", *cells], [[name, *map("{:.2f}".format, each.values())] for name, each in peaks.items()])
    if args.memory_chart:
        chart.memory(peaks, args.memory_chart)


def checkpoints(args: Namespace) -> None:
    if not resident.can_measure(args.device):
        print("\nThe memory of checkpoints is measured only on Linux's CPU and on CUDA.")
        return
    setups = {bits: resident.Setup(args.device, torch.bfloat16, args.layers, state_bits=bits) for bits in (32, 8)}
    sizes = setups[32].sizes()
    count = sum(sizes)
    training: dict[int, float] = {}
    files: dict[int, float] = {}
    rows = []

    def add(action: str, peak: float, updater_bits: int, file_bits: int) -> None:
        parts = training[updater_bits], 4 * max(sizes) / count, files[file_bits]
        rows.append([action, *map("{:.2f}".format, (peak, sum(parts), *parts))])

    with TemporaryDirectory() as folder:
        paths = {bits: Path(folder, f"{bits}.pt") for bits in setups}
        for bits, setup in setups.items():
            training[bits], peak = in_fresh_process(partial(resident.saving, setup, paths[bits]))
            files[bits] = paths[bits].stat().st_size / count
            add(f"save {bits} bits", peak, bits, bits)
        for saved, path in paths.items():
            for bits, setup in setups.items():
                peaks = in_fresh_process(partial(resident.loading, setup, path))
                for when, peak in zip(("before", "after"), peaks, strict=True):
                    add(f"load {saved} bits into {bits}, {when} training", peak, bits, saved)
    header = ["", "peak", "limit", "training", "largest tensor", "checkpoint"]
    table("Bytes per parameter with bfloat16 weights. The limit is the sum of the last three columns.", header, rows)


def counts(args: Namespace) -> None:
    loops: dict[str, accelerators.Loop] = {
        "GradScaler recipe": accelerators.recipe_loop,
        "GradScaler recipe, fused": partial(accelerators.recipe_loop, fused=True),
        OURS: accelerators.our_loop,
        f"{OURS}, two averages": partial(accelerators.our_loop, averages=[Average(0.9), Average(sigma_rel=0.05)]),
    }
    found = accelerators.count_all(loops)
    if importlib.util.find_spec("triton"):
        loops = {f'{OURS}, fuse="kernels"': partial(accelerators.our_loop, fuse="kernels")}
        # Triton reads this variable when it is imported.
        found |= in_fresh_process(partial(accelerators.count_all, loops), TRITON_INTERPRET="1")
    else:
        print("\nTriton is not installed, so the kernels are not counted.")
    rows = [
        [name, few.stalls, followed.stalls, few.operators, many.operators, many.triton_launches]
        for name, (few, followed, many) in found.items()
    ]
    header = ["", "stalls", "stalls with logging, scheduler and EMA", "operators, 10 tensors", "operators, 100 tensors"]
    table("Per update of the CUDA path, counted over CPU tensors.", [*header, "of which Triton launches"], rows)


PARTS = bytes_per_parameter, checkpoints, peak_memory, counts
