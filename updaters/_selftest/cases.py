"""The precisions and kinds of step, and the updater for each pair of them."""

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


@dataclass(frozen=True)
class Case:
    precision: Precision
    step: str

    def updater(self, model: nn.Module, optimizer: Optimizer, **fields: Any) -> Updater:
        return create_updater(model, optimizer, precision=self.precision.name, **STEPS[self.step], **fields)
