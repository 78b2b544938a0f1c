"""Our Muon step on sharded matrices. The reference is torch's own step on whole ones, in one process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from bench import muon as benchmark
from helpers import Spy, Weights, assert_identical, push
from joined import sharded
from updaters import Average, Updater, UpdaterCuda, UpdaterCudaWithScaler
from updaters._step import stacks

# Rows that do not divide, that leave a rank empty, and enough of them for 8 bits.
SHAPES = [(67, 64), (64, 96), (67, 64), (1, 4096), (2, 9), (7, 7), (7, 7), (7, 7), (12, 1)]
EVEN = [(8, 12), (12, 8), (8, 12), (8, 8)]
CLASSES = {cls.__name__: cls for cls in (Updater, UpdaterCuda, UpdaterCudaWithScaler)}


def matrices(seed, shapes=SHAPES, dtype=torch.float32):
    chance = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=chance) / 10).bfloat16().to(dtype) for shape in shapes]


def build(model, cls=Updater, **fields):
    return cls(model, torch.optim.Muon(model.parameters(), lr=0.02), **fields)


def train(updater, seeds, shapes=SHAPES):
    for seed in seeds:
        push(updater, *matrices(seed, shapes))
    return updater


def assert_follows_torch(updater, seeds, shapes=SHAPES, tolerance=0.03):
    model = Weights(*matrices(0, shapes))
    optimizer = torch.optim.Muon(model.parameters(), lr=0.02)
    for seed in seeds:
        model(*matrices(seed, shapes)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), updater.clip_value or math.inf)
        optimizer.step()
        optimizer.zero_grad()
    weights = updater.export_weights()
    if dist.get_rank() == 0:
        for start, actual, wanted in zip(matrices(0, shapes), weights.values(), model.w, strict=True):
            assert (actual - wanted).norm() < tolerance * (wanted - start).norm(), start.shape


def give_gradients(model, seed, shapes):
    for weight, grad in zip(model.w, matrices(seed, shapes), strict=True):
        weight.grad = distribute_tensor(grad, weight.device_mesh, weight.placements, src_data_rank=None)


def on_ranks_follow(cls, dtype, bits):
    exact_mean = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    model = sharded(Weights(*matrices(0, dtype=dtype)), mp_policy=exact_mean)
    updater = train(build(model, CLASSES[cls], state_bits=bits, clip_value=1.0), [1, 2])
    assert push(updater, *[math.nan if dist.get_rank() else 1.0] * len(SHAPES)).skipped
    assert_follows_torch(train(updater, [3]), [1, 2, 3], tolerance=0.05 if bits == 8 else 0.03)
    assert updater.step_names == ("plain" if bits == 8 and cls != "Updater" else "kernels",)  # Triton needs a GPU.
    assert sum("momentum_buffer_8bit" in state for state in updater.optimizer.state.values()) == (4 if bits == 8 else 0)


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(
    ("cls", "dtype"),
    [("Updater", torch.bfloat16), ("UpdaterCuda", torch.float32), ("UpdaterCudaWithScaler", torch.bfloat16)],
    ids=str,
)
def test_under_fsdp2_muon_follows_torchs_in_one_process(three, cls, dtype, bits):
    three(on_ranks_follow, cls, dtype, bits)


def on_ranks_layouts():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    hybrid = fully_shard(Weights(*matrices(0, EVEN)), mesh=grid)
    mixed = sharded(Weights(*matrices(0, EVEN)), shard_placement_fn=lambda weight: Shard(int(len(weight) == 8)))
    for model in (hybrid, mixed):
        updater = train(build(model), [1, 2], EVEN)
        assert updater.step_names == ("kernels",)
        assert_follows_torch(updater, [1, 2], EVEN)

    tiles = Weights()
    tiles.w.extend(nn.Parameter(distribute_tensor(each, grid, [Shard(0), Shard(1)])) for each in matrices(0, EVEN))
    with pytest.raises(ValueError, match="split in more than one way"):
        build(tiles, state_bits=8)
    updater = build(tiles)
    give_gradients(tiles, 1, EVEN)
    updater.apply_gradients()
    assert updater.step_names == ("plain",)
    assert_follows_torch(updater, [1], EVEN, tolerance=0.1)  # torch's step rounds each rank's partial products.


def test_hybrid_sharding_and_columns_take_our_step_and_tiles_take_torchs(four):
    four(on_ranks_layouts)


def on_ranks_work(bucket, exchanges):
    """One matrix costs as much as the eight others together, though it has half of their elements."""
    shapes, products = [(16, 16)] + [(8, 8)] * 8, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "_BUCKET", bucket)
        updater = train(build(sharded(Weights(*matrices(0, shapes))), watch_every=1), [1], shapes)
    give_gradients(updater.model, 2, shapes)
    seen = []
    with (
        Spy(lambda name, _: seen.append(name)),
        Spy(lambda name, given: products.append(given["self"].shape) if name == "aten.bmm.default" else None),
    ):
        updater.apply_gradients()
    assert sum(name.startswith("c10d.alltoall") for name in seen) == exchanges
    costs = [None, None]
    dist.all_gather_object(costs, sum(count * size**3 for count, size, _ in products) // 5)
    assert sorted(costs) == ([4096, 4096] if exchanges == 2 else [2048, 6144])
    assert_follows_torch(updater, [1, 2], shapes)


@pytest.mark.parametrize(("bucket", "exchanges"), [(2**24, 2), (128, 6)])
def test_each_matrix_is_orthogonalised_once_with_two_exchanges_for_a_bucket(two, bucket, exchanges):
    two(on_ranks_work, bucket, exchanges)


def on_ranks_with_shard_state():
    model, products = Weights(*[torch.eye(8)] * 4, torch.ones(1000)), []
    optimizers = [torch.optim.Muon(model.w[:4].parameters(), ns_steps=1), torch.optim.AdamW([model.w[4]])]
    updater = Updater(model, optimizers, process_group=dist.group.WORLD, shard_state=True)
    with Spy(lambda name, given: products.append(len(given["self"])) if name == "aten.bmm.default" else None):
        push(updater, *[torch.randn(8, 8)] * 4, 1.0)
    assert products == [2]


def test_with_shard_state_each_rank_stacks_its_own_matrices(two):
    two(on_ranks_with_shard_state)


def on_ranks_other_orders():
    model = sharded(Weights(*matrices(0, EVEN)))
    updater = Updater(model, torch.optim.Muon(list(model.w)[:: -1 if dist.get_rank() else 1], lr=0.02))
    train(updater, [1, 2], EVEN)
    expected = train(build(sharded(Weights(*matrices(0, EVEN)))), [1, 2], EVEN).model
    assert_identical([each.to_local() for each in model.w], [each.to_local() for each in expected.w])


def test_the_ranks_may_list_the_matrices_in_other_orders(two):
    two(on_ranks_other_orders)


def on_ranks_other_gradients():
    """Rank 1 lacks a gradient, and later gets its first. So it alone has to read that the update is skipped."""
    model = sharded(Weights(*matrices(0, EVEN)))
    updater, start = build(model, UpdaterCuda), model.w[0].to_local().detach().clone()
    give_gradients(model, 1, EVEN)
    if dist.get_rank():
        model.w[0].grad = None
    updater.apply_gradients()
    assert torch.equal(model.w[0].to_local(), start) == bool(dist.get_rank())

    before = [each.to_local().detach().clone() for each in model.w]
    assert push(updater, *[math.nan] * len(EVEN)).skipped
    assert_identical([each.to_local() for each in model.w], before)
    assert train(updater, [2], EVEN).num_updates == 2


def test_ranks_with_other_gradients_make_the_same_collectives(two):
    two(on_ranks_other_gradients)


def on_ranks_transposed():
    """Rank 1 has one row, for which both layouts are the same."""
    shapes = [(3, 8)]
    updater = train(build(sharded(Weights(*matrices(0, shapes)))), [1], shapes)
    give_gradients(updater.model, 2, shapes)
    (weight,), (state,) = updater.model.w, updater.optimizer.state.values()
    weight.grad, state["momentum_buffer"] = (x.T.contiguous().T for x in (weight.grad, state["momentum_buffer"]))
    assert weight.grad.to_local().is_contiguous() == bool(dist.get_rank())
    updater.apply_gradients()
    assert updater.step_names == ("kernels",)
    assert_follows_torch(updater, [1, 2], shapes)


def test_a_layout_that_is_wrong_on_one_rank_alone_does_not_part_the_ranks(two):
    two(on_ranks_transposed)


def on_ranks_resume(folder, bits):
    def new(wrap=sharded, **fields):
        model = wrap(Weights(*matrices(0, dtype=torch.bfloat16)))
        return build(model, state_bits=bits, averages=[Average(0.5)], **fields)

    first, second = train(new(), [1, 2]), new()
    owned = new(lambda model: model, process_group=dist.group.WORLD, shard_state=True)
    first.save(folder)
    for updater in (second, owned):
        updater.load(folder)
    for updater in (first, second, owned):
        assert train(updater, [3]).step_names == ("kernels",)
    for average in (None, 0):
        assert_identical(second.export_weights(average=average), first.export_weights(average=average))
    assert_follows_torch(owned, [1, 2, 3], tolerance=0.05)
    owned.save(folder)
    second.load(folder)
    assert_identical(second.export_weights(), owned.export_weights())
    assert_follows_torch(train(second, [4]), [1, 2, 3, 4], tolerance=0.05)


@pytest.mark.parametrize("bits", [8, 32])
def test_a_run_goes_from_fsdp2_to_shard_state_and_back(two, tmp_path, bits):
    two(on_ranks_resume, tmp_path / "run", bits)


def on_ranks_benchmark():
    counts, times = benchmark.under_fsdp2(Updater, benchmark.layers(1, 16), torch.device("cpu"), rounds=1)
    assert counts["ours"] <= 8 < 100 < counts["torch"]
    assert times.keys() == counts.keys()


def test_twelve_matrices_take_few_collectives(two):
    two(on_ranks_benchmark)
