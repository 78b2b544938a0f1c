"""The moving average of the weights."""

import copy
from functools import partial

import pytest
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from helpers import (
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    net,
    on_cpu,
    plain_loop,
    plain_sgd,
    push,
    run,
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


EMAS = {
    "timm": partial(ModelEmaV3, decay=0.5),
    "timm without buffers": partial(ModelEmaV3, decay=0.5, exclude_buffers=True),
    "timm's older": partial(ModelEmaV2, decay=0.5),
    "torch": partial(AveragedModel, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
}
CHANGES = {
    "parametrized": lambda model: parametrize.register_parametrization(model[1], "weight", nn.Identity()),
    "pruned": lambda model: prune.identity(model[1], "weight"),
    "added": lambda model: model[0].add_module("norm", nn.LayerNorm(3).to(model[0].weight.device)),
}


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))


@pytest.mark.filterwarnings("ignore:Nothing trains")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("make", EMAS)
def test_an_ema_that_no_longer_matches_is_named_before_anything_moves(kind, make, change):
    if change == "parametrized":
        kind.not_on_xla("torch's parametrizations leave XLA tensors that cannot be written to")
    updater = kind.build(normed())
    updater.ema = EMAS[make](updater.model)
    run(updater, batches(2))
    CHANGES[change](updater.model)
    before = on_cpu([*updater.model.parameters(), *updater.ema.parameters()])
    with pytest.raises(ValueError, match=r"its 1\.weight no longer matches the model's"):
        run(updater, batches(1))
    assert_identical([*updater.model.parameters(), *updater.ema.parameters()], before)
    CHANGES[change](updater.ema.module)
    run(updater, batches(1))
    assert updater.num_updates == 3


def test_an_ema_may_name_its_modules_otherwise_and_lack_the_last_ones():
    model, reference = normed(), ModelEmaV3(normed(), decay=0.5)
    renamed = ModelEmaV3(nn.ModuleDict({"linear": model[0], "norm": model[1]}), decay=0.5)
    shorter = ModelEmaV3(model[:1], decay=0.5)
    counts = iter([1, 2, 3])
    plain_loop(batches(3), model=normed(), after=lambda each: reference.update(each, step=next(counts)))
    for ema, expected in ((renamed, reference), (shorter, reference.module[0])):
        run(Kind(Updater, "cpu").build(nn.Sequential(normed()), ema=ema), batches(3))
        assert_same_weights(ema, expected)


class Qlora(nn.Module):
    def __init__(self, storage):
        super().__init__()
        torch.manual_seed(0)
        linear = pytest.importorskip("bitsandbytes").nn.Linear4bit
        self.base = linear(128, 128, bias=False, quant_type="nf4", quant_storage=storage).to("cpu")
        self.adapter = nn.Parameter(torch.zeros(128))

    def forward(self, inputs):
        return self.base(inputs) + self.adapter


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("make", EMAS)
def test_an_ema_of_qlora_averages_the_adapter_and_keeps_the_bits_of_the_base(make, storage):
    model = Qlora(storage)
    bits, ema = model.base.weight.data.view(torch.uint8).clone(), EMAS[make](model)
    updater = Updater(model, plain_sgd()([model.adapter]), ema=ema)
    for _ in range(3):
        updater.apply(model(torch.ones(1, 128)).sum())
    assert values(ema.module.adapter) == [-2.125 if make == "timm's older" else -2.25] * 128
    assert [torch.equal(each.base.weight.data.view(torch.uint8), bits) for each in (model, ema.module)] == [True, True]


def test_half_adapters_beside_a_quantised_base_get_advice_that_spares_the_base():
    model = Qlora(torch.bfloat16)
    model.adapter.data = model.adapter.data.bfloat16()
    with pytest.raises(ValueError, match="leave quantised ones alone") as refusal:
        Updater(model, plain_sgd()([model.adapter]), ema=ModelEmaV3(model))
    assert "ema.float()" not in str(refusal.value)


@pytest.mark.parametrize("make", EMAS)
def test_a_frozen_half_weight_is_copied_until_it_is_thawed(make):
    model = Weights([0.0], torch.zeros(1).bfloat16())
    model.w[1].requires_grad_(False)
    updater = Updater(model, plain_sgd()(model.parameters()), ema=EMAS[make](model))
    push(updater, [1.0], None)
    model.w[1].fill_(3.0)
    push(updater, [1.0], None)
    assert values(updater.ema.module.w[1]) == [3.0]
    model.w[1].requires_grad_(True)
    with pytest.raises(ValueError, match=r"ema\.float\(\)"):
        push(updater, [1.0], [1.0])
    assert values(model.w[0]) == [-2.0]


def test_an_ema_that_replaces_a_dropped_one_moves():
    """Python often gives the new one the old one's `id`."""
    updater = Updater(model := Weights([0.0]), plain_sgd()(model.parameters()))
    for _ in range(12):
        updater.ema = None
        updater.ema = ModelEmaV3(model, decay=0.5)
        start = model.w[0].item()
        push(updater, [1.0])
        assert updater.ema.module.w[0].item() < start


def test_an_ema_follows_a_pruned_layer_whose_weight_keeps_its_place():
    model = torch.nn.Linear(2, 1, bias=False)
    updater = Updater(model, plain_sgd()(model.parameters()), ema=ModelEmaV3(model, decay=0.0, exclude_buffers=True))
    prune.identity(model, "weight")
    updater.apply(model(torch.ones(2)).sum())
    assert torch.equal(updater.ema.module.weight, model.weight_orig)
