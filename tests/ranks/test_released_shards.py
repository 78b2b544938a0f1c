"""Files that versions 0.1.0 and 0.2.0 wrote on two ranks, with torch 2.9. Never rewrite them."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from helpers import DATA, Kind, assert_same_weights, batches, joined, net, plain_loop, run
from joined import whole
from updaters import SkipSpikes, Updater, UpdaterCudaWithScaler, UpdaterWithScaler


def full(cls, seed):
    """A sharded updater that has every kind of state."""
    mesh = init_device_mesh("cpu", (2,))
    ema = ModelEmaV3(net(seed), decay=0.5)
    fully_shard(ema.module, mesh=mesh)
    updater = Kind(cls, "cpu").build(
        fully_shard(net(seed).bfloat16(), mesh=mesh),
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
        "masters": [each.data for each in whole(updater.optimizer.param_groups[0]["params"])],
        "ema": [each.data for each in whole(updater.ema.parameters())],
        "spikes": state["updater"]["transforms"][0]["state"],
        "numbers": [updater.num_updates, updater.get_average_lr(), updater.scaler.get_scale()],
    }


def on_ranks_resume(cls):
    """The checkpoint is `full` after three updates and a NaN batch. The other file has the rest of that run."""
    updater, pinned = full(cls, seed=1), torch.load(DATA / "format_1_sharded.pt")
    dcp.load({"model": updater.model, "updater": updater}, checkpoint_id=DATA / "format_1_sharded")
    torch.testing.assert_close(figures(updater), pinned["saved"], atol=0, rtol=0)
    run(updater, pinned["batches"][dist.get_rank()])
    ended = figures(updater)
    assert ended["numbers"] == pytest.approx(pinned["ended"]["numbers"])
    for key in ("masters", "ema"):  # An update moves a weight by about 5e-3.
        torch.testing.assert_close(ended[key], pinned["ended"][key], atol=2e-4, rtol=0)


@pytest.mark.parametrize("cls", [UpdaterWithScaler, UpdaterCudaWithScaler])
def test_a_released_sharded_checkpoint_resumes(two, cls):
    two(on_ranks_resume, cls)


def on_ranks_resume_in_8_bits(cls):
    """The checkpoint is this updater after three updates. Only the middle weight is large enough for 8 bits."""
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 65), nn.Tanh(), nn.Linear(65, 3)
    model = fully_shard(nn.Sequential(*layers).bfloat16(), mesh=init_device_mesh("cpu", (2,)))
    updater = Kind(cls, "cpu").build(model, "adamw", clip_value=0.5, state_bits=8)
    pinned = torch.load(DATA / "format_2_sharded.pt")
    dcp.load({"model": model, "updater": updater}, checkpoint_id=DATA / "format_2_sharded")
    for weight, saved in zip(model.parameters(), pinned["saved"]["state"], strict=True):
        state = {key: x.full_tensor() if x.ndim else x for key, x in updater.optimizer.state[weight].items()}
        torch.testing.assert_close(state, saved, atol=0, rtol=0)
    start = parameters_to_vector(pinned["saved"]["weights"]).float()
    assert torch.equal(parameters_to_vector(whole(model.parameters())).float(), start)
    run(updater, pinned["batches"][dist.get_rank()])
    end, expected = (parameters_to_vector(each).float() for each in (whole(model.parameters()), pinned["ended"]))
    assert (end - expected).norm() < 0.03 * (expected - start).norm()


@pytest.mark.parametrize("cls", [UpdaterWithScaler, UpdaterCudaWithScaler])
def test_a_released_sharded_checkpoint_resumes_in_8_bits(two, cls):
    two(on_ranks_resume_in_8_bits, cls)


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
