"""Telling from a model which ranks train it."""

import gc
import sys
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._base.optimizers import optimizer_params
from .._base.tensors import is_dtensor
from .ddp import DdpReducer
from .fsdp import FsdpReducer, sharded_modules
from .group import GroupReducer
from .ranks import Ranks, mesh_groups
from .reducer import Reducer
from .replicate import replicated_modules, wrapper_of

_REFUSED = {
    "FullyShardedDataParallel": "Use FSDP2 (torch.distributed.fsdp.fully_shard).",
    "XlaFullyShardedDataParallel": "Use SPMD (torch_xla.distributed.spmd).",
}


def find_reducer(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    device: torch.device,
    group: "torch.distributed.ProcessGroup | None",
) -> Reducer:
    """For the ranks of `group`, or those that the model's wrappers and the sharded parameters span."""
    for kind in {kind.__name__ for module in model.modules() for kind in type(module).__mro__} & _REFUSED.keys():
        raise TypeError(
            f"model is wrapped in {kind}, whose shards look like whole tensors, so the norm and the skip "
            f"decision would differ between ranks. {_REFUSED[kind]}"
        )
    sharded, replicated = sharded_modules(model), replicated_modules(model)
    if sharded and replicated:
        raise TypeError(
            "model has parts under replicate() and parts under fully_shard(), and an updater follows one of the two. "
            "Shard all of it, or give each part its own optimizer and updater."
        )
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    weights = [*model.parameters(), *optimizer_params(optimizers)]
    if group is not None:
        if wrappers or replicated or sharded or any(map(is_dtensor, weights)):
            raise ValueError(
                "process_group is for a model that has no wrapper, and this one is wrapped in DDP or sharded, which "
                "averages its gradients already. Leave process_group out."
            )
        return GroupReducer(group, model, device)
    if wrappers or replicated:
        return DdpReducer([*wrappers, *map(wrapper_of, replicated)], replicated, device)
    ranks = Ranks(mesh_groups(weights, []), device)
    return FsdpReducer(ranks, sharded, device) if sharded else Reducer(ranks)


def is_pipeline_stage(model: nn.Module) -> bool:
    """A stage leaves no mark on its module, so this looks for all stages.

    `gc.get_objects` would also hold the tuples that other threads are building, and make those threads fail.
    """
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        return False
    inside, classes = set(map(id, model.modules())), [module._PipelineStageBase]
    for cls in classes:
        classes += cls.__subclasses__()
    stages = (each for each in gc.get_referrers(*classes) if type(each) in classes)
    return any(id(stage.submod) in inside and stage.group_size > 1 for stage in stages)
