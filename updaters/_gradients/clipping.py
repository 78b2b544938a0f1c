"""Clipping by norm, by value and by AGC."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from .._base.checks import brief
from .._base.scalars import Scalar, at_least
from .._base.tensors import HALF, is_dtensor, local
from .._ranks.ranks import Ranks
from .._weights.model import unwrap
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .scaled import ScaledGradients
from .update import Update

MODES = ("norm", "value", "agc")

ClipFn = str | Callable[[list[Tensor], float], object]


def clip(
    update: Update, mode: ClipFn, limit: float, chosen: Iterable[Tensor] | None, parameters: Parameters, ranks: Ranks
) -> None:
    """Clip the gradients of the `chosen` parameters of the model, or by default of all that are trained."""
    grads, order = update.grads, update.order
    if chosen is None and mode in ("norm", "value"):
        update.bound = limit
    if mode == "norm" and chosen is None and update.norm is not None:
        update.clip_norm, update.clip_limit = _clip_later(grads, update.norm, limit), limit
        return
    storages = parameters.storages if chosen is None else parameters.among(_checked(chosen))
    if callable(mode):
        grads.expose_unscaled_grads()
        with parameters.masters.lent():
            mode([storage.stepped for storage in storages if storage.stepped.requires_grad], limit)
        return
    grads.divide()
    if mode == "agc":
        parameters.masters.merge()
        head = set(parameters.among(head_parameters(parameters.model))) if chosen is None else ()
        clip_adaptively([storage for storage in storages if storage not in head], limit, order)
    elif mode == "value":
        clip_by_value(grads.part(storages), limit)
    else:
        part = grads.part(storages)
        norm, _ = ranks.join_stages(ranks.pool(part.local_norm(order), order).norm, order)
        update.clip_norm, update.clip_limit = _clip_later(part, grads.backend.to_scalar(norm), limit), limit
        part.divide()


def _clip_later(grads: ScaledGradients, norm: Scalar, limit: float) -> Scalar:
    """Clip by norm through the divisor, with no pass over the gradients. Returns what `limit` was compared with."""
    norm = norm + 1e-6  # As in torch's `clip_grad_norm_`.
    grads.divisor = at_least(norm * (grads.divisor / limit), grads.divisor)
    return norm


def _checked(chosen: Iterable[Tensor]) -> list[Tensor]:
    tensors = [chosen] if isinstance(chosen, Tensor) else list(chosen)
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"clip_params_fn gave {brief(each)}. Return parameters, as model.parameters does.")
    return tensors


def clip_by_value(grads: ScaledGradients, limit: float) -> None:
    """Complex gradients have their real and imaginary parts clipped apart."""
    tensors = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in grads.values()]
    for kind in {(tensor.device, tensor.dtype) for tensor in tensors}:
        alike = [tensor for tensor in tensors if (tensor.device, tensor.dtype) == kind]
        torch._foreach_clamp_min_(alike, -limit)
        torch._foreach_clamp_max_(alike, limit)


def clip_adaptively(storages: Iterable[WeightStorage], limit: float, order: float) -> None:
    """AGC (Brock et al., 2021) with timm's constants: each unit's gradient is held to its weights' norm."""
    for storage in storages:
        weight, grad = (storage.param if storage.is_remote else storage.stepped).detach(), storage.grad
        if grad is None or not grad.numel():
            continue
        if grad.is_sparse:
            dense = grad.to_dense()
            dense *= _agc_factor(weight, dense, limit, order)
            storage.grad = dense.sparse_mask(grad.coalesce())
        else:
            local(grad).copy_(local(grad) * _agc_factor(weight, grad, limit, order))


def head_parameters(model: nn.Module) -> list[Tensor]:
    """The classifier of a timm model, which AGC is meant to leave alone. Some models have two."""
    get_classifier = getattr(unwrap(model), "get_classifier", None)
    heads = get_classifier() if get_classifier else ()
    heads = heads if isinstance(heads, list | tuple) else [heads]
    return [parameter for head in heads if isinstance(head, nn.Module) for parameter in head.parameters()]


def _agc_factor(weight: Tensor, grad: Tensor, limit: float, order: float) -> Tensor:
    allowed = _unit_norms(weight, order).clamp(min=1e-3) * limit
    norms = _unit_norms(grad, order)
    return torch.where(norms < allowed, 1.0, allowed / norms.clamp(min=1e-6))


def _unit_norms(tensor: Tensor, order: float) -> Tensor:
    """One norm for each output unit that this rank has a part of, or one for all of a vector."""
    part = local(tensor)
    norms = _row_norms(part.flatten(1) if part.ndim > 1 else part.reshape(1, -1), order)
    for index, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if not placement.is_replicate() and (placement.dim != 0 or part.ndim == 1) and len(norms):  # type: ignore[attr-defined]
            mesh = tensor.device_mesh  # type: ignore[attr-defined]  # These units are split among the ranks.
            mine = norms.to(mesh.device_type)
            gathered = Ranks([mesh.get_group(index)], mine.device).gather(mine.flatten())
            norms = _row_norms(gathered.T, order).to(part.device)
    return norms.reshape([len(norms)] + [1] * (part.ndim - 1) if part.ndim else [])


def _row_norms(rows: Tensor, order: float) -> Tensor:
    """A column of norms, safe from overflow."""
    size = (rows.float() if rows.dtype in HALF else rows).abs()
    if not size.numel():
        return size.new_zeros(len(size), 1)
    peak = size.amax(1, keepdim=True).clamp(min=1e-20)
    return peak * torch.linalg.vector_norm(size / peak, order, dim=1, keepdim=True)
