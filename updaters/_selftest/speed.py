"""The time and the host reads of an update, beside those of torch's fused recipe."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .cases import Case
from .machine import Machine

TENSORS = 32
_WARM_UP, _ROUNDS = 4, 9

Update = Callable[[Tensor], object]


@dataclass
class Speed:
    seconds: float
    host_reads: int | None


def parameter_count(machine: Machine) -> int:
    """Enough that the time goes into moving memory. An accelerator needs more for that than a CPU."""
    return 2**21 if machine.runs_on_cpu() else 2**25


def measure(case: Case, machine: Machine) -> tuple[Speed, Speed]:
    """The updater's speed and the recipe's, with AdamW and a norm clip. They take turns, so noise hits both."""
    ours, theirs = _weights(machine, case.precision.weights), _weights(machine, torch.float32)
    updater = case.updater(ours, torch.optim.AdamW(ours.parameters()), clip_value=1.0)
    runs: list[tuple[nn.Module, Update]] = [
        (ours, updater.apply),
        (theirs, _recipe(theirs, machine.device, case.precision.scales)),
    ]
    rounds = [[_seconds(machine, *run) for run in runs] for _ in range(_WARM_UP + _ROUNDS)]
    medians = map(statistics.median, zip(*rounds[_WARM_UP:], strict=True))
    first, second = (Speed(median, _host_reads(machine, *run)) for median, run in zip(medians, runs, strict=True))
    return first, second


def _weights(machine: Machine, dtype: torch.dtype) -> nn.Module:
    values = torch.linspace(-1, 1, parameter_count(machine) // TENSORS)
    return nn.ParameterList(values.clone() for _ in range(TENSORS)).to(machine.device, dtype)


def _loss(model: nn.Module) -> Tensor:
    """Its backward pass does the least that one can: it writes each gradient once."""
    return torch.stack([each.sum().float() for each in model.parameters()]).sum() * 2.0**-10


def _recipe(model: nn.Module, device: torch.device, scales: bool) -> Update:
    eager = device.type != "xla"  # torch has no fused step and no scaler for XLA.
    optimizer = torch.optim.AdamW(model.parameters(), fused=eager)
    scaler = torch.amp.GradScaler(device.type, enabled=scales and eager)

    def update(loss: Tensor) -> None:
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return update


def _seconds(machine: Machine, model: nn.Module, update: Update) -> float:
    loss = _loss(model)
    machine.wait()
    start = time.perf_counter()
    update(loss)
    machine.wait()
    return time.perf_counter() - start


def _host_reads(machine: Machine, model: nn.Module, update: Update) -> int | None:
    loss = _loss(model)
    machine.wait()
    return machine.count_host_reads(partial(update, loss))
