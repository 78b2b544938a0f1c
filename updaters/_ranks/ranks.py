"""How the ranks that train one model agree on numbers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.scalars import Scalar, as_tensor, wide_dtype
from .._base.tensors import is_dtensor, safe_norm


class Pooled(NamedTuple):
    norm: Scalar
    means: list[Scalar]
    peaks: list[Scalar]


class Ranks:
    """The ranks of some process groups, or one rank alone. With `many`, each method is one collective.

    Every agreed number is a mean or a maximum over the ranks, so ranks that hold the same data change nothing.
    """

    def __init__(self, groups: Sequence["dist.ProcessGroup"], device: torch.device) -> None:
        self.groups = [group for group in groups if dist.get_world_size(group) > 1]
        self._device = device
        self.count = math.prod(map(dist.get_world_size, self.groups))
        self.stages: Ranks | None = None
        """This rank and its peers in the other stages of a pipeline."""
        self.stop: Scalar = 0.0
        """1 if this rank was asked to stop. It rides along in `pool` and `join_stages`, and then says if any was."""

    @property
    def many(self) -> bool:
        return self.count > 1

    def gather(self, row: Tensor) -> Tensor:
        """Every rank's row, stacked."""
        rows = row.unsqueeze(0)
        for group in self.groups:
            mine, rows = rows, rows.new_empty(dist.get_world_size(group) * len(rows), *row.shape)
            # Into a list, NCCL would make a copy for each rank. The second name is that of older versions of torch.
            (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(rows, mine, group=group)
        return rows

    def to_host(self, tensor: Tensor) -> Tensor:
        """For the result of a collective. The host waits."""
        return tensor.cpu()

    def largest(self, value: Scalar) -> Scalar:
        return self._gather_scalars([value]).max() if self.many else value

    def pool(self, norm: Scalar, order: float, means: Sequence[Scalar] = (), peaks: Sequence[Scalar] = ()) -> Pooled:
        """The power mean of the ranks' norms, the mean of each of `means`, and the maximum of each of `peaks`."""
        if not self.many:
            return Pooled(norm, list(means), list(peaks))
        rows = self._gather_scalars([norm, *means, *peaks, self.stop])
        norms, averaged, maximised = rows.split([1, len(means), len(peaks) + 1], 1)
        *largest, self.stop = maximised.amax(0).unbind()
        return Pooled(
            safe_norm(norms, order) / self.count ** (1 / order),
            list(averaged.mean(0).unbind()) if means else [],
            list(largest),
        )

    def join_stages(self, norm: Scalar, order: float, value: Scalar = 0.0) -> tuple[Scalar, Scalar]:
        """The norm of all stages of a pipeline together, and the mean of their `value`."""
        if self.stages is None:
            return norm, value
        self.stages.stop = self.stop
        pooled = self.stages.pool(norm, order, [value])
        self.stop = self.stages.stop
        return pooled.norm * self.stages.count ** (1 / order), pooled.means[0]

    @contextmanager
    def failing_together(self, collective: bool, action: str) -> Iterator[None]:
        """If the block raises on one rank, it does on all, so that none goes on alone."""
        failed = True
        try:
            yield
            failed = False
        finally:
            if collective and self.largest(float(failed)) and not failed:
                raise ValueError(f"{action} failed on another rank, whose error names the cause. Nothing has changed.")

    def is_first(self) -> bool:
        """Among these ranks, or if the model shows no sign of any, in the whole job."""
        return dist.get_rank() == 0 if self.has_unseen_ranks() else not any(map(dist.get_rank, self.groups))

    def has_unseen_ranks(self) -> bool:
        """Whether this job has other ranks, of which the model shows no sign."""
        alone = not self.many and self.stages is None
        return alone and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def _gather_scalars(self, values: Sequence[Scalar]) -> Tensor:
        return self.gather(torch.stack([as_tensor(each, self._device, wide_dtype(self._device)) for each in values]))


def collective_count() -> int:
    """How many collectives this process has started with other ranks. To ask is no collective."""
    count = 0
    for group in dist.distributed_c10d._world.pg_map:
        with suppress(RuntimeError):  # gloo and NCCL count them, but not every backend does.
            count += group._get_sequence_number_for_group() if group.size() > 1 else 0  # type: ignore[attr-defined]
    return count


def mesh_groups(tensors: Sequence[Tensor], groups: Sequence["dist.ProcessGroup"]) -> list["dist.ProcessGroup"]:
    """`groups`, and as few more as it takes to span the meshes of these tensors."""
    meshes = list(dict.fromkeys(tensor.device_mesh for tensor in tensors if is_dtensor(tensor)))
    meshes.sort(key=lambda mesh: -mesh.size())
    if meshes and meshes[0].size() == dist.get_world_size():
        return [dist.distributed_c10d._get_default_group()]
    groups = list(groups)
    reached = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    for mesh in meshes:
        groups += [each for each in mesh.get_all_groups() if not reached >= set(dist.get_process_group_ranks(each))]
        reached.update(mesh.mesh.flatten().tolist())
    if len(groups) > 1 and math.prod(map(dist.get_world_size, groups)) == dist.get_world_size():
        return [dist.distributed_c10d._get_default_group()]
    return groups
