"""A short training run whose gradients are exact in every precision, and its result in float64.

The loss is linear in the model's outputs, and the data are small integers times a power of two. So TF32,
bfloat16 and float16 all hold every product and sum of the backward pass, in any order. What error is left
comes from the update, and one tight tolerance serves every device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR

# Gradients are multiples of this. It is below float16's smallest number, so without a loss scale they vanish.
UNIT = 2.0**-26
ACCUM_STEPS = 4
CLIP = 1000 * UNIT
INIT_SCALE, GROWTH_INTERVAL = 2.0**16, 3

# A window has more rows than a matrix has columns. Muon would magnify the rounding of gradients with a low rank.
_ROWS, _INPUTS = 32, 67
_LARGE, _SMALL = 131, 5  # The first is large enough for 8-bit state. No size is a multiple of a kernel's block.
_MOST_LARGE = 8


def _adamw(tensors: list[nn.Parameter]) -> Optimizer:
    """Its eps is as large as the gradients, so its step shows a gradient of the wrong size."""
    return torch.optim.AdamW(tensors, lr=0.02, eps=2 * UNIT, weight_decay=0.5)


def _sgd(tensors: list[nn.Parameter]) -> Optimizer:
    return torch.optim.SGD(tensors, lr=0.001 / UNIT, momentum=0.9, weight_decay=8 * UNIT)


def _muon_beside_adamw(tensors: list[nn.Parameter]) -> list[Optimizer]:
    muon = torch.optim.Muon([each for each in tensors if each.dim() == 2], lr=0.1, momentum=0.8, eps=UNIT)
    return [muon, _adamw([each for each in tensors if each.dim() != 2])]


OPTIMIZERS: dict[str, Callable[[list[nn.Parameter]], list[Optimizer]]] = {
    "AdamW": lambda tensors: [_adamw(tensors)],
    "SGD": lambda tensors: [_sgd(tensors)],
    "Muon": _muon_beside_adamw,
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


def _outputs(ranks: int) -> list[int]:
    """A large matrix for each rank of one machine, so that with `shard_state` each has one to step and to send."""
    return [_LARGE] * min(ranks, _MOST_LARGE) + [_SMALL]


class Model(nn.Module):
    def __init__(self, ranks: int = 1) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(_INPUTS, outputs) for outputs in _outputs(ranks))
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.copy_(torch.randint(-64, 65, parameter.shape, generator=generator) / 512)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([head(inputs) for head in self.heads], dim=1)


def make_schedulers(optimizers: list[Optimizer]) -> list[ExponentialLR]:
    return [ExponentialLR(each, gamma=0.9) for each in optimizers]


def micro_batches(index: int, rank: int, ranks: int) -> list[tuple[Tensor, Tensor]]:
    """A rank's share of a window: inputs, and the slopes of the loss `(model(inputs) * slopes).sum()`."""
    window, generator = WINDOWS[index], torch.Generator().manual_seed(1 + index + rank * len(WINDOWS))
    inputs, slopes = (
        torch.randint(-2, 3, (window.length, _ROWS, columns), generator=generator).float()
        for columns in (_INPUTS, sum(_outputs(ranks)))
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


@cache
def float64_loop(optimizer_name: str, ranks: int, scales: bool) -> Trace:
    """The run on the CPU, with nothing but torch, over the batches of all ranks."""
    model, trace = Model(ranks).double(), Trace()
    optimizers = OPTIMIZERS[optimizer_name](list(model.parameters()))
    schedulers = make_schedulers(optimizers)
    scale, finite_streak = INIT_SCALE, 0
    for index in range(len(WINDOWS)):
        batches = [batch for rank in range(ranks) for batch in micro_batches(index, rank, ranks)]
        inputs, slopes = map(torch.cat, zip(*batches, strict=True))
        model.zero_grad()
        ((model(inputs.double()) * slopes).sum() / len(batches)).backward()
        # Not `clip_grad_norm_`, which importing torch_xla replaces.
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
        trace.skipped.append(not norm.isfinite())
        trace.norms.append(norm.item())
        trace.scales.append(scale if scales else 1.0)
        if norm.isfinite():
            nn.utils.clip_grads_with_norm_(model.parameters(), CLIP, norm)
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                scheduler.step()
            finite_streak += 1
            scale *= 2 if finite_streak % GROWTH_INTERVAL == 0 else 1
        else:
            scale, finite_streak = scale / 2, 0
    trace.weights = dict(model.state_dict())
    return trace
