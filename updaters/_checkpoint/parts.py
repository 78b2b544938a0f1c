"""All of a run that has a state, but for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._base.checks import as_tuple
from .._gradients.accumulator import Accumulator
from .._post_step.ema import Ema
from .._post_step.post_step import PostStep
from .._step.averages import Averages
from .._weights.batchnorm import RunningStats
from ..scaler import LossScaler
from ..transforms import Transform


@dataclass
class Parts:
    accumulator: Accumulator
    post_step: PostStep
    stats: RunningStats
    scaler: LossScaler | None
    transforms: Sequence[Transform]
    ema: Ema
    averages: Averages

    def __post_init__(self) -> None:
        self.parameters = self.accumulator.parameters
        self.schedulers = self.post_step.schedulers
        self.helpers: dict[str, list[Any]] = {
            "schedulers": [each for each in as_tuple(self.schedulers) if hasattr(each, "state_dict")],
            "transforms": [each for each in self.transforms if hasattr(each, "state_dict")],
        }

    def names(self) -> list[str]:
        """The model's name for the parameter at each index."""
        self.parameters.name_storages(again=True)
        return [storage.name for storage in self.parameters.storages]
