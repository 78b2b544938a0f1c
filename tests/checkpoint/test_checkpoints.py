"""Saving and resuming, also to and from other libraries."""

import copy
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from timm.models import resume_checkpoint
from timm.scheduler import CosineLRScheduler
from timm.utils import CheckpointSaver, ModelEmaV3, NativeScaler
from torch import nn

from helpers import (
    DATA,
    OPTIMIZERS,
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    loss_of,
    net,
    plain_loop,
    poisoned,
    push,
    run,
    stepped,
    through_a_file,
    values,
    warns_once,
)
from updaters import LossScaler, SkipSpikes, Updater, UpdaterWithScaler

EAGER = Kind(UpdaterWithScaler, "cpu")
FORMAT_1 = DATA / "format_1.pt"


def full(kind, seed=0):
    """An updater that has every kind of state."""
    fields = {"scaler_kwargs": {"init_scale": 64.0, "growth_interval": 2, "hysteresis": 2}} if kind.scales else {}
    model = net(seed, batchnorm=True).bfloat16()
    updater = kind.build(model, "adamw", clip_value=0.5, accum_steps=2, transforms=[SkipSpikes()], **fields)
    cosine = CosineLRScheduler(updater.optimizer, 20, t_in_epochs=False)
    updater.scheduler = [cosine, torch.optim.lr_scheduler.MultiStepLR(updater.optimizer, [3])]
    updater.ema = ModelEmaV3(updater.model, use_warmup=True).float()
    return updater


def rough_batches():
    data = batches(13, sizes=(2, 7, 4))
    data[4], data[7] = poisoned(data[4]), poisoned(data[7])
    return data


def resume(updater, saved, model_first=True):
    steps = [lambda: updater.model.load_state_dict(saved["model"]), lambda: updater.load_state_dict(saved["updater"])]
    for step in steps if model_first else reversed(steps):
        step()
    return updater


@pytest.mark.parametrize("model_first", [True, False])
def test_resume_from_any_call_is_bit_identical(kind, model_first):
    data, unbroken, saving = rough_batches(), full(kind), full(kind)
    run(unbroken, data, weighted=True)
    for call in range(len(data)):
        saved = through_a_file(everything(saving))
        if kind.device != "xla" or call in (3, 8):
            resumed = resume(full(kind, seed=1), saved, model_first)
            run(resumed, data[call:], weighted=True)
            assert_identical(everything(resumed), everything(unbroken))
        run(saving, data[call : call + 1], weighted=True, flush=False)


def test_a_state_moves_between_this_class_and_the_eager_one(kind):
    data, other = batches(9), Kind(Updater if kind.scales else UpdaterWithScaler, "cpu")
    updater = None
    for index, each in enumerate((other, kind, other)):
        saved = updater and through_a_file({"model": everything(updater)["model"], "updater": updater.state_dict()})
        updater = each.build(net(index), "adam", accum_steps=2, clip_value=0.5)
        run(resume(updater, saved) if saved else updater, data[3 * index : 3 * index + 3], flush=index == 2)
    unbroken = other.build(net(), "adam", accum_steps=2, clip_value=0.5)
    run(unbroken, data)
    assert_same_weights(updater.model, unbroken.model)


def recipe(model, optimizer, scaler, data):
    for batch in data:
        scaler.scale(loss_of(model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("key", ["grad_scaler", "amp_scaler"])
def test_both_ways_with_a_plain_optimizer_and_gradscaler(scaled_kind, key):
    data, model = batches(9), net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, foreach=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    recipe(model, optimizer, scaler, data[:3])

    updater = scaled_kind.build(copy.deepcopy(model), "adamw")
    updater.load_state_dict({"optimizer": optimizer.state_dict(), key: scaler.state_dict(), "epoch": 3})
    assert updater.optimizer.param_groups[0]["foreach"] is None
    run(updater, data[3:6])
    assert all(state["step"] == 3 for state in optimizer.state.values()), "the loaded state was written to"

    state = through_a_file(updater.state_dict())
    assert set(state) == {"optimizer", "grad_scaler", "updater"}
    model.load_state_dict(updater.model.state_dict())
    optimizer.load_state_dict(state["optimizer"])
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(state["grad_scaler"])
    recipe(model, optimizer, scaler, data[6:])
    assert (scaler.get_scale(), optimizer.param_groups[0]["fused"]) == (8.0 * 2**4, None)
    assert_same_weights(model, plain_loop(data, "adamw"))


def test_a_bare_optimizer_state_of_half_weights_is_widened_and_keeps_the_scale():
    model = net().bfloat16()
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    plain_loop(batches(1), lambda _: optimizer, model)
    updater = EAGER.build(copy.deepcopy(model), "adamw")
    updater.load_state_dict(optimizer.state_dict())
    assert {state["exp_avg"].dtype for state in updater.optimizer.state.values()} == {torch.float32}
    assert updater.scaler.get_scale() == 256.0


def test_a_timm_checkpoint_needs_num_updates_for_timms_scheduler(tmp_path):
    model, scaler = net(), NativeScaler("cpu")
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    scaler(loss_of(model, batches(1)[0]), optimizer)
    CheckpointSaver(model, optimizer, amp_scaler=scaler, checkpoint_dir=str(tmp_path)).save_checkpoint(0, 1.0)
    checkpoint = torch.load(tmp_path / "last.pth.tar")

    updater = EAGER.build(optimizer="adamw")
    updater.scheduler = CosineLRScheduler(updater.optimizer, 10, t_in_epochs=False)
    with pytest.raises(ValueError, match="num_updates="):
        updater.load_state_dict(checkpoint)
    updater.load_state_dict(checkpoint, num_updates=5)
    assert (updater.num_updates, updater.scaler.get_scale()) == (5, 2.0**16)
    assert updater.get_average_lr() == pytest.approx(0.005)


def test_timms_saver_and_resume_take_the_updater_as_the_optimizer(tmp_path):
    first, second, third = (full(EAGER, seed) for seed in range(3))
    run(first, rough_batches()[:3], weighted=True, flush=False)
    saver = CheckpointSaver(first.model, first, amp_scaler=first.scaler, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(0, 1.0)
    path = str(tmp_path / "last.pth.tar")
    assert resume_checkpoint(second.model, path, optimizer=second, loss_scaler=second.scaler) == 1
    resume(third, {"model": first.model.state_dict(), "updater": torch.load(path)})
    assert_identical(everything(second), everything(first))
    assert_identical(everything(third), everything(first))


def test_a_layer_that_was_unfrozen_resumes_with_its_master(kind):
    first = kind.build(Weights([1.0], [1.0]).bfloat16(), "adamw")
    push(first, [1.0], [1.0])
    model = Weights([1.0], [1.0]).bfloat16()
    model.w[1].requires_grad_(False)
    second = resume(kind.build(model, "adamw"), everything(first))
    assert_identical(everything(second), everything(first))


def test_the_streak_of_failures_is_saved(kind):
    first, second = (kind.build(Weights([1.0]), max_skips=2) for _ in range(2))
    push(first, [math.nan])
    second.load_state_dict(first.state_dict())
    with pytest.raises(FloatingPointError):
        push(second, [math.nan])
        second.flush()


def other_optimizer(state):
    return {"optimizer": OPTIMIZERS["sgd"](net(batchnorm=True).parameters()).state_dict()}


def to_meta(tensors, key):
    tensors[key] = tensors[key].to("meta")


DAMAGE = {
    "format version is 5": lambda state: state["updater"].update(version=5),
    r"0\.weight has shape": lambda state: state["updater"]["parameters"]["0.weight"].__setitem__(1, [9]),
    "exp_avg of 3.bias": lambda state: state["optimizer"]["state"][4].update(exp_avg=torch.ones(9)),
    "groups of sizes": lambda state: state["optimizer"]["param_groups"][0]["params"].pop(),
    "2 optimizer": lambda state: state.update(optimizer=[state["optimizer"]] * 2),
    "lacks amsgrad|lacks betas": lambda state: (state.clear(), state.update(other_optimizer(state))),
    "no 'optimizer'": lambda state: state.pop("optimizer"),
    "schedulers": lambda state: state["updater"]["schedulers"].pop(),
    "KeyError..count": lambda state: state["updater"]["transforms"][0]["state"].clear(),
    "has an ema": lambda state: state["updater"].update(ema=None),
    "its ema": lambda state: state["updater"]["ema"].popitem(),
    "master of 1.weight": lambda state: state["updater"]["masters"].update({"1.weight": torch.ones(9)}),
    "window": lambda state: state["updater"].pop("window"),
    "state/0/0.weight/exp_avg, which is missing": lambda state: state["optimizer"]["state"].clear(),
    "scale=nan": lambda state: state["grad_scaler"].update(scale=math.nan),
    "masters": lambda state: state["updater"]["masters"].pop("1.weight"),
    "exp_avg_sq": lambda state: state["optimizer"]["state"][2].pop("exp_avg_sq"),
    "gradients": lambda state: state["updater"]["window"]["gradients"].clear(),
    "num_updates": lambda state: state["updater"].update(num_updates=-1),
    "nonfinite_streak": lambda state: state["updater"].update(nonfinite_streak=-1),
    "count": lambda state: state["updater"]["window"].update(count=-1),
    "step": lambda state: state["optimizer"]["state"][2]["step"].fill_(-1),
    "masters.*meta|meta.*masters": lambda state: to_meta(state["updater"]["masters"], "3.bias"),
    "exp_avg.*meta|meta.*exp_avg": lambda state: to_meta(state["optimizer"]["state"][4], "exp_avg"),
    "ema.*meta|meta.*ema": lambda state: to_meta(state["updater"]["ema"], "module.3.bias"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_state_that_does_not_fit_is_refused_whole(words):
    source, target, twin = full(EAGER, seed=1), full(EAGER), full(EAGER)
    run(source, batches(7), flush=False)
    state = through_a_file(source.state_dict())
    DAMAGE[words](state)
    for updater in (target, twin):
        run(updater, batches(3), flush=False)
    with pytest.raises(ValueError, match=words):
        target.load_state_dict(state, num_updates=1)
    for updater in (target, twin):
        run(updater, batches(3))
    assert_identical(everything(target), everything(twin))


def test_state_in_another_layout_is_brought_into_the_parameters():
    first, second = (EAGER.build(nn.Conv2d(2, 2, 2), "adamw") for _ in range(2))
    first.apply(first.model(torch.ones(1, 2, 2, 2)).sum())
    weight = second.model.to(memory_format=torch.channels_last).weight
    second.load_state_dict(first.state_dict())
    assert second.optimizer.state[weight]["exp_avg"].stride() == weight.stride()


def test_format_1_still_opens_whole():
    """The file holds `full(EAGER)` after 9 weighted calls, and the masters after the other 4. Never rewrite it."""
    saved = torch.load(FORMAT_1, weights_only=True)
    updater = resume(full(EAGER, seed=1), saved)
    state = updater.state_dict()
    new, old = state["updater"], saved["updater"]["updater"]
    for key in ("num_updates", "nonfinite_streak", "ema"):
        assert_identical(new[key], old[key])
    assert_identical(list(new["masters"].values()), list(old["masters"].values()))
    assert_identical(list(new["window"]["gradients"].values()), list(old["window"]["gradients"].values()))
    assert_identical(new["running_stats"]["values"], old["running_stats"])
    assert new["transforms"][0]["state"] == old["transforms"][0]["state"] | {"streak": 0}
    assert_identical(state["optimizer"]["state"], saved["updater"]["optimizer"]["state"])
    assert state["grad_scaler"] == saved["updater"]["grad_scaler"]
    run(updater, saved["batches"], weighted=True)
    assert (updater.num_updates, updater.get_average_lr()) == (5, pytest.approx(saved["lr"]))
    for master, expected in zip(stepped(updater), saved["masters"], strict=True):
        assert values(master.flatten()) == pytest.approx(values(expected.flatten()), abs=1e-3)


@pytest.mark.parametrize(("saved", "dynamic"), [(True, False), (False, True), (False, False)])
def test_a_load_leaves_a_scaler_dynamic_or_static(saved, dynamic):
    scaler = LossScaler(init_scale=128.0, dynamic=dynamic)
    scaler.load_state_dict(LossScaler(init_scale=4096.0, dynamic=saved).state_dict())
    assert (scaler.dynamic, scaler.get_scale()) == (dynamic, 4096.0 if dynamic else 128.0)


def test_the_scaler_key_of_torchs_recipe_is_read(scaled_kind):
    updater = scaled_kind.build()
    for scaler, expected in ({"mean": 0.5}, 256.0), (torch.amp.GradScaler("cpu", 8.0).state_dict(), 8.0):
        updater.load_state_dict({"optimizer": updater.optimizer.state_dict(), "scaler": scaler})
        assert updater.scaler.get_scale() == expected


def test_an_ema_is_loaded_with_its_modules_versions(kind):
    updater, versions = kind.build(ema=ModelEmaV3(net().to(kind.device))), []
    updater.ema.register_load_state_dict_pre_hook(lambda _, __, ___, metadata, *____: versions.append(dict(metadata)))
    updater.load_state_dict(through_a_file(updater.state_dict()))
    assert versions == [{"version": 1}]


def test_numpy_arguments_are_saved_as_plain_numbers(scaled_kind):
    fields = {"scaler_kwargs": {"growth_factor": np.float64(2)}, "transforms": [SkipSpikes(memory=np.int64(9))]}
    updater = scaled_kind.build(Weights([0.0]), accum_steps=np.int64(2), **fields)
    updater.load_state_dict(updater.state_dict(), num_updates=np.int64(3))
    push(updater, [1.0])
    assert through_a_file(updater.state_dict())["updater"]["window"]["unit"] == 2


def test_a_moment_that_is_not_finite_is_loaded_with_a_warning(kind):
    source, target = (kind.build(Weights([1.0]), "adamw") for _ in range(2))
    push(source, [1.0])
    state = through_a_file(source.state_dict())
    state["optimizer"]["state"][0]["exp_avg_sq"].fill_(math.nan)
    with warns_once("exp_avg_sq"):
        target.load_state_dict(state)
    assert_identical(target.state_dict(), state)


def test_a_parameter_that_has_had_no_gradient_yet_is_no_damage(kind):
    first, second = (kind.build(Weights([1.0], [1.0]).bfloat16(), "adamw", accum_steps=2) for _ in range(2))
    for _ in range(3):
        push(first, [1.0], None)
    resume(second, through_a_file(everything(first)))
    for updater in (first, second):
        push(updater, [1.0], [1.0])
    assert_identical(everything(second), everything(first))


PARTS = {
    "ema": lambda updater: ModelEmaV3(updater.model).float(),
    "scheduler": lambda updater: torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 1.0),
    "transforms": lambda updater: [SkipSpikes()],
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("change", ["added", "dropped"])
def test_without_strict_a_part_that_one_side_lacks_gets_a_warning_and_the_rest_loads(kind, part, change):
    source, target = (kind.build(net(seed).bfloat16(), "adamw") for seed in (0, 1))
    owner = target if change == "added" else source
    setattr(owner, part, PARTS[part](owner))
    run(source, batches(2))
    saved = through_a_file(everything(source))
    target.model.load_state_dict(saved["model"])
    with pytest.raises(ValueError, match="strict=False"):
        target.load_state_dict(saved["updater"])
    with warns_once(f"(?i){part.rstrip('s')}"):
        target.load_state_dict(saved["updater"], strict=False)
    for updater in (source, target):
        run(updater, batches(2))
    assert target.num_updates == 4
    assert_identical(*(each.state_dict()["updater"]["masters"] for each in (target, source)))


def test_without_strict_a_scheduler_of_another_kind_starts_at_the_saved_count(kind):
    source, target = (kind.build(transforms=[SkipSpikes()]) for _ in range(2))
    source.scheduler = torch.optim.lr_scheduler.ExponentialLR(source.optimizer, 0.9)
    target.scheduler = CosineLRScheduler(target.optimizer, 6, t_in_epochs=False)
    run(source, batches(3))
    with warns_once("scheduler"):
        target.load_state_dict(through_a_file(source.state_dict()), strict=False)
    assert (target.num_updates, target.get_average_lr()) == (3, pytest.approx(0.05))
    assert target.transforms[0].state_dict() == source.transforms[0].state_dict()


def test_without_strict_a_damaged_state_is_still_refused():
    source, target = full(EAGER, seed=1), full(EAGER)
    run(source, batches(4))
    state, before = through_a_file(source.state_dict()), everything(target)
    del state["updater"]["masters"]["1.weight"]
    with pytest.raises(ValueError, match="masters"):
        target.load_state_dict(state, strict=False)
    assert_identical(everything(target), before)


def test_timms_own_resume_opens_the_savers_file_once_the_optimizer_is_taken_out(tmp_path):
    updater, data, path = EAGER.build(optimizer="adamw"), batches(4), str(tmp_path / "last.pth.tar")
    run(updater, data[:2])
    CheckpointSaver(updater.model, updater, checkpoint_dir=str(tmp_path)).save_checkpoint(0, 1.0)
    checkpoint = torch.load(path)
    torch.save({**checkpoint, "optimizer": checkpoint["optimizer"]["optimizer"]}, path)

    model = net(seed=1)
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    resume_checkpoint(model, path, optimizer=optimizer)
    assert_same_weights(plain_loop(data[2:], lambda _: optimizer, model), plain_loop(data, "adamw"))


@pytest.mark.parametrize("call", ["flush", "state_dict", "load_state_dict"])
def test_training_goes_on_after_a_first_call_inside_inference_mode(kind, call):
    def train(context):
        updater = full(kind)
        if call == "load_state_dict":
            with context:
                updater.load_state_dict(saved)
        else:
            run(updater, batches(1), flush=False)
            with context:
                getattr(updater, call)()
        run(updater, batches(4))
        updater.load_state_dict(updater.state_dict())
        return everything(updater)

    source = full(kind)
    run(source, batches(3), flush=False)
    saved = through_a_file(source.state_dict())
    assert_identical(train(torch.inference_mode()), train(nullcontext()))


def test_without_strict_a_new_torch_scheduler_starts_from_its_own_rate(kind):
    source, target = kind.build(), kind.build()
    source.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(source.optimizer, 2)
    target.scheduler = torch.optim.lr_scheduler.StepLR(target.optimizer, 10)
    run(source, batches(2))
    with warns_once("scheduler"):
        target.load_state_dict(source.state_dict(), strict=False)
    assert (source.get_average_lr(), target.get_average_lr()) == (0.0, 0.1)


def test_a_transforms_own_state_may_hold_a_negative_step():
    class Counter:
        __call__ = load_state_dict = staticmethod(lambda _: None)
        state_dict = staticmethod(lambda: {"step": -1})

    updater = EAGER.build(transforms=[Counter()])
    updater.load_state_dict(updater.state_dict(), num_updates=2)
    assert updater.num_updates == 2
