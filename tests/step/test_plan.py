"""The plan is made once, follows every change between updates, and keeps no tensor of its own alive."""

import gc
import random
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from bench.counting import Operators
from helpers import Kind, Spy, Weights, assert_identical, assert_same_weights, everything, no_warning, push
from updaters import Updater, UpdaterCuda
from updaters._kernels import native

STEPS = {"kernels": (Updater, True), "torch": (Updater, "torch"), "cuda": (UpdaterCuda, True)}
fused_steps = pytest.mark.parametrize(("cls", "fuse"), STEPS.values(), ids=STEPS)
AdamW = partial(torch.optim.AdamW, lr=0.1, eps=1e-3)


def transposed(tensor):
    return tensor.t().contiguous().t()


def set_option(key, value):
    return lambda model, optimizer: optimizer.param_groups[0].update({key: value})


def move_state(change):
    def move(model, optimizer):
        state = optimizer.state[model.w[0]]
        state.update({key: change(value) for key, value in state.items() if value.ndim})

    return move


def move_weight(change):
    return lambda model, optimizer: setattr(model.w[0], "data", change(model.w[0].data))


def split_group(model, optimizer):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.5})


def flip_in_a_hook(model, optimizer):
    def flip(*_):
        model.w[1].grad.neg_()

    optimizer.register_step_pre_hook(flip)


CHANGES = {
    "betas": set_option("betas", (0.5, 0.6)),
    "maximize": set_option("maximize", True),
    "foreach": set_option("foreach", True),
    "tensor rate": set_option("lr", torch.tensor(0.3)),
    "state replaced": move_state(lambda value: value * 2),
    "state transposed": move_state(transposed),
    "state cleared": lambda model, optimizer: optimizer.state.clear(),
    "entry deleted": lambda model, optimizer: optimizer.state.pop(model.w[1]),
    "state loaded": lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "weight moved": move_weight(torch.clone),
    "weight transposed": move_weight(transposed),
    "frozen": lambda model, optimizer: model.w[0].requires_grad_(False),
    "group split": split_group,
    "order reversed": lambda model, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "hook": flip_in_a_hook,
}


@no_warning
@fused_steps
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_updates_is_followed_as_the_plain_loop_does(cls, fuse, change):
    model, reference = (Weights(*torch.ones(3, 4, 5)) for _ in range(2))
    updater, optimizer = Kind(cls, "cpu").build(model, AdamW, fuse=fuse, clip_value=2.0), AdamW(reference.parameters())
    for step in range(6):
        if step == 3:
            CHANGES[change](model, updater.optimizer), CHANGES[change](reference, optimizer)
        gradients = torch.randn(3, 4, 5)
        push(updater, *gradients)
        reference(*gradients).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, reference)


def python_calls(fn):
    """How many calls `fn()` makes of the library's Python functions."""
    modules, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and modules.append(frame.f_globals.get("__package__")))
    try:
        fn()
    finally:
        sys.setprofile(before)
    return sum(str(each).startswith("updaters") for each in modules)


@fused_steps
def test_experts_that_take_turns_equal_the_plain_loop_and_cost_more_only_at_their_first_turn(cls, fuse):
    model, reference = (Weights(*torch.ones(6, 7)) for _ in range(2))
    updater, optimizer = Kind(cls, "cpu").build(model, AdamW, fuse=fuse, clip_value=2.0), AdamW(reference.parameters())
    costs, chance = [], random.Random(0)
    for step in range(30):
        chosen = [step] if step < 6 else chance.sample(range(6), 2)
        gradients = [torch.randn(7) if at in chosen else None for at in range(6)]
        costs.append(python_calls(partial(push, updater, *gradients)))
        reference(*gradients).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, reference)
    assert updater.step_names != ("plain",)
    assert max(costs[6:]) < min(costs[:6]), costs


@pytest.mark.parametrize("fuse", [True, "torch", False])
@pytest.mark.parametrize("rows", [80, 5000])
@pytest.mark.parametrize("how", ["loaded", "assigned"])
@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_state_of_another_shape_is_refused_before_any_write(cls, fuse, rows, how):
    def trained(rows):
        updater = Kind(cls, "cpu").build(Weights(torch.ones(3), torch.ones(rows, 64)), AdamW, fuse=fuse)
        for _ in range(2):
            push(updater, 1.0, 1.0)
        updater.flush()
        return updater

    if (how, fuse) == ("assigned", False):
        pytest.skip("the plain step gives its own error")
    updater, other = trained(rows), trained(100)
    if how == "loaded":
        updater.optimizer.load_state_dict(other.optimizer.state_dict())
    else:
        updater.optimizer.state[updater.model.w[1]].update(other.optimizer.state[other.model.w[1]])
    before = everything(updater)
    with pytest.raises(RuntimeError, match=rf"\(100, 64\), must match the size of w\.1, \({rows}, 64\)"):
        push(updater, 1.0, 1.0)
    assert_identical(everything(updater), before)


@fused_steps
@pytest.mark.parametrize("bits", [32, 8])
def test_state_that_was_replaced_and_gradients_are_freed_at_once(cls, fuse, bits):
    updater = Kind(cls, "cpu").build(Weights(torch.ones(4096).bfloat16()), AdamW, fuse=fuse, state_bits=bits)
    watched = []
    updater.model.w[0].register_post_accumulate_grad_hook(lambda weight: watched.append(weakref.ref(weight.grad)))
    gc.disable()
    try:
        for _ in range(3):
            push(updater, 1.0)
        (state,) = updater.optimizer.state.values()
        watched += map(weakref.ref, state.values())
        state.update({key: value.clone() for key, value in state.items()})
        assert [each() is None for each in watched] == [True] * (3 + len(state))
    finally:
        gc.enable()


@pytest.mark.parametrize("steps", [1, 3])
def test_on_cuda_half_gradients_take_a_fixed_number_of_launches(steps):
    """A multi-tensor operator over two dtypes launches once for each tensor, unless it is a copy."""

    def launches(count):
        def look(name, arguments):
            dtypes = {each.dtype for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.ndim}
            assert "_foreach_add" not in name or len(dtypes) < 2
            names.append(name)

        updater, names = Kind(UpdaterCuda, "cpu").build(Weights(*torch.ones(count, 9).bfloat16()), AdamW), []
        updater.accum_steps = steps
        for call in range(3 * steps):
            loss = updater.model(*[1.0] * count)
            with Spy(look) if call >= 2 * steps else Operators():
                updater.apply(loss)
        return sum(name.startswith(("aten._foreach", "aten.add_", "aten.copy_")) for name in names)

    assert launches(2) == launches(20) > 0


def test_8_bit_state_trains_where_data_ptr_is_no_address_in_memory(monkeypatch):
    """On MPS it is the address of a small buffer object, and those lie close together."""
    updater = Kind(Updater, "cpu").build(Weights(*torch.ones(2, 4096)), AdamW, state_bits=8, fuse=False)
    buffers = {}
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda x: buffers.setdefault(id(x), 2**44 + 64 * len(buffers)))
    for _ in range(2):
        push(updater, 1.0, 1.0)
    assert all((weight < 0.85).all() for weight in updater.model.w)


def test_a_native_kernel_without_threads_leaves_the_step_to_torch(monkeypatch):
    monkeypatch.setattr(native, "thread_pool", lambda: None)
    names = []
    for threads, fuse in ((1, True), (2, True), (2, "kernels")):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        updater = Kind(Updater, "cpu").build(Weights([0.0]), AdamW, fuse=fuse)
        push(updater, 1.0)
        names += updater.step_names
    assert names == ["kernels", "torch", "kernels"]


def new_memory(param, optimizer):
    param.data = param.data.clamp(max=2)


IN_A_HOOK = {
    "new memory": new_memory,
    "gaps": lambda param, _: setattr(param, "data", param.data.repeat_interleave(2)[::2]),
    "no gradient": lambda param, _: setattr(param, "grad", None),
    "new gradient": lambda param, _: setattr(param, "grad", param.grad * 0.5),
    "state cleared": lambda _, optimizer: optimizer.state.clear(),
    "no momentum": lambda _, optimizer: optimizer.param_groups[0].update(momentum=0),
}


@fused_steps
@pytest.mark.parametrize("change", IN_A_HOOK)
def test_a_hook_of_one_optimizer_may_change_what_the_next_one_steps(cls, fuse, change):
    def train(make_update):
        model = Weights(*torch.ones(2, 8))
        first, second = (torch.optim.SGD([each], lr=0.1, momentum=0.5) for each in model.w)
        update = make_update(model, [first, second])
        for step in range(5):
            if step == 2:
                first.register_step_post_hook(lambda *_: IN_A_HOOK[change](model.w[1], second))
            update(model(1.0, 1.0))
        return model

    def plain(model, optimizers):
        return lambda loss: (loss.backward(), [each.step() for each in optimizers], model.zero_grad())

    assert_same_weights(train(lambda *pair: cls(*pair, fuse=fuse).apply), train(plain))


def test_a_pre_hook_may_turn_momentum_on_in_8_bits():
    updater = Kind(Updater, "cpu").build(Weights([0.0]), partial(torch.optim.SGD, lr=1), state_bits=8)
    push(updater, 1.0)
    updater.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(momentum=0.5))
    for _ in range(2):
        push(updater, 1.0)
    assert updater.model.w[0].item() == -3.5


@fused_steps
def test_a_parameter_that_moves_to_another_optimizer_takes_its_state_along(cls, fuse):
    model, reference = (Weights(*torch.ones(3, 4)) for _ in range(2))
    first, second = optimizers = [AdamW(list(model.w)[:2]), AdamW(list(model.w)[2:])]
    updater, plain = cls(model, optimizers, fuse=fuse), AdamW(reference.parameters())
    for step in range(6):
        if step == 3:
            second.param_groups[0]["params"].insert(0, first.param_groups[0]["params"].pop())
            second.state[model.w[1]] = first.state.pop(model.w[1])
        gradients = torch.randn(3, 4)
        push(updater, *gradients)
        reference(*gradients).backward()
        plain.step()
        plain.zero_grad()
    assert_same_weights(model, reference)


@fused_steps
def test_a_group_that_a_backward_hook_adds_is_trained(cls, fuse):
    updater = Kind(cls, "cpu").build(Weights([0.0], [0.0]), lambda each: torch.optim.SGD([next(each)], lr=1), fuse=fuse)
    first, second = updater.model.w
    push(updater, 1.0, None)
    with first.register_hook(lambda _: updater.optimizer.add_param_group({"params": [second]})):
        push(updater, 1.0, 1.0)
    assert (first.item(), second.item(), second.grad) == (-2, -1, None)


def test_the_step_names_follow_the_options_until_the_first_update():
    updater = Kind(Updater, "cpu").build(optimizer="adamw")
    before = updater.step_names
    updater.optimizer.param_groups[0]["foreach"] = True
    assert (before, updater.step_names) == (("kernels",), ("plain",))
