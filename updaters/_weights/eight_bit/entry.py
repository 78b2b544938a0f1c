"""`state_bits=8`: how a parameter's entry in `optimizer.state` is stored, and how to convert it either way.

A moment such as `exp_avg` becomes `exp_avg_8bit` and `exp_avg_scale`. A half weight has `extra_bits` in the place of
a master. A small tensor keeps its moments and its `master` in float32.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._base.optimizers import State
from ..._base.tensors import HALF, copy_like, is_dtensor, local
from ..._kernels.formats import decode_moment, decode_weight, encode_moment, encode_weight, random_bits
from ..._kernels.job import BLOCK, flat, is_dense, same_order

SMALL = 4096
PRECISE_KEYS = ("extra_bits", "master")
"""The keys that hold more of a half weight than the model does."""
CODES = {"momentum_buffer": torch.int8, "exp_avg": torch.int8, "exp_avg_sq": torch.uint8}
# A conversion works in pieces of this length, which bounds the memory of its temporaries.
_PIECE = 2**17
_STORED = (*CODES, *PRECISE_KEYS)


def stored_keys(weight: Tensor, moments: Mapping[str, str]) -> dict[str, str]:
    """The keys of a weight's entry, each with the field of `Job` that it fills. `moments` are those of its rule."""
    keys = {"step": "step"}
    for key, field in moments.items():
        keys |= {f"{key}_8bit": field, f"{key}_scale": f"{field}_scale"} if _has_blocks(weight) else {key: field}
    if weight.dtype in HALF:
        keys |= {"master": "master"} if weight.numel() < SMALL else {"extra_bits": "extra_bits"}
    return keys


def has_moment(state: Mapping[str, Any], key: str) -> bool:
    """In either form."""
    return state.get(key) is not None or f"{key}_8bit" in state


def drop_replaced_codes(state: State) -> bool:
    """A moment that the user has assigned under torch's name replaces its codes. Says whether there was one."""
    replaced = state.keys() & {key + part for key in CODES if key in state for part in ("_8bit", "_scale")}
    for key in replaced:
        del state[key]
    return bool(replaced)


def memory_order(codes: Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost, which is the order in which the blocks are formed."""
    return sorted(range(codes.ndim), key=codes.stride, reverse=True)


def has_more_digits(state: Mapping[str, Any]) -> bool:
    """Whether an entry in 8-bit form holds more of a half weight than the model does."""
    return "step" in state and ("extra_bits" in state or "master" in state)


def is_eight_bit(state: Mapping[str, Any]) -> bool:
    """Whether an entry is in a form that torch's own step cannot read."""
    return has_more_digits(state) or any(f"{key}_8bit" in state for key in CODES)


def check_dense(weight: Tensor) -> None:
    if not is_dense(local(weight.detach())):
        raise ValueError("state_bits=8 needs weights that are dense in memory. Call .contiguous() on this one.")


def to_eight_bit(state: Mapping[str, Any], weight: Tensor, moments: Iterable[str]) -> State:
    """A new entry for `weight` in 8-bit form, from one in either form, or from nothing."""
    check_dense(weight)
    entry: State = {key: value for key, value in state.items() if not key.startswith(_STORED)}
    entry["step"] = torch.as_tensor(state.get("step", 0)).to(local(weight).device, torch.float32, copy=True)
    for key in moments:
        codes = state.get(f"{key}_8bit")
        if not _has_blocks(weight):
            entry[key] = _moment(state, key, weight, new=True)
        elif codes is not None and same_order(local(codes), local(weight)):
            entry[f"{key}_8bit"], scales = copy_like(codes, weight, CODES[key]), _new_scales(weight)
            local(scales).view(-1).copy_(local(state[f"{key}_scale"]).reshape(-1))
            entry[f"{key}_scale"] = scales
        else:
            entry[f"{key}_8bit"], entry[f"{key}_scale"] = _encode(state, key, weight)
    if weight.dtype in HALF and weight.numel() < SMALL:
        entry["master"] = copy_like(state.get("master", weight.detach()), weight, torch.float32)
    elif weight.dtype in HALF and "extra_bits" in state:
        entry["extra_bits"] = copy_like(state["extra_bits"], weight, torch.int8)
    elif weight.dtype in HALF:
        entry["extra_bits"] = _extra_bits(state.get("master"), weight)
    return {sys.intern(key): value for key, value in entry.items()}  # Each update looks them up.


def from_eight_bit(state: Mapping[str, Any], weight: Tensor, counts_steps: bool) -> State:
    """A new entry in torch's own form, without the master or the extra bits."""
    wide = {key: value for key, value in state.items() if not key.startswith((*_STORED, "step"))}
    if counts_steps and "step" in state:
        wide["step"] = state["step"].to("cpu", copy=True)
    for key in CODES:
        if has_moment(state, key):
            wide[key] = _moment(state, key, weight, new=True).to(weight.dtype)
    return wide


def join_weight(weight: Tensor, extra_bits: Tensor) -> Tensor:
    """A half weight and its extra bits, as float32."""
    joined = torch.empty_like(weight, dtype=torch.float32)
    halves = weight.detach() if is_dense(local(weight.detach())) else copy_like(weight, joined, weight.dtype)
    for target, half, bits in _pieces(joined, halves, _laid_out(extra_bits, joined, torch.int8)):
        target.copy_(decode_weight(half, bits))
    return joined


def off_the_tie(extra_bits: Tensor) -> Tensor:
    """For a master. At -128 it would lie halfway to the weight's neighbour, and torch might round it there."""
    return extra_bits.clamp(min=-127)


def subtract_weight(target: Tensor, weight: Tensor, extra_bits: Tensor) -> None:
    """`target -= join_weight(...)`, without the memory for that."""
    for piece, half, bits in _pieces(target, weight.detach(), _laid_out(extra_bits, weight, torch.int8)):
        piece.sub_(decode_weight(half, bits))


def splits_by_rows(weight: Any) -> bool:
    return all(each.is_replicate() or getattr(each, "dim", None) == 0 for each in weight.placements)


def _has_blocks(weight: Tensor) -> bool:
    """Shards need blocks that lie within rows, so that a checkpoint can be split among other ranks."""
    if is_dtensor(weight) and not all(each.is_replicate() for each in weight.placements):
        return weight.numel() >= SMALL and splits_by_rows(weight) and _blocks_fill_rows(weight)
    return weight.numel() >= SMALL


def _blocks_fill_rows(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.shape[1:].numel() % BLOCK == 0 and weight.is_contiguous()


def _new_scales(weight: Tensor) -> Tensor:
    part = local(weight)
    shape = (
        (len(part), weight.shape[1:].numel() // BLOCK) if _blocks_fill_rows(weight) else (-(-part.numel() // BLOCK),)
    )
    scales = torch.zeros(shape, dtype=torch.bfloat16, device=part.device)
    if not is_dtensor(weight):
        return scales
    whole = torch.Size((len(weight), shape[1]) if len(shape) > 1 else shape)
    from_local = torch.distributed.tensor.DTensor.from_local
    wrapped = from_local(scales, weight.device_mesh, weight.placements, shape=whole, stride=scales.stride())
    return wrapped.to(part.device)  # Under FSDP2's CPU offload, the mesh is on another device.


def _moment(state: Mapping[str, Any], key: str, weight: Tensor, new: bool) -> Tensor:
    """A moment in float32 and in the weight's layout. Unless it must be `new`, it may be the saved tensor."""
    codes, saved = state.get(f"{key}_8bit"), state.get(key)
    if codes is not None:
        codes = codes.to(weight.device, CODES[key])
        saved, new = torch.empty_like(codes, dtype=torch.float32), False
        scales = local(state[f"{key}_scale"]).to(weight.device).reshape(-1).split(_PIECE // BLOCK)
        for (target, piece), piece_scales in zip(_pieces(saved, codes), scales, strict=False):
            target.copy_(decode_moment(piece, piece_scales))
    if saved is None:
        return torch.zeros_like(weight, dtype=torch.float32)
    return copy_like(saved, weight, torch.float32) if new else _laid_out(saved, weight, torch.float32)


def _encode(state: Mapping[str, Any], key: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.zeros_like(weight, dtype=CODES[key]), _new_scales(weight)
    if has_moment(state, key):
        pieces = _pieces(codes, _moment(state, key, weight, new=False))
        for (target, values), target_scales in zip(pieces, local(scales).view(-1).split(_PIECE // BLOCK), strict=False):
            new_codes, new_scales = encode_moment(values, codes.dtype, None)
            target.copy_(new_codes)
            target_scales.copy_(new_scales)
    return codes, scales


def _extra_bits(master: Tensor | None, weight: Tensor) -> Tensor:
    bits = torch.zeros_like(weight, dtype=torch.int8)
    if master is None:
        return bits
    for target, values in _pieces(bits, _laid_out(master, weight, torch.float32)):
        rounded, extra = encode_weight(values, weight.dtype, values.new_full((), 128, dtype=torch.int32))  # Nearest.
        # The model's weight was rounded by torch, which breaks a tie toward even and not away from zero.
        target.copy_(torch.where(rounded == values.to(weight.dtype), extra, 127))
    return bits


def round_at_random(precise: Tensor, weight: Tensor, step: Tensor) -> Tensor:
    """Write a half weight, and return its extra bits. A change that is too small for them still counts on average."""
    bits = torch.empty_like(weight, dtype=torch.int8)
    for index, (half, extra, values) in enumerate(_pieces(weight, bits, _laid_out(precise, weight, torch.float32))):
        rounded, rest = encode_weight(values, weight.dtype, random_bits(step, index * _PIECE, len(values)) >> 8)
        half.copy_(rounded)
        extra.copy_(rest)
    return bits


def _laid_out(tensor: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    alike = tensor.dtype is dtype and tensor.device == like.device and same_order(local(tensor), local(like))
    return tensor if alike else copy_like(tensor, like, dtype)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    vectors = [flat(local(tensor)) for tensor in tensors]
    return zip(*(vector.split(_PIECE) for vector in vectors), strict=True) if len(vectors[0]) else iter(())
