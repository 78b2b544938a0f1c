"""Our kernels and 8-bit state across ranks. Each `on_ranks_*` function runs on every rank."""

from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from helpers import Kind, assert_identical, assert_same_weights, batches, joined, plain_loop
from joined import CLIP, STEPS, Branched, assert_ranks_agree, check, loss_on, no_warnings, sharded, train, whole
from updaters import Updater, UpdaterWithScaler

EAGER = Kind(Updater, "cpu")
WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp": sharded,
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def on_ranks_kernels(wrapper, optimizer, dtype):
    ema, expected = ModelEmaV3(Branched(), decay=0.5), ModelEmaV3(Branched(), decay=0.5)
    ema.module = sharded(ema.module) if wrapper == "fsdp" else ema.module
    model = WRAPPERS[wrapper](Branched().to(dtype))
    with no_warnings():
        updater = Kind(UpdaterWithScaler, "cpu").build(model, optimizer, clip_value=CLIP, accum_steps=STEPS, ema=ema)
        results = train(updater, dist.get_rank())
    assert updater.step_names == ("kernels",)
    tolerance, counts = 1e-5 if dtype is torch.float32 else 1e-3, iter((1, 2))
    check(
        updater,
        results,
        range(2),
        True,
        tolerance,
        optimizer=optimizer,
        after=lambda x: expected.update(x, next(counts)),
    )
    assert_same_weights(whole(ema.parameters()), expected, atol=tolerance)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_kernels_equal_one_process(two, wrapper, optimizer, dtype):
    two(on_ranks_kernels, wrapper, optimizer, dtype)


class Wide(nn.Sequential):
    """Three tensors are large enough for 8 bits. Their rows are whole blocks, odd in length, and too few to share."""

    def __init__(self):
        torch.manual_seed(0)
        sizes = [4, 64, 67, 64, 3]
        super().__init__(*(nn.Linear(*pair) for pair in pairwise(sizes)))
        self.row = nn.Parameter(torch.randn(1, 4096))

    def forward(self, inputs):
        for layer in self:
            inputs = layer(inputs.tanh())
        return inputs * self.row.square().mean()


def narrow(wrap, dtype, bits=8, optimizer="adamw"):
    return EAGER.build(wrap(Wide().to(dtype)), optimizer, state_bits=bits)


def advance(updater, data):
    for batch in data:
        updater.apply(loss_on(updater.model, batch))


def on_ranks_replicas(wrapper, dtype):
    updater = narrow(WRAPPERS[wrapper], dtype)
    updater.accum_steps = 2
    torch.manual_seed(dist.get_rank())
    advance(updater, batches(9, seed=dist.get_rank()))
    updater.flush()
    assert sum("exp_avg_8bit" in state for state in updater.optimizer.state.values()) == 3
    assert_ranks_agree(updater)


@dtypes
@pytest.mark.parametrize("wrapper", ["ddp", "ddp views"])
def test_replicas_with_8_bit_state_stay_identical(two, wrapper, dtype):
    two(on_ranks_replicas, wrapper, dtype)


def distance(model, other):
    pairs = zip(whole(model.parameters()), whole(other.parameters()), strict=True)
    return torch.stack([(one.float() - two.float()).norm() for one, two in pairs])


def on_ranks_near_one_process(optimizer, dtype):
    shares = [batches(6, seed=rank) for rank in range(2)]
    data, start = list(map(joined, zip(*shares, strict=True))), Wide().to(dtype)
    updater, alone = (
        narrow(sharded, dtype, optimizer=optimizer),
        narrow(lambda model: model, dtype, optimizer=optimizer),
    )
    advance(updater, shares[dist.get_rank()])
    advance(alone, data)
    exact = plain_loop(data, optimizer, Wide().to(dtype).float())
    assert updater.step_names == ("kernels",)
    # Each tensor misses the exact run by about as much as it does in one process, and by a small part of its way.
    errors, allowed = distance(updater.model, exact), 2 * distance(alone.model, exact) + 0.01 * distance(start, exact)
    assert (errors <= allowed).all(), (errors, allowed)
    assert errors.norm() < (0.03 if dtype is torch.float32 else 0.2) * distance(start, exact).norm()


@dtypes
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_shards_with_8_bit_state_train_as_one_process_does(two, optimizer, dtype):
    two(on_ranks_near_one_process, optimizer, dtype)


def state_of(updater):
    return {"model": updater.model, "updater": updater}


def gathered(updater):
    """The optimizer's state and the weights, as whole tensors."""
    state = updater.state_dict()["optimizer"]["state"]
    return {
        "state": {
            (index, key): getattr(x, "full_tensor", x.clone)()
            for index in sorted(state)
            for key, x in sorted(state[index].items())
        },
        "weights": [each.data for each in whole(updater.model.parameters())],
    }


def on_ranks_save(folder, dtype, bits):
    """Every rank has the same batches, so that their number does not matter."""
    updater = narrow(sharded, dtype, bits)
    advance(updater, batches(5)[:3])
    dcp.save(state_of(updater), checkpoint_id=f"{folder}/shards")
    saved = gathered(updater)
    advance(updater, batches(5)[3:])
    ended = gathered(updater)
    if dist.get_rank() == 0:
        torch.save({"saved": saved, "ended": ended}, f"{folder}/run.pt")


def assert_ends_near(updater, run):
    ends = [run["saved"]["weights"], run["ended"]["weights"], gathered(updater)["weights"]]
    saved, ended, ours = (torch.cat([each.float().flatten() for each in weights]) for weights in ends)
    assert updater.num_updates == 5
    assert (ours - ended).norm() < 0.1 * (ended - saved).norm()


def on_ranks_resume(folder, dtype):
    updater, run = narrow(sharded, dtype), torch.load(f"{folder}/run.pt")
    dcp.load(state_of(updater), checkpoint_id=f"{folder}/shards")
    assert_identical(gathered(updater), run["saved"])
    advance(updater, batches(5)[3:])
    if dist.get_world_size() == 2:
        assert_identical(gathered(updater), run["ended"])
    assert_ends_near(updater, run)  # The rounding's random bits depend on an element's place in its shard.


@dtypes
def test_8_bit_shards_resume_on_two_or_four_ranks(two, four, tmp_path, dtype):
    two(on_ranks_save, str(tmp_path), dtype, 8)
    for ranks in (two, four):
        ranks(on_ranks_resume, str(tmp_path), dtype)


def on_ranks_convert(folder, dtype, saved_bits, wanted_bits):
    updater, run = narrow(sharded, dtype, wanted_bits), torch.load(f"{folder}/run.pt")
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*exp_avg"):
        dcp.load(state_of(updater), checkpoint_id=f"{folder}/shards")
    assert (updater.num_updates, len(updater.optimizer.state)) == (0, 0)

    old = narrow(sharded, dtype, saved_bits)
    dcp.load(state_of(old), checkpoint_id=f"{folder}/shards")
    updater = EAGER.build(old.model, "adamw", state_bits=wanted_bits)
    updater.load_state_dict(old.state_dict())
    dcp.save(state_of(updater), checkpoint_id=f"{folder}/converted")

    updater = narrow(sharded, dtype, wanted_bits)
    dcp.load(state_of(updater), checkpoint_id=f"{folder}/converted")
    advance(updater, batches(5)[3:])
    assert_ends_near(updater, run)


@dtypes
@pytest.mark.parametrize(("saved_bits", "wanted_bits"), [(8, 32), (32, 8)])
def test_shards_of_the_other_width_are_refused_until_converted(two, tmp_path, dtype, saved_bits, wanted_bits):
    two(on_ranks_save, str(tmp_path), dtype, saved_bits)
    two(on_ranks_convert, str(tmp_path), dtype, saved_bits, wanted_bits)
