"""The updaters for torch_xla."""

from dataclasses import dataclass

from ._devices.xla import XlaDevice
from .updater import Updater, UpdaterWithScaler


@dataclass(eq=False, repr=False)
class UpdaterXla(Updater):
    """An `Updater` that executes one graph per call, whether or not the update is skipped."""

    _device_class = XlaDevice


@dataclass(eq=False, repr=False)
class UpdaterXlaWithScaler(UpdaterXla, UpdaterWithScaler):
    """An `UpdaterXla` that scales the loss."""
