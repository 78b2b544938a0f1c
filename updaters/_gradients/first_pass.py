"""What the first loss and the first backward pass show of the user's program."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .._base.optimizers import is_torchs_own
from .._base.tensors import local
from .._ranks.ranks import collective_count
from .._weights.parameters import Parameters
from .graph import ignores_incoming_gradient, is_custom_loss, nodes_of

_SMALL = 2**16


class FirstPass:
    """Refuses a program whose gradients the updater could not make right. It looks again until one has passed."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.done = False
        self.expects_float16 = False
        """Whether there is a loss scaler, or the user has chosen to do without one."""
        self.has_custom_loss = False
        """Whether an `autograd.Function` makes a scalar. Some ignore their incoming gradient."""
        self._untrained: list[Tensor] = list(parameters.model.parameters())
        self._version = -1
        self._kept_in: str | None = None

    def check_loss(self, loss: Tensor, multiplied: bool) -> list[Tensor] | None:
        """Returns the parameters that the loss may reach and the updater does not train, if those may have changed.

        `multiplied` says that the incoming gradient carries a loss scale or a sample weight.
        """
        parameters = self._parameters
        if self.done and self._version == parameters.version:
            return None
        nodes = [] if self.done else list(nodes_of(loss))
        dtypes = {each.dtype for node in nodes for each in node._input_metadata}
        if not self.expects_float16 and torch.float16 in dtypes.union(x.param.dtype for x in parameters.trained):
            raise RuntimeError(
                "The gradients pass through float16, by an autocast block or a cast that the updater did not know of "
                "when it was built. It has no loss scaler, so small gradients would become 0. Pass "
                "loss_scale='dynamic' to create_updater, or loss_scale=False to go without."
            )
        for node in filter(is_custom_loss, nodes):
            self.has_custom_loss = True
            if multiplied and ignores_incoming_gradient(node):
                node.register_hook(partial(_refuse_unless_zeros, node._forward_cls.__name__))
        leaves = [node.variable for node in nodes if isinstance(getattr(node, "variable", None), Tensor)]
        leaves = [x for x in leaves if isinstance(x, nn.Parameter) or x.numel() <= _SMALL]  # Others may be a batch.
        self._untrained = list({id(each): each for each in (*self._untrained, *leaves)}.values())
        self._version = parameters.version
        return [each for each in self._untrained if id(each) not in parameters.by_id]

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        weights = [storage.param for storage in self._parameters.storages if storage.param.requires_grad]
        attached, suspects = _attached_gradients(weights), list(filter(_may_have_stepped, weights))
        versions = [weight._version for weight in suspects]
        # A hook may write through `.data`, which leaves the version alone.
        hooked = [weight for weight in weights if weight._post_accumulate_grad_hooks]
        sums = _sums(hooked)
        yield
        if versions != [weight._version for weight in suspects] or sums != _sums(hooked):
            raise RuntimeError(
                "A hook changed the weights inside the backward pass. Gradients there are not yet unscaled, averaged, "
                "clipped or checked for NaN. Turn off the optimizer's gradient release, or remove the hook."
            )
        self.done = True
        if not all(map(is_torchs_own, self._parameters.optimizers)):
            self._kept_in = min((name for name, *_ in _attached_gradients(weights) - attached), default=None)

    @contextmanager
    def around_weighted_backward(self) -> Iterator[None]:
        """For a model that shows no sign of the job's other ranks."""
        before = collective_count()
        yield
        if collective_count() > before:
            raise RuntimeError(
                "The backward pass communicates with other ranks, but the updater has the model without its wrapper, "
                "so weight would be summed on this rank alone. Pass the DDP model itself, and not its .module."
            )

    def check_update(self, changes_gradients: bool) -> None:
        if self._kept_in and self._parameters.masters:
            raise RuntimeError(
                f"The backward pass leaves gradients in each parameter's .{self._kept_in}, as Opacus does, and the "
                "optimizer steps float32 masters that lack them. Pass master_weights=False, or use float32 weights."
            )
        if self._kept_in and changes_gradients:
            raise RuntimeError(
                f"The backward pass leaves gradients in each parameter's .{self._kept_in}, as Opacus does, where the "
                "updater cannot unscale, average or clip them. Use no loss scaler, clip, accum_steps or weight."
            )


def _refuse_unless_zeros(name: str, gradients: tuple[Tensor | None, ...], _: object) -> None:
    if any(each is not None and each.any() for each in gradients):
        raise RuntimeError(
            f"{name}.backward ignores its incoming gradient, which carries the loss scale and weight. Multiply its "
            "results by that gradient, or use no loss scaler and no weight."
        )


def _may_have_stepped(weight: Tensor) -> bool:
    """Without a hook, a weight changes when a checkpointed layer that normalises it runs again."""
    hooked = weight._post_accumulate_grad_hooks or weight._backward_hooks or hasattr(weight, "_in_backward_optimizers")
    return bool(hooked)


def _sums(weights: list[Tensor]) -> list[str]:
    return [str(local(weight).sum(dtype=torch.promote_types(weight.dtype, torch.float32)).item()) for weight in weights]


def _attached_gradients(weights: list[Tensor]) -> set[tuple[str, int, int]]:
    """Attributes that are tensors of their parameter's shape, or a batch of such."""
    return {
        (name, id(value), value._version)
        for weight in weights
        for name, value in vars(weight).items()
        if isinstance(value, Tensor) and weight.shape in (value.shape, value.shape[1:])
    }
