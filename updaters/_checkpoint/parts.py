"""All of a run that has a state, but for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._base.checks import as_tuple
from .._followers.ema import Ema
from .._followers.followers import Followers
from .._followers.schedulers import Schedulers
from .._gradients.accumulator import Accumulator
from .._weights.batchnorm import RunningStats
from ..scaler import LossScaler
from ..transforms import Transform


@dataclass
class Parts:
    accumulator: Accumulator
    followers: Followers
    stats: RunningStats
    scaler: LossScaler | None
    schedulers: Schedulers
    transforms: Sequence[Transform]
    ema: Ema

    def __post_init__(self) -> None:
        self.weights = self.accumulator.weights
        self.helpers: dict[str, list[Any]] = {
            "schedulers": [each for each in as_tuple(self.schedulers) if hasattr(each, "state_dict")],
            "transforms": [each for each in self.transforms if hasattr(each, "state_dict")],
        }
