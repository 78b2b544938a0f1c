"""The model as the user gave it: whether it belongs to the optimizer, where it runs, and a look inside it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.checks import as_tuple, brief
from .._base.optimizers import is_ours, is_torchs_own, optimizer_params
from .._base.snapshot import optimizers_in
from .._base.tensors import is_dtensor

Model = nn.Module | Sequence[nn.Module] | None
Place = tuple[dict[str, Tensor], str]
"""A module's table of parameters or of buffers, and a name in it."""


def check_pair(model: Model, optimizer: Optimizer | Sequence[Optimizer]) -> tuple[nn.Module, tuple[Optimizer, ...]]:
    """Check that the two belong together. Returns the model as one module, and the optimizers as a tuple."""
    modules, optimizers = as_tuple(model), as_tuple(optimizer)
    if not all(isinstance(each, nn.Module) for each in modules):
        raise TypeError(
            f"model={brief(model)} is not a torch.nn.Module, a list of them or None. "
            "Pass the model, then the optimizer."
        )
    if not optimizers or not all(_is_optimizer(each) for each in optimizers):
        raise TypeError(
            f"optimizer={brief(optimizer)} is not an optimizer. Pass a torch.optim.Optimizer, or a list of them."
        )
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ValueError("optimizer lists the same optimizer twice. Pass each one once.")
    module, held = model if isinstance(model, nn.Module) else nn.ModuleList(modules), optimizer_params(optimizers)
    if not held:
        raise ValueError("optimizer has no parameters. Build it from model.parameters().")
    if container := next(filter(_is_container, optimizers), None):
        raise TypeError(
            f"optimizer={type(container).__name__} holds other optimizers, whose rates and state its param_groups do "
            "not show. Pass those themselves, as a list."
        )
    if any(map(_has_updater, optimizers)):
        raise ValueError(
            "Another updater keeps master weights for this optimizer, or its state in another format or place, and an "
            "optimizer has one updater. Keep using that one, or call its close() first."
        )
    if trains_none_of(module, held):
        raise ValueError(
            "optimizer holds none of the model's parameters. Build it after moving or sharding the model, "
            "and pass as model the module that holds what it trains, or None if no module does."
        )
    return module, optimizers


def _is_container(optimizer: Optimizer) -> bool:
    """A wrapper shares its groups with the optimizer inside it, or at least has a rate of its own to pass on."""
    own, inner = optimizer.param_groups, [] if is_torchs_own(optimizer) else optimizers_in(optimizer)[1:]
    hidden = [each for each in inner if set(map(id, own)).isdisjoint(map(id, each.param_groups))]
    return bool(hidden) and (hasattr(optimizer, "__iter__") or any(group.get("lr") is None for group in own))


def _has_updater(optimizer: Optimizer) -> bool:
    tables = (getattr(optimizer, f"_optimizer_{name}_pre_hooks", {}) for name in ("step", "state_dict"))
    return any(is_ours(hook) for table in tables for hook in table.values())


def trains_none_of(model: nn.Module, tensors: Sequence[Tensor]) -> bool:
    """Whether the model has something to train, and none of it is among these tensors."""
    weights = list(model.parameters())
    return any(weight.requires_grad for weight in weights) and set(map(id, weights)).isdisjoint(map(id, tensors))


def _is_optimizer(candidate: object) -> bool:
    # Some published wrappers, such as schedulefree's, do not inherit from Optimizer.
    return not isinstance(candidate, type) and all(
        hasattr(candidate, name) for name in ("param_groups", "step", "state_dict")
    )


def compute_devices(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[torch.device]:
    """Where the parameters are used, accelerators first. Under FSDP2's CPU offload that is not where they are kept."""
    others = [weight for weight in model.parameters() if not weight.is_meta]  # Those wait to be loaded from disk.
    devices = dict.fromkeys(map(_compute_device, [*optimizer_params(optimizers), *others]))
    return sorted(devices, key=lambda device: device.type == "cpu")


def _compute_device(weight: Tensor) -> torch.device:
    if is_dtensor(weight) and weight.device_mesh.device_type != weight.device.type:
        return torch.empty(0, device=weight.device_mesh.device_type).device
    return weight.device


def check_still_on_meta(model: nn.Module) -> None:
    """An updater whose device or masters are on meta is of use only for as long as the model is there too."""
    if {weight.is_meta for weight in model.parameters()} == {False}:
        raise RuntimeError(
            "The updater was built while the model was on the meta device, so it has no real weights. Build the "
            "optimizer and the updater after to_empty() and the initialisation."
        )


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and DDP."""
    while (inner := _wrapped_name(model)) is not None:
        model = model.get_submodule(inner)
    return model


def plain_names(model: nn.Module, names: Iterable[str]) -> list[str]:
    """The names that the model's tensors would have without DDP, `torch.compile` and `checkpoint_wrapper`."""
    wrappers = [f"{name}." if name else "" for name, each in model.named_modules() if _wrapped_name(each) == "module"]
    plain = []
    for name in names:
        for prefix in reversed(wrappers):
            name = prefix + name.removeprefix(f"{prefix}module.") if name.startswith(f"{prefix}module.") else name
        plain.append(".".join(x for x in name.split(".") if x not in ("_orig_mod", "_checkpoint_wrapped_module")))
    return plain


def _wrapped_name(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def sparse_weights(model: nn.Module) -> list[Tensor]:
    return [each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse]


def places(model: nn.Module) -> list[Place]:
    tables: list[dict] = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    return [(table, name) for table in tables for name, tensor in table.items() if tensor is not None]


@contextmanager
def swapped(others: Iterable[tuple[Place, Tensor]]) -> Iterator[None]:
    """Show other tensors in some of a model's places for a while."""
    swaps = [(table, name, table[name], other) for (table, name), other in others]
    try:
        for table, name, _, other in swaps:
            table[name] = other
        yield
    finally:
        for table, name, original, other in swaps:
            if table[name] is other:
                table[name] = original
