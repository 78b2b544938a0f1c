"""Backward passes that fail or are left unfinished. Each `on_ranks_*` function runs on every rank."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

from helpers import Kind, Weights, assert_same_weights, plain_sgd, push, values
from joined import CLIP, STEPS, Branched, check, loss_on, sharded, share_of, train, whole
from updaters import Updater, UpdaterCudaWithScaler

EAGER, AHEAD = Kind(Updater, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")
manual_finalization = pytest.mark.skipif(
    not hasattr(FSDPModule, "set_manual_backward_finalization"), reason="this torch has no manual finalization"
)

# Each parameter has a bucket of its own, so that a failed pass has started to reduce.
ddp = partial(DistributedDataParallel, bucket_cap_mb=1e-6)
WRAPPERS = {
    "ddp": ddp,
    "ddp unused": partial(ddp, find_unused_parameters=True),
    "ddp views": partial(ddp, gradient_as_bucket_view=True),
    "fsdp": sharded,
    "fsdp policy": partial(sharded, mp_policy=MixedPrecisionPolicy(torch.float32, torch.float64)),
}


def doomed_loss(model, batch):
    """Its backward pass raises between the two layers."""

    def doom(_module, _inputs, output):
        output.register_hook(lambda _: 1 / 0)

    with getattr(model, "module", model).up.register_forward_hook(doom):
        return loss_on(model, batch)


def on_ranks_fail(which, wrapper, dtype, failing):
    def build():
        return which.build(WRAPPERS[wrapper](Branched().to(dtype)), "sgd", clip_value=CLIP, accum_steps=STEPS)

    rank, updater, unbroken = dist.get_rank(), build(), build()
    for batch in share_of(rank, True)[:failing]:
        updater.apply(loss_on(updater.model, batch), weight=1)
    with pytest.raises(ZeroDivisionError):
        updater.apply(doomed_loss(updater.model, share_of(rank, True)[0]), weight=1)
    if failing:
        with pytest.raises(RuntimeError, match=r"reset\(\)"):
            updater.flush()
        updater.reset()
    check(updater, train(updater, rank), range(2), tolerance=1e-5 if dtype is torch.float32 else 1e-3, optimizer="sgd")
    train(unbroken, rank)
    assert_same_weights(whole(updater.model.parameters()), whole(unbroken.model.parameters()), 0, 0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("failing", range(STEPS))
@pytest.mark.parametrize(("which", "dtype"), [(EAGER, torch.float32), (AHEAD, torch.float16)], ids=str)
def test_the_run_after_a_failed_backward_pass_is_the_unbroken_one(two, which, wrapper, dtype, failing):
    two(on_ranks_fail, which, wrapper, torch.float32 if "policy" in wrapper else dtype, failing)


def on_ranks_one_is_late(wrapper):
    rank, model = dist.get_rank(), WRAPPERS[wrapper](Weights([0.0], [0.0]))
    updater = EAGER.build(model, plain_sgd())
    for _ in range(2):  # DDP settles on its buckets.
        push(updater, [0.0], [0.0])
    loss = model([64.0], [64.0])
    time.sleep(0.2 * rank)
    with model.module.w[0].register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        updater.apply(loss)
    push(updater, [2.0 * rank], [4.0 * rank])
    assert list(map(values, model.module.w)) == [[-1.0], [-2.0]]


@pytest.mark.parametrize("wrapper", ["ddp", "ddp views"])
def test_an_all_reduce_of_the_failed_pass_does_not_reach_the_next(two, wrapper):
    two(on_ranks_one_is_late, wrapper)


def on_ranks_own_pass_fails(wrapper):
    rank = dist.get_rank()
    updater = EAGER.build(WRAPPERS[wrapper](Branched()), "sgd", clip_value=CLIP)
    with pytest.raises(ZeroDivisionError):
        doomed_loss(updater.model, share_of(rank, True)[0]).backward()
    updater.reset()
    updater.accum_steps = STEPS
    check(updater, train(updater, rank), range(2), optimizer="sgd")


def test_reset_mends_fsdp2_after_a_backward_pass_of_the_users_own(two):
    two(on_ranks_own_pass_fails, "fsdp")


def on_ranks_switch(switch, value, dtype):
    model, unfinished = sharded(Branched().to(dtype)), []
    updater = EAGER.build(model, "sgd", clip_value=CLIP, accum_steps=STEPS)
    getattr(model, f"set_{switch}")(value)
    # Only a pass that has waited for its reductions clears this list. On the CPU nothing else shows it.
    updater.transforms = [lambda _: unfinished.extend(model._get_fsdp_state()._comm_ctx.post_forward_order)]
    results = train(updater, dist.get_rank())
    check(updater, results, range(2), tolerance=1e-5 if dtype is torch.float32 else 1e-3, optimizer="sgd")
    assert not unfinished
    assert getattr(model._get_fsdp_state()._state_ctx, switch) is value


SWITCHES = [("is_last_backward", False), pytest.param("manual_backward_finalization", True, marks=manual_finalization)]


@pytest.mark.parametrize(("switch", "value"), SWITCHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_apply_finishes_the_backward_pass_whatever_fsdp2_was_told(two, switch, value, dtype):
    two(on_ranks_switch, switch, value, dtype)


def on_ranks_unfinished(switch, value):
    model = sharded(Weights([0.0, 0.0]))
    updater, turn = EAGER.build(model, plain_sgd()), getattr(model, f"set_{switch}")
    turn(value)
    model([2.0 * dist.get_rank(), 1.0]).backward()
    if switch == "requires_gradient_sync":
        turn(True)  # Too late.
    with pytest.raises(RuntimeError, match=r"FSDP2 (has not finished|holds gradients back)"):
        updater.apply_gradients()
    if switch == "manual_backward_finalization":
        model.finalize_backward()
    else:
        turn(True)
        model([0.0, 0.0]).backward()
    updater.apply_gradients()
    assert values(whole(model.w)[0]) == [-1.0, -1.0]


@pytest.mark.parametrize(("switch", "value"), [*SWITCHES, ("requires_gradient_sync", False)])
def test_apply_gradients_refuses_an_unfinished_backward_pass(two, switch, value):
    two(on_ranks_unfinished, switch, value)
