"""Files that versions 0.1.0 and 0.2.0 wrote on two ranks, with torch 2.9. Never rewrite them."""

import pytest
import torch
import torch.distributed as dist
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from helpers import DATA, Kind, assert_same_weights, batches, joined, net, plain_loop, run, stepped
from joined import whole
from updaters import SkipSpikes, Updater, UpdaterCudaWithScaler, UpdaterWithScaler


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def converted(shards, updater, folder):
    """The step in CHANGELOG.md, for a folder that `dcp.save` wrote of an updater. It runs in one process."""
    dcp_to_torch_save(DATA / shards, folder / "merged.pt")
    checkpoint = torch.load(folder / "merged.pt", weights_only=False)
    updater.model.load_state_dict(checkpoint["model"])
    updater.load_state_dict(checkpoint["updater"])
    updater.save(folder / "converted")
    return folder / "converted"


def full(cls, seed, wrap):
    """An updater that has every kind of state."""
    ema = ModelEmaV3(net(seed), decay=0.5)
    wrap(ema.module)
    updater = Kind(cls, "cpu").build(
        wrap(net(seed).bfloat16()),
        "adamw",
        clip_value=0.5,
        ema=ema,
        transforms=[SkipSpikes()],
        scaler_kwargs={"init_scale": 64.0, "growth_interval": 3},
    )
    cosine = CosineLRScheduler(updater.optimizer, 10, t_in_epochs=False)
    updater.scheduler = [cosine, torch.optim.lr_scheduler.MultiStepLR(updater.optimizer, [5])]
    return updater


def figures(updater):
    state = updater.state_dict()
    return {
        "masters": [each.data for each in whole(stepped(updater))],
        "ema": [each.data for each in whole(updater.ema.parameters())],
        "spikes": {key: state["updater"]["transforms"][0]["state"][key] for key in ("log_mean", "count")},
        "numbers": [updater.num_updates, updater.get_average_lr(), updater.scaler.get_scale()],
    }


def on_ranks_resume(cls, folder):
    """The checkpoint is `full` after three updates and a NaN batch. The other file has the rest of that run."""
    updater, pinned = full(cls, 1, sharded), torch.load(DATA / "format_1_sharded.pt")
    updater.load(folder)
    torch.testing.assert_close(figures(updater), pinned["saved"], atol=0, rtol=0)
    run(updater, pinned["batches"][dist.get_rank()])
    ended = figures(updater)
    assert ended["numbers"] == pytest.approx(pinned["ended"]["numbers"])
    for key in ("masters", "ema"):  # An update moves a weight by about 5e-3.
        torch.testing.assert_close(ended[key], pinned["ended"][key], atol=2e-4, rtol=0)


@pytest.mark.parametrize("cls", [UpdaterWithScaler, UpdaterCudaWithScaler])
def test_a_released_sharded_checkpoint_resumes(two, cls, tmp_path):
    two(on_ranks_resume, cls, converted("format_1_sharded", full(cls, 2, lambda x: x), tmp_path))


def in_8_bits(cls, wrap):
    """Only the middle weight is large enough for 8 bits."""
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 65), nn.Tanh(), nn.Linear(65, 3)
    return Kind(cls, "cpu").build(wrap(nn.Sequential(*layers).bfloat16()), "adamw", clip_value=0.5, state_bits=8)


def on_ranks_resume_in_8_bits(cls, folder):
    """The checkpoint is that updater after three updates."""
    updater, pinned = in_8_bits(cls, sharded), torch.load(DATA / "format_2_sharded.pt")
    updater.load(folder)
    model = updater.model
    for weight, saved in zip(model.parameters(), pinned["saved"]["state"], strict=True):
        state = {key: x.full_tensor() if x.ndim else x for key, x in updater.optimizer.state[weight].items()}
        torch.testing.assert_close(state, saved, atol=0, rtol=0)
    start = parameters_to_vector(pinned["saved"]["weights"]).float()
    assert torch.equal(parameters_to_vector(whole(model.parameters())).float(), start)
    run(updater, pinned["batches"][dist.get_rank()])
    end, expected = (parameters_to_vector(each).float() for each in (whole(model.parameters()), pinned["ended"]))
    assert (end - expected).norm() < 0.03 * (expected - start).norm()


@pytest.mark.parametrize("cls", [UpdaterWithScaler, UpdaterCudaWithScaler])
def test_a_released_sharded_checkpoint_resumes_in_8_bits(two, cls, tmp_path):
    two(on_ranks_resume_in_8_bits, cls, converted("format_2_sharded", in_8_bits(cls, lambda x: x), tmp_path))


def on_ranks_pickled_ddp(file, name):
    """A pickled DDP wrapper opens only in the torch that wrote it, so the file holds just the wrapper's hooks."""
    path, model = DATA / file, DistributedDataParallel(net())
    assert name in path.read_bytes()
    for hook in torch.load(path, weights_only=False):
        model.register_forward_hook(hook)
    shares = [batches(4, seed=rank) for rank in range(2)]
    run(Kind(Updater, "cpu").build(model, accum_steps=2), shares[dist.get_rank()])
    assert_same_weights(model, plain_loop([joined(shares[0][at : at + 2] + shares[1][at : at + 2]) for at in (0, 2)]))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("ddp_forward_hooks.pt", b"updaters.ddp\n_note_forward"),
        ("ddp_forward_hooks_0.2.0.pt", b"updaters._ranks.ddp\nnote_forward"),
    ],
)
def test_a_ddp_model_trains_with_the_hook_of_a_released_pickle(two, file, name):
    two(on_ranks_pickled_ddp, file, name)
