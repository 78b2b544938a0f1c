"""The step through our own kernels: one pass that unscales, clips, steps, rounds and moves the EMA."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base.optimizers import Hooks, State, step_hooks
from .._base.scalars import Scalar, as_tensor, wide_dtype
from .._base.tensors import HALF, copy_like, local, overlapping
from .._kernels import reference
from .._kernels.job import DTYPES, Batch, Job, Kernels, addresses_of, have_memory, is_dense
from .._rules import Rule
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .batched import BatchStepper
from .table import Row, Rows


class KernelStepper(BatchStepper):
    """Without `kernels` it runs their reference in torch operators, for state that no other step can read."""

    largest_divisor = math.inf
    reads_addresses = True

    def __init__(
        self,
        optimizer: Optimizer,
        rule: Rule,
        parameters: Parameters,
        averages: Mapping[WeightStorage, Tensor],
        kernels: Kernels | None,
        device: torch.device,
    ) -> None:
        super().__init__(optimizer, rule, parameters, averages)
        self.name = "kernels" if kernels else "plain"
        self._kernels, self._device = kernels or reference, device
        self.is_required = bool(parameters.storage_class(optimizer).needs_kernels)
        # Only where no other step could take over does this one get an optimizer that has hooks.
        self._hooks = step_hooks(optimizer)
        self.runs_user_code = any(self._hooks)
        self.can_divide = self.can_split = not self.runs_user_code
        self._ema_rate: float | None = None
        self._disjoint_addresses: dict[WeightStorage, int] = {}

    def move_averages(self, rate: float) -> list[WeightStorage]:
        self._ema_rate = rate
        return [storage for rows in self.table.rows if "ema" in rows.tensors for storage in rows.storages]

    def why_unfit(self, storage: WeightStorage) -> str | None:
        param = storage.param
        if param.dtype not in DTYPES:
            return f"is {param.dtype}"
        if param.dtype in HALF and self._parameters.storage_class(self.optimizer) is WeightStorage:
            return "is in half precision and has no master"
        return None if is_dense(local(param)) else "is not a plain tensor that is dense in memory"

    def prepare(self, again: bool = False) -> str | None:
        self._ema_rate = None
        return super().prepare(again)

    def run_pre_hooks(self) -> bool:
        self._run(self._hooks[0])
        return bool(self._hooks[0])

    def step(self, storages: list[WeightStorage], *, divisor: Scalar, skip: Tensor | None) -> None:
        super().step(storages, divisor=divisor, skip=skip)
        self._run(self._hooks[1])

    def _finish_prepare(self) -> str | None:
        self.can_skip = self.can_divide and not self.table.new_state  # A skipped first step must leave no state.
        moved = False
        for rows in self.table.rows:
            addresses = rows.addresses = rows.addresses or addresses_of(rows.tensors)
            if not all(map(have_memory, rows.tensors.values(), addresses.values())):
                return "the memory of a parameter or of its state was freed"
            moved = moved or addresses["weight"].tolist() != list(map(self._disjoint_addresses.get, rows.storages))
        if not moved:
            return None
        weights = {x: local(x.param) for x in self.storages if x.shape is not None and is_dense(local(x.param))}
        # Threads would race for weights that were tied through `.data`.
        shared = partial(overlapping, by_address=self._kernels is not reference)
        stepped = [storage for rows in self.table.rows for storage in rows.storages]
        if not shared(list(weights.values())):
            self._disjoint_addresses = {storage: weight.data_ptr() for storage, weight in weights.items()}
        elif found := shared([weights[storage] for storage in stepped]):
            return f"{self._parameters.name_of(stepped[found[0]].param)} shares its memory with another parameter"
        return None

    def _fit(self, storage: WeightStorage, group: State, row: Row) -> object:
        settings, weight, grad = self.rule.settings(group), row["weight"], row["grad"]
        if "ema" in row and not Job(settings, **{**row, "grad": weight}).fits():
            del row["ema"]
        if self.is_required and not Job(settings, **row).fits():  # No other step could take this gradient.
            row["grad"] = copy_like(grad.to_dense(), weight, grad.dtype if grad.dtype in DTYPES else torch.float32)
        if not Job(settings, **row).fits():
            return None
        if weight.device.type != self._device.type and not self.is_required:
            return None
        return weight.device, weight.dtype, row["grad"].dtype

    def _launch(self, batches: list[Rows], divisor: Scalar, skip: Tensor | None) -> None:
        self._run_kernels([self._batch(rows) for rows in batches], divisor, skip)

    def _batch(self, rows: Rows) -> Batch:
        settings = self.rule.settings(self.optimizer.param_groups[rows.key.group])
        tensors, addresses = rows.tensors, rows.addresses
        if self._ema_rate is None and "ema" in tensors:
            tensors, addresses = {name: column for name, column in tensors.items() if name != "ema"}, None
        addresses = addresses or addresses_of(tensors)
        return Batch(settings, tensors, addresses, rows.sizes, rows.first_step, model_write_wins=True)

    def _run_kernels(self, batches: list[Batch], divisor: Scalar, skip: Tensor | None) -> None:
        launches = defaultdict(list)
        for batch in batches:
            device = batch.tensors["weight"][0].device
            if isinstance(batch.settings.lr, Tensor):
                batch.settings.lr = batch.settings.lr.to(device)
            # An empty shard still counts its steps.
            launches[device, device.type == self._device.type and batch.sizes[0] > 0].append(batch)
        for (device, usable), some in launches.items():
            (self._kernels if usable else reference).step(
                some,
                as_tensor(divisor, device, wide_dtype(device)) if isinstance(divisor, Tensor) else divisor,
                None if skip is None else as_tensor(skip, device, torch.bool),
                self._ema_rate or 0.0,
            )

    def _run(self, hooks: Hooks) -> None:
        for hook in hooks:
            with self._parameters.masters.lent():
                hook(self.optimizer, (self.optimizer,), {})
