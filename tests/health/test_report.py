"""`updater.report()`, and what `NonFiniteError` says."""

import math
import pickle
from dataclasses import astuple

import pytest
import torch
from torch import nn

from helpers import Kind, Weights, plain_sgd, push, through_a_file, values
from updaters import NonFiniteError, Updater, UpdaterCuda
from updaters.progress import Incident

pytestmark = pytest.mark.filterwarnings("ignore::updaters.UpdaterWarning")


def totals(report):
    return report.updates, report.skipped, report.nonfinite, report.clipped


def incidents(report):
    return [(each.cause, each.call, each.parameter) for each in report.incidents]


def loss_with(model, gradients, offset=0.0):
    """A loss of `offset`, whatever its gradients are."""
    total = offset
    for weight, gradient in zip(model.w, gradients, strict=True):
        zero = weight - weight.detach()
        factor = torch.tensor([gradient], dtype=weight.dtype).to(weight.device)
        zero.register_hook(lambda incoming, factor=factor: incoming * factor)
        total = total + zero.sum()
    return total


def test_each_cause_with_its_call_and_parameter(kind):
    def backward(parameters):
        return plain_sgd()([*parameters][::-1])  # It is the model's order that counts.

    model = Weights([1.0], [1.0], [1.0])
    updater = kind.build(model, backward, accum_steps=2, clip_value=1.0, transforms=[lambda grads: grads.norm > 100])
    small, large, bad = [0.1] * 3, [2.0] * 3, [math.nan] * 3
    windows = [
        [(small, 0, 1), (small, 0, 1)],
        [(bad, math.nan, 1), (bad, math.inf, 1)],
        [([math.inf, math.nan, 1.0], 0, 1), (small, 0, 1)],
        [(large, 0, 1), ([1e3] * 3, 0, 1)],
        [(small, 0, 0), (small, 0, 0)],
        [(small, math.nan, 0), (large, 0, 1)],
        [(small, 0, 0), ([math.inf, 1.0, 1.0], 0, 1)],
        [(small, math.nan, 0), (bad, math.inf, 1)],
    ]
    for window in windows:
        for gradients, offset, weight in window:
            updater.apply(loss_with(model, gradients, offset), weight=weight)
    report = updater.report()
    assert totals(report) == (2, 6, 4, 1)
    assert incidents(report) == [
        ("loss", 2, None),
        ("gradient", 5, "w.1"),
        ("veto", 7, None),
        ("empty", 9, None),
        ("gradient", 13, "w.0"),
        ("loss", 15, None),
    ]
    table = [line.split(maxsplit=2) for line in str(report).split("\n\n")[1].splitlines()]
    assert table[1:4] == [["loss", "-", "2, 15"], ["gradient", "w.1", "5"], ["veto", "<lambda>", "7"]]


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
@pytest.mark.parametrize("fields", [{}, {"fuse": False}, {"norm_type": math.inf}, {"clip_value": 0.1}], ids=str)
def test_the_parameter_is_found_among_several_dtypes(cls, fields):
    model = Weights([1.0], torch.ones(1).bfloat16(), [1.0], torch.ones(1).bfloat16())
    updater = Kind(cls, "cpu").build(model, **fields)
    for gradients in ([math.nan, math.inf, 1.0, 1.0], [1.0, math.nan, -math.inf, 1.0]):
        updater.apply(loss_with(model, gradients))
    assert incidents(updater.report()) == [("gradient", 0, "w.1"), ("gradient", 1, "w.2")]


def test_it_keeps_the_last_20_incidents_and_prints_them_briefly():
    updater = Kind(Updater, "cpu").build(Weights([1.0]))
    push(updater, [1.0])
    early = updater.report()
    for call in range(1, 30):
        push(updater, [1.0 if call in (20, 23) else math.nan])
    report = updater.report()
    assert (totals(early), early.incidents, totals(report)) == ((1, 0, 0, 0), [], (3, 27, 27, 0))
    assert [each.call for each in report.incidents] == [*range(8, 20), 21, 22, *range(24, 30)]
    assert str(early) == "updates: 1 (0 clipped), skipped: 0, not finite: 0"
    assert "last 20" in str(report) and "  8-19, 21, 22, 24-29\n" in str(report)


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_a_flushed_window_and_a_closure_have_their_calls(cls):
    updater = Kind(cls, "cpu").build(Weights([1.0]), accum_steps=3)
    updater.apply(loss_with(updater.model, [math.inf]))
    push(updater, [1.0])
    assert totals(updater.report()) == (0, 0, 0, 0)
    updater.flush()
    updater.apply_closure(lambda: updater.model([math.nan]))
    assert incidents(updater.report()) == [("gradient", 1, "w.0"), ("loss", 2, None)]


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_an_update_that_was_let_through_is_real_and_not_finite(cls):
    updater = Kind(cls, "cpu").build(Weights([1.0]), skip_nonfinite=False, clip_value=1.0)
    updater.apply(loss_with(updater.model, [math.nan]))
    assert (totals(updater.report()), incidents(updater.report())) == ((1, 0, 1, 0), [("gradient", 0, "w.0")])


def test_clipped_counts_the_norm_clip_of_the_chosen_parameters_alone():
    model = Weights([0.0], [0.0])
    updater = Kind(Updater, "cpu").build(model, clip_value=1.0, clip_params_fn=lambda: [model.w[0]])
    push(updater, [0.5], [9.0])
    push(updater, [1.5], [0.0])
    updater.clip_fn = "value"
    push(updater, [1.5], [0.0])
    assert totals(updater.report()) == (3, 0, 0, 1)


def test_it_is_not_saved():
    saving, loading = (Kind(Updater, "cpu").build(Weights([1.0])) for _ in range(2))
    push(saving, [1.0])
    push(saving, [math.nan])
    loading.load_state_dict(through_a_file(saving.state_dict()))
    push(loading, [math.nan])
    assert loading.num_updates == 1
    assert (totals(loading.report()), incidents(loading.report())) == ((0, 1, 1, 0), [("loss", 0, None)])


def test_the_error_has_the_report_and_names_the_parameter_nearest_the_loss_first(kind):
    updater = kind.build(Weights([1.0], [1.0], [1.0]), max_skips=2)
    with pytest.raises(NonFiniteError, match=r"gradients of w\.1, w\.0 were") as caught:
        for gradients in ([1.0] * 3, *[[math.nan, math.inf, 1.0]] * 2):
            updater.apply(loss_with(updater.model, gradients))
        updater.flush()
    assert "the weights are not finite" not in str(caught.value)
    assert incidents(caught.value.report) == [("gradient", 1, "w.1"), ("gradient", 2, "w.1")]
    assert astuple(pickle.loads(pickle.dumps(caught.value)).report) == astuple(updater.report())


def test_the_error_says_when_the_weights_are_not_finite(kind):
    model = Weights([1.0], [math.inf])
    if kind.device == "cpu":  # A quantised layer must not get in the way.
        model.frozen = nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn), requires_grad=False)
    updater = kind.build(model, lambda _: plain_sgd()(model.w), max_skips=1)
    with pytest.raises(NonFiniteError, match="the weights are not finite"):
        updater.apply((model.w[0] * model.w[1]).sum())
        updater.flush()


def test_the_error_blames_no_backward_pass_for_the_mean_of_no_tokens():
    updater = Kind(Updater, "cpu").build(Weights([1.0]), max_skips=1)
    with pytest.raises(NonFiniteError, match="had a weight of 0"):
        updater.apply(updater.model([1.0]) / 0, weight=0)


@pytest.mark.parametrize("number", [int, torch.as_tensor], ids=["number", "tensor"])
def test_a_masked_mean_of_no_tokens_is_a_bad_loss_and_the_advice_mends_it(kind, number):
    updater = kind.build(Weights([1.0, 1.0]), plain_sgd(), accum_steps=3)
    for least in (0, 1):
        for mask in torch.tensor([[1, 0], [0, 0], [1, 1]]).to(kind.device):
            loss = (updater.model.w[0] * 3 * mask).sum() / mask.sum().clamp(min=least)
            updater.apply(loss, weight=number(mask.sum()))
    report = updater.report()
    assert incidents(report) == [("loss", 1, None)]
    assert "mask.sum().clamp(min=1)" in str(report)
    assert values(updater.model.w[0]) == pytest.approx([-1.0, 0.0], abs=1e-6)


def test_it_names_the_transform_that_vetoed(kind):
    def too_large(grads):
        return grads.norm > 5

    class TooSmall:
        def __call__(self, grads):
            return values(grads.norm) < 1

    updater = kind.build(Weights([1.0]), transforms=[lambda _: None, too_large, TooSmall()])
    for gradient in (0.5, 2.0, 9.0, math.inf):
        updater.apply(loss_with(updater.model, [gradient]))
    report = pickle.loads(pickle.dumps(updater.report()))
    assert [each.transform for each in report.incidents] == ["TooSmall", "too_large", None]
    assert (report.incidents[0], astuple(report.incidents[1])) == (
        Incident("veto", 0, None, "TooSmall"),
        ("veto", 2, None, "too_large"),
    )
    assert ["veto", "too_large", "2"] in [line.split() for line in str(report).splitlines()]
