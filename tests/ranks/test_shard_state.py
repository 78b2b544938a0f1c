"""`shard_state`. Each `on_ranks_*` function runs on every rank. test_histories.py has the random runs."""

import copy
import gc
import inspect
import random
from functools import partial
from itertools import compress
from types import FunctionType, ModuleType

import pytest
import timm.optim
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from folders import DATA, STORAGES, Net, adamw
from helpers import Spy, Weights, assert_identical, batches, loss_of, on_any_torch, on_cpu, plain_sgd, push
from joined import no_warnings, sharded
from updaters import Average, Updater, UpdaterCuda, UpdaterCudaWithScaler
from updaters._ranks.owners import assign_evenly, orthogonalising_cost
from updaters._ranks.shardable import _PER_TENSOR


def build(storage="plain", shard_state=True, optimizer=adamw, cls=Updater, group=None, model=None, **fields):
    dtype, bits = STORAGES[storage]
    model = Net(dtype=dtype) if model is None else model
    fields = {"clip_value": 1.0, "averages": [Average(0.9)], "state_bits": bits, **fields}
    return cls(
        model, optimizer(model.parameters()), process_group=group or dist.group.WORLD, shard_state=shard_state, **fields
    )


def train(updater, count=3, seed=0):
    """All ranks get the same batches, whose mean has the same bits whether or not it is taken on an owner."""
    for batch in batches(count, seed=seed):
        updater.apply(loss_of(updater.model, batch))
    updater.flush()
    return updater


def both(*args, **fields):
    return [build(*args, shard_state=each, **fields) for each in (True, False)]


def outcome(updater):
    return on_cpu([dict(updater.model.state_dict()), updater.export_weights(), updater.export_weights(average=0)])


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def has_state(updater):
    optimizer = updater.optimizer
    return [bool(optimizer.state.get(each)) for group in optimizer.param_groups for each in group["params"]]


def held_bytes(updater):
    """The memory of all tensors that can be reached from the updater."""
    seen, waiting, sizes = {}, [updater], {}
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, type | ModuleType | FunctionType):
            seen[id(each)] = each
            waiting += gc.get_referents(each)
            if isinstance(each, torch.Tensor):
                sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    return sum(sizes.values())


def test_the_shares_differ_by_at_most_the_largest_tensor():
    for rng in map(random.Random, range(200)):
        owners, count, sizes = {}, rng.randint(2, 9), []
        for _ in range(rng.randint(1, 4)):  # Several optimizers, or layers that thaw later.
            new = [torch.empty(rng.choice([1, 10, 100]) * rng.randint(1, 9)) for _ in range(rng.randint(1, 20))]
            assign_evenly(new, owners, count, torch.Tensor.numel)
            sizes += new
            for tensors in (new, sizes):
                shares = [sum(x.numel() for x in tensors if owners[id(x)][1] == rank) for rank in range(count)]
                assert max(shares) - min(shares) <= max(x.numel() for x in tensors)


def test_muons_matrices_are_split_by_their_cost_as_far_as_memory_allows():
    def split(shapes, count):
        matrices, owners = [torch.empty(shape, device="meta") for shape in shapes], {}
        assign_evenly(matrices, owners, count, orthogonalising_cost)
        return [[tuple(x.shape) for x, owner in owners.values() if owner == rank] for rank in range(count)]

    square, flat = (64, 64), (16, 256)  # They are of one size, and the first costs four times as much.
    assert [each.count(square) for each in split([square, flat] * 4, 2)] == [2, 2]
    assert sorted(map(len, split([square, *[(1, 4096)] * 9], 2))) == [4, 6]
    for rng in map(random.Random, range(100)):
        shapes, count = [(rng.randint(1, 99), rng.randint(1, 99)) for _ in range(rng.randint(1, 40))], rng.randint(2, 9)
        sizes = [[rows * columns for rows, columns in each] for each in split(shapes, count)]
        assert max(map(sum, sizes)) <= sum(map(sum, sizes)) / count + max(rows * columns for rows, columns in shapes)


def on_ranks_muons_owners():
    model = Weights(*[torch.ones(8, 8), torch.ones(2, 32)] * 2)
    updater = build(model=model, optimizer=torch.optim.Muon)
    push(updater, *[1.0] * 4)
    assert sorted(x.shape for x in compress(model.w, has_state(updater))) == [(2, 32), (8, 8)]


def test_each_rank_gets_as_much_to_orthogonalise(two):
    two(on_ranks_muons_owners)


def on_ranks_one_owner(storage):
    updater = train(build(storage))
    assert [sum(each) for each in zip(*everyones(has_state(updater)), strict=True)] == [1] * 7
    owned = sum(each.numel() for each in compress(updater.model.parameters(), has_state(updater)))
    assert held_bytes(updater) - held_bytes(train(build(storage, averages=[]))) == 4 * owned
    for stateful in (updater, updater.optimizer):
        with pytest.raises(RuntimeError, match=r"updater\.save"):
            stateful.state_dict()
    with pytest.raises(ValueError, match="close"):
        Updater(updater.model, updater.optimizer)


@pytest.mark.parametrize("storage", STORAGES)
def test_one_rank_alone_has_each_tensors_state(three, storage):
    three(on_ranks_one_owner, storage)


def on_ranks_known_optimizers(library, folder):
    """With more ranks than tensors in a group, so that some optimizers get no gradient at all."""
    modules = [torch.optim] if library == "torch" else [x for _, x in inspect.getmembers(timm.optim, inspect.ismodule)]
    for name in set(_PER_TENSOR[library]) - {"SparseAdam"}:
        cls = next(x for each in modules if (x := getattr(each, name, None)) and x.__module__.startswith(library))

        def make(parameters, cls=cls):
            return cls([{"params": [each]} for each in parameters], lr=0.01)

        def run(updater, seeds):
            for seed in seeds:
                generator = torch.Generator().manual_seed(seed + 10 * dist.get_rank())
                push(updater, *(torch.randn(each.shape, generator=generator) for each in updater.model.w))
            return updater

        def new(shard_state, make=make):
            model, all_reduced = Weights(torch.ones(4, 3), torch.eye(5)), [lambda _: None]  # Both then round alike.
            return build(optimizer=make, shard_state=shard_state, model=model, fuse=False, transforms=all_reduced)

        first, resumed = run(new(True), range(3)), new(True)
        first.save(folder)
        resumed.load(folder)
        expected = outcome(run(new(False), range(7)))
        assert_identical([name, outcome(run(resumed, range(3, 7)))], [name, expected])
        if dist.get_rank() == 0:  # A folder with state that differed between ranks would be refused.
            model = Weights(torch.ones(4, 3), torch.eye(5))
            Updater(model, make(model.parameters()), averages=[Average(0.9)]).load(folder)
        dist.barrier()


@pytest.mark.parametrize("library", ["torch", *on_any_torch(each for each in _PER_TENSOR if each != "torch")])
def test_each_known_optimizer_gives_the_same_bits_and_resumes(three, library, tmp_path):
    three(on_ranks_known_optimizers, library, tmp_path / "run")


def on_ranks_sparse(folder):
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # Any compilation wraps SparseAdam's step.

    def run(shard_state):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Embedding(6, 2, sparse=True) for _ in range(2))
        updater = build(optimizer=torch.optim.SparseAdam, shard_state=shard_state, model=model)
        for step in range(3):
            updater.apply(sum(each(torch.tensor([step + dist.get_rank()])).square().sum() for each in model))
        updater.save(folder)
        return outcome(updater)

    assert_identical(run(True), run(False))


def test_sparse_gradients(two, tmp_path):
    two(on_ranks_sparse, tmp_path / "run")


def on_ranks_refusals():
    class Mine(torch.optim.SGD):
        pass

    def patched(parameters):
        optimizer = adamw(parameters)
        optimizer.step = partial(optimizer.step)
        return optimizer

    for make in (timm.optim.Lamb, timm.optim.Adafactor, torch.optim.LBFGS, Mine, patched):
        model = Net(dtype=torch.bfloat16)
        optimizer = make(model.parameters())
        with pytest.raises(ValueError, match="shard_state='force'"):
            Updater(model, optimizer, process_group=dist.group.WORLD, shard_state=True)
        assert optimizer.param_groups[0]["params"][0] is model.gain
    with no_warnings():
        forced, whole = (train(build(optimizer=Mine, shard_state=each)) for each in ("force", False))
    assert_identical(outcome(forced), outcome(whole))
    with pytest.raises(ValueError, match="Use apply"):
        forced.apply_closure(lambda: loss_of(forced.model, DATA[0]))
    with pytest.raises(ValueError, match="shards too"):
        build(optimizer=lambda each: ZeroRedundancyOptimizer(list(each), torch.optim.SGD), shard_state="force")
    for model, words in ((sharded(Net()), "FSDP2"), (Net(), "process_group")):
        with pytest.raises(ValueError, match=words):
            Updater(model, adamw(model.parameters()), shard_state=True)
    model = Weights([1.0], [1.0])
    model.w[1].data = model.w[0].data
    with pytest.raises(ValueError, match="shares its memory"):
        build(model=model)


def test_what_would_be_wrong_is_refused(two):
    two(on_ranks_refusals)


def on_ranks_hooks():
    updater = build()
    updater.optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="step hooks would see"):
        train(updater)


def test_step_hooks_get_a_warning(two):
    two(on_ranks_hooks)


def test_on_one_rank_it_does_nothing(kind):
    if kind.device == "xla":
        with pytest.raises(ValueError, match="shard_state does not run on XLA"):
            kind.build(shard_state=True)
        return
    updaters = [kind.build(Net(), timm.optim.Lamb, shard_state=each) for each in (True, False)]
    for updater in updaters:
        updater.apply(loss_of(updater.model, DATA[0]))
    assert_identical(*(each.state_dict() for each in updaters))


def on_ranks_transforms():
    seen = []

    def look(gradients):
        for name, weight in gradients.named_parameters():
            assert weight.dtype is weight.grad.dtype is torch.float32
            assert torch.equal(weight.bfloat16(), (param := updater.model.get_parameter(name)))
            assert param.grad is weight.grad
            seen.append(name)
            weight.grad = weight.grad + 0.1 * weight

    def decayed(each):
        nonlocal updater
        return outcome(train(updater := each))

    updater = None
    assert_identical(*map(decayed, both("masters", clip_value=None, transforms=[look])))
    assert len(seen) == 2 * 3 * 7
    updater = train(build("masters", transforms=[lambda _: None]))
    lean = held_bytes(train(build("masters")))
    assert held_bytes(updater) == lean  # The float32 copies of other ranks' weights last only as long as the call.
    updater.transforms = [lambda _: 1 / 0]
    with pytest.raises(ZeroDivisionError):
        train(updater)
    assert {type(each) for each in updater.model.parameters()} == {nn.Parameter}
    assert 0 <= held_bytes(updater) - lean <= 16  # The ranks' last message about stopping is still unread.


def test_transforms_see_every_gradient_in_float32(two):
    two(on_ranks_transforms)


def on_ranks_in_and_out(storage):
    updaters, edited = [train(each) for each in both(storage)], []
    precise = Net(seed=3).state_dict()
    for updater in updaters:
        before = outcome(updater)
        with updater.averaged():
            assert_identical(
                dict(updater.model.state_dict()), {k: v.to(before[0][k].dtype) for k, v in before[2].items()}
            )
        assert_identical(outcome(updater), before)
        assert bool(updater.export_weights(rank0_only=True)) == (dist.get_rank() == 0)
        with pytest.raises(ValueError, match=r"lacks|another rank") if updater.shard_state else no_warnings():
            updater.import_weights({} if dist.get_rank() and updater.shard_state else precise)
        updater.import_weights(precise)
        train(updater, 1).edit_weights(lambda name, weight, x=updater: (weight.mul_(0.9), edited.append(x.shard_state)))
        with torch.no_grad():
            updater.model.up.weight.clamp_(-0.05, 0.05)
        train(updater, 1)
    assert_identical(*map(outcome, updaters))
    assert_identical(*(each.export_weights(torch.bfloat16) for each in updaters))
    assert sum(everyones(sum(edited))) == 7
    for updater in updaters:
        updater.close()
    assert_identical(*([x.optimizer.state[each] for each in x.model.parameters()] for x in updaters))
    assert updaters[0].optimizer.state_dict()["state"].keys() == set(range(7))


@pytest.mark.parametrize("storage", STORAGES)
def test_weights_go_in_and_out_as_without_it(two, storage):
    two(on_ranks_in_and_out, storage)


def on_ranks_ema(cls):
    for make in (partial(ModelEmaV3, decay=0.5), torch.optim.swa_utils.AveragedModel):
        model = Net(dtype=torch.bfloat16)
        ema, twin = (make(copy.deepcopy(model).float()) for _ in range(2))
        updater = build("masters", cls=cls, model=model, ema=ema, averages=[])
        for _ in range(3):
            rounded = copy.deepcopy(train(updater, 1).model).float()
            twin.update(rounded, step=updater.num_updates) if hasattr(twin, "update") else twin.update_parameters(
                rounded
            )
        torch.testing.assert_close(ema.state_dict(), twin.state_dict())


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_an_ema_follows_the_models_own_weights(two, cls):
    two(on_ranks_ema, cls)


def on_ranks_whole_state(storage):
    whole, updater = train(build(storage, False)), build(storage)
    updater.model.load_state_dict(whole.model.state_dict())
    updater.load_state_dict(whole.state_dict())
    assert [sum(each) for each in zip(*everyones(has_state(updater)), strict=True)] == [1] * 7
    assert_identical(outcome(train(updater)), outcome(train(whole)))


@pytest.mark.parametrize("storage", STORAGES)
def test_load_state_dict_takes_a_whole_state(two, storage):
    two(on_ranks_whole_state, storage)


def on_ranks_other_counts(storage, folder):
    """All ranks get the same batches, so every power of 2 of them averages to the same bits."""
    pair, _ = dist.new_subgroups(2)
    alone, _ = dist.new_subgroups(1)
    unbroken, updater = build(storage, False, group=alone), build(storage)
    for seed, group in enumerate([pair, alone, dist.group.WORLD]):
        train(unbroken, seed=seed), train(updater, seed=seed)
        if dist.get_rank(updater.process_group) == dist.get_rank():
            updater.save(folder)
        dist.barrier()
        updater = build(storage, group=group, model=Net(seed=5, dtype=STORAGES[storage][0]))
        updater.load(folder)
        dist.barrier()
        assert_identical(outcome(updater), outcome(unbroken))
    keys = dist.checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert not any(key.startswith("rank") for key in keys)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_run_resumes_on_another_number_of_ranks(four, storage, tmp_path):
    four(on_ranks_other_counts, storage, tmp_path / "run")


def on_ranks_fsdp2(storage, folder):
    dtype, bits = STORAGES[storage]
    unbroken, first, last = train(build(storage, False)), train(build(storage)), build(storage)
    first.save(folder)
    model = sharded(Net(seed=5, dtype=dtype))
    middle = Updater(model, adamw(model.parameters()), clip_value=1.0, averages=[Average(0.9)], state_bits=bits)
    middle.load(folder)
    train(middle).save(folder)
    last.load(folder)
    tolerance = 1e-6 if storage == "plain" else 0.02
    actual, expected = (train(each).export_weights() for each in (last, train(unbroken)))
    start = Net(dtype=dtype).state_dict()
    for name in ("up.weight", "down.weight", "first.bias"):
        assert (actual[name] - expected[name]).norm() < 10 * tolerance * (expected[name] - start[name]).norm()


@pytest.mark.parametrize("storage", STORAGES)
def test_a_run_moves_to_fsdp2_and_back(two, storage, tmp_path):
    two(on_ranks_fsdp2, storage, tmp_path / "run")


def on_ranks_frozen(storage, folder):
    updaters = [train(each) for each in both(storage, accum_steps=2)]
    for updater in updaters:  # It is frozen while it has a gradient, so it takes one more step.
        updater.apply(loss_of(updater.model, DATA[0]))
        updater.model.up.requires_grad_(False)
        train(updater)
    assert_identical(*map(outcome, updaters))
    assert_identical(*everyones(outcome(updaters[0])))
    updaters[0].save(folder)
    model = Net(dtype=STORAGES[storage][0])
    model.up.requires_grad_(False)
    resumed = build(storage, model=model, accum_steps=2)
    resumed.load(folder)
    assert [sum(each) for each in zip(*everyones(has_state(resumed)), strict=True)] == [1] * 7
    for updater in (resumed, updaters[1]):
        updater.model.up.requires_grad_(True)
    assert_identical(outcome(train(resumed)), outcome(train(updaters[1])))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_layer_that_is_frozen_in_a_window_and_at_the_resume(two, storage, tmp_path):
    two(on_ranks_frozen, storage, tmp_path / "run")


def on_ranks_ignored(folder):
    def new():
        model = Weights([1.0], [1.0], [1.0])
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["w.1"])
        return Updater(DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1.0, 0.5), shard_state=True)

    rank, first, second = dist.get_rank(), new(), new()
    push(first, [2.0], [rank + 1.0], [rank * 2.0])
    first.save(folder)
    second.load(folder)
    with no_warnings():
        push(second, [0.0], [0.0], [0.0])
    assert [each.item() for each in second.model.parameters()] == [-2.0, 1 - 1.5 * (rank + 1), -0.5]


def test_a_parameter_that_ddp_ignores_stays_each_ranks_own(two, tmp_path):
    two(on_ranks_ignored, tmp_path / "run")


def on_ranks_collectives(cls):
    def calls(count, gradient=1.0):
        model = Weights(*[torch.ones(600 // count, dtype=torch.bfloat16)] * count)
        updater, seen = build("masters", optimizer=plain_sgd(), cls=cls, model=model), []
        push(updater, *[1.0] * count)
        with Spy(lambda name, args: seen.append((name, args.get("tensors"))) if name.startswith("c10d") else None):
            push(updater, *[gradient] * count)
        assert {x[0].dtype for name, x in seen if "broadcast" in name} <= {torch.bfloat16}
        return [(name.split(".")[1], x[0].nbytes if "broadcast" in name else None) for name, x in seen]

    assert calls(3) == calls(60)
    assert [size for _, size in calls(3) if size] == [400] * 3
    assert (calls(3, torch.nan) == calls(3)) == (cls is not Updater)


@pytest.mark.parametrize("cls", [Updater, UpdaterCudaWithScaler])
def test_the_weights_are_sent_once_and_a_host_that_runs_ahead_sends_them_after_a_skip(three, cls):
    three(on_ranks_collectives, cls)


def on_ranks_too_large():
    """Only rank 1 can take torch's fused step, which would overflow. Both must skip."""
    model = Weights(torch.ones(3), torch.ones(2))
    model.w[0].data = torch.ones(6)[::2]
    updater = build(cls=UpdaterCuda, model=model, clip_value=None)
    push(updater, 1.0, 1.0)
    assert everyones(updater.step_names) == [("plain",), ("torch",)]
    assert push(updater, 1e20, 1e20).skipped


def test_ranks_whose_steps_differ_skip_together(two):
    two(on_ranks_too_large)


def on_ranks_from_zero():
    model, updater = DistributedDataParallel(Net()), build(averages=[], clip_value=None)
    zero = ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.AdamW, lr=0.01, eps=1e-4)

    def step():
        loss_of(model, batches(1, seed=0)[0]).backward()
        zero.step()
        zero.zero_grad()

    step()
    zero.consolidate_state_dict()
    updater.model.load_state_dict(model.module.state_dict())
    updater.load_state_dict(everyones(None if dist.get_rank() else zero.state_dict())[0])
    step()
    torch.testing.assert_close(train(updater, 1).model.state_dict(), model.module.state_dict())


def test_a_run_goes_on_from_the_state_of_zero_redundancy_optimizer(two):
    two(on_ranks_from_zero)


def on_ranks_frozen_with_a_gradient(wraps, shard_state):
    model = Net()
    start, wrapped = model.up.weight.clone(), DistributedDataParallel(model) if wraps else model
    group = None if wraps else dist.group.WORLD
    updater = Updater(wrapped, adamw(model.parameters()), process_group=group, shard_state=shard_state)
    loss_of(wrapped, DATA[dist.get_rank()]).backward()
    model.up.weight.requires_grad_(False)
    model.down.weight.requires_grad_(False)
    with pytest.raises(RuntimeError, match="frozen and yet has a gradient"):
        updater.apply_gradients()
    assert_identical(*everyones(on_cpu(dict(model.state_dict()))))
    assert torch.equal(model.up.weight, start)


@pytest.mark.parametrize(("wraps", "shard_state"), [(True, True), (False, True), (False, False)])
def test_the_gradient_of_a_frozen_tensor_does_not_part_the_ranks(two, wraps, shard_state):
    two(on_ranks_frozen_with_a_gradient, wraps, shard_state)


def on_ranks_thawed_after_a_resume(folder):
    """Plain SGD has no state, so the frozen layer gets no owner in the load, and every rank reads its average."""
    train(build(optimizer=plain_sgd())).save(folder / "first")
    runs = both(optimizer=plain_sgd())
    for updater in runs:
        updater.model.up.requires_grad_(False)
        updater.load(folder / "first")
        train(updater, 1).model.up.requires_grad_(True)
        train(updater, 2)
    runs[0].save(folder / "second")
    resumed = build(optimizer=plain_sgd(), shard_state=False)
    resumed.load(folder / "second")
    assert_identical(outcome(resumed), outcome(runs[1]))


def test_an_average_of_a_layer_that_thaws_after_a_resume_is_saved_once(two, tmp_path):
    two(on_ranks_thawed_after_a_resume, tmp_path)
