"""`process_group`, for a model with no wrapper. Each `on_ranks_*` function runs on every rank."""

import pytest
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from helpers import Kind, Spy, Weights, assert_identical, net, plain_sgd, push, stepped, values
from joined import CLIP, STEPS, Branched, check, no_warnings, sharded, small_buckets, train
from updaters import Updater, UpdaterCudaWithScaler, UpdaterWithScaler, create_updater

KINDS = [Kind(Updater, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")]


def on_ranks_joined(kind, weighted, style):
    with no_warnings():
        fields = {"accum_steps": STEPS} if style == "steps" else {"reduction": "mean"}
        updater = kind.build(Branched(True), "adamw", clip_value=CLIP, process_group=dist.group.WORLD, **fields)
        results = train(updater, dist.get_rank(), weighted, style, branches=True)
    check(updater, results, range(2), weighted, branches=True)
    assert updater.model.never not in updater.optimizer.state


@pytest.mark.parametrize("kind_", KINDS, ids=str)
@pytest.mark.parametrize(("weighted", "style"), [(True, "steps"), (False, "no_sync")])
def test_the_ranks_equal_one_process_on_the_joined_batches(two, kind_, weighted, style):
    two(on_ranks_joined, kind_, weighted, style)


def on_ranks_start():
    def new(seed):
        model = net(seed, batchnorm=True)
        model.register_buffer("mask", torch.arange(4) > seed)
        model.register_buffer("codes", torch.full((2, 3), seed, dtype=torch.int16).T)
        model.register_buffer("expanded", torch.ones(1).expand(3))
        with torch.inference_mode():
            model.register_buffer("cached", torch.full((2,), seed))
            model.register_buffer("cached_too", torch.full((2,), seed))
        model[0].requires_grad_(False)
        model(torch.randn(5, 4))
        return model.bfloat16(), nn.Parameter(torch.randn(()))

    group, _ = dist.new_subgroups(2)
    (model, outside), (first, first_outside) = new(dist.get_rank()), new(dist.get_rank() // 2 * 2)
    ema = ModelEmaV3(model).float()
    updater = Updater(model, torch.optim.SGD([*model.parameters(), outside]), process_group=group, ema=ema)
    assert_identical([dict(model.state_dict()), outside], [dict(first.state_dict()), first_outside])
    assert_identical(stepped(updater)[-2], first[-1].bias.float())
    assert_identical(dict(ema.module.state_dict()), dict(first.float().state_dict()))
    updater.apply(model(torch.full((5, 4), torch.nan).bfloat16()).sum())
    assert_identical(model[1].running_mean, first[1].running_mean.bfloat16())


def test_all_ranks_start_from_the_first_ranks_weights_and_buffers(four):
    four(on_ranks_start)


def on_ranks_refusals():
    for model in (DistributedDataParallel(net()), sharded(Branched())):
        with pytest.raises(ValueError, match="Leave process_group out"):
            create_updater(model, torch.optim.SGD(model.parameters()), process_group=dist.group.WORLD)
    for model, words in ((nn.Linear(2, 2 + dist.get_rank()), "rank 1 of the group"), (nn.LazyLinear(2), "none yet")):
        with pytest.raises(ValueError, match=words):
            create_updater(model, torch.optim.SGD(model.parameters()), process_group=dist.group.WORLD)


def test_a_wrapped_model_and_models_that_differ_are_refused(two):
    two(on_ranks_refusals)


@pytest.mark.parametrize(
    ("fields", "error"),
    [({"process_group": "world"}, TypeError), ({"shard_state": "yes"}, ValueError), ({"shard_state": 1}, TypeError)],
)
def test_other_values_are_refused(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        KINDS[0].build(**fields)


def on_ranks_overflow():
    model = Weights(torch.zeros(2, dtype=torch.float16))
    updater = UpdaterWithScaler(
        model, plain_sgd()(model.parameters()), scaler_kwargs={"init_scale": 1024}, process_group=dist.group.WORLD
    )
    skips = [values(push(updater, each[dist.get_rank()]).skipped) for each in ((1.0, 3.0), (1.0, 100.0), (2.0, 4.0))]
    assert (skips, values(model.w[0]), updater.scaler.get_scale()) == ([False, True, False], [-5.0, -5.0], 512)


def test_an_overflow_on_one_rank_skips_on_all(two):
    two(on_ranks_overflow)


def on_ranks_buckets():
    """Gradients that are large, strided or missing on one rank, of two dtypes, and of the user's own backward pass."""
    model, rank, sent = Weights(torch.zeros(30, 20), *[torch.zeros(40).bfloat16()] * 30), dist.get_rank(), []
    if rank:
        model.w[0].data = torch.zeros(20, 30).T
    grads = [torch.arange(600.0).view(30, 20) * rank, None if rank else 2.0, *[rank * 2.0] * 29]
    with small_buckets(1000):
        updater = Updater(model, plain_sgd()(model.parameters()), process_group=dist.group.WORLD)
        with Spy(lambda name, args: sent.append(args["tensors"][0].nbytes) if "allreduce" in name else None):
            push(updater, *grads)
        model(*grads).backward()
        updater.apply_gradients()
    assert sent == [960, 960, 480, 2400, 2 * 31 + 4 * 4]  # The last is what the hosts tell each other.
    assert_identical(list(model.w), [-torch.arange(600.0).view(30, 20), *[torch.full((40,), -2.0).bfloat16()] * 30])


def test_gradients_are_averaged_a_bucket_at_a_time_in_their_own_dtype(two):
    two(on_ranks_buckets)


def on_ranks_odd_buffers():
    model = net()
    model.register_buffer("packed", torch.quantize_per_tensor(torch.ones(4) * dist.get_rank(), 0.5, 0, torch.qint8))
    Updater(model, plain_sgd()(model.parameters()), process_group=dist.group.WORLD)
    assert model.packed.dequantize()[0] == dist.get_rank()


def test_a_quantised_buffer_is_left_as_it_is(two):
    two(on_ranks_odd_buffers)
