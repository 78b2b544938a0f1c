"""The reference equals torch's optimizers, and its 8-bit formats are unbiased, safe and fixed."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from jobs import CPU, SETTINGS, assert_identical, assert_trains_as_torch, clone, every_job, make_job, step
from torch.utils._python_dispatch import TorchDispatchMode

from updaters._kernels import reference
from updaters._kernels.formats import decode_moment, decode_weight, encode_moment, encode_weight, random_bits
from updaters._kernels.verify import agrees, tensors_of

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize(("settings", "amsgrad"), [*((name, False) for name in SETTINGS), ("adam-no-momentum", True)])
def test_it_trains_as_torch_does_in_float64(settings, amsgrad):
    assert_trains_as_torch(reference, settings, amsgrad)


def test_a_skip_changes_nothing():
    jobs = every_job((70,))
    step(reference, jobs, math.nan, torch.tensor(True), 0.5)
    for job, before in zip(jobs, every_job((70,)), strict=True):
        assert_identical(job, before)


@pytest.mark.parametrize(("dtype", "values"), [(torch.int8, [-0.3, 1e-3, -2e-5]), (torch.uint8, [0.3, 1e-3, 1e-9])])
def test_moments_round_without_bias(dtype, values):
    block = torch.tensor([1.0, *values] * 8)
    many = block.repeat(4_000)
    rounded = decode_moment(*encode_moment(many, dtype, random_bits(torch.tensor(1.0), 0, len(many)))).view(-1, 4)
    errors = rounded.double() - block[:4]
    assert (errors.mean(0).abs() <= 4 * errors.std(0) / len(errors) ** 0.5).all()
    assert (errors.std(0)[1:] > 0).all()


@pytest.mark.parametrize("dtype", HALVES)
def test_updates_far_below_a_half_weights_last_place_add_up(dtype):
    job = make_job("sgd", f"{str(dtype)[6:]}-8", (4_096,))
    job.weight.fill_(1.5), job.extra_bits.zero_(), job.grad.fill_(1)
    job.settings.lr = torch.finfo(dtype).eps / 1_024  # A quarter of what even the extra bits hold.
    for _ in range(50):
        step(reference, [job], 1.0, None, 0.0)
    moved = 1.5 - decode_weight(job.weight, job.extra_bits).double().mean().item()
    assert moved == pytest.approx(50 * job.settings.lr, rel=0.02)


@pytest.mark.parametrize("count", [0, 2**24 - 100, 2**24, 2**25])
def test_every_weight_moves_at_its_rate_at_any_step_count(count):
    """If the random bits repeated, three weights in four would stand still and the fourth would race."""
    job = make_job("sgd", "bfloat16-8", (1_024,))
    job.weight.fill_(1.5), job.extra_bits.zero_(), job.grad.fill_(1), job.step.fill_(count)
    job.settings.lr = 2**-17  # A quarter of what the extra bits hold.
    for _ in range(400):
        step(reference, [job], 1.0, None, 0.0)
    share = (1.5 - decode_weight(job.weight, job.extra_bits)) / (400 * job.settings.lr)
    assert share.min() > 0.5 and share.max() < 1.5


@pytest.mark.parametrize(("count", "steps"), [(1, 1), (2**24 - 1, 2**24 - 1), (2**24, 2**24), (2**24 + 6, 2**24 + 3)])
def test_the_random_bits_are_a_fixed_hash_of_the_number_of_steps(count, steps):
    def mix(word):
        word = (word ^ word >> 16) * 0x21F0AAAD % 2**32
        word = (word ^ word >> 15) * 0x735A2D97 % 2**32
        return word ^ word >> 15

    assert random_bits(torch.tensor(float(count)), 5, 2).tolist() == [mix(mix(steps) + place) for place in (5, 6)]


def test_on_mps_the_step_needs_no_float64_and_nothing_from_the_host(monkeypatch):
    """Meta tensors stand in for MPS, and cannot be read on the host."""
    jobs, seen = [clone(job, torch.device("meta")) for job in every_job((70,))], set()
    divisor, skip = torch.ones((), device="meta"), torch.ones((), dtype=torch.bool, device="meta")

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            seen.add((result.device.type, result.dtype))
            return result

    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with Results():
        step(reference, jobs, divisor, skip, 0.5)
    devices, dtypes = zip(*seen, strict=True)
    assert set(devices) == {"meta"} and torch.float64 not in dtypes


def fresh_8_bit_adam(length):
    job = make_job("adam", "float32-8", (length,))
    job.settings.eps = 1e-30
    for tensor in tensors_of(job).values():
        tensor.zero_()
    return job


def test_the_second_moment_does_not_stall_under_changes_smaller_than_a_level():
    job = fresh_8_bit_adam(4_096)
    job.grad.fill_(0.5)[::32] = 1
    job.exp_avg_sq, job.exp_avg_sq_scale = encode_moment(job.grad.square() / 2, torch.uint8, None)
    start = decode_moment(job.exp_avg_sq, job.exp_avg_sq_scale)
    for _ in range(100):
        step(reference, [job], 1.0, None, 0.0)
    grown = decode_moment(job.exp_avg_sq, job.exp_avg_sq_scale) - start
    exact = (job.grad.square() - start) * (1 - 0.999**100)
    assert float(grown[job.grad < 1].mean()) == pytest.approx(float(exact[job.grad < 1].mean()), rel=0.05)


def test_steps_stay_within_adams_bound_where_a_blocks_gradients_span_nine_decades():
    job, sizes = fresh_8_bit_adam(4_096), torch.logspace(-9, 0, 32).repeat(128)
    job.step.fill_(10_000)
    for _ in range(50):
        job.grad = sizes * torch.randn(4_096)
        job.weight.zero_()
        step(reference, [job], 1.0, None, 0.0)
        assert job.weight.abs().max() < 7.3 * job.settings.lr


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_weight_keeps_its_value_and_its_extra_bits(dtype):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    plain = decode_weight(weight, torch.zeros(2**16, dtype=torch.int8))
    torch.testing.assert_close(plain, weight.float(), rtol=0, atol=0, equal_nan=True)
    weight = weight[weight.isfinite() & (weight != 0)]
    extra_bits = torch.randint(-127, 128, weight.shape, dtype=torch.int8)
    precise = decode_weight(weight, extra_bits)
    assert torch.equal(precise.to(dtype), weight)
    assert all(map(torch.equal, encode_weight(precise, dtype, None), (weight, extra_bits)))


def test_the_formats_that_checkpoints_hold_are_fixed():
    scale = torch.tensor([2.0], dtype=torch.bfloat16)
    first = decode_moment(torch.tensor([127, -64, 0], dtype=torch.int8), scale)
    assert first.tolist() == pytest.approx([2, -2 * (64 / 127) ** 2, 0])
    second = decode_moment(torch.tensor([255, 51, 1], dtype=torch.uint8), scale)
    assert second.tolist() == pytest.approx([2, 2 / 5**4, 2 / 255**4])
    extra_bits = torch.tensor([64, -64], dtype=torch.int8)
    for dtype, place in zip(HALVES, (2**-7, 2**-10), strict=True):
        weights = decode_weight(torch.tensor([1.5, -1.5], dtype=dtype), extra_bits)
        assert weights.tolist() == [1.5 + place / 4, -1.5 + place / 4]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_moment_that_is_not_finite_leaves_its_block_finite(dtype, bad):
    assert decode_moment(*encode_moment(torch.tensor([1.0] * 31 + [bad]), dtype, None)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_check_at_first_use_ignores_torchs_modes_and_leaves_its_generator_alone(dtype):
    state = torch.get_rng_state()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            assert agrees(reference, CPU) is None
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def step_with(change):
    return {"step": lambda batches, *others: step(reference, [change(*each.jobs()) for each in batches], *others)}


def other_random_bits(job):
    return job if job.settings.adam or job.step is None else dataclasses.replace(job, step=job.step + 1)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"norms": lambda tensors, _: reference.norms(tensors).nan_to_num()}, "norms"),
        ({"norms": lambda tensors, _: reference.norms([each[:2_048] for each in tensors])}, "norms"),
        ({"norms": lambda tensors, _: 1 / 0}, "ZeroDivisionError"),
        ({"step": lambda batches, divisor, skip, rate: reference.step(batches, divisor, None, rate)}, "skipped"),
        (step_with(clone), "weight"),
        (step_with(lambda job: dataclasses.replace(job, ema=None)), "ema"),
        (step_with(other_random_bits), "8-bit float16 SGD"),
    ],
)
def test_the_check_at_first_use_names_a_fault(fault, words):
    assert words in agrees(SimpleNamespace(**{"norms": reference.norms, "step": reference.step, **fault}), CPU)
