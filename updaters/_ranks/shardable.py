"""What `shard_state` can go with."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from .._base.optimizers import has_own_step, optimizer_params
from .._base.tensors import is_dtensor
from .._weights.placement import Placement
from .owners import Owners
from .reducer import Reducer

# Each steps a tensor from that tensor's own gradient and state, and does not mind having no gradient at all.
_PER_TENSOR = {
    "torch": [
        "ASGD",
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "Muon",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
        "SparseAdam",
    ],
    "timm": [
        "AdaBelief",
        "Adafactor",
        "AdafactorBigVision",
        "AdamP",
        "AdamWLegacy",
        "Adan",
        "Adopt",
        "LaProp",
        "Lars",
        "Lion",
        "MADGRAD",
        "Mars",
        "Muon",
        "NAdamLegacy",
        "NAdamW",
        "NvNovoGrad",
        "RAdamLegacy",
        "RMSpropTF",
        "SGDP",
        "SGDW",
    ],
}


def find_placement(
    shard_state: bool | str, model: nn.Module, optimizers: Sequence[Optimizer], reducer: Reducer, device: torch.device
) -> Placement:
    if not shard_state:
        return Placement()
    if reducer.gathers or any(map(is_dtensor, [*model.parameters(), *optimizer_params(optimizers)])):
        raise ValueError(
            "shard_state is for DDP and process_group. FSDP2 and tensor parallelism split the weights, and the "
            "optimizer's state with them. Leave shard_state out."
        )
    if reducer.group is None and reducer.ranks.has_unseen_ranks():
        raise ValueError(
            "shard_state needs to know the ranks that train this model, and it is not wrapped. Pass the DDP model, or "
            "process_group=torch.distributed.group.WORLD."
        )
    if reducer.group is None or not reducer.ranks.many:
        return Placement()
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(f"shard_state cannot go with {name}, which shards too. Pass a plain optimizer.")
        if shard_state != "force" and not _steps_each_tensor_alone(optimizer):
            raise ValueError(
                f"With shard_state, each rank's optimizer sees only some of the gradients. {name} is not known to step "
                "each tensor on its own, or its step is patched, and one that looks across tensors, such as LAMB, "
                "Prodigy or L-BFGS, would be wrong. For those, leave shard_state out. If yours steps each tensor on "
                "its own, pass shard_state='force'."
            )
    return Owners(reducer, optimizers, device, forced=shard_state == "force")


def _steps_each_tensor_alone(optimizer: Optimizer) -> bool:
    library = type(optimizer).__module__.partition(".")[0]
    if any(group.get("relative_step") for group in optimizer.param_groups):  # Each tensor's step sets its group's rate.
        return False
    known = type(optimizer).__name__ in _PER_TENSOR.get(library, ())
    return known and has_own_step(optimizer, f"{library}.optim.", "torch._dynamo.")  # torch.compile wraps some steps.
