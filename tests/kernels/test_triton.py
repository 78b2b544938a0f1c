"""The Triton kernels against the reference, on a GPU and in Triton's interpreter, and compiled for three GPUs.

Triton reads TRITON_INTERPRET when it is imported, so the interpreter gets a pytest process of its own.
"""

import dataclasses
import importlib
import math
import os
import re
import subprocess
import sys
from array import array
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from jobs import (
    SETTINGS,
    STORAGES,
    assert_close,
    assert_counts_beyond_2_to_the_24,
    assert_identical,
    assert_steps_as_the_reference,
    batches_of_several,
    channels_last,
    clone,
    make_job,
    step,
    unaligned,
)
from torch.utils._python_dispatch import TorchDispatchMode

from updaters import UpdaterCuda
from updaters._kernels import gpu, reference
from updaters._kernels.job import DTYPES, Job, Settings
from updaters._kernels.verify import agrees, norms_by, tensors_of

triton = pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_a_gpu = pytest.mark.skipif(INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU")
not_interpreted = pytest.mark.skipif(INTERPRETED, reason="needs Triton's compiler")
# The interpreter computes with NumPy, which warns of the infinities and NaNs that these tests ask for.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


@pytest.fixture
def device():
    if not INTERPRETED and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cpu" if INTERPRETED else "cuda")


def on(device, jobs):
    return [clone(job, device) for job in jobs]


def random_values(count, dtype, device):
    return torch.randn(count, generator=torch.Generator().manual_seed(count)).to(device, dtype)


@pytest.mark.any_torch
@not_interpreted
def test_the_comparisons_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([*command, f"{__file__}::TestResults"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


class TestResults:
    def test_the_check_at_first_use_passes(self, device):
        assert gpu.unavailable(device) is None
        assert agrees(gpu, device) is None

    @pytest.mark.parametrize("offset", [0, 1])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_norms_of_odd_sizes(self, device, offset, dtype):
        counts = (1, 33, 4_096, 16_385, 41_003)
        tensors = [random_values(count + offset, dtype, device)[offset:] for count in counts]
        tensors.append(random_values(360, dtype, device).view(3, 4, 5, 6).permute(0, 3, 1, 2))
        torch.testing.assert_close(norms_by(gpu, tensors), reference.norms(tensors), rtol=1e-12, atol=0)

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_norm_is_finite_exactly_when_its_elements_are(self, device, dtype):
        limits = torch.finfo(dtype)
        tensors = [
            torch.full((4_100,), value, dtype=dtype, device=device) for value in (limits.max, limits.tiny, 0, 1, 1)
        ]
        expected = torch.tensor([limits.max, limits.tiny, 0, limits.max], dtype=torch.float64) * math.sqrt(4_100)
        torch.testing.assert_close(norms_by(gpu, tensors[:3]).cpu(), expected, rtol=1e-12, atol=0)
        tensors[3][7], tensors[4][-1] = -math.inf, math.nan
        assert norms_by(gpu, tensors).isfinite().tolist() == [True, True, True, False, False, False]

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_norms_of_outliers_and_of_squares_at_float32s_limits_at_any_alignment(self, device, dtype):
        values = random_values(40_000, torch.float32, device)
        sizes = (1e-6, 1, 1e3) if dtype is torch.float16 else (1e-30, 1e-21, 1e-11, 1, 1e18, 1e25)
        tensors = [(values * size).to(dtype) for size in sizes]
        tensors.append((values / 4_096).to(dtype).index_fill(0, torch.tensor([3_000, 35_001], device=device), 1.7))
        norms = norms_by(gpu, tensors)
        torch.testing.assert_close(norms[:-2], reference.norms(tensors)[:-2], rtol=1e-12, atol=0)
        # The lowest digits of a float32's square are summed in float32, and nothing averages an outlier's error out.
        assert norms[-2].item() == pytest.approx(
            tensors[-1].double().norm().item(), rel=1e-10 if dtype is torch.float32 else 1e-12
        )
        assert torch.equal(norms_by(gpu, [torch.cat([each[:1], each])[1:] for each in tensors]), norms)

    @pytest.mark.parametrize("storage", STORAGES)
    def test_every_setting(self, device, storage):
        jobs = [make_job(name, storage, ema=seed % 2 == 0, seed=seed) for seed, name in enumerate(SETTINGS)]
        assert_steps_as_the_reference(gpu, on(device, jobs))

    def test_batches_of_several_jobs(self, device):
        assert_steps_as_the_reference(gpu, on(device, batches_of_several()))

    def test_odd_sizes_and_channels_last(self, device):
        shapes = [(), (31,), (8_193,), (1_024,), (17_001,), (257,)]
        jobs = [make_job("adamw", storage, shape) for shape in shapes for storage in ("float32-32", "bfloat16-8")]
        jobs.append(channels_last(make_job("adamw", "float16-8", (7, 6, 5, 5), ema=True)))
        assert_steps_as_the_reference(gpu, on(device, jobs))

    @pytest.mark.parametrize("storage", STORAGES)
    def test_alignment_changes_no_bit(self, device, storage):
        job = clone(make_job("adamw", storage, ema=True), device)
        shifted = unaligned(job)
        bucketed = dataclasses.replace(clone(job, device), grad=unaligned(job).grad)
        step(gpu, [shifted, job, bucketed], 3.0, None, 0.25)
        assert_identical(shifted, job)
        assert_identical(bucketed, job)

    @pytest.mark.parametrize("storage", ["float16-32", "bfloat16-8"])
    def test_nothing_beyond_a_tensor_is_written(self, device, storage):
        job, buffers = make_job("adamw", storage, ema=True), []
        for name, tensor in tensors_of(job).items():
            buffers.append(torch.full((tensor.numel() + 2_048,), 5, dtype=tensor.dtype, device=device))
            setattr(job, name, buffers[-1][1_024:-1_024].view(tensor.shape).copy_(tensor))
        assert_steps_as_the_reference(gpu, [job])
        assert all((buffer[:1_024] == 5).all() and (buffer[-1_024:] == 5).all() for buffer in buffers)

    def test_the_options_of_single_jobs(self, device):
        jobs = [make_job("adam", storage, amsgrad=True) for storage in ("float32-32", "float16-32")]
        for storage in ("float32-32", "bfloat16-8"):
            jobs.append(dataclasses.replace(make_job("sgd-dampening-maximize", storage), first_step=True))
        for storage in ("bfloat16-32", "float16-32"):
            for model_write_wins in (False, True):
                jobs.append(dataclasses.replace(make_job("adamw", storage), model_write_wins=model_write_wins))
                jobs[-1].weight[::3] = 0.5
        for storage, dtype in (("bfloat16-32", torch.float32), ("float32-32", torch.float16)):
            jobs.append(make_job("adamw", storage))
            jobs[-1].grad = jobs[-1].grad.to(dtype)
        assert_steps_as_the_reference(gpu, on(device, jobs))

    @pytest.mark.parametrize("count", [0, 1, 999, 100_000])
    def test_the_step_count_rises_once(self, device, count):
        jobs = on(device, [make_job("adamw", "float32-32", (17_000,)), make_job("sgd", "float16-8")])
        for job in jobs:
            job.step.fill_(count)
        assert_steps_as_the_reference(gpu, jobs)
        assert [job.step.item() for job in jobs] == [count + 1] * 2

    def test_counts_beyond_2_to_the_24(self, device):
        assert_counts_beyond_2_to_the_24(gpu, device)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_the_rate_and_a_huge_divisor_are_read_on_the_device(self, device, dtype):
        jobs = on(device, [make_job("adamw"), make_job("sgd-nesterov-decay", "bfloat16-32")])
        for job, lr in zip(jobs, (0.3, 0.2), strict=True):
            job.settings.lr = torch.tensor(lr, dtype=dtype, device=device)
            job.grad *= 5e37
        divisor = torch.tensor(1e39, dtype=torch.float64, device=device)
        assert_steps_as_the_reference(gpu, jobs, divisor, torch.tensor(False, device=device), ema_rate=1.0)

    def test_a_skip_changes_nothing(self, device):
        jobs = on(device, [make_job("adamw", storage, (9_001,), ema=True) for storage in STORAGES])
        for job in jobs:
            job.grad[5] = math.nan
        before = on(device, jobs)
        step(gpu, jobs, math.nan, torch.tensor(True, device=device), 0.25)
        for job, expected in zip(jobs, before, strict=True):
            assert_identical(job, expected)

    @pytest.mark.parametrize("storage", ["bfloat16-32", "float16-32", "bfloat16-8", "float16-8"])
    def test_weights_of_every_size_round_as_the_reference(self, device, storage):
        """With a rate of 1 the arithmetic is exact or rounds once, so every bit must agree."""
        job = make_job("sgd", storage, (2_100,))
        job.settings.lr = 1.0
        sizes = torch.logspace(-12, 6, 2_100)
        job.weight, job.grad = (job.weight * sizes).to(job.weight.dtype), job.grad * sizes
        job.grad[:3] = torch.tensor([math.inf, -math.inf, math.nan])
        if job.master is not None:
            job.master *= sizes
            job.master[3:5], job.grad[3:5] = (
                1 + torch.finfo(job.weight.dtype).eps * torch.tensor([0.5, 1.5]),
                0,
            )  # Ties.
        got = clone(job, device)
        step(gpu, [got], 1.0, None, 0.0)
        step(reference, [job], 1.0, None, 0.0)
        assert_identical(got, job)

    @pytest.mark.parametrize("storage", ["bfloat16-8", "float16-8"])
    def test_extra_bits_of_weights_that_are_zero_or_not_finite(self, device, storage):
        job = make_job("sgd", storage)
        job.settings.lr = 0.0
        job.weight[:-1] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan]).repeat(212)
        assert_steps_as_the_reference(gpu, on(device, [job]))

    @pytest.mark.parametrize("size", [1e-17, 1.0, 1e18])
    def test_8_bit_moments_keep_their_digits_at_any_scale(self, device, size):
        """Each block's largest element lies exactly on its scale, where one code too high would wrap around."""
        job = make_job("adam-no-momentum", "float32-8", (4_096,))
        job.settings.lr = 0.0
        job.grad = job.grad.clamp(-1, 1) * 2.0 ** round(math.log2(size))
        got = clone(job, device)
        for beta1, beta2 in ((0.0, 0.0), (0.5, 0.5)):
            job.settings.beta1, job.settings.beta2 = beta1, beta2  # The clone shares them.
            step(gpu, [got], 1.0, None, 0.0)
            step(reference, [job], 1.0, None, 0.0)
            assert_close(got, job)

    def test_8_bit_moments_that_are_zero_or_span_many_decades(self, device):
        job = make_job("adam", "float32-8")
        job.settings.eps = 1e-12
        job.exp_avg_sq.zero_()
        job.exp_avg[:512] = 0
        job.grad *= 10.0 ** -(torch.arange(1_061) % 10)
        job.grad[:64] = 0
        assert_steps_as_the_reference(gpu, on(device, [job]))

    @pytest.mark.parametrize("state_bits", [8, 32])
    def test_muons_two_passes_follow_torchs_muon(self, device, state_bits):
        start, *grads = random_values(3 * 64 * 80, torch.bfloat16, device).view(3, 64, 80)
        ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float())
        optimizer, plain = (torch.optim.Muon([each], lr=0.1, weight_decay=0.2) for each in (ours, theirs))
        updater = UpdaterCuda(None, optimizer, state_bits=state_bits, fuse="kernels")
        for grad in grads:
            updater.apply((ours * grad * math.nan).sum())
            updater.apply((ours * grad).sum())
            theirs.grad = grad.float()
            plain.step()
        (weight,) = updater.export_weights().values()
        assert updater.step_names == ("kernels",)
        assert (weight.to(device) - theirs).norm() < 0.01 * (start - theirs).norm()


@needs_a_gpu
def test_nothing_waits_for_the_gpu_on_a_side_stream():
    jobs, expected = (on("cuda", [make_job("adamw", storage) for storage in STORAGES]) for _ in range(2))

    def update(jobs):
        norm = norms_by(gpu, [job.grad.float() for job in jobs])[-1]
        step(gpu, jobs, norm, ~norm.isfinite(), 0.0)

    for _ in range(20):
        update(expected)
        torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**10)  # All twenty tables are built before the first is copied.
        for _ in range(20):
            update(jobs)
        assert not stream.query()
    stream.synchronize()
    for job, other in zip(jobs, expected, strict=True):
        assert_identical(job, other)


@needs_a_gpu
def test_a_tensor_of_more_than_2_to_the_31_elements():
    count = 2**31 + 1_061
    if torch.cuda.mem_get_info()[0] < 7 * count:
        pytest.skip("needs 15 GB on the GPU")
    weight, grad = torch.zeros(count, device="cuda"), torch.ones(count, dtype=torch.bfloat16, device="cuda")
    assert norms_by(gpu, [grad]).tolist() == pytest.approx([math.sqrt(count)] * 2, rel=1e-12)
    step(gpu, [Job(Settings(adam=False, lr=1.0, beta1=0.0), weight, grad)], 1.0, None, 0.0)
    assert weight.min() == weight.max() == -1


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Makes each launch compile its kernel for a GPU that need not exist, and collects those kernels."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    def start(*target):
        launched, run = [], jit.JITFunction.run
        driver = SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*target),
        )

        def compile_only(kernel, *args, warmup, **options):
            launched.append(run(kernel, *args, warmup=True, **options))

        monkeypatch.setattr(gpu, "_warps", lambda device: gpu.THREADS // target[2])
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(jit.JITFunction, "run", compile_only)
        return launched

    return start


@not_interpreted
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("target", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)], ids=str)
def test_they_compile_to_vector_loads_and_stores(compile_for, target):
    launched = compile_for(*target)
    jobs = [
        make_job("adamw", "float32-32"),
        make_job("adam", "bfloat16-32", amsgrad=True, ema=True),
        make_job("adamw", "bfloat16-8"),
        make_job("sgd-nesterov-decay", "float16-8"),
        make_job("sgd", "float16-32"),
    ]
    for job in (jobs[0], jobs[1], jobs[3]):
        norms_by(gpu, [job.grad])
    squares = launched[::2]
    launched.clear()
    step(gpu, jobs, 1.0, None, 0.0)
    steps = launched[1:]

    binary, text = ("cubin", "ptx") if target[0] == "cuda" else ("hsaco", "amdgcn")
    assert all(kernel.asm[binary] for kernel in squares + launched)
    assert len(steps) == len(jobs)
    assert [kernel.metadata.shared for kernel in steps] == [0] * 5  # No elements move between threads.
    squares, steps = ([kernel.asm[text] for kernel in kernels] for kernels in (squares, steps))
    if target[0] == "hip":
        assert all(re.search("(global|buffer)_load_dwordx4", each) for each in squares)
        assert all(re.search("(global|buffer)_store_dwordx4", each) for each in steps)
        return
    assert [each.count("ld.global.v4") for each in squares] == [2, 1, 1]  # A thread reads 8 elements.
    # There is one for each tensor but the scales.
    assert [len(re.findall(r"ld\.global\.v[24]", each)) for each in steps] == [4, 7, 5, 4, 3]
    assert [len(re.findall(r"st\.global\.v[24]", each)) for each in steps] == [3, 6, 4, 3, 2]
    assert [each.count("bar.sync") for each in steps] == [0, 0, 2, 2, 0]  # The whole and the masked loop have one.


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **(kwargs or {}))


@not_interpreted
def test_the_same_few_launches_serve_any_tensors_and_settings(compile_for):
    launched, updates = compile_for("cuda", 90, 32), []
    tensors = (torch.tensor(0.1), torch.tensor(2.0, dtype=torch.float64), torch.tensor(False))
    for count, (lr, divisor, skip) in {1: (1, 1, None), 16: tensors, 37: (0.0, 0.5, None)}.items():
        jobs = [make_job("adamw" if count == 1 else "adam", shape=(count + seed,)) for seed in range(count)]
        for job in jobs:
            job.settings.lr = lr
        with Operators() as operators:
            norms_by(gpu, [job.grad for job in jobs])
            step(gpu, jobs, divisor, skip, 1 / count)
        assert operators.seen == [torch.ops.aten.empty.memory_format] * 3  # A GPU adds the copies of two tables.
        updates.append([kernel.hash for kernel in launched])
        launched.clear()
    assert len(updates[0]) == 4 and updates[0] == updates[1] == updates[2]


def test_a_table_goes_to_a_gpu_from_pinned_memory(monkeypatch):
    """On ROCm, a copy from other memory waits whatever `non_blocking` says."""
    source = Mock(**{"data_ptr.return_value": (memory := torch.zeros(2, dtype=torch.int64)).data_ptr()})
    monkeypatch.setattr(torch, "empty", empty := Mock(return_value=source))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    gpu._upload(array("q", [7, 8]), torch.device("cuda", 1))
    assert empty.call_args.kwargs["pin_memory"] and memory.tolist() == [7, 8]
    source.to.assert_called_once_with(torch.device("cuda", 1), non_blocking=True)


def test_unavailable_names_the_cause(monkeypatch):
    cpu, cuda = torch.device("cpu"), torch.device("cuda", 1)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert gpu.unavailable(cuda) is None and "CUDA or ROCm" in gpu.unavailable(cpu)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert gpu.unavailable(cpu) is None and "CPU tensors only" in gpu.unavailable(cuda)


def test_the_launcher_imports_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "updaters._kernels.triton_kernels", raising=False)
    monkeypatch.delattr("updaters._kernels.triton_kernels", raising=False)
    assert importlib.reload(gpu).unavailable(torch.device("cuda")) == "Triton is not installed"
