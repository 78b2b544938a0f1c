"""States that were changed on their way, or that meet another model than the one that saved them."""

import math
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.optim import lr_scheduler

from helpers import (
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    make_optimizer,
    net,
    no_warning,
    plain_loop,
    plain_sgd,
    push,
    run,
    through_a_file,
    values,
    warns_once,
)
from updaters import Updater, UpdaterWithScaler

EAGER = Kind(Updater, "cpu")
MOMENTUM = partial(torch.optim.SGD, lr=0.25, momentum=0.5)


def merged(folder, **objects):
    dcp.save(objects, checkpoint_id=folder / "shards")
    dcp_to_torch_save(folder / "shards", folder / "merged.pt")
    return torch.load(folder / "merged.pt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("calls", [0, 1, 2, 3])
def test_shards_that_were_merged_into_one_file_resume(tmp_path, dtype, bits, calls):
    source, target = (
        EAGER.build(Weights(torch.ones(4096, dtype=dtype)), MOMENTUM, state_bits=bits, accum_steps=2) for _ in range(2)
    )
    for _ in range(calls):
        push(source, 1.0)
    saved = merged(tmp_path, model=source.model, updater=source)
    target.model.load_state_dict(saved["model"])
    target.load_state_dict(saved["updater"])
    for _ in range(calls, 4):
        push(target, 1.0)
    assert values(target.model.w[0]) == pytest.approx([0.375] * 4096, abs=0.004)


def scheduled(milestone=4):
    updater = EAGER.build(Weights([1.0]), plain_sgd())
    stages = lr_scheduler.ConstantLR(updater.optimizer), lr_scheduler.MultiStepLR(updater.optimizer, [milestone])
    updater.scheduler = lr_scheduler.SequentialLR(updater.optimizer, list(stages), [2])
    return updater


def rates(updater, count):
    return [(push(updater, 1.0), updater.get_average_lr())[1] for _ in range(count)]


@pytest.mark.parametrize("milestone", [4, 4.0, 9])
def test_a_merged_file_keeps_a_schedulers_milestones(tmp_path, milestone):
    source, target = scheduled(), scheduled(milestone)
    push(source, 1.0)
    target.load_state_dict(merged(tmp_path, updater=source)["updater"])
    assert rates(target, 6) == pytest.approx([1, 1, 1, 1, 0.1, 0.1])


def test_a_run_with_nested_schedulers_can_be_saved_again_after_a_distributed_load(tmp_path):
    updater = scheduled()
    for folder in (tmp_path / "first", tmp_path / "second"):
        push(updater, 1.0)
        dcp.save({"updater": updater}, checkpoint_id=folder)
        dcp.load({"updater": (updater := scheduled())}, checkpoint_id=folder)
    assert rates(updater, 5) == pytest.approx([1, 1, 1, 0.1, 0.1])


def ordered(step, named=True, optimizer=MOMENTUM, prefix=""):
    model = Weights([1.0], [1.0])
    parameters = list(model.named_parameters(prefix) if named else model.parameters())
    return Updater(model, optimizer(parameters[::step]))


def test_a_bare_optimizer_state_in_another_order_is_refused():
    source, target = ordered(1, prefix="module"), ordered(-1)
    push(source, 1.0, 2.0)
    before = everything(target)
    with pytest.raises(ValueError, match=r"another order.*w\.0.*w\.1"):
        target.load_state_dict(source.optimizer.state_dict())
    assert_identical(everything(target), before)


@pytest.mark.parametrize("named", [True, False])
def test_a_state_finds_parameters_in_another_order_by_name(named):
    source, target = ordered(1, named, prefix="module"), ordered(-1, named)
    push(source, 1.0, 2.0)
    target.load_state_dict(source.state_dict())
    assert [values(target.optimizer.state[each]["momentum_buffer"]) for each in target.model.w] == [[1.0], [2.0]]


def test_another_order_is_taken_without_state_or_with_a_hook_that_follows_it():
    source, target = (ordered(step, optimizer=plain_sgd()) for step in (1, -1))
    push(source, 1.0, 2.0)
    target.load_state_dict(source.state_dict())

    def reverse(_, saved):
        return {**saved, "state": {1 - index: entry for index, entry in saved["state"].items()}}

    source, target = ordered(1), ordered(-1)
    push(source, 1.0, 2.0)
    target.optimizer.register_load_state_dict_pre_hook(reverse)
    target.load_state_dict(source.state_dict())
    assert [values(target.optimizer.state[each]["momentum_buffer"]) for each in target.model.w] == [[1.0], [2.0]]


def test_layers_that_were_renamed_keep_their_state():
    source, target = EAGER.build(), EAGER.build(nn.Sequential(nn.Identity(), nn.Identity(), *net()))
    run(source, batches(1))
    target.load_state_dict(source.state_dict())
    assert_identical(target.optimizer.state_dict(), source.optimizer.state_dict())


class Versioned(Weights):
    version = 1

    def get_extra_state(self):
        return self.version

    def set_extra_state(self, version):
        if version != 1:
            raise RuntimeError("unknown version")


def edit(*path, change):
    def damage(state, _):
        for key in path[:-1]:
            state = state[key]
        state[path[-1]] = change(state[path[-1]])

    return damage


def make_gaps(_, updater):
    updater.model.w[1].data = torch.ones(4096, 2).bfloat16()[:, 0]


LATE_FAILURES = {
    "a weight with gaps": (8, make_gaps),
    "an array in the EMA": (32, edit("updater", "ema", "module.w.1", change=torch.Tensor.numpy)),
    "a sparse tensor in the EMA": (32, edit("updater", "ema", "module.w.1", change=torch.Tensor.to_sparse)),
    "extra state that is refused": (32, edit("updater", "ema", "module._extra_state", change=lambda _: 2)),
    "an array as a master": (32, edit("updater", "masters", "w.1", change=torch.Tensor.numpy)),
    "a sparse master": (32, edit("updater", "masters", "w.1", change=torch.Tensor.to_sparse)),
    "an array as a gradient": (32, edit("updater", "window", "gradients", "w.1", change=torch.Tensor.numpy)),
    "sparse codes": (8, edit("optimizer", "state", 1, "exp_avg_8bit", change=torch.Tensor.to_sparse)),
}


@pytest.mark.parametrize("case", LATE_FAILURES)
def test_a_tensor_that_cannot_be_converted_or_copied_leaves_all_as_it_was(case):
    bits, damage = LATE_FAILURES[case]
    source, target = (
        EAGER.build(Versioned(*torch.ones(2, 4096).bfloat16()), "adamw", state_bits=bits, accum_steps=2)
        for _ in range(2)
    )
    for updater, calls in ((source, 5), (target, 3)):
        updater.ema = torch.optim.swa_utils.AveragedModel(updater.model).float()
        for _ in range(calls):
            push(updater, calls, calls)
    state = through_a_file(source.state_dict())
    damage(state, target)
    before = everything(target)
    with pytest.raises(ValueError, match="Nothing was loaded"):
        target.load_state_dict(state)
    assert_identical(everything(target), before)


@pytest.mark.parametrize("optimizer", [MOMENTUM, torch.optim.Adam])
def test_weights_that_are_tensor_subclasses_resume(optimizer):
    training = pytest.importorskip("torchao.prototype.quantized_training")

    def make():
        pytest.importorskip("torchao").quantize_(model := net(), training.int8_weight_only_quantized_training())
        return Updater(model, make_optimizer(optimizer, model), accum_steps=2)

    source, target, data = make(), make(), batches(6)
    run(source, data[:3], flush=False)
    target.model.load_state_dict(source.model.state_dict())
    target.load_state_dict(source.state_dict())
    for updater in (source, target):
        torch.manual_seed(0)  # These weights are rounded at random.
        run(updater, data[3:])
    assert_identical(target.optimizer.state_dict(), source.optimizer.state_dict())
    assert torch.equal(target.model[0].weight.int_data, source.model[0].weight.int_data)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop", torch.optim.NAdam])
def test_moments_in_another_dtype_are_cast_as_torch_casts_them(kind, dtype, optimizer):
    source, target, data = kind.build(optimizer=optimizer), kind.build(optimizer=optimizer), batches(4)
    run(source, data[:2])
    saved = everything(source)
    for entry in saved["updater"]["optimizer"]["state"].values():
        entry.update({key: value.to(dtype) for key, value in entry.items() if value.ndim})
    for each in (target.model, model := net()):
        each.load_state_dict(saved["model"])
    target.load_state_dict(saved["updater"])
    (plain := make_optimizer(optimizer, model)).load_state_dict(saved["updater"]["optimizer"])
    run(target, data[2:])
    assert_same_weights(target.model, plain_loop(data[2:], lambda _: plain, model))


ODD_VALUES = {
    "exp_avg_sq of w.0 is negative": (32, edit("optimizer", "state", 0, "exp_avg_sq", change=torch.neg)),
    "exp_avg_sq_scale of w.0 is negative": (8, edit("optimizer", "state", 0, "exp_avg_sq_scale", change=torch.neg)),
    "module.w.0 of the ema is not finite": (32, edit("updater", "ema", "module.w.0", change=lambda x: x * math.nan)),
    "master of w.0 is not finite": (32, edit("updater", "masters", "w.0", change=lambda x: x * math.inf)),
    "scale of the open window is not finite": (32, edit("updater", "window", "scale", change=lambda _: math.nan)),
    "scale of the open window is negative": (32, edit("updater", "window", "scale", change=lambda _: -1.0)),
}


@pytest.mark.parametrize("words", ODD_VALUES)
def test_a_value_that_will_spoil_the_run_is_loaded_with_a_warning(words):
    bits, damage = ODD_VALUES[words]
    model = Weights(torch.ones(4096).bfloat16())
    updater = Kind(UpdaterWithScaler, "cpu").build(model, "adamw", state_bits=bits, accum_steps=2)
    updater.ema = ModelEmaV3(model).float()
    for _ in range(3):
        push(updater, 1.0)
    damage(state := through_a_file(updater.state_dict()), updater)
    with warns_once(words):
        updater.load_state_dict(state)


@no_warning
def test_a_mask_in_the_ema_and_an_overflow_in_the_window_are_no_odd_values():
    model = Weights([1.0])
    model.register_buffer("mask", torch.tensor(-math.inf))
    updater = EAGER.build(model, accum_steps=2, ema=ModelEmaV3(model))
    push(updater, math.inf)
    updater.load_state_dict(through_a_file(updater.state_dict()))
