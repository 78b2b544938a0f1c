"""Hooks on the model, through which the masters see it being loaded.

They are plain functions that hold no updater, so a model with them can still be copied and pickled.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._base.optimizers import remove_hooks
from .._base.tensors import is_dtensor

# By the `id` of the weight, which its storage keeps alive. It is only looked into, so threads need no lock.
_WATCHING: WeakValueDictionary[int, Any] = WeakValueDictionary()


def watch_loads(model: nn.Module, storages: Sequence[Any]) -> None:
    _WATCHING.update({id(storage.param): storage for storage in storages})
    for module in model.modules():
        mastered = [weight for weight in module.parameters(recurse=False) if id(weight) in _WATCHING]
        if mastered and merge_load not in module._load_state_dict_post_hooks.values():
            module.register_load_state_dict_post_hook(merge_load)
            if any(map(is_dtensor, mastered)):
                module.register_state_dict_post_hook(share_versions)


def stop_watching_loads(model: nn.Module, storages: Sequence[Any]) -> None:
    for storage in storages:
        _WATCHING.pop(id(storage.param), None)
    for module in model.modules():
        if not any(id(weight) in _WATCHING for weight in module.parameters(recurse=False)):
            remove_hooks(module._load_state_dict_post_hooks, merge_load)
            remove_hooks(module._state_dict_hooks, share_versions)


@torch.no_grad()
def merge_load(module: nn.Module, _: object) -> None:
    """Take in a load at once, before an optimizer's `train()` can edit masters that are out of date.

    Trained masters wait for the next update, since the load may be an EMA's that is about to be taken back.
    """
    for weight in module.parameters(recurse=False):
        if (storage := _WATCHING.get(id(weight))) is not None and not storage.trained and storage.shape == weight.shape:
            storage.merge()


def share_versions(module: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    """torch.distributed.checkpoint loads into a `state_dict()`, whose shards have versions of their own."""
    for name, weight in module.named_parameters(recurse=False):
        value = state.get(prefix + name)
        if value is not weight and is_dtensor(weight) and is_dtensor(value):
            value._local_tensor = weight._local_tensor.detach()
