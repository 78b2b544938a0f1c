"""Muon's step: one pass for the momentum, the orthogonalisation of whole stacks, and one pass for the weight."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim._muon import _adjust_lr

from .._base.optimizers import State, is_torchs_own, rate_of, step_hooks
from .._base.scalars import FLOAT32_MAX, Scalar, as_tensor, is_one
from .._base.splits import can_gather
from .._base.tensors import is_dtensor, local
from .._kernels.job import Batch, Settings, addresses_of
from .._rules import Rule
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from .kernels import KernelStepper
from .stacks import Bucket, Stack, empty_stack, into_buckets, orthogonalised, orthogonalised_by_owners
from .table import Row, Rows

_MOMENTUM_FIELDS = ("grad", "exp_avg", "exp_avg_scale")
Values = dict[WeightStorage, Tensor]


class MuonStepper(KernelStepper):
    """Both passes are the kernels' SGD, on one bucket of matrices at a time.

    The collectives for sharded matrices depend on the model alone, and not on a rank's gradients or on a skip.
    """

    _step_dtype: ClassVar[torch.dtype] = torch.bfloat16
    """That in which the second pass takes the orthogonalised directions."""

    def why_unfit(self, storage: WeightStorage) -> str | None:
        param = storage.param
        if param.ndim != 2:
            return "is not a matrix"
        if not can_gather(param):
            return "is split in more than one way"
        if is_dtensor(param) and not (param.is_contiguous() and local(param).is_contiguous()):
            return "is a DTensor that is not contiguous"
        return super().why_unfit(storage)

    def sit_out(self) -> None:
        self._launch([], 1.0, None)

    @cached_property
    def _buckets(self) -> list[Bucket]:
        """In the model's order, since each rank may have listed the matrices in another for its optimizer."""
        matrices = {storage for storage in self.storages if len(storage.shape or ()) == 2}
        return into_buckets(storage for storage in self._parameters.in_model_order() if storage in matrices)

    @cached_property
    def _places(self) -> dict[WeightStorage, tuple[int, int]]:
        """The numbers of each matrix's bucket and of its parameter group."""
        groups = {id(param): at for at, group in enumerate(self.optimizer.param_groups) for param in group["params"]}
        return {x: (at, groups[id(x.param)]) for at, bucket in enumerate(self._buckets) for x in bucket.storages}

    def _frees_gradients(self) -> bool:
        """Whether no code of the user's is going to look at them."""
        return all(is_torchs_own(each) and not any(step_hooks(each)) for each in self._parameters.optimizers)

    def _fit(self, storage: WeightStorage, group: State, row: Row) -> object:
        if self.why_unfit(storage):
            return None
        if is_dtensor(storage.param):
            self._make_contiguous(storage, row)
        fit = super()._fit(storage, group, row)
        return None if fit is None else (fit, self._places[storage], storage.param.shape, row["weight"].stride())

    def _make_contiguous(self, storage: WeightStorage, row: Row) -> None:
        """A shard of one row fits in any layout, so only some ranks would fall back to torch's step, and hang."""
        row["grad"] = row["grad"].contiguous()
        if not row["exp_avg"].is_contiguous():
            state = self.optimizer.state[storage.param]
            state["momentum_buffer"] = state["momentum_buffer"].clone(memory_format=torch.contiguous_format)
            row["exp_avg"] = local(state["momentum_buffer"])

    def _finish_prepare(self) -> str | None:
        if any(len(group["ns_coefficients"]) != 3 or group["ns_steps"] >= 100 for group in self.optimizer.param_groups):
            return "Muon takes 3 ns_coefficients, and fewer than 100 ns_steps"
        if any(bucket.split for bucket in self._buckets):
            self.can_split = False
        return super()._finish_prepare()

    def _launch(self, batches: list[Rows], divisor: Scalar, skip: Tensor | None) -> None:
        """The smallest matrices come first. Their gradients are freed, which makes room for the larger ones' work."""
        in_bucket = defaultdict(list)
        for rows in batches:
            in_bucket[self._places[rows.storages[0]][0]].append(rows)
        for at, bucket in enumerate(self._buckets):
            if (at in in_bucket or bucket.split) and (stacks := self._stacks(bucket, in_bucket[at])):
                self._move_momentum(in_bucket[at], _each_of(stacks), divisor, skip)
                self._orthogonalise(bucket, stacks)
                self._move_weights(in_bucket[at], _each_of(stacks), skip)

    def _stacks(self, bucket: Bucket, batches: list[Rows]) -> list[Stack]:
        """Another rank may have a gradient for a sharded matrix. Where this one has none, it sends zeros."""
        present, alike = {storage for rows in batches for storage in rows.storages}, defaultdict(list)
        for storage in bucket.storages:
            param = storage.param
            if storage in present or (bucket.split and param.requires_grad):
                alike[self._places[storage][1], param.shape, param.stride(), param.device].append(storage)
        return [Stack(storages, self.optimizer.param_groups[group]) for (group, *_), storages in alike.items()]

    def _move_momentum(self, batches: list[Rows], directions: Values, divisor: Scalar, skip: Tensor | None) -> None:
        """Write the directions to orthogonalise. They stay zeros if the update is skipped."""
        by_gain = defaultdict(list)
        for rows in batches:
            tensors = {name: column for name, column in rows.tensors.items() if name in _MOMENTUM_FIELDS}
            tensors["weight"] = [directions[storage] for storage in rows.storages]
            if "exp_avg_scale" in tensors:  # Each pass raises the count that seeds its rounding, so this gets a copy.
                tensors["step"] = list(torch.stack(rows.tensors["step"]).unbind())
            # Muon's momentum is a moving average, and SGD's a sum. They are equal if the gradient is scaled first.
            settings = self.rule.settings(self.optimizer.param_groups[rows.key.group])
            gain = 1 - settings.beta1
            settings = replace(settings, maximize=gain < 0)
            by_gain[abs(gain) or 1e-60].append(Batch(settings, tensors, addresses_of(tensors), rows.sizes))
        for gain, some in by_gain.items():
            self._run_kernels(some, divisor / gain, skip)
            self.moved = True
        if self._frees_gradients():
            for rows in batches:
                rows.tensors["grad"].clear()
                for storage in rows.storages:
                    storage.grad = None

    def _orthogonalise(self, bucket: Bucket, stacks: list[Stack]) -> None:
        for stack in stacks:
            stack.store(stack.values, torch.bfloat16)
        if bucket.split:
            results = iter(orthogonalised_by_owners(stacks, bucket.split, self._device))
        else:
            results = (orthogonalised(stack.values, stack.group) for stack in stacks)
        for stack in stacks:
            stack.store(next(results), self._step_dtype)

    def _move_weights(self, batches: list[Rows], steps: Values, skip: Tensor | None) -> None:
        passes, unused = [], (*_MOMENTUM_FIELDS, "ema") if self._ema_rate is None else _MOMENTUM_FIELDS
        for rows in batches:
            group = self.optimizer.param_groups[rows.key.group]
            tensors = {name: column for name, column in rows.tensors.items() if name not in unused}
            tensors["grad"] = [steps[storage] for storage in rows.storages]
            # The rate is adjusted to the matrix's shape, but that of the weight decay is not.
            ratio = _adjust_lr(1.0, group["adjust_lr_fn"], rows.storages[0].param.shape)
            decay = float(group["weight_decay"]) / ratio
            settings = Settings(False, rate_of(group) * ratio, 0.0, weight_decay=decay, decoupled=True)
            passes.append(Batch(settings, tensors, addresses_of(tensors), rows.sizes, model_write_wins=True))
        self._run_kernels(passes, 1.0, skip)


class FusedMuonStepper(MuonStepper):
    """Where our kernels are not in use, torch's fused SGD takes the two passes. It reads float32 alone."""

    largest_divisor = FLOAT32_MAX
    _step_dtype = torch.float32

    def __init__(self, optimizer: Optimizer, rule: Rule, parameters: Parameters, device: torch.device) -> None:
        super().__init__(optimizer, rule, parameters, averages={}, kernels=None, device=device)
        self.name = "kernels"

    def _move_weights(self, batches: list[Rows], steps: Values, skip: Tensor | None) -> None:
        self._parameters.masters.merge([storage for rows in batches for storage in rows.storages])
        super()._move_weights(batches, steps, skip)

    def _run_kernels(self, batches: list[Batch], divisor: Scalar, skip: Tensor | None) -> None:
        for batch in (batch for batch in batches if batch.sizes[0]):
            settings, tensors = batch.settings, batch.tensors
            grads, momenta, device = tensors["grad"], tensors.get("exp_avg", []), tensors["weight"][0].device
            # The operator writes the divided gradients back.
            if momenta and (grads[0].dtype is not torch.float32 or not self._frees_gradients()):
                grads = list(empty_stack(grads[0], len(grads), torch.float32).unbind())
                torch._foreach_copy_(grads, tensors["grad"])
            torch._fused_sgd_(  # type: ignore[call-overload]
                tensors.get("master", tensors["weight"]),
                grads,
                momenta,
                lr=as_tensor(settings.lr, device, torch.float32) if isinstance(settings.lr, Tensor) else settings.lr,
                momentum=max(settings.beta1, 1e-30) if momenta else 0.0,  # At 0, it would refuse the buffers.
                weight_decay=settings.weight_decay,  # Without a momentum, this is the decoupled decay too.
                dampening=0.0,
                nesterov=settings.nesterov,
                maximize=settings.maximize,
                is_first_step=False,
                grad_scale=None if is_one(divisor) else as_tensor(divisor, device, torch.float32),
                found_inf=None if skip is None else as_tensor(skip, device, torch.float32),
            )
            if "master" in tensors:
                torch._foreach_copy_(tensors["weight"], tensors["master"])


def _each_of(stacks: list[Stack]) -> Values:
    return {x: values for stack in stacks for x, values in zip(stack.storages, stack.values.unbind(), strict=True)}
