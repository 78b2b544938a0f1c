"""The parts of the benchmark that run on several ranks."""

import statistics
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from . import link, planned, resident, sharded
from .on_ranks import can_start, on_ranks
from .sharded import Way
from .tables import table
from .timing import spread
from .workloads import Workload, tiny_mlp

SHARDED = Way(shard_state=True)
GROUP, OWNERS = Way(wraps=False), Way(shard_state=True, wraps=False)
WAYS = {
    "DDP": Way(),
    "DDP, shard_state": SHARDED,
    "FSDP2": Way(fsdp=True),
    "process_group": GROUP,
    "process_group, shard_state": OWNERS,
}


def sharded_memory(args: Namespace) -> None:
    if not resident.can_measure(args.device):
        return
    setup, rows = resident.Setup(args.device, torch.bfloat16, args.layers), []
    for name, count, way in (
        ("AdamW, DDP", 4, Way()),
        ("AdamW, DDP, shard_state", 4, SHARDED),
        ("AdamW, DDP, shard_state, 8 bits", 4, replace(SHARDED, state_bits=8)),
        ("AdamW, process_group", 4, GROUP),
        ("AdamW, process_group, shard_state", 2, OWNERS),
        ("AdamW, process_group, shard_state", 4, OWNERS),
        ("AdamW, process_group, shard_state, accum_steps=4", 4, replace(OWNERS, accum_steps=4)),
        ("AdamW, process_group, shard_state, 8 bits", 4, replace(OWNERS, state_bits=8)),
        ("AdamW, process_group, shard_state, 8 bits, accum_steps=4", 4, replace(OWNERS, state_bits=8, accum_steps=4)),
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


def slow_link(args: Namespace) -> None:
    if not link.can_measure(args.device):
        return
    with link.preloaded():
        times = on_ranks(partial(link.step_times, WAYS, 2 * args.layers, args.rounds), 2, args.device)[0]
    medians = {name: statistics.median(each) for name, each in times.items()}
    rows = [
        [x, f"{y:.2f}", f"{min(times[x]):.2f} to {max(times[x]):.2f}", f"{y / medians['DDP']:.2f}"]
        for x, y in medians.items()
    ]
    title = f"A step on 2 ranks that each send 1 Gbit/s, with {2 * args.layers} sleeping bfloat16 layers of 2 million."
    table(title, ["", "seconds", "range", "over DDP's"], rows)


def collectives(args: Namespace) -> None:
    if not link.can_measure(args.device):
        return
    setup, counts = resident.Setup(args.device, torch.bfloat16, max(args.layers // 6, 1)), (2, 4, 8)
    with link.preloaded():
        found = [on_ranks(partial(link.on_the_wire, setup, WAYS), count, args.device)[0] for count in counts]
    rows = [[name, *(f"{each[name][1]:.2f} in {each[name][0]}" for each in found)] for name in WAYS]
    title = (
        f"An update of {sum(setup.sizes()) / 1e6:.0f} million parameters: the bytes on the wire, in models * (N - 1)"
    )
    table(f"{title}, and in how many collectives.", ["", *(f"{count} ranks" for count in counts)], rows)


def host_on_ranks(args: Namespace) -> None:
    if not can_start(2, args.device):
        return
    ways = {"one rank alone": Way(wraps=False, alone=True), **{x: WAYS[x] for x in WAYS if x != "FSDP2"}}
    times = on_ranks(partial(sharded.host_times, args.device, ways, 7 * args.rounds), 2, args.device)[0]
    rows = [[x, spread(times[x]), f"{statistics.median(times[x]) / statistics.median(times['DDP']):.2f}"] for x in ways]
    table("The host's time in apply, for 300 tiny tensors on 2 ranks.", ["", "ms", "over DDP's"], rows)


def large_models(args: Namespace) -> None:
    rows = []
    for name, shapes in planned.MODELS.items():
        for count in (8, 64):
            plans = {
                "DDP, or process_group": planned.ddp(shapes.weights(), count),
                "process_group, shard_state": planned.owners(shapes.weights(), count),
                "FSDP2": planned.fsdp(shapes, count),
            }
            rows += [[name, count, x, *(f"{y / 1e9:.1f}" for y in plan[:3]), plan[3]] for x, plan in plans.items()]
    header = ["", "GPUs", "", "memory, GB", "sent by a rank, GB", "on the busiest links, GB", "collectives"]
    table("Worked out, and not measured: an update of bfloat16 weights with AdamW.", header, rows)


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


PARTS = sharded_memory, sharded_speed, slow_link, collectives, host_on_ranks, large_models, replica_check
