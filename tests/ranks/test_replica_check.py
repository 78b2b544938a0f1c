"""The error for replicas that differ. Each `on_ranks_*` function runs on every rank."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from bench.counting import Operators
from helpers import Weights, batches, loss_of, plain_sgd, push
from joined import Branched, no_warnings, sharded
from updaters import Updater, UpdaterCuda


@torch.no_grad()
def flip(tensor, rng):
    """One bit that is not the exponent's highest, so that the value stays finite."""
    words = tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    words[tuple(map(rng.randrange, tensor.shape))] ^= 1 << rng.randrange(8 * tensor.itemsize - 2)


def build(model, cls=Updater, wraps=False, **fields):
    fields |= {} if wraps else {"process_group": dist.group.WORLD}
    return cls(DistributedDataParallel(model) if wraps else model, plain_sgd(0.01)(model.parameters()), **fields)


def on_ranks_one_bit():
    for rng in map(random.Random, range(24)):
        shapes = [rng.choice([(), (3,), (4,), (2, 3, 2, 2)]) for _ in range(8)]
        dtypes = rng.choices([torch.bfloat16, torch.float32, torch.float64], k=8)
        model = Weights(*(torch.zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)))
        model.w[7].requires_grad_(False)
        updater = build(model, rng.choice([Updater, UpdaterCuda]), rng.random() < 0.5, shard_state=rng.random() < 0.5)
        index, odd = rng.randrange(8), rng.randrange(3)
        for weight in model.w[index::3] if dist.get_rank() == odd else ():
            flip(weight, rng)
        with pytest.raises(RuntimeError, match=rf"differ .* first is w\.{index}, on rank {odd} against the majority"):
            push(updater, *[1.0] * 8)
        assert updater.num_updates == 0


def test_one_flipped_bit_is_found_with_its_parameter_and_its_rank(three):
    three(on_ranks_one_bit)


def on_ranks_later():
    updater = build(Weights(torch.ones(4), torch.ones(4)), UpdaterCuda)
    push(updater, 1.0, 1.0)
    updater.flush()
    with no_warnings(), Operators(updater.model.parameters()) as seen:
        for update in range(2, 200):
            seen.next_step()
            push(updater, float(dist.get_rank()), 1.0)
            if update == 100 and dist.get_rank():
                flip(updater.model.w[1], random.Random(0))
                updater.model.w[1].data[0] += 1
    assert (seen.stalls, seen.count("allgather")) == (0, 198 + 1)
    with pytest.raises(RuntimeError, match=r"differ .* w\.1, on rank 1 against rank 0"):
        for _ in range(102):
            push(updater, 1.0, 1.0)
    with pytest.raises(RuntimeError, match="check_replicas=False"):
        push(updater, 1.0, 1.0)
    updater.check_replicas = False
    assert not push(updater, 1.0, 1.0).skipped


def test_every_100th_update_is_checked_without_a_stall(two):
    two(on_ranks_later)


def on_ranks_healthy():
    """Equal values may lie in memory in different ways, and buffers and ignored parameters may differ."""
    model = Weights(torch.arange(24.0).view(2, 3, 2, 2), torch.full((2,), torch.nan), torch.zeros(0), torch.ones(2))
    model.register_buffer("seen", torch.zeros(()))
    updater = build(model)
    if dist.get_rank():
        model.to(memory_format=torch.channels_last).seen += 1
        model.w[3].data = torch.ones(3)[1:]
    ignoring = nn.Linear(4, 3)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ignoring, ["bias", "expert", ".expert"])
    ignoring.bias.requires_grad_(False).fill_(dist.get_rank())
    ignoring.expert = nn.Parameter(distribute_tensor(torch.arange(2.0), init_device_mesh("cpu", (2,)), [Shard(0)]))
    with no_warnings():
        push(updater, 1.0, None, None, 1.0)
        other = build(ignoring, wraps=True)
        other.apply(loss_of(other.model, batches(1)[0]))


def test_a_healthy_run_passes(two):
    two(on_ranks_healthy)


def on_ranks_hybrid(damaged):
    model = sharded(Branched(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    updater = Updater(model, plain_sgd()(model.parameters()))
    if damaged and dist.get_rank() == 3:
        flip(model.down.weight.to_local(), random.Random(0))
    with pytest.raises(RuntimeError, match=r"down\.weight, on rank 3 against rank 1") if damaged else no_warnings():
        updater.apply(loss_of(model, batches(1)[0]))


@pytest.mark.parametrize("damaged", [False, True])
def test_hybrid_sharding_compares_the_ranks_that_have_the_same_shard(four, damaged):
    four(on_ranks_hybrid, damaged)
