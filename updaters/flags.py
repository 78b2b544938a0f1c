"""Command-line flags, with timm's names, meanings and defaults."""

import argparse
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from ._base.checks import brief, check_choice
from ._gradients.clipping import MODES
from ._run.precision import parse_precision
from ._weights.model import Model
from .factory import create_updater
from .updater import Updater

_HALVES = {"float16": "fp16", "bfloat16": "bf16"}
_MODEL_DTYPES = ("float32", *_HALVES)
_TYPED = "updater_amp_dtype_typed"
_KEYS = {"accum_steps": "grad_accum_steps", "state_bits": "opt_state_bits", "watch_every": "updater_watch_every"}
_TRAINERS = (  # Its name, our flag's, the field's, and the value that asks for nothing.
    ("max_grad_norm", "clip_grad", "clip_value", 0),
    ("gradient_accumulation_steps", "grad_accum_steps", "accum_steps", 1),
)


class _StoreAmpDtype(argparse.Action):
    """Leaves a note that tells a typed `float16` from the default, also in a saved args.yaml."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, *_: Any) -> None:  # type: ignore[override]
        setattr(namespace, self.dest, value)
        setattr(namespace, _TYPED, True)


_FLAGS: dict[str, dict[str, Any]] = {
    "--device": {"default": "auto", "help": "auto (the best one present), cpu, cuda, mps, xla, ..."},
    "--amp": {"action": "store_true", "help": "mixed precision, in --amp-dtype"},
    "--amp-dtype": {"default": "float16", "choices": list(_HALVES), "action": _StoreAmpDtype, "help": "with --amp"},
    "--model-dtype": {"choices": _MODEL_DTYPES, "help": "the dtype of the weights"},
    "--precision": {"help": "fp32, bf16-mixed, fp16-mixed, bf16-true or fp16-true"},
    "--loss-scale": {"help": "dynamic, none or a number (default: dynamic wherever float16 is used)"},
    "--clip-grad": {"type": float, "metavar": "LIMIT", "help": "clip gradients (default: do not)"},
    "--clip-mode": {"default": "norm", "choices": MODES, "help": "counts only with --clip-grad"},
    "--grad-accum-steps": {"type": int, "default": 1, "metavar": "N", "help": "micro-batches per update"},
    "--opt-state-bits": {"type": int, "default": 32, "choices": (8, 32), "help": "8 saves most of the memory"},
    "--opt-shard-state": {"action": "store_true", "help": "split the optimizer's state among the ranks"},
    "--updater-watch-every": {"type": int, "metavar": "N", "help": "per-parameter metrics at every N-th update"},
}


def add_updater_args(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `create_updater_from_args` reads. Those that the parser already has are kept."""
    group = parser.add_argument_group("updater")
    for flag, options in _FLAGS.items():
        with suppress(argparse.ArgumentError):
            group.add_argument(flag, **options)


def create_updater_from_args(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    args: argparse.Namespace | Mapping[str, Any],
    **fields: Any,
) -> Updater:
    """`create_updater`, from parsed flags or timm's args.yaml. Where `fields` say otherwise, they win."""
    if not isinstance(args, Mapping) and not hasattr(args, "__dict__"):
        raise TypeError(f"args={brief(args)} holds no flags. Pass parser.parse_args(), or a mapping.")
    items = args.items() if isinstance(args, Mapping) else vars(args).items()
    flags = _with_trainers_names({name: value for name, value in items if value is not None}, fields)
    for name, key in {"clip_value": "clip_grad", "clip_fn": "clip_mode", **_KEYS}.items():
        if name in flags and name not in fields and flags[name] != flags.get(key):
            given = f"{name}={brief(flags[name])}"
            raise ValueError(
                f"args has {given}, which is not among the flags. Name it {key} (--{key.replace('_', '-')}), or pass "
                f"{name}= as a field, with the value that the updater is to have."
            )
    keys = {"device": "device", "shard_state": "opt_shard_state", **_KEYS}
    read = {name: flags[key] for name, key in keys.items() if key in flags}
    if "precision" not in fields:
        read["precision"] = _precision(flags)
    if "loss_scale" not in fields:
        read["loss_scale"] = _loss_scale(flags.get("loss_scale"))
    if "clip_grad" in flags and fields.get("clip_value", flags["clip_grad"]) is not None:
        read.update(clip_value=flags["clip_grad"], clip_fn=flags.get("clip_mode", "norm"))
    return create_updater(model, optimizer, **{**read, **fields})


def _with_trainers_names(flags: dict[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Read what Hugging Face's `TrainingArguments` has under other names. There, 0 turns the clip off."""
    for theirs, ours, field, off in _TRAINERS:
        if (value := flags.get(theirs, off)) != off and field not in fields:
            if flags.get(ours, off) not in (off, value):
                raise ValueError(f"args has {theirs}={value!r} and {ours}={flags[ours]!r}. Keep the one that you mean.")
            flags[ours] = value
    return flags


def _precision(flags: Mapping[str, Any]) -> str | None:
    claims: dict[str, set[str]] = {}  # Each flag that was given, with the precisions that it allows.
    if "precision" in flags:
        claims[f"--precision {flags['precision']}"] = {parse_precision(flags["precision"])}
    if flags.get("amp"):
        dtype = flags.get("amp_dtype", "float16")
        check_choice("--amp-dtype", dtype, _HALVES)
        if dtype != "float16" or flags.get(_TYPED):
            claims[f"--amp --amp-dtype {dtype}"] = {f"{_HALVES[dtype]}-mixed"}
        else:
            claims["--amp"] = {"fp16-mixed", "bf16-mixed"} if claims else {"fp16-mixed"}
    for name in _HALVES.values():
        if flags.get(name) is True:
            claims[f"--{name}"] = {f"{name}-mixed"}
    if "model_dtype" in flags:
        dtype = flags["model_dtype"]
        check_choice("--model-dtype", dtype, _MODEL_DTYPES)
        full = {"fp32", "fp16-mixed", "bf16-mixed"} if claims else {"fp32"}
        claims[f"--model-dtype {dtype}"] = {f"{_HALVES[dtype]}-true"} if dtype in _HALVES else full
    if not claims:
        return None
    agreed = set.intersection(*claims.values())
    if not agreed:
        raise ValueError(f"{' and '.join(claims)} contradict each other. Keep the one that you mean.")
    return agreed.pop()


def _loss_scale(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    words = {"dynamic": "dynamic", "none": False}
    try:
        return words[value.lower()] if value.lower() in words else float(value)
    except ValueError:
        raise ValueError(f"--loss-scale {value!r} is unknown. Pass dynamic, none or a number.") from None
