"""`process_group`: data parallelism for a model that has no wrapper."""

import secrets
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._base.scalars import Scalar
from .._weights.parameters import Parameters
from .averaging import refuse_sparse_over_nccl
from .buckets import broadcast, buckets
from .hosts import Hosts
from .ranks import Ranks
from .reducer import Reducer, Scattered
from .sender import Sender


class GroupReducer(Reducer):
    """It decides which backward passes send their gradients: a window's last, or each if those go to their owners."""

    averages_half = True
    group: "dist.ProcessGroup"

    def __init__(self, group: "dist.ProcessGroup", model: nn.Module, device: torch.device) -> None:
        super().__init__(Ranks([group], device))
        self.group, self._device = group, device
        refuse_sparse_over_nccl(group, model, set(map(id, model.parameters())))
        self._sender: Sender | None = None  # One rank alone has none.
        # Its collectives could fall between ours in one way on this rank, and in another on the next.
        self._communicates = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._sends = False  # Whether the coming backward pass does, or after it, whether it did.
        self._held = False  # Whether the window has micro-batches that were not sent.
        self._muted = 0
        self._muted_nodes: list[range] = []  # The numbers of the autograd nodes that `no_sync` blocks have made.

    @torch.inference_mode()  # Some buffer may have been made in it.
    def start(self, parameters: Parameters, ema: nn.Module | None) -> None:
        """Copy the first rank's weights and buffers, and the EMA that was made from them."""
        if not self.ranks.many:
            return
        modules = nn.ModuleList([parameters.model] if ema is None else [parameters.model, ema])
        everything = [*modules.parameters(), *modules.buffers(), *(storage.param for storage in parameters.storages)]
        tensors = list({id(tensor): tensor for tensor in everything}.values())
        if any(each.is_meta or nn.parameter.is_lazy(each) for each in tensors):
            raise ValueError(
                "process_group copies the first rank's weights, and the model has none yet. Initialise it first, and "
                "run a lazy layer's first forward pass."
            )
        layout = repr([(each.shape, each.dtype, each.requires_grad) for each in tensors]).encode()
        row = torch.tensor([zlib.crc32(layout), secrets.randbits(63)], device=self._device)
        layouts, names = self.ranks.gather(row).T.tolist()
        if other := next((rank for rank, each in enumerate(layouts) if each != layouts[0]), None):
            raise ValueError(
                f"process_group needs the same model on all ranks, but rank {other} of the group has other shapes, "
                "dtypes or frozen layers than its first rank. Build the model and the EMA alike on each."
            )
        # An expanded buffer cannot be written to. Packed and sparse tensors are taken to come from one file.
        broadcast(((0, bucket) for bucket in buckets(filter(_can_copy, tensors))), self.group, self._device)
        self._sender = Sender(parameters, self.group, Hosts(self.group, str(names[0])), self._device)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """It holds back the backward passes inside the block, and the next if its graph was begun in the block."""
        self._muted, first = self._muted + 1, torch._C._autograd._get_sequence_nr()
        try:
            yield
        finally:
            self._muted -= 1
            self._muted_nodes.append(range(first, torch._C._autograd._get_sequence_nr()))

    def before_backward(self, loss: Tensor, ends: bool) -> None:
        muted, self._muted_nodes = self._muted or any(_reaches(loss, each) for each in self._muted_nodes if each), []
        if self._sender is not None:
            self._sender.open(self.shows_gradients)
            self._sends = (ends or self._sender.to_owners) and not muted

    def will_reduce(self) -> bool:
        return self._sends

    def backward_pass(self) -> AbstractContextManager[None]:
        if self._sender is None or not self._sends:
            return nullcontext()
        return self._sender.sending(wide=self._held, overlaps=not self._communicates)

    def after_backward(self, widened: bool) -> None:
        self._held = not self._sends

    def multiply(self, factor: Scalar) -> None:
        if self._sender is not None:
            self._sender.multiply(factor)

    def owes_average(self, parameters: Parameters) -> bool:
        return self._sender is not None and not self._sends

    def average(self, parameters: Parameters, widened: bool) -> None:
        assert self._sender is not None
        own_passes = not self._sender.is_open  # Those of the user, for `apply_gradients`.
        self._sender.open(self.shows_gradients)
        self._sender.send_all(wide=widened and not (own_passes and self._sender.to_owners))

    def deliver(self) -> Scattered:
        return Scattered() if self._sender is None else self._sender.deliver(self.shows_gradients)

    def reset(self, failed: bool) -> None:
        self._sends, self._held, self._muted_nodes = False, False, []
        if self._sender is not None:
            self._sender.reset()


def _reaches(loss: Tensor, numbers: range) -> bool:
    """Whether its graph has a node with one of these numbers. A node's inputs have lower numbers than itself."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node._sequence_nr() >= numbers.start:
            if node._sequence_nr() in numbers:
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _can_copy(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or tensor.is_quantized:
        return False
    return not any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
