"""The replicas of `torch_xla.launch`. Under SPMD there is one, and the compiler does the reducing."""

import torch
from torch import Tensor

from .._base.scalars import Scalar
from .._ranks.averaging import average_gradients
from .._ranks.ranks import Ranks
from .._ranks.reducer import Reducer
from .._weights.parameters import Parameters
from .xla_runtime import cut_xla_graph, import_xla


class XlaRanks(Ranks):
    def __init__(self, device: torch.device) -> None:
        super().__init__([], device)
        runtime = import_xla().runtime
        self.count = runtime.world_size() if device.type == "xla" else 1
        self._pin_layout = True
        self._pins_by_graph: dict[bytes, bool] = {}

    def match_users_layout(self) -> None:
        """XLA refuses a graph with both pinned and unpinned all-reduces, so ours follow those that it already has.

        torch_xla's `all_reduce` pins the layout, and torch.distributed's does not.
        """
        if not self.many:
            return
        xla = import_xla()
        native, device = xla._XLAC, xla._XLAC._xla_get_default_device()
        # Each collective depends on the one before it, through a token. So one that never runs leads to them all.
        token = native._get_all_reduce_token(device)
        probe = [xla.core.xla_model.all_reduce("sum", torch.zeros((), device=self._device))]
        native._set_all_reduce_token(device, token)
        if (graph := native._get_graph_hash(probe)) not in self._pins_by_graph:
            lines = native._get_xla_tensors_hlo(probe).splitlines()
            self._pins_by_graph[graph] = all("constrain_layout=true" in x for x in lines if " all-reduce(" in x)
        self._pin_layout = self._pins_by_graph[graph]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Sum over the replicas, in place."""
        import_xla().core.xla_model.all_reduce("sum", tensors, pin_layout=self._pin_layout)

    def gather(self, row: Tensor) -> Tensor:
        # torch_xla's `all_gather` compiles the ordinal in. As data, it leaves all replicas one graph.
        mine = (torch.arange(self.count) == import_xla().runtime.global_ordinal()).unsqueeze(1).to(row.device)
        rows = torch.where(mine, row, 0)
        self.add_up([rows])
        return rows

    def to_host(self, tensor: Tensor) -> Tensor:
        cut_xla_graph()  # Without it this replica would run the reduction twice, and the others once.
        return tensor.cpu()

    def largest(self, value: Scalar) -> Scalar:
        """The answer to a number is a number, for which the host waits."""
        peak = super().largest(value)
        return self.to_host(peak).item() if isinstance(peak, Tensor) and not isinstance(value, Tensor) else peak

    def is_first(self) -> bool:
        return import_xla().runtime.global_ordinal() == 0 if self.many else super().is_first()

    def has_unseen_ranks(self) -> bool:
        return super().has_unseen_ranks() and not import_xla().runtime.is_spmd()


class XlaReducer(Reducer):
    """No wrapper reduces in the backward pass, so each update averages all gradients."""

    ranks: XlaRanks

    def is_replicated(self, weight: Tensor) -> bool:
        return self.ranks.many

    def will_reduce(self) -> bool:
        return False

    def before_update(self) -> None:
        self.ranks.match_users_layout()

    def owes_average(self, parameters: Parameters) -> bool:
        return self.ranks.many

    def average(self, parameters: Parameters, widened: bool) -> None:
        trained = [storage for storage in parameters.storages if storage.stepped.requires_grad]
        average_gradients(parameters, trained, self._average, self.ranks.to_host)

    def _average(self, tensors: list[Tensor]) -> None:
        torch._foreach_div_(tensors, self.ranks.count)  # First, so that a half-precision sum does not overflow.
        self.ranks.add_up(tensors)
