"""The updaters for torch_xla, where a call records a graph and runs it once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._base.optimizers import is_torchs_own
from ._base.scalars import SCALAR_MAKERS, Scalar, as_tensor, wide_dtype
from ._base.snapshot import reachable
from ._base.tensors import local, map_tensors
from ._base.verdict import FetchedVerdict, Verdict
from ._followers.ahead import can_step_ahead, step_ahead
from ._followers.followers import Pending
from ._followers.xla import KeptOnXla, mark_final
from ._gradients.norms import Norms, measure_each
from ._gradients.scaled import ScaledGradients
from ._gradients.transforming import need_gradients
from ._gradients.update import Update
from ._gradients.window import unread_weight
from ._health.watch import Watch
from ._kernels.loader import Found
from ._ranks.reducer import Reducer
from ._ranks.xla import XlaRanks, XlaReducer
from ._step.stepper import Stepper
from ._step.undoing import UndoingStepper, has_hooks, undone_if
from .devices import cut_xla_graph, import_xla
from .result import Details, StepResult
from .updater import Stepped, Updater, UpdaterWithScaler

# As data, a number is not compiled into the graph, so a new value costs no compilation.
SCALAR_MAKERS["xla"] = lambda value, device, dtype: torch.tensor([value], dtype=dtype).to(device)[0]


@dataclass(eq=False, repr=False)
class UpdaterXla(Updater):
    """An `Updater` that executes one graph per call, whether or not the update is skipped.

    Reading the skip flag would cut the graph in two. So the step is always recorded, and then taken back
    with `torch.where`; what the optimizer counts in Python is taken back an update later.
    """

    _defers: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.state_bits == 8:
            raise ValueError("state_bits=8 works on raw memory, which XLA does not show. Use state_bits=32.")
        super().__post_init__()
        if self.scaler is not None:
            self.scaler.keep_on(self._device)

    def state_dict(self) -> dict[str, Any]:
        # An XLA tensor would need torch_xla wherever the file is opened.
        return map_tensors(lambda tensor: tensor.cpu() if _on_xla(tensor) else tensor, super().state_dict())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True, *, num_updates: int | None = None) -> None:
        super().load_state_dict(state, strict, num_updates=num_updates)
        for optimizer in (each for each in reachable(self._optimizers) if isinstance(each, Optimizer)):
            for held, entry in optimizer.state.items():
                for tensor in (each for each in reachable(entry) if isinstance(each, Tensor)):
                    _shard_like(tensor, held)

    def _to_scalar(self, value: Scalar) -> Scalar:
        return value

    def _measure(self, tensors: list[Tensor], order: float) -> Norms:
        return measure_each(tensors, order)

    def _check_weight(self, weight: Scalar) -> Scalar:
        return as_tensor(unread_weight(weight, self._device), self._device, wide_dtype(self._device))

    def _find_reducer(self) -> Reducer:
        reducer = super()._find_reducer()
        return reducer if reducer.ranks.many else XlaReducer(XlaRanks(self._device))

    def _find_kernels(self) -> Found:
        return Found(None, "XLA compiles the step itself")

    def _stepper(self, optimizer: Optimizer) -> Stepper:
        return UndoingStepper(optimizer, self._weights.of(optimizer), self._followers.undo)

    def _steps_ahead(self) -> bool:
        """The user's code may look at the count or the rate, and must not run on a guess."""
        ours = not (need_gradients(self.transforms) or callable(self.clip_fn) or self.clip_params_fn)
        return (
            ours
            and all(is_torchs_own(each) and not has_hooks(each) for each in self._optimizers)
            and not self._inspector.is_due(self.watch_every)
            and can_step_ahead(self._followers, self.scheduler)
        )

    def _step(self, update: Update, given: Stepper | None, watch: Watch | None) -> Stepped:
        _own_gradients(update.grads)  # With or without a guess, so that both record the same graph.
        take, flags = partial(super()._step, update, given, watch), (update.skip, update.nonfinite)
        if self._followers.pending is None:
            return take()

        def step() -> Stepped:
            update.skip, update.nonfinite = flags
            return take()

        changed = [self._optimizers, update.grads.values()]
        return step_ahead(step, changed, self._followers, self.scheduler, self.scaler)

    def _collect(self, pool_loss: bool = False) -> Update:
        if isinstance(ranks := self._reducer.ranks, XlaRanks):
            ranks.match_users_layout()
        return super()._collect(pool_loss)

    def _foresee_steps(self) -> list[str]:
        return [UndoingStepper.name] * len(self._optimizers)

    def _merge_model_writes(self, keep_edits: bool = False) -> None:
        for slot in self._weights.masters:
            # After a load on the host, because a merge inside the update's graph changes how that graph rounds.
            slot.merge_model_write(keep_edits, Tensor.cpu if slot.loaded else local)

    def _hand_over(self, verdict: Verdict, pending: Pending) -> None:
        """The scale and the EMA move inside the graph. If they waited, the graph after a skip would be a new one."""
        if self.scaler is not None:
            self.scaler.follow(verdict)
        ema, pending.ema = pending.ema, None
        if ema is not None and verdict.skipped is not True:
            with undone_if(verdict.skipped, [*ema.ema.state_dict(keep_vars=True).values()], self._followers.undo):
                ema.take({})
        pending.verdict = FetchedVerdict(verdict, lambda tensor: KeptOnXla(mark_final(tensor)))
        self._followers.pending = pending

    def _result(
        self, loss: Tensor, scale: Scalar, *at_update: Tensor | None, details: Details | None = None
    ) -> StepResult:
        return mark_final(super()._result(loss, scale, *at_update, details=details))

    def _defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._deferred.add(fn, KeptOnXla(args))  # It runs after the next call, and sees the model as that left it.

    def _begin_call(self) -> None:
        """Deferred calls wait for the end of the call, when the device has its next graph to work on."""

    def _end_call(self) -> None:
        xla = import_xla()
        if self._monitor.stuck is not None:  # The error that is about to be raised looks at the weights.
            xla._XLAC._set_allow_execution(True)
        if xla._XLAC._get_allow_execution():
            self._cut_graph()
            self._deferred.run()
        else:  # Inside `torch_xla.compile(full_graph=True)`, which launches the graph when its function returns.
            xla.core.xla_model.add_step_closure(self._deferred.run, (self._deferred.added,))

    def _cut_graph(self) -> None:
        cut_xla_graph()


@dataclass(eq=False, repr=False)
class UpdaterXlaWithScaler(UpdaterXla, UpdaterWithScaler):
    """An `UpdaterXla` that scales the loss."""


def _own_gradients(grads: ScaledGradients) -> None:
    """Autograd hands out views, and a write through a view cannot be taken out of the graph. The copies are free."""
    grads.widen()
    for slot in grads.slots:
        if (grad := slot.grad) is not None and not grad.requires_grad:
            slot.grad = grad.clone()
    grads.regroup(grads.slots)


def _on_xla(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def _shard_like(tensor: Tensor, parameter: object) -> None:
    """Under SPMD, split a tensor that came from the host as its parameter is split."""
    if isinstance(parameter, Tensor) and _on_xla(parameter) and _on_xla(tensor) and tensor.shape == parameter.shape:
        native = import_xla()._XLAC
        if "devices=" in native._get_xla_sharding_spec(parameter):
            native._xla_mark_sharding(tensor, native._get_xla_op_sharding(parameter))
