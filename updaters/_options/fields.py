"""The checks of the updater's fields, which run whenever one is set."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch

from .._base.checks import (
    as_tuple,
    brief,
    builtin,
    check_callable,
    check_choice,
    check_count,
    check_flag,
    check_number,
    is_number,
)
from .._base.guards import same_objects
from .._base.warnings import warn
from .._gradients.clipping import MODES
from .._gradients.transforming import check_transforms
from .._post_step.ema import check_ema
from .._post_step.schedulers import check_scheduler
from ..averages import Average
from ..scaler import LossScaler

_FIXED = (
    "model",
    "optimizer",
    "precision",
    "scaler_kwargs",
    "master_weights",
    "state_bits",
    "pipeline_group",
    "averages",
    "process_group",
    "shard_state",
)
_OTHER_NAMES = {
    **dict.fromkeys(("clip_grad", "grad_clip", "max_norm", "max_grad_norm", "gradient_clip_val"), "clip_value"),
    **dict.fromkeys(("grad_accum_steps", "accumulation_steps", "gradient_accumulation_steps"), "accum_steps"),
}


def checked(updater: Any, name: str, value: Any) -> Any:
    """The value to store under this name. The updater may be half built."""
    if name not in _CHECKS or (value is None and name not in _REQUIRED):
        return value
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.ListConfig):
        value = omegaconf.OmegaConf.to_object(value)  # Hydra turns a dataclass in a list back into a config.
    _CHECKS[name](name, value)
    state = {**vars(updater), name: value}
    kwargs, scaler = state.get("scaler_kwargs"), state.get("scaler")
    dynamic = scaler.dynamic if scaler else updater._scales and (kwargs or {}).get("dynamic", True)
    if dynamic and not state.get("skip_nonfinite", True):
        raise ValueError(
            "skip_nonfinite=False cannot go with a dynamic loss scaler, which finds its scale by overflowing. "
            "Leave it True, or pass a number or False as loss_scale to create_updater."
        )
    if kwargs is not None and not updater._scales:
        raise ValueError(
            f"scaler_kwargs={brief(kwargs)} was given, but this class has no scaler. Use one whose name ends in "
            "WithScaler, or create_updater."
        )
    return builtin(value)


def likely_field(name: str, known: Iterable[str], closeness: float) -> str | None:
    """The field that a wrong name may stand for: a typo, or what another library calls it."""
    return _OTHER_NAMES.get(name) or next(iter(get_close_matches(name, list(known), n=1, cutoff=closeness)), None)


def needs_assigning(updater: Any, name: str, value: Any) -> bool:
    """For an updater that is built. A fixed field may be given what it has, with or without a wrapper around it."""
    if name in _FIXED:
        if not _is_same(value, getattr(updater, name)):
            raise AttributeError(f"{name} cannot change once the updater is built. Build a new updater.")
        return False
    known = ["num_updates", *(field.name for field in fields(updater))]
    if not hasattr(updater, name) and (meant := likely_field(name, known, 0.85)):
        warn(f"An updater has no field {name}, so assigning it has no effect. Did you mean {meant}?")
    return True


def _is_same(new: Any, old: Any) -> bool:
    def contents(value: Any) -> list[object]:
        if isinstance(value, torch.nn.Module):
            return list(value.parameters())
        return list(value.param_groups) if hasattr(value, "param_groups") else [value]

    return new == old or same_objects(*([x for each in as_tuple(side) for x in contents(each)] for side in (new, old)))


def check_scaler_kwargs(name: str, value: object) -> None:
    known = [field.name for field in fields(LossScaler)]
    if not isinstance(value, Mapping):
        raise TypeError(f"{name}={brief(value)} is not a mapping. Pass a dict, as in {{'init_scale': 1024}}.")
    for key in value:
        if key not in known:
            raise TypeError(f"{name} has the unknown key {key!r}. Use {', '.join(known)}.")


def _check_scaler(name: str, value: object) -> None:
    if not isinstance(value, LossScaler):
        raise TypeError(
            f"{name}={brief(value)} is not a LossScaler. To go on from a GradScaler, call "
            "updater.scaler.load_state_dict() with its state_dict()."
        )


def _check_clip_fn(name: str, value: object) -> None:
    if is_number(value):
        raise TypeError(f"{name}={value!r} is a number. Pass the threshold by name, as clip_value={value!r}.")
    if not callable(value):
        check_choice(name, value, MODES)


class _UnknownFuse(TypeError, ValueError):
    """`fuse` takes two types, so either error may be expected."""


def _check_fuse(name: str, value: object) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value in ("kernels", "torch")):
        raise _UnknownFuse(f"{name}={value!r} is unknown. Pass True, False, 'kernels' or 'torch'.")


def _check_state_bits(name: str, value: object) -> None:
    check_count(name, value)
    if value not in (8, 32):
        raise ValueError(f"{name}={value!r} is not supported. Pass 32 or 8.")


def _check_averages(name: str, value: object) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(each, Average) for each in value):
        raise TypeError(f"{name}={brief(value)} is not a sequence of Average. Pass a list, as in [Average(0.999)].")


def _check_shard_state(name: str, value: object) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value == "force"):
        raise (ValueError if isinstance(value, str) else TypeError)(
            f"{name}={brief(value)} is unknown. Pass True, False or 'force'."
        )


def _check_group(name: str, value: object, wanted: str) -> None:
    if not torch.distributed.is_available() or not isinstance(value, torch.distributed.ProcessGroup):
        raise TypeError(f"{name}={brief(value)} is not a process group of this rank. Pass {wanted}.")


_FLAGS = ("create_graph", "skip_nonfinite")
_REQUIRED = (*_FLAGS, "fuse", "norm_type", "accum_steps", "transforms", "state_bits", "averages", "shard_state")
_CHECKS: dict[str, Callable[[str, Any], None]] = {
    **dict.fromkeys((*_FLAGS, "after_step_closure", "master_weights"), check_flag),
    **dict.fromkeys(("accum_steps", "max_skips", "watch_every"), check_count),
    "scaler": _check_scaler,
    "clip_fn": _check_clip_fn,
    "clip_value": partial(check_number, below=None, also=", or None for no clip"),
    "norm_type": partial(check_number, below=None),
    "clip_params_fn": check_callable,
    "scaler_kwargs": check_scaler_kwargs,
    "reduction": partial(check_choice, choices=("sum", "mean")),
    "fuse": _check_fuse,
    "scheduler": check_scheduler,
    "ema": check_ema,
    "transforms": check_transforms,
    "state_bits": _check_state_bits,
    "pipeline_group": partial(_check_group, wanted="the one that the stages talk over, such as mesh['pp'].get_group()"),
    "process_group": partial(_check_group, wanted="torch.distributed.group.WORLD, or what new_group() returned"),
    "shard_state": _check_shard_state,
    "averages": _check_averages,
}
