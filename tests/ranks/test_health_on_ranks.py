"""The report, the figures and the warnings across ranks. Each `on_ranks_*` function runs on every rank."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from helpers import (
    OPTIMIZERS,
    Kind,
    Weights,
    assert_same_weights,
    batches,
    joined,
    norm_clip,
    plain_loop,
    plain_sgd,
    push,
    stepped,
    values,
)
from joined import CLIP, STEPS, Branched, loss_on, no_warnings, sharded, share_of, train, whole
from updaters import Updater, UpdaterCuda, UpdaterCudaWithScaler

EAGER, AHEAD = Kind(Updater, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")
both = pytest.mark.parametrize("which", [EAGER, AHEAD], ids=str)
wrappers = pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded], ids=["ddp", "fsdp"])


def incidents(updater):
    found = updater.report().incidents
    return [(each.cause, each.call, each.parameter and each.parameter.removeprefix("module.")) for each in found]


def on_ranks_bad_batch(which, wrap):
    """Rank 1 has a NaN batch in call 4, and the window ends with call 5."""
    with no_warnings():
        updater = which.build(wrap(Branched()), clip_value=CLIP, accum_steps=STEPS)
        train(updater, dist.get_rank())
    report = updater.report()
    assert (report.updates, report.skipped, report.nonfinite, report.clipped) == (2, 1, 1, 2)
    assert incidents(updater) == [("loss", 4 if dist.get_rank() else 5, None)]


@both
@wrappers
def test_every_rank_reports_one_ranks_bad_batch(two, which, wrap):
    two(on_ranks_bad_batch, which, wrap)


def on_ranks_bad_shard(which, wrap, dtype):
    """Under FSDP2, each NaN ends up in one rank's shard, and `w.2` has an empty shard on rank 1."""
    model = Weights([0.0, 0.0], [0.0, 0.0, 0.0], [0.0]).to(dtype)
    updater, places = which.build(wrap(model), plain_sgd()), [{}, {0: 1}, {0: 0, 1: 2}, {0: 1, 2: 0}]
    for bad in places:
        loss = updater.model([1.0] * 2, [1.0] * 3, [1.0])
        hooks = [
            model.w[index].register_hook(lambda grad, at=at: grad.index_fill(0, torch.tensor(at), math.nan))
            for index, at in bad.items()
            if dist.get_rank() == 0
        ]
        updater.apply(loss)
        for hook in hooks:
            hook.remove()
    assert incidents(updater) == [("gradient", 1, "w.0"), ("gradient", 2, "w.1"), ("gradient", 3, "w.2")]


@both
@wrappers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_rank_names_a_parameter_that_is_bad_in_one_shard(two, which, wrap, dtype):
    two(on_ranks_bad_shard, which, wrap, dtype)


def figures_of_one_process(dtype, data):
    model = Branched().to(dtype).float()
    optimizer = OPTIMIZERS["adamw"](model.parameters())
    for batch in data:
        loss_on(model, batch).backward()
        before = {name: (each.detach().clone(), each.grad.norm().item()) for name, each in model.named_parameters()}
        norm_clip(CLIP)(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        figures = {}
        for name, weight in model.named_parameters():
            old, figures[f"grad_norm/{name}"] = before[name]
            figures[f"weight_norm/{name}"] = old.norm().item()
            figures[f"update_ratio/{name}"] = ((weight - old).norm() / old.norm()).item()
        yield figures


def per_parameter(result):
    return {key.replace("/module.", "/"): value for key, value in result.metrics().items() if "/" in key}


def on_ranks_figures(which, wrap, dtype):
    shares = [batches(3, seed=rank) for rank in range(dist.get_world_size())]
    updater = which.build(wrap(Branched().to(dtype)), "adamw", clip_value=CLIP, watch_every=2)
    seen = [per_parameter(updater.apply(loss_on(updater.model, batch))) for batch in shares[dist.get_rank()]]
    first, _, third = figures_of_one_process(dtype, map(joined, zip(*shares, strict=True)))
    close = partial(pytest.approx, rel=1e-4 if dtype is torch.float32 else 5e-3)
    assert seen == [close(first), {}, close(third)]
    # The masters are known far better than float16 could show them.
    masters = whole(stepped(updater))
    updater.watch_every = 1
    skipped = per_parameter(updater.apply(loss_on(updater.model, shares[0][0]) * math.nan))
    assert [value for key, value in skipped.items() if key.startswith("weight_norm")] == pytest.approx(
        [each.norm().item() for each in masters], rel=1e-6
    )
    assert {value for key, value in skipped.items() if key.startswith("update_ratio")} == {0.0}


@both
@wrappers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_figures_are_those_of_the_whole_tensors(two, which, wrap, dtype):
    two(on_ranks_figures, which, wrap, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_figures_on_four_shards(four, dtype):
    four(on_ranks_figures, EAGER, sharded, dtype)


LOGGING = {
    "after_step": lambda updater, result: updater.after_step(lambda each: each.metrics(), result),
    "report": lambda updater, _: str(updater.report()),
    "everything": lambda updater, result: (result.metrics(), repr(updater), updater.get_average_lr()),
}


def on_ranks_one_logs(which, wrap, logging):
    def run(logs):
        ema = ModelEmaV3(Branched(), decay=0.5)
        ema.module = ema.module if wrap is DistributedDataParallel else sharded(ema.module)
        updater = which.build(wrap(Branched()), clip_value=CLIP, ema=ema, watch_every=2)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for batch in share_of(dist.get_rank(), True)[2:6]:
                loss = loss_on(updater.model, batch)
                if logs:  # With the root gathered.
                    updater.report()
                result = updater.apply(loss)
                if logs:
                    LOGGING[logging](updater, result)
            updater.flush()
        events = profile.profiler.kineto_results.events()
        return [each.name() for each in events if each.name().startswith("c10d::")], whole(ema.parameters())

    (quiet, quiet_ema), (loud, loud_ema) = run(logs=False), run(logs=dist.get_rank() == 0)
    assert quiet and loud == quiet
    assert_same_weights(loud_ema, quiet_ema, 0, 0)


@wrappers
@pytest.mark.parametrize("logging", LOGGING)
def test_what_one_rank_logs_changes_no_collective(two, wrap, logging):
    two(on_ranks_one_logs, Kind(UpdaterCuda, "cpu"), wrap, logging)


def on_ranks_dtensor_later():
    updater, seen = AHEAD.build(sharded(Weights([1.0, 2.0, 3.0])), plain_sgd()), []
    weight = updater.model.w[0]
    updater.after_step(lambda each: seen.append(values(each.full_tensor())), weight)
    # The meta device stands in for a GPU, from which a plain tensor would be copied to the host.
    elsewhere = DTensor(weight.to_local().detach().to("meta"), weight._spec, requires_grad=False)
    updater.after_step(lambda each: seen.append(each.to_local().device.type), elsewhere)
    with torch.no_grad():
        weight.zero_()
    assert not seen
    updater.flush()
    assert seen == [[1.0, 2.0, 3.0], "meta"]


def test_a_dtensor_in_after_step_is_a_copy_on_its_own_device(two):
    two(on_ranks_dtensor_later)


def ignoring(wrapper, model):
    if wrapper == "fsdp":
        return sharded(model, ignored_params={model.w[1]})
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["w.1"])
    return DistributedDataParallel(model)


def on_ranks_ignored(wrapper):
    for which in (EAGER, Kind(UpdaterCuda, "cpu")):
        updater = which.build(ignoring(wrapper, Weights([0.0], [0.0])), plain_sgd(), clip_value=3.5)
        with no_warnings():
            norms = [values(push(updater, [2.0], [3.0 + 3 * dist.get_rank()]).grad_norm) for _ in range(3)]
        assert norms == pytest.approx([7.0] * 3)
        assert list(updater.model.parameters())[1].item() == pytest.approx(-4.5 * (1 + dist.get_rank()))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_trained_parameters_that_the_wrapper_ignores_are_warned_of(two, wrapper):
    two(on_ranks_ignored, wrapper)


def on_ranks_no_tokens(which, wrap):
    updater, tokens = which.build(wrap(Weights([1.0, 1.0])), accum_steps=2), 1 - dist.get_rank()
    updater.apply(updater.model([tokens] * 2) / tokens, weight=tokens)
    push(updater, [1.0] * 2, weight=1)
    assert incidents(updater) == [("loss", 0 if dist.get_rank() else 1, None)]


@both
@wrappers
def test_every_rank_blames_the_loss_for_one_ranks_mean_of_no_tokens(two, which, wrap):
    two(on_ranks_no_tokens, which, wrap)


EMAS = {
    "torch": partial(AveragedModel, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
    "timm": partial(ModelEmaV3, decay=0.5),
    "timm without buffers": partial(ModelEmaV3, decay=0.5, exclude_buffers=True),
}


def on_ranks_evaluated_ema(which, make):
    ema, data = EMAS[make](Branched()), batches(4)
    sharded(ema.module)
    updater, inputs = which.build(sharded(Branched()), ema=ema), data[0][0]
    for batch in data:
        with torch.no_grad():
            ema(inputs)
        updater.apply(loss_on(updater.model, batch))
    with torch.no_grad():
        ema(inputs)
        updater.flush()
        outputs = ema(inputs)
    expected = EMAS["torch"](Branched())
    plain_loop(data, model=Branched(), after=expected.update_parameters)
    torch.testing.assert_close(outputs, expected(inputs))


@both
@pytest.mark.parametrize("make", EMAS)
def test_a_sharded_ema_goes_on_after_it_was_evaluated(two, which, make):
    two(on_ranks_evaluated_ema, which, make)


class AveragingSgd(torch.optim.SGD):
    def __init__(self, parameters, group=None):
        super().__init__(parameters, lr=1.0)
        self.group = group

    def step(self):
        for weight in self.param_groups[0]["params"]:
            dist.all_reduce(weight.grad.div_(dist.get_world_size(self.group)), group=self.group)
        super().step()


def on_ranks_all_reduce_in_step(which):
    for group in (None, dist.new_group()):
        updater = which.build(Weights([0.0]), partial(AveragingSgd, group=group))
        push(updater, [math.inf])
        for _ in range(2):
            with pytest.raises(RuntimeError, match="step communicates with other ranks"):
                push(updater, [1.0])
        assert updater.num_updates == 1
    with no_warnings():
        push(which.build(DistributedDataParallel(Weights([0.0])), AveragingSgd), [1.0])
        push(EAGER.build(Weights([0.0]), AveragingSgd, skip_nonfinite=False), [1.0])
        for _ in range(3 * dist.get_rank()):  # Independent models, of which rank 0 has none.
            push(which.build(Weights([0.0]), "rmsprop"), [1.0])


@both
def test_an_optimizer_that_all_reduces_for_an_unwrapped_model_is_warned_of(two, which):
    two(on_ranks_all_reduce_in_step, which)


def on_ranks_gathers():
    updater = EAGER.build(sharded(Branched()), clip_fn="agc", clip_value=0.01, watch_every=1)
    loss = loss_on(updater.model, batches(1)[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        updater.apply(loss)
    names = {each.name() for each in profile.profiler.kineto_results.events()}
    assert {name for name in names if name.startswith("c10d::") and "gather" in name} == {"c10d::_allgather_base_"}


def test_no_all_gather_goes_into_a_list_which_costs_nccl_a_copy_for_each_rank(two):
    two(on_ranks_gathers)
