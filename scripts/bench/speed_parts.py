"""The parts of the benchmark that measure time. Each prints its tables."""

from argparse import Namespace
from functools import partial
from statistics import geometric_mean, mean, median

import torch

from updaters._kernels import native

from . import accelerators, chart, memory, phases, workloads
from . import contenders as who
from .contenders import FLOOR, OURS, OURS_UNSCALED
from .tables import table
from .timing import Times, race, spread

Makers = dict[str, who.Maker]
Races = dict[str, dict[str, Times]]

WATCH_EVERY = 100


def ratio(races: Races, name: str, other: str, part: str = "update") -> str:
    """The geometric mean, over the workloads, of the ratio of two contenders' medians."""
    ratios = [median(getattr(each[name], part)) / median(getattr(each[other], part)) for each in races.values()]
    return f"{geometric_mean(ratios):.2f}"


def report(title: str, races: Races, rivals: dict[str, str], part: str = "update") -> None:
    """`rivals` gives, for each contender, the one that its time is divided by."""
    rows = [
        [name, *(spread(getattr(each[name], part)) for each in races.values()), ratio(races, name, rival, part), rival]
        for name, rival in rivals.items()
    ]
    table(title, ["", *races, "ratio", "to"], rows)


def our_versions(args: Namespace, name: str = OURS, scaler: bool = True, ema: bool = False) -> Makers:
    """The updater as it comes, on torch's fused step, and as it is in the checkout that `--baseline` names."""
    ours = partial(who.ours, scaler=scaler, ema=ema)
    makers: Makers = {name: ours, f'{name}, fuse="torch"': partial(ours, fuse="torch")}
    if args.baseline:
        makers[name.replace(OURS, "baseline")] = partial(ours, library=args.baseline)
    return makers


def models(args: Namespace) -> None:
    scaled: Makers = {FLOOR: who.floor, **our_versions(args), **who.WITH_SCALER}
    unscaled: Makers = {OURS_UNSCALED: who.ours_unscaled, **who.WITHOUT_SCALER}
    build = partial(workloads.vision, device=args.device, images=args.images)
    races = {name: race(build(name), scaled | unscaled, args.rounds) for name in args.models}
    rivals = dict.fromkeys(scaled, OURS) | dict.fromkeys(unscaled, OURS_UNSCALED)
    rivals |= dict.fromkeys((FLOOR, OURS, OURS_UNSCALED), FLOOR)
    report("Update phase, ms. Accelerate and Fabric have no scaler on the CPU, and run without one.", races, rivals)
    report("Whole step, ms.", races, rivals, "whole")
    if args.chart:
        chart.update_phase(races, args.chart)


def ema(args: Namespace) -> None:
    makers = our_versions(args, ema=True) | who.both_kernels({"GradScaler recipe": who.recipe_with_ema})
    races = {name: race(workloads.vision_weights(name, args.device), makers, args.rounds) for name in args.models}
    report("Update phase with timm's EMA, ms.", races, dict.fromkeys(makers, OURS))


def bfloat16(args: Namespace) -> None:
    makers = our_versions(args, scaler=False) | who.both_kernels({"hand-written masters": who.master_loop})
    build = partial(workloads.vision_weights, device=args.device, dtype=torch.bfloat16)
    races = {name: race(build(name), makers, args.rounds) for name in args.models}
    report("Update phase with bfloat16 weights, ms.", races, dict.fromkeys(makers, OURS))


def eight_bit(args: Namespace) -> None:
    name, ours = f"{OURS}, state_bits=8", partial(who.ours_unscaled, state_bits=8)
    makers: Makers = {FLOOR: who.floor, OURS: who.ours_unscaled, name: ours}
    build = partial(workloads.vision_weights, device=args.device)
    races = {model: race(build(model), makers, args.rounds, exact=False) for model in args.models}
    report("Update phase with 8-bit state, ms.", races, dict.fromkeys(makers, FLOOR))


def eight_bit_peers(args: Namespace) -> None:
    """On tensors of one size, since torchao compiles for each."""
    name, ours = f"{OURS}, state_bits=8", partial(who.ours_unscaled, state_bits=8)
    makers: Makers = {FLOOR: who.floor, name: ours, **who.EIGHT_BIT_PEERS}
    races = {"24 x 1048576": race(workloads.bare_tensors(24, 2**20, args.device), makers, args.rounds, exact=False)}
    rivals = {FLOOR: FLOOR, name: FLOOR} | dict.fromkeys(who.EIGHT_BIT_PEERS, name)
    report("Update phase beside other 8-bit optimizers, ms.", races, rivals)


def health(args: Namespace) -> None:
    """A median would leave the watched updates out, so this takes means over whole cycles."""
    logged = partial(who.ours, log=True)
    makers: Makers = {
        "watch_every=None": logged,
        "watch_every=None, again": logged,
        f"watch_every={WATCH_EVERY}": partial(logged, watch_every=WATCH_EVERY),
    }
    rounds = WATCH_EVERY * args.cycles
    races = {name: race(workloads.vision_weights(name, args.device), makers, rounds) for name in args.models}
    means = {name: [mean(each[name].update) for each in races.values()] for name in makers}
    off = geometric_mean(means["watch_every=None"])
    rows = [
        [name, *(f"{seconds * 1e3:.2f}" for seconds in each), f"{geometric_mean(each) / off:.3f}"]
        for name, each in means.items()
    ]
    title = f"Mean update phase over {rounds} updates that read metrics(), ms. The second row shows the noise."
    table(title, ["", *races, "ratio"], rows)

    shares = [phases.health_share(workloads.vision_weights(name, args.device), rounds) for name in args.models]
    cells = [f"{share:.1%}" for share in shares]
    table("The share of the update phase in the report's and the warnings' code.", ["", *races], [["share", *cells]])

    makers = {"watch_every=None": logged, "watch_every=1": partial(logged, watch_every=1)}
    races = {name: race(workloads.vision_weights(name, args.device), makers, args.rounds) for name in args.models}
    report("Update phase of a watched update, ms.", races, dict.fromkeys(makers, "watch_every=None"))


def profile(args: Namespace) -> None:
    times = {}
    for name in args.models:
        full, half = (workloads.vision_weights(name, args.device, each) for each in (torch.float32, torch.bfloat16))
        times[name] = phases.milliseconds(full, who.ours, args.rounds)
        times[f"{name}, bfloat16"] = phases.milliseconds(half, who.ours_unscaled, args.rounds)
    names = list(dict.fromkeys(phase for each in times.values() for phase in each))
    rows = [[label, *(f"{each.get(phase, 0):.1f}" for phase in names)] for label, each in times.items()]
    table("The updater's phases under torch.profiler, ms.", ["", *names], rows)
    if args.device.type == "cpu" and native.load():
        cases: dict[str, tuple[torch.dtype, who.Maker]] = {
            "float32": (torch.float32, who.ours),
            "with the EMA": (torch.float32, partial(who.ours, ema=True)),
            "bfloat16": (torch.bfloat16, who.ours_unscaled),
        }
        rows = []
        for label, (dtype, make) in cases.items():
            loads = (workloads.vision_weights(name, args.device, dtype) for name in args.models)
            rows.append([label, *(f"{phases.kernel_share(each, make, args.rounds):.0%}" for each in loads)])
        table("The share of the update phase in the two C passes.", ["", *args.models], rows)


def tiny(args: Namespace) -> None:
    unscaled = our_versions(args, OURS_UNSCALED, scaler=False) | who.both_kernels({"plain loop": who.plain})
    unscaled |= who.WITHOUT_SCALER
    scaled = our_versions(args) | who.both_kernels({"GradScaler recipe": who.recipe})
    races = {"tiny MLP": race(workloads.tiny_mlp(args.device), unscaled | scaled, args.rounds * 100)}
    report("Whole step, ms.", races, dict.fromkeys(unscaled, OURS_UNSCALED) | dict.fromkeys(scaled, OURS), "whole")


def scaling(args: Namespace) -> None:
    makers: Makers = {FLOOR: who.floor, OURS: who.ours}
    rows = []
    for shapes in ([(100, 1024), (1000, 1024), (10_000, 1024)], [(100, 25_000), (100, 250_000)]):
        last = None
        for count, size in shapes:
            build = partial(workloads.bare_tensors, count, size, args.device)
            figures = [median(each.update) * 1e3 for each in race(build(), makers, args.rounds).values()]
            figures += [memory.peak_bytes(build, make, args.device) / 2**20 for make in makers.values()]
            growths = [f" (x{new / old:.1f})" for new, old in zip(figures, last, strict=True)] if last else [""] * 4
            rows.append([f"{count} x {size}", *map("{:.1f}{}".format, figures, growths)])
            last = figures
    header = ["tensors x elements", *(f"{name}, {unit}" for unit in ("ms", "MiB") for name in makers)]
    table("Update phase and peak memory, with the growth from the row above.", header, rows)


def xla(args: Namespace) -> None:
    rows = [[name, *rest, spread(times)] for name, (*rest, times) in accelerators.xla_steps(args.rounds * 4).items()]
    table("XLA.", ["", "executions per step", "compiles in 5 steps", "later compiles", "ms per step"], rows)


PARTS = models, ema, bfloat16, eight_bit, eight_bit_peers, health, profile, tiny, scaling
