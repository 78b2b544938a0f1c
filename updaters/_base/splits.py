"""How a DTensor is cut into shards, for a step that needs whole matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import is_dtensor


class Split(NamedTuple):
    """As `torch.chunk` cuts: the last ranks may get less than the first, or nothing."""

    ranks: "torch.distributed.ProcessGroup"
    dim: int


def can_gather(tensor: Tensor) -> bool:
    """Whether a tensor is whole, or has one plain `Split`. All ranks give the same answer."""
    cuts = _cuts(tensor)
    return len(cuts) <= 1 and all(type(each) is torch.distributed.tensor.Shard for each in cuts.values())


def split_of(tensor: Tensor) -> Split | None:
    """None if this rank has the whole tensor, or if `can_gather` is false."""
    if not is_dtensor(tensor) or not can_gather(tensor):
        return None
    return next((Split(tensor.device_mesh.get_group(axis), each.dim) for axis, each in _cuts(tensor).items()), None)


def _cuts(tensor: Tensor) -> dict[int, "torch.distributed.tensor.Shard"]:
    """The placements that do not replicate, by their axis of the mesh."""
    if not is_dtensor(tensor):
        return {}
    placements, sizes = enumerate(tensor.placements), tensor.device_mesh.shape
    return {axis: each for axis, each in placements if sizes[axis] > 1 and not each.is_replicate()}  # type: ignore[misc]
