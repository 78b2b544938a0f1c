"""torch's composable `replicate()`. Each `on_ranks_*` function runs on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard

from helpers import Kind, Weights, batches, loss_of, plain_sgd, push, values
from joined import CLIP, STEPS, Branched, assert_ranks_agree, check, loss_on, no_warnings, train
from updaters import Updater, UpdaterCudaWithScaler

EAGER = Kind(Updater, "cpu")


def on_ranks_equal_one_process(which, dtype, syncs):
    model, turns = replicate(Branched().to(dtype)), iter(syncs * 8)

    def loss_in_turn(*arguments):
        model.set_requires_gradient_sync(next(turns))
        return loss_on(*arguments)

    with no_warnings():
        updater = which.build(model, "sgd", clip_value=CLIP, accum_steps=STEPS)
        results = train(updater, dist.get_rank(), loss_on=loss_in_turn)
    check(updater, results, range(2), tolerance=1e-5 if dtype is torch.float32 else 3e-4, optimizer="sgd")
    assert_ranks_agree(updater)


@pytest.mark.parametrize("syncs", [[True], [False, False, True], [False]], ids=["always", "last", "never"])
@pytest.mark.parametrize(
    ("which", "dtype"), [(EAGER, torch.float32), (Kind(UpdaterCudaWithScaler, "cpu"), torch.float16)], ids=str
)
def test_equals_one_process(two, which, dtype, syncs):
    two(on_ranks_equal_one_process, which, dtype, syncs)


def on_ranks_comm_hook():
    updater, hooked = EAGER.build(replicate(Weights([0.0])), plain_sgd()), []
    updater.model.register_comm_hook(None, lambda _, bucket: hooked.append(1) or allreduce_hook(None, bucket))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        push(updater, [2.0 * dist.get_rank()])
    reductions = [event.name for event in profile.events()].count("c10d::allreduce_")
    assert (values(updater.model.w[0]), len(hooked), reductions) == ([-1.0], 1, 1)


def test_reduces_once_through_a_comm_hook_that_came_after_the_updater(two):
    two(on_ranks_comm_hook)


def on_ranks_in_part():
    model = Branched()
    updater = EAGER.build(replicate(model, ignored_modules=[model.up]))
    updater.apply(loss_of(model, batches(2)[dist.get_rank()]))
    weights = [None, None]
    dist.all_gather_object(weights, [each.weight.detach() for each in (model.up, model.down)])
    assert list(map(torch.equal, *weights)) == [False, True]
    model = Branched()
    fully_shard(model.up)
    with pytest.raises(TypeError, match=r"replicate\(\).*fully_shard\(\)"):
        EAGER.build(replicate(model))


def test_ignored_parts_are_each_ranks_own_and_sharded_ones_refused(two):
    two(on_ranks_in_part)
