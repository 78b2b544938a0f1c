"""BatchNorm's running statistics across skipped updates."""

import math

import pytest
import torch
from torch import nn

from helpers import (
    batches,
    loss_of,
    net,
    plain_sgd,
    poisoned,
    run,
    values,
)


def test_statistics_loaded_after_construction_survive_a_first_nan_batch(kind):
    updater = kind.build(net(batchnorm=True))
    loaded = {**net(batchnorm=True).state_dict(), "1.running_mean": torch.full((6,), 3.0)}
    updater.model.load_state_dict(loaded)
    run(updater, [poisoned(batches(1)[0])])
    assert values(updater.model[1].running_mean) == [3.0] * 6


def test_an_update_leaves_another_graph_through_batchnorm_usable(kind):
    model = nn.ModuleList([net(batchnorm=True), net(batchnorm=True)])
    updaters = [kind.build(model, lambda _, part=part: plain_sgd()(part.parameters())) for part in model]
    losses = [loss_of(part, batches(1)[0]) for part in model]
    assert [values(each.apply(loss).skipped) for each, loss in zip(updaters, losses, strict=True)] == [False, False]


def statistics(updater):
    return values(updater.model[1].running_mean) + values(updater.model[1].running_var)


@pytest.mark.parametrize("size", [1e6, 1e25])
@pytest.mark.parametrize("steps", [1, 2])
def test_a_nan_update_puts_all_statistics_back_and_huge_finite_ones_too(kind, size, steps):
    updater, data = kind.build(net(batchnorm=True), accum_steps=steps), batches(2 * steps)
    run(updater, data[:steps])
    before, (inputs, targets) = statistics(updater), data[-1]
    results = run(updater, [*data[steps:-1], (inputs * size, targets * math.nan)])
    assert values(results[-1].nonfinite)
    assert statistics(updater) == before


@pytest.mark.parametrize("size", [1.0, 1e6])
def test_a_skip_with_a_finite_loss_puts_back_statistics_that_jumped_unless_the_scale_is_to_blame(kind, size):
    updater, data = kind.build(net(batchnorm=True)), batches(2)
    run(updater, data[:1])
    before, loss = statistics(updater), loss_of(updater.model, (data[1][0] * size, data[1][1]))
    after = statistics(updater)
    loss.register_hook(lambda gradient: gradient * math.inf)
    assert values(updater.apply(loss).nonfinite)
    updater.flush()
    assert before != after
    assert statistics(updater) == (after if kind.scales or size == 1 else before)


@pytest.mark.parametrize("applied", [True, False])
def test_reset_repairs_statistics_that_are_not_finite(kind, applied):
    updater, data = kind.build(net(batchnorm=True), accum_steps=2), batches(3)
    run(updater, data[:2])
    before, loss = statistics(updater), loss_of(updater.model, poisoned(data[2]))
    if applied:
        updater.apply(loss)
    updater.reset()
    assert statistics(updater) == before
