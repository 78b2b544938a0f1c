"""Mixed and sparse parameters across ranks, and the memory that a sharded resume takes."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from helpers import Kind, assert_same_weights, batches, peak_bytes, plain_loop, plain_sgd, run
from joined import whole
from updaters import Updater, UpdaterCudaWithScaler


def on_ranks_plain_beside_sharded(which):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))

    plan = {"0": ColwiseParallel(output_layouts=Replicate())}
    model = parallelize_module(make(), init_device_mesh("cpu", (2,)), plan)
    run(which.build(model, "adamw"), batches(3))
    assert_same_weights(whole(model.parameters()), plain_loop(batches(3), "adamw", make()), atol=1e-5)


@pytest.mark.parametrize("which", [Kind(Updater, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")], ids=str)
def test_one_adamw_steps_sharded_and_plain_parameters(two, which):
    two(on_ranks_plain_beside_sharded, which)


def on_ranks_sparse_over_nccl():
    model = DistributedDataParallel(nn.Embedding(4, 2, sparse=True))
    with (
        patch.object(dist, "get_backend", return_value="nccl"),
        pytest.raises(RuntimeError, match=r"(?i)sparse.*NCCL|NCCL.*sparse"),
    ):
        updater = Updater(model, plain_sgd()(model.parameters()), accum_steps=2)
        updater.apply(model(torch.tensor([1])).sum())
        updater.flush()


def test_sparse_gradients_over_nccl_are_refused_by_name(two):
    two(on_ranks_sparse_over_nccl)


def on_ranks_resume_memory(folder):
    def make():
        model = fully_shard(
            nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))), mesh=init_device_mesh("cpu", (2,))
        )
        return Updater(model, torch.optim.AdamW(model.parameters()))

    saved, resumed = make(), make()
    saved.apply(saved.model(torch.ones(1, 128)).sum())
    dcp.save({"model": saved.model, "updater": saved}, checkpoint_id=folder)
    peak = peak_bytes(lambda: dcp.load({"model": resumed.model, "updater": resumed}, checkpoint_id=folder))
    shards = sum(each.to_local().numel() for each in resumed.model.parameters())
    assert resumed.num_updates == 1
    assert 4 + peak / shards < 17, f"{4 + peak / shards:.1f} bytes per parameter, where training takes 16"


def test_a_sharded_resume_needs_no_more_memory_than_training(two, tmp_path):
    two(on_ranks_resume_memory, str(tmp_path))
