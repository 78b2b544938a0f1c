"""A short training run whose gradients are exact in every precision, and its result in float64.

The loss is linear in the model's outputs, and the data are small integers times a power of two. So TF32,
bfloat16 and float16 all hold every product and sum of the backward pass, in any order. What error is left
comes from the update, and one tight tolerance serves every device.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR

# Gradients are multiples of this. It is below float16's smallest number, so without a loss scale they vanish.
UNIT = 2.0**-26
ACCUM_STEPS = 4
CLIP = 500 * UNIT
INIT_SCALE, GROWTH_INTERVAL = 2.0**16, 3

_ROWS, _INPUTS = 8, 67
_OUTPUTS = (131, 5)  # One weight is large enough for 8-bit state. No size is a multiple of a kernel's block.

MakeOptimizer = Callable[[Iterable[Tensor]], Optimizer]
# AdamW's eps is as large as the gradients, so its step shows a gradient of the wrong size.
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "AdamW": lambda tensors: torch.optim.AdamW(tensors, lr=0.02, eps=UNIT, weight_decay=0.5),
    "SGD": lambda tensors: torch.optim.SGD(tensors, lr=0.002 / UNIT, momentum=0.9, weight_decay=4 * UNIT),
}


@dataclass(frozen=True)
class Window:
    size: float = 1.0
    """A factor on the gradients. Those of 8 are clipped."""
    length: int = ACCUM_STEPS
    overflows: bool = False


BEFORE_RESUME = [Window(), Window(8.0), Window(overflows=True), Window(), Window(2.0, length=3)]
AFTER_RESUME = [Window(8.0), Window(), Window()]
WINDOWS = BEFORE_RESUME + AFTER_RESUME


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(_INPUTS, outputs) for outputs in _OUTPUTS)
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.copy_(torch.randint(-64, 65, parameter.shape, generator=generator) / 512)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([head(inputs) for head in self.heads], dim=1)


def make_scheduler(optimizer: Optimizer) -> ExponentialLR:
    return ExponentialLR(optimizer, gamma=0.9)


def micro_batches(index: int, rank: int) -> list[tuple[Tensor, Tensor]]:
    """A rank's share of a window: inputs, and the slopes of the loss `(model(inputs) * slopes).sum()`."""
    window, generator = WINDOWS[index], torch.Generator().manual_seed(1 + index + rank * len(WINDOWS))
    inputs, slopes = (
        torch.randint(-2, 3, (window.length, _ROWS, columns), generator=generator).float()
        for columns in (_INPUTS, sum(_OUTPUTS))
    )
    if window.overflows and rank == 0:  # One output of one micro-batch, on one rank.
        slopes[1, 0, 0] = math.inf
    return list(zip(inputs, slopes * window.size * UNIT, strict=True))


@dataclass
class Trace:
    """What a run did in each window, and the weights that it ended with."""

    skipped: list[bool] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)


def float64_loop(make_optimizer: MakeOptimizer, ranks: int, scales: bool) -> Trace:
    """The run on the CPU, with nothing but torch, over the batches of all ranks."""
    model, trace = Model().double(), Trace()
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler(optimizer)
    scale, finite_streak = INIT_SCALE, 0
    for index in range(len(WINDOWS)):
        batches = [batch for rank in range(ranks) for batch in micro_batches(index, rank)]
        optimizer.zero_grad()
        for inputs, slopes in batches:
            ((model(inputs.double()) * slopes).sum() / len(batches)).backward()
        # Not `clip_grad_norm_`, which importing torch_xla replaces.
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
        trace.skipped.append(not norm.isfinite())
        trace.norms.append(norm.item())
        trace.scales.append(scale if scales else 1.0)
        if norm.isfinite():
            nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, norm)
            optimizer.step()
            scheduler.step()
            finite_streak += 1
            scale *= 2 if finite_streak % GROWTH_INTERVAL == 0 else 1
        else:
            scale, finite_streak = scale / 2, 0
    trace.weights = dict(model.state_dict())
    return trace
