"""DistributedDataParallel. Each `on_ranks_*` function runs on every rank, for the test that follows it."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from timm.optim import Adahessian
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from helpers import (
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    joined,
    loss_of,
    net,
    peak_bytes,
    plain_sgd,
    push,
    values,
)
from joined import CLIP, STEPS, Branched, assert_ranks_agree, check, train
from updaters import NonFiniteError, SkipSpikes, Updater, UpdaterCudaWithScaler, UpdaterWithScaler

EAGER, AHEAD = Kind(UpdaterWithScaler, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")
both = pytest.mark.parametrize("which", [Kind(Updater, "cpu"), AHEAD], ids=str)

SETTINGS = {
    "plain": {},
    "unused": {"find_unused_parameters": True},
    "views": {"gradient_as_bucket_view": True},
    "static": {"static_graph": True},
}


def on_ranks_equal_one_process(which, setting, style, weighted, dtype):
    branches = setting == "unused"
    model = DistributedDataParallel(Branched(branches).to(dtype), **SETTINGS[setting])
    fields = {"accum_steps": STEPS} if style == "steps" else {"reduction": "mean"}
    updater = which.build(model, "sgd", clip_value=CLIP, **fields)
    results = train(updater, dist.get_rank(), weighted, style, branches)
    check(
        updater,
        results,
        range(2),
        weighted,
        1e-5 if dtype is torch.float32 else 3e-4,
        optimizer="sgd",
        branches=branches,
    )
    assert_ranks_agree(updater)


@both
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("style", ["steps", "by_hand", "no_sync"])
@pytest.mark.parametrize(("weighted", "dtype"), [(True, torch.float32), (False, torch.float32), (True, torch.float16)])
def test_equals_one_process(two, which, setting, style, weighted, dtype):
    two(on_ranks_equal_one_process, which, setting, style, weighted, dtype)


def on_ranks_wrapped(wrapping, dtype):
    rank, model, optimizer = dist.get_rank(), Branched().to(dtype), "adamw"
    if wrapping == "compile outside":
        model = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    elif wrapping == "compile inside":
        model = DistributedDataParallel(torch.compile(model, backend="aot_eager"))
    elif wrapping == "subgroup":
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        if rank % 2:  # If the updater talked to these, it would hang.
            return
        model, rank = DistributedDataParallel(model, process_group=groups[0]), rank // 2
    else:
        model = DistributedDataParallel(model)
        optimizer = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.01, eps=1e-4)
    updater = EAGER.build(model, optimizer, clip_value=CLIP, accum_steps=STEPS)
    results = train(updater, rank)
    check(updater, results, range(2), tolerance=1e-5 if dtype is torch.float32 else 1e-3)
    if wrapping == "zero":
        updater.optimizer.consolidate_state_dict()
        state = [updater.state_dict() if rank == 0 else None]
        dist.broadcast_object_list(state)
        shard = list(updater.optimizer.optim.state)
        before = [updater.optimizer.optim.state.pop(each) for each in shard]
        updater.load_state_dict(state[0])
        assert_identical([updater.optimizer.optim.state[each] for each in shard], before)


@pytest.mark.parametrize(
    ("wrapping", "dtype"),
    [
        ("compile outside", torch.float32),
        ("compile inside", torch.float32),
        ("zero", torch.float32),
        ("zero", torch.float16),
    ],
)
def test_compiled_and_with_zero(two, wrapping, dtype):
    two(on_ranks_wrapped, wrapping, dtype)


def test_a_subgroup(four):
    four(on_ranks_wrapped, "subgroup", torch.float32)


def on_ranks_count(style, weighted, dtype, compiled, expected):
    model, hooked = DistributedDataParallel(Branched().to(dtype)), []
    model.register_comm_hook(None, lambda _, bucket: hooked.append(1) or allreduce_hook(None, bucket))
    fields = {"accum_steps": STEPS} if style == "steps" else {"reduction": "mean"}
    updater = EAGER.build(torch.compile(model, backend="aot_eager") if compiled else model, clip_value=CLIP, **fields)
    counts = []
    for calls in (range(3), range(3), range(2)):
        hooked.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(updater, dist.get_rank(), weighted, style, calls=calls)
        names = [event.name for event in profile.events()]
        counts.append(
            (len(hooked), names.count("c10d::allreduce_") - len(hooked), names.count("c10d::_allgather_base_"))
        )
    assert counts[1:] == expected


@pytest.mark.parametrize(
    ("style", "weighted", "dtype", "compiled", "expected"),
    [
        # For a full window and a short one: reductions by DDP's hook, by hand, and exchanges of scalars.
        ("steps", False, torch.float32, False, [(1, 0, 1), (0, 1, 1)]),
        ("steps", True, torch.float32, False, [(1, 0, 2), (0, 1, 2)]),
        ("steps", True, torch.float32, True, [(1, 0, 2), (0, 1, 2)]),
        ("no_sync", True, torch.float32, False, [(1, 0, 2), (0, 1, 2)]),
        ("by_hand", False, torch.float32, False, [(3, 0, 1), (2, 0, 1)]),
        ("steps", True, torch.bfloat16, False, [(0, 1, 2), (0, 1, 2)]),
    ],
)
def test_reductions_per_window(two, style, weighted, dtype, compiled, expected):
    two(on_ranks_count, style, weighted, dtype, compiled, expected)


def wrapped(which, *weights, **fields):
    options = fields.pop("ddp", {})
    return which.build(DistributedDataParallel(Weights(*weights), **options), plain_sgd(), **fields)


def weights_of(updater):
    return [values(each)[0] for each in updater.model.module.w]


def on_ranks_agree(which):
    rank, verdicts = dist.get_rank(), iter([None, "veto", "overflow", None])

    def meddle(grads):
        verdict = next(verdicts) if rank == 1 else None
        if verdict == "overflow":
            next(grads.named_parameters())[1].grad.fill_(math.inf)
        return verdict == "veto"

    updater = wrapped(which, [0.0], transforms=[SkipSpikes(), meddle], max_skips=2)
    results = [push(updater, [1.0 + rank]) for _ in range(4)]
    assert [(values(each.skipped), values(each.nonfinite)) for each in results] == [(0, 0), (1, 0), (1, 1), (0, 0)]
    assert weights_of(updater) == [-3.0]
    assert_ranks_agree(updater)

    updater.transforms = ()
    with pytest.raises(NonFiniteError, match=r"of w\.0.*was not finite"):
        for _ in range(3):
            push(updater, [math.nan if rank else 1.0])
            if rank == 0:
                updater.state_dict()
    dist.barrier()


@both
def test_a_veto_an_overflow_and_the_error_reach_every_rank(two, which):
    two(on_ranks_agree, which)


def on_ranks_uneven(which):
    rank = dist.get_rank()
    updater = wrapped(which, [0.0], accum_steps=2)
    for gradient in (2.0, 6.0):
        result = push(updater, [100.0 if rank else gradient], weight=0 if rank else 1e6)
    assert (weights_of(updater), values(result.loss)) == ([-4.0], 0.0)
    assert values(push(updater, [1.0], accumulate=False, weight=0).skipped)

    updater.accum_steps = 3
    for _ in range(1 + rank):
        push(updater, [3.0 * rank])
    updater.flush()
    assert weights_of(updater) == pytest.approx([-6.0])


@both
def test_a_rank_with_no_tokens_or_fewer_micro_batches(two, which):
    two(on_ranks_uneven, which)


def on_ranks_after_a_short_window(ending):
    updater = wrapped(EAGER, [0.0], [0.0], accum_steps=2, ddp={"find_unused_parameters": True})
    push(updater, [1.0], [1.0])
    getattr(updater, ending)()
    for _ in range(2):
        push(updater, [1.0], None)
    assert weights_of(updater) == ([-2.0, -1.0] if ending == "flush" else [-1.0, 0.0])


@pytest.mark.parametrize("ending", ["flush", "reset"])
def test_ddp_forgets_what_a_short_window_used(two, ending):
    two(on_ranks_after_a_short_window, ending)


def on_ranks_outside_ddps_sight():
    rank, model = dist.get_rank(), Weights([0.0], [0.0])
    model.w[1].requires_grad_(False)
    updater = EAGER.build(DistributedDataParallel(model), plain_sgd())
    model.w[1].requires_grad_(True)
    push(updater, [2.0 * rank], [4.0 * rank], weight=1)
    assert weights_of(updater) == [-1.0, -2.0]

    first, second = (updater.model([2.0 * rank], [0.0]) for _ in range(2))
    updater.apply(first, accumulate=True)
    updater.apply(second)
    assert weights_of(updater) == [-3.0, -2.0]

    with updater.model.no_sync():
        push(updater, [2.0 * rank], [0.0])
    assert weights_of(updater) == [-4.0, -2.0]


def test_a_thawed_layer_a_second_backward_and_ddps_own_no_sync(two):
    two(on_ranks_outside_ddps_sight)


def on_ranks_sparse():
    rank, model = dist.get_rank(), nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    updater = EAGER.build(DistributedDataParallel(model), plain_sgd(), accum_steps=2)
    for _ in range(3):
        updater.apply(updater.model(torch.tensor([rank, 2, 2])).sum())
    updater.flush()
    assert values(model.weight.flatten()) == [-1.0, -1.0, -4.0]


def test_sparse_gradients(two):
    two(on_ranks_sparse)


def on_ranks_closure():
    data, make = batches(2), partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    updater, alone = EAGER.build(DistributedDataParallel(net()), make, accum_steps=4), EAGER.build(net(), make)
    result = updater.apply_closure(lambda: loss_of(updater.model, data[dist.get_rank()]))
    expected = alone.apply_closure(lambda: loss_of(alone.model, joined(data)))
    assert values(result.loss) == pytest.approx(values(expected.loss))
    assert_same_weights(updater.model, alone.model, atol=1e-4)
    assert_ranks_agree(updater)


def test_apply_closure_gives_every_rank_the_same_loss(two):
    two(on_ranks_closure)


def on_ranks_open_window():
    updater = wrapped(EAGER, [0.0], accum_steps=2)
    push(updater, [1.0])
    with pytest.raises(RuntimeError, match=r"flush\(\)"):
        updater.state_dict()


def test_the_state_of_an_open_window_is_refused(two):
    two(on_ranks_open_window)


def on_ranks_thawed_before_the_updater(sparse):
    rank = dist.get_rank()
    table = nn.Embedding.from_pretrained(torch.ones(1, 1), freeze=False, sparse=sparse)
    late = nn.PReLU(init=1.0).requires_grad_(False)
    model = DistributedDataParallel(nn.Sequential(table, nn.Hardtanh(-9, -1), late))
    late.requires_grad_(True)
    updater = EAGER.build(model, plain_sgd())
    updater.apply(model(torch.tensor([0])).sum() * 4 * rank)
    assert values(late.weight) == [3.0]


@pytest.mark.parametrize("sparse", [False, True])
def test_a_layer_thawed_between_the_wrapper_and_the_updater_is_averaged(two, sparse):
    two(on_ranks_thawed_before_the_updater, sparse)


def on_ranks_raise_together(early):
    updater, calls = wrapped(AHEAD, [0.0], accum_steps=2, max_skips=2), 0
    with pytest.raises(NonFiniteError):
        for calls in range(1, 9):  # noqa: B007
            result = push(updater, [math.nan])
            if dist.get_rank() == 0 and early == "logs":
                updater.after_step(id, result)
            elif dist.get_rank() == 0 and not result.accumulated:
                updater.state_dict()
    assert calls == 6


@pytest.mark.parametrize("early", ["logs", "saves"])
def test_a_rank_that_learns_of_the_error_early_raises_with_the_others(two, early):
    two(on_ranks_raise_together, early)


def on_ranks_dropped_forward(unused):
    rank = dist.get_rank()
    updater = wrapped(EAGER, [0.0], accum_steps=2, ddp={"find_unused_parameters": unused})
    push(updater, [1.0], weight=1)
    updater.model([1.0])  # It arms DDP, and its backward pass never runs.
    updater.reset()
    for _ in range(2):
        push(updater, [10.0 * rank], weight=9 if rank else 1)
    assert weights_of(updater) == pytest.approx([-9.0])


@pytest.mark.parametrize("unused", [False, True])
def test_a_forward_pass_without_its_backward_pass(two, unused):
    two(on_ranks_dropped_forward, unused)


def on_ranks_own_no_sync_with_masters():
    rank, zero = dist.get_rank(), torch.zeros(1, dtype=torch.bfloat16)
    updater = wrapped(EAGER, zero, zero, ddp={"find_unused_parameters": True})
    with updater.model.no_sync():
        push(updater, [2.0 * rank], None, accumulate=True)
    push(updater, None, [4.0 * rank])
    assert weights_of(updater) == [-1.0, -2.0]


def test_ddps_own_no_sync_with_masters_and_unused_parameters(two):
    two(on_ranks_own_no_sync_with_masters)


def on_ranks_what_would_drift_or_hang():
    model = DistributedDataParallel(Weights([0.0]))
    with pytest.raises(ValueError, match=r"Adahessian.*drift"):
        EAGER.build(model, Adahessian)
    updater = EAGER.build(model)
    with pytest.raises(RuntimeError, match=r"join\(\).*weight=0"), model.join():
        push(updater, [1.0])


def test_what_would_drift_or_hang_is_named(two):
    two(on_ranks_what_would_drift_or_hang)


def on_ranks_inner_module(bits):
    model = Weights([0.0]).bfloat16()
    updater = Kind(Updater, "cpu").build(model, plain_sgd(), accum_steps=2, state_bits=bits)
    wrapper = DistributedDataParallel(model)
    for _ in range(2):
        updater.apply(wrapper([1.0 + 2 * dist.get_rank()]))
    assert values(model.w[0]) == [-2.0]


@pytest.mark.parametrize("bits", [32, 8])
def test_a_wrapper_that_the_updater_was_not_given_still_averages(two, bits):
    two(on_ranks_inner_module, bits)


def on_ranks_built_without_memory():
    model = DistributedDataParallel(nn.Linear(512, 512))
    assert peak_bytes(partial(Updater, model, torch.optim.AdamW(model.parameters()))) < model.module.weight.nbytes / 10


def test_building_the_updater_makes_no_copy_of_ddps_buckets(two):
    two(on_ranks_built_without_memory)
