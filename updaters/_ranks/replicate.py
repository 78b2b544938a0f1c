"""torch's composable `replicate()`, which keeps a DistributedDataParallel beside the model and not around it."""

import sys
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .ddp import REPLICATE_HOOKS, note_forward


def replicated_modules(model: nn.Module) -> list[nn.Module]:
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return [module for module in model.modules() if composable and isinstance(module, composable.DDP)]


def wrapper_of(module: nn.Module) -> DistributedDataParallel:
    """Build the wrapper now, if the first forward pass has not. It reduces as `set_requires_gradient_sync` says."""
    state = sys.modules["torch.distributed._composable.replicate"].replicate.state(module)
    if not state.has_initialized:
        state.lazy_init()
    module.register_forward_hook(hook := partial(_after_forward, state))
    vars(state._ddp).setdefault(REPLICATE_HOOKS, []).append(hook)
    return state._ddp


def _after_forward(state: Any, *_: object) -> None:
    state.register_comm_hook()  # torch looks for one only as it builds the wrapper.
    note_forward(state._ddp)
