"""`process_group`: data parallelism for a model that has no wrapper."""

import zlib
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._weights.parameters import Parameters
from .averaging import average_gradients, refuse_sparse_over_nccl
from .buckets import all_reduce_mean, broadcast, buckets
from .ranks import Ranks
from .reducer import Reducer


class GroupReducer(Reducer):
    """No backward pass communicates. Each update averages all gradients, in the dtype that they have."""

    averages_half = True
    group: "dist.ProcessGroup"

    def __init__(self, group: "dist.ProcessGroup", model: nn.Module, device: torch.device) -> None:
        super().__init__(Ranks([group], device))
        self.group, self._device = group, device
        refuse_sparse_over_nccl(group, model, set(map(id, model.parameters())))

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
        layouts = self.ranks.gather(torch.tensor([zlib.crc32(layout)], device=self._device)).flatten().tolist()
        if other := next((rank for rank, each in enumerate(layouts) if each != layouts[0]), None):
            raise ValueError(
                f"process_group needs the same model on all ranks, but rank {other} of the group has other shapes, "
                "dtypes or frozen layers than its first rank. Build the model and the EMA alike on each."
            )
        # An expanded buffer cannot be written to. Packed and sparse tensors are taken to come from one file.
        broadcast(((0, bucket) for bucket in buckets(filter(_can_copy, tensors))), self.group, self._device)

    def will_reduce(self) -> bool:
        return False

    def owes_average(self, parameters: Parameters) -> bool:
        return self.ranks.many

    def average(self, parameters: Parameters, widened: bool) -> None:
        parameters.refuse_frozen_gradients()
        mean = partial(all_reduce_mean, group=self.group, device=self._device)
        average_gradients(parameters, parameters.trained, mean, self.ranks.to_host, widened)


def _can_copy(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or tensor.is_quantized:
        return False
    return not any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
