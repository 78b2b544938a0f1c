"""From losses to one update's gradients: backward, accumulate, reduce, measure."""

from collections.abc import Mapping
from contextlib import nullcontext
from operator import ne
from typing import Any

import torch
from torch import Tensor

from .._base.contexts import phase
from .._base.optimizers import is_stock
from .._base.scalars import Scalar, at_least, is_one, nonfinite, over, where
from .._base.tensors import is_dtensor
from .._base.warnings import Warner
from .._ranks.reducer import Reducer
from .._weights.slot import gradient_versions, separate_gradients, widen_gradients, widening_on_arrival
from .._weights.weights import Weights
from .bystanders import Bystanders
from .scaled import Meter, ScaledGradients
from .update import Update
from .window import Window

_NOTHING = nullcontext()
_BACKWARD_OPTIONS = ("gradient", "retain_graph", "create_graph", "inputs")


class Accumulator:
    """Builds up the gradients of a window, on every rank alike."""

    def __init__(self, weights: Weights, reducer: Reducer, device: torch.device, warner: Warner) -> None:
        self.weights, self.reducer, self._warner = weights, reducer, warner
        self.window = Window(device)
        self.bystanders = Bystanders(weights, warner)
        self.call = -1
        """The number of the current call, for the report."""
        self._in_graph = False
        self._filled = 0  # How many slots had a gradient after the window's last backward pass.
        self._last_look: tuple[object, object] | None = None
        self._failed = False

    def check_intact(self) -> None:
        if self._failed:
            raise RuntimeError(
                "A backward pass failed halfway, so the open window holds a part of its gradients. Call reset() "
                "to drop the window, on every rank."
            )

    def check_call(self, weighted: bool, reduction: str | None, options: Mapping[str, object]) -> None:
        self.check_intact()
        for name in options:
            if name not in _BACKWARD_OPTIONS:
                raise TypeError(f"apply() has no argument {name!r}. backward() takes {', '.join(_BACKWARD_OPTIONS)}.")
        if weighted and reduction == "sum":
            raise ValueError("weight makes a weighted mean, but reduction='sum'. Drop one of the two.")
        if self.window.count and weighted != self.window.weighted:
            raise ValueError(
                f"weight is {'given' if weighted else 'missing'} here, unlike in this window's earlier calls. "
                "Pass it in every call of a window, or in none."
            )

    def open(self, *, mean: bool, steps: int, scale: Scalar, weighted: bool) -> None:
        if weighted and self.reducer.ranks.has_unseen_ranks():
            self._warner.once(
                "unwrapped",
                "weight is summed on this rank alone, because the model given to the updater is not wrapped. "
                "If the ranks train one model, pass the DDP or FSDP2 model.",
            )
        # Each loss is divided by the window's length, as in a plain loop, so both overflow alike. Half weights
        # divide at the end instead, since the quotient would be rounded to half precision.
        unit = steps if mean and not self.weights.halves else 1
        self.window.start(mean=mean, unit=unit, scale=scale, weighted=weighted)
        self._in_graph = False

    def add(
        self,
        loss: Tensor,
        weight: Scalar | None,
        options: Mapping[str, Any],
        meter: Meter,
        *,
        ends: bool,
        reads_half: bool,
    ) -> None:
        """Run one backward pass into the window, which `ends` with it or not.

        If the step `reads_half` gradients as they are, they need a float32 sum only where there are several.
        """
        window, halves = self.window, self.weights.halves
        if weight is not None:
            self._weigh(weight, meter, agree=self.reducer.will_reduce())
        share, widens = window.share(weight), bool(halves) and not (reads_half and ends and not window.count)
        for slot in () if widens else halves:
            slot.spare = None
        before = gradient_versions(self.weights.slots)
        self._warn_if_gradients_came_or_went(len(before))
        try:
            with (
                phase("backward"),
                self.reducer.backward_pass(),
                _NOTHING if self.bystanders.looked else self.bystanders.look(),
                widening_on_arrival(halves) if widens and reads_half and self._owns_gradients() else _NOTHING,
            ):
                window.backward(loss, share, options)
        except BaseException:
            if self.reducer.ranks.many or before != gradient_versions(self.weights.slots):
                self._failed = True
                if not window.count:  # Nothing else is lost, so the micro-batch can simply be repeated.
                    self.reset()
            raise
        self._in_graph |= bool(options.get("create_graph"))
        if widens:
            with phase("masters"):
                widen_gradients(halves, at_once=not reads_half)
        self._count(loss, share)
        self._last_look = None if ends else self._look_for_a_step()

    def adopt(self, loss: Tensor) -> None:
        """Make a window of the gradients that someone else's backward passes have left."""
        if self.reducer.ranks.has_unseen_ranks():
            self._warner.once(
                "ranks disagree",
                "This job has several ranks, but the model is not wrapped and there is no pipeline_group, so each rank "
                "clips and skips on its own. Pass the DDP or FSDP2 model, or the stages' group as pipeline_group.",
            )
        self.open(mean=False, steps=1, scale=1.0, weighted=False)
        self._count(loss, 1.0)

    def collect(self, meter: Meter, order: float, *, measured: bool, pool_loss: bool) -> Update:
        """Close the window, and take the gradients' norm if it is to be `measured`."""
        window, ranks = self.window, self.reducer.ranks
        if self.reducer.owes_average():
            with phase("reduce"):
                if window.weighted:
                    self._weigh(window.peak, meter, agree=True)
                self.reducer.average(self.weights)
        with phase("norm"):
            grads = ScaledGradients(self.weights.slots, meter)
            norm = grads.local_norm(order) if measured else 0.0
            norm, (shares, losses), (culprit,) = ranks.pool(norm, order, window.totals(), [self._culprit(grads)])
            loss, divisor, empty = window.close(shares, losses, pool_loss)
            norm, losses = ranks.join_stages(over(norm, divisor), order, losses)
            if self._in_graph:
                grads.multiply_in_graph(1 / divisor)
            else:
                grads.divisor = meter.to_scalar(divisor)
        kept = meter.to_scalar(norm) if measured else None
        update = Update(grads, loss, losses, window.scale, order, first_norm=kept, norm=kept, history=window.history)
        update.culprit = culprit
        update.empty = meter.to_scalar(empty)  # type: ignore[assignment]
        update.skip_if(update.empty)
        return update

    def prepare(self, steps: int) -> None:
        """Tell the reducer whether the next micro-batch will end a window of this length."""
        self.reducer.prepare(self.window.count + 1 >= steps, bool(self.weights.halves))

    def reset(self) -> None:
        self.weights.drop_gradients()
        self.reducer.reset(self._failed)
        self.window.count, self._filled, self._last_look, self._failed = 0, 0, None, False

    def _owns_gradients(self) -> bool:
        """Whether no hook on the backward pass, such as DDP's or Horovod's, will look for a gradient in `.grad`."""
        shared = self.reducer.will_reduce() or self.reducer.ranks.has_unseen_ranks()
        return not shared and any(map(is_stock, self.weights.optimizers))

    def _count(self, loss: Tensor, share: Scalar) -> None:
        self.window.add(loss, share, self.call)
        self.reducer.after_backward(bool(self.weights.halves))
        self._filled = separate_gradients(self.weights.slots)

    def _weigh(self, weight: Scalar, meter: Meter, agree: bool) -> None:
        """Choose the unit of the weights. Ranks must `agree` on it before they mix their gradients."""
        window = self.window
        # A change of unit that the host cannot see would cost a pass over the gradients for each micro-batch.
        keeps_unit = isinstance(weight, Tensor) and not self.weights.expects_float16
        peak = where(window.peak > 0, window.peak, weight) if keeps_unit else at_least(weight, window.peak)
        factor = window.raise_peak(self.reducer.ranks.largest(peak) if agree else peak)
        if window.count and not is_one(factor) and (agree or not keeps_unit):
            grads = ScaledGradients(self.weights.slots, meter)
            (grads.multiply_in_graph if self._in_graph else grads.multiply)(factor)

    def _culprit(self, grads: ScaledGradients) -> Scalar:
        """Of the tensors that are not finite on this rank, the last position in the model. Only shards need this."""
        last: Scalar = -1
        if self.reducer.ranks.many and any(is_dtensor(slot.weight) for slot in grads.slots):
            self.weights.name_slots()
            for slots, norms in grads.norms:
                positions = torch.tensor([slot.position for slot in slots], device="cpu")
                bad = where(nonfinite(norms[: len(slots)]), positions.to(norms.device, non_blocking=True), -1)
                last = at_least(bad.max().to(grads.meter.device), last)  # type: ignore[union-attr]
        return last

    def _look_for_a_step(self) -> tuple[object, object]:
        """Two values that both change when an optimizer with state steps."""
        held = next((slot.held for slot in self.weights.slots if slot.grad is not None), None)
        states = [getattr(each, "state", {}).get(held, {}) for each in self.weights.optimizers]
        tensors = [each for state in states if isinstance(state, dict) for each in state.values()]
        return getattr(held, "_version", None), [each._version for each in tensors if isinstance(each, Tensor)]

    def _stepped_meanwhile(self) -> bool:
        return self._last_look is not None and all(map(ne, self._last_look, self._look_for_a_step()))

    def _warn_if_gradients_came_or_went(self, filled: int) -> None:
        if filled and not self.window.count:
            self._warner.once(
                "foreign",
                "The parameters already have gradients from elsewhere, which will be part of this update, and be "
                "divided with it. Remove any loss.backward() before apply(). If another loss runs through this model, "
                "as in a GAN, give its apply() or backward() inputs= with that loss's own parameters, or call "
                "reset() first.",
            )
        elif filled >= self._filled and self._stepped_meanwhile():
            self._warner.once(
                "stepped",
                "The optimizer has stepped inside an open window, on gradients that are not yet unscaled, averaged or "
                "clipped. Remove optimizer.step() from the loop: apply() steps it.",
            )
        elif filled < self._filled:
            self._warner.once(
                "dropped",
                "The gradients of this window's earlier micro-batches are gone. Remove zero_grad() from the loop: "
                "the updater clears them after each update.",
            )
