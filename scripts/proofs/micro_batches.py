"""Weighted micro-batches of unequal length train a language model as one big batch does."""

import contextlib
import copy
import io
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune_lm as lm
from updaters import create_updater


def loss_curves(model: nn.Module, sequences: list[list[int]], updates: int, half: bool) -> dict[str, list[float]]:
    """Eight sequences per update: as one batch, and as four micro-batches with and without their weights."""

    def plain(parts: int) -> list[float]:
        own, losses = copy.deepcopy(model), []
        optimizer = torch.optim.AdamW(own.parameters(), lr=5e-5)
        for index, tokens in enumerate(lm.draw_batches(sequences, 8 // parts, updates * parts, seed=0), 1):
            loss = lm.token_loss(own, tokens)[0] / parts
            loss.backward()
            losses.append(loss.item())
            if index % parts == 0:
                nn.utils.clip_grad_norm_(own.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return [sum(losses[start : start + parts]) for start in range(0, len(losses), parts)]

    def ours(dtype: torch.dtype) -> list[float]:
        own = copy.deepcopy(model).to(dtype)
        updater = create_updater(own, torch.optim.AdamW(own.parameters(), lr=5e-5), clip_value=1.0, accum_steps=4)
        with contextlib.redirect_stdout(io.StringIO()):
            return lm.finetune(updater, lm.draw_batches(sequences, 2, updates * 4, seed=0))

    model.eval()  # Dropout would draw other masks for other batch shapes.
    curves = {
        "plain loop, one big batch": plain(1),
        "updaters, accum_steps=4": ours(torch.float32),
        "plain loop, loss / 4": plain(4),
    }
    if half:
        curves["updaters, accum_steps=4, bfloat16 weights"] = ours(torch.bfloat16)
    return curves


def run(updates: int, half: bool, chart: Path | None) -> None:
    sequences = lm.read_sequences(None, AutoTokenizer.from_pretrained(lm.MODEL), longest=64)
    curves = loss_curves(AutoModelForCausalLM.from_pretrained(lm.MODEL), sequences, updates, half)
    figure, reference = Figure(figsize=(8, 3.5), layout="constrained"), next(iter(curves.values()))
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ("k-", "o", ":", "x"), strict=False):
        gap = max(abs(one - other) for one, other in zip(curve, reference, strict=True))
        print(f"{name}: loss {curve[0]:.4f} to {curve[-1]:.4f}, largest gap to one big batch {gap:.1e}")
        axes.plot(range(1, len(curve) + 1), curve, style, label=name)
    axes.set(xlabel="update", ylabel="loss per token")
    axes.legend()
    if chart:
        figure.savefig(chart, dpi=90)
