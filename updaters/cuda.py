"""The updaters for CUDA and ROCm."""

from dataclasses import dataclass

from ._devices.cuda import CudaDevice
from .updater import Updater, UpdaterWithScaler


@dataclass(eq=False, repr=False)
class UpdaterCuda(Updater):
    """An `Updater` that skips an update on the device, so that the host never waits for the one just launched."""

    _device_class = CudaDevice


@dataclass(eq=False, repr=False)
class UpdaterCudaWithScaler(UpdaterCuda, UpdaterWithScaler):
    """An `UpdaterCuda` that scales the loss."""
