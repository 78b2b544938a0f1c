"""Programs in which the ranks' tensors do not simply line up. Each `on_ranks_*` function runs on every rank."""

import pytest
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from helpers import Weights, batches, net, plain_sgd, poisoned, push, run, values
from joined import no_warnings
from updaters import Updater, UpdaterCuda

WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": fully_shard}


def on_ranks_in_another_order(wraps, shard_state):
    model, rank = Weights([0.0], [0.0], [0.0]).bfloat16(), dist.get_rank()
    optimizer = plain_sgd()(list(model.parameters())[:: -1 if rank else 1])
    wrapped, group = (DistributedDataParallel(model), None) if wraps else (model, dist.group.WORLD)
    updater = Updater(wrapped, optimizer, accum_steps=2, process_group=group, shard_state=shard_state)
    for _ in range(4):
        push(updater, [1.0 + 2 * rank], [4.0], [8.0 * rank + 4])
    assert [each.item() for each in model.w] == [-4.0, -8.0, -16.0]


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("shard_state", [False, True])
def test_each_rank_may_list_the_parameters_in_its_own_order(two, wraps, shard_state):
    two(on_ranks_in_another_order, wraps, shard_state)


def on_ranks_inner_module():
    wrapper, rank = DistributedDataParallel(Weights([0.0])), dist.get_rank()
    updater = Updater(wrapper.module, plain_sgd()(wrapper.parameters()))
    with pytest.raises(RuntimeError, match=r"not its \.module"):
        updater.apply(wrapper([1.0 + rank]), weight=1 + rank)
    assert values(wrapper.module.w[0]) == [0.0]
    own = Weights([0.0])
    with no_warnings():
        push(Updater(own, plain_sgd()(own.parameters())), [1.0 + rank], weight=1 + rank)
    assert values(own.w[0]) == [-1.0 - rank]


def test_weight_is_refused_with_the_inner_module_and_taken_by_independent_models(two):
    two(on_ranks_inner_module)


def on_ranks_temperature(wrapper, dtype):
    rank = dist.get_rank()
    for cls in (Updater, UpdaterCuda):
        model, temperature = WRAPPERS[wrapper](Weights([0.0, 0.0])), nn.Parameter(torch.tensor(rank).to(dtype))
        updater = cls(model, plain_sgd()([*model.parameters(), temperature]), accum_steps=2)
        with no_warnings():
            for _ in range(4):
                result = updater.apply(model([3.0, 0.0]) + temperature * (1 + 4 * rank), weight=1 + 2 * rank)
        assert (temperature.item(), result.grad_norm.item()) == pytest.approx((-8.0, 5.0), rel=0.01)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tensor_outside_the_wrapper_is_averaged(two, wrapper, dtype):
    two(on_ranks_temperature, wrapper, dtype)


def on_ranks_own_divisor():
    model = fully_shard(Weights([0.0, 0.0]))
    model.set_gradient_divide_factor(1)
    with pytest.raises(ValueError, match="set_gradient_divide_factor"):
        push(Updater(model, plain_sgd()(model.parameters())), [1.0, 1.0], weight=1)


def test_weight_is_refused_where_fsdp2_has_a_divisor_of_its_own(two):
    two(on_ranks_own_divisor)


def on_ranks_tied_and_sparse(second_rank_looks_up):
    model = nn.ModuleList([nn.Embedding(2, 1, sparse=True), nn.Linear(1, 1)])
    nn.init.zeros_(table := model[0].weight)
    updater = Updater(model, plain_sgd()(model.parameters()), process_group=dist.group.WORLD)
    looked_up = (model[0](torch.tensor([0])) * 1).sum()
    others = looked_up if second_rank_looks_up else model[1].bias.sum()
    updater.apply(others if dist.get_rank() else looked_up + (2 * table).sum())
    assert values(table) == [[-2.0 if second_rank_looks_up else -1.5], [-1.0]]


@pytest.mark.parametrize("second_rank_looks_up", [False, True])
def test_a_tied_sparse_embedding_may_be_dense_on_one_rank_alone(two, second_rank_looks_up):
    two(on_ranks_tied_and_sparse, second_rank_looks_up)


def on_ranks_popped_group():
    model = Weights([1.0], [1.0]).bfloat16()
    optimizer = plain_sgd(2**-10)([{"params": [each]} for each in model.w])
    updater = Updater(model, optimizer, process_group=dist.group.WORLD, shard_state=True)
    push(updater, [1.0], [1.0])
    optimizer.param_groups.pop()
    assert [each.item() for each in updater.export_weights().values()] == [1 - 2**-10] * 2


def test_an_export_with_shard_state_works_after_a_group_was_popped(two):
    two(on_ranks_popped_group)


def on_ranks_bucket_views():
    model = DistributedDataParallel(Weights([0.0], [0.0]), gradient_as_bucket_view=True)
    updater = Updater(model, plain_sgd()(model.parameters()))
    for ends in (False, False, False, True):  # Each pass reduces, so DDP builds its buckets anew inside the window.
        push(updater, [1.0], [1.0 + 2 * dist.get_rank()], accumulate=not ends)
    assert [each.item() for each in model.parameters()] == [-4.0, -8.0]


def test_ddp_may_move_an_open_windows_gradients_into_new_buckets(two):
    two(on_ranks_bucket_views)


def on_ranks_outside_in_another_order(group):
    model, outside = Weights([0.0]), [nn.Parameter(torch.tensor(value)) for value in (10.0, -10.0)]
    optimizer = plain_sgd()([*model.parameters(), *outside[:: -1 if dist.get_rank() else 1]])
    with pytest.raises(ValueError, match="different orders"):
        Updater(model if group else DistributedDataParallel(model), optimizer, process_group=group and dist.group.WORLD)
    assert [each.item() for each in outside] == [10, -10]


@pytest.mark.parametrize("group", [None, True])
def test_tensors_outside_the_model_must_be_in_one_order(two, group):
    two(on_ranks_outside_in_another_order, group)


def on_ranks_added_later(wrapper):
    model, late = WRAPPERS[wrapper](Weights([0.0, 0.0])), nn.Parameter(torch.tensor(float(dist.get_rank())))
    updater = Updater(model, plain_sgd()(model.parameters()))
    push(updater, [1.0, 1.0])
    updater.optimizer.add_param_group({"params": [late]})
    updater.apply(model([1.0, 1.0]) + late)
    assert late.item() == -1


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_that_is_added_later_starts_from_the_first_ranks_value(two, wrapper):
    two(on_ranks_added_later, wrapper)


def on_ranks_write_to_shards():
    updater = Updater(model := fully_shard(Weights([1.0, 1.0]).bfloat16()), plain_sgd(0.25)(model.parameters()))
    push(updater, [1.0, 1.0])
    torch._foreach_mul_([each.data for each in model.parameters()], 0.5)
    push(updater, [1.0, 1.0])
    assert values(updater.export_weights()["w.0"]) == [0.125, 0.125]


def test_a_foreach_write_to_the_shards_of_half_weights_stays(two):
    two(on_ranks_write_to_shards)


def on_ranks_deferred_save(folder):
    def build():
        model = net(batchnorm=True)
        fully_shard((ema := ModelEmaV3(model, decay=0.5)).module)
        return UpdaterCuda(fully_shard(model), plain_sgd(0.1)(model.parameters()), ema=ema)

    updater, resumed = build(), build()
    run(updater, batches(3), flush=False)
    expected = updater.ema.module[1].running_mean.clone()
    updater.after_step(updater.save, folder)
    run(updater, [poisoned(batches(1)[0])])
    resumed.load(folder)
    assert expected.any() and values(resumed.ema.module[1].running_mean) == values(expected)
    assert resumed.model[1].running_mean.isfinite().all()


def test_a_deferred_save_before_a_nan_batch_has_the_emas_finite_statistics(two, tmp_path):
    two(on_ranks_deferred_save, tmp_path)
