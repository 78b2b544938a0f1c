"""What released programs and files rely on.

Version 0.1.0 wrote the files here with torch 2.9, and 0.2.0 those that have its number. Never rewrite them.
"""

import dataclasses
import importlib
import pickle

import pytest
import torch

import updaters
from helpers import DATA, assert_identical, batches, net, run, stepped, values

HOMES = {
    "cuda": ["UpdaterCuda", "UpdaterCudaWithScaler"],
    "devices": ["resolve_device"],
    "factory": ["create_updater"],
    "flags": ["add_updater_args", "create_updater_from_args"],
    "progress": ["NonFiniteError"],
    "result": ["StepResult"],
    "scaler": ["LossScaler"],
    "spikes": ["SkipSpikes"],
    "transforms": ["Gradients"],
    "updater": ["Updater", "UpdaterWithScaler"],
    "xla": ["UpdaterXla", "UpdaterXlaWithScaler"],
}


@pytest.mark.parametrize("module", HOMES)
def test_public_names_import_from_their_released_modules(module):
    for name in HOMES[module]:
        assert name in updaters.__all__
        assert getattr(importlib.import_module(f"updaters.{module}"), name) is getattr(updaters, name)


def test_step_result_has_exactly_its_fields():
    names = [field.name for field in dataclasses.fields(updaters.StepResult)]
    assert names == ["accumulated", "loss", "loss_scale", "grad_norm", "skipped", "nonfinite"]


def test_a_pickled_step_result_opens():
    result = torch.load(DATA / "step_result.pt", weights_only=False)
    accumulated, *tensors = dataclasses.astuple(result)
    assert (type(result), accumulated) == (updaters.StepResult, False)
    assert list(map(values, tensors)) == [11.0, 256.0, 5.0, False, False]


@pytest.mark.parametrize(
    ("file", "hook"),
    [
        ("model_with_masters.pt", b"updaters.loads\n_merge"),
        ("model_from_shards.pt", b"updaters.loads\n_share_versions"),
        ("model_with_masters_0.2.0.pt", b"updaters._weights.loads\nmerge_load"),
        ("0.3.0/model_with_masters.pt", b"updaters.hooks\nmerge_load"),
        ("model_from_shards_0.2.0.pt", b"updaters._weights.loads\nshare_versions"),
    ],
)
def test_a_whole_pickled_model_opens_and_trains(kind, file, hook):
    assert hook in (DATA / file).read_bytes()
    model = torch.load(DATA / file, weights_only=False)
    assert_identical(dict(model.state_dict()), dict(net().bfloat16().state_dict()))
    opened, fresh = kind.build(model), kind.build(net().bfloat16())
    for updater in (opened, fresh):
        run(updater, batches(2))
        updater.model.load_state_dict(net(seed=1).state_dict())
        run(updater, batches(2))
    assert_identical(*map(stepped, (opened, fresh)))


def test_a_new_pickle_of_a_model_opens_without_this_package():
    model = net(batchnorm=True).bfloat16()
    updater = updaters.Updater(model, torch.optim.SGD(model.parameters()))
    assert b"updaters" not in pickle.dumps(updater.model)
