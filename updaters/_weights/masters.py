"""float32 master weights for half-precision parameters."""

import logging
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer

from .._base.optimizers import State, is_ours, is_second_order, remove_hooks
from .._base.snapshot import reachable
from .._base.tensors import HALF, copy_like, for_each, is_dtensor, local, merged, storage_id
from .eight_bit_state import join_weight
from .forwarding import forward_grad, stop_forwarding
from .load_hooks import stop_watching_loads, watch_loads
from .storage import Storage

logger = logging.getLogger("updaters")

_MARK = "_updaters_master"  # An attribute of each master, which holds the model's parameter.
_LOADED = -1  # No tensor has this version, so a loaded master is always compared with its parameter.


class MasterStorage(Storage):
    """The optimizer steps a float32 master, and the model's half parameter is its rounded copy.

    A write to either side shows in its `_version`, which is how the two are kept in step.
    """

    has_master = True

    def __init__(self, param: Tensor, optimizer: Optimizer) -> None:
        super().__init__(param, optimizer)
        self.optimizer_param = self.grad_owner = nn.Parameter(param.detach().float())
        if type(param) is nn.Parameter:
            vars(self.optimizer_param).update(vars(param))  # Some optimizers read tags that the user put there.
        self._extra_bits: Tensor | None = None
        self._note_merge()
        self.trained = False
        """Whether the master may have digits that the parameter lacks."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "memory": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_merge()
        self._note_load()  # A copy has other tensors, with other versions.

    @classmethod
    def takes(cls, param: Tensor, trained: bool) -> bool:
        """A quantised weight only calls itself half precision, and does its own rounding."""
        if not trained or param.dtype not in HALF or nn.parameter.is_lazy(param):
            return False
        inner = getattr(part := local(param), "__tensor_flatten__", lambda: [()])()[0]
        return all(getattr(part, name).is_floating_point() for name in inner)

    @classmethod
    def attach(cls, storages: Sequence["MasterStorage"], model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Put the masters in the parameters' places wherever the optimizers refer to them, and widen their state."""
        _check_optimizers(optimizers)
        masters = {id(storage.param): storage.optimizer_param for storage in storages}
        _replace(optimizers, masters, lambda _, value: value.float() if value.dtype in HALF else value)
        for storage in storages:
            setattr(storage.optimizer_param, _MARK, storage.param)
        for optimizer in _with_hook_tables(optimizers):
            if _refuse_own_step not in optimizer._optimizer_step_pre_hooks.values():
                optimizer.register_step_pre_hook(_refuse_own_step)
                optimizer.register_state_dict_pre_hook(_refuse_lookup_by_model)
        watch_loads(model, storages)
        count = sum(local(master).numel() for master in masters.values())
        logger.info("Keeping float32 masters for %d half-precision values: %.1f MiB.", count, count * 4 / 2**20)

    @classmethod
    def detach(cls, storages: Sequence["MasterStorage"], model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        def narrowed(param: Tensor, value: Tensor) -> Tensor:  # Scalars such as `step` stay in float32.
            return value.to(param.dtype) if value.dtype is torch.float32 and (value.ndim or not param.ndim) else value

        sync_masters(storages)
        _replace(optimizers, {id(storage.optimizer_param): storage.param for storage in storages}, narrowed)
        for optimizer in _with_hook_tables(optimizers):
            remove_hooks(optimizer._optimizer_step_pre_hooks, _refuse_own_step)
            remove_hooks(optimizer._optimizer_state_dict_pre_hooks, _refuse_lookup_by_model)
        stop_watching_loads(model, storages)

    def write(self, value: Tensor) -> None:
        self.optimizer_param.copy_(value)
        self._extra_bits = None
        write_to_model([self])
        self._note_merge()

    def merge(self) -> None:
        """Take in a load or a clamp of the parameter. Elements that it left alone keep their extra digits."""
        # On XLA, a merge inside the update's graph would change how that graph rounds, so a resumed run would differ.
        values = Tensor.cpu if self.param.device.type == "xla" and self.param_version == _LOADED else local
        half, master = values(self.param), values(self.optimizer_param)
        if self._extra_bits is not None:
            # At -128 the value lies halfway to the weight's neighbour, and torch might round it there.
            master, self._extra_bits = join_weight(half, values(self._extra_bits).clamp(min=-127)), None
        local(self.optimizer_param).copy_(merged(half, master))
        self._note_merge()

    def only_model_was_written(self) -> bool:
        param_version, master_version = _versions([self.param, self.optimizer_param])
        moved = _memory_ids([self.param]) != [self.memory.cdata]
        return (moved or param_version != self.param_version) and master_version == self.master_version

    def show_grad_on_model(self) -> None:
        forward_grad(self.param, self.optimizer_param)

    def take_grad_from_model(self) -> None:
        stop_forwarding(self.param)

    def resize(self) -> None:
        super().resize()
        self.optimizer_param.data = self.param.detach().float()
        self._note_merge()

    def save(self) -> Tensor:
        return self.read_merged()

    def read_merged(self) -> Tensor:
        """The master as a merge would leave it. The live one stays, since the write may be about to be taken back."""
        if self.only_model_was_written() and self._extra_bits is not None:
            self.merge()
        saved = self.optimizer_param.detach()
        if self.only_model_was_written():
            values = merged(local(self.param), local(saved))
            if not torch.equal(values, local(saved)):
                saved = saved.clone()
                local(saved).copy_(values)
        return saved

    def load(self, state: State, master: Tensor | None) -> None:
        """The model may be loaded before or after this."""
        master, extra_bits = state.get("master") if master is None else master, state.get("extra_bits")
        self.trained = master is not None or extra_bits is not None
        self._extra_bits = None if extra_bits is None else copy_like(extra_bits, self.param, torch.int8)
        if master is not None:
            self.optimizer_param.copy_(master)
        if self.trained:
            self._note_load()
        else:
            self.merge()

    def _note_merge(self) -> None:
        self.param_version, self.master_version = _versions([self.param, self.optimizer_param])
        """As they were when the parameter was last known to be the rounded master."""
        self.memory = StorageWeakRef(_local_memory(self.param).untyped_storage())
        """`.data =` gives the parameter other memory, and no new version. The weak reference keeps the id unique."""

    def _note_load(self) -> None:
        self.param_version, self.master_version = _LOADED, *_versions([self.optimizer_param])


def is_master(tensor: Tensor) -> bool:
    return hasattr(tensor, _MARK)


def merge_model_writes(masters: Sequence[MasterStorage], keep_edits: bool = False) -> None:
    """With `keep_edits`, a master that was itself written to stays as it is."""
    for storage in written_to(masters):
        if not keep_edits or storage.only_model_was_written():
            storage.merge()


def written_to(masters: Sequence[MasterStorage]) -> list[MasterStorage]:
    """Those whose parameter has been written to since it was last known to be the rounded master."""
    params = [storage.param for storage in masters]
    stamps = zip(masters, _versions(params), _memory_ids(params), strict=True)
    return [x for x, version, memory in stamps if version != x.param_version or memory != x.memory.cdata]


def sync_masters(masters: Sequence[MasterStorage]) -> None:
    """Bring each parameter and its master together. Where both were written to, the master counts."""
    merge_model_writes(masters, keep_edits=True)
    write_to_model(masters)


def write_to_model(storages: Iterable[Storage]) -> None:
    """Round the masters among these into the model's parameters."""
    masters = [storage for storage in storages if isinstance(storage, MasterStorage)]
    for_each(torch._foreach_copy_, [local(x.param) for x in masters], [local(x.optimizer_param) for x in masters])
    mark_in_sync(masters)


def mark_in_sync(masters: Sequence[Any]) -> None:
    """Record that each parameter is its rounded master now."""
    versions = _versions([each.param for each in masters]), _versions([each.optimizer_param for each in masters])
    for storage, param_version, master_version in zip(masters, *versions, strict=True):
        storage.param_version, storage.master_version, storage.trained = param_version, master_version, True


def _versions(tensors: list[Tensor]) -> list[int]:
    # A write through `to_local()` shows in the local tensor alone.
    return [
        x._version if type(x) is nn.Parameter or not is_dtensor(x) else x._version + x._local_tensor._version
        for x in tensors
    ]


def _memory_ids(tensors: list[Tensor]) -> list[int]:
    return [storage_id(x if type(x) is nn.Parameter else _local_memory(x)) for x in tensors]


def _local_memory(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _replace(optimizers: Sequence[Optimizer], new: dict[int, Tensor], cast: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Put the `new` tensors in the places of those with these ids, and `cast(new tensor, value)` their state."""

    def converted(param: Tensor, state: object, key: object = None) -> object:
        if isinstance(state, dict):
            return {name: converted(param, value, name) for name, value in state.items()}
        if isinstance(state, list):
            return [converted(param, value) for value in state]
        return cast(param, state) if isinstance(state, Tensor) and key not in ("step", "mu_product") else state

    for container in [each for each in reachable(optimizers) if isinstance(each, list | dict)]:
        if isinstance(container, list):
            container[:] = [new.get(id(item), item) for item in container]
        elif any(id(item) in new for item in (*container, *container.values())):
            for key in list(container):  # Each is taken out and put back, which keeps their order.
                value = container.pop(key)
                value = converted(new[id(key)], value) if id(key) in new else new.get(id(value), value)
                container[new.get(id(key), key)] = value


def _with_hook_tables(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    tables = "_optimizer_step_pre_hooks", "_optimizer_state_dict_pre_hooks"
    return [x for x in reachable(optimizers) if isinstance(x, Optimizer) and vars(x).keys() >= set(tables)]


def _refuse_own_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: State) -> None:
    """A backward pass leaves its gradients on the model, and only an updater takes them to the masters."""
    masters = [param for group in optimizer.param_groups for param in group["params"] if is_master(param)]
    if not masters or any(x.grad is not None for x in masters):
        return
    closures = [each for each in (*args[1:], *kwargs.values()) if callable(each) and not is_ours(each)]
    if closures or any(getattr(x, _MARK).grad is not None for x in masters):
        raise RuntimeError(
            f"This {type(optimizer).__name__} holds an updater's master weights, which have no gradients, so its own "
            "step() would train nothing. Call updater.apply(loss), or updater.close() to get the plain optimizer back."
        )


def _refuse_lookup_by_model(_: Optimizer) -> None:
    """That function calls `state_dict()`, and then fails with a bare KeyError."""
    if any(frame.f_code.co_name == "_get_optim_state_dict" for frame, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "get_optimizer_state_dict looks for the model's parameters in the optimizer, which holds master weights in "
            "their places. Call updater.save(folder), or pass master_weights=False."
        )


def _check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if is_second_order(optimizer):
            raise ValueError(
                f"optimizer={name} differentiates gradients by its own parameters, and master weights are not in "
                "the graph. Keep float32 weights with a mixed precision, or pass master_weights=False."
            )
        if getattr(optimizer, "parameters_as_bucket_view", False):
            raise ValueError(
                f"optimizer={name} with parameters_as_bucket_view=True sends half-precision buckets, which "
                "master weights are not in. Pass parameters_as_bucket_view=False."
            )
