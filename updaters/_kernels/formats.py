"""The 8-bit formats, in torch operators over vectors. They are stored in checkpoints, so they must not change.

Rounding is stochastic and unbiased. With rounding to nearest, a change of 0.1% per step would never register.
"""

import torch
from torch import Tensor

from .job import BLOCK

_WORD = 0xFFFFFFFF
# Moves a float32's exponent to a float16's.
_REBIAS = 112 << 23
_BITS_OF_2_TO_THE_24 = 0x4B800000


def next_count(step: Tensor) -> Tensor:
    """The step count of 8-bit storage, one step later.

    Adding 1 would stall at 2**24, and the random bits would repeat. So from there it goes on to the next float32,
    and after the last one it returns to 2**24.
    """
    count = torch.where(step < 2**24, step + 1, (step.view(torch.int32) + 1).view(torch.float32))
    return torch.where(count.isfinite(), count, 2**24)


def random_bits(step: Tensor, start: int, count: int) -> Tensor:
    """32 bits for each element from `start` on, which depend on the step count and the element's place alone.

    The lowest 8 round the weight, the next 12 the first moment, and the highest 12 the second.
    """
    places = torch.arange(start, start + count, device=step.device)
    steps = torch.where(step < 2**24, step.long(), step.view(torch.int32) - _BITS_OF_2_TO_THE_24 + 2**24)
    return _mix((places + _mix(steps & _WORD)) & _WORD)


def _mix(word: Tensor) -> Tensor:
    """A 32-bit hash. Its multipliers are below 2**31, so that int64 holds the products."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


def decode_moment(codes: Tensor, scales: Tensor) -> Tensor:
    """int8 stands for `scale * sign * (code / 127)**2`, and uint8 for `scale * (code / 255)**4`."""
    values = codes.float()
    values = values * values.abs() / 127**2 if codes.dtype is torch.int8 else values.square().square() / 255**4
    return values * _for_each_element(scales, len(codes))


def encode_moment(values: Tensor, dtype: torch.dtype, bits: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes, and a bfloat16 scale for each block. Without random `bits`, it rounds to nearest."""
    signed, largest = dtype is torch.int8, torch.finfo(torch.bfloat16).max
    # A scale that is not finite would turn its whole block into NaN.
    sizes = values.abs().nan_to_num(nan=largest).clamp(max=largest)
    peaks = torch.nn.functional.pad(sizes, (0, -len(sizes) % BLOCK)).view(-1, BLOCK).amax(1)
    peaks = peaks.clamp(min=torch.finfo(torch.float32).tiny)
    scales = ((peaks.view(torch.int32) + 0xFFFF) >> 16).to(torch.int16).view(torch.bfloat16)  # Rounded up.

    top, power = (127, 2) if signed else (255, 4)
    target = sizes / _for_each_element(scales, len(sizes)) * float(top**power)
    below = (target.sqrt() if signed else target.sqrt().sqrt()).floor().clamp(max=top - 1)
    chance = 0.5 if bits is None else (((bits >> (8 if signed else 20)) & 0xFFF).float() + 0.5) / 4096
    codes = below + (target - below**power > chance * ((below + 1) ** power - below**power))
    # A second moment that rounded to 0 would make the next step enormous.
    codes = codes.copysign(values) if signed else torch.where(sizes > 0, codes.clamp(min=1), 0)
    return codes.to(dtype), scales


def _for_each_element(scales: Tensor, count: int) -> Tensor:
    return scales.float().unsqueeze(1).expand(-1, BLOCK).reshape(-1)[:count]


def decode_weight(weight: Tensor, extra_bits: Tensor) -> Tensor:
    """The float32 value. The int8 `extra_bits` count 256ths of the weight's last place, away from zero."""
    code = (((weight.view(torch.int16).int() & 0x7FFF) << 8) + extra_bits).clamp(min=0)
    if weight.dtype is torch.bfloat16:
        size = (code << 8).view(torch.float32)
    else:  # Below 2**-14, float16's steps are all of one size.
        size = torch.where(code < 2**18, code.float() * 2.0**-32, ((code << 5) + _REBIAS).view(torch.float32))
    wide = weight.float()
    return torch.where(wide.isfinite(), size.copysign(wide), wide)


def encode_weight(values: Tensor, dtype: torch.dtype, bits: Tensor | None) -> tuple[Tensor, Tensor]:
    """The nearest half weight, and its extra bits. Without random `bits`, those round toward zero."""
    size, noise = values.abs(), 0 if bits is None else (bits & 0xFF).int()
    if dtype is torch.bfloat16:
        code = (size.view(torch.int32) + noise) >> 8
    else:
        small = ((size.clamp(max=2.0**-14) * 2.0**40).int() + noise) >> 8
        large = (size.clamp(max=2.0**16).view(torch.int32) - _REBIAS + (noise >> 3)) >> 5
        code = torch.where(size < 2.0**-14, small, large)
    rounded = (code + 128) >> 8
    weight, finite = rounded.to(torch.int16).view(dtype).copysign(values).to(dtype), values.isfinite()
    return torch.where(finite, weight, values.to(dtype)), torch.where(finite, code - (rounded << 8), 0).to(torch.int8)
