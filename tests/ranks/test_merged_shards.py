"""A sharded checkpoint, merged into one file and resumed in one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from updaters import Updater


def layer(dtype):
    model = nn.Linear(64, 64, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    return model


def trained(model, bits, updates):
    updater = Updater(model, torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5), state_bits=bits)
    for _ in range(updates):
        updater.apply(model(torch.ones(1, 64, dtype=model.weight.dtype)).sum())
    return updater


def on_ranks_save(folder, dtype, bits, updates):
    model = fully_shard(layer(dtype), mesh=init_device_mesh("cpu", (2,)))
    dcp.save({"model": model, "updater": trained(model, bits, updates)}, checkpoint_id=folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("bits", "updates"), [(32, 0), (32, 1), (8, 1)])
def test_merged_shards_resume_in_one_process(two, tmp_path, dtype, bits, updates):
    two(on_ranks_save, tmp_path / "shards", dtype, bits, updates)
    dcp_to_torch_save(tmp_path / "shards", tmp_path / "merged.pt")
    saved, updater = torch.load(tmp_path / "merged.pt"), trained(model := layer(dtype), bits, 0)
    model.load_state_dict(saved["model"])
    updater.load_state_dict(saved["updater"])
    for _ in range(updates, 2):
        updater.apply(model.weight.sum())
    torch.testing.assert_close(model.weight, torch.full_like(model.weight, 0.375), atol=0.004, rtol=0)
