"""Accumulation, against one big batch."""

import copy
import math
import pickle
from functools import partial
from itertools import permutations

import pytest
import torch
from torch import nn

from helpers import (
    Weights,
    assert_same_weights,
    batches,
    joined,
    loss_of,
    net,
    no_warning,
    norm_clip,
    plain_loop,
    plain_sgd,
    push,
    run,
    values,
)


@pytest.mark.parametrize(("sizes", "weighted"), [((4,), False), ((1, 7, 3), True), ((7, 1), True)])
def test_five_batches_in_windows_of_three_equal_two_big_batches(kind, sizes, weighted):
    data = batches(5, sizes)
    updater = kind.build(accum_steps=3, clip_value=0.7)
    results = run(updater, data, weighted)
    assert [result.accumulated for result in results] == [True, True, False, True, True, False]
    assert values(results[2].loss) == pytest.approx(loss_of(net(), joined(data[:3])).item())
    assert_same_weights(updater.model, plain_loop([joined(data[:3]), joined(data[3:])], clip=norm_clip(0.7)))
    assert updater.flush() is None


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, -6.0),
        ({"reduction": "mean"}, -3.0),
        ({"accum_steps": 5}, -3.0),
        ({"accum_steps": 5, "reduction": "sum"}, -6.0),
    ],
)
def test_windows_ended_by_hand_sum_or_average(kind, fields, expected):
    updater = kind.build(Weights([0.0]), plain_sgd(), **fields)
    push(updater, [2.0], accumulate=True)
    push(updater, [4.0], accumulate=False)
    assert values(updater.model.w[0]) == pytest.approx([expected])


def test_accumulate_true_can_outlast_accum_steps(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), accum_steps=2)
    assert all(push(updater, [3.0], accumulate=True).accumulated for _ in range(3))
    assert not push(updater, [7.0]).accumulated
    assert values(updater.model.w[0]) == pytest.approx([-4.0])


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_only_the_ratios_of_weights_matter_in_float16(kind, unit, as_tensor):
    updater = kind.build(Weights([0.0]).half(), plain_sgd(), accum_steps=2)
    for gradient, weight in ((64.0, 1), (2.0, 4096)):
        weight = torch.tensor(weight * unit).to(kind.device) if as_tensor else weight * unit
        result = push(updater, [gradient], weight=weight)
    assert values(result.grad_norm) == pytest.approx((64 + 2 * 4096) / 4097, rel=1e-5)


@pytest.mark.parametrize("empty_first", [True, False])
def test_a_batch_with_every_target_ignored_adds_nothing(kind, empty_first):
    kind.not_on_xla("its cross_entropy treats such a batch in its own way")
    inputs, real, ignored = torch.randn(3, 4), torch.tensor([0, 1, 2]), torch.full((3,), -100)
    updater, reference = kind.build(accum_steps=2), kind.build()
    for each, all_targets in ((updater, [ignored, real] if empty_first else [real, ignored]), (reference, [real])):
        for targets in all_targets:
            targets = targets.to(kind.device)
            loss = nn.functional.cross_entropy(each.model(inputs.to(kind.device)), targets)
            result = each.apply(loss, weight=(targets >= 0).sum())
        assert math.isfinite(values(result.loss))
    assert_same_weights(updater.model, reference.model)


def test_a_weightless_window_is_skipped_but_is_no_overflow(kind):
    updater = kind.build(Weights([1.0]), "adamw", max_skips=1)
    result = push(updater, [1.0], weight=0)
    updater.flush()
    assert [values(each) for each in (result.skipped, result.nonfinite, result.loss)] == [True, False, 0.0]
    assert (values(updater.model.w[0]), updater.num_updates, len(updater.optimizer.state)) == ([1.0], 0, 0)
    assert not kind.scales or updater.scaler.get_scale() == 256.0


def test_weight_zero_does_not_hide_nan_gradients(kind):
    updater = kind.build(Weights([1.0]), accum_steps=2)
    push(updater, [math.nan], weight=0)
    assert values(push(updater, [1.0], weight=2).nonfinite)


def test_a_negative_tensor_weight_never_updates(kind):
    updater = kind.build(Weights([1.0]))
    weight = torch.tensor(-1.0).to(kind.device)
    if kind.defers:
        assert values(push(updater, [1.0], weight=weight).nonfinite)
    else:
        with pytest.raises(ValueError, match="negative"):
            push(updater, [1.0], weight=weight)
    assert values(updater.model.w[0]) == [1.0]


def test_weight_is_refused_with_a_sum_or_late_in_a_window(kind):
    with pytest.raises(ValueError, match="reduction='sum'"):
        push(kind.build(Weights([1.0]), reduction="sum"), [1.0], weight=1)
    updater = kind.build(Weights([1.0]), accum_steps=2)
    push(updater, [1.0])
    with pytest.raises(ValueError, match="weight is given"):
        push(updater, [1.0], weight=1)


def test_reset_drops_the_window_and_fields_can_change_between_windows(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), accum_steps=3)
    push(updater, [100.0], weight=5)
    updater.reset()
    updater.accum_steps, updater.clip_value = 2, 0.5
    assert [push(updater, [3.0]).accumulated for _ in range(2)] == [True, False]
    assert values(updater.model.w[0]) == pytest.approx([-0.5])
    with pytest.raises(ValueError, match="accum_steps=0"):
        updater.accum_steps = 0
    with pytest.raises(AttributeError, match="Build a new updater"):
        updater.precision = "bf16-mixed"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_copy_made_in_an_open_window_makes_the_whole_update(kind, dtype, clone):
    kind.not_on_xla("it holds the torch_xla module")
    updater = kind.build(Weights([0.0]).to(dtype), plain_sgd(), accum_steps=2)
    push(updater, [2.0])
    for each in (clone(updater), updater):
        push(each, [4.0])
        assert values(each.model.w[0]) == [-3.0]


def test_gradients_that_share_memory_from_a_later_micro_batch_are_divided_once(kind):
    updater = kind.build(Weights([0.0], [0.0], [0.0]), lambda x: torch.optim.SGD(x, 1.0, foreach=True), accum_steps=2)
    first, second, third = updater.model.w
    updater.apply(third.sum())
    updater.apply(((first[None] + second[None]) * torch.ones(1, 1).to(kind.device)).sum())
    assert list(map(values, updater.model.w)) == [[-0.5]] * 3


@no_warning
def test_a_clamp_inside_a_window_is_no_step(kind):
    updater = kind.build(Weights([0.0]), "adamw", accum_steps=3)
    for _ in range(6):
        push(updater, [1.0])
        updater.model.w[0].detach().clamp_(-0.015, 0.015)
    assert values(updater.model.w[0]) == pytest.approx([-0.015])


class Replayed(torch.autograd.Function):
    """The backward pass of `make_graphed_callables`: it fills one buffer, and hands out a detached view of it."""

    @staticmethod
    def forward(ctx, weight, buffer, slope):
        ctx.buffer, ctx.slope = buffer, slope
        return weight.sum().float()

    @staticmethod
    def backward(ctx, grad):
        return ctx.buffer().copy_(grad * ctx.slope).detach(), None, None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("holder", ["make_graphed_callables", "reduce-overhead"])
def test_gradients_in_a_cuda_graphs_buffer_add_up(kind, dtype, holder):
    """Under `reduce-overhead`, nobody holds a reference to the buffer's storage, so nothing shows that it is shared."""
    kind.not_on_xla("it has no buffers")
    if holder == "reduce-overhead" and not kind.defers:
        pytest.skip("only a GPU has such buffers")
    updater = kind.build(Weights(torch.zeros(1, dtype=dtype)), plain_sgd(), accum_steps=4)
    memory = torch.zeros(1, dtype=dtype, device=kind.device)
    buffer = (lambda: memory) if holder == "make_graphed_callables" else partial(torch.from_dlpack, memory)
    for slope in (1.0, 10.0, 100.0, 1000.0):
        result = updater.apply(Replayed.apply(updater.model.w[0], buffer, slope))
    assert values(result.grad_norm) == 277.75


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
@pytest.mark.parametrize("steps", [1, 2])
def test_gradients_that_overlap_in_part_are_each_their_own(kind, order, steps):
    shapes = [(2,), (2,), (2, 2)]
    updater = kind.build(
        Weights(*(torch.zeros(shapes[at]) for at in order)), plain_sgd(), accum_steps=steps, fuse="torch"
    )
    a, b, c = (updater.model.w[order.index(at)] for at in range(3))
    for _ in range(3 * steps):
        updater.apply(((torch.cat([a, b]) + c.view(-1)) * torch.full((4,), 3.0).to(kind.device)).sum())
    assert [set(values(each.flatten())) for each in (a, b, c)] == [{-9.0}] * 3


@no_warning
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda updater: pickle.loads(pickle.dumps(updater))])
def test_a_copy_made_in_an_open_window_gets_no_warning(kind, duplicate):
    kind.not_on_xla("it holds the torch_xla module")
    updater = kind.build(Weights([0.0]), "adamw", accum_steps=2, fuse=False)
    for _ in range(5):
        push(updater, [1.0])
    assert not push(duplicate(updater), [1.0]).accumulated
