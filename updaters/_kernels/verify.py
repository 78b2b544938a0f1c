"""The check at first use: a few small jobs go through the kernels and through the reference."""

import dataclasses
import math

import torch
from torch import Tensor, bfloat16, float16, float32

from . import reference
from .formats import decode_weight, encode_moment, encode_weight
from .job import TENSOR_FIELDS, Batch, Job, Kernels, Settings

RAISED = "The kernels raised"
_CPU = torch.device("cpu")
# Long enough for a kernel's full blocks, with a tail that is no whole block.
_LENGTH = 2_101


def agrees(kernels: Kernels, device: torch.device) -> str | None:
    """None if the kernels give the reference's results on this device, or else a sentence on what differed."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return _compare_norms(kernels, device) or _compare_steps(kernels, device)
    except Exception as error:
        return f"{RAISED} {type(error).__name__}: {error}"


def _compare_norms(kernels: Kernels, device: torch.device) -> str | None:
    values = torch.linspace(-3, 2, _LENGTH, dtype=float32, device=_CPU)
    finite = [values, values * 1e37], [values.bfloat16()], [values.half()]
    for tensors in (*finite, [values, values * 2e38, values.sqrt()]):
        got, expected = norms_by(kernels, [each.to(device) for each in tensors]), reference.norms(tensors)
        got = got.cpu()
        if not torch.where(expected.isfinite(), got.isclose(expected, rtol=1e-5), ~got.isfinite()).all():
            return f"The kernels gave the norms {got.tolist()}, and the reference {expected.tolist()}."
    return None


def norms_by(kernels: Kernels, tensors: list[Tensor]) -> Tensor:
    return kernels.norms(tensors, ([each.numel() for each in tensors], [each.data_ptr() for each in tensors]))


def _compare_steps(kernels: Kernels, device: torch.device) -> str | None:
    adamw = Settings(adam=True, lr=0.1, beta1=0.9, beta2=0.999, eps=1e-3, weight_decay=0.1, decoupled=True)
    adam = dataclasses.replace(adamw, decoupled=False, maximize=True)
    sgd = Settings(adam=False, lr=0.1, beta1=0.9, weight_decay=0.1, nesterov=True)
    cases = {
        "float32 AdamW": sample_job(adamw, ema=True),
        "bfloat16 Adam": sample_job(adam, dtype=bfloat16, amsgrad=True),
        "float16 SGD": sample_job(sgd, dtype=float16),
        "8-bit bfloat16 AdamW": sample_job(adamw, dtype=bfloat16, state_bits=8, ema=True),
        "8-bit float16 SGD": sample_job(sgd, dtype=float16, state_bits=8),
    }
    jobs = [copy_job(job, device) for job in cases.values()]
    divisor = torch.full((), 3.0, dtype=torch.float64, device=device)
    for skip in (True, False):
        kernels.step(list(map(Batch.of, jobs)), divisor, torch.full((), skip, device=device), 0.25)
        if not skip:
            reference.step(list(map(Batch.of, cases.values())), 3.0, None, 0.25)
        for (name, expected), got in zip(cases.items(), jobs, strict=True):
            if field := differing_field(copy_job(got, _CPU), expected):
                return f"After a {'skipped ' * skip}step of {name}, the kernels' {field} was not the reference's."
    return None


def sample_job(
    settings: Settings,
    shape: tuple[int, ...] = (_LENGTH,),
    dtype: torch.dtype = float32,
    *,
    state_bits: int = 32,
    amsgrad: bool = False,
    ema: bool = False,
    seed: int = 0,
) -> Job:
    """A job on the CPU, with random values as in the middle of a run."""
    generator = torch.Generator().manual_seed(seed)
    weight, grad, mean, root, peak, average = (
        torch.randn(math.prod(shape), generator=generator, dtype=float32, device=_CPU) for _ in range(6)
    )
    job = Job(settings, weight.to(dtype).view(shape), grad.to(dtype).view(shape))
    if settings.adam or state_bits == 8:
        job.step = torch.full((), 7, dtype=float32, device=_CPU)
    if dtype is not float32 and state_bits == 8:
        job.weight, job.extra_bits = encode_weight(weight.view(shape), dtype, None)
    elif dtype is not float32:
        job.master = weight.view(shape)

    def stored(moment: Tensor, dtype_of_codes: torch.dtype) -> tuple[Tensor, Tensor | None]:
        values, scales = encode_moment(moment, dtype_of_codes, None) if state_bits == 8 else (moment, None)
        return values.view(shape), scales

    if settings.adam or settings.beta1:
        job.exp_avg, job.exp_avg_scale = stored(mean / 4, torch.int8)
    if settings.adam:
        job.exp_avg_sq, job.exp_avg_sq_scale = stored(root.square(), torch.uint8)
    job.max_exp_avg_sq = peak.square().view(shape) if amsgrad else None
    job.ema = average.view(shape) if ema else None
    return job


def tensors_of(job: Job) -> dict[str, Tensor]:
    return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(job, name)) is not None}


def copy_job(job: Job, device: torch.device) -> Job:
    copy = dataclasses.replace(job)
    for name, tensor in tensors_of(job).items():
        setattr(copy, name, tensor.to(device, copy=True))
    return copy


def differing_field(got: Job, expected: Job) -> str | None:
    """The first tensor that differs by more than the order of float32 operations explains, for values near 1."""
    ours, theirs = tensors_of(got), tensors_of(expected)
    for name, other in theirs.items():
        one = ours[name]
        if name == "extra_bits":
            one, other = decode_weight(got.weight, one), decode_weight(expected.weight, other)
            # Other random bits would change a third of the elements.
            close = _close(one, other, 2**-14) and _mostly_equal(ours[name], theirs[name], 0.2)
        elif not other.is_floating_point():
            close = bool((one.int() - other).abs().max() <= 1) and _mostly_equal(one, other, 0.05)
        elif other.dtype is float32:
            close = _close(one, other, 1e-5)
        else:
            close = _close(one, other, torch.finfo(other.dtype).eps) and _mostly_equal(one, other, 0.05)
        if not close:
            return name
    return None


def _close(one: Tensor, other: Tensor, rtol: float) -> bool:
    return torch.allclose(one.float(), other.float(), rtol=rtol, atol=2e-6, equal_nan=True)


def _mostly_equal(one: Tensor, other: Tensor, share: float) -> bool:
    return int(((one != other) & ~other.isnan()).sum()) <= 2 + share * other.numel()
