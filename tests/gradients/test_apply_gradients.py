"""`apply_gradients`, for backward passes that someone else has run."""

import math

import pytest
import torch

from helpers import (
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    loss_of,
    net,
    no_warning,
    norm_clip,
    plain_loop,
    plain_sgd,
    poisoned,
    push,
    values,
)


@pytest.fixture
def build(kind):
    if kind.scales:
        pytest.skip("apply_gradients takes no scaler")
    return kind.build


@no_warning
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop"])
def test_equals_the_plain_loop(build, optimizer):
    updater, data = build(net(), optimizer, clip_value=0.5), batches(4)
    updater.scheduler = torch.optim.lr_scheduler.StepLR(updater.optimizer, 100)
    for batch in [*data[:2], poisoned(data[0]), *data[2:]]:
        loss = loss_of(updater.model, batch)
        loss.backward()
        result = updater.apply_gradients(loss)
        assert values(result.loss) == pytest.approx(values(loss), nan_ok=True)
        assert (result.accumulated, values(result.skipped)) == (False, math.isnan(values(loss)))
        assert all(each.grad is None for each in updater.model.parameters())
    report = updater.report()
    assert (report.updates, report.clipped, updater.scheduler.last_epoch) == (4, 4, 4)
    assert [(each.cause, each.call) for each in report.incidents] == [("loss", 2)]
    assert_same_weights(updater.model, plain_loop(data, optimizer, clip=norm_clip(0.5)), atol=1e-5)


@no_warning
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_divides_by_nothing_and_mixes_with_apply(build, dtype):
    updater = build(Weights([0.0]).to(dtype), plain_sgd(), accum_steps=2)
    for gradient in (1.0, 2.0):
        updater.model([gradient]).backward()
    result = updater.apply_gradients()
    assert (values(result.loss), values(result.grad_norm), values(updater.model.w[0])) == (0.0, 3.0, [-3.0])
    for gradient in (1.0, 3.0):
        push(updater, [gradient])
    assert values(updater.model.w[0]) == [-5.0]


def test_masters_keep_steps_that_the_weight_cannot(build):
    updater = build(Weights([1.0]).bfloat16(), plain_sgd(2**-10))
    for _ in range(4):
        updater.model.w[0].grad = torch.ones_like(updater.model.w[0])
        updater.apply_gradients()
    assert values(updater.model.w[0]) == [1 - 2**-8]


def test_no_gradients_are_warned_of(build):
    with pytest.warns(UserWarning, match="No trained parameter has a gradient"):
        build().apply_gradients()


def test_a_scaler_is_refused(scaled_kind):
    with pytest.raises(RuntimeError, match=r"loss scaler.*loss_scale=False"):
        scaled_kind.build().apply_gradients()


def test_an_open_window_is_refused_and_stays(build):
    updater = build(Weights([0.0]), plain_sgd(), accum_steps=2)
    push(updater, [1.0])
    before = everything(updater)
    with pytest.raises(RuntimeError, match=r"open window.*flush\(\)"):
        updater.apply_gradients()
    assert_identical(everything(updater), before)


@pytest.mark.parametrize(("loss", "error"), [(1.5, TypeError), (torch.ones(2), ValueError)], ids=["number", "vector"])
def test_a_bad_loss_is_refused_and_the_gradients_stay(build, loss, error):
    updater = build(Weights([0.0]), plain_sgd())
    updater.model([1.0]).backward()
    with pytest.raises(error, match="loss"):
        updater.apply_gradients(loss)
    updater.apply_gradients()
    assert values(updater.model.w[0]) == [-1.0]


def test_an_optimizer_that_needs_a_closure_is_refused(build):
    with pytest.raises(TypeError, match="apply_closure"):
        build(net(), torch.optim.LBFGS).apply_gradients()
