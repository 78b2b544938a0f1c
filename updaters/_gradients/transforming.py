"""Running the transforms of an update."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from .._base.checks import brief, check_callable
from .._base.scalars import Flag, as_tensor, either, nonfinite, nonzero, over
from .._base.tensors import is_dtensor
from .._ranks.ranks import Ranks
from .._weights.parameters import Parameters
from ..spikes import SkipSpikes
from ..transforms import Gradients, Transform
from .update import Update


def check_transforms(name: str, transforms: object) -> None:
    if not isinstance(transforms, list | tuple):
        raise TypeError(f"{name}={brief(transforms)} is not a sequence. Pass a list, as in [SkipSpikes()].")
    for index, transform in enumerate(transforms):
        check_callable(f"{name}[{index}]", transform)
        if isinstance(transform, type):
            raise TypeError(f"{name}[{index}] is a class. Pass an instance: {transform.__name__}().")


def need_gradients(transforms: Sequence[Transform]) -> bool:
    """`SkipSpikes` looks at the norm alone, so it costs no pass over the gradients."""
    return any(type(transform) is not SkipSpikes for transform in transforms)


def run_transforms(
    transforms: Sequence[Transform], update: Update, parameters: Parameters, ranks: Ranks, count: int
) -> None:
    """Run them in order, and bring the update's norm and skip flag up to date."""
    grads, norm, order = update.grads, update.norm, update.order
    assert norm is not None
    loss = update.loss  # `SkipSpikes` does not look at it.
    if need_gradients(transforms):
        grads.expose_unscaled_grads()
        loss = _common_loss(update, ranks)

    def named() -> Iterator[tuple[str, Tensor]]:
        return ((x.name, x.stepped) for x in parameters.in_model_order() if x.grad is not None)

    bad = as_tensor(nonfinite(norm), grads.backend.device, torch.bool)
    gradients = Gradients(grads.reported(norm), bad, named, loss, count)
    veto: Flag = False
    with parameters.masters.lent() if need_gradients(transforms) else nullcontext():
        for transform in transforms:
            if (answer := _ask(transform, gradients)) is not None:
                update.vetoes = [*update.vetoes, (getattr(transform, "__name__", type(transform).__name__), answer)]
                veto = either(veto, answer)
            if isinstance(transform, SkipSpikes):
                update.spikes_persist = either(update.spikes_persist, transform._restarted)
    if need_gradients(transforms):
        grads.regroup(parameters.storages)
        pooled = ranks.pool(grads.local_norm(order), order, [veto])
        norm, votes = ranks.join_stages(pooled.norm, order, *pooled.means)
        update.set_norm(norm)
        veto = votes > 0
    update.skip_if(veto)


def _common_loss(update: Update, ranks: Ranks) -> Tensor:
    losses, weights, passed = update.loss_parts
    loss = over(losses, nonzero(weights))
    if ranks.stages is not None:
        total, count = ranks.stages.pool(0.0, 2, [loss, float(passed)]).means
        loss = total / nonzero(count)
    return as_tensor(loss, update.loss.device, update.loss.dtype, copy=True)


def _ask(transform: Transform, gradients: Gradients) -> Tensor | None:
    """Run a transform, and return whether it vetoes the update, if it says."""
    answer, device = transform(gradients), gradients.norm.device
    if isinstance(answer, Tensor) and answer.ndim == 0:
        return as_tensor(answer.full_tensor() if is_dtensor(answer) else answer, device, torch.bool)
    if type(answer).__name__ in ("bool", "bool_"):  # NumPy's too.
        return as_tensor(bool(answer), device, torch.bool)
    if answer is not None:
        raise TypeError(
            f"The transform {brief(transform)} returned {brief(answer)}. Return None, or a bool or a "
            "0-dim tensor that says whether to skip the update."
        )
    return None
