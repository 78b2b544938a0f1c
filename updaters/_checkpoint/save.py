"""Writing the state of a run."""

import copy

from .._base.optimizers import State
from .._base.tensors import copy_like
from .._base.warnings import warn
from ..averages import describe
from .damage import count_states, write_records
from .parts import Parts
from .placeholders import add_placeholders


def save(parts: Parts, several: bool) -> State:
    """Large tensors are shared with the run, as in torch's own `state_dict`."""
    parameters, storages = parts.parameters, parts.parameters.storages
    optimizers = [optimizer.state_dict() for optimizer in parameters.optimizers]
    sharded = parameters.sharded
    own: State = {
        "version": 1,
        **save_counts(parts),
        "parameters": [[str(x.optimizer_param.dtype), list(x.optimizer_param.shape)] for x in storages],
        "state_counts": list(map(count_states, optimizers)),
        "placeholders": [[] for _ in optimizers],
        "masters": {str(at): master for at, storage in enumerate(storages) if (master := storage.save()) is not None},
        "window": _save_window(parts),
        "running_stats": parts.stats.state_dict(),
        "ema": None if parts.ema is None else dict(parts.ema.state_dict()),
    }
    own.update(parameters.format)
    if parts.averages:
        own.update(version=3, averages=_save_averages(parts))
    own.update(save_helpers(parts))
    write_records(own, optimizers, parts.names())
    for optimizer, saved, placeholders in zip(parameters.optimizers, optimizers, own["placeholders"], strict=True):
        if "state" in saved:  # torch hands out the optimizer's own entries, which a later step would change.
            saved["state"] = {key: copy.copy(entry) for key, entry in saved["state"].items()}
        if sharded:
            placeholders += add_placeholders(optimizer, saved, parameters)
    state = {"optimizer": optimizers if several else optimizers[0], "updater": own}
    if parts.scaler is not None:
        state["grad_scaler"] = parts.scaler.state_dict()
    return state


def save_counts(parts: Parts) -> State:
    return {"num_updates": parts.post_step.num_updates, "nonfinite_streak": parts.post_step.monitor.streak}


def save_helpers(parts: Parts) -> State:
    return {
        kind: [{"class": type(each).__name__, "state": copy.deepcopy(each.state_dict())} for each in helpers]
        for kind, helpers in parts.helpers.items()
    }


def _save_averages(parts: Parts) -> list[State]:
    """One that has seen no update is there all the same, as room for torch.distributed.checkpoint to fill."""
    averages, count, saved = parts.averages, parts.post_step.num_updates, []
    averages.prepare(count)
    indices = {storage: index for index, storage in enumerate(parts.parameters.storages)}
    for index, (setting, values) in enumerate(zip(averages.settings, averages.values, strict=True)):
        started = [indices[storage] for storage in averages.started(index, count)]
        saved.append(
            {
                "setting": describe(setting),
                "started": started,
                "values": {str(indices[x]): value for x, value in values.items()},
            }
        )
    return saved


def _save_window(parts: Parts) -> State | None:
    window = parts.accumulator.window
    if not window.count:
        return None
    if parts.accumulator.reducer.ranks.many:
        warn("The open window differs between ranks, and is left out of the state. Call flush() before saving.")
        return None
    grads = ((str(index), storage.grad) for index, storage in enumerate(parts.parameters.storages))
    kept = {index: copy_like(grad.detach(), grad) for index, grad in grads if grad is not None}
    return {**window.state_dict(), "gradients": kept}
