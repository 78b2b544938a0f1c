# ruff: noqa: RUF009
"""The fields of an updater: one table of what each means, how it is checked, and whether it may be assigned."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from difflib import get_close_matches
from functools import partial
from types import NoneType
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._averages.ema_pairs import Ema, check_ema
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
from .._gradients.clipping import MODES, ClipFn
from .._gradients.transforming import check_transforms, need_gradients
from .._post_step.schedulers import Schedulers, check_scheduler
from ..averages import Average
from ..scaler import LossScaler
from ..transforms import Transform
from .precision import Precision

_OTHER_NAMES = {
    **dict.fromkeys(("clip_grad", "grad_clip", "max_norm", "max_grad_norm", "gradient_clip_val"), "clip_value"),
    **dict.fromkeys(("grad_accum_steps", "accumulation_steps", "gradient_accumulation_steps"), "accum_steps"),
}


def _field(default: object, check: Callable[[str, Any], None] | None, fixed: bool = False) -> Any:
    """A field that is `fixed` cannot change once the updater is built."""
    return field(default=default, metadata={"check": check, "fixed": fixed})


def check_scaler_kwargs(name: str, value: object) -> None:
    known = [field.name for field in fields(LossScaler)]
    if not isinstance(value, Mapping):
        raise TypeError(f"{name}={brief(value)} is not a mapping. Pass a dict, as in {{'init_scale': 1024}}.")
    for key in value:
        if key not in known:
            raise TypeError(f"{name} has the unknown key {key!r}. Use {', '.join(known)}.")


def _check_clip_fn(name: str, value: object) -> None:
    if is_number(value):
        raise TypeError(f"{name}={value!r} is a number. Pass the threshold by name, as clip_value={value!r}.")
    if not callable(value):
        check_choice(name, value, MODES)


def _check_switch(name: str, value: object, words: tuple[str, ...]) -> None:
    if not isinstance(value, bool) and not (isinstance(value, str) and value in words):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name}={brief(value)} is unknown. Pass True, False or {' or '.join(map(repr, words))}.")


def _check_state_bits(name: str, value: object) -> None:
    check_count(name, value)
    if value not in (8, 32):
        raise ValueError(f"{name}={value!r} is not supported. Pass 32 or 8.")


def _check_averages(name: str, value: object) -> None:
    if not isinstance(value, list | tuple) or not all(isinstance(each, Average) for each in value):
        raise TypeError(f"{name}={brief(value)} is not a sequence of Average. Pass a list, as in [Average(0.999)].")


def _check_group(name: str, value: object) -> None:
    if not torch.distributed.is_available() or not isinstance(value, torch.distributed.ProcessGroup):
        raise TypeError(
            f"{name}={brief(value)} is not a process group of this rank. Pass torch.distributed.group.WORLD, what "
            "new_group() returned, or a mesh's get_group()."
        )


@dataclass(eq=False, repr=False)
class Fields:
    model: nn.Module | Any  # With a closer type, a type checker would refuse `updater.model(inputs)`.
    """Plain, compiled, or wrapped in DDP or FSDP2; or a list of modules, or None. It is never moved or cast."""
    optimizer: Optimizer | Sequence[Optimizer]
    """Several share one norm and one skip decision."""
    clip_fn: ClipFn | None = _field(None, _check_clip_fn)
    """One of "norm", "value", "agc", or `fn(parameters, clip_value)`."""
    clip_value: float | None = _field(None, partial(check_number, below=None, also=", or None for no clip"))
    """The threshold. Given alone, it means "norm"."""
    _: KW_ONLY
    norm_type: float = _field(2.0, partial(check_number, below=None))
    """The order of the norm, `inf` included."""
    clip_params_fn: Callable[[], Iterable[Tensor]] | None = _field(None, check_callable)
    """Returns the model's parameters to clip. By default all, and for "agc" all but a timm model's head."""
    create_graph: bool = _field(False, check_flag)
    """Keep the gradients differentiable. An optimizer's `is_second_order` turns it on too."""
    after_step_closure: bool | None = _field(None, check_flag)
    """Whether `after_step` is deferred. None means that it is where the host runs ahead of its device."""
    precision: Precision | None = _field(None, None, fixed=True)
    """One of "fp32", "bf16-mixed", "fp16-mixed", "bf16-true" or "fp16-true". None reads it off the weights."""
    scaler_kwargs: Mapping[str, Any] | None = _field(None, check_scaler_kwargs, fixed=True)
    """Arguments for the `LossScaler`, on the classes that have one."""
    accum_steps: int = _field(1, check_count)
    """Micro-batches per update."""
    reduction: str | None = _field(None, partial(check_choice, choices=("sum", "mean")))
    """One of "sum" or "mean" over a window. None is the mean with `accum_steps > 1` or a `weight`, else the sum."""
    skip_nonfinite: bool = _field(True, check_flag)
    """Skip an update whose gradients hold inf or NaN."""
    max_skips: int | None = _field(50, check_count)
    """This many non-finite updates in a row raise `NonFiniteError`. None means never."""
    fuse: bool | str = _field(True, partial(_check_switch, words=("kernels", "torch")))
    """True takes the fastest safe step. "kernels" insists on ours, "torch" rules them out, and False fuses nothing."""
    master_weights: bool | None = _field(None, check_flag, fixed=True)
    """Keep float32 masters of trained half-precision parameters. None means wherever there are such."""
    scheduler: Schedulers = _field(None, check_scheduler)
    """One of torch's or timm's, or a sequence. Stepped after each real update."""
    ema: Ema = _field(None, check_ema)
    """timm's `ModelEmaV3` or torch's `AveragedModel`, in float32. Updated after each real update."""
    transforms: Sequence[Transform] = _field((), check_transforms)
    """Called with the `Gradients` of each update, before clipping. A true answer vetoes the update."""
    watch_every: int | None = _field(None, check_count)
    """Every so many windows, `result.metrics()` also has figures for each parameter."""
    state_bits: int = _field(32, _check_state_bits, fixed=True)
    """With 8, the moments of SGD, Adam, AdamW and Muon take 8 bits each, and so does what stands for a master."""
    pipeline_group: "torch.distributed.ProcessGroup | None" = _field(None, _check_group, fixed=True)
    """The other stages of a pipeline, which share the norm and skip together."""
    averages: Sequence[Average] = _field((), _check_averages, fixed=True)
    """Moving averages of the precise weights, with no second model. See `averaged` and `export_weights`."""
    process_group: "torch.distributed.ProcessGroup | None" = _field(None, _check_group, fixed=True)
    """For a model that has no wrapper: the ranks that start from the same weights, and average their gradients."""
    shard_state: bool | str = _field(False, partial(_check_switch, words=("force",)), fixed=True)
    """With DDP or `process_group`, one rank alone keeps each tensor's state. "force" takes any optimizer."""
    check_replicas: bool = _field(True, check_flag)
    """Raise if the ranks' copies of a weight differ. False is for those who mean them to, as in local SGD."""


FIELDS = {each.name: each for each in fields(Fields)}


def checked(name: str, value: Any) -> Any:
    """The value to store in a field."""
    check = FIELDS[name].metadata.get("check")
    if check is None or (value is None and (FIELDS[name].default is None or NoneType in get_args(FIELDS[name].type))):
        return value
    if (omegaconf := sys.modules.get("omegaconf")) and isinstance(value, omegaconf.ListConfig):
        value = omegaconf.OmegaConf.to_object(value)  # Hydra turns a dataclass in a list back into a config.
    check(name, value)
    return builtin(value)


def is_fixed(name: str, old: Any, new: Any) -> bool:
    """Whether the field cannot change. It may then be given what it has, with or without a wrapper around it."""

    def contents(value: Any) -> list[object]:
        if isinstance(value, nn.Module):
            return list(value.parameters())
        return list(value.param_groups) if hasattr(value, "param_groups") else [value]

    if not FIELDS[name].metadata.get("fixed", True):
        return False
    if new != old and not same_objects(
        *([x for each in as_tuple(side) for x in contents(each)] for side in (new, old))
    ):
        raise AttributeError(f"{name} cannot change once the updater is built. Build a new updater.")
    return True


def shows_gradients(settings: Fields) -> bool:
    """Whether the user's code gets to see the gradients."""
    return callable(settings.clip_fn) or need_gradients(settings.transforms)


def likely_field(name: str, known: Iterable[str], closeness: float) -> str | None:
    """The field that a wrong name may stand for: a typo, or what another library calls it."""
    return _OTHER_NAMES.get(name) or next(iter(get_close_matches(name, list(known), n=1, cutoff=closeness)), None)
