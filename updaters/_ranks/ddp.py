"""Steering DistributedDataParallel, so that it reduces once per window."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.optimizers import remove_hooks
from .._base.tensors import is_dtensor
from .._weights.parameters import Parameters
from .averaging import average_gradients, refuse_sparse_over_nccl
from .buckets import all_reduce_mean
from .outside import Outside
from .ranks import Ranks, mesh_groups
from .reducer import Reducer

_ARMED = "_updaters_armed"
REPLICATE_HOOKS = "_updaters_hooks"


def note_forward(wrapper: DistributedDataParallel, *_: object) -> None:
    # DDP decides in the forward pass whether the backward pass will reduce, and has no public record of it.
    # It stays armed until a backward pass runs, whatever later forward passes decide.
    if torch.is_grad_enabled():
        setattr(wrapper, _ARMED, wrapper.require_backward_grad_sync or getattr(wrapper, _ARMED, False))


def _disarm(wrapper: DistributedDataParallel) -> None:
    wrapper.reducer._reset_state()
    setattr(wrapper, _ARMED, False)


class _WithoutMemory(TorchDispatchMode):
    """DDP lists its buckets only along with zeros of their size, which would be one more copy of all gradients."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.empty(0, device="meta")


def _in_buckets(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The parameters that DDP reduces: those that were not frozen when it wrapped the model."""
    try:
        with _WithoutMemory():
            buckets = wrapper.reducer._get_zeros_like_grad_buckets()
        return [each for bucket in buckets for each in bucket.parameters()]
    except RuntimeError:  # With a sparse gradient DDP tells only how many. To average one twice does no harm.
        trained = [each for each in wrapper._module_parameters if each.requires_grad]
        return trained if len(trained) == wrapper._get_ddp_logging_data()["num_parameter_tensors"] else []


class DdpReducer(Reducer):
    """DDP reduces in a window's last backward pass. Where it did not, the gradients are averaged by hand."""

    group: "torch.distributed.ProcessGroup"

    def __init__(
        self, wrappers: list[DistributedDataParallel], replicated: list[nn.Module], device: torch.device
    ) -> None:
        """`replicated` are the modules whose wrappers are those of `replicate()`."""
        self.group = wrappers[0].process_group
        if len({tuple(torch.distributed.get_process_group_ranks(each.process_group)) for each in wrappers}) > 1:
            raise ValueError(
                "model holds DistributedDataParallel modules on different process groups. Give each its own "
                "optimizer and updater."
            )
        weights = [weight for module in (*wrappers, *replicated) for weight in module.parameters()]
        super().__init__(Ranks(mesh_groups(weights, [self.group]), device))
        self._wrappers, self._device = wrappers, device
        self._weights = [
            weight
            for wrapper in wrappers
            for name, weight in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        ]
        delayed = [weight for wrapper in wrappers for weight in wrapper._delay_all_reduce_params]
        self._covered = set(map(id, [*self._weights, *delayed]))
        ignored = [id(weight) for weight in weights if id(weight) not in self._covered and not is_dtensor(weight)]
        own = dict.fromkeys(ignored, torch.distributed.get_world_size(self.group))
        self._outside = Outside([*self._weights, *delayed], own, self.ranks, device)
        self.moves_gradients = any(wrapper.gradient_as_bucket_view for wrapper in wrappers)
        for wrapper in wrappers:
            refuse_sparse_over_nccl(self.group, wrapper, set(map(id, self._weights)))
        reduced = {id(weight) for wrapper in wrappers for weight in _in_buckets(wrapper)}
        self._frozen = [weight for weight in self._weights if id(weight) not in reduced]
        self._local = False  # Whether the window holds gradients that no reduction has reached.
        self._last = self._first = True
        self._muted = 0
        self._in_flight = False  # Whether a failed backward pass may have left all-reduces running.

    def is_replicated(self, weight: Tensor) -> bool:
        return id(weight) in self._covered or (weight.requires_grad and weight in self._outside)

    def start(self, parameters: Parameters, ema: nn.Module | None) -> None:
        self._outside.start(parameters)

    def check_backward(self, weighted: bool, ends: bool) -> None:
        configs = (wrapper._join_config for wrapper in self._wrappers)
        if self.ranks.many and any(each.enable and not each.throw_on_early_termination for each in configs):
            raise RuntimeError(
                "DDP's join() does not stand in for the updater's collectives, so the ranks would hang. Give "
                "every rank the same number of batches, and pass weight=0 for those that only fill up."
            )

    def adopt(self) -> None:
        self.check_backward(weighted=False, ends=True)
        for wrapper in self._wrappers:
            if not wrapper.require_forward_param_sync:  # The last forward pass was one that does not reduce.
                setattr(wrapper, _ARMED, False)

    def will_reduce(self) -> bool:
        return any(getattr(wrapper, _ARMED, True) for wrapper in self._wrappers)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        # Those all-reduces would write into the buckets that this pass fills. To wait for them any earlier would
        # hang a rank that failed alone, where its exception should end the job.
        if self._in_flight:
            self._in_flight = False
            torch.distributed.barrier(self.group)
        yield

    def after_backward(self, widened: bool) -> None:
        reduced = all(getattr(wrapper, _ARMED, False) for wrapper in self._wrappers)
        # DDP reduces what is in the model's `.grad`, which includes earlier passes unless they were widened.
        self._local = not reduced or (widened and self._local)
        self._first = False
        if widened:
            self._forget_used()
        for wrapper in self._wrappers:
            if hasattr(wrapper, _ARMED):
                setattr(wrapper, _ARMED, False)

    def prepare(self, last: bool, widened: bool) -> None:
        self._last = last and not (widened and self._local)
        self._steer()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._muted += 1
        self._steer()
        try:
            yield
        finally:
            self._muted -= 1
            self._steer()

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        flags = [wrapper.require_forward_param_sync for wrapper in self._wrappers]
        try:
            yield
        finally:
            for wrapper, flag in zip(self._wrappers, flags, strict=True):
                wrapper.require_forward_param_sync = flag

    def close(self) -> None:
        for wrapper in self._wrappers:
            remove_hooks(wrapper._forward_hooks, note_forward)
            remove_hooks(wrapper.module._forward_hooks, *vars(wrapper).pop(REPLICATE_HOOKS, ()))
            vars(wrapper).pop(_ARMED, None)
            wrapper.require_backward_grad_sync = True

    def owes_average(self, parameters: Parameters) -> bool:
        return self.ranks.many and bool(self._unreduced() or self._outside.trained(parameters))

    def average(self, parameters: Parameters, widened: bool) -> None:
        self._outside.average(parameters)
        if unreduced := self._unreduced():
            mean = partial(all_reduce_mean, group=self.group, device=self._device)
            average_gradients(parameters, parameters.among(unreduced), mean, self.ranks.to_host)
            for wrapper in self._wrappers:
                wrapper.require_forward_param_sync = True  # Broadcast the buffers, as after DDP's own reduction.

    def reset(self, failed: bool) -> None:
        self._in_flight |= failed and self.ranks.many and self.will_reduce()
        if failed:
            for wrapper in self._wrappers:
                _disarm(wrapper)
        self._forget_used()
        self._local = False

    def _unreduced(self) -> list[Tensor]:
        return [weight for weight in (self._weights if self._local else self._frozen) if weight.requires_grad]

    def _forget_used(self) -> None:
        """DDP remembers the parameters used since its last reduction, and would demand their gradients."""
        for wrapper in self._wrappers:
            if self._local and wrapper.find_unused_parameters and not wrapper.static_graph:
                _disarm(wrapper)

    def _steer(self) -> None:
        for wrapper in self._wrappers:
            if note_forward not in wrapper._forward_hooks.values():
                wrapper.register_forward_hook(note_forward)
            # With `static_graph`, DDP learns the graph from a first backward pass that must reduce.
            learning = self._first and wrapper.static_graph
            wrapper.require_backward_grad_sync = learning or (self._last and not self._muted)
