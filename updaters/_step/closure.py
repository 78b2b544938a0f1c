"""The step of an optimizer that evaluates the loss itself, such as L-BFGS or SAM."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.scalars import Scalar, finite
from .._base.snapshot import Snapshot
from .._gradients.sums import gradient_versions
from .._gradients.update import Update
from .._ranks.ranks import Ranks
from .._weights.parameters import Parameters
from .._weights.storage import WeightStorage
from ..scaler import LossScaler
from .stepper import Stepper


class _NonFiniteEvaluation(Exception):
    """Aborts the optimizer's step."""


class ClosureStepper(Stepper):
    """`evaluate` runs the user's closure and the backward pass. The host waits for each evaluation."""

    def __init__(
        self,
        parameters: Parameters,
        evaluate: Callable[[], Update],
        clip: Callable[[Update], None],
        ranks: Ranks,
        scaler: LossScaler | None,
    ) -> None:
        super().__init__(parameters.optimizers[0], parameters)
        self.runs_user_code, self.can_split = True, False
        self._evaluate, self._clip, self._ranks = evaluate, clip, ranks
        self._scaler, self._scaler_before = scaler, scaler.state_dict() if scaler else {}

    def first_evaluation(self) -> Update:
        """The one that the update reports."""
        self._first = self._evaluate_in_range()
        self.storages = self._parameters.storages
        return self._first

    def _evaluate_in_range(self) -> Update:
        """Evaluate, at lower scales for as long as the scale can be to blame for an overflow."""
        update = self._evaluate()
        while update.nonfinite and finite(update.pooled_loss) and self._scaler and self._scaler.back_off():
            update = self._evaluate()
        if update.nonfinite and self._scaler:
            self._scaler.load_state_dict(self._scaler_before)  # All the tries together count as one overflow.
        return update

    def step(self, storages: list[WeightStorage], *, divisor: Scalar, skip: Tensor | None) -> None:
        with self._lent(storages):
            self._step(storages)

    def _step(self, storages: list[WeightStorage]) -> None:
        first, snapshot, calls = self._first, Snapshot(self.optimizer), 0
        gradients = gradient_versions(self._parameters.grad_owners)

        @torch.no_grad()
        def closure() -> Tensor:
            nonlocal calls
            calls += 1
            if calls == 1 and not self._changed(snapshot, gradients):
                return first.loss.clone()
            with self._parameters.masters.taken_back():
                update = self._evaluate_in_range()
                if update.nonfinite:
                    first.skip_if(update.nonfinite, nonfinite=True)
                    first.grads.norms, first.culprit = update.grads.norms, update.culprit
                    first.pooled_loss = update.pooled_loss
                    raise _NonFiniteEvaluation
                self._clip(update)
                update.grads.expose_unscaled_grads()
            return update.loss

        try:
            with self._stepping(storages):
                self.optimizer.step(closure)  # type: ignore[arg-type]
        except BaseException as error:
            snapshot.restore()
            self.moved = False
            if not isinstance(error, _NonFiniteEvaluation):
                raise

    def _changed(self, snapshot: Snapshot, gradients: object) -> bool:
        # Parameters are compared by value, because optimizers often write through `.data`.
        same = gradients == gradient_versions(self._parameters.grad_owners) and snapshot.unchanged(
            [storage.stepped for storage in self.storages]
        )
        return bool(self._ranks.largest(float(not same)))
