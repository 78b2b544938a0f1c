"""The step of an optimizer that evaluates the loss itself, such as L-BFGS or SAM."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.scalars import Scalar, finite
from .._base.snapshot import Snapshot
from .._gradients.update import Update
from .._ranks.ranks import Ranks
from .._weights.masters import write_to_model
from .._weights.slot import Slot, gradient_versions
from .._weights.weights import Weights
from ..scaler import LossScaler
from .stepper import Stepper


class _Hopeless(Exception):
    """Carries a non-finite evaluation out through the optimizer."""


class ClosureStepper(Stepper):
    """`evaluate` runs the user's closure and the backward pass. The host waits for each evaluation."""

    can_split = False

    def __init__(
        self,
        weights: Weights,
        evaluate: Callable[[], Update],
        clip: Callable[[Update], None],
        ranks: Ranks,
        scaler: LossScaler | None,
    ) -> None:
        super().__init__(weights.optimizers[0], weights.slots)
        self.runs_user_code = True
        self._weights, self._evaluate, self._clip, self._ranks, self._scaler = weights, evaluate, clip, ranks, scaler
        self._scaler_before = scaler.state_dict() if scaler else {}

    def evaluate(self) -> Update:
        """Evaluate, at lower scales for as long as the scale can be to blame for an overflow."""
        update = self._evaluate()
        while update.nonfinite and finite(update.pooled_loss) and self._scaler and self._scaler.back_off():
            update = self._evaluate()
        if update.nonfinite and self._scaler:
            self._scaler.load_state_dict(self._scaler_before)  # All the tries together count as one overflow.
        return update

    def prepare(self, update: Update) -> None:
        self._first, self.slots = update, self._weights.slots

    def step(self, slots: list[Slot], *, divisor: Scalar, skip: Tensor | None) -> None:
        first, snapshot, gradients = self._first, Snapshot(self.optimizer), gradient_versions(slots)
        calls = 0

        @torch.no_grad()
        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            if calls == 1 and not self._changed(snapshot, gradients):
                return first.loss.clone()
            write_to_model(slots)
            update = self.evaluate()
            if update.nonfinite:
                first.skip_if(update.nonfinite, nonfinite=True)
                first.grads.norms, first.culprit = update.grads.norms, update.culprit
                first.pooled_loss = update.pooled_loss
                raise _Hopeless
            self._clip(update)
            update.grads.show()
            return update.loss

        try:
            with torch.enable_grad():
                self.optimizer.step(closure)  # type: ignore[arg-type]
        except BaseException as error:
            snapshot.restore()
            if not isinstance(error, _Hopeless):
                raise
        finally:
            write_to_model(slots)

    def _changed(self, snapshot: Snapshot, gradients: object) -> bool:
        # Weights are compared by value, because optimizers often write through `.data`.
        same = gradients == gradient_versions(self.slots) and snapshot.unchanged([slot.held for slot in self.slots])
        return bool(self._ranks.largest(float(not same)))
