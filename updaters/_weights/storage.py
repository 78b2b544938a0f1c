"""The format in which one trained tensor's precise value, gradient and optimizer state are kept."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.optimizers import State
from .._base.parts import Load
from .._base.tensors import local
from .._rules import Rule
from .counters import place_counter
from .saved import SavedWeight


class HasGrad(Protocol):
    grad: Tensor | None


class GradientSum:
    grad: Tensor | None = None


class WeightStorage:
    """A parameter and its state as torch keeps them. Each other way to store them is a subclass."""

    needs_kernels: ClassVar[tuple[str, str] | None] = None
    """If the optimizer's own step cannot read the state: the argument that asks for this storage, and its opposite."""

    def __init__(self, param: Tensor, optimizer: Optimizer, is_remote: bool = False) -> None:
        self.param = param
        """The model's, which the optimizer holds too."""
        self.stepped = param
        """The tensor that a step computes with."""
        self.grad_owner: HasGrad = param
        """Its `.grad` is where the gradients of a window add up. For a half weight, that sum is float32."""
        self.optimizer = optimizer
        self.is_remote = is_remote
        """Whether another rank keeps the precise value and the state. Until the step, the gradient is here too."""
        self.parts = 1
        """For a plain tensor of which each rank has its own, the number of those ranks."""
        self.name, self.position = "", 0
        """As in an export, and the place in the model's `named_parameters()`."""
        self.dtype, self.shape = param.dtype, None if nn.parameter.is_lazy(param) else param.shape

    # Choosing a storage, and putting it in place.

    @classmethod
    def serves(cls, optimizer: Optimizer, masters: bool, exposed: bool) -> bool:
        """`masters`: whether they are allowed. `exposed`: whether the user's code will get the gradients."""
        return True

    @classmethod
    def takes(cls, param: Tensor, trained: bool) -> bool:
        """A parameter that this class does not take gets a plain `WeightStorage`."""
        return True

    @classmethod
    def check(cls, optimizers: Sequence[Optimizer], served: Sequence[Optimizer], masters: bool, exposed: bool) -> None:
        """Refuse what this class cannot store."""

    @classmethod
    def attach(cls, storages: Sequence[Any], optimizers: Sequence[Optimizer]) -> None:
        """Make the changes to the user's optimizers that these storages need."""

    @classmethod
    def detach(cls, storages: Sequence[Any], optimizers: Sequence[Optimizer]) -> None:
        """Undo `attach`, and leave the state as plain torch would have it."""

    # The weight.

    def read(self) -> Tensor:
        """The weight with all the digits that are kept of it. Do not write to it."""
        return self.stepped

    def read_merged(self) -> Tensor:
        """The same between updates, when the user may have written to the model."""
        return self.read()

    def write(self, value: Tensor) -> None:
        """Make this the weight, with as many of its digits as are kept."""
        self.param.copy_(value)

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """Gives the precise weight, to change in place."""
        yield self.stepped

    def read_copy(self) -> Tensor:
        """A copy of this rank's part of `read()`."""
        return local(self.stepped).clone()

    def subtract_from(self, copy: Tensor) -> None:
        """Turn an earlier `read_copy()` into its difference from the weight as it is now."""
        copy.sub_(local(self.read()))

    def resize(self) -> None:
        """Follow a parameter that was given another shape in place."""
        self.shape = self.param.shape

    # The gradient.

    @property
    def grad(self) -> Tensor | None:
        """The window's gradient: the sum, or a half gradient that nothing had to be added to."""
        grad = self.grad_owner.grad
        return self.param.grad if grad is None else grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if self.grad_owner is self.param or (grad is not None and grad.dtype is not torch.float32):
            self.grad_owner.grad, self.param.grad = None, grad
        else:
            self.grad_owner.grad, self.param.grad = grad, None

    @property
    def gradient_dtype(self) -> torch.dtype | None:
        """That of the window's sum, where it is not the parameter's own."""
        return getattr(self.param, "grad_dtype", None) if self.grad_owner is self.param else torch.float32

    def expose_grad(self) -> None:
        """Put the gradient, which has been widened and unscaled, in `stepped.grad` for the user's code."""

    # The optimizer's state.

    def state_keys(self, rule: Rule, group: State) -> dict[str, str]:
        """The keys of the state that a fused step reads, each with the field of `Job` that it fills."""
        return rule.moments(group) | ({"step": "step"} if rule.counts_steps else {})

    def prepare_state(self, rule: Rule, group: State) -> State | None:
        """Make the state ready for a fused step. If there is none yet, return what to store once the update is real."""
        param, moments = self.stepped, rule.moments(group)
        state = self.optimizer.state.get(self.param) or {}
        new = None
        if moments and state.get(next(iter(moments))) is None:
            counter = {"step": torch.zeros((), dtype=torch.float32, device=param.device)} if rule.counts_steps else {}
            state = new = {**state, **counter, **{key: torch.zeros_like(param) for key in moments}}
        if rule.counts_steps:
            place_counter(self.optimizer, state, param.device)
        return new

    # Checkpoints.

    def saved_master(self) -> Tensor | None:
        """The precise value, if neither the model nor the optimizer's state holds it."""
        return None

    def saved_order(self) -> list[int] | None:
        """The order of the state's dimensions in memory, if its meaning depends on that."""
        return None

    def check_saved(self, saved: SavedWeight) -> None:
        """Refuse what `load_master` or `converted` could not take."""

    def load_master(self, saved: SavedWeight, load: Load) -> None:
        """The reverse of `saved_master`, from a checkpoint of any storage."""

    def converted(self, entry: State, saved: SavedWeight, rule: Rule, group: State) -> State | None:
        """A saved entry of any storage as a new one for the optimizer's state, or None if it can be used as it is."""
        return saved.as_torchs(entry, self.stepped, rule)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a parameter has no gradient, so a copy of a storage takes it along."""
        grad = self.grad
        return {**vars(self), "grad": None if grad is None else grad.detach()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        grad = state.pop("grad")
        vars(self).update(state)
        self.grad = grad


def gradients(storages: Iterable[WeightStorage]) -> list[Tensor | None]:
    """The `grad` of each, without the cost of a call for each."""
    return [
        each.param.grad if each.grad_owner is each.param or (grad := each.grad_owner.grad) is None else grad
        for each in storages
    ]
