"""Counting operators, and the reads that would stall a GPU. It needs no GPU.

The benchmark reports these counts, and the tests hold the updaters to them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary


class Operators(TorchDispatchMode):
    """Records each operator, and each read of a value that the device could still be computing.

    A tensor is fresh if it derives from one of `device_tensors` and was written since `next_step()`. Reading
    an older one stalls a GPU as well, unless it is a copy that was sent to the host in an earlier step.
    """

    def __init__(self, device_tensors: Any = ()) -> None:
        super().__init__()
        self.calls: list[tuple[str, dict[str, Any]]] = []
        self.stalls = 0
        self._step = 0
        # The step in which a tensor was sent to the host, or None while it is on the device.
        self._sent: Any = WeakTensorKeyDictionary(dict.fromkeys(device_tensors))

    def next_step(self) -> None:
        self._step += 1

    def count(self, part: str = "") -> int:
        return sum(part in name for name, _ in self.calls)

    @contextmanager
    def with_triton_launches(self) -> Iterator[None]:
        """Record each launch in Triton's interpreter as one operator, and none of the interpreter's own copies."""
        from triton.runtime.interpreter import GridExecutor

        interpret = GridExecutor.__call__

        def launch(executor: Any, *args: Any, **kwargs: Any) -> None:
            self.calls.append((f"triton.{executor.fn.__name__}", kwargs))
            self._sent.update(dict.fromkeys(_tensors(args)))  # The kernel may write any of them.
            with _disable_current_modes():
                interpret(executor, *args, **kwargs)

        with patch.object(GridExecutor, "__call__", launch):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name = str(func)
        if not name.startswith("profiler"):
            self.calls.append((name, kwargs))
        sources = [self._sent[each] for each in _tensors((args, kwargs)) if each in self._sent]
        if name.startswith(("aten._local_scalar_dense", "aten.equal", "aten.nonzero")):
            self.stalls += any(sent in (None, self._step) for sent in sources)
        elif sources:
            # Over CPU tensors, only a transfer that is asked for by name has a `device`.
            to_host = name.startswith("aten._to_copy") and _is_transfer(args[0], kwargs)
            sent = self._step if to_host else None if None in sources else max(sources)
            declared = zip(func._schema.arguments, args, strict=False)
            written = [value for argument, value in declared if argument.alias_info and argument.alias_info.is_write]
            for each in _tensors((output, written)):
                self._sent[each] = sent
        return output


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_transfer(source: Tensor, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("device") == torch.device("cpu") and kwargs.get("dtype") in (None, source.dtype)
