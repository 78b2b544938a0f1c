"""The user's code inside `optimizer.step()`: hooks, wrappers and subclasses."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch.optim import Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.snapshot import with_hook_tables
from .._weights.parameters import Parameters


class UserCode:
    """Finds out whether that code has really stepped, and lets its hooks see the new weights."""

    def __init__(self, optimizer: Optimizer, parameters: Parameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._hookable = [optimizer] if is_torchs_own(optimizer) else with_hook_tables(optimizer)
        self._inner = [each for each in self._hookable if each is not optimizer]
        self.stepped = False
        """Whether a step has ended. A post-hook may raise after a fused one, which leaves no trace in the versions."""

    @contextmanager
    def around_step(self, wrote: Callable[[], bool]) -> Iterator[None]:
        """`wrote` tells whether the optimizer's tensors have new versions."""
        self.stepped = False
        with ExitStack() as stack:
            for optimizer in self._hookable:
                after = partial(self._after, bool(step_hooks(optimizer)[1]))
                first = stack.enter_context(optimizer.register_step_post_hook(after))
                optimizer._optimizer_step_post_hooks.move_to_end(first.id, last=False)  # type: ignore[attr-defined]
            yield
        if self._inner and not self.stepped and not wrote():
            raise RuntimeError(
                f"{type(self._optimizer).__name__} did not step the {type(self._inner[0]).__name__} inside it, so this "
                "update's gradients are lost. Give the updater that optimizer itself, and accumulate with accum_steps."
            )

    def _after(self, hooked: bool, optimizer: Optimizer, *_: object) -> None:
        self.stepped = self.stepped or optimizer is not self._optimizer or not self._inner
        if hooked and self._parameters.masters:  # A hook may read the weights through views that it made earlier.
            self._parameters.masters.show_in_model()
