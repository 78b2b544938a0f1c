"""Norms and clips, on ordinary and unusual gradients."""

import copy
import math
from functools import partial

import pytest
import timm
import torch
from timm.utils import adaptive_clip_grad
from torch import nn

from helpers import Weights, assert_same_weights, batches, norm_clip, plain_loop, plain_sgd, push, run, values
from updaters import Updater, UpdaterCuda

CLIPS = {
    "norm-1": ({"norm_type": 1, "clip_value": 1.0}, norm_clip(1.0, 1)),
    "norm-3.5": ({"norm_type": 3.5, "clip_value": 0.2}, norm_clip(0.2, 3.5)),
    "norm-inf": ({"norm_type": math.inf, "clip_value": 0.1}, norm_clip(0.1, math.inf)),
    "value": ({"clip_fn": "value", "clip_value": 0.05}, partial(nn.utils.clip_grad_value_, clip_value=0.05)),
    "agc": ({"clip_fn": "agc", "clip_value": 0.1}, partial(adaptive_clip_grad, clip_factor=0.1)),
    "agc-1": (
        {"clip_fn": "agc", "clip_value": 0.1, "norm_type": 1},
        partial(adaptive_clip_grad, clip_factor=0.1, norm_type=1),
    ),
    "callable": ({"clip_fn": nn.utils.clip_grad_norm_, "clip_value": 0.3}, norm_clip(0.3)),
}


@pytest.mark.parametrize("name", CLIPS)
def test_each_clip_equals_torchs_or_timms(kind, name):
    fields, clip = CLIPS[name]
    updater = kind.build(**fields)
    run(updater, batches(3))
    assert_same_weights(updater.model, plain_loop(batches(3), clip=clip))
    with pytest.raises(AssertionError):
        assert_same_weights(updater.model, plain_loop(batches(3)))


def test_clip_params_fn_may_be_a_generator(kind):
    updater = kind.build(Weights([0.0], [0.0]), plain_sgd(), clip_value=1.0)
    updater.clip_params_fn = lambda: (each for each in list(updater.model.w)[:1])
    for _ in range(2):
        assert values(push(updater, [3.0], [4.0]).grad_norm) == pytest.approx(5.0)
    assert [values(each)[0] for each in updater.model.w] == pytest.approx([-2.0, -8.0])


def test_agc_leaves_the_head_of_a_timm_model_alone():
    model, images = timm.create_model("test_resnet", num_classes=3), torch.randn(2, 3, 32, 32)
    reference = copy.deepcopy(model)
    Updater(model, plain_sgd()(model.parameters()), "agc", 0.01).apply(model(images).square().mean())
    reference(images).square().mean().backward()
    adaptive_clip_grad(timm.models.model_parameters(reference, exclude_head=True), 0.01)
    plain_sgd()(reference.parameters()).step()
    assert_same_weights(model, reference)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_weights_count_once(kind):
    updater = kind.build(Weights([0.0, 0.0]), lambda parameters: plain_sgd()(list(parameters) * 2))
    assert values(push(updater, [3.0, 4.0]).grad_norm) == pytest.approx(5.0)


@pytest.mark.parametrize("order", [2.0, 4.0, math.inf])
@pytest.mark.parametrize("size", [1e25, 1e-25])
def test_finite_gradients_whose_squares_do_not_fit_keep_their_norm(kind, order, size):
    if size < 1 and order == 2:
        kind.not_on_xla("a norm below 1e-19 reads as 0")
    updater = kind.build(Weights([0.0, 0.0], [0.0]), plain_sgd(), clip_value=1.0, norm_type=order)
    result = push(updater, [3 * size, 4 * size], [0.0])
    norm = torch.tensor([3.0, 4.0]).norm(order).item()
    assert not values(result.skipped)
    assert values(result.grad_norm) == pytest.approx(norm * size, rel=1e-4, abs=0)
    if size > 1:
        assert values(updater.model.w[0]) == pytest.approx([-3 / norm, -4 / norm], rel=1e-4)


def test_agc_clips_a_huge_finite_gradient(kind):
    updater = kind.build(Weights([3.0, 4.0]), plain_sgd(), clip_fn="agc", clip_value=0.1)
    push(updater, [3e25, 4e25])
    assert values(updater.model.w[0]) == pytest.approx([2.7, 3.6])


def test_float16_gradients_whose_norm_overflows_are_clipped(kind):
    fields = {"scaler_kwargs": {"init_scale": 1.0}} if kind.scales else {}
    updater = kind.build(Weights([0.0] * 4).half(), plain_sgd(), clip_value=1e-3, master_weights=False, **fields)
    assert values(push(updater, [6e4] * 4).grad_norm) == pytest.approx(1.2e5, rel=1e-3)
    assert values(updater.model.w[0]) == pytest.approx([-5e-4] * 4, rel=2e-3)


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
@pytest.mark.parametrize("value", [0.37, 0.7, 1.1])
def test_the_norm_of_a_large_tensor_is_right_to_1e_4(cls, value):
    model = Weights(torch.zeros(20_000_000))
    result = push(cls(model, plain_sgd()(model.parameters())), value)
    assert values(result.grad_norm) == pytest.approx(value * math.sqrt(20_000_000), rel=1e-4)


@pytest.mark.parametrize("mode", ["norm", "value", "agc"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_gradients_equal_dense_ones(kind, mode, dtype):
    kind.not_on_xla("it has no sparse tensors")
    models = []
    for sparse in (True, False):
        torch.manual_seed(0)
        model = nn.Embedding(6, 3, sparse=sparse).to(dtype)
        updater = kind.build(model, plain_sgd(0.5), clip_fn=mode, clip_value=0.25, accum_steps=2)
        for weight, rows in enumerate(([1, 1, 4], [1, 2], [0, 0], [5]), 1):
            updater.apply(model(torch.tensor(rows, device=kind.device)).float().square().sum(), weight=weight)
        models.append(model)
    assert_same_weights(*models, atol=1e-6 if dtype is torch.float32 else 2e-2)


def test_sparse_adam_runs_beside_a_fused_optimizer(kind):
    kind.not_on_xla("it has no sparse tensors")

    def pair(parameters):
        table, *rest = parameters
        return [torch.optim.SparseAdam([table], lr=0.1), torch.optim.AdamW(rest, lr=0.1)]

    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1)).to(kind.device)
    reference, rows = copy.deepcopy(model), torch.tensor([0, 0, 3], device=kind.device)
    updater, optimizers = kind.build(model, pair), pair(reference.parameters())
    for _ in range(3):
        updater.apply(model(rows).square().sum())
        assert updater.apply(model(rows).sum() * math.nan).skipped
        reference(rows).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


@pytest.mark.parametrize(("mode", "expected"), [("norm", 0.6 + 0.8j), ("value", 1 + 1j), ("agc", 6e-4 + 8e-4j)])
def test_complex_gradients_are_clipped(kind, mode, expected):
    kind.not_on_xla("its complex arithmetic is incomplete")
    updater = kind.build(Weights([0j]), plain_sgd(), clip_fn=mode, clip_value=1.0)
    result = updater.apply((updater.model.w[0].conj() * (3 + 4j)).real.sum())
    assert values(result.grad_norm) == pytest.approx(5.0)
    assert values(updater.model.w[0]) == pytest.approx([-expected], rel=1e-5)


@pytest.mark.parametrize("weight", [float, torch.tensor])
def test_float64_keeps_all_its_digits(kind, weight):
    kind.not_on_xla("its scalars are float32")
    updater = kind.build(Weights(torch.zeros(2, dtype=torch.float64)), plain_sgd(), clip_value=0.3, accum_steps=2)
    push(updater, [0.1, 0.7], weight=weight(1))
    result = push(updater, [0.9, 0.2], weight=weight(6))
    mean = torch.tensor([5.5, 1.9], dtype=torch.float64) / 7
    assert values(result.grad_norm) == pytest.approx(values(mean.norm()), rel=1e-13)
    assert result.grad_norm.dtype == result.loss.dtype == torch.float64
    assert values(updater.model.w[0]) == pytest.approx(values(-mean * 0.3 / (mean.norm() + 1e-6)), rel=1e-13)


def test_absent_and_empty_gradients_are_left_out(kind):
    updater = kind.build(Weights([1.0], [1.0], torch.zeros(0)), "adamw", clip_value=1.0, norm_type=math.inf)
    assert values(push(updater, [2.0], None, []).grad_norm) == 2.0
    assert values(updater.model.w[1]) == [1.0]
    outsider = torch.ones((), requires_grad=True)
    assert values(updater.apply(outsider.to(kind.device) * 2).grad_norm) == 0.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [2**16, 2**16 + 1, 2**17, 2**19 + 5000])
def test_the_norm_counts_every_element_once(dtype, size):
    gradient = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(dtype)
    gradient[0], gradient[-1] = 300, 500  # Unequal, so that one cannot stand in for the other.
    model = Weights(torch.zeros_like(gradient))
    result = push(Updater(model, plain_sgd()(model.parameters()), master_weights=False), gradient)
    assert values(result.grad_norm) == pytest.approx(gradient.double().norm().item(), rel=1e-4)


def test_clip_params_fn_must_give_tensors(kind):
    updater = kind.build(clip_value=1.0)
    updater.clip_params_fn = updater.model.named_parameters
    with pytest.raises(TypeError, match="clip_params_fn gave"):
        run(updater, batches(1))


@pytest.mark.parametrize("fuse", [True, "torch", False])
def test_a_clip_past_float32s_range_is_right_or_skipped(kind, fuse):
    fields = {"scaler_kwargs": {"init_scale": 1.0}} if kind.scales else {}
    updater = kind.build(Weights([0.0] * 4), plain_sgd(), clip_value=0.1, fuse=fuse, **fields)
    skipped = values(push(updater, [1e38] * 4).skipped)
    assert values(updater.model.w[0]) == pytest.approx([0.0 if skipped else -0.05] * 4, rel=1e-4)
