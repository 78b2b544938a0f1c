"""Where one trained tensor's precise value, gradient and optimizer state live."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.optimizers import State
from .._base.tensors import local
from .._rules import Rule
from .counters import place_counter
from .eight_bit_state import from_eight_bit, is_eight_bit


class HasGrad(Protocol):
    grad: Tensor | None


class GradientSum:
    grad: Tensor | None = None


class Storage:
    """A parameter and its state as torch keeps them. Each other way to store them is a subclass."""

    has_master: ClassVar[bool] = False
    """Whether a float32 master exists, on this rank or on another. It stays, whatever becomes of the parameter."""
    is_remote: ClassVar[bool] = False
    """Whether another rank has the state and the precise value."""
    needs_kernels: ClassVar[tuple[str, str] | None] = None
    """If the optimizer's own step cannot read the state: the argument that asks for this storage, and its opposite."""
    model_write_wins: ClassVar[bool] = False
    """Whether the kernels are to look for writes to the model's weight. See `Job`."""

    def __init__(self, param: Tensor, optimizer: Optimizer) -> None:
        self.param = param
        """The model's."""
        self.optimizer_param = param
        """The tensor in the optimizer's `param_groups`."""
        self.grad_owner: HasGrad = param
        """Its `.grad` is where the gradients of a window add up. For a half weight, that sum is float32."""
        self.optimizer = optimizer
        self.spare: Tensor | None = None
        """The memory of an earlier sum that no user code has seen."""
        self.name, self.position = "", 0
        """As in the model's `named_parameters()`."""
        self.dtype, self.shape = param.dtype, None if nn.parameter.is_lazy(param) else param.shape

    # Choosing a storage, and putting it in place.

    @classmethod
    def serves(cls, optimizer: Optimizer, masters: bool, exposed: bool) -> bool:
        """`masters`: whether they are allowed. `exposed`: whether the user's code will get the gradients."""
        return True

    @classmethod
    def format_of(cls, optimizer: Optimizer) -> State:
        """What a checkpoint says of itself, if this class stores that optimizer's state."""
        return {"version": 1}

    @classmethod
    def takes(cls, param: Tensor, trained: bool) -> bool:
        """A parameter that this class does not take gets a plain `Storage`."""
        return True

    @classmethod
    def check(cls, optimizers: Sequence[Optimizer], served: Sequence[Optimizer], masters: bool, exposed: bool) -> None:
        """Refuse what this class cannot store."""

    @classmethod
    def attach(cls, storages: Sequence[Any], model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Make the changes to the user's optimizers and model that these storages need."""

    @classmethod
    def detach(cls, storages: Sequence[Any], model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Undo `attach`, and leave the state as plain torch would have it."""

    # The weight.

    def read(self) -> Tensor:
        """The weight with all the digits that are kept of it. Do not write to it."""
        return self.optimizer_param

    def read_merged(self) -> Tensor:
        """The same between updates, when the user may have written to the model."""
        return self.read()

    def write(self, value: Tensor) -> None:
        """Make this the weight, with as many of its digits as are kept."""
        self.param.copy_(value)

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        """Gives the precise weight, to change in place."""
        yield self.optimizer_param

    def read_copy(self) -> Tensor:
        """A copy of this rank's part of `read()`."""
        return local(self.optimizer_param).clone()

    def subtract_from(self, copy: Tensor) -> None:
        """Turn an earlier `read_copy()` into its difference from the weight as it is now."""
        copy.sub_(local(self.read()))

    def resize(self) -> None:
        """Follow a parameter that was given another shape in place."""
        self.shape, self.spare = self.param.shape, None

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

    @property
    def exposed_param(self) -> Tensor:
        """The tensor on which transforms and a callable `clip_fn` find the gradient."""
        return self.optimizer_param

    def expose_grad(self) -> None:
        """Put the gradient, which has been widened and unscaled, in `exposed_param.grad` for the user's code."""

    def show_grad_on_model(self) -> None:
        """Let code that goes through the model's parameter find it too, as it would without a master."""

    def take_grad_from_model(self) -> None:
        """Undo that."""

    # The optimizer's state.

    def state_keys(self, rule: Rule, group: State) -> dict[str, str]:
        """The keys of the state that a fused step reads, each with the field of `Job` that it fills."""
        return rule.moments(group) | ({"step": "step"} if rule.counts_steps else {})

    def prepare_state(self, rule: Rule, group: State) -> State | None:
        """Make the state ready for a fused step. If there is none yet, return what to store once the update is real."""
        param, moments = self.optimizer_param, rule.moments(group)
        state = self.optimizer.state.get(param) or {}
        new = None
        if moments and state.get(next(iter(moments))) is None:
            counter = {"step": torch.zeros((), dtype=torch.float32, device=param.device)} if rule.counts_steps else {}
            state = new = {**state, **counter, **{key: torch.zeros_like(param) for key in moments}}
        if rule.counts_steps:
            place_counter(self.optimizer, state, param.device)
        return new

    # Checkpoints.

    def save(self) -> Tensor | None:
        """The precise value, if neither the model nor the optimizer's state holds it."""
        return None

    def load(self, state: State, master: Tensor | None) -> None:
        """Take the precise value from a checkpoint, which has it as a `master`, in the saved `state`, or not at all."""

    def convert(self, state: State, master: Tensor | None, rule: Rule, group: State) -> State | None:
        """Saved state as a new entry in this storage's form, or None if it only has to be copied."""
        return from_eight_bit(state, self.optimizer_param, rule.counts_steps) if is_eight_bit(state) else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a parameter has no gradient, so a copy of a storage takes it along."""
        grad = self.grad
        return {**vars(self), "spare": None, "grad": None if grad is None else grad.detach()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        grad = state.pop("grad")
        vars(self).update(state)
        self.grad = grad


def gradients(storages: Iterable[Storage]) -> list[Tensor | None]:
    """The `grad` of each, without the cost of a call for each."""
    return [
        each.param.grad if each.grad_owner is each.param or (grad := each.grad_owner.grad) is None else grad
        for each in storages
    ]
