"""From losses to one update's gradients: backward, accumulate, reduce, measure."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._base.contexts import phase
from .._base.optimizers import State
from .._base.parts import ByName, Commit, Load
from .._base.saved import check_like, read_all
from .._base.scalars import Scalar, as_tensor, at_least, is_one, nonfinite, over, where
from .._base.tensors import copy_for, is_dtensor
from .._devices.traits import traits
from .._ranks.reducer import Reducer, Scattered
from .._rules import rule_of
from .._weights.parameters import Parameters
from .backend import Backend
from .first_pass import FirstPass
from .ownership import StrayGradients, WindowGradients, refuse_unfinished
from .scaled import ScaledGradients
from .sums import Versions, gradient_versions, own_gradients, separate_gradients, widen_gradients, widening_on_arrival
from .update import Update
from .window import Window

_NOTHING = nullcontext()
_BACKWARD_OPTIONS = ("gradient", "retain_graph", "create_graph", "inputs")


class Accumulator:
    """Builds up the gradients of a window, on every rank alike. It keeps the reducer ready for the next micro-batch."""

    def __init__(self, parameters: Parameters, reducer: Reducer, device: torch.device) -> None:
        self.parameters, self.reducer = parameters, reducer
        self.window = Window(device)
        self.first_pass = FirstPass(parameters)
        self._gradients, self._strays = WindowGradients(parameters, reducer.moves_gradients), StrayGradients()
        self.call = -1
        """The number of the current call, for the report."""
        self.in_graph = False
        """Whether the window's gradients are differentiable."""
        self._device, self._steps, self._has_loss = device, 1, True
        self._versions: Versions = []  # Those of the gradients, before this call.
        self._failed = False
        self._widened = False  # Whether the window's half gradients have moved to float32 sums.

    def set_steps(self, steps: int) -> None:
        """Take the number of micro-batches in a window."""
        self._steps = steps
        self._prepare_reducer()

    def ends_window(self, accumulate: bool | None = None) -> bool:
        """Whether the next micro-batch does."""
        return self.window.count + 1 >= self._steps if accumulate is None else not accumulate

    def check_closed(self, action: str) -> None:
        if self.window.count:
            raise RuntimeError(f"{action} cannot join an open window. Call flush() or reset() first.")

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

    def check_gradients(self) -> None:
        """Refuse what the user's loop has done to `.grad` since the last micro-batch."""
        self._versions = self._gradients.check(is_open=self.window.count > 0)

    def check_loss(self, loss: Tensor, multiplied: bool) -> None:
        if (strays := self.first_pass.check_loss(loss, multiplied)) is not None:
            self._strays.params = strays

    def open(self, reduction: str | None, scale: Scalar, weighted: bool) -> None:
        # Each loss is divided by the window's length, as in a plain loop, so both overflow alike. Half weights
        # divide at the end instead, since the quotient would be rounded to half precision. So does a custom loss,
        # which may ignore its incoming gradient unless that carries a scale.
        mean = reduction == "mean" if reduction else weighted or self._steps > 1
        at_the_end = self.parameters.halves or (self.first_pass.has_custom_loss and is_one(scale))
        unit = self._steps if mean and not at_the_end else 1
        self.window.start(mean=mean, unit=unit, scale=scale, weighted=weighted)
        self.in_graph, self._has_loss, self._widened = False, True, True
        self.parameters.start_window()

    def add(
        self, loss: Tensor, weight: Scalar | None, options: Mapping[str, Any], backend: Backend, ends: bool
    ) -> None:
        """Run one backward pass into the window, which `ends` with it or not."""
        window, halves = self.window, self.parameters.halves
        self.reducer.before_backward(loss, ends)
        if weight is not None:
            self._rescale_for(weight, backend, agree=self.reducer.will_reduce())
        # Half gradients need a float32 sum only where there are several.
        widens = bool(halves) and bool(window.count or not ends or options.get("create_graph"))
        self._widened = widens
        on_arrival = widens and self._reads_half_grads(backend) and self._owns_gradients()
        factor = window.relative_weight(weight)
        before = gradient_versions(self.parameters.grad_owners) if window.weighted else self._versions
        unfinished = bool(self._strays.params) and (window.mean or not is_one(window.scale))
        strays = gradient_versions(self._strays.params) if unfinished else []
        alone = window.weighted and self.reducer.ranks.has_unseen_ranks()
        try:
            with (
                phase("backward"),
                _NOTHING if self.first_pass.done else self.first_pass.around_backward(),
                self.reducer.backward_pass(),
                self.first_pass.around_weighted_backward() if alone else _NOTHING,
                widening_on_arrival(halves, backend.bucket) if on_arrival else _NOTHING,
            ):
                window.backward(loss, factor, options)
        except BaseException:
            if self.reducer.ranks.many or before != gradient_versions(self.parameters.grad_owners):
                self._failed = True
                if not window.count:  # Nothing else is lost, so the micro-batch can simply be repeated.
                    self.reset()
            raise
        self.in_graph |= bool(options.get("create_graph"))
        if widens:
            with phase("masters"):
                widen_gradients(halves, backend.bucket)
        self._count(loss, factor)
        if unfinished:
            self._strays.note_backward(strays)
        if not ends:
            owners, grads = separate_gradients(self.parameters.storages)
            old = {identity for identity, _ in before}
            new = [x for x, grad in zip(owners, grads, strict=True) if id(grad) not in old and x.grad_owner is x.param]
            del grads
            own_gradients(new, backend)
            self._gradients.leave()
            self._prepare_reducer()

    def adopt(self, loss: Tensor | None) -> None:
        """Make a window of the gradients that someone else's backward passes have left."""
        for optimizer in self.parameters.optimizers:
            refuse_unfinished(optimizer)
        self.call += 1
        self.parameters.refresh()
        self.open("sum", 1.0, weighted=False)
        self._has_loss = loss is not None
        self._count(as_tensor(0.0, self._device, torch.float32) if loss is None else loss, 1.0)

    def reduce(self, backend: Backend) -> Scattered:
        """Average over the ranks what no wrapper has averaged in the backward pass."""
        self._gradients.release()
        self.reducer.before_update()
        if self.reducer.owes_average(self.parameters):
            with phase("reduce"):
                if not self.reducer.averages_half:
                    widen_gradients(self.parameters.halves, backend.bucket)
                separate_gradients(self.parameters.storages)
                if self.window.weighted:
                    self._rescale_for(self.window.peak, backend, agree=True)
                self.reducer.average(self.parameters, self._widened)
        return self.reducer.deliver()

    def close(self, grads: ScaledGradients, order: float, measured: bool, checked: bool, pool_loss: bool) -> Update:
        """End the window. The gradients' norm is taken if it is to be `measured`, and `checked` for inf and NaN."""
        window, ranks, backend = self.window, self.reducer.ranks, grads.backend
        with phase("norm"):
            norm = grads.local_norm(order) if measured else 0.0
            norm, (weights, losses), (culprit,) = ranks.pool(norm, order, window.totals(norm), [self._culprit(grads)])
            loss, divisor, empty = window.close(weights, losses, pool_loss)
            parts = losses, weights if window.mean else 1.0, self._has_loss
            norm, losses = ranks.join_stages(over(norm, divisor), order, losses)
            if self._strays.params and is_one(divisor) and is_one(window.scale) and not window.weighted:
                self._strays.note_final()
            if self.in_graph:
                grads.multiply_in_graph(1 / divisor)
            else:
                grads.divisor = backend.to_scalar(divisor)
        update = Update(grads, loss, losses, window.scale, order, checked, window.history, parts, culprit=culprit)
        update.empty = backend.to_scalar(empty)  # type: ignore[assignment]
        update.skip_if(update.empty)
        if measured:
            update.set_norm(norm)
            update.first_norm = update.norm
        return update

    def reset(self, window: Window | None = None) -> None:
        """Drop the gradients and the window. A load brings a `window` of its own."""
        self.parameters.drop_gradients()
        self.reducer.reset(self._failed)
        self._gradients.release()
        self.window.count, self._failed = 0, False
        self.window = window or self.window
        self._prepare_reducer()

    @contextmanager
    def single_batches(self) -> Iterator[None]:
        """In this block, each micro-batch is a window."""
        steps = self._steps
        self.set_steps(1)
        try:
            yield
        finally:
            self.set_steps(steps)

    def state(self) -> State | None:
        """The open window. On several ranks there is none to save, since each rank has another."""
        if not self.window.count or self.reducer.ranks.many:
            return None
        grads = ByName({x.name: x.grad.detach() for x in self.parameters.storages if x.grad is not None})
        return {**self.window.state_dict(), "gradients": grads}

    def check(self, saved: State | None, load: Load) -> Commit:
        window, grads = Window(self._device), {}
        if saved is not None:
            if self.reducer.ranks.many:
                raise ValueError("it has an open window, which differs between ranks; call flush() before saving")
            window.load_state_dict(numbers := read_all({**saved, "gradients": None}))
            for key in ("scale", "peak", "weights"):  # Its losses and gradients may hold inf by design.
                load.inspect(f"{key} of the open window", numbers[key], never_negative=True)
            grads = self.parameters.matched(saved.get("gradients", {}), load)
        for storage, grad in grads.items():
            check_like(f"the gradient of {storage.name}", grad, storage.param, may_be_sparse=True)

        def commit() -> None:
            self.reset(window)
            for storage, grad in grads.items():
                storage.grad = copy_for(grad.read(storage.param), storage.stepped, storage.gradient_dtype)
            if window.count:
                self._gradients.leave()

        return commit

    def _prepare_reducer(self) -> None:
        self.reducer.prepare(self.ends_window(), bool(self.parameters.halves))

    def _reads_half_grads(self, backend: Backend) -> bool:
        """Whether the step reads half gradients as they are, so that their copies would set the peak."""
        return backend.kernels is not None or self.parameters.needs_kernels

    def _owns_gradients(self) -> bool:
        """Whether no hook on the backward pass, such as DDP's or Horovod's, will look for a gradient in `.grad`."""
        reduced = self.reducer.will_reduce() or self.reducer.ranks.has_unseen_ranks()
        return not reduced and any(map(rule_of, self.parameters.optimizers))

    def _count(self, loss: Tensor, weight: Scalar) -> None:
        self.window.add(loss, weight, self.call)
        self.reducer.after_backward(bool(self.parameters.halves))

    def _rescale_for(self, weight: Scalar, backend: Backend, agree: bool) -> None:
        """Choose the unit of the sample weights. Ranks must `agree` on it before they mix their gradients."""
        window = self.window
        # A change of unit that the host cannot see would cost a pass over the gradients for each micro-batch.
        keeps_unit = isinstance(weight, Tensor) and not self.first_pass.expects_float16
        peak = where(window.peak > 0, window.peak, weight) if keeps_unit else at_least(weight, window.peak)
        factor = window.raise_peak(self.reducer.ranks.largest(peak) if agree else peak)
        if window.count and not is_one(factor) and (agree or not keeps_unit):
            grads = ScaledGradients(self.parameters.storages, backend)
            (grads.multiply_in_graph if self.in_graph else grads.multiply)(factor)
            self.reducer.multiply(factor)

    def _culprit(self, grads: ScaledGradients) -> Scalar:
        """Of the tensors that are not finite on this rank, the last position in the model. Others may not have it."""
        last: Scalar = -1
        if grads.scattered.storages or (self.reducer.ranks.many and any(is_dtensor(x.param) for x in grads.storages)):
            self.parameters.name_storages(again=False)
            for storages, norms in grads.norms:
                pinned = traits(norms.device).pins_memory
                positions = torch.tensor([each.position for each in storages], device="cpu", pin_memory=pinned)
                bad = where(nonfinite(norms[: len(storages)]), positions.to(norms.device, non_blocking=True), -1)
                last = at_least(bad.max().to(grads.backend.device), last)  # type: ignore[union-attr]
        return last
