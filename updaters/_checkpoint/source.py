"""Where the loader gets the values of a state's tensors."""

from typing import TypeVar

from torch import nn

from .._base.optimizers import State

T = TypeVar("T")


class Source:
    """For a state that is in memory, and stays the caller's. A folder has a subclass."""

    lazy = False
    """Whether the state's tensors stand in on the meta device. What `read` gives for them is the loader's to keep."""
    odd: str | None = None
    """The warning for the first value that `read` found to be impossible."""

    def read(self, value: T) -> T:
        """Nested values, with a real tensor in the place of each stand-in."""
        return value

    def load_module(self, module: nn.Module, state: State) -> None:
        module.load_state_dict(state)
