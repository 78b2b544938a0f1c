"""Checking and reading a saved entry of `optimizer.state`, which may be in 8 bits."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.optimizers import State
from ..._base.saved import check_like
from ..._base.tensors import is_dtensor, local, shard_of
from ..._kernels.job import BLOCK
from .entry import CODES, PRECISE_KEYS, from_eight_bit, has_moment, memory_order, splits_by_rows


def check_entry(entry: State, weight: Tensor, moments: Iterable[str], counts_steps: bool) -> None:
    """Refuse an entry in either format that lacks a part, or whose parts do not fit the weight."""
    if counts_steps and entry.keys() - {*PRECISE_KEYS, "step"}:
        for key in ("step", *moments):
            if not has_moment(entry, key):
                raise ValueError(f"it lacks {key}")
    for key in _coded(entry):
        check_like(f"{key}_8bit", entry[f"{key}_8bit"], weight)
        if entry[f"{key}_scale"].shape.numel() != -(-weight.numel() // BLOCK):
            raise ValueError(f"{key}_scale has the wrong length")


def read_blocks(entry: State, weight: Any, order: Sequence[int] | None) -> State:
    """Read the codes and the scales, and leave the rest. Many file formats do not keep the `order` in memory."""
    entry = dict(entry)
    for key in _coded(entry):
        codes, scales = entry.pop(f"{key}_8bit"), entry.pop(f"{key}_scale")
        decodes = is_dtensor(weight) and not _blocks_survive(len(scales.shape), weight)
        like: Any = torch.empty(weight.shape, dtype=torch.float32, device="cpu") if decodes else weight
        scales = scales.read(like, like.placements if is_dtensor(like) else None)
        blocks = {f"{key}_8bit": _in_order(codes.read(like), order), f"{key}_scale": scales}
        if decodes:  # This rank's shard in float32, for which it decodes the whole.
            entry[key] = torch.empty_like(weight, dtype=torch.float32)
            local(entry[key]).copy_(shard_of(from_eight_bit(blocks, like, False)[key], weight))
        else:
            entry |= blocks
    return entry


def _coded(entry: State) -> list[str]:
    return [key for key in CODES if f"{key}_8bit" in entry]


def _in_order(codes: Tensor, order: Sequence[int] | None) -> Tensor:
    if order is None or list(order) == memory_order(codes):
        return codes
    return codes.permute(*order).contiguous().permute([order.index(dim) for dim in range(codes.ndim)])


def _blocks_survive(scale_dims: int, weight: Any) -> bool:
    """Whether each block lies within one shard of the weight. Scales in a matrix follow the rows."""
    return all(x.is_replicate() for x in weight.placements) or (splits_by_rows(weight) and scale_dims == 2)
