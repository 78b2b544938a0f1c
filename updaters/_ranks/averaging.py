"""Averaging gradients by hand, where no wrapper did it in the backward pass."""

from collections.abc import Callable
from itertools import compress

import torch
from torch import Tensor, nn

from .._weights.model import sparse_weights
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage, gradients


def average_gradients(
    parameters: Parameters,
    storages: list[WeightStorage],
    average: Callable[[list[Tensor]], None],
    to_host: Callable[[Tensor], Tensor],
    widened: bool = True,
) -> None:
    """Average over the ranks. A gradient that some ranks lack counts as 0 there; one that all lack stays None.

    `average` works in place on a list of tensors. Unless they are `widened`, the gradients of half weights are half.
    """
    if not storages:
        return
    absent = [grad is None for grad in gradients(storages)]
    sparse = _stay_sparse([x for x in storages if x in parameters.sparse], average) if parameters.sparse else ()
    for storage in compress(storages, absent):
        dtype = storage.gradient_dtype if widened else getattr(storage.param, "grad_dtype", None)
        zeros = torch.zeros_like(storage.param, dtype=dtype)
        storage.grad = zeros.to_sparse(1) if storage in sparse else zeros
    grads = [grad for grad in gradients(storages) if grad is not None]

    # A vector of ones and zeros is averaged along with the gradients, and tells which of them any rank had.
    # A rank that had them all need not read it, and so does not wait for its device.
    dense = next((grad for grad in grads if not grad.is_sparse), grads[0])
    present = torch.ones(len(storages), dtype=dense.dtype, device=dense.device)
    for index, missing in enumerate(absent):
        if missing:
            present[index].zero_()
    average([*grads, present])
    if any(absent):
        for storage, fraction in zip(storages, to_host(present).tolist(), strict=True):
            if not fraction:
                storage.grad = None


def _stay_sparse(storages: list[WeightStorage], average: Callable[[list[Tensor]], None]) -> set[WeightStorage]:
    """A tied embedding's gradient is dense where the other layer was used. If any rank's is, all make theirs dense."""
    if not storages:
        return set()
    dense = [x.grad is not None and not x.grad.is_sparse for x in storages]
    average([fractions := torch.tensor(dense, dtype=torch.float32, device=storages[0].param.device)])
    for storage in compress(storages, anywhere := fractions.tolist()):
        storage.grad = None if storage.grad is None else storage.grad.to_dense()
    return set(storages).difference(compress(storages, anywhere))


def refuse_sparse_over_nccl(group: "torch.distributed.ProcessGroup", model: nn.Module, reduced: set[int]) -> None:
    """`reduced` has the `id` of each weight whose gradient is averaged."""
    sparse = [weight for weight in sparse_weights(model) if weight.requires_grad and id(weight) in reduced]
    # A group that was made without naming a backend has one for each kind of device.
    on_gpu = any(f"{x.device.type}:nccl" in torch.distributed.get_backend_config(group) for x in sparse)
    if on_gpu or (sparse and torch.distributed.get_backend(group) == "nccl"):
        raise RuntimeError("NCCL cannot all-reduce sparse gradients. Build the embeddings with sparse=False.")
