"""The GPT recipe's loss falls with our Muon step as it does with torch's."""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch.optim.lr_scheduler import LambdaLR

from bench.tables import table
from updaters import create_updater

sys.path.append(str(Path(__file__).parents[2] / "recipes"))
import pretrain_gpt as recipe

STEPS: dict[str, dict[str, Any]] = {"torch's step": {"fuse": False}, "ours": {}, "ours, 8 bits": {"state_bits": 8}}


def loss_curve(config: recipe.Config, **fields: Any) -> list[float]:
    """The recipe's model, optimizers, schedule and batches, on Python's own help texts."""
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    torch.manual_seed(config.seed)
    model = recipe.GPT(recipe.CONTEXT, recipe.WIDTH).bfloat16()
    optimizers = recipe.build_optimizers(model)
    schedulers = [LambdaLR(each, lambda update: recipe.lr_factor(update, config.steps)) for each in optimizers]
    updater = create_updater(model, optimizers, clip_value=1.0, scheduler=schedulers, **fields)
    batches = (recipe.global_batch(text, step, config) for step in range(1, config.steps + 1))
    return [updater.apply(recipe.loss_of(model, rows)).metrics()["loss"] for rows in batches]


def run(updates: int, chart: Path | None) -> None:
    curves = {name: loss_curve(recipe.Config(steps=updates), **fields) for name, fields in STEPS.items()}
    spans = [range(start, min(start + 10, updates)) for start in range(0, updates, 10)]
    rows = [[f"{x.start + 1} to {x.stop}", *(f"{mean(y[at] for at in x):.4f}" for y in curves.values())] for x in spans]
    gaps = (max(abs(a - b) for a, b in zip(each, curves["torch's step"], strict=True)) for each in curves.values())
    table("The mean training loss.", ["updates", *curves], [*rows, ["largest gap", *(f"{x:.4f}" for x in gaps)]])
    if chart:
        figure = Figure(figsize=(8, 3.5), layout="constrained")
        axes = figure.subplots()
        for (name, curve), style in zip(curves.items(), ("k-", "o", "x"), strict=True):
            axes.plot(range(1, updates + 1), curve, style, label=name, fillstyle="none")
        axes.set(xlabel="update", ylabel="loss per byte")
        axes.legend()
        figure.savefig(chart, dpi=90)
