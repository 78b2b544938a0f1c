"""torch_xla's own metrics: one execution per call, no fallback to the CPU, and an end to compiling."""

import gc
import math
from functools import partial

import pytest
import torch
import torch_xla
from timm.optim import Lookahead, create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch_xla.debug import metrics, profiler
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from helpers import Weights, assert_same_weights, batches, loss_of, net, plain_loop, plain_sgd, poisoned, push, values
from updaters import (
    Average,
    NonFiniteError,
    SkipSpikes,
    UpdaterXla,
    UpdaterXlaWithScaler,
    create_updater,
    resolve_device,
)


def count(name):
    torch_xla.core.xla_model.wait_device_ops()
    return (metrics.metric_data(name) or [0])[0]


def start_counting():
    count("ExecuteTime")
    metrics.clear_all()


def counts():
    """Executions and compilations."""
    return count("ExecuteTime"), count("CompileTime")


def fallbacks():
    return [name for name in metrics.counter_names() if name.startswith("aten::")]


def test_the_factory_picks_the_xla_classes():
    model = net().to(resolve_device("xla"))
    assert type(create_updater(model, plain_sgd()(model.parameters()), device="xla")) is UpdaterXla
    assert type(create_updater(model, plain_sgd()(model.parameters()), precision="fp16")) is UpdaterXlaWithScaler
    assert resolve_device().type != "xla", "torch_xla's CPU runtime is no accelerator"


def timm_optimizer(name):
    return lambda parameters: create_optimizer_v2(list(parameters), name, lr=0.01)


CASES = {
    "sgd": ("sgd", {}),
    "adamw": ("adamw", {}),
    "rmsprop": ("rmsprop", {"clip_fn": "agc"}),
    "nadam": (partial(torch.optim.NAdam, lr=0.01), {"clip_fn": "value"}),
    "lion": (timm_optimizer("lion"), {"norm_type": math.inf}),
    "lamb": (timm_optimizer("lamb"), {"precision": "bf16-mixed"}),
    "masters": ("adamw", {"transforms": [SkipSpikes]}),
    "averages": ("adamw", {"averages": [Average(0.9), Average(sigma_rel=0.1)]}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_execution_per_call_and_no_late_compile(kind, case):
    if not kind.scales and case not in ("adamw", "masters"):
        kind.not_on_xla("the class with a scaler traces all that this one does")
    optimizer, fields = CASES[case]
    fields = {**fields, "transforms": [make() for make in fields.get("transforms", ())]}
    if kind.scales:
        fields["scaler_kwargs"] = {"init_scale": 4.0, "growth_interval": 2}
    model = net(batchnorm=True).to(torch.bfloat16 if case == "masters" else torch.float32)
    updater = kind.build(model, optimizer, clip_value=0.3, accum_steps=2, **fields)
    updater.scheduler = CosineLRScheduler(updater.optimizer, 41, t_in_epochs=False)
    updater.ema = ModelEmaV3(model, use_warmup=True).float()
    data, results = batches(32), []
    for index in (12, 15, 16, 24):
        data[index] = poisoned(data[index])
    for index, batch in enumerate(data):
        if index == 8:
            start_counting()
        with updater.autocast():
            loss = loss_of(model, batch)
        updater.after_step(results.append, updater.apply(loss, weight=1 + index % 5))
    updater.flush()

    assert (count("ExecuteTime"), count("CompileTime"), fallbacks()) == (24, 0, [])
    assert (len(results), updater.num_updates) == (32, 12)
    assert not kind.scales or len({values(result.loss_scale) for result in results[8:]}) > 2


def test_one_execution_per_call_behind_mp_device_loader(kind):
    updater, losses = kind.build(optimizer="adamw", clip_value=0.3, accum_steps=2), []
    for index, batch in enumerate(MpDeviceLoader(batches(12), torch_xla.device())):
        if index == 4:
            start_counting()
        result = updater.apply(loss_of(updater.model, batch))
        updater.after_step(lambda result, loss: losses.append(result.loss.item() == loss.item()), result, result.loss)
    updater.flush()
    assert (count("ExecuteTime"), fallbacks(), losses) == (8, [], [True] * 12)


def test_a_saved_state_holds_no_xla_tensor(kind):
    updater = kind.build(net(batchnorm=True).bfloat16(), "adamw", accum_steps=2)
    for batch in batches(3):
        updater.apply(loss_of(updater.model, batch))
    leaves = torch.utils._pytree.tree_leaves(updater.state_dict())
    assert {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)} == {"cpu"}


def test_apply_inside_the_scopes_of_xlas_profiler(kind):
    updater, data = kind.build(), batches(3)
    for index, batch in enumerate(data):
        with profiler.StepTrace("train", step_num=index), profiler.Trace("update"):
            updater.apply(loss_of(updater.model, batch))
    assert_same_weights(updater.model, plain_loop(data))


@pytest.mark.parametrize("calls", [1, 2])
def test_apply_inside_a_compiled_full_graph(kind, calls):
    updater, data, logged = kind.build(optimizer="adamw", accum_steps=calls), batches(6), []
    data[3] = poisoned(data[3])

    @torch_xla.compile(full_graph=True)
    def step(batch):
        for _ in range(calls):
            result = updater.apply(loss_of(updater.model, batch))
            updater.after_step(logged.append, result)

    for index, batch in enumerate(data):
        if index == 2:
            start_counting()
        step(batch)
        assert len(logged) == calls * (index + 1) - 1
    updater.flush()
    assert counts() == (4, 0)
    assert [values(each.skipped) for each in logged if not each.accumulated] == [index == 3 for index in range(6)]
    assert_same_weights(updater.model, plain_loop(data[:3] + data[4:], "adamw"))


def test_errors_inside_a_compiled_full_graph_name_their_cause(kind):
    updater = kind.build(Weights([0.0, 0.0]), plain_sgd(), max_skips=1)
    step = torch_xla.compile(partial(push, updater), full_graph=True)
    step([math.nan, 1.0])
    with pytest.raises(NonFiniteError):
        step([math.nan, 1.0])
    updater.max_skips = None
    updater.optimizer.register_step_post_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"step hooks.*drop full_graph=True"):
        step([1.0, 1.0])
    assert values(updater.model.w[0]) == [0.0, 0.0]


def test_inside_a_compiled_full_graph_the_rate_is_known_only_before_apply(kind):
    updater, rates = kind.build(Weights([0.0, 0.0]), plain_sgd()), []
    scheduler = updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.5)

    @torch_xla.compile(full_graph=True)
    def step(slope):
        rates.append(scheduler.get_last_lr()[0])
        push(updater, [slope, 1.0])
        with pytest.raises(RuntimeError, match=r"before apply\(\)"):
            scheduler.get_last_lr()

    for slope in (1.0, math.nan, 1.0):
        step(slope)
    assert (rates, values(updater.model.w[0])) == ([1.0, 0.5, 0.5], [-1.5, -1.5])


def test_logging_on_one_step_compiles_and_executes_nothing(kind):
    updater, logged = kind.build(optimizer="adamw"), []
    for index, batch in enumerate(MpDeviceLoader(batches(12), torch_xla.device())):
        if index == 3:
            start_counting()
        loss, positive = loss_of(updater.model, batch), batch[1] > 0
        result = updater.apply(loss)
        if index == 7:
            updater.after_step(lambda *values: logged.extend(values), result.loss, loss, loss.detach(), positive)
    assert counts() == (9, 0)
    assert logged[0] == logged[1] == logged[2]
    assert torch.equal(logged[3], batches(12)[7][1] > 0)


@pytest.mark.parametrize("launches", [0, 1])
def test_a_logged_tensor_keeps_its_value_when_a_later_graph_writes_to_it(kind, launches):
    updater, logged = kind.build(Weights([0.0, 0.0]), plain_sgd()), []
    total = torch.ones(2).to("xla") * 2
    for _ in range(3):
        push(updater, [1.0, 1.0])
        updater.after_step(lambda *each: logged.append([values(x)[0] for x in each]), total, updater.model.w[0])
        for _ in range(launches):
            torch_xla.sync()
        total.mul_(3)
    updater.flush()
    assert logged == [[2.0, -1.0], [6.0, -2.0], [18.0, -3.0]]


@pytest.mark.parametrize("wrapped", [False, True])
def test_step_hooks_see_real_updates_only_for_one_more_execution(kind, wrapped):
    inner = plain_sgd()
    updater = kind.build(Weights([0.0, 0.0]), (lambda each: Lookahead(inner(each), k=99)) if wrapped else inner)
    hooked, seen = updater.optimizer._base_optimizer if wrapped else updater.optimizer, []
    hooked.register_step_pre_hook(lambda *_: seen.append("before"))
    hooked.register_step_post_hook(lambda *_: seen.append("after"))
    for index, gradient in enumerate([1.0, math.inf, 2.0, math.nan, 3.0, 4.0]):
        if index == 3:
            start_counting()
        push(updater, [gradient] * 2)
    assert count("ExecuteTime") == 2 * 3
    assert (seen, count("CompileTime"), values(updater.model.w[0])) == (["before", "after"] * 4, 0, [-10.0, -10.0])


def test_health_adds_no_execution_and_watching_one_graph(kind):
    model = net(batchnorm=True).append(torch.nn.Linear(3, 3))  # No other test has compiled this model's graphs.
    updater, logged = kind.build(model, "adamw", clip_value=0.3, accum_steps=2), []
    data = batches(32)
    for index in (8, 12, 15, 19, 26):  # Watched and unwatched windows, after watched and unwatched ones.
        data[index] = poisoned(data[index])
    for index, batch in enumerate(data):
        if index == 6:
            start_counting()
            updater.watch_every = 3
        updater.after_step(lambda result: logged.append(result.metrics()), updater.apply(loss_of(model, batch)))
        if index % 3 == 0:
            str(updater.report())
    updater.flush()
    report = updater.report()
    assert (counts(), fallbacks()) == ((26, 1), [])
    assert [(each.cause, each.call) for each in report.incidents] == [("loss", call) for call in (8, 12, 15, 19, 26)]
    assert [call for call, each in enumerate(logged) if "update_ratio/0.weight" in each] == [7, 13, 19, 25, 31]


@pytest.mark.parametrize("norm_type", [2.0, math.inf])
def test_no_graph_holds_float64(kind, norm_type, monkeypatch):
    graphs, sync = [], torch_xla.sync

    def recording_sync(**options):
        live = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.device.type == "xla"]
        graphs.append(torch_xla._XLAC._get_xla_tensors_text([each for each in live if id(each) not in earlier]))
        sync(**options)

    earlier = {id(each): each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)}
    monkeypatch.setattr(torch_xla, "sync", recording_sync)
    fields = {"clip_value": 0.3, "norm_type": norm_type, "transforms": [SkipSpikes()], "watch_every": 1}
    updater = kind.build(net(batchnorm=True).bfloat16(), accum_steps=2, **fields)  # Adam has float64 factors.
    updater.ema = ModelEmaV3(updater.model).float()
    for batch in batches(2):
        updater.apply(loss_of(updater.model, batch), weight=5)
    assert "aten::log" in graphs[1]
    assert [line for graph in graphs for line in graph.splitlines() if "f64" in line] == []
