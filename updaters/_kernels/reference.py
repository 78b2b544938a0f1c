"""The two passes in torch operators: what the kernels must equal, and the fallback for 8-bit state."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from .._base.tensors import merged
from .formats import decode_moment, decode_weight, encode_moment, encode_weight, next_count, random_bits
from .job import BLOCK, Batch, Columns, Job, flat

# A tensor is stepped in pieces of this length, which bounds the memory of the temporaries.
_PIECE = 2**18


def norms(tensors: Sequence[Tensor], columns: Columns | None = None) -> Tensor:
    each = torch.stack(torch._foreach_norm(list(tensors), 2, dtype=torch.float64))
    return torch.cat([each, torch.linalg.vector_norm(each, dim=0, keepdim=True)])


def step(batches: Sequence[Batch], divisor: float | Tensor, skip: Tensor | None, ema_rate: float) -> None:
    for job in chain.from_iterable(map(Batch.jobs, batches)):
        if job.step is not None:
            _Piece(0, skip).write(job.step, next_count(job.step) if _has_8_bits(job) else job.step + 1)
        for start in range(0, job.weight.numel(), _PIECE):
            _step_piece(job, _Piece(start, skip), divisor, ema_rate)


def _has_8_bits(job: Job) -> bool:
    return job.exp_avg_scale is not None or job.extra_bits is not None


def _step_piece(job: Job, piece: "_Piece", divisor: float | Tensor, ema_rate: float) -> None:
    settings, half = job.settings, piece.of(job.weight)
    bits = random_bits(job.step, piece.start, len(half)) if _has_8_bits(job) and job.step is not None else None
    if job.master is not None:
        weight = piece.of(job.master)
        weight = merged(half, weight) if job.model_write_wins else weight
    else:
        weight = half if job.extra_bits is None else decode_weight(half, piece.of(job.extra_bits))

    root = divisor**-0.5  # Twice, because the whole factor can lie below float32's range.
    grad = piece.of(job.grad).float() * root * (-root if settings.maximize else root)
    if settings.decoupled:
        weight = weight * (1 - settings.lr * settings.weight_decay)
    elif settings.weight_decay:
        grad = grad + settings.weight_decay * weight
    weight = weight - settings.lr * (_adam if settings.adam else _sgd)(job, piece, grad, bits)

    if job.extra_bits is not None:
        half, extra_bits = encode_weight(weight, half.dtype, bits)
        piece.write(piece.of(job.extra_bits), extra_bits)
    else:
        half = weight.to(half.dtype)
    piece.write(piece.of(job.weight), half)
    if job.master is not None:
        piece.write(piece.of(job.master), weight)
    if job.ema is not None:
        piece.write(piece.of(job.ema), piece.of(job.ema).lerp(weight, ema_rate))


def _sgd(job: Job, piece: "_Piece", grad: Tensor, bits: Tensor | None) -> Tensor:
    if job.exp_avg is None:
        return grad
    settings, buffer = job.settings, grad
    if not job.first_step:
        buffer = settings.beta1 * piece.read_moment(job.exp_avg, job.exp_avg_scale) + (1 - settings.dampening) * grad
    piece.write_moment(job.exp_avg, job.exp_avg_scale, buffer, bits)
    return grad + settings.beta1 * buffer if settings.nesterov else buffer


def _adam(job: Job, piece: "_Piece", grad: Tensor, bits: Tensor | None) -> Tensor:
    assert job.exp_avg is not None and job.exp_avg_sq is not None and job.step is not None
    beta1, beta2 = job.settings.beta1, job.settings.beta2
    mean = piece.read_moment(job.exp_avg, job.exp_avg_scale).lerp(grad, 1 - beta1)
    square = beta2 * piece.read_moment(job.exp_avg_sq, job.exp_avg_sq_scale) + (1 - beta2) * grad * grad
    piece.write_moment(job.exp_avg, job.exp_avg_scale, mean, bits)
    piece.write_moment(job.exp_avg_sq, job.exp_avg_sq_scale, square, bits)
    if job.max_exp_avg_sq is not None:
        square = torch.maximum(piece.of(job.max_exp_avg_sq), square)
        piece.write(piece.of(job.max_exp_avg_sq), square)
    spread = square.sqrt()
    if job.exp_avg_scale is not None:
        spread = torch.maximum(spread, mean.abs() / job.settings.ratio_bound)
    count = job.step if job.step.is_mps else job.step.double()  # In float32, 1 - 0.999 has four digits.
    return mean / (1 - beta1**count) / (spread / (1 - beta2**count).sqrt() + job.settings.eps)


class _Piece:
    """The same stretch of each of a job's tensors. Writes to it have no effect if `skip` is true."""

    def __init__(self, start: int, skip: Tensor | None) -> None:
        self.start, self._skip = start, skip

    def of(self, tensor: Tensor, per: int = 1) -> Tensor:
        return flat(tensor.detach())[self.start // per : (self.start + _PIECE) // per]

    def write(self, target: Tensor, values: Tensor) -> None:
        target.copy_(values if self._skip is None else torch.where(self._skip, target, values))

    def read_moment(self, moment: Tensor, scales: Tensor | None) -> Tensor:
        return self.of(moment) if scales is None else decode_moment(self.of(moment), self.of(scales, BLOCK))

    def write_moment(self, moment: Tensor, scales: Tensor | None, values: Tensor, bits: Tensor | None) -> None:
        if scales is not None:
            values, new_scales = encode_moment(values, moment.dtype, bits)
            self.write(self.of(scales, BLOCK), new_scales)
        self.write(self.of(moment), values)
