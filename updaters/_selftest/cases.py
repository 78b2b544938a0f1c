"""The precisions, the kinds of step and the ways to shard, and the updater for each case."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import bfloat16, float16, float32, nn
from torch.optim import Optimizer

from .. import Updater, create_updater


@dataclass(frozen=True)
class Precision:
    name: str
    weights: torch.dtype
    forward: torch.dtype

    @property
    def scales(self) -> bool:
        return self.forward is float16


PRECISIONS = [
    Precision("fp32", float32, float32),
    Precision("bf16-mixed", float32, bfloat16),
    Precision("fp16-mixed", float32, float16),
    Precision("bf16-true", bfloat16, bfloat16),
    Precision("fp16-true", float16, float16),
]

STEPS: dict[str, dict[str, Any]] = {
    "plain": {"fuse": False},
    "torch": {"fuse": "torch"},
    "kernels": {"fuse": "kernels"},
    "8-bit": {"state_bits": 8},
}


DDP, GROUP = "DDP", "process_group"
# Each way to store a tensor, and each kind of step. The rest of an update is the same without shard_state.
SHARDED = [
    ("fp32", "plain"),
    ("fp16-mixed", "torch"),
    ("bf16-true", "plain"),
    ("bf16-true", "kernels"),
    ("bf16-true", "8-bit"),
]


@dataclass(frozen=True)
class Case:
    precision: Precision
    step: str
    sharded_with: str | None = None
    """What averages the gradients of a run that has `shard_state`: `DDP` or `GROUP`."""

    def optimizers(self, device: torch.device) -> tuple[str, ...]:
        """Keys of `problem.OPTIMIZERS`."""
        if self.sharded_with:
            return "AdamW", "Muon"
        our_muon = self.step in ("kernels", "8-bit") or (self.step == "torch" and device.type == "cuda")
        return ("AdamW", "SGD", "Muon") if our_muon else ("AdamW", "SGD")

    def updater(self, model: nn.Module, optimizers: Sequence[Optimizer], **fields: Any) -> Updater:
        # torch has no fused Muon. On CUDA, the default is a step of ours that is made of torch's fused SGD.
        is_muon_on_cuda = isinstance(optimizers[0], torch.optim.Muon) and next(model.parameters()).is_cuda
        step = {} if self.step == "torch" and is_muon_on_cuda else STEPS[self.step]
        return create_updater(model, optimizers, precision=self.precision.name, **step, **fields)


def whole_cases() -> list[Case]:
    return [Case(precision, step) for precision in PRECISIONS for step in STEPS]


def sharded_cases() -> list[Case]:
    chosen = [case for case in whole_cases() if (case.precision.name, case.step) in SHARDED]
    return [Case(case.precision, case.step, way) for way in (DDP, GROUP) for case in chosen]
