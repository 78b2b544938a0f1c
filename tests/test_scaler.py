"""The loss scale."""

import math
import random

import pytest
import torch

from helpers import (
    Weights,
    plain_sgd,
    push,
    values,
)
from updaters import LossScaler


def scales(kind, overflows, **scaler_kwargs):
    scaler_kwargs["backoff_on_bad_loss"] = True
    updater = kind.build(Weights([0.0]), plain_sgd(), scaler_kwargs=scaler_kwargs, max_skips=None)
    seen = []
    for overflow in overflows:
        assert values(push(updater, [math.inf if overflow else 1e-3]).skipped) == overflow
        seen.append(updater.scaler.get_scale())
    return seen


@pytest.mark.parametrize(("growth", "backoff"), [(2.0, 0.5), (1.7, 0.3)])
def test_the_scale_follows_gradscaler_step_for_step(scaled_kind, growth, backoff):
    chance = random.Random(0)
    overflows = [chance.random() < 0.2 for _ in range(60)]
    settings = {"init_scale": 1000.0, "growth_factor": growth, "backoff_factor": backoff, "growth_interval": 3}
    model, scaler, expected = Weights([0.0]), torch.amp.GradScaler("cpu", **settings), []
    optimizer = plain_sgd()(model.parameters())
    for overflow in overflows:
        scaler.scale(model([math.inf if overflow else 1e-3])).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        expected.append(scaler.get_scale())
    rounding = 1e-6 if scaled_kind.device == "xla" and growth != 2 else 0  # XLA multiplies in float32.
    assert scales(scaled_kind, overflows, **settings) == pytest.approx(expected, rel=rounding, abs=0)


def test_floor_ceiling_hysteresis_and_a_static_scale(scaled_kind):
    bounds = {"init_scale": 4.0, "min_scale": 2.0, "max_scale": 8.0, "growth_interval": 1}
    assert scales(scaled_kind, [1, 1, 0, 0, 0], **bounds) == [2, 2, 4, 8, 8]
    assert scales(scaled_kind, [1, 0, 1, 1, 1, 0, 1], init_scale=8.0, hysteresis=2) == [8, 8, 8, 4, 2, 2, 2]
    assert scales(scaled_kind, [1, 0, 0], init_scale=2.0**30, dynamic=False, growth_interval=1) == [2.0**30] * 3


@pytest.mark.parametrize(("backoff", "expected"), [(True, [8, 4, 4, 2, 2, 4]), (False, [8, 8, 16, 8, 8, 16])])
def test_a_bad_loss_can_leave_the_scale_and_its_growth_alone(scaled_kind, backoff, expected):
    settings = {"init_scale": 8.0, "growth_interval": 2, "backoff_on_bad_loss": backoff}
    updater, seen = scaled_kind.build(Weights([0.0]).half(), plain_sgd(0.0), scaler_kwargs=settings), []
    for gradient in (1.0, math.nan, 1.0, 60000.0, 1.0, 1.0):  # The fourth overflows, and has a finite loss.
        push(updater, [gradient])
        seen.append(updater.scaler.get_scale())
    assert (seen, updater.report().skipped) == (expected, 2)


def test_backoff_on_bad_loss_is_not_saved_and_outlives_a_load():
    scaler = LossScaler(backoff_on_bad_loss=False)
    assert scaler.state_dict() == LossScaler().state_dict()
    scaler.load_state_dict(LossScaler().state_dict())
    assert scaler.backoff_on_bad_loss is False


def test_a_scaler_rescues_gradients_that_float16_would_lose(scaled_kind):
    updater = scaled_kind.build(Weights([0.0]).half(), scaler_kwargs={})
    assert values(push(updater, [2.0**-30]).grad_norm) == 2.0**-30


@pytest.mark.parametrize(
    "wrong",
    [
        {"init_scale": 0},
        {"init_scale": 2.0**30},
        {"growth_factor": 1},
        {"backoff_factor": 1},
        {"growth_interval": 1.5},
        {"hysteresis": 0},
        {"min_scale": math.nan},
        {"dynamic": "yes"},
        {"backoff_on_bad_loss": "no"},
    ],
    ids=str,
)
def test_a_wrong_scaler_argument_is_named(wrong):
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        LossScaler(**wrong)


def test_scaler_state_goes_both_ways_and_a_bad_one_changes_nothing():
    theirs = torch.amp.GradScaler("cpu")
    theirs.load_state_dict(LossScaler(init_scale=32.0, growth_interval=7).state_dict())
    ours = LossScaler()
    ours.load_state_dict({**theirs.state_dict(), "_growth_tracker": 5})
    state = ours.state_dict()
    assert (state["scale"], state["growth_interval"], state["_growth_tracker"]) == (32.0, 7, 5)
    for bad in ({}, {**state, "scale": math.nan}, {**state, "scale": 2.0, "growth_factor": 0.5}):
        with pytest.raises(ValueError):
            ours.load_state_dict(bad)
    assert ours.state_dict() == state
    ours.load_state_dict({**theirs.state_dict(), "scale": 0.0})
    assert ours.get_scale() == ours.min_scale
