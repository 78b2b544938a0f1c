"""The ways to get from a loss to updated weights: AdamW, with a clip that bites."""

import importlib.util
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import updaters

CLIP = 1e-3
SCALE = 2.0**16
LR = 1e-4
EMA_DECAY = 0.9


@dataclass
class Contender:
    update: Callable[[Tensor], object]
    optimizer: Any
    ema: nn.Module | None = None


Maker = Callable[[nn.Module], Contender]


def adamw(parameters: Any, fused: bool) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=LR, fused=fused or None)


def device_type(model: nn.Module) -> str:
    return next(model.parameters()).device.type


def timm_ema(model: nn.Module) -> Any:
    from timm.utils import ModelEmaV3

    return ModelEmaV3(model, decay=EMA_DECAY)


def ours(
    model: nn.Module,
    scaler: bool = True,
    ema: bool = False,
    log: bool = False,
    library: ModuleType = updaters,
    **fields: object,
) -> Contender:
    """With `log`, each result's metrics are read."""
    optimizer, average = adamw(model.parameters(), fused=False), timm_ema(model) if ema else None
    scale = "dynamic" if scaler else False
    updater = library.create_updater(model, optimizer, clip_value=CLIP, loss_scale=scale, ema=average, **fields)

    def update_and_log(loss: Tensor) -> None:
        updater.after_step(library.StepResult.metrics, updater.apply(loss))

    return Contender(update_and_log if log else updater.apply, optimizer, average)


def import_baseline(checkout: Path) -> ModuleType:
    """Another version of the package, under another name, so that both can race in one process."""
    source = checkout / "updaters" / "__init__.py"
    spec = importlib.util.spec_from_file_location("baseline_updaters", source)
    if not source.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"--baseline {checkout} has no folder called updaters. Pass the root of a checkout.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def plain(model: nn.Module, fused: bool = False, clip: bool = True) -> Contender:
    return plain_loop(model, adamw(model.parameters(), fused), clip)


def plain_loop(model: nn.Module, optimizer: torch.optim.Optimizer, clip: bool = True) -> Contender:
    parameters = list(model.parameters())

    def update(loss: Tensor) -> None:
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()

    return Contender(update, optimizer)


floor = partial(plain, fused=True, clip=False)


def recipe(model: nn.Module, fused: bool = False) -> Contender:
    """The order of calls that torch's guide to mixed precision gives."""
    parameters = list(model.parameters())
    optimizer, scaler = adamw(parameters, fused), torch.amp.GradScaler(device_type(model), SCALE)

    def update(loss: Tensor) -> None:
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return Contender(update, optimizer)


def recipe_with_ema(model: nn.Module, fused: bool = False) -> Contender:
    inner, ema, steps = recipe(model, fused), timm_ema(model), itertools.count(1)

    def update(loss: Tensor) -> None:
        inner.update(loss)
        ema.update(model, step=next(steps))

    return Contender(update, inner.optimizer, ema)


def timm_scaler(model: nn.Module, fused: bool = False) -> Contender:
    from timm.utils import NativeScaler

    parameters = list(model.parameters())
    optimizer, scaler = adamw(parameters, fused), NativeScaler(device_type(model))

    def update(loss: Tensor) -> None:
        scaler(loss, optimizer, clip_grad=CLIP, parameters=parameters)
        optimizer.zero_grad()

    return Contender(update, optimizer)


def accelerate(model: nn.Module, fused: bool = False) -> Contender:
    from accelerate import Accelerator

    accelerator, parameters = Accelerator(cpu=device_type(model) == "cpu"), list(model.parameters())
    inner = adamw(parameters, fused)
    _, optimizer = accelerator.prepare(model, inner)

    def update(loss: Tensor) -> None:
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()

    return Contender(update, inner)


def fabric(model: nn.Module, fused: bool = False) -> Contender:
    from lightning_fabric import Fabric

    runner, inner = Fabric(accelerator=device_type(model), devices=1), adamw(model.parameters(), fused)
    wrapped, optimizer = runner.setup(model, inner)

    def update(loss: Tensor) -> None:
        runner.backward(loss)
        runner.clip_gradients(wrapped, optimizer, max_norm=CLIP)
        optimizer.step()
        optimizer.zero_grad()

    return Contender(update, inner)


def master_loop(model: nn.Module, fused: bool = False) -> Contender:
    """float32 masters for half weights, as people write them by hand."""
    weights = list(model.parameters())
    masters = [weight.detach().float().requires_grad_() for weight in weights]
    optimizer = adamw(masters, fused)

    def update(loss: Tensor) -> None:
        loss.backward()
        for weight, master in zip(weights, masters, strict=True):
            master.grad, weight.grad = weight.grad.float(), None  # type: ignore[union-attr]
        nn.utils.clip_grad_norm_(masters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for weight, master in zip(weights, masters, strict=True):
                weight.copy_(master)

    return Contender(update, optimizer)


def bitsandbytes(model: nn.Module) -> Contender:
    from bitsandbytes.optim import AdamW8bit

    return plain_loop(model, AdamW8bit(model.parameters(), lr=LR))


def torchao(model: nn.Module) -> Contender:
    """It compiles its step for each shape of tensor, during the first update."""
    from torchao.optim import AdamW8bit

    return plain_loop(model, AdamW8bit(model.parameters(), lr=LR))


def both_kernels(peers: dict[str, Any]) -> dict[str, Maker]:
    fused = {f"{name}, fused": partial(make, fused=True) for name, make in peers.items()}
    return {**peers, **fused}


FLOOR, OURS, OURS_UNSCALED = "floor", "updaters", "updaters, no scaler"
WITH_SCALER = both_kernels({"GradScaler recipe": recipe, "timm NativeScaler": timm_scaler})
# Neither library makes a scaler on the CPU, so they race the updater without one.
WITHOUT_SCALER = both_kernels({"Accelerate": accelerate, "Fabric": fabric})
EIGHT_BIT_PEERS: dict[str, Maker] = {"bitsandbytes AdamW8bit": bitsandbytes, "torchao AdamW8bit": torchao}
ours_unscaled = partial(ours, scaler=False)
