"""The updaters for torch_xla, where a call records a graph and runs it once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._base.optimizers import is_torchs_own
from ._base.outcome import FetchedOutcome, Outcome
from ._base.scalars import SCALAR_MAKERS, Scalar, as_tensor, wide_dtype
from ._base.snapshot import reachable
from ._base.tensors import map_tensors
from ._gradients.scaled import ScaledGradients
from ._gradients.transforming import need_gradients
from ._gradients.update import Update
from ._health.watch import Watch
from ._kernels.loader import KernelLookup
from ._post_step.ema import EmaStep
from ._post_step.post_step import Pending
from ._ranks.reducer import Reducer
from ._step.stepper import Stepper
from ._xla.ahead import can_step_ahead, step_ahead
from ._xla.kept import KeptOnXla, mark_final
from ._xla.replicas import XlaRanks, XlaReducer
from ._xla.undoing import UndoingStepper, has_hooks, undone_if
from .devices import cut_xla_graph, import_xla
from .result import StepResult
from .updater import Updater, UpdaterWithScaler

# As data, a number is not compiled into the graph, so a new value costs no compilation.
SCALAR_MAKERS["xla"] = lambda value, device, dtype: torch.tensor([value], dtype=dtype).to(device)[0]


@dataclass(eq=False, repr=False)
class UpdaterXla(Updater):
    """An `Updater` that executes one graph per call, whether or not the update is skipped.

    Reading the skip flag would cut the graph in two. So the step is always recorded, and then taken back
    with `torch.where`; what the optimizer counts in Python is taken back an update later.
    """

    _runs_ahead: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.state_bits == 8:
            raise ValueError("state_bits=8 works on raw memory, which XLA does not show. Use state_bits=32.")
        if self.shard_state:
            raise ValueError("shard_state does not run on XLA, where SPMD shards the state. Leave it out.")
        if self.process_group is not None:
            raise ValueError("On XLA the updater averages over the replicas by itself. Leave process_group out.")
        super().__post_init__()
        if isinstance(self._reducer, XlaReducer) and self._ranks.many:  # In an update it would be another graph.
            cut_xla_graph()
            checksums = self._replicas.gather(on_host=True)
            cut_xla_graph()
            self._replicas.warn(*checksums)
        if self.scaler is not None:
            self.scaler.keep_on(self._device)

    def state_dict(self) -> dict[str, Any]:
        # An XLA tensor would need torch_xla wherever the file is opened.
        return map_tensors(lambda tensor: tensor.cpu() if _on_xla(tensor) else tensor, super().state_dict())

    @contextmanager
    def _loading(self) -> Iterator[None]:
        with super()._loading():
            yield
        for optimizer in (each for each in reachable(self._optimizers) if isinstance(each, Optimizer)):
            for param, entry in optimizer.state.items():
                for tensor in (each for each in reachable(entry) if isinstance(each, Tensor)):
                    _shard_like(tensor, param)

    @property
    def step_names(self) -> tuple[str, ...]:
        return (UndoingStepper.name,) * len(self._optimizers)

    def _begin_call(self) -> None:
        """Deferred calls wait for the end of the call, when the device has its next graph to work on."""

    def _backward(self, loss: Tensor, weight: Scalar | None, options: dict[str, Any], ends_window: bool) -> None:
        weight = None if weight is None else as_tensor(weight, self._device, wide_dtype(self._device))
        super()._backward(loss, weight, options, ends_window)

    def _evaluate(self, closure: Callable[[], Tensor]) -> Update:
        update = super()._evaluate(closure)
        cut_xla_graph()  # The optimizer is about to read it.
        return update

    def _finish_previous_update(self) -> None:
        """`_step` does that later, unless the user's code would run before then, and might look at the count."""
        users_code = need_gradients(self.transforms) or callable(self.clip_fn) or self.clip_params_fn is not None
        users_code = users_code or any(not is_torchs_own(each) or has_hooks(each) for each in self._optimizers)
        users_code = users_code or self._averages.needs_count
        if users_code or self._inspector.is_due(self.watch_every) or not can_step_ahead(self._post_step):
            super()._finish_previous_update()

    def _choose_steppers(self, ema: EmaStep | None) -> list[Stepper]:
        return [UndoingStepper(each, self._parameters, self._post_step) for each in self._optimizers]

    def _step(self, update: Update, steppers: list[Stepper], watch: Watch | None) -> None:
        _own_gradients(update.grads)  # With or without a guess, so that both record the same graph.
        if isinstance(update.skip, Tensor) and any(type(x) is UndoingStepper and not x.can_skip for x in steppers):
            cut_xla_graph()  # Or the forward and backward passes would run for the flag, and again for the step.
        step = partial(super()._step, update, steppers, watch)
        if self._post_step.pending is None:
            step()
        else:
            step_ahead(step, [self._optimizers, update.grads.values()], self._post_step)

    def _queue_post_step(self, outcome: Outcome, pending: Pending) -> None:
        """The scale and the EMA move inside the graph. If they waited, the graph after a skip would be a new one."""
        if self.scaler is not None:
            self.scaler.follow(outcome)
        ema, pending.ema = pending.ema, None
        if ema is not None and outcome.skipped is not True:
            with undone_if(outcome.skipped, [*ema.ema.state_dict(keep_vars=True).values()], self._post_step):
                ema.take(self.num_updates + 1)
        pending.outcome = FetchedOutcome(outcome, lambda tensor: KeptOnXla(mark_final(tensor)))
        self._post_step.pending = pending

    def _end_call(self, result: StepResult | None) -> None:
        """Launch the call's one graph."""
        xla = import_xla()
        mark_final(result)
        if self._monitor.stuck is not None:  # The error that is about to be raised looks at the weights.
            xla._XLAC._set_allow_execution(True)
        if xla._XLAC._get_allow_execution():
            cut_xla_graph()
            self._deferred.run()
        else:  # Inside `torch_xla.compile(full_graph=True)`, which launches the graph when its function returns.
            xla.core.xla_model.add_step_closure(self._deferred.run, (self._deferred.added,))

    def _defer(self, fn: Callable[..., object], args: tuple[object, ...]) -> None:
        self._deferred.add(fn, KeptOnXla(args))  # It runs after the next call, and sees the model as that left it.

    def _find_reducer(self) -> Reducer:
        reducer = super()._find_reducer()
        return reducer if reducer.ranks.many else XlaReducer(XlaRanks(self._device))

    def _find_kernels(self) -> KernelLookup:
        return KernelLookup(None, "XLA compiles the step itself")


@dataclass(eq=False, repr=False)
class UpdaterXlaWithScaler(UpdaterXla, UpdaterWithScaler):
    """An `UpdaterXla` that scales the loss."""


def _own_gradients(grads: ScaledGradients) -> None:
    """Autograd hands out views, and a write through a view cannot be taken out of the graph. The copies are free."""
    grads.widen()
    for storage in grads.storages:
        if (grad := storage.grad) is not None and not grad.requires_grad:
            storage.grad = grad.clone()
    grads.regroup(grads.storages)


def _on_xla(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def _shard_like(tensor: Tensor, parameter: object) -> None:
    """Under SPMD, split a tensor that came from the host as its parameter is split."""
    if isinstance(parameter, Tensor) and _on_xla(parameter) and _on_xla(tensor) and tensor.shape == parameter.shape:
        native = import_xla()._XLAC
        if "devices=" in native._get_xla_sharding_spec(parameter):
            native._xla_mark_sharding(tensor, native._get_xla_op_sharding(parameter))
