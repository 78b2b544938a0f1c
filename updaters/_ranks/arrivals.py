"""Following a backward pass, to send each bucket of gradients as soon as it is full."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._devices.traits import traits
from .exchange import Bucket


class Arrivals:
    """One backward pass on one rank. It sends every bucket once and in the given order, whatever the gradients do.

    So the ranks' collectives always match. A gradient that comes after its bucket has left stays in `.grad`.
    """

    def __init__(
        self, buckets: Sequence[Bucket], send: Callable[[Bucket], None], device: torch.device, trusts_graph: bool
    ) -> None:
        """`trusts_graph` says that a parameter which is not in the running graph need not be waited for."""
        self._queue, self._send, self._trusts_graph = deque(buckets), send, trusts_graph
        self._params = [param for bucket in buckets for param in bucket.params if param.requires_grad]
        self._device, self._current_stream = device, partial(traits(device).current_stream, device)
        self._stream = self._current_stream()
        self._arrived: dict[int, int] = {}  # By the `id` of a parameter, when its gradient last came.
        self._awaited: int | None = None  # One that the first bucket in the queue is known to wait for.
        self._graphs: set[int] = set()
        self._clock = 0
        self._broken = False

    @property
    def nested(self) -> bool:
        """Whether the pass has run others inside it, as reentrant checkpointing does."""
        return len(self._graphs) > 1

    def filled_at(self, bucket: Bucket) -> int:
        """When its last gradient came. With none, it may as well go last."""
        return max(filter(None, map(self._arrived.get, map(id, bucket.params))), default=self._clock + 1)

    @contextmanager
    def following(self, overlaps: bool) -> Iterator[None]:
        """Around the backward pass. One that fails sends the rest too, since the ranks may fail at different points."""
        tables, hook = list(map(_hook_table, self._params)) if overlaps else [], self._arrive
        for table in tables:
            table[self] = hook
        try:
            yield
        finally:
            for table in tables:
                del table[self]
            while self._queue and not self._broken:
                self._send_next()

    def _arrive(self, param: Tensor) -> None:
        # A gradient on another stream or device is ready only when the pass has ended.
        if param.device != self._device or self._current_stream() != self._stream:
            return
        self._arrived[id(param)] = self._clock = self._clock + 1
        self._graphs.add(torch._C._current_graph_task_id())
        if self._awaited is None or self._awaited == id(param):
            while self._queue and not self._waits(self._queue[0]):
                self._send_next()

    def _waits(self, bucket: Bucket) -> bool:
        missing = (param for param in bucket.in_model_order if id(param) not in self._arrived)
        self._awaited = next(map(id, filter(self._may_come, missing)), None)
        return self._awaited is not None

    def _may_come(self, param: Tensor) -> bool:
        if not param.requires_grad or not self._trusts_graph or self.nested:
            return param.requires_grad
        return torch._C._will_engine_execute_node(get_gradient_edge(param).node)  # type: ignore[attr-defined]

    def _send_next(self) -> None:
        self._broken = True  # After a collective that has failed, the next would only wait for its timeout.
        with torch.no_grad():
            self._send(self._queue.popleft())
        self._broken = False


def _hook_table(param: Tensor) -> dict[object, Callable[[Tensor], None]]:
    """torch's own table of hooks. To register and remove a hook for each pass takes 20 times as long as to use it."""
    if param._post_accumulate_grad_hooks is None:
        param.register_post_accumulate_grad_hook(lambda _: None).remove()
    return param._post_accumulate_grad_hooks
