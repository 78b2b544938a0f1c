"""One update, against the plain torch loop."""

import dataclasses
import gc
import math
import pickle
import weakref

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn

from helpers import (
    OPTIMIZERS,
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    loss_of,
    net,
    no_warning,
    norm_clip,
    plain_loop,
    plain_sgd,
    push,
    run,
    values,
)
from updaters import Updater, UpdaterCudaWithScaler


@pytest.mark.every_class
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fuse", [True, "torch", False])
def test_equals_the_plain_loop(kind, optimizer, fuse):
    updater = kind.build(optimizer=optimizer, clip_value=0.5, fuse=fuse)
    results = run(updater, batches(6))
    assert max(values(result.grad_norm) for result in results) > 0.5
    assert_same_weights(updater.model, plain_loop(batches(6), optimizer, clip=norm_clip(0.5)))
    assert updater.num_updates == 6
    assert all(parameter.grad is None for parameter in updater.model.parameters())


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("fp16-mixed", torch.float16)])
def test_mixed_precision_equals_the_documented_recipe(scaled_kind, precision, dtype):
    updater = scaled_kind.build(precision=precision, clip_value=0.5, accum_steps=3)
    run(updater, batches(6))
    with updater.autocast():
        assert updater.model(torch.ones(1, 4).to(scaled_kind.device)).dtype == dtype

    model = net().to(scaled_kind.device)
    optimizer, scaler = OPTIMIZERS["sgd"](model.parameters()), torch.amp.GradScaler(scaled_kind.device, 256.0)
    for index, batch in enumerate(batches(6), 1):
        with torch.autocast(scaled_kind.device, dtype):
            loss = loss_of(model, batch) / 3
        scaler.scale(loss).backward()
        if index % 3 == 0:
            scaler.unscale_(optimizer)
            norm_clip(0.5)(list(model.parameters()))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    # XLA keeps more digits inside a graph, so its rounding depends on where the graphs are cut.
    assert_same_weights(updater.model, model, atol=1e-3 if scaled_kind.device == "xla" else 2e-6)


def test_result_reports_the_call_and_never_changes(kind):
    updater = kind.build(Weights([1.0, 1.0]), plain_sgd(0.0), accum_steps=2, clip_value=1.0)
    loss = updater.model([3.0, 4.0])
    first = updater.apply(loss)
    loss.detach().zero_()
    second = push(updater, [9.0, 12.0])
    push(updater, [math.nan, 0.0], accumulate=False)
    updater.flush()

    assert first.accumulated is True
    assert (first.grad_norm, first.skipped, first.nonfinite) == (None, None, None)
    assert (values(first.loss), values(second.loss)) == (7.0, 14.0)
    assert second.accumulated is False
    assert values(second.grad_norm) == pytest.approx(10.0)
    assert (values(second.skipped), values(second.nonfinite)) == (False, False)
    assert values(first.loss_scale) == values(second.loss_scale) == (256.0 if kind.scales else 1.0)
    for tensor in dataclasses.astuple(second)[1:]:
        assert (tensor.ndim, tensor.requires_grad, tensor.device.type) == (0, False, kind.device)


def test_apply_inside_autocast_leaves_no_stale_casts(kind):
    inside, outside = (kind.build(precision="bf16-mixed") for _ in range(2))
    with inside.autocast():
        for batch in batches(3):
            inside.apply(loss_of(inside.model, batch))
    run(outside, batches(3))
    assert_same_weights(inside.model, outside.model)


def test_optimizers_in_a_sequence_share_norm_and_skip(kind):
    def pair(parameters):
        return [torch.optim.SGD([each], lr=1.0) for each in parameters]

    updater = kind.build(Weights([0.0], [0.0]), pair, clip_value=1.0)
    push(updater, [3.0], [4.0])
    push(updater, [1.0], [math.inf])
    assert [values(each)[0] for each in updater.model.w] == pytest.approx([-0.6, -0.8])


def test_a_parameter_in_two_optimizers_is_unscaled_once(kind):
    def twice(parameters):
        parameters = list(parameters)
        return [torch.optim.SGD(parameters, lr=1.0, fused=kind.device != "xla") for _ in range(2)]

    updater = kind.build(Weights([0.0]), twice, clip_value=1.0)
    assert values(push(updater, [4.0]).grad_norm) == pytest.approx(4.0)
    assert values(updater.model.w[0]) == pytest.approx([-2.0])


@pytest.mark.parametrize("where", ["backward", "clip", "step"])
def test_training_goes_on_after_an_exception_and_reset(kind, where):
    armed = [True]

    def fail(place):
        if place == where and armed and armed.pop():
            raise KeyError(place)

    updater = kind.build(clip_fn=lambda *_: fail("clip"), clip_value=1.0)
    updater.optimizer.register_step_pre_hook(lambda *_: fail("step"))
    updater.model[0].weight.register_hook(lambda _: fail("backward"))
    with pytest.raises(KeyError):
        run(updater, batches(1, seed=9))
    updater.reset()
    run(updater, batches(3))
    assert_same_weights(updater.model, plain_loop(batches(3)))


def test_a_group_added_later_is_trained(kind):
    updater = kind.build(Weights([0.0], [0.0]), lambda parameters: torch.optim.SGD([next(parameters)], 1.0, 0.5))
    push(updater, [1.0], None)
    updater.optimizer.add_param_group({"params": [updater.model.w[1]], "lr": 0.5})
    push(updater, [1.0], [1.0])
    assert [values(each) for each in updater.model.w] == [[-2.5], [-0.5]]
    assert updater.get_average_lr() == 0.75


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda u: u.apply(1.0), TypeError, "loss=1.0"),
        (lambda u: u.apply(u.model.w[0] * 2), ValueError, r"shape \(2,\)"),
        (lambda u: u.apply(u.model([1.0, 1.0]).detach()), ValueError, "does not require grad"),
        (lambda u: push(u, [1.0, 1.0], accumulate="yes"), TypeError, "accumulate='yes'"),
        (lambda u: push(u, [1.0, 1.0]), ValueError, "weight is missing"),
        (lambda u: push(u, [1.0, 1.0], weight=-1), ValueError, "weight=-1"),
        (lambda u: push(u, [1.0, 1.0], weight=math.nan), ValueError, "weight=nan"),
        (lambda u: push(u, [1.0, 1.0], weight="3"), TypeError, "weight='3'"),
        (lambda u: push(u, [1.0, 1.0], weight=torch.ones(2)), ValueError, "not one real number"),
        (lambda u: push(u, [1.0, 1.0], weight=9, retain=True), TypeError, "retain"),
        (lambda u: u.after_step(None), TypeError, "fn=None"),
    ],
)
def test_a_bad_call_names_its_cause_and_loses_nothing(kind, call, error, words):
    updater = kind.build(Weights([0.0, 0.0]), plain_sgd(), accum_steps=2)
    push(updater, [4.0, 0.0], weight=1)
    with pytest.raises(error, match=words):
        call(updater)
    push(updater, [0.0, 4.0], weight=3)
    assert values(updater.model.w[0]) == pytest.approx([-1.0, -3.0])


def test_classes_are_dataclasses_with_four_positional_fields(kind):
    updater = kind.build()
    positional = [field.name for field in dataclasses.fields(updater) if not field.kw_only]
    assert positional == ["model", "optimizer", "clip_fn", "clip_value"]
    assert updater.after_step_closure is kind.defers
    assert (updater.scaler is not None) is kind.scales
    assert kind.cls.apply is Updater.apply
    assert len({updater, kind.build()}) == 2
    assert len(repr(updater)) < 120


def test_a_user_subclass_may_add_fields():
    @dataclasses.dataclass(eq=False)
    class Mine(UpdaterCudaWithScaler):
        label: str = "mine"

        def __post_init__(self):
            super().__post_init__()
            self.label = self.label.upper()

    updater = Kind(Mine, "cpu").build()
    run(updater, batches(2))
    assert (updater.label, updater.num_updates, updater.after_step_closure) == ("MINE", 2, True)


def test_a_lazy_or_compiled_model_trains():
    lazy = Kind(Updater, "cpu").build(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    assert not any(result.skipped for result in run(lazy, batches(2)))
    compiled = Kind(Updater, "cpu").build(torch.compile(net(), backend="aot_eager"))
    run(compiled, batches(3))
    assert_same_weights(compiled.model, plain_loop(batches(3)))


def test_the_phases_show_in_the_profiler():
    updater = Kind(Updater, "cpu").build(clip_value=1.0, transforms=[lambda grads: None])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(updater, batches(1))
    phases = {f"updater.{name}" for name in ("backward", "norm", "transforms", "clip", "step", "finish")}
    assert phases <= {event.name for event in profile.events()}


def test_replaced_parameters_are_an_error(kind):
    updater = kind.build()
    updater.model.load_state_dict(net(1).to(kind.device).state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="parameters were replaced"):
        run(updater, batches(1))
    assert updater.num_updates == 0


@pytest.mark.parametrize("steps", [1, 2])
def test_gradients_that_autograd_puts_in_one_memory(kind, steps):
    updater = kind.build(Weights([0.0, 0.0], [0.0, 0.0]), plain_sgd(), accum_steps=steps)
    first, second = updater.model.w
    for _ in range(steps):
        updater.apply(((first[None] + second[None]) * 3).sum())
    assert values(first) == values(second) == [-3.0, -3.0]


def test_the_check_that_a_scaler_needs_cannot_be_assigned_away(scaled_kind):
    updater = scaled_kind.build(Weights([1.0]))
    with pytest.raises((ValueError, AttributeError), match="skip_nonfinite"):
        updater.skip_nonfinite = False
    assert values(push(updater, [math.inf]).skipped)
    assert values(updater.model.w[0]) == [1.0]


@no_warning
def test_a_misspelt_field_is_refused_and_an_attribute_of_the_users_own_is_not(kind):
    updater = kind.build()
    with pytest.raises(AttributeError, match=r"clip_vlaue.*clip_value"):
        updater.clip_vlaue = 1
    with pytest.raises(AttributeError, match=r"max_norm.*clip_value"):
        updater.max_norm = 1
    updater.run_name = "baseline"
    assert (updater.clip_value, updater.run_name) == (None, "baseline")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_compiled_function_may_call_apply(kind, dtype):
    kind.not_on_xla("torch_xla has a compiler of its own")

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled, plain = (kind.build(net().to(dtype), "adamw", clip_value=0.5) for _ in range(2))
    graphs, model = [], compiled.model
    step = torch.compile(lambda batch: compiled.apply(loss_of(model, batch)), backend=backend)
    for batch in batches(4):
        step(batch)
    run(plain, batches(4))
    assert_identical(everything(compiled), everything(plain))
    assert len(graphs) == 1


def updater_with_work_pending(kind):
    updater = kind.build(net(batchnorm=True).bfloat16(), "adamw", clip_value=0.5)
    updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.5)
    updater.ema = ModelEmaV3(updater.model).float()
    for result in run(updater, batches(2), flush=False):
        updater.after_step(id, result)
    return updater


def test_del_frees_a_model_and_its_updater_without_the_garbage_collector(kind, request):
    updater_with_work_pending(kind)  # torch's first step imports modules, and their frames keep the callers' alive.
    gc.disable()
    request.addfinalizer(gc.enable)
    updater = updater_with_work_pending(kind)
    master = updater.optimizer.param_groups[0]["params"][0]
    references = [weakref.ref(each) for each in (updater, updater.model, updater.model[0].weight, master)]
    del updater, master
    assert [each() is None for each in references] == [True] * 4


def test_an_updater_can_be_pickled_right_after_an_update(kind):
    kind.not_on_xla("it holds the torch_xla module")
    updater = updater_with_work_pending(kind)
    twin = pickle.loads(pickle.dumps(updater))
    for each in (updater, twin):
        run(each, batches(2))
    assert_identical(everything(twin), everything(updater))


def test_a_scaler_of_another_class_is_refused(scaled_kind):
    updater = scaled_kind.build()
    with pytest.raises(TypeError, match=r"LossScaler.*load_state_dict"):
        updater.scaler = torch.amp.GradScaler("cpu")
    run(updater, batches(1))
    assert updater.scaler.get_scale() == 256


def test_a_clip_that_is_assigned_without_a_threshold_is_named(kind):
    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.clip_fn = "value"
    with pytest.raises(ValueError, match=r"clip_fn='value'.*clip_value"):
        push(updater, [5.0])


@no_warning
def test_a_clip_may_be_assigned_before_its_threshold_and_turned_off_by_it(kind):
    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.clip_fn, updater.clip_value = "value", 1.0
    push(updater, [5.0])
    updater.clip_value = None
    push(updater, [5.0])
    assert values(updater.model.w[0]) == [-6.0]


def test_with_a_static_scale_a_transform_may_mend_gradients_that_are_not_finite(scaled_kind):
    def mend(grads):
        for _, parameter in grads.named_parameters():
            parameter.grad.nan_to_num_(nan=0, posinf=8, neginf=-8)

    static = {"dynamic": False, "init_scale": 128.0}
    fields = {"scaler_kwargs": static, "skip_nonfinite": False, "transforms": [mend], "clip_value": 100.0}
    updater = scaled_kind.build(Weights([0.0] * 3), plain_sgd(), **fields)
    assert not values(push(updater, [float("inf"), float("nan"), 2.0]).skipped)
    assert values(updater.model.w[0]) == [-8.0, 0.0, -2.0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_updater_that_was_built_on_the_meta_device_says_so(dtype):
    with torch.device("meta"):
        model = net().to(dtype)
    updater = Updater(model, torch.optim.AdamW(model.parameters()))
    model.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match=r"meta device.*after to_empty"):
        run(updater, batches(1))
