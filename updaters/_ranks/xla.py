"""The replicas of `torch_xla.launch`. Under SPMD there is one, and the compiler does the reducing."""

import torch
from torch import Tensor

from .._weights.weights import Weights
from ..devices import cut_xla_graph, import_xla
from .averaging import average_gradients
from .ranks import Ranks
from .reducer import Reducer


class XlaRanks(Ranks):
    def __init__(self, device: torch.device) -> None:
        super().__init__([], device)
        runtime = import_xla().runtime
        self.count = runtime.world_size() if device.type == "xla" else 1

    def gather(self, row: Tensor) -> Tensor:
        # torch_xla's `all_gather` compiles the ordinal in. As data, it leaves all replicas one graph.
        xla = import_xla()
        mine = (torch.arange(self.count) == xla.runtime.global_ordinal()).unsqueeze(1).to(row.device)
        return xla.core.xla_model.all_reduce("sum", torch.where(mine, row, 0))

    def has_unseen_ranks(self) -> bool:
        return super().has_unseen_ranks() and not import_xla().runtime.is_spmd()


class XlaReducer(Reducer):
    """No wrapper reduces in the backward pass, so each update averages all gradients."""

    def will_reduce(self) -> bool:
        return False

    def owes_average(self) -> bool:
        return self.ranks.many

    def average(self, weights: Weights) -> None:
        average_gradients(weights, [slot for slot in weights.slots if slot.held.requires_grad], self._average, _read)

    def _average(self, tensors: list[Tensor]) -> None:
        torch._foreach_div_(tensors, self.ranks.count)  # First, so that a half-precision sum does not overflow.
        import_xla().core.xla_model.all_reduce("sum", tensors)


def _read(tensor: Tensor) -> list[float]:
    cut_xla_graph()  # Without it this replica would run the reduction twice, and the others once.
    return tensor.cpu().tolist()
