"""Putting other tensors in the parameters' places, wherever an optimizer refers to them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def containers(optimizers: Sequence[Optimizer]) -> list[Any]:
    """The lists and dicts in their attributes, and in those of optimizers that they wrap, but no parameter's state."""
    found: dict[int, Any] = {}
    stack: list[Any] = list(optimizers)
    while stack:
        item = stack.pop()
        item = vars(item) if hasattr(item, "param_groups") else item
        if isinstance(item, dict | list | tuple) and id(item) not in found:
            found[id(item)] = item
            inner = [x for key, x in item.items() if not isinstance(key, Tensor)] if isinstance(item, dict) else item
            stack += [x for x in inner if not isinstance(x, Tensor | str | float | int | None)]
    return [each for each in found.values() if not isinstance(each, tuple)]


def replace(found: Iterable[Any], new: Mapping[int, Tensor]) -> None:
    """`new` goes by the `id` of the tensor that is to be replaced. A dict keeps its order."""
    for container in found:
        if isinstance(container, list):
            container[:] = [new.get(id(item), item) for item in container]
        elif not new.keys().isdisjoint(map(id, (*container, *container.values()))):
            items = [(new.get(id(key), key), new.get(id(value), value)) for key, value in container.items()]
            container.clear()
            container.update(items)
