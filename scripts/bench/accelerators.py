"""What costs time on an accelerator, counted: stalls and launches for CUDA, executions and compiles for XLA."""

import math
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from updaters import Average, UpdaterCudaWithScaler, create_updater
from updaters._devices.xla_runtime import import_xla

from .contenders import CLIP, adamw, recipe
from .counting import Operators
from .workloads import tiny_mlp

_CPU = torch.device("cpu")
_READ = "_local_scalar_dense"  # It launches nothing. Unfused Adam reads its counts, on the host, twice per tensor.


Loop = Callable[[nn.Module, bool], Callable[[Tensor], None]]


class Counts(NamedTuple):
    stalls: int
    operators: int
    """torch's operators and Triton's launches together."""
    triton_launches: int


def cuda_counts(loop: Loop, hidden_layers: int, followers: bool) -> Counts:
    """Those of one update beyond its backward pass, over CPU tensors.

    With `followers`, the loss is logged, and a scheduler and timm's EMA follow each real update.
    """
    workload = tiny_mlp(_CPU, hidden_layers)
    model = workload.model
    step = loop(model, followers)
    loss = workload.loss(model)
    with Operators() as backward:
        loss.backward()
    model.zero_grad()

    def so_far() -> Counts:
        return Counts(seen.stalls, seen.count() - seen.count(_READ), seen.count("triton."))

    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    with Operators(model.parameters()) as seen, seen.with_triton_launches() if interpreted else nullcontext():
        for _ in range(3):
            seen.next_step()
            loss = workload.loss(model)
            before = so_far()
            step(loss)
    stalls, operators, launches = (new - old for new, old in zip(so_far(), before, strict=True))
    return Counts(stalls, operators - backward.count(), launches)


def count_all(loops: dict[str, Loop]) -> dict[str, tuple[Counts, Counts, Counts]]:
    """With 10 tensors, with followers too, and with 100 tensors."""
    return {
        name: (cuda_counts(loop, 4, False), cuda_counts(loop, 4, True), cuda_counts(loop, 49, False))
        for name, loop in loops.items()
    }


def our_loop(model: nn.Module, followers: bool, **fields: Any) -> Callable[[Tensor], None]:
    optimizer = adamw(model.parameters(), fused=False)
    updater = UpdaterCudaWithScaler(model, optimizer, clip_value=CLIP, **fields)
    if followers:
        updater.scheduler, updater.ema = CosineLRScheduler(optimizer, 99, t_in_epochs=False), ModelEmaV3(model)

    def step(loss: Tensor) -> None:
        result = updater.apply(loss)
        if followers:
            updater.after_step(Tensor.item, result.loss)

    return step


def recipe_loop(model: nn.Module, followers: bool, fused: bool = False) -> Callable[[Tensor], None]:
    parameters = list(model.parameters())
    # On CUDA torch picks the multi-tensor kernels by itself; over CPU tensors it has to be told.
    optimizer = torch.optim.AdamW(parameters, fused=fused, foreach=not fused)
    scaler, ema = torch.amp.GradScaler("cpu"), ModelEmaV3(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    scales = [scaler.get_scale()]

    def step(loss: Tensor) -> None:
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if followers:
            scales.append(scaler.get_scale())
            if scales[-1] >= scales[-2]:  # The scale drops exactly when the step was skipped.
                scheduler.step()
                ema.update(model)
            loss.item()

    return step


def xla_steps(rounds: int) -> dict[str, tuple[float, int, int, list[float]]]:
    """Executions per step, compiles in the first 5 steps and after them, and seconds per step.

    One step in ten overflows.
    """
    xla = import_xla()
    from torch_xla.debug import metrics

    def counts() -> tuple[int, int]:
        xla.sync(wait=True)
        xla.core.xla_model.wait_device_ops()
        executions, compiles = ((metrics.metric_data(name) or [0])[0] for name in ("ExecuteTime", "CompileTime"))
        return executions, compiles

    first, second = tiny_mlp(xla.device(), 8), tiny_mlp(xla.device(), 8)
    optimizer = adamw(first.model.parameters(), fused=False)
    updater = create_updater(first.model, optimizer, clip_value=CLIP, loss_scale="dynamic")
    third, averages = tiny_mlp(xla.device(), 8), [Average(0.9), Average(sigma_rel=0.05)]
    optimizer = adamw(third.model.parameters(), fused=False)
    averaging = create_updater(third.model, optimizer, clip_value=CLIP, loss_scale="dynamic", averages=averages)
    loops = {
        "updaters": (first, updater.apply),
        "updaters, two averages": (third, averaging.apply),
        'GradScaler("xla")': (second, recipe(second.model).update),
    }
    logs: dict[str, list[tuple[int, int, float]]] = {name: [] for name in loops}
    for index in range(5 + rounds):
        for name, (workload, update) in loops.items():
            factor = torch.tensor([math.inf if index % 10 == 9 else 1.0]).to(xla.device())
            before, start = counts(), time.perf_counter()
            update(workload.loss(workload.model) * factor[0])
            after = counts()
            logs[name].append((after[0] - before[0], after[1] - before[1], time.perf_counter() - start))
    for ours, theirs in zip(first.model.parameters(), second.model.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=1e-5, rtol=0)
    summary = {}
    for name, log in logs.items():
        executions, compiles, seconds = zip(*log, strict=True)
        summary[name] = sum(executions[5:]) / rounds, sum(compiles[:5]), sum(compiles[5:]), list(seconds[5:])
    return summary
