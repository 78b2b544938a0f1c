"""Taking back what any optimizer does: its weights, its state, and the counters that it keeps in Python."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .tensors import local

_ABSENT = object()


def reachable(root: Any) -> Iterator[Any]:
    """Each optimizer, container, tensor and random generator under `root`, once.

    A wrapper (Lookahead, SAM, ZeRO) keeps another optimizer in an attribute, so attributes are followed.
    Other objects are entered only inside `state`, where some optimizers keep their preconditioners.
    """
    seen: dict[int, Any] = {}
    stack = [(root, False)]
    while stack:
        item, in_state = stack.pop()
        if isinstance(item, str | int | float | None) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor | random.Random | torch.Generator):
            yield item
        elif isinstance(item, dict | list | deque | tuple):
            stack += [(value, in_state) for value in (item.values() if isinstance(item, dict) else item)]
            yield item
        elif isinstance(item, Optimizer) or hasattr(item, "param_groups"):
            stack += [(vars(item), False), (getattr(item, "state", None), True)]
            yield item
        elif in_state and hasattr(item, "__dict__") and not callable(item):
            stack.append((vars(item), True))


def optimizers_in(root: Any) -> list[Any]:
    """The optimizers under `root`, and those that they wrap."""
    return [each for each in reachable(root) if hasattr(each, "param_groups")]


def with_hook_tables(root: Any) -> list[Optimizer]:
    """Those of them that run step hooks. A wrapper may have no tables, or show those of the optimizer inside it."""
    return [x for x in reachable(root) if isinstance(x, Optimizer) and "_optimizer_step_pre_hooks" in vars(x)]


class Snapshot:
    """A record of all that is reachable from `root`. With `values=False`, tensors are not copied."""

    def __init__(self, root: Any, values: bool = True) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._generators: list[Callable[[], object]] = []
        items = list(reachable(root))
        groups = [group for item in items for group in getattr(item, "param_groups", ())]
        frozen = {id(each) for group in groups for each in group["params"] if _is_frozen(each)}
        for item in items:
            if isinstance(item, dict | list | deque):
                self._containers.append((item, dict(item) if isinstance(item, dict) else list(item)))
            elif isinstance(item, random.Random):
                self._generators.append(partial(item.setstate, item.getstate()))
            elif isinstance(item, torch.Generator):
                self._generators.append(partial(item.set_state, item.get_state()))
            elif values and isinstance(item, Tensor) and id(item) not in frozen:
                self._tensors.append((item, item.detach().clone()))

    def restore(self) -> None:
        self._on_host(self._tensors)()

    def restore_where(self, skip: Tensor) -> Callable[[], None]:
        """Restore the tensors on the device of `skip` if it is true, without reading it.

        Returns a function that restores the rest, to call if `skip` turns out to be true.
        """
        for tensor, before in self._tensors:
            if tensor.device == skip.device:
                tensor.copy_(torch.where(skip, before, tensor))
        return self._on_host(
            [(x, old) for x, old in self._tensors if x.device != skip.device and not torch.equal(x, old)]
        )

    def unchanged(self, tensors: list[Tensor]) -> bool:
        """Whether these tensors still have their recorded values on this rank. This waits for the device."""
        wanted = set(map(id, tensors))
        return all(torch.equal(local(now), local(old)) for now, old in self._tensors if id(now) in wanted)

    def _on_host(self, tensors: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        # Only what has changed by now is put back, so a learning rate that is set later stays.
        actions = [partial(tensor.copy_, before) for tensor, before in tensors] + self._generators
        for container, before in self._containers:
            if isinstance(container, dict):
                for key in {**before, **container}:
                    if container.get(key, _ABSENT) is not before.get(key, _ABSENT):
                        actions.append(partial(_put, container, key, before.get(key, _ABSENT)))
            elif list(map(id, container)) != list(map(id, before)):
                actions += [container.clear, partial(container.extend, before)]
        return partial(_run, actions)


def _is_frozen(tensor: Tensor) -> bool:
    return not tensor.requires_grad and tensor.grad is None


def _put(container: dict[Any, Any], key: Any, value: Any) -> None:
    if value is _ABSENT:
        container.pop(key, None)
    else:
        container[key] = value


@torch.no_grad()
def _run(actions: list[Callable[[], object]]) -> None:
    for action in actions:
        action()
