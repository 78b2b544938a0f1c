"""The names of precisions, and the autocast that they stand for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.checks import check_choice
from .._base.contexts import autocast_is_on
from .._base.optimizers import optimizer_params
from .._ranks import fsdp

Precision = str | int | torch.dtype

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}

_SPELLINGS = {
    **{name: name for name in ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")},
    # As in Lightning, Accelerate and nanoGPT.
    **dict.fromkeys(("32", "32-true", "no", "float32"), "fp32"),
    **dict.fromkeys(("16", "16-mixed", "fp16", "float16"), "fp16-mixed"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16-mixed"),
    "16-true": "fp16-true",
}


def parse_precision(precision: object) -> str:
    """The standard name for any accepted spelling."""
    if type(precision) is int or isinstance(precision, str | torch.dtype):
        spelling = str(precision).lower().removeprefix("torch.")
        precision = spelling if spelling in _SPELLINGS else str(precision)
    check_choice("precision", precision, _SPELLINGS)
    return _SPELLINGS[str(precision)]


def resolve_precision(precision: object, model: nn.Module, optimizers: Sequence[Optimizer]) -> str:
    """The standard name, checked against the weights. None is read off them."""
    present = _dtypes(model, optimizers)
    if precision is None:
        return next((f"{name}-true" for name, dtype in _HALVES.items() if dtype in present), "fp32")
    resolved = parse_precision(precision)
    name, _, mode = resolved.partition("-")
    if mode == "true" and _HALVES[name] not in present:
        raise ValueError(
            f"precision={precision!r} needs {_HALVES[name]} weights, and the model has none. Call "
            f"model.to({_HALVES[name]}) first, or pass precision='{name}-mixed'."
        )
    return resolved


def uses_float16(precision: str, model: nn.Module, optimizers: Sequence[Optimizer]) -> bool:
    """Whether gradients pass through float16: by autocast, in the weights, or by FSDP2's policy."""
    return (
        precision.startswith("fp16")
        or torch.float16 in _dtypes(model, optimizers)
        or torch.float16 in map(fsdp.compute_dtype, fsdp.sharded_modules(model))
    )


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    name, _, mode = precision.partition("-")
    return torch.autocast(device.type, _HALVES[name]) if mode == "mixed" else nullcontext()


def with_current_autocast(fn: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Gives a closure back the caller's autocast block, which an update turns off."""
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type))(fn) if autocast_is_on(device) else fn


def _dtypes(model: nn.Module, optimizers: Sequence[Optimizer]) -> set[torch.dtype]:
    return {tensor.dtype for tensor in [*model.parameters()] or optimizer_params(optimizers)}
