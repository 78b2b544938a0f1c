"""The host's time, the device's time and the host reads of an update, beside those of torch's fused recipe."""

from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn

from .._devices.xla_runtime import cut_xla_graph
from .cases import Case
from .machine import Machine

_WARM_UP, _ROUNDS = 4, 7

Update = Callable[[Tensor], object]
Speed = tuple[int | None, float, float | None]
"""The host reads, the host's milliseconds and the device's. None is what this device cannot tell."""


def sizes(machine: Machine) -> tuple[int, int]:
    """How many tensors, and how long each is. XLA would compile for minutes on a real model's number."""
    count = 32 if machine.device.type in ("cpu", "xla") else 256
    return count, (2**21 if machine.runs_on_cpu() else 2**25) // count


def measure(case: Case, machine: Machine) -> list[Speed]:
    """The updater's speed and the recipe's, with AdamW and a norm clip. They take turns, so noise hits both."""
    ours, theirs = _weights(machine, case.precision.weights), _weights(machine, torch.float32)
    updater = case.updater(ours, [torch.optim.AdamW(ours.parameters())], clip_value=1.0)
    recipe = _recipe(theirs, machine.device, case.precision.scales)
    runs = [partial(_prepare, machine, ours, updater.apply), partial(_prepare, machine, theirs, recipe)]
    rounds = [[timeit(prepare(), number=1) * 1e3 for prepare in runs] for _ in range(_WARM_UP + _ROUNDS)]
    return [
        (machine.count_host_reads(prepare()), host, machine.device_ms(prepare(), host))
        for host, prepare in zip(map(median, zip(*rounds[_WARM_UP:], strict=True)), runs, strict=True)
    ]


def _weights(machine: Machine, dtype: torch.dtype) -> nn.Module:
    count, length = sizes(machine)
    values = torch.linspace(-1, 1, length)
    return nn.ParameterList(values.clone() for _ in range(count)).to(machine.device, dtype)


class _ReadyGradients(torch.autograd.Function):
    """A loss whose backward pass computes nothing. Its gradients are large enough to be clipped when unscaled."""

    @staticmethod
    def forward(context: Any, *weights: Tensor) -> Tensor:
        context.gradients = tuple(torch.full_like(each, 1024) for each in weights)
        return torch.ones((), device=weights[0].device)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> Any:
        del scale  # To multiply by it would be timed too.
        return vars(context).pop("gradients")  # Autograd would copy a gradient that has another owner.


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
        if not eager:
            cut_xla_graph()

    return update


def _prepare(machine: Machine, model: nn.Module, update: Update) -> Callable[[], object]:
    """One update, ready to start on an idle device."""
    loss = _ReadyGradients.apply(*model.parameters())
    machine.wait()
    return partial(update, loss)
