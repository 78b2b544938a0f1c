"""Transforms, vetoes and `SkipSpikes`."""

import math
import random

import pytest
import torch

from helpers import Weights, no_warning, plain_sgd, push, through_a_file, values, warns_once
from updaters import Gradients, SkipSpikes


def test_transforms_see_true_gradients_in_order_and_the_clip_measures_again(kind):
    seen = []

    def tenfold(grads):
        for _, parameter in grads.named_parameters():
            parameter.grad = parameter.grad * 10

    def look(grads):
        seen.append((values(grads.norm), {name: values(each.grad) for name, each in grads.named_parameters()}))

    updater = kind.build(Weights([0.0, 0.0], [0.0]), plain_sgd(), transforms=[look, tenfold, look], accum_steps=3)
    updater.clip_value = 10.0
    push(updater, [2.0, 4.0], None)
    result = push(updater, [4.0, 4.0], None, accumulate=False)
    assert seen == [(pytest.approx(5), {"w.0": pytest.approx([3 * n, 4 * n])}) for n in (1, 10)]
    assert values(result.grad_norm) == pytest.approx(5.0)
    assert values(updater.model.w[0]) == pytest.approx([-6.0, -8.0])


@pytest.mark.parametrize("veto", [lambda grads: values(grads.norm) > 5, lambda grads: grads.norm > 5])
def test_a_veto_skips_without_touching_the_scaler_or_the_count_of_failures(kind, veto):
    flags = []
    transforms = [veto, lambda grads: flags.append(values(grads.nonfinite))]
    updater = kind.build(Weights([0.0]), plain_sgd(), transforms=transforms, max_skips=2)
    results = [push(updater, [gradient]) for gradient in (1.0, 9.0, 9.0, math.inf, 9.0, 2.0)]
    updater.flush()
    assert [values(result.skipped) for result in results] == [0, 1, 1, 1, 1, 0]
    assert [values(result.nonfinite) for result in results] == flags == [0, 0, 0, 1, 0, 0]
    assert (values(updater.model.w[0]), updater.num_updates) == ([-3.0], 2)
    if kind.scales:
        assert (updater.scaler.get_scale(), updater.scaler.state_dict()["_growth_tracker"]) == (256.0, 2)


def test_nan_that_a_transform_makes_is_skipped_too(kind):
    def normalise(grads):
        for _, parameter in grads.named_parameters():
            parameter.grad.div_(parameter.grad.abs())

    updater = kind.build(Weights([1.0]), transforms=[normalise])
    assert values(push(updater, [0.0]).nonfinite)
    assert values(updater.model.w[0]) == [1.0]


def test_an_answer_that_is_no_verdict_is_refused(kind):
    with pytest.raises(TypeError, match="returned"):
        push(kind.build(Weights([1.0]), transforms=[lambda grads: [1.0]]), [1.0])


def test_skip_spikes_in_an_updater(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), transforms=[SkipSpikes()])
    gradients = [1.0] * 6 + [100.0, math.nan, 0.0, 100.0, 1.0]
    assert [values(push(updater, [each]).skipped) for each in gradients] == [0] * 6 + [1, 1, 0, 1, 0]
    assert values(updater.model.w[0]) == [-7.0]


def verdicts(norms):
    guard = SkipSpikes()
    return [bool(guard(Gradients(torch.tensor(norm), torch.tensor(False), list))) for norm in norms]


@pytest.mark.parametrize("usual", [1e-6, 1.0, 1e6])
def test_skip_spikes_lets_noise_pass_and_adopts_a_level_that_stays(usual):
    chance = random.Random(0)
    assert not any(verdicts([usual * chance.gauss(1, 0.1) for _ in range(1000)]))
    for height in (1e2, 1e5):
        norms = [usual] * 100 + [usual * height] * 30 + [usual * height * 100]
        assert verdicts(norms)[100:] == [True] * 10 + [False] * 20 + [True]


def test_spikes_that_are_the_way_home_are_let_through_with_a_warning(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(0.5), transforms=[SkipSpikes()])
    weight = updater.model.w[0]
    with warns_once("10 updates in a row.*weights may be damaged"):
        for count in range(50):
            if count == 20:
                weight.data += 1e4
            updater.apply((weight - (-1) ** count).square().sum() / 2)
        updater.flush()
    assert abs(values(weight)[0]) < 1
    assert [(each.call, each.transform) for each in updater.report().incidents] == [
        (call, "SkipSpikes") for call in range(20, 30)
    ]


@no_warning
def test_spikes_that_are_not_in_a_row_are_all_vetoed(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), transforms=[SkipSpikes()])
    for gradient in [1.0] * 6 + ([1e9] * 9 + [1.0]) * 2:
        push(updater, [gradient])
    assert updater.report().skipped == 18


def test_a_run_of_spikes_outlasts_an_overflow_and_a_resume():
    guard, seen = SkipSpikes(), []
    for norm in [1.0] * 6 + [1e9] * 4 + [math.nan, math.inf] + [1e9] * 8:
        state, guard = through_a_file(guard.state_dict()), SkipSpikes()
        guard.load_state_dict(state)
        seen.append(bool(guard(Gradients(torch.tensor(norm), torch.tensor(False), list))))
    assert seen[12:] == [True] * 6 + [False] * 2
    guard.load_state_dict({"log_mean": 0.0, "count": 6 + 4 / 16})  # As formats 1 to 3 have a streak of 4.
    assert guard.state_dict() == {"log_mean": 0.0, "count": 6, "streak": 4}


@pytest.mark.parametrize("outlier", [2e-30, 1e30])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_one_outlier_in_the_warm_up_does_not_set_the_level(outlier, place):
    chance = random.Random(0)
    norms = [chance.gauss(1, 0.1) for _ in range(600)]
    norms[place], norms[30] = outlier, 100.0
    assert [index for index, veto in enumerate(verdicts(norms)) if veto and index != place] == [30]


@pytest.mark.parametrize(
    ("fields", "weights", "loss"), [({}, None, 2.0), ({}, (1, 3), 2.5), ({"reduction": "sum"}, None, 4)]
)
def test_a_transform_gets_the_windows_loss_and_the_count_of_real_updates(kind, fields, weights, loss):
    def look(grads):
        seen.append((values(grads.loss), grads.num_updates))
        return len(seen) == 2

    seen = []
    updater = kind.build(Weights([1.0]), plain_sgd(0), accum_steps=2, transforms=[look], **fields)
    for _ in range(3):
        for slope, weight in zip((1.0, 3.0), weights or (None, None), strict=True):
            push(updater, [slope], weight=weight)
    assert seen == [(pytest.approx(loss), count) for count in (0, 1, 1)]
