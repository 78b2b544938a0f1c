"""Real schedules of torch.distributed.pipelining. Each `on_ranks_*` function runs on every rank."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

from helpers import (
    OPTIMIZERS,
    Kind,
    Weights,
    assert_same_weights,
    batches,
    norm_clip,
    plain_sgd,
    stepped,
    through_a_file,
    values,
)
from joined import no_warnings, sharded, whole
from updaters import NonFiniteError, SkipSpikes, Updater, UpdaterCuda
from updaters._ranks.find import is_pipeline_stage

EAGER = Kind(Updater, "cpu")
both = pytest.mark.parametrize("which", [EAGER, Kind(UpdaterCuda, "cpu")], ids=str)

MICRO_BATCHES, POISONED, CLIP = 4, 1, 0.1
DATA = batches(4, sizes=(16,))


class Layers(nn.Module):
    """One stage. While it is `poisoned`, `zero` gets a NaN gradient that reaches no other parameter."""

    def __init__(self, index):
        super().__init__()
        torch.manual_seed(index)
        self.first, self.second = nn.Linear((4, 6)[index], 5), nn.Linear(5, (6, 3)[index])
        self.zero, self.poisoned = nn.Parameter(torch.zeros(1)), False

    def forward(self, inputs):
        outputs = self.second(self.first(inputs.to(self.zero.dtype)).tanh())
        return outputs + ((self.zero * 0).sqrt() if self.poisoned else self.zero)


def mse(outputs, targets):
    return (outputs.float() - targets).square().mean()


def one_process(dtype, copies):
    """The plain loop with float32 masters. Returns each stage's masters, and the norms."""
    stages, norms = [Layers(index).to(dtype) for index in range(2)], []
    model = nn.Sequential(*stages)
    masters = [nn.Parameter(each.detach().float().clone()) for each in model.parameters()]
    optimizer = OPTIMIZERS["adamw"](masters)
    for step, (inputs, targets) in enumerate(DATA):
        if step == POISONED:
            norms.append(math.nan)
            continue
        sums = []  # In the pipeline's own order, since in bfloat16 the order shows.
        for share in zip(inputs.chunk(copies), targets.chunk(copies), strict=True):
            for piece, target in zip(*(each.chunk(MICRO_BATCHES) for each in share), strict=True):
                (mse(model(piece), target) / (copies * MICRO_BATCHES)).backward()
            sums.append([each.grad for each in model.parameters()])
            model.zero_grad()
        for master, *parts in zip(masters, *sums, strict=True):
            master.grad = sum(parts).float()
        norms.append(torch.cat([each.grad.flatten() for each in masters]).norm().item())
        norm_clip(CLIP)(masters)
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
    return [nn.ParameterList(masters[:5]), nn.ParameterList(masters[5:])], norms


@cache
def the_mesh():
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("stages", "data"))


class Stage:
    """This rank's part of a pipeline of two stages. On four ranks, `wrap` spreads each stage over two."""

    def __init__(self, which, schedule, dtype, wrap):
        mesh = the_mesh()
        self.index, self.copy = mesh.get_coordinate()
        self.layers, self.copies, group = Layers(self.index).to(dtype), mesh["data"].size(), mesh.get_group("stages")
        model = self.layers
        if wrap == "fsdp":
            model = sharded(model, mesh["data"])
        elif wrap == "ddp":
            model = DistributedDataParallel(model, process_group=mesh.get_group("data"))
        self.updater = which.build(model, "adamw", clip_value=CLIP, pipeline_group=group)
        stage = PipelineStage(model, self.index, 2, torch.device("cpu"), group=group)
        if torch.__version__ < "2.10":  # Its stages greet each other with tensors of two sizes, on which gloo aborts.
            stage._get_init_p2p_neighbors_ops = list
        self.schedule = schedule(stage, MICRO_BATCHES, loss_fn=mse)

    def step(self, step, poisoned_stage=0):
        self.layers.poisoned = step == POISONED and self.index == poisoned_stage
        inputs, targets = (each.chunk(self.copies)[self.copy] for each in DATA[step])
        if self.index == 0:
            self.schedule.step(inputs)
            return self.updater.apply_gradients()
        losses = []
        self.schedule.step(target=targets, losses=losses)
        return self.updater.apply_gradients(torch.stack(losses).mean())

    def masters(self):
        self.updater.flush()
        return whole(stepped(self.updater))


def on_ranks_equal_one_process(which, schedule, dtype, wrap, poisoned_stage):
    with no_warnings():
        stage = Stage(which, schedule, dtype, wrap)
        results = [stage.step(step, poisoned_stage) for step in range(len(DATA))]
    masters, norms = one_process(dtype, stage.copies)
    assert min(norms[0], norms[-1]) > CLIP
    assert [values(each.grad_norm) for each in results] == pytest.approx(norms, rel=1e-5, nan_ok=True)
    assert [values(each.skipped) for each in results] == [step == POISONED for step in range(len(DATA))]
    assert_same_weights(stage.masters(), masters[stage.index])
    assert {each.dtype for each in stage.masters()} == {torch.float32}
    report = stage.updater.report()
    (incident,) = report.incidents
    assert (report.updates, report.clipped, incident.cause, incident.call) == (3, 3, "gradient", POISONED)
    assert (incident.parameter or "").endswith("zero") == (stage.index == poisoned_stage)


schedules = pytest.mark.parametrize(("schedule", "poisoned_stage"), [(ScheduleGPipe, 0), (Schedule1F1B, 1)])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@both
@schedules
@dtypes
def test_two_stages_equal_one_process(two, which, schedule, dtype, poisoned_stage):
    two(on_ranks_equal_one_process, which, schedule, dtype, None, poisoned_stage)


@both
@schedules
@dtypes
def test_two_stages_of_two_shards_equal_one_process(four, which, schedule, dtype, poisoned_stage):
    four(on_ranks_equal_one_process, which, schedule, dtype, "fsdp", poisoned_stage)


@both
def test_two_stages_under_ddp_equal_one_process(four, which):
    """With GPipe, torch's DDP fails at the second step, updater or not."""
    four(on_ranks_equal_one_process, which, Schedule1F1B, torch.float32, "ddp", 1)


def on_ranks_resume(folder, schedule, wrap):
    def state_of(stage):
        return {f"model{stage.index}": stage.updater.model, f"updater{stage.index}": stage.updater}

    unbroken, resumed = (Stage(EAGER, schedule, torch.bfloat16, wrap) for _ in range(2))
    for step in range(3):
        unbroken.step(step)
    if wrap:
        dcp.save(state_of(unbroken), checkpoint_id=folder)
        dcp.load(state_of(resumed), checkpoint_id=folder)
    else:
        resumed.layers.load_state_dict(unbroken.layers.state_dict())
        resumed.updater.load_state_dict(through_a_file(unbroken.updater.state_dict()))
    for stage in (unbroken, resumed):
        stage.step(3)
    assert_same_weights(resumed.masters(), unbroken.masters(), 0, 0)
    assert resumed.updater.num_updates == 3


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_a_pipeline_resumes_bit_for_bit(two, four, tmp_path, schedule):
    two(on_ranks_resume, None, schedule, None)
    four(on_ranks_resume, str(tmp_path), schedule, "fsdp")


def by_hand(updater, *gradients, loss=None):
    updater.model(*gradients).backward()
    return updater.apply_gradients(loss)


def on_ranks_decide_together(which):
    rank, vetoes = dist.get_rank(), iter([False, True, False, False, False])
    updater = which.build(
        Weights([0.0]),
        plain_sgd(),
        pipeline_group=dist.group.WORLD,
        transforms=[SkipSpikes(), lambda _: next(vetoes) and rank == 1],
        max_skips=2,
    )
    results = [by_hand(updater, [3.0 + rank]) for _ in range(2)]
    assert [(values(each.grad_norm), values(each.skipped)) for each in results] == [(5.0, False), (5.0, True)]
    assert values(updater.model.w[0]) == [-3.0 - rank]
    with pytest.raises(NonFiniteError, match="loss itself was not finite") as caught:
        for _ in range(2):
            by_hand(updater, [math.nan if rank else 1.0], loss=torch.tensor(math.nan) if rank else None)
        updater.flush()
    assert [each.cause for each in caught.value.report.incidents] == ["veto", "loss", "loss"]


@both
def test_a_veto_in_one_stage_and_the_error_reach_all(two, which):
    two(on_ranks_decide_together, which)


def on_ranks_clip_some(order):
    rank, model = dist.get_rank(), Weights([0.0], [0.0])
    fields = {"clip_value": 1.0, "norm_type": order, "clip_params_fn": lambda: model.w[:1]}
    result = by_hand(EAGER.build(model, plain_sgd(), pipeline_group=dist.group.WORLD, **fields), [3.0 + rank], [12.0])
    assert values(result.grad_norm) == pytest.approx(torch.tensor([3.0, 4.0, 12.0, 12.0]).norm(order).item())
    clipped = (3.0 + rank) / torch.tensor([3.0, 4.0]).norm(order).item()
    assert [values(each)[0] for each in model.w] == pytest.approx([-clipped, -12.0], rel=1e-5)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_a_clip_of_some_parameters_spans_the_stages(two, order):
    two(on_ranks_clip_some, order)


def on_ranks_no_group():
    updater = EAGER.build(Weights([0.0]), plain_sgd())
    stage = PipelineStage(updater.model, dist.get_rank(), 2, torch.device("cpu"))
    with pytest.raises(RuntimeError, match="pipeline_group"):
        by_hand(updater, [1.0])
    assert stage.submod.w[0].item() == 0
    with no_warnings():  # Independent models, or a wrapper that a framework has added since.
        by_hand(EAGER.build(Weights([0.0]), plain_sgd()), [1.0])


def test_an_unwrapped_model_without_a_pipeline_group_is_refused_if_it_is_a_stage(two):
    two(on_ranks_no_group)


def test_the_search_for_stages_does_not_disturb_a_thread_that_builds_a_tuple():
    class Stage(PipelineStage):
        __init__ = object.__init__

        @property
        def submod(self):
            searching.set()
            building.exception()

    started, searching, _stage = threading.Event(), threading.Event(), Stage()
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(tuple, (started.set() or searching.wait(10) for _ in range(2)))
        started.wait()
        assert not is_pipeline_stage(nn.Module())
    assert building.result() == (True, True)


def on_ranks_ddp(which, dtype, syncs, accum_steps):
    rank, model = dist.get_rank(), DistributedDataParallel(Weights([0.0]).to(dtype))
    with no_warnings():
        updater = which.build(model, plain_sgd(), accum_steps=accum_steps)
        for _ in range(2):
            for sync in syncs:
                with nullcontext() if sync else model.no_sync():
                    model([2.0 * rank]).backward()
            assert values(updater.apply_gradients().grad_norm) == len(syncs)
    assert values(model.module.w[0]) == [-2.0 * len(syncs)]


@both
@dtypes
@pytest.mark.parametrize(
    ("syncs", "accum_steps"), [([True], 1), ([False, True], 1), ([True, False], 1), ([False], 1), ([True], 3)]
)
def test_apply_gradients_averages_what_ddp_did_not(two, which, dtype, syncs, accum_steps):
    two(on_ranks_ddp, which, dtype, syncs, accum_steps)
