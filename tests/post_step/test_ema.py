"""The moving average of the weights."""

import copy

import pytest
import torch
from timm.utils import ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from helpers import (
    Weights,
    net,
    plain_sgd,
    push,
    values,
)
from updaters import Updater


@pytest.mark.parametrize(
    "make", [ModelEmaV3, lambda m, decay: AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(decay))]
)
def test_the_ema_of_half_weights_is_fed_from_the_masters(kind, make):
    model = Weights([1.0], [2.0]).bfloat16().to(kind.device)
    model.w[1].requires_grad_(False)
    weights = list(model.w)
    updater = kind.build(model, plain_sgd(2.0**-14), ema=make(copy.deepcopy(model).float(), decay=0.9))
    expected = 1 - 2.0**-14
    for count in range(1, 21):
        push(updater, [1.0], None)
        expected = 0.9 * expected + 0.1 * (1 - count * 2.0**-14)
    updater.flush()
    assert values(model.w[0]) == [1.0]
    assert [values(each)[0] for each in updater.ema.module.w] == pytest.approx([expected, 2.0], abs=1e-6)
    assert all(now is before for now, before in zip(model.w, weights, strict=True))


def test_a_loaded_ema_survives_the_first_update_after_an_assigned_count(kind):
    """timm's EMA takes a count of 1 as its cue to copy the model."""
    updater = kind.build(Weights([0.0]), plain_sgd(), ema=ModelEmaV3(Weights([9.0]).to(kind.device), decay=0.5))
    updater.num_updates = 50
    push(updater, [1.0])
    updater.flush()
    assert values(updater.ema.module.w[0]) == [4.0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("library", ["ema_pytorch", "diffusers"])
def test_an_ema_with_another_interface_is_refused_at_build(library, dtype):
    model = net().to(dtype)
    if library == "ema_pytorch":
        ema = pytest.importorskip("ema_pytorch").EMA(model)
    else:
        ema = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters())
    with pytest.raises((TypeError, ValueError), match=r"ema=.*EMA") as refusal:
        Updater(model, plain_sgd()(model.parameters()), ema=ema)
    assert "ema.float()" not in str(refusal.value), "this EMA holds the trained model, which that would cast"


def test_a_deferred_call_sees_timms_ema_up_to_date_beside_a_frozen_half_base(kind):
    kind.not_on_xla("its step closures run after the next call")
    model, seen = Weights([0.0], torch.zeros(1).bfloat16()), []
    model.w[1].requires_grad_(False)
    updater = kind.build(model, plain_sgd(), ema=ModelEmaV3(model, decay=0.5).float().to(kind.device))
    for _ in range(3):
        push(updater, [1.0], None)
        updater.after_step(lambda: seen.extend(values(updater.ema.module.w[0])))
    updater.flush()
    assert seen == [-1.0, -1.5, -2.25]


@pytest.mark.parametrize("model", [None, "list"])
def test_an_ema_that_does_not_cover_a_list_of_modules_is_refused(model):
    modules = torch.nn.ModuleList([net(), net()])
    with pytest.raises(ValueError, match="ModuleList"):
        Updater(model and list(modules), plain_sgd()(modules.parameters()), ema=ModelEmaV3(modules[0]))
