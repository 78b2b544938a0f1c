"""The native CPU kernel equals the reference and torch, and `fits` keeps from it what it could not walk."""

import ctypes
import dataclasses
import math
import re
import sys

import pytest
import torch
from jobs import (
    CPU,
    FAULTS,
    SETTINGS,
    STORAGES,
    assert_counts_beyond_2_to_the_24,
    assert_identical,
    assert_steps_as_the_reference,
    assert_trains_as_torch,
    batches_of_several,
    channels_last,
    clone,
    every_job,
    make_job,
    step,
    unaligned,
)

from updaters._kernels import native, reference
from updaters._kernels.formats import decode_moment
from updaters._kernels.job import DTYPES, dense_columns
from updaters._kernels.verify import agrees, norms_by, tensors_of

HALVES = [torch.bfloat16, torch.float16]
EXTREMES = [math.nan, math.inf, -math.inf, 1e38, -1e38, 6e4, 1e-7, 1e-20, 1e-40, 0.0, -0.0]


def test_it_is_built_and_passes_the_check_at_first_use():
    assert native.load(), "Build the library with `python setup.py build_ext --inplace`."
    assert agrees(native, CPU) is None


@pytest.mark.parametrize(("settings", "amsgrad"), [*((name, False) for name in SETTINGS), ("adam-no-momentum", True)])
def test_it_trains_as_torch_does_in_float64(settings, amsgrad):
    assert_trains_as_torch(native, settings, amsgrad)


@pytest.mark.parametrize("layout", [clone, channels_last, unaligned])
def test_every_optimizer_and_storage_in_one_call(layout):
    assert_steps_as_the_reference(native, [layout(job) for job in every_job((7, 11, 3, 3))])


@pytest.mark.parametrize("storage", STORAGES)
def test_sizes_around_a_block_a_tile_and_a_chunk(storage):
    shapes = [(), (1,), (31,), (32,), (33,), (255,), (256,), (257,), (131_072,), (131_105,)]
    assert_steps_as_the_reference(native, [make_job("adamw", storage, shape, ema=True) for shape in shapes])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_first_step_amsgrad_other_gradient_dtypes_and_tensor_scalars(storage):
    jobs = [dataclasses.replace(make_job("sgd-dampening-maximize", storage), first_step=True)]
    jobs.append(make_job("adam", storage, amsgrad=storage.endswith("32")))
    for dtype in DTYPES:
        job = make_job("adamw", storage)
        job.grad, job.settings.lr = job.grad.to(dtype), torch.tensor(0.05)
        jobs.append(job)
    assert_steps_as_the_reference(native, jobs, torch.tensor(0.7, dtype=torch.float64), torch.tensor(False))


def test_batches_of_several_jobs():
    assert_steps_as_the_reference(native, batches_of_several())


def test_counts_beyond_2_to_the_24():
    assert_counts_beyond_2_to_the_24(native)


def test_a_skip_changes_nothing():
    jobs = every_job((70,))
    step(native, jobs, math.nan, torch.tensor(True), 0.5)
    for job, before in zip(jobs, every_job((70,)), strict=True):
        assert_identical(job, before)


@pytest.mark.parametrize("storage", ["bfloat16-32", "float16-32"])
def test_a_weight_that_was_written_leads_its_master(storage):
    job = dataclasses.replace(make_job("adamw", storage), model_write_wins=True)
    job.weight[::3] = 5
    assert_steps_as_the_reference(native, [job])
    assert job.master[::3].median() > 4.9


def test_an_ema_rate_of_one_copies_the_weight():
    job = make_job(ema=True)
    step(native, [job], 1.0, None, 1.0)
    assert torch.equal(job.ema, job.weight)


def test_a_loss_scale_that_is_a_power_of_two_changes_no_bit():
    plain, scaled = make_job(), make_job()
    scaled.grad *= 2**15
    step(native, [plain], 3.0, None, 0.0)
    step(native, [scaled], 3.0 * 2**15, None, 0.0)
    assert torch.equal(plain.weight, scaled.weight)


def test_a_divisor_beyond_float32():
    job = make_job("sgd")
    job.weight.zero_(), job.grad.fill_(1e38)
    step(native, [job], 1e50, None, 0.0)
    torch.testing.assert_close(job.weight, torch.full_like(job.weight, -1e-13), rtol=1e-6, atol=0)


def extreme_job(settings, storage, field):
    job = make_job(settings, storage, (32 * len(EXTREMES),))
    tensor = job.master if field == "weight" and job.master is not None else getattr(job, field)
    tensor[::32] = torch.tensor(EXTREMES)
    return job


@pytest.mark.parametrize("field", ["grad", "weight"])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("settings", ["adamw", "sgd-dampening-maximize"])
def test_extreme_values(settings, storage, field):
    job, expected = extreme_job(settings, storage, field), extreme_job(settings, storage, field)
    step(native, [job], 1.0, None, 0.0)
    step(reference, [expected], 1.0, None, 0.0)
    torch.testing.assert_close(job.weight, expected.weight, equal_nan=True)
    for name in ("exp_avg", "exp_avg_sq") if job.settings.adam else ("exp_avg",):
        ours, theirs = (getattr(each, name) for each in (job, expected))
        if not ours.is_floating_point():  # The sign of NaN means nothing.
            ours = decode_moment(ours, getattr(job, f"{name}_scale")).abs()
            theirs = decode_moment(theirs, getattr(expected, f"{name}_scale")).abs()
        torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_read_and_every_tie_is_rounded_as_torch_does(dtype):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    job = make_job("sgd", "float32-32", halves.shape)
    job.weight, job.grad, job.settings.lr = torch.zeros(2**16), halves, -1.0
    step(native, [job], 1.0, None, 0.0)
    torch.testing.assert_close(job.weight, halves.float(), rtol=0, atol=0, equal_nan=True)

    ties = ((halves[1:].double() + halves[:-1].double()) / 2).float()
    masters = torch.cat([halves.float(), ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2), 3 * ties])
    job = make_job("sgd", f"{str(dtype)[6:]}-32", masters.shape)
    job.master.copy_(masters), job.grad.zero_()
    step(native, [job], 1.0, None, 0.0)
    torch.testing.assert_close(job.weight, masters.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_extra_bits_over_the_whole_range_equal_the_references(dtype):
    job = make_job("sgd", f"{str(dtype)[6:]}-8", (2**16,))
    job.weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    job.grad = job.weight.float() * torch.rand(2**16)
    job.settings.lr = -0.125  # A power of two, so that the two formulations round alike.
    expected = clone(job)
    step(native, [job], 1.0, None, 0.0)
    step(reference, [expected], 1.0, None, 0.0)
    assert_identical(job, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_equal_float64s(dtype):
    tensors = [torch.randn(size + 1).to(dtype)[1:] for size in (1, 33, 512, 513, 70_001)]
    tensors.append(torch.randn(3, 5, 2, 2).to(dtype, memory_format=torch.channels_last))
    squares = torch.stack([each.double().square().sum() for each in tensors])
    expected = torch.cat([squares, squares.sum(0, keepdim=True)]).sqrt()
    torch.testing.assert_close(norms_by(native, tensors), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_is_finite_exactly_when_its_elements_are(dtype):
    tensors = [torch.full((600,), value).to(dtype) for value in EXTREMES]
    expected = torch.stack([each.double().square().sum().sqrt() for each in tensors])
    torch.testing.assert_close(norms_by(native, tensors)[:-1], expected, rtol=1e-12, atol=0, equal_nan=True)


def results():
    jobs = every_job() + [make_job("adamw", storage, (100_003,)) for storage in ("float32-32", "bfloat16-8")]
    norms = norms_by(native, [job.grad.float() for job in jobs])
    step(native, jobs, norms[-1], None, 0.25)
    halves = [norms_by(native, [jobs[-1].grad.to(dtype)]) for dtype in HALVES]
    return [norms, *halves, *(tensor for job in jobs for tensor in tensors_of(job).values())]


@pytest.mark.parametrize("number", [0, 1], ids=["portable", "avx2"])
def test_all_instruction_sets_give_the_same_bits(number, monkeypatch):
    if number >= native.instruction_set():
        pytest.skip("This CPU has no better one to compare with.")
    best = results()
    monkeypatch.setattr(native, "instruction_set", lambda: number)
    assert all(map(torch.equal, results(), best))


def test_all_numbers_of_threads_give_the_same_bits():
    threads, expected = torch.get_num_threads(), results()
    torch.set_num_threads(threads + 2)
    try:
        assert all(map(torch.equal, results(), expected))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shares torch's threads.")
def test_the_library_brings_no_openmp_runtime_of_its_own():
    assert native.thread_pool() is not None
    assert not re.search(rb"lib[gi]?omp", native.PATH.read_bytes())


def test_the_work_goes_through_the_pool_with_torchs_number_of_threads(monkeypatch):
    expected, counts = results(), []

    @ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def pool(work, argument, threads, flags):
        counts.append(threads)
        for _ in range(threads):  # Each chunk must be done once all the same.
            work(argument)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for each in (pool, None):
        monkeypatch.setattr(native, "thread_pool", lambda each=each: each)
        assert all(map(torch.equal, results(), expected))
    assert counts == [3] * 4  # There are three norms and a step.


def test_tensors_that_moved_since_the_last_step_are_found():
    job = make_job()
    step(native, [job], 1.0, None, 0.0)
    left_behind = [(tensor.detach(), tensor.clone()) for tensor in tensors_of(job).values()]
    for tensor in tensors_of(job).values():
        tensor.data = tensor.clone()
    assert_steps_as_the_reference(native, [job])
    assert all(torch.equal(*pair) for pair in left_behind)


def test_another_device_is_refused():
    job = clone(make_job(), torch.device("meta"))
    with pytest.raises(ValueError, match="meta"):
        norms_by(native, [job.grad])
    with pytest.raises(ValueError, match="meta"):
        step(native, [job], 1.0, None, 0.0)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("layout", [clone, channels_last])
def test_a_job_with_one_bad_tensor_does_not_fit(fault, layout):
    for storage in ("bfloat16-32", "bfloat16-8"):
        job = layout(make_job("adam", storage, (4, 3, 3, 3), ema=True, amsgrad=storage.endswith("32")))
        assert job.fits()
        for name, tensor in tensors_of(job).items():
            if tensor.ndim >= {"transposed": 2, "strided": 1, "expanded": 1}.get(fault, 0):
                fits = dataclasses.replace(job, **{name: FAULTS[fault](tensor)}).fits()
                assert not fits, name


@pytest.mark.parametrize("fault", ["strided", "expanded", "freed", "zero without memory"])
def test_there_are_no_norms_of_tensors_with_gaps_or_without_memory(fault):
    assert dense_columns([torch.ones(4, 3), FAULTS[fault](torch.ones(4, 3))]) is None


@pytest.mark.parametrize("storage", STORAGES)
def test_a_job_that_lacks_a_tensor_does_not_fit(storage):
    job = make_job("adam", storage)
    for name in tensors_of(job).keys() - {"weight", "grad"}:
        assert not dataclasses.replace(job, **{name: None}).fits(), name
