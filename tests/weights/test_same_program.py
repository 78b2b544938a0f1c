"""A program that touches the model gives the plain loop's result in float32, with masters and in 8 bits."""

import copy
import pickle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from timm.optim import Lookahead
from torch import nn
from torch.nn.utils import prune, vector_to_parameters

from helpers import Kind, Weights, no_warning, plain_sgd, push, values
from updaters import Updater, UpdaterCuda

SIZE = 4096  # Large enough for 8 bits. The bias is not.


def drop(model):
    model.bias.grad = None


def replace(model):
    model.weight.grad = torch.full_like(model.weight, 0.5)


def double_anew(model):
    for param in model.parameters():
        param.grad = param.grad * 2


def assign_grad_data(model):
    model.bias.grad.data = model.bias.grad * 4


def double_through_data(model):
    if model.weight.grad is not None:
        model.weight.grad.data.mul_(2)


@torch.no_grad()
def halve(model):
    model.weight.mul_(0.5)


def assign_data(model):
    model.bias.data = model.bias.data + 1


def from_vector(model):
    vector_to_parameters(torch.full((SIZE + 1,), 2.0).to(model.weight), [model.weight, model.bias])


def prune_for_good(model):
    prune.remove(prune.custom_from_mask(model, "weight", (torch.arange(SIZE) % 2).to(model.weight)[None]), "weight")


def load(model):
    model.load_state_dict({"weight": torch.full((1, SIZE), 3.0), "bias": torch.tensor([-1.0])})


ON_GRADIENTS = [drop, replace, double_anew, assign_grad_data, double_through_data, nn.Module.zero_grad]
ON_GRADIENTS.append(lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.5))
ON_WEIGHTS = [halve, assign_data, from_vector, load]
ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["transform", "clip_fn", "pre-hook"]), st.sampled_from([*ON_GRADIENTS, *ON_WEIGHTS])),
    st.tuples(st.just("post-hook"), st.sampled_from(ON_WEIGHTS)),
    st.tuples(st.just("between"), st.sampled_from([*ON_WEIGHTS, prune_for_good])),
)


def train(program, kind, dtype=torch.float64, **fields):
    """One update for each action. Without `kind`, it is the plain loop. All numbers are exact in bfloat16."""
    model = nn.Linear(SIZE, 1, dtype=dtype, device=kind.device if kind else "cpu")
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    optimizer = plain_sgd(0.25)(model.parameters())
    updater = kind and kind.build(model, lambda _: optimizer, accum_steps=2, **fields)
    for place, action in program:

        def act(*_, action=action):
            action(model)

        hooks = {"pre-hook": optimizer.register_step_pre_hook, "post-hook": optimizer.register_step_post_hook}
        handle = hooks[place](act) if place in hooks else None
        if updater:
            updater.transforms = [act] if place == "transform" else []
            updater.clip_fn, updater.clip_value = (act, 1.0) if place == "clip_fn" else (None, None)
            for slope in (0.5, 1.5):
                updater.apply((model.weight.float().sum() + model.bias.float().sum()) * slope)
        else:
            (model.weight.sum() + model.bias.sum()).backward()
            if place in ("transform", "clip_fn"):
                act()
            optimizer.step()
            optimizer.zero_grad()
        if handle:
            handle.remove()
        if place == "between":
            act()
    return values(model.weight[0, :4]) + values(model.bias)


@no_warning
@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
@given(program=st.lists(ACTIONS, min_size=1, max_size=3))
@example(program=[("post-hook", halve)])
@example(program=[("transform", drop)])
@example(program=[("between", prune_for_good)])
@example(program=[("between", from_vector), ("between", from_vector)])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_float32_masters_and_8_bits_all_equal_the_plain_loop(cls, program):
    program = [*program, ("between", id)]
    expected = pytest.approx(train(program, None), abs=1e-6)
    for dtype, bits in ((torch.float32, 32), (torch.bfloat16, 32), (torch.bfloat16, 8)):
        assert train(program, Kind(cls, "cpu"), dtype, state_bits=bits) == expected, (dtype, bits)


@pytest.mark.every_class
@pytest.mark.parametrize(
    "action", [("post-hook", halve), ("transform", drop), ("clip_fn", double_anew), ("between", from_vector)]
)
def test_it_holds_for_masters_on_every_class(kind, action):
    program = [action, ("between", id)]
    assert train(program, kind, torch.bfloat16) == train(program, None)


@no_warning
@pytest.mark.parametrize("fields", [{}, {"fuse": "torch"}, {"fuse": False}], ids=str)
def test_a_write_in_place_through_data_stays(kind, fields):
    updater = kind.build(Weights([1.0], [1.0]).bfloat16(), plain_sgd(0.25), **fields)
    for _ in range(3):
        updater.model.w[1].data.mul_(0.5)
        push(updater, [1.0], [1.0])
    assert list(map(values, updater.model.w)) == [[0.25], [-0.3125]]


@no_warning
def test_a_write_through_the_optimizers_groups_counts(kind):
    updater = kind.build(Weights([1.0]).bfloat16(), plain_sgd(0.25))
    for _ in range(12):
        updater.optimizer.param_groups[0]["params"][0].data.add_(1)
        push(updater, [1.0])
    updater.flush()
    assert values(updater.model.w[0]) == [10.0]


def test_the_model_and_the_masters_show_one_float32_gradient(kind):
    def through_the_master(grads):
        for _, param in grads.named_parameters():
            param.grad = param.grad * 0.5

    def through_the_model(_):
        nn.utils.clip_grad_value_(updater.model.parameters(), 1.0)
        copies.extend([copy.deepcopy(updater.model.w[0]), pickle.loads(pickle.dumps(updater.model.w[0].cpu()))])

    copies, transforms = [], [through_the_master, through_the_model]
    updater = kind.build(Weights([1.0]).bfloat16(), plain_sgd(), transforms=transforms, accum_steps=2)
    for slope in (1.0, 2.0**-10):
        push(updater, [slope])
    assert values(updater.export_weights()["w.0"]) == [0.75 - 2.0**-12]
    assert {type(each) for each in (updater.model.w[0], copies[0])} == {nn.Parameter}


@no_warning
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_pre_hook_may_remove_itself_or_drop_all_gradients(kind, dtype):
    def once(optimizer, *_):
        optimizer.zero_grad()
        handle.remove()

    updater = kind.build(Weights([1.0]).to(dtype), plain_sgd(0.25))
    handle = updater.optimizer.register_step_pre_hook(once)
    for _ in range(2):
        push(updater, [1.0])
    assert values(updater.model.w[0]) == [0.75]


@no_warning
def test_a_hook_on_the_optimizer_inside_a_wrapper_may_write_to_the_model():
    model = nn.Linear(1, 1).bfloat16()
    nn.init.ones_(model.weight)
    inner = plain_sgd(0.25)(model.parameters())
    inner.register_step_post_hook(lambda *_: halve(model))
    Updater(model, Lookahead(inner)).apply(model.weight.sum())
    assert model.weight.item() == 0.375


@pytest.mark.parametrize(("before", "expected"), [(True, 0.25), (False, 0.375)])
def test_a_step_of_ones_own_may_write_to_the_model(kind, before, expected):
    class Halving(torch.optim.SGD):
        def step(self):
            if before:
                model.w[0].data.mul_(0.5)
            super().step()
            if not before:
                model.w[0].data.mul_(0.5)

    model = Weights([1.0]).bfloat16()
    push(kind.build(model, lambda params: Halving(params, lr=0.25)), [1.0])
    assert values(model.w[0]) == [expected]


@pytest.mark.parametrize("where", ["transform", "clip_fn", "pre_hook", "post_hook"])
def test_code_that_raises_leaves_plain_parameters_behind(kind, where):
    def fail(*_):
        raise ZeroDivisionError

    fields = {"transform": {"transforms": [fail]}, "clip_fn": {"clip_fn": fail, "clip_value": 1.0}}.get(where, {})
    updater = kind.build(Weights([1.0]).bfloat16(), plain_sgd(), **fields)
    if "hook" in where:
        getattr(updater.optimizer, f"register_step_{where}")(fail)
    with pytest.raises(ZeroDivisionError):
        push(updater, [1.0])
    assert type(updater.model.w[0]) is nn.Parameter
    assert updater.model.w[0].grad is None
