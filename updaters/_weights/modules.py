"""Loading a module, the model or an EMA, one tensor at a time."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._base.parts import Commit, Load, nothing
from .._base.saved import SavedTensor, check_like, is_opaque, read_all
from .._base.tensors import local
from .model import places

# `logging` has the hook that does nothing, which a copy of a model gets in the place of ours.
_TRUSTED = ("torch", "updaters", "logging")


def check_module(
    module: nn.Module,
    saved: Mapping[str, Any],
    live: Mapping[str, Any],
    read: Callable[[str, Tensor], Tensor],
    load: Load,
) -> Commit:
    """`saved` and `live` have some keys of the module's `state_dict()`. `read(key, target)` gives a key's values.

    `load_state_dict` would need all values at once, so it gets only those that cannot be copied in place: what a module
    makes up as it is saved, and the buffers that it has to resize.
    """
    own = {id(table[name]) for table, name in places(module)}
    fits = {key for key, x in saved.items() if id(live[key]) in own and getattr(x, "shape", None) == live[key].shape}
    targets = dict({id(live[key]): (key, live[key]) for key in saved if key in fits}.values())
    for key, target in targets.items():
        check_like(key, saved[key], target)
    others = {key: _read_other(value, live[key]) for key, value in saved.items() if key not in fits}

    def load_others(values: Mapping[str, Any], undo: ExitStack | None = None) -> None:
        for key in load_entries(module, values, undo):
            if isinstance(live[key], Tensor) and not is_same(values[key], live[key].detach()):
                raise ValueError(f"the model's load_state_dict() does not take the {key} that its state_dict() gives")

    def commit() -> None:
        for key, target in targets.items():
            target.copy_(read(key, target))
        load_others(others)

    if any(map(_has_foreign_load_code, module.modules())):  # It may refuse any value, so it has to see them now.
        state = module.state_dict()
        load.undo.callback(_reload, module, copy.deepcopy({key: state[key] for key in others}))
        for part in map(local, targets.values()):
            load.undo.callback(part.copy_, part.clone() if is_opaque(part) else part.to("cpu", copy=True))
        commit()
        return nothing
    if others:
        load_others(copy.deepcopy(others), load.undo)
    return commit


def load_entries(module: nn.Module, entries: Mapping[str, Any], undo: ExitStack | None = None) -> list[str]:
    """Load some entries of a `state_dict()`, and run the load hooks. Returns the keys that the module did not take.

    The module gets its own values for the rest, and its `_metadata`, so the load looks like any other to it.
    """
    state = module.state_dict()
    if undo is not None:
        undo.callback(_reload, module, copy.deepcopy({key: state[key] for key in entries}))
    state.update(entries)
    return [key for key in module.load_state_dict(state, strict=False).unexpected_keys if key in entries]


def copies_of_a_load(module: nn.Module, state: Mapping[str, Any]) -> tuple[list[tuple[Tensor, Tensor]], set[str]]:
    """Each tensor that `load_state_dict` would fill, with its value, and the keys that it would not take."""
    copies, own = [], {id(table[name]) for table, name in places(module)}

    class Recording(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is Tensor.copy_ and id(args[0]) in own:
                copies.append((args[0], args[1]))
                return args[0]
            return func(*args, **kwargs or {})

    swaps = torch.__future__.get_swap_module_params_on_conversion()
    try:
        torch.__future__.set_swap_module_params_on_conversion(False)
        with Recording():
            return copies, set(module.load_state_dict(dict(state), strict=False).unexpected_keys)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def is_same(new: Any, old: Any) -> bool:
    return type(new) is type(old) is Tensor and new.dtype is old.dtype and torch.equal(new.cpu(), old.cpu())


def _reload(module: nn.Module, entries: Mapping[str, Any]) -> None:
    with suppress(Exception):  # A hook that has just refused the new values may refuse the old ones too.
        load_entries(module, entries)


def _read_other(saved: Any, live: object) -> Any:
    alike = isinstance(saved, SavedTensor) and isinstance(live, Tensor) and saved.shape == live.shape
    return saved.read(live, own=True) if alike else read_all(saved)


def _has_foreign_load_code(module: nn.Module) -> bool:
    hooks = [*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values()]
    code = [module._load_from_state_dict, *(getattr(hook, "hook", hook) for hook in hooks)]
    functions = [each.func if isinstance(each, partial) else each for each in code]
    return any(str(getattr(each, "__module__", "")).partition(".")[0] not in _TRUSTED for each in functions)
