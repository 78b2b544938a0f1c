"""Skipping, and the error that ends a hopeless run."""

import math

import pytest
import torch

from helpers import (
    OPTIMIZERS,
    Kind,
    Weights,
    assert_identical,
    batches,
    everything,
    net,
    on_cpu,
    poisoned,
    push,
    run,
    values,
)
from updaters import NonFiniteError, Updater


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_with_nan_batches_ends_where_a_run_without_them_does(kind, optimizer):
    good = batches(4)
    bad = poisoned(good[0])
    clean, dirty = (kind.build(net(batchnorm=True), optimizer, clip_value=0.5) for _ in range(2))
    run(clean, good)
    results = run(dirty, [bad, good[0], bad, bad, *good[1:], bad])
    assert [values(result.nonfinite) for result in results] == [1, 0, 1, 1, 0, 0, 0, 1]
    assert dirty.num_updates == 4
    ends = [everything(updater) for updater in (dirty, clean)]
    for end in ends:
        del end["model"]["1.num_batches_tracked"]
    torch.testing.assert_close(ends[0]["model"], ends[1]["model"])
    torch.testing.assert_close(*(end["updater"]["optimizer"]["state"] for end in ends))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_one_bad_element_is_found_under_every_norm(kind, bad, order):
    updater = kind.build(Weights([1.0] * 40, [1.0]), norm_type=order, clip_value=1.0)
    assert values(push(updater, [1.0] * 17 + [bad] + [1.0] * 22, [1.0]).nonfinite)
    assert values(updater.model.w[1]) == [1.0]


def test_without_the_check_nan_goes_through_and_nothing_is_measured():
    updater = Kind(Updater, "cpu").build(Weights([1.0]), skip_nonfinite=False)
    result = push(updater, [math.nan])
    assert (result.grad_norm, values(result.skipped), values(result.nonfinite)) == (None, False, False)
    assert math.isnan(values(updater.model.w[0])[0])


@pytest.mark.parametrize("finite_loss", [True, False])
def test_a_run_that_only_skips_raises_and_names_the_parameter(kind, finite_loss):
    updater = kind.build(Weights([1.0], [0.0]), max_skips=3)
    good, bad = updater.model.w

    def fail():
        updater.apply(good.sum() + (bad.sqrt() if finite_loss else bad * math.nan).sum())

    for _ in range(2):
        fail()
        fail()
        push(updater, [0.0], None)
    before = on_cpu(list(updater.model.w))
    fail()
    fail()
    words = (
        rf"3 updates in a row.* of w\.1 were.*loss itself was {'finite' if finite_loss else 'not finite'}.*at call 6"
    )
    with pytest.raises(NonFiniteError, match=words):
        fail()
        assert kind.defers
        updater.state_dict()  # It must leave the error for a call that all ranks make.
        fail()
    assert_identical(list(updater.model.w), before)
    assert not values(push(updater, [1.0], None).skipped)
    assert issubclass(NonFiniteError, FloatingPointError)


def test_without_the_check_a_clip_skips_nothing(kind):
    if kind.scales:
        pytest.skip("a scaler needs the check")
    updater = kind.build(Weights([1.0]), "adamw", clip_value=1.0, skip_nonfinite=False)
    assert not values(push(updater, [math.inf]).skipped)
