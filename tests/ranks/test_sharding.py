"""FSDP2 and tensor parallelism. Each `on_ranks_*` function runs on every rank, for the test that follows it."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3, adaptive_clip_grad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bench.counting import Operators
from helpers import OPTIMIZERS, Kind, Weights, assert_same_weights, batches, plain_sgd, push, stepped, values
from joined import CLIP, STEPS, Branched, check, loss_on, sharded, train, whole
from updaters import NonFiniteError, SkipSpikes, Updater, UpdaterCudaWithScaler, UpdaterWithScaler, create_updater

EAGER = Kind(UpdaterWithScaler, "cpu")
both = pytest.mark.parametrize("which", [Kind(Updater, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")], ids=str)

CLIPS = {
    "norm": ({}, None),
    "value": ({"clip_fn": "value", "clip_value": 0.05}, partial(torch.nn.utils.clip_grad_value_, clip_value=0.05)),
    "agc": ({"clip_fn": "agc", "clip_value": 0.1}, partial(adaptive_clip_grad, clip_factor=0.1)),
    "transform": ({"transforms": [lambda grads: None]}, None),
}


def split(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def on_ranks_fsdp(which, optimizer, clip, weighted, dtype):
    fields, reference = CLIPS[clip]
    fields = {"clip_value": CLIP, "accum_steps": STEPS, "fuse": "torch", **fields}
    updater = which.build(sharded(Branched().to(dtype)), optimizer, **fields)
    with Operators() as seen:
        results = train(updater, dist.get_rank(), weighted)
    assert bool(seen.count("_fused_")) == (optimizer == "adamw")
    check(
        updater,
        results,
        range(2),
        weighted,
        1e-5 if dtype is torch.float32 else 1e-3,
        optimizer=optimizer,
        clip=reference,
    )


@both
@pytest.mark.parametrize(
    ("optimizer", "clip", "weighted", "dtype"),
    [
        *(("sgd", clip, True, torch.float32) for clip in CLIPS),
        ("sgd", "norm", False, torch.float32),
        ("adamw", "norm", True, torch.float32),
        ("adamw", "norm", True, torch.float16),
    ],
)
def test_fsdp2_equals_one_process(two, which, optimizer, clip, weighted, dtype):
    two(on_ranks_fsdp, which, optimizer, clip, weighted, dtype)


def on_ranks_float16_policy():
    model = sharded(Branched(), mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    assert type(create_updater(model, plain_sgd()(model.parameters()))) is UpdaterWithScaler
    updater = EAGER.build(model, "sgd", clip_value=CLIP, accum_steps=STEPS)
    check(updater, train(updater, dist.get_rank()), range(2), tolerance=3e-4, optimizer="sgd")


def test_a_float16_policy_gets_a_scaler(two):
    two(on_ranks_float16_policy)


def on_ranks_meshes(which, layout, clip):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("outer", "inner"))
    place, shares, rank = {
        # Both ranks take the share that has the NaN.
        "tp": (partial(split, mesh=mesh["inner"]), [1], 1),
        "hsdp": (partial(sharded, mesh=mesh), range(4), dist.get_rank()),
        # `gain` is on the outer mesh alone, and the layers on both.
        "fsdp and tp": (
            lambda model: sharded(split(model, mesh["inner"]), mesh["outer"]),
            range(2),
            mesh["outer"].get_local_rank(),
        ),
    }[layout]
    fields, reference = CLIPS[clip]
    optimizer = "sgd" if clip == "agc" else "adamw"
    updater = which.build(place(Branched()), optimizer, **{"clip_value": CLIP, **fields}, accum_steps=STEPS)
    # torch 2.9 gathers uneven strided shards in a wrong order, so the reference goes through the same sharding.
    check(updater, train(updater, rank), shares, place=place, optimizer=optimizer, clip=reference)


@both
@pytest.mark.parametrize("clip", ["norm", "agc"])
def test_tensor_parallelism_beside_a_plain_parameter(two, which, clip):
    two(on_ranks_meshes, which, "tp", clip)


@both
@pytest.mark.parametrize("clip", ["norm", "agc"])
@pytest.mark.parametrize("layout", ["hsdp", "fsdp and tp"])
def test_two_dimensional_meshes(four, which, layout, clip):
    four(on_ranks_meshes, which, layout, clip)


def on_ranks_norms(order):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    model, gradients = Weights(torch.zeros(5), torch.zeros(1), torch.zeros(3), torch.zeros(2)), torch.randn(11)
    shard = [Shard(0)]
    for index, (where, placements) in enumerate(
        [(mesh["rows"], shard), (mesh["columns"], shard), (mesh["rows"], None)]
    ):
        model.w[index] = torch.nn.Parameter(distribute_tensor(model.w[index].data, where, placements))
    updater = EAGER.build(model, partial(torch.optim.SGD, lr=1.0, foreach=False), norm_type=order, clip_value=0.1)
    updater.clip_params_fn = lambda: list(model.w)[:2]

    loss = 0
    for index, (weight, gradient) in enumerate(zip(model.w, gradients.split([5, 1, 3, 2]), strict=True)):
        if index == 2:  # Replicated, with a gradient that is a partial sum, as sequence parallelism leaves it.
            loss = loss + (weight.to_local(grad_placements=[Partial()]) * gradient / 2).sum()
        else:
            loss = (
                loss
                + ((weight.redistribute(placements=[Replicate()]).to_local() if index < 2 else weight) * gradient).sum()
            )
    assert values(updater.apply(loss).grad_norm) == pytest.approx(gradients.norm(order).item())
    gradients[:6] *= 0.1 / gradients[:6].norm(order)
    torch.testing.assert_close(torch.cat(list(whole(model.w))), -gradients)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_the_norm_spans_parameters_on_different_meshes(four, order):
    four(on_ranks_norms, order)


def on_ranks_one_shard(which):
    updater = which.build(sharded(Weights([0.0, 0.0])), plain_sgd(), max_skips=2)
    assert values(push(updater, [1.0, math.inf]).nonfinite)
    assert values(whole(updater.model.w)[0]) == [0.0, 0.0]
    with pytest.raises(NonFiniteError, match=r"w\.0"):
        push(updater, [1.0, math.inf])
        updater.flush()
    assert updater.scaler is None or updater.scaler.get_scale() == 256.0


@both
def test_an_overflow_in_one_shard_stops_all(two, which):
    two(on_ranks_one_shard, which)


def resumable(name, dtype):
    make = partial(create_optimizer_v2, opt=name, lr=0.01) if name == "radam" else OPTIMIZERS[name]
    updater = EAGER.build(sharded(Branched(branches=True).to(dtype)), lambda each: make(list(each)), clip_value=CLIP)
    updater.transforms = [SkipSpikes()]
    updater.scheduler = torch.optim.lr_scheduler.MultiStepLR(updater.optimizer, [1, 3], 0.5)
    return updater


def on_ranks_save_or_load(folder, name, dtype, action):
    def advance(data):  # Every rank has the same batch, so that their number does not matter.
        for batch in data:
            updater.apply(loss_on(updater.model, batch))

    updater = resumable(name, dtype)
    state = {"model": updater.model, "updater": updater}
    if action == "save":
        advance(batches(4)[:2])
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
    advance(batches(4)[2:])
    masters = whole(stepped(updater))
    assert (updater.num_updates, updater.get_average_lr()) == (4, updater.optimizer.param_groups[0]["initial_lr"] / 4)
    assert len(updater.optimizer.state) == 5
    if action == "save" and dist.get_rank() == 0:
        torch.save(list(masters), f"{folder}/end.pt")
    elif action != "save":
        tolerance = 0 if dist.get_world_size() == 2 else 1e-6
        assert_same_weights(masters, torch.nn.ParameterList(torch.load(f"{folder}/end.pt")), tolerance, tolerance)


@pytest.mark.parametrize(
    ("name", "dtype"), [("adamw", torch.bfloat16), ("sgd", torch.float32), ("radam", torch.float32)]
)
def test_a_new_updater_resumes_through_dcp_on_two_or_four_ranks(two, four, tmp_path, name, dtype):
    two(on_ranks_save_or_load, str(tmp_path), name, dtype, "save")
    for ranks in (two, four):
        ranks(on_ranks_save_or_load, str(tmp_path), name, dtype, "load")


def on_ranks_ema():
    ema = ModelEmaV3(Branched(), decay=0.5)
    ema.module = sharded(ema.module)
    updater = EAGER.build(sharded(Branched().half()), "sgd", ema=ema)
    updater.apply(loss_on(updater.model, batches(1)[0]))
    assert_same_weights(whole(ema.parameters()), whole(stepped(updater)), atol=1e-7)


def test_a_sharded_ema_is_fed_from_sharded_masters(two):
    two(on_ranks_ema)


def on_ranks_refusals():
    model = FullyShardedDataParallel(Branched(), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match=r"FullyShardedDataParallel.*fully_shard"):
        EAGER.build(model)
    updater = EAGER.build(sharded(Weights([0.0, 0.0])), accum_steps=2)
    updater.model.set_requires_gradient_sync(False)
    with pytest.raises(ValueError, match="set_requires_gradient_sync"):
        for weight in (1, 2):
            push(updater, [1.0, 1.0], weight=weight)


def test_fsdp1_and_weights_on_hidden_gradients_are_refused(two):
    two(on_ranks_refusals)


def on_ranks_held_gradients(setting, dtype):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    model = sharded(Weights([0.0, 0.0]), mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    updater, sync = EAGER.build(model, plain_sgd(), accum_steps=2), getattr(model, setting)
    sync(False)
    push(updater, [64.0, 64.0])
    with pytest.raises(RuntimeError, match=rf"{setting}.*flush\(\)"):
        updater.flush()
    updater.reset()

    push(updater, [2.0 * dist.get_rank(), 1.0])
    loss = model([3.0, 5.0])
    with pytest.raises(RuntimeError, match=rf"{setting}.*this call"):
        updater.apply(loss)
    sync(True)
    updater.apply(loss)
    assert (updater.flush(), values(whole(model.w)[0])) == (None, [-2.0, -3.0])


@pytest.mark.parametrize("setting", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_that_fsdp2_holds_back_are_neither_lost_nor_leaked(two, setting, dtype):
    two(on_ranks_held_gradients, setting, dtype)


def on_ranks_writes_to_shards(folder, how):
    def make(value):
        return sharded(Weights(torch.full((3,), value, dtype=torch.bfloat16)))

    updater = EAGER.build(make(0.0), plain_sgd())
    push(updater, [1.0] * 3)
    if how == "dcp":
        dcp.save(make(5.0).state_dict(), checkpoint_id=folder)
        dcp.load(updater.model.state_dict(), checkpoint_id=folder)
    else:
        with torch.no_grad():
            updater.model.w[0].to_local().fill_(5.0)
    push(updater, [1.0] * 3)
    assert values(whole(updater.model.w)[0]) == [4.0] * 3


@pytest.mark.parametrize("how", ["dcp", "to_local"])
def test_a_write_to_the_shards_reaches_the_masters(two, tmp_path, how):
    two(on_ranks_writes_to_shards, str(tmp_path), how)


def on_ranks_gathered_weights(which):
    ema = torch.optim.swa_utils.AveragedModel(Weights([0.0, 0.0]))
    sharded(ema.module)
    updater = which.build(sharded(Weights([0.0, 0.0])), plain_sgd(), accum_steps=2, ema=ema)
    for _ in range(5):
        updater.after_step(id, push(updater, [1.0, 1.0]))
    with torch.no_grad():
        assert values(updater.model([1.0, 0.0])) == -2.0  # The root stays gathered after this.
        updater.flush()
        assert values(updater.model([1.0, 0.0])) == -3.0
    assert values(whole(ema.module.w)[0]) == [-2.0, -2.0]


@both
def test_the_ema_and_flush_see_past_a_gathered_root(two, which):
    two(on_ranks_gathered_weights, which)


def on_ranks_counters_in_groups(folder, name, saved_after):
    def make():
        return EAGER.build(sharded(Branched()), lambda each: create_optimizer_v2(list(each), name, lr=0.01))

    unbroken, resumed, data = make(), make(), batches(4)
    for index, batch in enumerate(data):
        if index == saved_after:
            dcp.save({"model": unbroken.model, "updater": unbroken}, checkpoint_id=folder)
            dcp.load({"model": resumed.model, "updater": resumed}, checkpoint_id=folder)
        for updater in (unbroken, resumed)[: 1 + (index >= saved_after)]:
            updater.apply(loss_on(updater.model, batch))
    assert_same_weights(whole(resumed.model.parameters()), whole(unbroken.model.parameters()), 0, 0)


@pytest.mark.parametrize("name", ["lamb", "adan"])
@pytest.mark.parametrize("saved_after", [0, 2])
def test_dcp_restores_a_count_that_the_first_step_puts_in_the_group(two, tmp_path, name, saved_after):
    two(on_ranks_counters_in_groups, str(tmp_path), name, saved_after)
