"""What our kernels and torch's fused step share: both walk raw memory, and take an optimizer's tensors in batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import State
from .._base.scalars import Scalar
from .._rules import Rule
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .stepper import Stepper
from .table import Row, Rows, Table

_UNFIT = "has a gradient or state that is sparse, or of another shape, dtype, device or layout"


class BatchStepper(Stepper, ABC):
    reads_addresses = False
    """Whether it is given the tensors' addresses, which the table then reads along with their layouts."""

    def __init__(
        self, optimizer: Optimizer, rule: Rule, parameters: Parameters, averages: Mapping[WeightStorage, Tensor]
    ) -> None:
        super().__init__(optimizer, parameters)
        self.rule = rule
        self.groups: Iterable[int] = range(len(optimizer.param_groups))
        # A division widens half gradients. With a table for each form, neither is checked again in every update.
        self._tables = [Table(optimizer, rule, parameters.by_id, averages, self.reads_addresses) for _ in range(2)]
        self.table, self._prepared = self._tables[0], False

    def checked_rows(self) -> list[Rows] | None:
        self.table = self._tables[0]
        self._prepared = self.table.collect_if_unchanged() and not self._finish_prepare()
        return self.table.rows if self._prepared else None

    def prepare(self, again: bool = False) -> str | None:
        if self._prepared:
            return None
        self.table = self._tables[again]
        if not self.table.collect_if_unchanged() and (unfit := self.table.check_and_collect(self._fit, self.groups)):
            return f"{self._parameters.name_of(unfit.param)} {self.why_unfit(unfit) or _UNFIT}"
        return self._finish_prepare()

    def release(self) -> None:
        self.table.release()
        self._prepared = False

    def step(self, storages: list[WeightStorage], *, divisor: Scalar, skip: Tensor | None) -> None:
        batches, new_state = self.table.rows, self.table.new_state
        if storages is not self.storages:
            wanted = set(storages)
            batches = [rows.select(mask) for rows in batches if any(mask := [x in wanted for x in rows.storages])]
        self._launch(batches, divisor, skip)
        self.moved = self.optimizer._opt_called = True  # type: ignore[attr-defined]  # torch's schedulers ask.
        for rows in batches:
            # The kernels write without telling autograd, which could then not catch a stale graph.
            params = [storage.param for storage in rows.storages] if rows.key.sharded else rows.tensors["weight"]
            torch.autograd.graph.increment_version(params)
            if "master" in rows.tensors:
                self._parameters.masters.up_to_date.update(rows.storages)
        if new_state:
            done = {storage for rows in batches for storage in rows.storages}
            self.optimizer.state.update({x.param: state for x, state in new_state.items() if x in done})

    @abstractmethod
    def why_unfit(self, storage: WeightStorage) -> str | None:
        """What keeps a parameter from this step, whatever its gradient and state are like."""

    @abstractmethod
    def _fit(self, storage: WeightStorage, group: State, row: Row) -> object:
        """See `Fit`."""

    @abstractmethod
    def _finish_prepare(self) -> str | None:
        """Set `can_skip` and `can_divide` for the table's rows. Returns the reason if they cannot be stepped."""

    @abstractmethod
    def _launch(self, batches: list[Rows], divisor: Scalar, skip: Tensor | None) -> None: ...
