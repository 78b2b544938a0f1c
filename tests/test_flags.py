"""The command-line flags."""

import argparse
import warnings

import pytest
import torch
import yaml

from helpers import OPTIMIZERS, net
from updaters import (
    Updater,
    UpdaterWarning,
    UpdaterWithScaler,
    add_updater_args,
    create_updater_from_args,
)


def pair(dtype=torch.float32):
    model = net().to(dtype)
    return model, OPTIMIZERS["adamw"](model.parameters())


def from_flags(line, dtype=torch.float32, **fields):
    parser = argparse.ArgumentParser()
    add_updater_args(parser)
    return create_updater_from_args(*pair(dtype), parser.parse_args(line.split()), **fields)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"precision": "fp32", "clip_fn": None, "clip_value": None, "accum_steps": 1, "scaler": None}),
        ("--amp", {"precision": "fp16-mixed"}),
        ("--amp --amp-dtype bfloat16 --model-dtype float32", {"precision": "bf16-mixed", "scaler": None}),
        ("--amp-dtype bfloat16 --clip-mode agc", {"precision": "fp32", "clip_fn": None}),
        ("--amp --precision bf16", {"precision": "bf16-mixed"}),
        ("--precision 16 --loss-scale none", {"precision": "fp16-mixed", "scaler": None}),
        ("--loss-scale 1e3", {"scaler_kwargs": {"dynamic": False, "init_scale": 1000.0}}),
        (
            "--clip-grad 2 --clip-mode value --grad-accum-steps 4",
            {"clip_fn": "value", "clip_value": 2, "accum_steps": 4},
        ),
    ],
)
def test_flags(line, expected):
    updater = from_flags(line)
    assert {name: getattr(updater, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--amp --precision fp32", "--precision fp32 and --amp contradict"),
        ("--amp --amp-dtype bfloat16 --precision fp16-mixed", "contradict"),
        ("--amp --model-dtype bfloat16", "contradict"),
        ("--precision bf16-true --model-dtype float32", "contradict"),
        ("--model-dtype bfloat16", r"model.to\(torch.bfloat16\)"),
        ("--loss-scale big", "--loss-scale 'big'"),
    ],
)
def test_wrong_flags(line, words):
    with pytest.raises(ValueError, match=words):
        from_flags(line)


def test_fields_win_over_flags():
    updater = from_flags("--amp --clip-grad 1 --grad-accum-steps 2", precision="bf16", clip_value=None, accum_steps=3)
    assert (updater.precision, updater.clip_value, updater.accum_steps) == ("bf16-mixed", None, 3)


OWN_NAMES = [
    ("clip_value", 1.0, "clip_grad"),
    ("accum_steps", 4, "grad_accum_steps"),
    ("state_bits", 8, "opt_state_bits"),
    ("watch_every", 5, "updater_watch_every"),
]


@pytest.mark.parametrize(("name", "value", "key"), [*OWN_NAMES, ("clip_fn", "agc", "clip_mode")])
@pytest.mark.parametrize("holder", [dict, argparse.Namespace])
def test_a_fields_name_among_the_flags_is_refused_with_the_flags_name(holder, name, value, key):
    with pytest.raises(ValueError, match=f"{name}={value!r}.* {key} .*--{key.replace('_', '-')}"):
        create_updater_from_args(*pair(), holder(**{name: value}))


def test_hugging_faces_arguments_are_read(tmp_path):
    arguments = pytest.importorskip("transformers").TrainingArguments
    args = arguments(tmp_path, max_grad_norm=0.5, gradient_accumulation_steps=4, bf16=True, use_cpu=True)
    updater = create_updater_from_args(*pair(), args)
    assert (updater.clip_value, updater.accum_steps, updater.precision) == (0.5, 4, "bf16-mixed")
    updater = create_updater_from_args(*pair(), arguments(tmp_path, max_grad_norm=0))
    assert (updater.clip_value, updater.accum_steps, updater.precision) == (None, 1, "fp32")
    with pytest.raises(ValueError, match=r"max_grad_norm=1\.0 and clip_grad=2\.0"):
        create_updater_from_args(*pair(), {"max_grad_norm": 1.0, "clip_grad": 2.0})


@pytest.mark.parametrize(("name", "value", "key"), OWN_NAMES)
def test_a_fields_name_is_taken_where_its_value_arrives(name, value, key):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UpdaterWarning)
        assert getattr(create_updater_from_args(*pair(), {name: value}, **{name: value}), name) == value
        assert getattr(create_updater_from_args(*pair(), {name: value, key: value}), name) == value
        create_updater_from_args(*pair(), {name: None})


def test_a_parsers_default_does_not_hide_a_fields_name():
    parser = argparse.ArgumentParser()
    parser.add_argument("--accum-steps", type=int)
    add_updater_args(parser)
    with pytest.raises(ValueError, match="--grad-accum-steps"):
        create_updater_from_args(*pair(), parser.parse_args(["--accum-steps", "4"]))


def test_timms_own_parser_and_args_yaml_work():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    add_updater_args(parser)
    args = yaml.safe_load(yaml.safe_dump(vars(parser.parse_args(["--amp"]))))
    assert (args["device"], args["amp_dtype"], args["clip_mode"]) == ("cpu", "float16", "norm")
    assert type(create_updater_from_args(*pair(), {**args, "model": "resnet50"})) is UpdaterWithScaler
    assert type(create_updater_from_args(*pair(), {})) is Updater


@pytest.mark.parametrize(
    ("line", "precision"),
    [
        ("--amp --precision bf16-mixed", "bf16-mixed"),
        ("--amp --amp-dtype bfloat16", "bf16-mixed"),
        ("--amp", "fp16-mixed"),
    ],
)
def test_flags_mean_the_same_after_a_round_trip_through_args_yaml(line, precision):
    parser = argparse.ArgumentParser()
    add_updater_args(parser)
    args = vars(parser.parse_args(line.split()))
    for each in (args, yaml.safe_load(yaml.safe_dump(args))):
        assert create_updater_from_args(*pair(), each).precision == precision


def test_only_the_flags_name_shards_the_state():
    assert [from_flags(flags).shard_state for flags in ("", "--opt-shard-state")] == [False, True]
    assert create_updater_from_args(*pair(), {"shard_state": "a program's own"}).shard_state is False
