"""Averaging gradients by hand, where no wrapper did it in the backward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from .._weights.parameters import Parameters
from .._weights.storage import Storage

# DDP's default, which bounds the extra memory as well.
_BUCKET_BYTES = 25 * 2**20


def average_gradients(
    parameters: Parameters,
    storages: list[Storage],
    average: Callable[[list[Tensor]], None],
    read: Callable[[Tensor], list[float]],
) -> None:
    """Average over the ranks. A gradient that some ranks lack counts as 0 there; one that all lack stays None.

    `average` works in place on a list of tensors, and `read` brings a tensor to the host.
    """
    if not storages:
        return
    sparse = set(parameters.among(sparse_weights(parameters.model)))
    absent = [storage.grad is None for storage in storages]
    for storage in storages:
        if storage.grad is None:
            zeros = torch.zeros_like(storage.optimizer_param, dtype=storage.gradient_dtype)
            storage.grad = zeros.to_sparse(1) if storage in sparse else zeros
    grads = [grad for storage in storages if (grad := storage.grad) is not None]

    # A vector of ones and zeros is averaged along with the gradients, and tells which of them any rank had.
    # A rank that had them all need not read it, and so does not wait for its device.
    dense = next((grad for grad in grads if not grad.is_sparse), grads[0])
    present = torch.ones(len(storages), dtype=dense.dtype, device=dense.device)
    for index, missing in enumerate(absent):
        if missing:
            present[index].zero_()
    average([*grads, present])
    if any(absent):
        for storage, share in zip(storages, read(present), strict=True):
            if not share:
                storage.grad = None


def sparse_weights(model: nn.Module) -> list[Tensor]:
    return [each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse]


def all_reduce_mean(tensors: list[Tensor], group: "torch.distributed.ProcessGroup") -> None:
    """Average over a torch.distributed group, with one all-reduce for each bucket."""
    size = torch.distributed.get_world_size(group)
    for bucket in _buckets(tensors):
        # Dividing first keeps a sum of half-precision gradients from overflowing.
        if bucket[0].is_sparse:
            mean = bucket[0].coalesce() / size
            torch.distributed.all_reduce(mean, group=group)
            bucket[0].copy_(mean)
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket]).div_(size)
        torch.distributed.all_reduce(flat, group=group)
        parts = flat.split([tensor.numel() for tensor in bucket])
        torch._foreach_copy_(bucket, [part.view_as(each) for part, each in zip(parts, bucket, strict=True)])


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    open_buckets: dict[object, list[Tensor]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for tensor in tensors:
        if tensor.is_sparse:
            yield [tensor]
            continue
        kind = tensor.device, tensor.dtype
        open_buckets[kind].append(tensor)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield open_buckets.pop(kind)
    yield from open_buckets.values()
