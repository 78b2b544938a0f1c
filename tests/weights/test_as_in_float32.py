"""What a program does to the optimizer between updates has the result that it has in float32."""

import copy

import pytest
import torch
from timm.optim import Lookahead
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from helpers import Kind, Weights, assert_identical, no_warning, plain_sgd, push, through_a_file, values
from updaters import Average, Updater, create_updater

pytestmark = no_warning
CPU = Kind(Updater, "cpu")
bits = pytest.mark.parametrize("bits", [32, 8])


def precise(updater):
    return updater.export_weights()["w.0"].mean().item()


def test_lookaheads_sync_reaches_the_model(kind):
    updater = kind.build(Weights([1.0]).bfloat16(), lambda each: Lookahead(plain_sgd(0.125)(each), k=2))
    for _ in range(3):
        push(updater, [1.0])
    updater.transforms = [lambda _: updater.optimizer.sync_lookahead()]  # It passes over what has no gradient.
    push(updater, [0.0])
    assert values(updater.model.w[0]) == [0.6875]


def test_schedule_frees_eval_reaches_the_model_and_loses_no_digits():
    schedulefree, seen = pytest.importorskip("schedulefree"), []
    for dtype in (torch.float32, torch.bfloat16):
        updater = CPU.build(Weights([1.0]).to(dtype), lambda each: schedulefree.AdamWScheduleFree(each, lr=0.05))
        for _ in range(6):
            updater.optimizer.train()
            push(updater, [1.0])
            updater.optimizer.eval()
        seen.append((updater.model.w[0].bfloat16().item(), precise(updater)))
    assert seen[0] == seen[1]


def test_a_tag_that_is_set_after_the_build_reaches_the_step(kind):
    class Tagged(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data.sub_(param.grad * getattr(param, "lr_mul", 1))

    updater = kind.build(Weights([0.0]).bfloat16(), Tagged)
    push(updater, [1.0])
    updater.model.w[0].lr_mul = 5
    push(updater, [1.0])
    assert values(updater.model.w[0]) == [-6.0]


def two_updaters(*state_bits):
    trunk = Weights(torch.ones(4096)).bfloat16()
    return [Updater(trunk, plain_sgd(2**-12)(trunk.parameters()), state_bits=each) for each in state_bits]


def test_two_updaters_on_one_trunk_keep_each_others_digits():
    updaters = two_updaters(32, 32)
    for updater in updaters * 50:
        push(updater, 1.0)
    assert list(map(precise, updaters)) == [1 - 100 * 2**-12] * 2


@pytest.mark.parametrize("state_bits", [(8, 8), (32, 8), (8, 32)])
def test_in_8_bits_the_earlier_of_them_is_refused_until_the_later_is_closed(state_bits):
    earlier, later = two_updaters(*state_bits)
    push(later, 1.0)
    with pytest.raises(RuntimeError, match=r"later updater trains w\.0 too"):
        push(earlier, 1.0)
    later.close()
    assert not push(earlier, 1.0).skipped
    two_updaters(*state_bits)[0].close()


@bits
@pytest.mark.parametrize("way", ["close", "load"])
def test_adam_trains_on_from_state_that_was_float16(bits, way):
    def train(updater, steps):
        for _ in range(steps):
            push(updater, 1e-4 * torch.randn(4096, generator=generator))

    def moved(interrupted):
        generator.manual_seed(0)
        model = Weights(torch.zeros(4096)).half()
        updater = create_updater(model, optimizer := torch.optim.Adam(model.parameters(), 1e-3), state_bits=bits)
        train(updater, 300)
        if interrupted:
            updater.close()
            if way == "load":
                state, optimizer = optimizer.state_dict(), torch.optim.Adam(model.parameters())
                optimizer.load_state_dict(state)
            assert not optimizer.state[model.w[0]]["exp_avg_sq"].any()
            updater = create_updater(model, optimizer, state_bits=bits)
        before = model.w[0].float()
        train(updater, 10)
        return (model.w[0] - before).norm().item()

    generator = torch.Generator()
    assert moved(True) == pytest.approx(moved(False), rel=0.1)


@bits
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("model_first", [True, False])
def test_a_run_that_is_saved_the_usual_way_resumes_exactly(bits, optimizer, model_first):
    first, second = (CPU.build(Weights(torch.rand(4096), [1.0]).bfloat16(), optimizer, state_bits=bits) for _ in "12")
    gradient = torch.randn(4096)
    for updater in (first, first, second):
        push(updater, gradient, [0.01])
    loads = [(second.model, first.model.state_dict()), (second.optimizer, first.optimizer.state_dict())]
    for target, state in loads if model_first else reversed(loads):
        target.load_state_dict(through_a_file(state))
    for updater in (first, second):
        push(updater, gradient, [0.01])
    assert_identical(second.export_weights(), first.export_weights())


def test_an_optimizers_state_with_masters_loads_into_one_in_8_bits():
    first = CPU.build(Weights(torch.rand(4096) + 1).bfloat16(), "adamw")
    push(first, torch.randn(4096))
    second = CPU.build(copy.deepcopy(first.model), "adamw", state_bits=8)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    torch.testing.assert_close(second.export_weights(), first.export_weights(), rtol=2**-15, atol=0)


class Fused(nn.Module):
    """One matrix, which is saved as two."""

    def __init__(self):
        super().__init__()
        self.w13 = nn.Parameter(torch.ones(2, 4096))
        self.register_state_dict_post_hook(split)
        self.register_load_state_dict_pre_hook(join)


def split(module, state, prefix, _):
    state[f"{prefix}w1"], state[f"{prefix}w3"] = state.pop(f"{prefix}w13").clone().unbind()


def join(module, state, prefix, *_):
    state[f"{prefix}w13"] = torch.stack([state.pop(f"{prefix}w1"), state.pop(f"{prefix}w3")])


@bits
def test_the_parts_of_a_matrix_that_a_hook_splits_are_precise(bits):
    updater = CPU.build(nn.Sequential(Fused()).bfloat16(), plain_sgd(2**-12), averages=[Average(0.5)], state_bits=bits)
    updater.import_weights({"0.w1": torch.full((4096,), 1.5 + 2**-11), "0.w3": torch.full((4096,), 1.25)})
    updater.apply(updater.model[0].w13.sum())
    exports = updater.export_weights(), updater.export_weights(average=0)
    assert [{key: x.mean().item() for key, x in each.items()} for each in exports] == [
        {"0.w1": 1.5 + 2**-11 - step, "0.w3": 1.25 - step} for step in (2**-12, 2**-13)
    ]
    assert updater.export_weights(torch.float16)["0.w1"].dtype is torch.float16


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_import_takes_the_older_files_that_load_state_dict_takes():
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    state = {key: x for key, x in old.state_dict().items() if "num_batches" not in key}
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    reference, updater = copy.deepcopy(model), CPU.build(model.bfloat16())
    before = updater.export_weights()
    with pytest.raises(ValueError, match="unknown extra"):
        updater.import_weights(state | {"extra": torch.ones(1)})
    assert_identical(updater.export_weights(), before)
    reference.load_state_dict(dict(state))
    assert updater.import_weights(state) == ([], [])
    torch.testing.assert_close(
        updater.export_weights(), dict(reference.state_dict()), atol=0, rtol=0, check_dtype=False
    )


def test_an_import_of_which_nothing_matches_is_refused_with_a_key_of_each_side():
    updater = CPU.build(Weights([1.0]))
    with pytest.raises(ValueError, match=r"'model\.w\.0'.*'w\.0'"):
        updater.import_weights({"model.w.0": torch.zeros(1)}, strict=False)


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_torchs_own_helpers_save_and_load_the_masters(make):
    first, second = (CPU.build(Weights([1.0]).bfloat16(), lambda each: make(each, lr=1e-5)) for _ in range(2))
    push(first, [1.0])
    model, optimizer = copy.deepcopy(get_state_dict(first.model, first.optimizer))
    set_state_dict(second.model, second.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    push(first, [1.0]), push(second, [1.0])
    assert precise(second) == precise(first) != 1


def test_a_layer_that_was_thawed_after_the_build_gets_its_saved_master():
    first, second = (Weights([1.0], [1.0]).bfloat16() for _ in range(2))
    second.w[0].requires_grad_(False)
    first, second = (CPU.build(each, plain_sgd(2**-12)) for each in (first, second))
    push(first, [1.0], [1.0])
    second.model.requires_grad_(True)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert precise(second) == 1 - 2**-12


def test_an_optimizers_own_method_may_run_inside_averaged():
    make = pytest.importorskip("schedulefree").AdamWScheduleFree
    updater = CPU.build(Weights([1.0]).bfloat16(), lambda each: make(each, lr=0.05), averages=[Average(0.5)])
    updater.optimizer.train()
    push(updater, [1.0]), push(updater, [1.0])
    before = precise(updater)
    with updater.averaged():
        updater.optimizer.eval(), updater.optimizer.train()
    assert precise(updater) == before


@pytest.mark.parametrize("make", [torch.optim.RMSprop, torch.optim.Adagrad])
def test_other_float16_state_that_has_underflowed_makes_no_step_larger(make):
    model, steps = Weights([0.0]).half(), []
    updater = create_updater(model, optimizer := make(model.parameters(), lr=1e-3), loss_scale=1024)
    for count in range(52):
        if count == 51:
            updater.close()
            updater = create_updater(model, optimizer, loss_scale=1024)
        before = precise(updater)
        push(updater, [1e-5])
        steps.append(before - precise(updater))
    assert 0 < steps[-1] < steps[-2]
