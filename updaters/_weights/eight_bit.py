"""`state_bits=8`: how a parameter's entry in `optimizer.state` is stored, and how to convert it either way.

A moment such as `exp_avg` becomes `exp_avg_8bit` and `exp_avg_scale`. A half weight has `extra_bits` in the place of
a master. A small tensor keeps its moments and its `master` in float32.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State, held_tensors, is_stock
from .._base.tensors import HALF, copy_like, is_dtensor, local, merged
from .._kernels.eight_bit import decode_moment, decode_weight, encode_moment, encode_weight
from .._kernels.job import BLOCK, DTYPES, flat, is_dense, same_order
from .slot import Slot

SMALL = 4096
_CODES = {"momentum_buffer": torch.int8, "exp_avg": torch.int8, "exp_avg_sq": torch.uint8}
# A conversion works in pieces of this length, which bounds the memory of its temporaries.
_PIECE = 2**17


class _Total:
    grad: Tensor | None = None


class EightBitSlot(Slot):
    """The optimizer holds the model's own weight, and its extra bits are in the optimizer's state."""

    def __init__(self, weight: Tensor, optimizer: Optimizer) -> None:
        super().__init__(weight)
        self.optimizer = optimizer
        if weight.dtype in HALF:
            self.total = _Total()

    def precise(self) -> Tensor:
        weight, state = self.weight, self.optimizer.state.get(self.weight, {})
        if "master" in state:
            return merged(weight, state["master"])
        return join_weight(weight, state["extra_bits"]) if "extra_bits" in state else weight

    def precise_copy(self) -> Tensor:
        precise = self.precise()
        return local(precise).to(torch.float32, copy=precise is self.weight)

    def subtract_precise_from(self, copy: Tensor) -> None:
        if (bits := self.optimizer.state.get(self.weight, {}).get("extra_bits")) is None:
            super().subtract_precise_from(copy)
            return
        for target, half, extra in _pieces(copy, self.weight.detach(), _laid_out(bits, self.weight, torch.int8)):
            target.sub_(decode_weight(half, extra))

    def show_gradient(self) -> None:
        if self.weight.dtype is torch.float16:
            raise ValueError(FLOAT16_GRADIENTS)
        if (grad := self.grad) is not None and self.total is not self.weight:
            self.total.grad, self.weight.grad = (
                None,
                grad.to(getattr(self.weight, "grad_dtype", None) or self.weight.dtype),
            )


FLOAT16_GRADIENTS = (
    "With state_bits=8, transforms, a callable clip_fn and step hooks get the model's own parameters, and float16 "
    "cannot hold unscaled gradients. Use bfloat16 weights, or state_bits=32."
)


def refuse_step(optimizer: Optimizer, *_: object) -> None:
    """A pre-hook of each optimizer with 8-bit state."""
    raise RuntimeError(
        f"This {type(optimizer).__name__} keeps 8-bit state, which its own step() cannot read. Call "
        "updater.apply(loss), or load the updater's state into one with state_bits=32."
    )


def refuse_load(optimizer: Optimizer, state: State) -> None:
    """Another pre-hook. torch would cast the codes and scales to the weights' dtype."""
    if state["state"]:
        raise RuntimeError(
            f"This {type(optimizer).__name__} keeps 8-bit state, which its own load_state_dict() would damage. Call "
            "updater.load_state_dict(), which takes an optimizer's state too."
        )


def has_eight_bits(optimizer: Optimizer) -> bool:
    return refuse_step in getattr(optimizer, "_optimizer_step_pre_hooks", {}).values()


def qualifying(optimizers: Sequence[Optimizer], masters: bool) -> list[Optimizer]:
    """The optimizers that get 8-bit state. It raises for a combination that cannot work."""
    chosen = [optimizer for optimizer in optimizers if is_stock(optimizer)]
    held, groups = held_tensors(chosen), [group for each in chosen for group in each.param_groups]
    everything = held_tensors(optimizers)
    trained = [each for each in held if each.requires_grad]
    names = " and ".join(type(each).__name__ for each in optimizers)
    if not chosen:
        problem = f"needs torch's own SGD, Adam or AdamW, with no subclass or patch, and the optimizer is {names}"
    elif len(set(map(id, everything))) < len(everything):
        problem = "cannot step one parameter twice, and the optimizers list one twice"
    elif any(group.get("amsgrad") or group.get("differentiable") for group in groups):
        problem = "cannot go with amsgrad, whose maximum would collect the rounding noise, or with differentiable"
    elif others := {each.dtype for each in trained} - set(DTYPES):
        problem = f"takes float32, bfloat16 and float16 weights, and the optimizer holds {others.pop()}"
    elif not masters and any(each.dtype in HALF for each in trained):
        problem = "keeps 8 more bits of each half weight in the place of a master, which master_weights=False forbids"
    else:
        return chosen
    raise ValueError(f"state_bits=8 {problem}. Change that, or use state_bits=32.")


def has_more_digits(state: Mapping[str, Any]) -> bool:
    """Whether an entry in 8-bit form holds more of a half weight than the model does."""
    return "step" in state and ("extra_bits" in state or "master" in state)


def is_eight_bit(state: Mapping[str, Any]) -> bool:
    """Whether an entry is in a form that torch's own step cannot read."""
    return has_more_digits(state) or any(f"{key}_8bit" in state for key in _CODES)


def to_eight_bit(state: Mapping[str, Any], weight: Tensor, moments: Sequence[str]) -> State:
    """A new entry for `weight` in 8-bit form, from one in either form, or from nothing."""
    if not is_dense(local(weight.detach())):
        raise ValueError("state_bits=8 needs weights that are dense in memory. Call .contiguous() on this one.")
    entry: State = {key: value for key, value in state.items() if not key.startswith((*_CODES, "extra_bits", "master"))}
    entry["step"] = torch.as_tensor(state.get("step", 0)).to(local(weight).device, torch.float32, copy=True)
    for key in moments:
        codes = state.get(f"{key}_8bit")
        if not has_blocks(weight):
            entry[key] = _moment(state, key, weight, new=True)
        elif codes is not None and same_order(local(codes), local(weight)):
            entry[f"{key}_8bit"], scales = copy_like(codes, weight, _CODES[key]), _new_scales(weight)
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
    return entry


def from_eight_bit(state: Mapping[str, Any], weight: Tensor, counts_steps: bool) -> State:
    """A new entry in torch's own form, without the master or the extra bits."""
    wide = {key: value for key, value in state.items() if not key.startswith((*_CODES, "extra_bits", "master", "step"))}
    if counts_steps and "step" in state:
        wide["step"] = state["step"].to("cpu", copy=True)
    for key in _CODES:
        if state.get(key) is not None or f"{key}_8bit" in state:
            wide[key] = _moment(state, key, weight, new=True).to(weight.dtype)
    return wide


def join_weight(weight: Tensor, extra_bits: Tensor) -> Tensor:
    """A half weight and its extra bits, as float32."""
    joined = torch.empty_like(weight, dtype=torch.float32)
    halves = weight.detach() if is_dense(local(weight.detach())) else copy_like(weight, joined, weight.dtype)
    for target, half, bits in _pieces(joined, halves, _laid_out(extra_bits, joined, torch.int8)):
        target.copy_(decode_weight(half, bits))
    return joined


def has_blocks(weight: Tensor) -> bool:
    """Shards need blocks that lie within rows, so that a checkpoint can be split among other ranks."""
    if is_dtensor(weight) and not all(each.is_replicate() for each in weight.placements):
        by_rows = all(each.is_replicate() or getattr(each, "dim", None) == 0 for each in weight.placements)
        return weight.numel() >= SMALL and by_rows and _blocks_fill_rows(weight)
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
        codes = codes.to(weight.device, _CODES[key])
        saved, new = torch.empty_like(codes, dtype=torch.float32), False
        scales = local(state[f"{key}_scale"]).to(weight.device).reshape(-1).split(_PIECE // BLOCK)
        for (target, piece), piece_scales in zip(_pieces(saved, codes), scales, strict=False):
            target.copy_(decode_moment(piece, piece_scales))
    if saved is None:
        return torch.zeros_like(weight, dtype=torch.float32)
    return copy_like(saved, weight, torch.float32) if new else _laid_out(saved, weight, torch.float32)


def _encode(state: Mapping[str, Any], key: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.zeros_like(weight, dtype=_CODES[key]), _new_scales(weight)
    if state.get(key) is not None or f"{key}_8bit" in state:
        pieces = _pieces(codes, _moment(state, key, weight, new=False))
        for (target, values), target_scales in zip(pieces, local(scales).view(-1).split(_PIECE // BLOCK), strict=False):
            new_codes, new_scales = encode_moment(values, codes.dtype, None)
            target.copy_(new_codes)
            target_scales.copy_(new_scales)
    return codes, scales


def _extra_bits(master: Tensor | None, weight: Tensor) -> Tensor:
    bits = torch.zeros_like(weight, dtype=torch.int8)
    for target, values in () if master is None else _pieces(bits, _laid_out(master, weight, torch.float32)):
        rounded, extra = encode_weight(values, weight.dtype, None)
        # The model's weight was rounded by torch, which breaks a tie toward even and not away from zero.
        target.copy_(torch.where(rounded == values.to(weight.dtype), extra, 127))
    return bits


def _laid_out(tensor: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    alike = tensor.dtype is dtype and tensor.device == like.device and same_order(local(tensor), local(like))
    return tensor if alike else copy_like(tensor, like, dtype)


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    vectors = [flat(local(tensor)) for tensor in tensors]
    return zip(*(vector.split(_PIECE) for vector in vectors), strict=True) if len(vectors[0]) else iter(())
