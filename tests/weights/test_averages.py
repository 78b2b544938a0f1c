"""Averages of the precise weights, against their formula in float64."""

import math
from functools import partial

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn

from bench.counting import Operators
from helpers import (
    Kind,
    Weights,
    assert_identical,
    batches,
    everything,
    loss_of,
    net,
    no_warning,
    plain_sgd,
    poisoned,
    push,
    run,
    through_a_file,
    values,
    warns_once,
)
from updaters import Average, Updater, UpdaterCuda, UpdaterCudaWithScaler

EAGER = Kind(Updater, "cpu")
STORAGES = {"float32": (torch.float32, 32), "masters": (torch.bfloat16, 32), "8 bits": (torch.bfloat16, 8)}
storages = pytest.mark.parametrize(("dtype", "bits"), STORAGES.values(), ids=STORAGES)
# The exponent of the power function for a sigma_rel of 0.05 is from Karras et al.
DECAYS = [lambda n: 0.75, lambda n: (1 - 1 / n) ** 17.97, lambda n: n / (n + 3)]
AVERAGES = [Average(0.75), Average(sigma_rel=0.05), Average(DECAYS[2])]


@no_warning
@storages
@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
def test_they_follow_their_formula_through_skips_idle_weights_and_a_thaw(kind, dtype, bits, optimizer):
    if bits == 8 and (kind.device == "xla" or optimizer == "rmsprop"):
        pytest.skip("8-bit state is refused")
    model = Weights(torch.randn(4096), torch.randn(3), torch.randn(2)).to(dtype)
    model.w[2].requires_grad_(False)
    updater = kind.build(model, optimizer, state_bits=bits, averages=AVERAGES)
    expected, count = [{key: x.double() for key, x in updater.export_weights().items()} for _ in DECAYS], 0
    for step in range(9):
        model.w[2].requires_grad_(step >= 5)
        bad = step in (0, 4)
        push(updater, torch.randn(4096) * (math.nan if bad else 1), None if step % 2 else 1.0, 1.0)
        count += not bad
        for average, decay in zip(expected, DECAYS, strict=True) if not bad else ():
            for key, weight in updater.export_weights().items():
                average[key] = decay(count) * average[key] + (1 - decay(count)) * weight.double()
        if step in (0, 4, 8):  # With no flush, since they never trail.
            actual = [updater.export_weights(torch.float64, average=index) for index in range(3)]
            torch.testing.assert_close(actual, expected, atol=1e-4 if bits == 8 else 1e-5, rtol=0)


@storages
def test_an_average_takes_four_bytes_and_the_kernels_move_it(dtype, bits):
    updater = EAGER.build(Weights(torch.ones(4096, dtype=dtype)), "adamw", state_bits=bits, averages=[Average(0.5)])
    for _ in range(2):
        push(updater, 1.0)
    with Operators() as seen:
        push(updater, 1.0)
    (saved,) = updater.state_dict()["updater"]["averages"]
    assert ([each.nbytes for each in saved["values"].values()], seen.count("lerp")) == ([4 * 4096], 0)


@pytest.mark.parametrize("cls", [UpdaterCuda, UpdaterCudaWithScaler])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_cuda_they_cost_no_stall_and_a_fixed_number_of_operators(cls, dtype):
    def count(tensors):
        updater = Kind(cls, "cpu").build(Weights(*torch.ones(tensors, 3, dtype=dtype)), "adamw", averages=AVERAGES)
        for _ in range(3):
            push(updater, *[1.0] * tensors)
        updater.flush()
        loss = updater.model(*[1.0] * tensors)
        with Operators(updater.model.parameters()) as seen:
            updater.apply(loss)
        return seen.stalls, seen.count("_fused_") + seen.count("lerp")

    assert count(2) == count(20) == (0, 4)


def test_an_ema_goes_on_beside_them(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), averages=[Average(0.5)])
    updater.ema = ModelEmaV3(updater.model, decay=0.75)
    for _ in range(3):
        push(updater, [1.0])
    with updater.averaged(0):
        assert (values(updater.model.w[0]), values(updater.ema.module.w[0])) == ([-2.125], [-1.6875])


@no_warning
@storages
@pytest.mark.parametrize("calls", [4, 5], ids=["closed window", "open window"])
@pytest.mark.parametrize("fails", [False, True])
def test_an_evaluation_of_an_average_leaves_no_trace(kind, dtype, bits, calls, fails):
    if bits == 8:
        kind.not_on_xla("it refuses 8-bit state")
    fields = {"state_bits": bits, "accum_steps": 2, "averages": AVERAGES[:2]}
    (updater, unbroken), data = (kind.build(net(batchnorm=True).to(dtype), "adamw", **fields) for _ in "ab"), batches(9)
    data[6] = (data[6][0] * 1e6, poisoned(data[6])[0][:, :3])
    run(updater, data[:calls], flush=False)
    expected = updater.export_weights(dtype, average=1)
    with pytest.raises(KeyError) if fails else torch.no_grad(), updater.averaged(1):
        assert_identical(dict(updater.model.state_dict()), expected)
        updater.model[1].reset_running_stats()
        loss_of(updater.model, data[0])
        updater.model[1].running_var = updater.model[1].running_var * 2
        if fails:
            raise KeyError
    run(updater, data[calls:])
    run(unbroken, data)
    assert_identical(everything(updater), everything(unbroken))


def test_a_deferred_call_may_evaluate_an_average_between_a_forward_and_a_backward_pass(kind):
    def evaluate():
        with updater.averaged(0):
            seen.append(values(updater.model[2].bias))

    updater, unbroken, seen = kind.build(averages=AVERAGES[:1]), kind.build(averages=AVERAGES[:1]), []
    for batch in batches(3):
        updater.apply(loss_of(updater.model, batch))
        updater.after_step(evaluate)
    updater.flush()
    run(unbroken, batches(3))
    assert_identical(everything(updater), everything(unbroken))
    assert (len(seen), seen[-1]) == (3, values(updater.export_weights(average=0)["2.bias"]))


def test_inside_the_block_whatever_trains_saves_loads_or_edits_raises(kind):
    updater = kind.build(averages=AVERAGES[:1])
    run(updater, batches(2))
    before, weights = everything(updater), updater.export_weights()
    actions = [
        partial(run, updater, batches(1)),
        partial(updater.load_state_dict, before["updater"]),
        partial(updater.import_weights, weights),
        partial(updater.edit_weights, print),
        updater.averaged(0).__enter__,
        *(updater.flush, updater.state_dict, updater.sync_weights, updater.close),
    ]
    with updater.averaged(0):
        for action in actions:
            with pytest.raises(RuntimeError, match=r"averaged\(\)"):
                action()
    assert_identical(everything(updater), before)


@no_warning
@pytest.mark.parametrize("first", ["nothing", "a skipped update", "a save", "a real update"])
def test_only_those_that_have_seen_no_update_start_from_an_import(kind, first):
    updater = kind.build(Weights([0.0]).bfloat16(), plain_sgd(), averages=[Average(0.5)])
    if first == "a save":
        updater.load_state_dict(through_a_file(updater.state_dict()))
    elif first != "nothing":
        push(updater, [0.0 if first == "a real update" else math.nan])
    updater.import_weights({"w.0": torch.tensor([8 + 2.0**-10])})
    push(updater, [2.0])
    expected = 3 + 2.0**-11 if first == "a real update" else 7 + 2.0**-10
    assert values(updater.export_weights(average=0)["w.0"]) == [expected]


@no_warning
@storages
def test_a_run_resumes_bit_for_bit(kind, dtype, bits):
    if bits == 8:
        kind.not_on_xla("it refuses 8-bit state")
    unbroken, resumed = (kind.build(net(x).to(dtype), "adamw", state_bits=bits, averages=AVERAGES) for x in (0, 1))
    run(unbroken, batches(3), flush=False)
    saved = through_a_file(everything(unbroken))
    resumed.load_state_dict(saved["updater"])
    resumed.model.load_state_dict(saved["model"])
    for each in (unbroken, resumed):
        run(each, batches(2))
    assert_identical(everything(resumed), everything(unbroken))


@pytest.mark.parametrize("other", [[], [Average(0.25)], [Average(sigma_rel=0.1)], [Average(0.5), Average(0.5)]])
def test_other_averages_are_refused_under_strict_and_else_matched_by_position(other):
    source, target = (EAGER.build(Weights([0.0]), plain_sgd(), averages=each) for each in ([Average(0.5)], other))
    push(source, [2.0])
    with pytest.raises(ValueError, match=r"averages \['decay=0.5'\]"):
        target.load_state_dict(source.state_dict())
    with warns_once("averages"):
        target.load_state_dict(source.state_dict(), strict=False)
    target.model.load_state_dict(source.model.state_dict())
    loaded = [target.export_weights(average=index)["w.0"].item() for index in range(len(other))]
    assert loaded == [-1.0, -2.0][: len(other)]


def test_they_follow_a_change_of_layout_and_a_cast():
    model = nn.Conv2d(2, 3, 2, bias=False)
    start, slope = model.weight.detach().clone(), torch.randn(3, 2, 2, 2)
    updater = Kind(UpdaterCuda, "cpu").build(model, plain_sgd(), averages=[Average(0.5)])
    for change in (torch.float32, torch.channels_last, torch.float64):
        model.to(change) if isinstance(change, torch.dtype) else model.to(memory_format=change)
        updater.apply((model.weight * slope).sum())
    torch.testing.assert_close(updater.export_weights(average=0)["weight"], start - 2.125 * slope)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (Average, ValueError, "one of decay and sigma_rel"),
        (lambda: Average(0.9, sigma_rel=0.1), ValueError, "one of decay and sigma_rel"),
        (lambda: Average(1.5), ValueError, "1.5"),
        (lambda: Average("0.9"), TypeError, "'0.9'"),
        (lambda: Average(sigma_rel=0.5), ValueError, "sigma_rel=0.5"),
        (lambda: EAGER.build(averages=Average(0.9)), TypeError, "averages=.*list"),
        (lambda: EAGER.build(averages=[Average(0.9)]).export_weights(average=1), IndexError, "no average 1"),
        (lambda: EAGER.build().averaged(0).__enter__(), IndexError, "no average 0"),
    ],
)
def test_a_wrong_argument_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_wrong_decay_from_a_function_stops_the_update_before_the_step(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), averages=[Average(lambda n: n - 0.5)])
    push(updater, [1.0])
    with pytest.raises(ValueError, match=r"1\.5 at update 2"):
        push(updater, [1.0])
    assert values(updater.model.w[0]) == [-1.0]


@pytest.mark.parametrize("updated", [False, True])
def test_assigning_the_count_neither_starts_nor_drops_an_average(updated):
    updater = EAGER.build(Weights([0.0]), plain_sgd(), averages=[Average(0.5)])
    push(updater, [2.0]) if updated else updater.state_dict()
    updater.num_updates = 0 if updated else 7
    updater.import_weights({"w.0": torch.tensor([8.0])})
    assert values(updater.export_weights(average=0)["w.0"]) == [-1.0 if updated else 8.0]


@no_warning
def test_gradients_and_odd_buffers_are_as_before_the_block():
    updater = EAGER.build(Weights([0.0]), plain_sgd(), averages=[Average(0.5)], accum_steps=2)
    model = updater.model
    model.register_buffer("cache", None)
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    for _ in range(3):
        push(updater, [1.0])
    with updater.averaged(0):
        model.cache = model.w[0].detach() * 2
        model(100.0).backward()
    push(updater, [1.0])
    assert (model.cache, values(model.w[0])) == (None, [-2.0])


def test_hydra_instantiates_a_list_of_them():
    averages = [{"_target_": "updaters.Average", "decay": 0.9}, {"_target_": "updaters.Average", "sigma_rel": 0.05}]
    config, model = {"_target_": "updaters.create_updater", "averages": averages}, Weights([0.0])
    updater = pytest.importorskip("hydra.utils").instantiate(config, model, plain_sgd()(model.parameters()))
    assert updater.averages == [Average(0.9), Average(sigma_rel=0.05)]
