"""Programs for several of torch_xla's CPU devices. `test_devices.py` runs each in a process of its own."""

import copy
import faulthandler
import os
import sys
import tempfile
import threading
import traceback

import numpy as np
import pytest
import torch
import torch_xla
from torch_xla import runtime
from torch_xla.debug import metrics
from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.parallel_loader import MpDeviceLoader

import joined
from helpers import (
    Kind,
    Weights,
    assert_same_weights,
    batches,
    norm_clip,
    plain_loop,
    plain_sgd,
    poisoned,
    push,
    values,
)
from updaters import NonFiniteError, UpdaterXla, UpdaterXlaWithScaler

PLAIN, SCALED = Kind(UpdaterXla, "xla"), Kind(UpdaterXlaWithScaler, "xla")
LOCK, RETURNED, BARRIER = threading.Lock(), threading.Event(), threading.Barrier(2, timeout=60)
FOLDER = tempfile.TemporaryDirectory()
_sync = torch_xla.sync


def staggered_sync(*args, **kwargs):
    """On the CPU, replicas are threads, and a collective joins only runs of one and the same executable.

    So the second waits until the first has compiled, and both must have the same graphs.
    """
    BARRIER.wait()
    before = graphs_found()
    RETURNED.clear()
    BARRIER.wait()
    while runtime.global_ordinal() and graphs_found() == before and not RETURNED.wait(0.005):
        pass
    _sync(*args, **kwargs)
    RETURNED.set()


def graphs_found():
    return runtime.get_num_cached_compilation_graph(), metrics.counter_value("CachedCompile")


def padded_loss(model, batch, rare):
    """The same shapes on every replica, with a mask for the rows that count."""
    first, rows = next(model.parameters()), len(batch[0])
    padded = (torch.nn.functional.pad(each, (0, 0, 0, 9 - rows)) for each in (*batch, torch.ones(rows, 3)))
    inputs, targets, mask = (each.to(first.device) for each in padded)
    return ((model(inputs.to(first.dtype)).float() - targets).square() * mask).sum() / mask.sum()


def locked(function):
    def call(*args, **kwargs):
        with LOCK:  # The threads share torch's random generator.
            return function(*args, **kwargs)

    return call


def executions():
    torch_xla.core.xla_model.wait_device_ops()
    return metrics.metric_data("ExecuteReplicatedTime" if runtime.is_spmd() else "ExecuteTime")[0]


def replica(rank):
    torch_xla.sync = staggered_sync
    assert runtime.world_size() == 2
    for kind, weighted, unused, dtype in [
        (SCALED, True, False, torch.float16),
        (PLAIN, False, False, torch.float32),
        (SCALED, True, True, torch.float32),
    ]:
        model = locked(joined.Branched)().to(dtype)
        if unused:
            model.spare = Weights([1.0], [1.0])
        updater = kind.build(model, "adamw", clip_value=joined.CLIP, accum_steps=joined.STEPS)
        results = joined.train(updater, rank, weighted, loss_on=padded_loss)
        if unused:
            spare = [updater.optimizer.param_groups[0]["params"].pop() for _ in range(2)]
            assert not any(each in updater.optimizer.state for each in spare)
        tolerance = 1e-5 if dtype is torch.float32 else 1e-3
        locked(joined.check)(updater, results, range(2), weighted, tolerance)

    vetoes = iter([False, rank == 1, False, False])
    updater = SCALED.build(Weights([0.0, 0.0]), plain_sgd(), transforms=[lambda grads: next(vetoes)], max_skips=1)
    skipped = [values(push(updater, [3.0 + rank] * 2, weight=rank).skipped) for _ in range(3)]
    assert (skipped, values(updater.model.w[0])) == ([False, True, False], [-8.0, -8.0])
    with pytest.raises(NonFiniteError):
        push(updater, [float("nan") if rank else 1.0, 1.0], weight=1)
        updater.flush()

    updater, logged = SCALED.build(locked(joined.Branched)(), "adamw", clip_value=1.0), []
    for index, batch in enumerate(MpDeviceLoader(batches(7), torch_xla.device())):
        if index == 3:
            before = counted_together()
        updater.after_step(logged.append, updater.apply(joined.loss_on(updater.model, batch), weight=5))
    updater.flush()
    assert (counted_together() - before, len(logged)) == (2 * 4, 7)

    updater = PLAIN.build(Weights([0.0, 0.0]), plain_sgd())
    for pinned in (False, True, False):  # torch.distributed's all-reduce is torch_xla's with `pin_layout=False`.
        tokens = torch.tensor([1.0 + rank]).to("xla")
        torch_xla.core.xla_model.all_reduce("sum", [tokens], pin_layout=pinned)
        updater.apply(updater.model([6.0 * rank] * 2) / tokens[0])
    assert values(updater.model.w[0]) == pytest.approx([-3.0, -3.0])

    if rank:
        updater.request_stop()
    assert [push(updater, [1.0, 1.0]) and updater.should_stop for _ in range(2)] == [False, True]
    updater.save(FOLDER.name, {"rank": rank}, background=True, keep=1).result()
    resumed = PLAIN.build(Weights([0.0, 0.0]), plain_sgd())
    assert (resumed.load(FOLDER.name), values(resumed.model.w[0])) == ({"rank": rank}, values(updater.model.w[0]))

    PLAIN.build(Weights([1.0], [2.0]), plain_sgd())
    PLAIN.build(Weights([1.0], [2.0 + rank]), plain_sgd(), check_replicas=False)
    with pytest.raises(RuntimeError, match=r"first is w\.1, on rank 1 against rank 0"):
        PLAIN.build(Weights([1.0], [2.0 + rank * 2**-22]), plain_sgd())

    with pytest.raises(TypeError, match=r"XlaFullyShardedDataParallel.*SPMD"):
        PLAIN.build(XlaFullyShardedDataParallel(locked(joined.Branched)().to("xla")))


def counted_together():
    """The metrics are those of the process, and so of both replicas."""
    BARRIER.wait()
    count = executions()
    BARRIER.wait()
    return count


def replica_that_fails_at_once(rank):
    """`launch` would wait for the other replica, and report only that one's wait at the barrier."""
    try:
        replica(rank)
    except BaseException:
        faulthandler.dump_traceback()  # Where the other one is.
        traceback.print_exc()
        os._exit(1)


def replicas():
    # After a fork, the first operator builds torch's thread pool anew. If two threads race for that, one finds none.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    torch_xla.launch(replica_that_fails_at_once, start_method="fork")  # A spawned one would make all imports again.


def mesh():
    runtime.use_spmd()
    grid = spmd.Mesh(np.arange(4), (2, 2), ("data", "model"))
    data = batches(8, sizes=(2, 8, 4))
    data[4] = poisoned(data[4])
    model = joined.Branched()
    big = [joined.joined(data[:3]), joined.joined(data[6:])]
    reference = plain_loop(big, "adamw", copy.deepcopy(model), norm_clip(joined.CLIP))

    updater, logged = SCALED.build(model, "adamw", clip_value=joined.CLIP, accum_steps=3), []
    spmd.mark_sharding(model.up.weight, grid, ("model", None))
    loader = MpDeviceLoader(data, torch_xla.device(), input_sharding=spmd.ShardingSpec(grid, ("data", None)))
    for index, batch in enumerate(loader):
        if index == 1:
            before = executions()
        updater.after_step(logged.append, updater.apply(joined.loss_on(model, batch), weight=len(batch[0])))
    assert executions() - before == 7
    updater.flush()
    assert [values(each.skipped) for each in logged if not each.accumulated] == [False, True]
    assert "devices=" in torch_xla._XLAC._get_xla_sharding_spec(model.up.weight)
    assert_same_weights(model, reference, atol=1e-5)

    weight = model.up.weight.detach().cpu()
    updater.load_state_dict(updater.state_dict())
    updater.after_step(logged.append, model.up.weight)
    updater.apply(joined.loss_on(model, data[0]), False)
    assert torch.equal(logged[-1], weight)
    assert "devices=" in torch_xla._XLAC._get_xla_sharding_spec(updater.optimizer.state[model.up.weight]["exp_avg"])

    updater.save(FOLDER.name)
    weight = model.up.weight.detach().cpu()
    updater.apply(joined.loss_on(model, data[0]), False)
    updater.load(FOLDER.name)
    assert torch.equal(model.up.weight.cpu(), weight)
    updater.apply(joined.loss_on(model, data[0]), False)
    for tensor in (model.up.weight, updater.optimizer.state[model.up.weight]["exp_avg"]):
        assert "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor)


def _train_staggered(index, main, args):
    from training.ranks import _on_xla_device

    torch_xla.sync = staggered_sync
    _on_xla_device(index, main, args)


def script():
    import train
    from training import ranks

    ranks._on_xla_device = _train_staggered
    ranks.launch(train.main, train.parse_args())


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    print("finished")
