"""The factory and the devices."""

import importlib.util
import math
import subprocess
import sys

import pytest
import torch
from timm.utils import ModelEmaV3
from torch._subclasses.fake_tensor import FakeTensorMode

from helpers import OPTIMIZERS, net
from updaters import (
    SkipSpikes,
    Updater,
    UpdaterCuda,
    UpdaterWithScaler,
    create_updater,
    resolve_device,
)


def pair(dtype=torch.float32):
    model = net().to(dtype)
    return model, OPTIMIZERS["adamw"](model.parameters())


@pytest.mark.parametrize(
    ("spellings", "dtype", "precision", "cls"),
    [
        ([None, "fp32", 32, "32", "32-true", "No", "float32", torch.float32], torch.float32, "fp32", Updater),
        (["bf16", "BF16-Mixed", "bfloat16", torch.bfloat16], torch.float32, "bf16-mixed", Updater),
        (
            [16, "16", "16-mixed", "fp16", "fp16-mixed", "float16", torch.float16],
            torch.float32,
            "fp16-mixed",
            UpdaterWithScaler,
        ),
        ([None, "bf16-true"], torch.bfloat16, "bf16-true", Updater),
        ([None, "16-true", "fp16-true"], torch.float16, "fp16-true", UpdaterWithScaler),
    ],
)
def test_precision_picks_the_class(spellings, dtype, precision, cls):
    for spelling in spellings:
        updater = create_updater(*pair(dtype), precision=spelling, device="cpu")
        assert (type(updater), updater.precision) == (cls, precision)


def test_loss_scale():
    assert create_updater(*pair(), precision="fp16", loss_scale=False).scaler is None
    assert create_updater(*pair(), loss_scale="dynamic").scaler.dynamic
    assert create_updater(*pair(), scaler_kwargs={"init_scale": 8}).scaler.get_scale() == 8
    static = create_updater(*pair(), loss_scale=1).scaler
    assert (static.dynamic, static.get_scale()) == (False, 1)


def plateau():
    return torch.optim.lr_scheduler.ReduceLROnPlateau(pair()[1])


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"clip_fn": "norm"}, ValueError, "clip_fn='norm'.*clip_value"),
        ({"clip_fn": "max", "clip_value": 1}, ValueError, "clip_fn='max'.*'agc'"),
        ({"clip_fn": 1.0}, TypeError, "clip_fn=1.0"),
        ({"clip_value": 0}, ValueError, "clip_value=0.*above 0"),
        ({"clip_value": 0.0}, ValueError, "clip_value=0.0.*None"),
        ({"clip_value": math.nan}, ValueError, "clip_value=nan"),
        ({"clip_value": "1"}, TypeError, "clip_value='1'"),
        ({"clip_value": True}, TypeError, "clip_value=True"),
        ({"norm_type": 0}, ValueError, "norm_type=0"),
        ({"clip_params_fn": []}, TypeError, "clip_params_fn"),
        ({"accum_steps": 0}, ValueError, "accum_steps=0"),
        ({"accum_steps": 2.0}, TypeError, "accum_steps=2.0"),
        ({"accum_steps": None}, TypeError, "accum_steps=None"),
        ({"accum_step": 2}, TypeError, "accum_step=2.*mean accum_steps"),
        ({"reduction": "avg"}, ValueError, "reduction='avg'.*'mean'"),
        ({"max_skips": 0}, ValueError, "max_skips=0"),
        ({"fuse": "no"}, (TypeError, ValueError), "fuse='no'"),
        ({"precision": "fp8"}, ValueError, "precision='fp8'.*bf16-mixed"),
        ({"precision": torch.int8}, (TypeError, ValueError), "precision=.*int8"),
        ({"precision": "fp16-true"}, ValueError, r"model.to\(torch.float16\)"),
        ({"loss_scale": True}, ValueError, "loss_scale=True"),
        ({"loss_scale": -1}, ValueError, "loss_scale=-1"),
        ({"loss_scale": False, "scaler_kwargs": {"hysteresis": 2}}, ValueError, "loss_scale=False"),
        ({"loss_scale": 8, "scaler_kwargs": {"init_scale": 4}}, ValueError, "contradicts init_scale=4"),
        ({"loss_scale": "dynamic", "skip_nonfinite": False}, ValueError, "skip_nonfinite=False"),
        ({"scaler_kwargs": {"scale": 2}}, TypeError, "'scale'.*init_scale"),
        ({"scaler_kwargs": {"init_scale": -2}}, ValueError, "init_scale=-2"),
        ({"device": "cuda"}, ValueError, "device='cuda'.*on cpu.*model.to"),
        ({"device": "gpu"}, ValueError, "device='gpu'"),
        ({"transforms": SkipSpikes()}, TypeError, "transforms=.*list"),
        ({"transforms": [SkipSpikes]}, TypeError, r"SkipSpikes\(\)"),
        ({"scheduler": "cosine"}, TypeError, "scheduler='cosine'"),
        ({"scheduler": lambda count: 0.9**count}, TypeError, "scheduler=.*LambdaLR"),
        ({"scheduler": [plateau()]}, ValueError, "ReduceLROnPlateau needs a metric.*yourself"),
        ({"ema": 0.99}, TypeError, "ema=0.99"),
        ({"ema": ModelEmaV3(net().half())}, ValueError, r"\.float\(\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named_and_changes_nothing(fields, error, words):
    model, optimizer = pair(torch.bfloat16)
    with pytest.raises(error, match=words):
        create_updater(model, optimizer, **fields)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


def test_model_and_optimizer_must_belong_together():
    model, optimizer = pair(torch.bfloat16)
    for arguments, error, words in [
        ((optimizer, model), TypeError, "model=.*then the optimizer"),
        ((model, torch.optim.SGD), TypeError, "optimizer="),
        ((model, []), TypeError, "optimizer="),
        ((model, [optimizer, optimizer]), ValueError, "twice"),
        ((net(), optimizer), ValueError, "none of the model's parameters"),
    ]:
        with pytest.raises(error, match=words):
            create_updater(*arguments)
    with pytest.raises(ValueError, match="has no scaler"):
        Updater(model, optimizer, scaler_kwargs={})
    create_updater(model, optimizer)
    with pytest.raises(ValueError, match="one updater"):
        create_updater(model, optimizer)


def test_resolve_device():
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    assert (resolve_device().type, resolve_device("cpu")) == (best, torch.device("cpu"))
    with pytest.raises(ValueError, match="'cuda:99' is not present"):
        resolve_device("cuda:99")


@pytest.mark.skipif(importlib.util.find_spec("torch_xla") is not None, reason="torch_xla is installed")
def test_xla_without_its_package_names_the_install_command():
    for call in (lambda: resolve_device("xla"), lambda: create_updater(*pair(), device="xla")):
        with pytest.raises(ImportError, match=r"pip install .*torch_xla"):
            call()


def test_the_import_brings_in_nothing_but_torch():
    code = (
        "import sys, torch; before = set(sys.modules); import updaters; updaters.resolve_device(); "
        "print({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {'torch'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'updaters'}"


@pytest.mark.parametrize("device", [None, "cuda"])
def test_an_accelerator_anywhere_among_the_parameters_decides_the_class(device):
    with FakeTensorMode():
        model = torch.nn.ParameterList([torch.zeros(2), torch.zeros(2, device="cuda:0")])
        assert type(create_updater(model, OPTIMIZERS["sgd"](model.parameters()), device=device)) is UpdaterCuda
