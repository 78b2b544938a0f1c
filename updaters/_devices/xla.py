"""torch_xla, where a call records a graph and runs it once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from .._base.outcome import FetchedOutcome, Later, Outcome
from .._base.scalars import Scalar, as_tensor, wide_dtype
from .._base.snapshot import reachable
from .._base.tensors import map_tensors
from .._gradients.update import Update
from .._health.replicas import ReplicaCheck
from .._kernels.loader import KernelLookup
from .._post_step.deferred import KeptOnDevice
from .._post_step.post_step import PostStep
from .._ranks.reducer import Reducer
from .._step.plan import StepOptions
from .._step.planner import Planner
from .._step.stepper import Stepper
from .._weights.batchnorm import RunningStats
from ..result import StepResult
from ..scaler import LossScaler
from .eager import Call, Device
from .xla_replicas import XlaRanks, XlaReducer
from .xla_runtime import cut_xla_graph, import_xla
from .xla_step import UndoingStepper, undone_if

T = TypeVar("T")

_FINAL = "_updaters_final"


class XlaDevice(Device):
    """To read the skip flag would cut the graph in two. So the step is always recorded, and then taken back."""

    runs_ahead = True

    def check_fields(self, fields: Mapping[str, Any]) -> None:
        if fields["state_bits"] == 8:
            raise ValueError("state_bits=8 works on raw memory, which XLA does not show. Use state_bits=32.")
        if fields["shard_state"]:
            raise ValueError("shard_state does not run on XLA, where SPMD shards the state. Leave it out.")
        if fields["process_group"] is not None:
            raise ValueError("On XLA the updater averages over the replicas by itself. Leave process_group out.")

    def reducer(self, found: Reducer) -> Reducer:
        return found if found.ranks.many else XlaReducer(XlaRanks(self._device))

    def start(self, replicas: ReplicaCheck) -> None:
        """The replicas are compared only now, since in an update that would be another graph."""
        if isinstance(replicas.reducer, XlaReducer) and replicas.reducer.ranks.many:
            cut_xla_graph()
            checksums = replicas.gather()
            cut_xla_graph()
            replicas.compare(*checksums)

    def adopt(self, scaler: LossScaler) -> None:
        scaler.keep_on(self._device)

    def kernels(self, required: bool) -> KernelLookup:
        return KernelLookup(None, "XLA compiles the step itself")

    def begin_call(self, post_step: PostStep) -> None:
        """Deferred calls wait for the end of the call, when the device has its next graph to work on."""

    def sample_weight(self, weight: Scalar) -> Scalar:
        return as_tensor(weight, self._device, wide_dtype(self._device))

    def launch(self) -> None:
        """Without this, the forward and backward passes would run for the value that is read, and then again."""
        cut_xla_graph()

    def steppers(self, planner: Planner, options: StepOptions, update: Update) -> list[Stepper]:
        return [UndoingStepper(each, planner.parameters, update) for each in planner.parameters.optimizers]

    def step_names(self, planner: Planner, options: StepOptions) -> tuple[str, ...]:
        return (UndoingStepper.name,) * len(planner.parameters.optimizers)

    def unless_skipped(self, update: Update, work: Callable[[], None], changed: object) -> None:
        with undone_if(update.skip, changed, update.undo):
            work()

    def _fetch(self, outcome: Outcome, scaler: LossScaler | None) -> Later[Outcome]:
        """The scale moves inside the graph. If it waited, the graph after a skip would be a new one."""
        if scaler is not None:
            scaler.follow(outcome)
        return FetchedOutcome(outcome, lambda tensor: _KeptOnXla(_mark_final(tensor)))

    def end_call(self, post_step: PostStep, result: StepResult | None) -> None:
        """Launch the call's one graph."""
        xla, deferred = import_xla(), post_step.deferred
        _mark_final(result)
        if post_step.monitor.stuck is not None:  # The error that is about to be raised looks at the weights.
            xla._XLAC._set_allow_execution(True)
        # Inside `torch_xla.compile(full_graph=True)`, the graph is launched when the function returns.
        if launches := xla._XLAC._get_allow_execution():
            cut_xla_graph()
        after_launch = _at_once if launches else xla.core.xla_model.add_step_closure
        if post_step.keeps_schedulers_waiting:
            after_launch(post_step.settle, ())
        after_launch(deferred.run, (deferred.added,))

    def deferred(self, fn: Callable[..., object], args: tuple[object, ...], stats: RunningStats) -> Call:
        return fn, _KeptOnXla(args)  # It runs after the next call, and sees the model as that left it.

    def random_state(self) -> dict[str, Any]:
        if self._device.type != "xla":
            return super().random_state()
        return {"xla": import_xla().core.xla_model.get_rng_state(str(self._device))}

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        if self._device.type != "xla":
            super().set_random_state(state)
        elif "xla" in state:
            import_xla().core.xla_model.set_rng_state(state["xla"], str(self._device))

    def after_load(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in (each for each in reachable(optimizers) if isinstance(each, Optimizer)):
            for param, entry in optimizer.state.items():
                for tensor in (each for each in reachable(entry) if isinstance(each, Tensor)):
                    _shard_like(tensor, param)


class _KeptOnXla(KeptOnDevice[T]):
    """A copy would be one more output of the next graph, and so cost a compilation. The buffer is kept instead."""

    def get(self) -> T:
        if not import_xla()._XLAC._get_allow_execution():
            map_tensors(_check_computed, self._value)
        return super().get()

    @staticmethod
    def _keep(tensor: Tensor) -> Tensor:
        if hasattr(tensor, _FINAL):
            return tensor
        native, copy = import_xla()._XLAC, tensor.detach().clone()
        if not _on_xla(tensor) or native._check_tensor_need_materialization([copy])[0]:
            return copy
        for alias in native._get_tensors_xla_device_data_node([copy])[1]:
            if (alias.dtype, alias.shape) == (copy.dtype, copy.shape):
                # XLA writes in place only for a buffer's owner, which is the last tensor to have started using it.
                # This use makes `alias` the owner, so a later write to `tensor` goes to a new buffer.
                alias.clone()
                return alias
        return copy


def _check_computed(tensor: Tensor) -> None:
    if _on_xla(tensor) and import_xla()._XLAC._check_tensor_need_materialization([tensor])[0]:
        raise RuntimeError(
            "Inside torch_xla.compile(full_graph=True), nobody knows yet whether this update will be skipped. Use "
            "num_updates, the scheduler and the optimizer before apply(), inside after_step, or outside the function."
        )


def _at_once(fn: Callable[..., object], args: tuple[object, ...]) -> None:
    fn(*args)


def _mark_final(value: T) -> T:
    """Note that nothing will write to these tensors, so that they need no copy."""
    map_tensors(lambda tensor: setattr(tensor, _FINAL, True), value)
    return value


def _on_xla(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def _shard_like(tensor: Tensor, parameter: object) -> None:
    """Under SPMD, split a tensor that came from the host as its parameter is split."""
    if isinstance(parameter, Tensor) and _on_xla(parameter) and _on_xla(tensor) and tensor.shape == parameter.shape:
        native = import_xla()._XLAC
        if "devices=" in native._get_xla_sharding_spec(parameter):
            native._xla_mark_sharding(tensor, native._get_xla_op_sharding(parameter))
