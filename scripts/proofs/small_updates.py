"""Updates that are each too small to move a bfloat16 weight still add up."""

import torch
from torch import Tensor, nn

from bench.tables import table

from .arms import ARMS, Arm, plain_loop


def distance(arm: Arm, dtype: torch.dtype, lr: float, updates: int = 1000, size: int = 2**16) -> float:
    """How far the model's own weights have fallen, on average.

    They lie between 1 and 2, where bfloat16's numbers are 0.0078 apart. Each has its own pull, under noise, so that
    they end at all places between two such numbers, and the last rounding averages out.
    """
    torch.manual_seed(0)
    start, pulls = (1.5 + torch.rand(size) / 2).bfloat16().float(), torch.rand(size)
    model = nn.ParameterList([start.to(dtype, copy=True)])
    update = arm(model, [torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0)])
    for _ in range(updates):
        gradient: Tensor = (pulls + torch.randn(size)).bfloat16().float()
        update(model[0].float() @ gradient)
    return (start - model[0].float()).mean().item()


def run() -> None:
    # At the second rate, an update is also smaller than the last place of the 8 extra bits.
    rates = 1e-4, 2e-5
    exact = {lr: distance(plain_loop, torch.float32, lr) for lr in rates}
    rows = [["float32 AdamW", *(f"{each:.5f}" for each in exact.values())]]
    for name, arm in ARMS.items():
        moved = {lr: distance(arm, torch.bfloat16, lr) for lr in rates}
        rows.append([name, *(f"{moved[lr]:.5f} ({moved[lr] / exact[lr] - 1:+.2%})" for lr in rates)])
    table("The mean distance after 1,000 updates, and its gap to float32's.", ["", *(f"lr {lr}" for lr in rates)], rows)
