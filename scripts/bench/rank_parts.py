"""The parts of the benchmark that run on several ranks."""

import statistics
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from . import resident, sharded
from .on_ranks import can_start, on_ranks
from .sharded import Way
from .tables import table
from .timing import spread
from .workloads import Workload, tiny_mlp

SHARDED = Way(shard_state=True)


def sharded_memory(args: Namespace) -> None:
    if not resident.can_measure(args.device):
        return
    setup, rows = resident.Setup(args.device, torch.bfloat16, args.layers), []
    for name, count, way in (
        ("AdamW, DDP", 4, Way()),
        ("AdamW, DDP, shard_state", 2, SHARDED),
        ("AdamW, DDP, shard_state", 4, SHARDED),
        ("AdamW, process_group, shard_state", 4, replace(SHARDED, wraps=False)),
        ("AdamW, DDP, shard_state, 8 bits", 4, replace(SHARDED, state_bits=8)),
        ("AdamW, process_group, shard_state, 8 bits", 4, replace(SHARDED, state_bits=8, wraps=False)),
        ("Muon", 1, Way(muon=True, wraps=False)),
        ("Muon, 8 bits", 1, Way(muon=True, state_bits=8, wraps=False)),
        ("Muon, process_group, shard_state, 8 bits", 4, Way(True, 8, muon=True, wraps=False)),
    ):
        if can_start(count, args.device):
            peaks = on_ranks(partial(sharded.peaks, setup, way), count, args.device)
            rows.append([name, count, *(f"{max(each):.2f}" for each in zip(*peaks, strict=True))])
    title = f"Peak bytes per parameter on the fullest rank, of {sum(setup.sizes()) / 1e6:.0f} million in bfloat16."
    table(title, ["", "ranks", "tensors", "resident"], rows)


def sharded_speed(args: Namespace) -> None:
    """Each rank holds all contenders at once, so the model is smaller. A wide one takes Muon minutes on a CPU."""
    setup = resident.Setup(args.device, torch.float32, max(args.layers // 3, 1))
    races = {
        "AdamW": {"shard_state": SHARDED, "ZeroRedundancyOptimizer, fused": Way(zero=True), "unsharded": Way()},
        "Muon": {"shard_state": replace(SHARDED, muon=True), "unsharded": Way(muon=True)},
        "Muon, 8 bits": {"shard_state": Way(True, 8, muon=True), "unsharded": Way(False, 8, muon=True)},
    }
    rows = []
    for count in filter(partial(can_start, device=args.device), (2, 4)):
        for optimizer, ways in races.items():
            model = setup if optimizer == "AdamW" else replace(setup, width=args.muon_width)
            times = on_ranks(partial(sharded.update_times, model, ways, args.rounds), count, args.device)[0]
            ours = statistics.median(times["shard_state"])
            name = f"{optimizer}, {sum(model.sizes()) / 1e6:.0f} million"
            rows += [[name, count, x, spread(times[x]), f"{ours / statistics.median(times[x]):.2f}"] for x in ways]
    table("The update phase under DDP, with float32 weights.", ["", "ranks", "", "ms", "shard_state over this"], rows)


def collectives(args: Namespace) -> None:
    rows = []
    for count in filter(partial(can_start, device=args.device), (2, 4)):
        for layers, width in ((2, 640), (32, 160), (args.layers, 768)):
            setup = resident.Setup(args.device, torch.bfloat16, layers, width)
            calls, ratio = on_ranks(partial(sharded.traffic, setup, SHARDED), count, args.device)[0]
            rows.append([count, f"{sum(setup.sizes()) / 1e6:.0f}", len(setup.sizes()), calls, f"{ratio:.4f}"])
    header = ["ranks", "million parameters", "tensors", "calls", "bytes over the weights'"]
    table("The collectives of an update with shard_state, beyond the gradients' average.", header, rows)


def replica_check(args: Namespace) -> None:
    if not can_start(2, args.device):
        return
    large, rows = resident.Setup(args.device, torch.float32, max(args.layers // 3, 1)), []
    models: dict[str, Callable[[], Workload]] = {
        "a float32 transformer": large.workload,
        "the same in bfloat16": replace(large, dtype=torch.bfloat16).workload,
        "300 tiny tensors": partial(tiny_mlp, args.device, 149),
    }
    for name, build in models.items():
        for way in (Way(), SHARDED):
            check, update = on_ranks(partial(sharded.replica_check, build, way, args.rounds), 2, args.device)[0]
            rows.append([name, way.shard_state, f"{check * 1e3:.2f}", f"{update * 1e3:.2f}", f"{check / update:.2f}%"])
    table("The replica check on 2 ranks.", ["", "shard_state", "check, ms", "update, ms", "on average"], rows)
    stalls = on_ranks(partial(sharded.stalls, SHARDED), 2, torch.device("cpu"))
    print(f"\nStalls of UpdaterCuda with shard_state in updates 2 to 101, on each rank: {stalls}")


PARTS = sharded_memory, sharded_speed, collectives, replica_check
