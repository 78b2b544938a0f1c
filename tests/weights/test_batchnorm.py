"""BatchNorm's running statistics across skipped updates."""

import copy
import gc
import math
import pickle

import pytest
import torch
from torch import nn

from helpers import (
    Kind,
    Spy,
    batches,
    everything,
    loss_of,
    net,
    plain_sgd,
    poisoned,
    run,
    values,
)
from updaters import Updater, UpdaterCuda


def load_threes(module):
    state = module.state_dict()
    module.load_state_dict({key: torch.full_like(x, 3) if "running" in key else x for key, x in state.items()})


def apply_bad_batch(updater, size=math.nan):
    """The forward pass is outside `updater.autocast()`, so the updater first hears of it in `apply`."""
    inputs, targets = batches(1)[0]
    updater.apply(loss_of(updater.model, (inputs * size, targets * math.nan)))
    updater.flush()


@pytest.mark.parametrize("size", [math.nan, 1e6])
@pytest.mark.parametrize("updates", [0, 1])
@pytest.mark.parametrize("part", ["", "1"])
def test_loaded_statistics_survive_a_bad_batch(kind, part, updates, size):
    updater = kind.build(net(batchnorm=True))
    run(updater, batches(updates))
    load_threes(updater.model.get_submodule(part))
    apply_bad_batch(updater, size)
    assert statistics(updater) == [3.0] * 12


def test_statistics_that_are_loaded_after_the_updaters_state_survive_too(kind):
    updater = kind.build(net(batchnorm=True))
    updater.load_state_dict(updater.state_dict())
    load_threes(updater.model)
    apply_bad_batch(updater)
    assert statistics(updater) == [3.0] * 12


@pytest.mark.parametrize("size", [math.nan, 1e6])
def test_a_window_that_was_resumed_goes_back_to_the_statistics_from_before_it(kind, size):
    source, target = (kind.build(net(batchnorm=True), accum_steps=2) for _ in range(2))
    run(source, batches(1), flush=False)
    saved = everything(source)
    target.load_state_dict(saved["updater"])
    target.model.load_state_dict(saved["model"])
    apply_bad_batch(target, size)
    assert statistics(target) == [0.0] * 6 + [1.0] * 6


def test_statistics_that_are_set_by_hand_are_seen_by_the_first_autocast(kind):
    updater = kind.build(net(batchnorm=True))
    updater.model[1].running_mean.fill_(3.0)
    run(updater, [poisoned(batches(1)[0])])
    assert values(updater.model[1].running_mean) == [3.0] * 6


def test_a_copy_of_an_updater_sees_its_own_loads():
    updater = Kind(Updater, "cpu").build(net(batchnorm=True))
    twin = copy.deepcopy(updater)
    load_threes(twin.model)
    for each in (updater, twin):
        apply_bad_batch(each)
    assert (statistics(updater), statistics(twin)) == ([0.0] * 6 + [1.0] * 6, [3.0] * 12)


def test_the_model_does_not_come_to_depend_on_the_updater():
    updater = Kind(Updater, "cpu").build(model := net(batchnorm=True))
    pickled = pickle.dumps(model)
    assert b"updaters" not in pickled
    load_threes(pickle.loads(pickled))
    with torch.inference_mode():
        load_threes(model.double())
    del updater
    gc.collect()
    assert not model[1]._load_state_dict_post_hooks


def test_a_model_that_was_built_on_the_meta_device_can_be_loaded():
    model = net(batchnorm=True)
    model[1] = nn.BatchNorm1d(6, affine=False, device="meta")
    updater = Updater(model, plain_sgd()(model.parameters()))
    load_threes(model[1].to_empty(device="cpu"))
    apply_bad_batch(updater)
    assert statistics(updater) == [3.0] * 12


def test_a_deferred_call_takes_as_many_operators_for_many_layers_as_for_one():
    def operators(layers):
        model = nn.Sequential(*[nn.BatchNorm1d(4) for _ in range(layers)])
        updater, names = Kind(UpdaterCuda, "cpu").build(model), []
        with Spy(lambda name, _: names.append(name)):
            updater.after_step(int)
            updater.flush()
        return names

    assert operators(8) == operators(1)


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
