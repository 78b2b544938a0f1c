"""The random generators of one rank: torch's on the CPU and on the run's device, Python's and NumPy's."""

import random
import sys
from typing import Any

import torch

from .._base.optimizers import State
from .._devices.eager import Device


def random_state(device: Device) -> State:
    """It holds no tensor, so that a rank writes it as one value."""
    numpy = sys.modules.get("numpy")
    return {
        "cpu": bytes(torch.get_rng_state().tolist()),
        "devices": device.random_state(),
        "python": random.getstate(),
        "numpy": numpy and _with_lists(numpy.random.get_state(legacy=False)),
    }


def set_random_state(state: State, device: Device) -> None:
    torch.set_rng_state(torch.tensor(list(state["cpu"]), dtype=torch.uint8, device="cpu"))
    device.set_random_state(state["devices"])
    random.setstate(state["python"])
    if state["numpy"] and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def check_random_state(state: State, device: Device) -> None:
    before = random_state(device)
    try:
        set_random_state(state, device)
    finally:
        set_random_state(before, device)


def _with_lists(value: Any) -> Any:
    """The process that loads it may have no NumPy."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
