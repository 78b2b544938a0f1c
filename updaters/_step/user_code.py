"""The user's code inside `optimizer.step()`: hooks, wrappers and subclasses."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from .._base.optimizers import is_torchs_own, step_hooks
from .._base.snapshot import reachable
from .._weights.masters import MasterStorage, merge_model_writes, write_to_model, written_to
from .._weights.parameters import Parameters
from .._weights.storage import Storage


class UserCode:
    """Lets that code use the model as it would without masters, and warns where it loses work."""

    def __init__(self, optimizer: Optimizer, parameters: Parameters) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        found = [optimizer] if is_torchs_own(optimizer) else reachable(optimizer)
        # A wrapper may lack tables of hooks, or pass on those of the optimizer inside it.
        self._hookable = [x for x in found if isinstance(x, Optimizer) and "_optimizer_step_post_hooks" in vars(x)]
        self._inner = [each for each in self._hookable if each is not optimizer]
        self.stepped = False
        """Whether a step has ended. A post-hook may raise after a fused one, which leaves no trace in the versions."""

    @contextmanager
    def around_step(self, storages: list[Storage], wrote: Callable[[], bool]) -> Iterator[None]:
        """`wrote` tells whether the optimizer's tensors have new versions."""
        masters, self.stepped = [each for each in storages if isinstance(each, MasterStorage)], False
        with ExitStack() as stack:
            for optimizer in self._hookable:
                hooked = any(step_hooks(optimizer))
                first = stack.enter_context(optimizer.register_step_post_hook(partial(self._after, masters, hooked)))
                optimizer._optimizer_step_post_hooks.move_to_end(first.id, last=False)  # type: ignore[attr-defined]
                if hooked and self._parameters.masters:
                    # Ours comes last, in a copy of the table, so that a hook can still remove itself as it runs.
                    before = partial(self._before, optimizer, optimizer._optimizer_step_pre_hooks)
                    optimizer._optimizer_step_pre_hooks = OrderedDict({**before.args[1], -1: before})
                    stack.callback(before)
                    self._show_gradients()
            yield
        name, warn = type(self._optimizer).__name__, self._parameters.warner.once
        if self._inner and not self.stepped and not wrote():
            warn(
                "dropped step",
                f"{name} did not step the {type(self._inner[0]).__name__} inside it, so this update's gradients are "
                "lost. Give the updater that optimizer itself, and accumulate with accum_steps.",
            )
        if written := written_to(masters):
            warn(
                "written in the step",
                f"The step of {name} wrote to both {self._parameters.name_of(written[0].param)} and its float32 "
                "master, which overwrites it. Write to the tensors in param_groups, or call edit_weights.",
            )

    @torch.no_grad()
    def _before(self, optimizer: Optimizer, pre_hooks: Any, *_: object) -> None:
        """Take in what hooks have done to the model."""
        optimizer._optimizer_step_pre_hooks = pre_hooks
        for storage in self._parameters.masters:
            storage.take_grad_from_model()
        merge_model_writes(self._parameters.masters, keep_edits=True)

    @torch.no_grad()
    def _after(self, masters: list[MasterStorage], hooked: bool, optimizer: Optimizer, *_: object) -> None:
        self.stepped = self.stepped or optimizer is not self._optimizer or not self._inner
        if hooked:
            write_to_model(masters)
            self._show_gradients()

    def _show_gradients(self) -> None:
        for storage in self._parameters.masters:
            storage.show_grad_on_model()
