"""The storage of a half parameter that has a master."""

import logging
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._base.optimizers import State, is_second_order, optimizer_params, remove_hooks
from ..._base.parts import Load
from ..._base.saved import map_leaves
from ..._base.snapshot import with_hook_tables
from ..._base.tensors import HALF, copy_like, local, merged
from ..._devices.traits import off_graph
from ..._rules import Rule
from ..eight_bit.entry import join_weight, off_the_tie
from ..saved import MASTERS_KEY, SavedWeight
from ..storage import WeightStorage
from .containers import containers

logger = logging.getLogger("updaters")

# By the `id` of a parameter, which its storage keeps alive. Two updaters that train it have one master between them.
_WITH_MASTER: "WeakValueDictionary[int, MasterStorage]" = WeakValueDictionary()


class MasterStorage(WeightStorage):
    """The step works on a float32 master, with float32 state, and the model's parameter is its rounded copy.

    Between updates the parameter has the last word. Where the master no longer rounds to it, someone has written to
    it, and that value counts. So no write has to be noticed as it happens.
    """

    def __init__(self, param: Tensor, optimizer: Optimizer, is_remote: bool = False) -> None:
        super().__init__(param, optimizer, is_remote)
        self.extra_bits: Tensor | None = None
        """Those of a load, which wait for the model's weight, since that may be loaded later."""
        other = _WITH_MASTER.get(id(param))
        if other and not is_remote and (other.dtype, other.shape) == (self.dtype, self.shape):
            self.stepped = other.stepped
        else:
            self.stepped = nn.Parameter(self.initial_values())
        self.grad_owner = self.stepped

    @classmethod
    def takes(cls, param: Tensor, trained: bool) -> bool:
        """A quantised weight only calls itself half precision, and does its own rounding."""
        if not trained or param.dtype not in HALF or nn.parameter.is_lazy(param):
            return False
        inner = getattr(part := local(param), "__tensor_flatten__", lambda: [()])()[0]
        return all(getattr(part, name).is_floating_point() for name in inner)

    @classmethod
    def attach(cls, storages: Sequence["MasterStorage"], optimizers: Sequence[Optimizer]) -> None:
        _check_optimizers(optimizers)
        storages = [storage for storage in storages if not storage.is_remote]
        _WITH_MASTER.update({id(storage.param): storage for storage in storages})
        widen_state(storages, optimizers)
        for storage in storages:  # A load before there was an updater has left it there, rounded.
            getattr(storage.optimizer, "state", {}).get(storage.param, {}).pop(MASTERS_KEY, None)
        for optimizer in with_hook_tables(optimizers):
            if _refuse_own_step not in optimizer._optimizer_step_pre_hooks.values():
                optimizer.register_step_pre_hook(_refuse_own_step)
        count = sum(local(storage.stepped).numel() for storage in storages)
        logger.info("Keeping float32 masters for %d half-precision values: %.1f MiB.", count, count * 4 / 2**20)

    @classmethod
    def detach(cls, storages: Sequence["MasterStorage"], optimizers: Sequence[Optimizer]) -> None:
        _cast_state(storages, optimizers, _narrowed)
        for optimizer in with_hook_tables(optimizers):
            remove_hooks(optimizer._optimizer_step_pre_hooks, _refuse_own_step)
        for storage in storages:
            if _WITH_MASTER.get(id(storage.param)) is storage:
                del _WITH_MASTER[id(storage.param)]

    def initial_values(self) -> Tensor:
        """Where another rank keeps the master, this one has only its shape, and holds the gradients' sum."""
        if self.is_remote:
            return torch.empty((), dtype=torch.float32, device=self.param.device).expand(self.param.shape)
        return self.param.detach().float()

    def read_merged(self) -> Tensor:
        """The live master stays as it is, since a write to the model may be about to be taken back."""
        self.take_extra_bits()
        master = self.stepped.detach()
        half, values = off_graph(local(self.param.detach())), off_graph(local(master))
        if master.is_meta or torch.equal(values.to(half.dtype), half):
            return master
        master = torch.empty_like(master)
        local(master).copy_(merged(half, values))
        return master

    def write(self, value: Tensor) -> None:
        self.extra_bits = None
        self.param.copy_(self.stepped.copy_(value))

    def resize(self) -> None:
        super().resize()
        self.stepped.data = self.initial_values()

    def prepare_state(self, rule: Rule, group: State) -> State | None:
        state = self.optimizer.state.get(self.param) or {}
        state.update(_cast(state, self.param, _widened))  # The user may have made a moment in the weight's dtype.
        return super().prepare_state(rule, group)

    def saved_master(self) -> Tensor:
        return self.read_merged()

    def load_master(self, saved: SavedWeight, load: Load) -> None:
        self.extra_bits = None
        if (master := saved.precise()) is not None:
            self.stepped.copy_(load.inspect(f"master of {self.name}", master))
        elif "extra_bits" in saved.digits:
            self.extra_bits = copy_like(saved.digits["extra_bits"].read(self.param), self.param, torch.int8)
        elif load.complete:
            self.stepped.copy_(self.param)

    def take_extra_bits(self) -> None:
        if self.extra_bits is not None:
            bits, self.extra_bits = off_the_tie(off_graph(local(self.extra_bits))), None
            local(self.stepped.detach()).copy_(join_weight(off_graph(local(self.param.detach())), bits))


def widen_state(storages: Sequence[WeightStorage], optimizers: Sequence[Optimizer]) -> None:
    _cast_state(storages, optimizers, _widened)


def _widened(value: Tensor, param: Tensor) -> Tensor:
    return value.float() if value.dtype in HALF else value


def _narrowed(value: Tensor, param: Tensor) -> Tensor:
    return value.to(param.dtype) if value.dtype is torch.float32 and (value.ndim or not param.ndim) else value


def _cast(entry: Any, param: Tensor, cast: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """Counters stay as they are."""
    return map_leaves(lambda path, x: x if path[-1:] in [("step",), ("mu_product",)] else cast(x, param), entry, Tensor)


def _cast_state(
    storages: Sequence[WeightStorage], optimizers: Sequence[Optimizer], cast: Callable[[Tensor, Tensor], Tensor]
) -> None:
    wanted = {id(storage.param) for storage in storages}
    for table in containers(optimizers):
        if isinstance(table, dict):
            for param in [key for key in table if id(key) in wanted]:
                if isinstance(entry := table[param], dict):  # The user or a fused step may hold on to it.
                    entry.update(_cast(entry, param, cast))
                else:
                    table[param] = _cast(entry, param, cast)


def _refuse_own_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: State) -> None:
    """In an updater's own call, the optimizer holds the masters. torch's `get_state_dict` steps at a rate of 0."""
    if all(group.get("lr") == 0 for group in optimizer.param_groups):
        return
    halves = [param for param in optimizer_params([optimizer]) if MasterStorage.takes(param, param.requires_grad)]
    if any(x.grad is not None for x in halves) or (halves and any(map(callable, (*args[1:], *kwargs.values())))):
        raise RuntimeError(
            f"An updater keeps master weights for this {type(optimizer).__name__}, which its own step() would pass "
            "over. Call updater.apply(loss), or updater.close() to get the plain optimizer back."
        )


def _check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if is_second_order(optimizer):
            raise ValueError(
                f"optimizer={name} differentiates gradients by its own parameters, and master weights are not in "
                "the graph. Keep float32 weights with a mixed precision, or pass master_weights=False."
            )
        if getattr(optimizer, "parameters_as_bucket_view", False):
            raise ValueError(
                f"optimizer={name} with parameters_as_bucket_view=True sends half-precision buckets, which "
                "master weights are not in. Pass parameters_as_bucket_view=False."
            )
