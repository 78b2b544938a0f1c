"""Interleaved timing of contenders that were first shown to do the same work."""

import copy
import gc
import random
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .contenders import FLOOR, Contender, Maker
from .workloads import Workload


@dataclass
class Times:
    """Seconds, one for each round."""

    update: list[float] = field(default_factory=list)
    whole: list[float] = field(default_factory=list)


def spread(seconds: list[float]) -> str:
    """The median in milliseconds, and half the interquartile range."""
    low, middle, high = statistics.quantiles(seconds, n=4)
    return f"{middle * 1e3:.3g} ±{50 * (high - low) / middle:.0f}%" if middle < 1 else f"{middle * 1e3:.0f}"


def now(device: torch.device) -> float:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    return time.perf_counter()


@contextmanager
def backward_clock(device: torch.device) -> Iterator[list[float]]:
    """Times each `torch.autograd.backward`, wherever a contender calls it."""
    original, spans = torch.autograd.backward, []

    def timed(*args: Any, **kwargs: Any) -> None:
        start = now(device)
        original(*args, **kwargs)
        spans.append(now(device) - start)

    torch.autograd.backward = timed
    try:
        yield spans
    finally:
        torch.autograd.backward = original


def race(workload: Workload, makers: dict[str, Maker], rounds: int, exact: bool = True) -> dict[str, Times]:
    """In each round, every contender takes one step on its own copy of the model, in a new order."""
    device = next(workload.model.parameters()).device
    models = {name: copy.deepcopy(workload.model) for name in makers}
    contenders = {name: make(models[name]) for name, make in makers.items()}
    for _ in range(2):
        for name, contender in contenders.items():
            contender.update(workload.loss(models[name]))
    check_agreement(workload.model, {name: each for name, each in contenders.items() if name != FLOOR}, exact)

    times, order, chance = {name: Times() for name in makers}, list(makers), random.Random(0)
    gc.collect()
    gc.freeze()  # A collection would otherwise scan all the contenders' objects on one's clock.
    with backward_clock(device) as backwards:
        for _ in range(rounds):
            chance.shuffle(order)
            for name in order:
                start = now(device)
                loss = workload.loss(models[name])
                middle = now(device)
                contenders[name].update(loss)
                end = now(device)
                times[name].update.append(end - middle - backwards.pop())
                times[name].whole.append(end - start)
    gc.unfreeze()
    return times


def check_agreement(initial: nn.Module, contenders: dict[str, Contender], exact: bool) -> None:
    """Compare how far the weights and any EMA moved. Adam hides a wrong clip or scale from that, so its moments too.

    8-bit moments are not `exact`, and each library stores them in its own way, so they are left out.
    """

    def moved(tensors: Iterable[Tensor]) -> Tensor:
        pairs = zip(tensors, initial.parameters(), strict=True)
        return nn.utils.parameters_to_vector(after.detach().float() - before.detach() for after, before in pairs)

    def figures(contender: Contender) -> dict[str, Tensor]:
        tensors, state = contender.optimizer.param_groups[0]["params"], contender.optimizer.state
        saved = contender.optimizer.state_dict()["state"]  # With an updater's masters.
        found = {"weights": moved(saved.get(at, {}).get("master_weights", x) for at, x in enumerate(tensors))}
        if exact:
            found["moments"] = nn.utils.parameters_to_vector(state[tensor]["exp_avg"] for tensor in tensors)
        if contender.ema is not None:
            found["averages"] = moved(contender.ema.parameters())
        return found

    first, *others = contenders
    expected = figures(contenders[first])
    for name in others:
        for what, actual in figures(contenders[name]).items():
            error = ((actual - expected[what]).norm() / expected[what].norm()).item()
            if not error < (0.02 if exact else 0.1):
                raise RuntimeError(f"The {what} of {name} differ from those of {first} by {error:.1%}.")
