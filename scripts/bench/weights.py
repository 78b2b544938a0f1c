"""The parts of the benchmark on precise weights and averages."""

from argparse import Namespace
from functools import partial

import torch
from torch import nn

from updaters import Average, Updater, UpdaterCuda

from . import contenders as who
from . import memory, resident, workloads
from .fresh import in_fresh_process
from .speed_parts import report
from .tables import table
from .timing import race

_STORAGES = {"float32": (torch.float32, 32), "bfloat16": (torch.bfloat16, 32), "bfloat16, 8 bits": (torch.bfloat16, 8)}


def forward_memory(args: Namespace) -> None:
    """What the updater keeps between updates is alive at the end of the forward pass, where a GPU's peak is."""

    def per_parameter(cls: type[Updater], dtype: torch.dtype, **fields: object) -> str:
        def train() -> Updater:
            model = nn.ParameterList(torch.ones(2**14, dtype=dtype) for _ in range(64))
            updater = cls(model, who.adamw(model.parameters(), False), clip_value=who.CLIP, **fields)  # type: ignore[arg-type]
            for _ in range(3 * updater.accum_steps):
                updater.apply(torch.stack([each.float().square().sum() for each in model]).sum())
            return updater

        return f"{memory.kept_bytes(train) / 2**20:.2f}"

    settings: dict[str, dict[str, object]] = {
        "bfloat16": {},
        "bfloat16, accum_steps=2": {"accum_steps": 2},
        "bfloat16, one average": {"averages": [Average(0.9)]},
        "bfloat16, two averages": {"averages": [Average(0.9), Average(0.99)]},
    }
    classes = {"UpdaterCuda": UpdaterCuda, **({"baseline": args.baseline.UpdaterCuda} if args.baseline else {})}
    rows = [
        [f"{name}, {label}", per_parameter(cls, torch.bfloat16, **fields)]
        for name, cls in classes.items()
        for label, fields in settings.items()
        if cls is UpdaterCuda or "averages" not in fields
    ]
    table("Bytes per parameter that are alive between updates, counted over CPU tensors.", ["", "bytes"], rows)


def averages(args: Namespace) -> None:
    one, fused = f"{who.OURS}, one average", "fused recipe and timm's EMA"
    makers: dict[str, who.Maker] = {
        fused: partial(who.recipe_with_ema, fused=True),
        f"{who.OURS}, ema=": partial(who.ours, ema=True),
        **({"baseline, ema=": partial(who.ours, ema=True, library=args.baseline)} if args.baseline else {}),
        one: partial(who.ours, averages=[Average(who.EMA_DECAY)]),
        f"{who.OURS}, two averages": partial(who.ours, averages=[Average(who.EMA_DECAY), Average(sigma_rel=0.05)]),
    }
    races = {name: race(workloads.vision_weights(name, args.device), makers, args.rounds) for name in args.models}
    report("Update phase with averages, ms.", races, dict.fromkeys(makers, fused))


def transfer_memory(args: Namespace) -> None:
    if not resident.can_measure(args.device):
        print("\nThe memory of an export is measured only on Linux's CPU and on CUDA.")
        return
    rows = []
    for name, (dtype, bits) in _STORAGES.items():
        setup = resident.Setup(args.device, dtype, args.layers, state_bits=bits)
        peaks, largest = in_fresh_process(partial(resident.transferring, setup)), 4 * max(setup.sizes())
        rows.append([name, *map("{:.2f}".format, (*peaks, peaks[0] + 4 + largest / sum(setup.sizes())))])
    title = "Peak bytes per parameter. The limit is that of training, the float32 dict and the largest tensor together."
    table(title, ["", "training", "export", "import", "limit"], rows)


def renormalised(args: Namespace) -> None:
    def unit_rows(_: str, weight: torch.Tensor) -> None:
        weight.copy_(nn.functional.normalize(weight.float()))

    def train(dtype: torch.dtype, bits: int, through: str | None) -> torch.Tensor:
        torch.manual_seed(0)
        start, drift = nn.functional.normalize(torch.randn(256, 256)), torch.randn(256, 256)
        model = nn.ParameterList([start.to(dtype, copy=True)])
        updater = Updater(model, torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0), state_bits=bits)
        updater.import_weights({"0": start})
        for _ in range(1000):
            updater.apply((model[0].float() * (drift + torch.randn(256, 256))).sum())
            if through == "edit_weights":
                updater.edit_weights(unit_rows)
            elif through == "the model":
                with torch.no_grad():
                    unit_rows("", model[0])
        return updater.export_weights()["0"]

    ways = {"not renormalised": None, "through edit_weights": "edit_weights", "through the model": "the model"}
    exact = {through: train(torch.float32, 32, through) for through in ways.values()}
    rows = [
        [name, *(f"{(train(*storage, x) - exact[x]).norm() / exact[x].norm():.2e}" for x in ways.values())]
        for name, storage in _STORAGES.items()
        if name != "float32"
    ]
    table("The relative error against float32 after 1,000 small steps, with rows of length 1.", ["", *ways], rows)


PARTS = forward_memory, averages, transfer_memory, renormalised
