"""Everything between a loss and the next forward pass, in one call: `updater.apply(loss)`."""

from . import hooks  # noqa: F401
from ._base.warnings import UpdaterWarning
from ._run.checkpoints import read_weights
from .averages import Average
from .cuda import UpdaterCuda, UpdaterCudaWithScaler
from .devices import resolve_device
from .factory import create_updater
from .flags import add_updater_args, create_updater_from_args
from .progress import NonFiniteError, Report
from .result import StepResult
from .scaler import LossScaler
from .spikes import SkipSpikes
from .transforms import Gradients
from .updater import Updater, UpdaterWithScaler
from .xla import UpdaterXla, UpdaterXlaWithScaler

__all__ = [
    "Average",
    "Gradients",
    "LossScaler",
    "NonFiniteError",
    "Report",
    "SkipSpikes",
    "StepResult",
    "Updater",
    "UpdaterCuda",
    "UpdaterCudaWithScaler",
    "UpdaterWarning",
    "UpdaterWithScaler",
    "UpdaterXla",
    "UpdaterXlaWithScaler",
    "add_updater_args",
    "create_updater",
    "create_updater_from_args",
    "read_weights",
    "resolve_device",
]
