"""Choosing the class from the device and the precision."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields as dataclass_fields
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._base.checks import check_number
from ._run.fields import check_scaler_kwargs, likely_field
from ._run.precision import Precision, resolve_precision, uses_float16
from ._weights.model import Model, check_pair, compute_devices
from .cuda import UpdaterCuda, UpdaterCudaWithScaler
from .devices import parse_device, resolve_device
from .updater import Updater, UpdaterWithScaler
from .xla import UpdaterXla, UpdaterXlaWithScaler

_CLASSES = {"cuda": (UpdaterCuda, UpdaterCudaWithScaler), "xla": (UpdaterXla, UpdaterXlaWithScaler)}


def create_updater(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    clip_fn: str | Callable[[list[Tensor], float], object] | None = None,
    clip_value: float | None = None,
    scaler_kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device | None = None,
    precision: Precision | None = None,
    loss_scale: str | float | bool | None = None,
    **fields: Any,
) -> Updater:
    """The right updater for the model's device, with a scaler wherever float16 is used.

    `device`, if given, must be where the model is. `loss_scale` is "dynamic", a number for a static scale,
    or False for none. Other arguments are the fields of `Updater`.

    >>> model = torch.nn.Linear(2, 1)
    >>> create_updater(model, torch.optim.RMSprop(model.parameters()), precision="fp16-mixed")
    UpdaterWithScaler(Linear, RMSprop, precision='fp16-mixed', clip_value=None, accum_steps=1, step='plain')
    """
    _check_names(fields)
    module, optimizers = check_pair(model, optimizer)
    devices = compute_devices(module, optimizers)
    if device is not None and device != "auto":
        _check_device(device, devices)
    precision = resolve_precision(precision, module, optimizers)
    if scaler_kwargs is not None:
        check_scaler_kwargs("scaler_kwargs", scaler_kwargs)
    if loss_scale is not None:
        scaler_kwargs = _with_loss_scale(loss_scale, scaler_kwargs)
    elif scaler_kwargs is None and uses_float16(precision, module, optimizers):
        scaler_kwargs = {}
    plain, scaled = _CLASSES.get(devices[0].type, (Updater, UpdaterWithScaler))
    chosen = plain if scaler_kwargs is None else scaled
    updater = chosen(model, optimizer, clip_fn, clip_value, scaler_kwargs=scaler_kwargs, precision=precision, **fields)
    updater._run.accumulator.first_pass.expects_float16 |= loss_scale is False
    return updater


def _check_names(fields: Mapping[str, Any]) -> None:
    known = [field.name for field in dataclass_fields(Updater)]
    for name, value in fields.items():
        if name not in known:
            meant = likely_field(name, known, 0.6)
            fix = f"Did you mean {meant}?" if meant else f"The fields are {', '.join(known)}."
            if "scaler" in name:
                fix = "The updater makes its own scaler: pass precision='fp16-mixed', loss_scale or scaler_kwargs."
            raise TypeError(f"{name}={value!r} is not a field of an updater. {fix}")


def _check_device(name: str | torch.device, devices: list[torch.device]) -> None:
    wanted = parse_device(name)
    if not any(wanted.type == x.type and (x.type == "cpu" or wanted.index in (None, x.index)) for x in devices):
        if wanted.type == "xla":
            resolve_device(wanted)  # A missing torch_xla is the first thing to mend.
        raise ValueError(
            f"device={str(name)!r}, but the model is on {devices[0]}. Call model.to({str(name)!r}) before building "
            "the optimizer, or leave device out."
        )


def _with_loss_scale(loss_scale: object, kwargs: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The scaler's arguments, or None for no scaler."""
    if loss_scale is False:
        if kwargs:
            raise ValueError(f"loss_scale=False turns off the scaler that scaler_kwargs={kwargs} is for. Drop one.")
        return None
    if loss_scale == "dynamic":
        implied: dict[str, Any] = {"dynamic": True}
    elif isinstance(loss_scale, str | bool):
        raise ValueError(f"loss_scale={loss_scale!r} is unknown. Pass 'dynamic', a number, False or None.")
    else:
        check_number("loss_scale", loss_scale)
        implied = {"dynamic": False, "init_scale": loss_scale}
    for key, value in (kwargs or {}).items():
        if implied.get(key, value) != value:
            raise ValueError(f"loss_scale={loss_scale!r} contradicts {key}={value!r} in scaler_kwargs. Drop one.")
    return {**(kwargs or {}), **implied}
