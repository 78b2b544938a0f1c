"""A sharded model that was built on the meta device, and got its memory after the updater was built."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from helpers import batches, net, run
from updaters import Updater


def on_ranks_to_empty(dtype):
    with torch.device("meta"):
        model = net().to(dtype)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    updater = Updater(model, torch.optim.AdamW(model.parameters()))
    for weight in model.to_empty(device="cpu").parameters():
        torch.nn.init.ones_(weight)
    if dtype is torch.float32:
        run(updater, batches(2))
        assert (model[2].weight.full_tensor() != 1).all()
    else:
        with pytest.raises(RuntimeError, match=r"meta device.*after to_empty"):
            run(updater, batches(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_trains_or_names_the_meta_device(two, dtype):
    two(on_ranks_to_empty, dtype)
