"""`result.metrics()`, against the same figures from float64 copies."""

import copy
import math
import pickle
from dataclasses import astuple, fields

import pytest
import torch
from timm.optim import Lamb
from timm.utils import ModelEmaV3
from torch import nn

from bench.counting import Operators
from helpers import (
    OPTIMIZERS,
    Kind,
    Weights,
    assert_identical,
    batches,
    everything,
    joined,
    loss_of,
    net,
    on_cpu,
    peak_bytes,
    plain_sgd,
    poisoned,
    push,
    run,
)
from updaters import StepResult, Updater, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler

AT_UPDATE = {"loss", "loss_scale", "grad_norm", "skipped", "nonfinite", "lr"}
cpu_classes = pytest.mark.parametrize("cls", [Updater, UpdaterCudaWithScaler])


def in_float64(model):
    return {name: on_cpu(weight).double() for name, weight in model.named_parameters()}


def gradients_of(reference, batch):
    reference.zero_grad()
    loss_of(reference, batch).backward()
    return {name: weight.grad.clone() for name, weight in reference.named_parameters()}


def figures(gradients, before, after):
    expected = {}
    for name, gradient in gradients.items():
        size, change = before[name].norm().item(), (after[name] - before[name]).norm().item()
        expected[f"grad_norm/{name}"] = gradient.norm().item()
        expected[f"weight_norm/{name}"] = size
        expected[f"update_ratio/{name}"] = change / size if size else 0.0
    return expected


def per_parameter(result):
    return {key: value for key, value in result.metrics().items() if "/" in key}


def wide_net():
    """Large enough that a watched step comes in several portions, and that 8-bit state applies."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 3))


def test_a_weighted_clipped_and_scheduled_run_through_after_step(kind):
    data, logged = batches(6, sizes=(2, 7, 4)), []
    updater = kind.build(net(), "adamw", accum_steps=2, clip_value=0.05, watch_every=2)
    updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.5)
    for batch in data:
        result = updater.apply(loss_of(updater.model, batch), weight=len(batch[0]))
        updater.after_step(lambda result: logged.append(result.metrics()), result)
    updater.flush()

    reference = net().double()
    optimizer = OPTIMIZERS["adamw"](reference.parameters())
    for window in range(3):
        batch, before = joined(data[2 * window : 2 * window + 2]), in_float64(reference)
        loss, gradients = loss_of(reference, batch).item(), gradients_of(reference, batch)
        norm = torch.nn.utils.get_total_norm(gradients.values())
        torch.nn.utils.clip_grads_with_norm_(reference.parameters(), 0.05, norm)
        optimizer.param_groups[0]["lr"] = rate = 0.01 * 0.5**window
        optimizer.step()
        expected = {"loss": loss, "loss_scale": 256 if kind.scales else 1, "grad_norm": norm.item(), "lr": rate}
        expected |= {"skipped": 0, "nonfinite": 0}
        expected |= {} if window % 2 else figures(gradients, before, in_float64(reference))
        assert logged[2 * window].keys() == {"loss", "loss_scale"}
        assert logged[2 * window + 1] == pytest.approx(expected, rel=1e-4)
    assert {type(value) for metrics in logged for value in metrics.values()} == {float}


def test_a_skipped_update_counts_as_a_window_and_shows_the_bad_gradient(kind):
    updater = kind.build(Weights([3.0, 4.0], [2.0], [0.0], [1.0]), plain_sgd(), watch_every=2)
    skipped, between, real = (push(updater, [0.6, 0.8], [bad], [1.0], None) for bad in (math.inf, 0.0, 1.0))
    seen = skipped.metrics()
    assert (seen["skipped"], seen["nonfinite"], seen["lr"]) == (1, 1, 1)
    assert not math.isfinite(seen["grad_norm/w.1"])
    assert [seen[key] for key in ("grad_norm/w.0", "weight_norm/w.0", "update_ratio/w.0")] == pytest.approx([1, 5, 0])
    assert (seen["weight_norm/w.2"], seen["update_ratio/w.2"]) == (0, 0)
    assert between.metrics().keys() == AT_UPDATE
    ratios = {key: value for key, value in real.metrics().items() if key.startswith("update_ratio")}
    assert ratios == pytest.approx({"update_ratio/w.0": 1 / 4, "update_ratio/w.1": 1 / 2, "update_ratio/w.2": 1})


def test_with_masters_the_figures_are_of_the_precise_weights(kind):
    updater = kind.build(Weights([1.0] * 4).bfloat16(), plain_sgd(2.0**-12), watch_every=1)
    seen = [push(updater, [1.0] * 4).metrics() for _ in range(2)]
    assert on_cpu(updater.model.w[0]).tolist() == [1.0] * 4
    assert [each["weight_norm/w.0"] for each in seen] == pytest.approx([2, 2 - 2.0**-11], rel=1e-6)
    assert [each["update_ratio/w.0"] for each in seen] == pytest.approx([2.0**-12, 1 / 4095], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_with_8_bit_state_too(dtype):
    model = Weights(torch.full((512, 512), 1.5), [1.5] * 4).to(dtype)
    updater = UpdaterWithScaler(model, plain_sgd(2.0**-13)(model.parameters()), state_bits=8, watch_every=1)
    updater.scaler.load_state_dict({"scale": 256.0, "_growth_tracker": 0})
    for step in range(3):
        weight, seen = 1.5 - step * 2.0**-13, per_parameter(push(updater, 1.0, 1.0))
        expected = {}
        for name, root in (("w.0", 512), ("w.1", 2)):
            expected |= {f"grad_norm/{name}": root, f"weight_norm/{name}": root * weight}
            expected[f"update_ratio/{name}"] = 2.0**-13 / weight
        assert seen == pytest.approx(expected, rel=1e-6)


def muon_and_adamw(parameters):
    parameters = list(parameters)
    matrices, others = ([each for each in parameters if each.ndim == ndim] for ndim in (2, 1))
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)]


def hooked(parameters):
    optimizer = OPTIMIZERS["adamw"](parameters)
    optimizer.register_step_post_hook(lambda optimizer, *_: optimizer.param_groups[0]["params"][0].data.mul_(0.9))
    return optimizer


def twice(parameters):
    parameters = list(parameters)
    return [OPTIMIZERS["sgd"](parameters), OPTIMIZERS["adamw"](parameters[:3])]


OTHERS = {**OPTIMIZERS, "lamb": Lamb, "several": muon_and_adamw, "hooked": hooked, "twice": twice}


@cpu_classes
@pytest.mark.parametrize("optimizer", OTHERS)
def test_other_optimizers(cls, optimizer):
    updater = Kind(cls, "cpu").build(wide_net(), OTHERS[optimizer], clip_value=0.1, watch_every=1)
    for batch in batches(2):
        before, gradients = in_float64(updater.model), gradients_of(copy.deepcopy(updater.model).double(), batch)
        (result,) = run(updater, [batch])
        assert per_parameter(result) == pytest.approx(figures(gradients, before, in_float64(updater.model)), rel=1e-4)


@cpu_classes
@pytest.mark.parametrize("optimizer", [plain_sgd(0.1), torch.optim.SparseAdam], ids=["sgd", "sparse_adam"])
def test_a_sparse_gradient_with_a_repeated_row(cls, optimizer):
    updater = Kind(cls, "cpu").build(nn.Embedding(5, 3, sparse=True), optimizer, watch_every=1)
    before = in_float64(updater.model)
    result = updater.apply(updater.model(torch.tensor([1, 1, 3])).sum())
    gradient = torch.tensor([[2.0] * 3, [1.0] * 3], dtype=torch.float64)
    assert per_parameter(result) == pytest.approx(figures({"weight": gradient}, before, in_float64(updater.model)))


@cpu_classes
def test_with_a_closure_the_gradients_are_the_first_and_the_change_is_the_whole(cls):
    updater = Kind(cls, "cpu").build(net(), lambda each: torch.optim.LBFGS(each, max_iter=4), watch_every=2)
    (batch,), before = batches(1), in_float64(updater.model)
    first = updater.apply_closure(lambda: loss_of(updater.model, batch))
    expected = figures(gradients_of(net().double(), batch), before, in_float64(updater.model))
    assert per_parameter(first) == pytest.approx(expected, rel=1e-5)
    later = [updater.apply_closure(lambda: loss_of(updater.model, batch)) for _ in range(2)]
    assert [bool(per_parameter(result)) for result in later] == [False, True]


def test_gradients_from_elsewhere_and_tensors_of_no_module():
    weight = torch.tensor([3.0, 4.0], requires_grad=True)
    groups = [{"params": [weight], "lr": 0.5}, {"params": [torch.ones(1, requires_grad=True)], "lr": 1.5}]
    updater = Updater(None, torch.optim.SGD(groups), skip_nonfinite=False, watch_every=1)
    weight.grad = torch.tensor([0.0, 2.0])
    expected = {"loss": 0, "loss_scale": 1, "skipped": 0, "nonfinite": 0, "lr": 1}
    for figure, value in (("grad_norm", 2), ("weight_norm", 5), ("update_ratio", 0.2)):
        expected[f"{figure}/outside_model.0"] = value
    assert updater.apply_gradients().metrics() == pytest.approx(expected)


def test_a_result_keeps_its_fields_and_its_copies_keep_the_metrics():
    (result,) = run(Kind(UpdaterCuda, "cpu").build(watch_every=1), batches(1))
    assert len(astuple(result)) == len(fields(StepResult)) == 6
    assert len(result.metrics()) == len(AT_UPDATE) + 3 * 4
    for other in (pickle.loads(pickle.dumps(result)), copy.copy(result), copy.deepcopy(result)):
        assert other.metrics() == result.metrics()
        assert vars(other).keys() == vars(result).keys()


def assert_watching_changes_nothing(kind, model, optimizer, **fields):
    data, ends = batches(6), []
    data[2] = poisoned(data[2])
    for every in (None, 1):
        updater = kind.build(copy.deepcopy(model), optimizer, accum_steps=2, clip_value=0.1, **fields)
        updater.ema, updater.watch_every = ModelEmaV3(updater.model).float(), every
        ends.append(([astuple(result) for result in run(updater, data) if not result.skipped], everything(updater)))
    assert_identical(*ends)


def test_watching_changes_no_bit(kind):
    assert_watching_changes_nothing(kind, net(), "adamw")


@cpu_classes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop", "several", "hooked"])
def test_nor_does_stepping_in_portions(cls, dtype, optimizer):
    assert_watching_changes_nothing(Kind(cls, "cpu"), wide_net().to(dtype), OTHERS[optimizer])


@pytest.mark.parametrize("fields", [{"state_bits": 8}, {"fuse": False}, {"master_weights": False}], ids=str)
def test_nor_with_another_kind_of_step(fields):
    assert_watching_changes_nothing(Kind(Updater, "cpu"), wide_net().bfloat16(), "adamw", **fields)


@pytest.mark.parametrize(
    ("cls", "dtype", "optimizer", "fields"),
    [
        (Updater, torch.float32, "adamw", {}),
        (Updater, torch.float32, "sgd", {"fuse": "torch"}),
        (Updater, torch.float32, "rmsprop", {}),
        (Updater, torch.bfloat16, "adamw", {}),
        (Updater, torch.bfloat16, "adamw", {"state_bits": 8}),
        (UpdaterCuda, torch.float32, "adamw", {}),
    ],
    ids=str,
)
def test_a_watched_update_holds_one_more_copy_of_the_largest_tensor(cls, dtype, optimizer, fields):
    size = 2**21 if fields.get("state_bits") else 2**18  # 8-bit weights are decoded in pieces, with 3 MB of scratch.
    model = Weights(*(torch.randn(size) for _ in range(4))).to(dtype)
    updater = Kind(cls, "cpu").build(model, optimizer, **fields)

    def peak(every):
        updater.watch_every = every
        for weight in model.w:
            weight.grad = torch.ones_like(weight)
        return peak_bytes(updater.apply_gradients)

    _, plain, watched = peak(None), peak(None), peak(1)
    assert watched - plain <= 1.5 * 4 * size


@pytest.mark.parametrize("cls", [UpdaterCuda, UpdaterCudaWithScaler])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore::updaters.UpdaterWarning")
def test_neither_the_metrics_nor_the_warnings_stall_the_cuda_classes(cls, dtype):
    updater = Kind(cls, "cpu").build(wide_net().to(dtype), "adamw", clip_value=0.1, watch_every=2)
    (good,), logged = batches(1), []
    run(updater, [good])  # The first update makes the optimizer's state, and may wait.
    with Operators(updater.model.parameters()) as seen:
        for batch in [good, good, *[poisoned(good)] * 21, good, good]:
            seen.next_step()
            result = updater.apply(loss_of(updater.model, batch))
            updater.after_step(lambda result: logged.append(result.metrics()), result)
        assert (seen.stalls, len(logged)) == (0, 24)
        result.metrics()
    assert seen.stalls > 0
    assert sum("update_ratio/1.weight" in each for each in logged) == 12


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    updater, results = Kind(UpdaterCudaWithScaler, "cpu").build(watch_every=2), []

    def log(result, step):
        for name, value in result.metrics().items():
            writer.add_scalar(name, value, step)

    with SummaryWriter(tmp_path) as writer:
        for step, batch in enumerate(batches(5)):
            results.append(updater.apply(loss_of(updater.model, batch)))
            updater.after_step(log, results[-1], step)
        updater.flush()
    file = events.EventAccumulator(str(tmp_path)).Reload()
    assert set(file.Tags()["scalars"]) == results[0].metrics().keys()
    for name, steps in (("loss", range(5)), ("lr", range(5)), ("update_ratio/2.weight", range(0, 5, 2))):
        expected = {step: results[step].metrics()[name] for step in steps}
        assert {event.step: event.value for event in file.Scalars(name)} == pytest.approx(expected)


@pytest.mark.parametrize("bad", [False, True], ids=["real", "skipped"])
def test_the_figures_of_a_weight_that_is_a_tensor_subclass(bad):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    model = torch.nn.Linear(32, 8, bias=False)
    pytest.importorskip("torchao.quantization").quantize_(model, training.int8_weight_only_quantized_training())
    updater = Updater(model, torch.optim.SGD(model.parameters(), lr=0.01), watch_every=1)
    before = model.weight.dequantize().detach()
    figures = updater.apply(model(torch.ones(1, 32)).sum() * (math.nan if bad else 1)).metrics()
    change = (model.weight.dequantize() - before).norm().item()
    assert (change == 0) == bad
    assert figures["weight_norm/weight"] == pytest.approx(before.norm().item())
    assert figures["update_ratio/weight"] == pytest.approx(change / before.norm().item())
