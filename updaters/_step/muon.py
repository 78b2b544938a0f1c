"""Muon through our kernels: one pass for the momentum, torch's orthogonalisation, and one pass for the weight."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.optim._muon import _adjust_lr, _zeropower_via_newtonschulz

from .._base.optimizers import State, is_torchs_own, rate_of, step_hooks
from .._base.scalars import Scalar
from .._base.tensors import is_dtensor
from .._devices.traits import traits
from .._kernels.job import Batch, Settings, addresses_of
from .._weights.storage import WeightStorage
from .kernels import KernelStepper
from .table import Row, Rows

# In elements. On a GPU, matrices of one shape take their two passes together, up to this size.
_BUCKET = 2**24
_MOMENTUM_FIELDS = ("grad", "exp_avg", "exp_avg_scale")


class MuonStepper(KernelStepper):
    """Both passes are the kernels' SGD. No float32 copy of a matrix or of its gradient is ever made."""

    def why_unfit(self, storage: WeightStorage) -> str | None:
        return "is sharded, and Muon needs whole matrices" if is_dtensor(storage.param) else super().why_unfit(storage)

    def _fit(self, storage: WeightStorage, group: State, row: Row) -> object:
        fit = None if is_dtensor(storage.param) else super()._fit(storage, group, row)
        return None if fit is None else (fit, storage.param.shape)

    def _launch(self, batches: list[Rows], divisor: Scalar, skip: Tensor | None) -> None:
        """The smallest matrices come first. Their gradients are freed, which makes room for the larger ones' work."""
        frees = all(is_torchs_own(each) and not any(step_hooks(each)) for each in self._parameters.optimizers)
        for rows in sorted((rows for rows in batches if not rows.key.empty), key=lambda rows: rows.sizes[0]):
            batch, group = self._batch(rows), self.optimizer.param_groups[rows.key.group]
            count = max(_BUCKET // rows.sizes[0], 1) if traits(rows.storages[0].param.device).has_launches else 1
            for part in (slice(start, start + count) for start in range(0, len(rows.storages), count)):
                directions = self._move_momentum(batch, part, divisor, skip)
                self.moved = True
                if frees:
                    for at in range(len(rows.storages))[part]:
                        rows.tensors["grad"][at] = rows.storages[at].grad = None
                for direction in directions:
                    options = group["ns_coefficients"], group["ns_steps"], group["eps"]
                    direction.copy_(_zeropower_via_newtonschulz(direction, *options))
                self._move_weights(batch, part, directions, group, skip)

    def _move_momentum(self, batch: Batch, part: slice, divisor: Scalar, skip: Tensor | None) -> list[Tensor]:
        """Returns the directions, in bfloat16 as torch orthogonalises them. They are zeros if the update is skipped."""
        weights = batch.tensors["weight"][part]
        tensors = {name: column[part] for name, column in batch.tensors.items() if name in _MOMENTUM_FIELDS}
        tensors["weight"], tensors["extra_bits"] = _zeros(weights, torch.bfloat16), _zeros(weights, torch.int8)
        # Each pass raises the count that seeds its rounding, so this one gets a copy.
        steps = batch.tensors.get("step")
        copies = torch.stack(steps[part]) if steps else weights[0].new_zeros(len(weights), dtype=torch.float32)
        tensors["step"] = list(copies.unbind())
        # Muon's momentum is a moving average, and SGD's a sum. They are equal if the gradient is scaled first.
        gain = 1 - batch.settings.beta1
        settings, divisor = replace(batch.settings, maximize=gain < 0), divisor / (abs(gain) or 1e-60)
        self._run_kernels([Batch(settings, tensors, addresses_of(tensors), batch.sizes[part])], divisor, skip)
        return tensors["weight"]

    def _move_weights(self, batch: Batch, part: slice, steps: list[Tensor], group: State, skip: Tensor | None) -> None:
        tensors = {name: column[part] for name, column in batch.tensors.items() if name not in _MOMENTUM_FIELDS}
        tensors["grad"] = steps
        # The rate is adjusted to the matrix's shape, but that of the weight decay is not.
        ratio = _adjust_lr(1.0, group["adjust_lr_fn"], steps[0].shape)
        decay = float(group["weight_decay"]) / ratio
        settings = Settings(False, rate_of(group) * ratio, 0.0, weight_decay=decay, decoupled=True)
        moved = Batch(settings, tensors, addresses_of(tensors), batch.sizes[part], False, batch.model_write_wins)
        self._run_kernels([moved], 1.0, skip)


def _zeros(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [torch.zeros_like(weight, dtype=dtype) for weight in weights]
