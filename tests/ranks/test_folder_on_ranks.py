"""`save` and `load` on several ranks. Each `on_ranks_*` function runs on every rank, for the test that follows it."""

import errno
import os
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from folders import DATA, STORAGES, Net, adamw, build, summary, train
from helpers import Kind, assert_identical, batches, everything, loss_of, net, warns_once
from joined import sharded
from updaters import Updater
from updaters._checkpoint.folder import writer

EAGER = Kind(Updater, "cpu")


def over_tensor_parallelism(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return sharded(model, mesh["data"])


LAYOUTS = {
    "alone": lambda x: x,
    "ddp": DistributedDataParallel,
    "fsdp": sharded,
    "fsdp and tp": over_tensor_parallelism,
}


def on_ranks_save(layout, storage, folder):
    """All ranks train on the same batches, so the run is that of one process."""
    first, second = (build(EAGER, storage, seed, LAYOUTS[layout]) for seed in (0, 1))
    train(first, DATA[:3]).save(folder / "run")
    saved = summary(first)
    if layout == "alone" or dist.get_rank() == 0:
        torch.save(saved, folder / "summary.pt")
    second.load(folder / "run")
    assert_identical(summary(train(second, DATA[3:5])), summary(train(first, DATA[3:5])))


def on_ranks_load(layout, storage, folder):
    updater, saved = build(EAGER, storage, 1, LAYOUTS[layout]), torch.load(folder / "summary.pt")
    updater.load(folder / "run")
    arrived = summary(updater)
    # Only shards of whole blocks can hold 8-bit state, so it may be decoded or encoded on the way.
    for got, wanted in zip(arrived.pop("moments"), saved.pop("moments"), strict=True):
        for x, y in zip(got, wanted, strict=True):
            assert (x - y).abs().max() <= (0.02 * y.abs().max() if storage == "8-bit" else 0)
    assert_identical(arrived, saved)
    ends = [train(*run).export_weights() for run in [(updater, DATA[3:5]), (build(EAGER, storage), DATA[:5])]]
    torch.testing.assert_close(*ends, rtol=0, atol=1e-5 if storage == "plain" else 0.02)


@pytest.mark.parametrize(("storage", "turn"), [("masters", 1), ("plain", 2), ("8-bit", 3)])
def test_each_layout_resumes_bit_for_bit_and_in_another(two, three, four, storage, turn, tmp_path):
    """The three turns together have every pair of layouts."""

    def alone(function, *arguments):
        function(*arguments)

    runs = [(alone, "alone"), (two, "ddp"), (two, "fsdp"), (four, "fsdp and tp")]
    for ranks, layout in runs:
        ranks(on_ranks_save, layout, storage, tmp_path / layout)
    for at, (ranks, layout) in enumerate(runs):
        ranks(on_ranks_load, layout, storage, tmp_path / runs[at - turn][1])
    three(on_ranks_load, "fsdp", storage, tmp_path / "fsdp")


class Factored(torch.optim.SGD):
    """Its state has one number for each row."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            rows = param.grad.square().sum(-1, keepdim=True) if param.ndim > 1 else param.grad.square()
            self.state[param]["rows"] = total = self.state[param].get("rows", 1.0) + rows
            param.sub_(0.1 * param.grad / total.sqrt())


def on_ranks_optimizers(name, folder):
    wrap = DistributedDataParallel if name == "zero" else sharded

    def optimizer(params):
        if name == "zero":
            return ZeroRedundancyOptimizer(list(params), torch.optim.Adam, lr=0.01)
        return Factored(params) if name == "factored" else pytest.importorskip("torchao.optim").AdamW8bit(params)

    def new(seed):
        torch.manual_seed(seed)
        return EAGER.build(wrap(nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 128), nn.Linear(128, 3))), optimizer)

    with torch.compiler.set_stance("force_eager"):
        first, second = train(new(0), DATA[:2]), new(1)
        first.save(folder)
        second.load(folder)
        assert_identical(train(second, DATA[2:4]).export_weights(), train(first, DATA[2:4]).export_weights())


@pytest.mark.parametrize("name", ["factored", "subclass", "zero"])
def test_unusual_state_resumes_bit_for_bit(two, name, tmp_path):
    if name == "subclass":
        pytest.importorskip("torchao.optim")
    two(on_ranks_optimizers, name, tmp_path)


def on_ranks_replicated_subclass(folder):
    """Pickled state is compared by its bytes, which must not differ between ranks, before a load or after one."""

    def new(wrap):
        model = wrap(Net())
        ema = ModelEmaV3(model)
        return EAGER.build(model, pytest.importorskip("torchao.optim").AdamW8bit, ema=ema)

    with torch.compiler.set_stance("force_eager"):
        updater, alone = new(DistributedDataParallel), new(lambda model: model)
        for _ in range(2):
            train(updater, batches(1, seed=dist.get_rank())).save(folder)
            updater.load(folder)
            alone.load(folder)
    assert_identical(list(alone.ema.parameters()), list(updater.ema.parameters()))


def test_replicas_are_written_once_whatever_their_class(two, tmp_path):
    pytest.importorskip("torchao.optim")
    two(on_ranks_replicated_subclass, tmp_path)


def on_ranks_stages_with_shards(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "data"))

    def new(seed):
        model, twin = (sharded(net(seed + mesh.get_coordinate()[0]), mesh["data"]) for _ in range(2))
        ema = ModelEmaV3(net(), decay=0.5)
        ema.module = twin
        return EAGER.build(model, "adamw", ema=ema, pipeline_group=mesh.get_group("stages"))

    first, second = new(0), new(2)
    for seed, updater in enumerate((first, second)):
        loss_of(updater.model, DATA[seed]).backward()
        updater.apply_gradients()
    first.save(folder, {"rank": dist.get_rank()})
    assert second.load(folder) == {"rank": dist.get_rank()}
    assert_identical(*([x.to_local() for x in (*u.model.parameters(), *u.ema.parameters())] for u in (second, first)))


def test_stages_may_be_sharded_and_have_an_ema(four, tmp_path):
    four(on_ranks_stages_with_shards, tmp_path)


def on_ranks_pipeline(storage, folder):
    (dtype, bits), rank = STORAGES[storage], dist.get_rank()

    def new(seed):
        torch.manual_seed(seed + rank)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(dtype)  # Both stages have the same names.
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        if torch.__version__ < "2.10":  # Its stages greet each other with tensors of two sizes, on which gloo aborts.
            stage._get_init_p2p_neighbors_ops = list
        updater = EAGER.build(model, adamw, state_bits=bits, clip_value=0.1, pipeline_group=dist.group.WORLD)
        return updater, ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)

    def go_on(updater, schedule):
        for inputs, targets in torch.randn(2, 2, 4, 64, generator=torch.Generator().manual_seed(0)).to(dtype):
            schedule.step(target=targets) if rank else schedule.step(inputs)
            updater.apply_gradients()
        return everything(updater)

    first, second = new(0), new(2)
    go_on(*first)
    first[0].save(folder, {"stage": rank})
    assert second[0].load(folder) == {"stage": rank}
    assert_identical(go_on(*second), go_on(*first))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_pipeline_resumes_bit_for_bit(two, storage, tmp_path):
    two(on_ranks_pipeline, storage, tmp_path)
    with pytest.raises(ValueError, match="pipeline of 2 stages"):
        EAGER.build().load(tmp_path)


def on_ranks_stages_of_one_model(folder):
    model, rank = net(seed=1), dist.get_rank()
    setattr(model, "0" if rank else "2", nn.Identity())
    EAGER.build(model, "adamw", pipeline_group=dist.group.WORLD).load(folder)
    assert torch.equal(model[2 * rank].weight, net()[2 * rank].weight)


def test_stages_take_their_parts_of_a_whole_model(two, tmp_path):
    EAGER.build(net(), "adamw").save(tmp_path)
    two(on_ranks_stages_of_one_model, tmp_path)


class Dealt(torch.optim.SGD):
    """Each rank steps every other parameter, and alone has its momentum."""

    def step(self):
        params = self.param_groups[0]["params"]
        for param in params[1 - dist.get_rank() :: 2]:
            param.grad = None
        super().step()
        for index, param in enumerate(params):
            dist.broadcast(param.data, index % 2)


def on_ranks_differing(folder):
    rank = dist.get_rank()
    for name, optimizer in [("buffers", "adamw"), ("dealt", lambda x: Dealt(x, lr=0.1, momentum=0.9))]:
        models = [net(seed, batchnorm=True) for seed in (0, 1)]
        for seed, model in enumerate(models):  # On each rank it has the same values, in another order.
            model.register_buffer("table", torch.arange(20_000.0).roll(rank + 5 * seed))
        first, second = (EAGER.build(DistributedDataParallel(x, broadcast_buffers=False), optimizer) for x in models)
        models[0].table.copy_(torch.arange(20_000.0).roll(rank))
        data = batches(4, seed=rank)
        train(first, data[:2]).save(folder / name, {"rank": rank})
        assert second.load(folder / name) == {"rank": rank}
        assert_identical(everything(train(second, data[2:])), everything(train(first, data[2:])))
    first.save(folder / "first", None if rank else {"epoch": 3})
    assert second.load(folder / "first") == {"epoch": 3}


def on_ranks_another_number(folder):
    def new(optimizer):
        model = net(batchnorm=True)
        model.register_buffer("table", torch.zeros(20_000))
        return EAGER.build(DistributedDataParallel(model), optimizer)

    with warns_once("saved on 2 ranks, whose extra differed"):
        assert (updater := new("adamw")).load(folder / "buffers") == {"rank": dist.get_rank() % 2}
    assert torch.equal(updater.model.module.table, torch.arange(20_000.0))
    with pytest.raises(ValueError, match=r"differed between the ranks.*only on 2 ranks"):
        new("sgd").load(folder / "dealt")


def test_what_differs_is_saved_for_each_rank(two, three, tmp_path):
    two(on_ranks_differing, tmp_path)
    three(on_ranks_another_number, tmp_path)


def on_ranks_with_a_set(folder):
    updater = build(EAGER, wrap=DistributedDataParallel)
    updater.optimizer.param_groups[0]["tags"] = set([0, 8][:: 1 if dist.get_rank() else -1])  # In two orders.
    train(updater, DATA[:1]).save(folder)


def test_a_set_in_another_order_is_no_difference(two, tmp_path):
    two(on_ranks_with_a_set, tmp_path)
    (updater := build(EAGER)).load(tmp_path)
    assert updater.optimizer.param_groups[0]["tags"] == {0, 8}


def on_ranks_failures(folder):
    rank, updater = dist.get_rank(), train(build(EAGER, wrap=sharded, accum_steps=2), DATA[:3])
    with pytest.raises(RuntimeError, match=r"Call flush\(\)"):
        updater.save(folder / "run")
    updater.flush()
    updater.save(folder / "run")
    before = summary(train(updater, DATA[3:5]))
    with pytest.raises(OSError, match="does not see the folder"):
        updater.save(folder / f"disk of rank {rank}")
    full = patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match="No space left"), full if rank else nullcontext():
        updater.save(folder / "run")
    with pytest.raises(ValueError, match="do not see the same checkpoint"):
        updater.load(folder / ("nothing" if rank else "run"))
    with pytest.raises(FileNotFoundError):
        updater.load(folder / "nothing")
    with pytest.raises(ValueError, match="its model lacks"):
        EAGER.build(sharded(net())).load(folder / "run")
    transforms, updater.transforms = updater.transforms, [] if rank else updater.transforms
    with pytest.raises(ValueError, match="it has the transforms"):  # Rank 0 has found no fault of its own.
        updater.load(folder / "run")
    updater.transforms = transforms
    assert_identical(summary(updater), before)
    updater.load(folder / "run")
    assert updater.num_updates == 2
    if rank == 0:
        os.truncate(next(folder.glob("run/*-1.distcp")), 100)
    with pytest.raises(ValueError, match=r"-1\.distcp is cut short"):
        updater.load(folder / "run")
    dist.barrier()
    if rank == 0:
        next(folder.glob("run/*-1.distcp")).unlink()
    with pytest.raises(ValueError, match=r"-1\.distcp is missing"):
        updater.load(folder / "run")
    with patch.object(writer, "VERSION", 5):
        updater.save(folder / "run")
    with pytest.raises(ValueError, match="format version is 5"):
        updater.load(folder / "run")
    if rank:  # An updater without ranks of its own involves no other process.
        build(EAGER).save(folder / "alone")
        build(EAGER).load(folder / "alone")


def test_what_fails_on_one_rank_fails_on_all(two, tmp_path):
    two(on_ranks_failures, tmp_path)
