"""The storages for `shard_state`, of a tensor that another rank owns. This rank has its weight and its gradient."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .eight_bit import EightBitStorage
from .forwarding import forward_grad, stop_forwarding
from .masters import MasterStorage
from .storage import Storage


class RemoteStorage(Storage):
    """The optimizer holds the model's parameter, and never steps it, since its gradient is dropped before the step.

    Until then all ranks must treat a gradient alike. So each way that an owner can store a tensor has a class here.
    """

    is_remote = True
    write = Storage.write  # Also for `RemoteEightBit`, whose extra bits are the owner's to keep.


class RemoteEightBit(RemoteStorage, EightBitStorage):
    """Half gradients add up in float32, and the user's code gets them on the model's parameter."""


class RemoteMaster(RemoteStorage):
    """A float32 tensor stands in for the owner's master. It has values only while the user's code can see it."""

    has_master = True

    def __init__(self, param: Tensor, optimizer: Optimizer) -> None:
        super().__init__(param, optimizer)
        self.grad_owner = self._stand_in = nn.Parameter(self._no_values())
        vars(self._stand_in).update(vars(param))

    def resize(self) -> None:
        super().resize()
        self._stand_in.data = self._no_values()

    @property
    def exposed_param(self) -> Tensor:
        return self.param if self._stand_in.grad is None else self._stand_in

    def show_grad_on_model(self) -> None:
        self._stand_in.data = self.param.detach().float()
        forward_grad(self.param, self._stand_in)

    def take_grad_from_model(self) -> None:
        stop_forwarding(self.param)
        self._stand_in.data = self._no_values()

    def _no_values(self) -> Tensor:
        return torch.empty((), dtype=torch.float32, device=self.param.device).expand(self.param.shape)


REMOTE: dict[type[Storage], type[Storage]] = {
    Storage: RemoteStorage,
    MasterStorage: RemoteMaster,
    EightBitStorage: RemoteEightBit,
}
"""By the class that the owner uses."""
