"""Exports, imports, edits and averages under DDP and FSDP2, against one process on the joined batch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from helpers import Kind, Weights, assert_identical, batches, joined, loss_of, plain_sgd, run, values
from updaters import Average, Updater, UpdaterCuda

wrappers = pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
storages = pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, 32), (torch.bfloat16, 32), (torch.bfloat16, 8)], ids=str
)


def model_of(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 65), nn.Tanh(), nn.Linear(65, 3))


def build(cls, wrapper, dtype=torch.float32, bits=32):
    model = model_of(seed=1).to(dtype)
    if wrapper == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=False)
    model = DistributedDataParallel(model) if wrapper == "ddp" else model
    return Kind(cls, "cpu").build(model, "sgd", state_bits=bits, averages=[Average(0.5), Average(sigma_rel=0.1)])


def limit_rows(_, weight):
    if weight.ndim == 2:
        weight.div_(weight.norm(dim=1, keepdim=True).clamp(min=0.5) * 2)


def on_ranks_whole_run(cls, wrapper, dtype, bits):
    start, shares = dict(model_of(seed=0).state_dict()), [batches(4, seed=rank) for rank in range(2)]
    ours, twin, alone = build(cls, wrapper, dtype, bits), build(cls, wrapper, dtype, bits), build(Updater, None)
    for updater in (ours, twin, alone):
        updater.import_weights(start)
        torch.testing.assert_close(updater.export_weights(), start, atol=0, rtol=2**-15 if bits == 8 else 0)
        for step in range(4):
            batch = joined([each[step] for each in shares]) if updater is alone else shares[dist.get_rank()][step]
            updater.apply(loss_of(updater.model, batch))
            updater.edit_weights(limit_rows)
            if updater is ours:
                whole = model_of(seed=2).to(dtype)
                whole.load_state_dict(ours.export_weights(average=1))
                with ours.averaged(1), torch.no_grad():
                    torch.testing.assert_close(loss_of(ours.model, batch), loss_of(whole, batch))
    for average in (None, 0, 1):
        exported = ours.export_weights(average=average)
        assert_identical(exported, twin.export_weights(average=average))
        atol = 1e-6 if dtype is torch.float32 else 3e-3
        torch.testing.assert_close(exported, alone.export_weights(average=average), atol=atol, rtol=0)
    assert len(ours.export_weights(rank0_only=True)) == (6 if dist.get_rank() == 0 else 0)

    ours.close()
    loss_of(ours.model, shares[dist.get_rank()][0]).backward()
    ours.optimizer.step()
    ends = [None, None]
    dist.all_gather_object(ends, [values(getattr(x, "full_tensor", x.detach)()) for x in ours.model.parameters()])
    assert ends[0] == ends[1] != [values(x.to(dtype)) for x in twin.export_weights().values()]


@wrappers
@storages
@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_a_run_with_all_of_them_equals_one_process(two, cls, wrapper, dtype, bits):
    two(on_ranks_whole_run, cls, wrapper, dtype, bits)


def on_ranks_wrong_on_one_rank():
    updater, state = build(Updater, "fsdp"), dict(model_of(seed=0).state_dict())
    before = updater.export_weights()
    if dist.get_rank() == 1:
        del state["0.bias"]
    with pytest.raises(ValueError, match=["another rank", "0.bias"][dist.get_rank()]):
        updater.import_weights(state)
    assert_identical(updater.export_weights(), before)


def test_a_sharded_import_that_is_wrong_on_one_rank_fails_on_all(two):
    two(on_ranks_wrong_on_one_rank)


def on_ranks_bare_resume(folder, dtype, bits):
    saving, resumed = (build(Updater, "fsdp", dtype, bits) for _ in range(2))
    run(saving, batches(2, seed=dist.get_rank()))
    dcp.save({"model": saving.model, "updater": saving}, checkpoint_id=folder)
    resumed.import_weights(model_of(seed=3).state_dict())  # A script starts from its pretrained weights either way.
    dcp.load({"model": resumed.model, "updater": resumed}, checkpoint_id=folder)
    for each in (saving, resumed):
        run(each, batches(2, seed=dist.get_rank()))
    for average in (None, 0, 1):
        assert_identical(resumed.export_weights(average=average), saving.export_weights(average=average))


@storages
def test_sharded_averages_resume_through_a_bare_load_after_an_import(two, tmp_path, dtype, bits):
    two(on_ranks_bare_resume, tmp_path, dtype, bits)


def on_ranks_loss(pipeline):
    rank, model, seen = dist.get_rank(), Weights([1.0]), []
    fields = {"transforms": [lambda grads: seen.append(grads.loss.item())]}
    if pipeline:
        updater = Updater(model, plain_sgd()(model.parameters()), pipeline_group=dist.group.WORLD, **fields)
        model(1.0).backward()
        updater.apply_gradients(torch.tensor(2.0) if rank else None)
    else:
        updater = Updater(DistributedDataParallel(model), plain_sgd()(model.parameters()), **fields)
        updater.apply(updater.model(1.0 + 2 * rank))
    assert seen == [2.0]


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_transform_gets_the_same_loss_on_all_ranks(two, pipeline):
    two(on_ranks_loss, pipeline)


def on_ranks_clip_through_the_model():
    def clipped(dtype):
        updater = build(Updater, "fsdp", dtype)
        updater.transforms = [lambda _: nn.utils.clip_grad_norm_(updater.model.parameters(), 0.01, foreach=True) < 0]
        updater.import_weights(start)
        run(updater, batches(1))
        return torch.cat([(each - start[key]).flatten() for key, each in updater.export_weights().items()])

    start = model_of(seed=0).state_dict()
    half, full = clipped(torch.bfloat16), clipped(torch.float32)
    assert (half - full).norm() < 0.02 * full.norm()


def test_a_clip_through_a_sharded_model_reaches_the_masters_gradients(two):
    two(on_ranks_clip_through_the_model)
