"""Each warning about a run's health comes once on its sick run, and none on a healthy one."""

import math
import warnings

import pytest
import torch
from torch import nn

from helpers import Kind, Weights, batches, net, no_warning, plain_sgd, push, run, warns_once
from updaters import Updater, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler

scalers = pytest.mark.parametrize("cls", [UpdaterWithScaler, UpdaterCudaWithScaler])


def play(updater, script):
    """A letter for each update: "." is good, "l" has a NaN loss, and "g" a finite loss and an infinite gradient."""
    (weight,) = updater.model.w
    for letter in script:
        under, factor = torch.tensor([letter != "g", math.nan if letter == "l" else 1.0]).to(weight.device)
        updater.apply((weight - weight.detach() + under).sqrt().sum() * factor)
    updater.flush()


def messages_of(updater, script):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        play(updater, script)
    return [str(each.message) for each in caught]


def test_20_skips_in_100_updates(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), **{"scaler_kwargs": {"dynamic": False}} if kind.scales else {})
    assert messages_of(updater, ".." + "l" * 19) == []
    with warns_once(r"20 of the last 22 updates were skipped.*'loss'.*report\(\)"):
        play(updater, "l.ll")


@pytest.mark.parametrize(("good", "count"), [(80, 1), (81, 0)])
def test_skips_older_than_100_updates_are_forgotten(good, count):
    updater = Kind(Updater, "cpu").build(Weights([0.0]))
    assert len(messages_of(updater, "g" * 19 + "." * good + "g")) == count


def test_vetoes_are_skips_too():
    updater = Kind(UpdaterCuda, "cpu").build(Weights([0.0]), transforms=[lambda grads: True])
    with warns_once("20 of the last 20 .*'veto'"):
        play(updater, "." * 25)


@no_warning
def test_a_long_first_search_for_the_scale_is_healthy(scaled_kind):
    updater = scaled_kind.build(Weights([0.0]).half(), scaler_kwargs={"init_scale": 2.0**38, "max_scale": 2.0**38})
    for _ in range(25):
        push(updater, [1.0])
    assert (updater.report().skipped, updater.scaler.get_scale()) == (23, 2.0**15)


@scalers
@pytest.mark.parametrize(
    ("script", "settings"),
    [("." + "g" * 20, {"backoff_factor": 0.99}), ("l" * 20, {"backoff_factor": 0.99}), ("g" * 30, {"min_scale": 256})],
    ids=["after an update", "bad losses", "at the floor"],
)
def test_what_is_no_part_of_that_search(cls, script, settings):
    updater = Kind(cls, "cpu").build(Weights([0.0]), scaler_kwargs={"init_scale": 1024.0, **settings})
    with warns_once("20 of the last"):
        play(updater, script)


@pytest.mark.parametrize(("letter", "advice"), [("l", "backoff_on_bad_loss"), ("g", "bfloat16")])
def test_a_scale_below_1(scaled_kind, letter, advice):
    updater = scaled_kind.build(
        Weights([0.0]), plain_sgd(), scaler_kwargs={"init_scale": 4.0, "backoff_on_bad_loss": True}
    )
    assert messages_of(updater, f".{letter}.{letter}") == []
    with warns_once(f"scale has fallen below 1.*{advice}"):
        play(updater, f".{letter}.{letter}")


@scalers
def test_the_first_search_does_not_take_the_blame_for_bad_losses(cls):
    updater = Kind(cls, "cpu").build(Weights([0.0]), scaler_kwargs={"backoff_on_bad_loss": True})
    with warns_once("below 1.*backoff_on_bad_loss"):
        play(updater, "g" * 12 + ".l" * 5)


@scalers
@pytest.mark.parametrize("settings", [{"backoff_on_bad_loss": False}, {"dynamic": False, "init_scale": 0.5}], ids=str)
def test_a_scale_that_stays_gets_no_warning(cls, settings):
    updater = Kind(cls, "cpu").build(Weights([0.0]), scaler_kwargs={"init_scale": 1.0, **settings})
    assert messages_of(updater, ".l" * 5) == []


def test_an_update_without_a_gradient(kind):
    updater = kind.build(Weights([0.0], [0.0]), lambda parameters: plain_sgd()([*parameters][:1]), watch_every=1)
    with warns_once("No trained parameter has a gradient"):
        results = [push(updater, None, [1.0]) for _ in range(2)]
        updater.flush()
    assert not [key for key in results[0].metrics() if "/" in key]


@pytest.mark.parametrize(("before", "after", "flush"), [(0, 1, False), (1, 0, True), (1, 100, False)])
def test_a_replaced_layer_at_the_first_update_in_flush_and_within_100_updates(before, after, flush):
    updater = Kind(UpdaterCuda, "cpu").build()
    run(updater, batches(before))
    updater.model[2] = nn.Linear(6, 3)
    with warns_once(r"Nothing trains 2\.weight, 2\.bias, "):
        run(updater, batches(after), flush=flush)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(updater, batches(1))


@no_warning
def test_layers_that_are_frozen_left_out_or_handed_to_the_optimizer_are_healthy():
    model = net()
    model[0].requires_grad_(False)
    updater = Kind(Updater, "cpu").build(model, lambda _: plain_sgd(0.1)([model[0].bias, *model[2].parameters()]))
    run(updater, batches(1))
    model[0].requires_grad_(True)
    model.append(nn.Linear(3, 3).requires_grad_(False)).append(nn.Linear(3, 3))
    updater.optimizer.add_param_group({"params": model[4].parameters()})
    run(updater, batches(1))
    del updater.optimizer.param_groups[1]
    run(updater, batches(1))
    assert updater.num_updates == 3


@no_warning
@pytest.mark.parametrize("one_module", [False, True])
def test_a_gans_two_updaters_are_healthy(kind, one_module):
    kind.not_on_xla("nothing here depends on the device")
    pair = nn.ModuleList([nn.Linear(2, 4), net()]).to(kind.device)
    generator, critic = pair
    updaters = [kind.cls(pair if one_module else each, plain_sgd(0.1)(each.parameters())) for each in pair]
    for real, _ in batches(3):
        fake = generator(torch.randn(5, 2).to(kind.device))
        updaters[1].apply(critic(fake.detach()).mean() - critic(real.to(kind.device)).mean())
        updaters[0].apply(-critic(fake).mean(), inputs=list(generator.parameters()))
    assert [(each.flush(), each.num_updates) for each in updaters] == [(None, 3)] * 2


@no_warning
def test_idle_experts_are_healthy(kind):
    updater = kind.build(Weights([0.0], [0.0], [0.0]), plain_sgd(), watch_every=1)
    results = [push(updater, *gradients, None) for gradients in (([1.0], None), (None, [1.0]))]
    updater.flush()
    assert [[key for key in each.metrics() if key.startswith("grad_norm/")] for each in results] == [
        ["grad_norm/w.0"],
        ["grad_norm/w.1"],
    ]
