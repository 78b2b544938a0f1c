"""Schedulers and EMAs count real updates only."""

import copy
import gc
import inspect
import math
import pickle
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from timm.optim import Lookahead
from timm.scheduler import CosineLRScheduler, PlateauLRScheduler
from timm.utils import ModelEmaV3
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from helpers import (
    OPTIMIZERS,
    Weights,
    assert_same_weights,
    batches,
    loss_of,
    net,
    on_cpu,
    plain_sgd,
    poisoned,
    push,
    run,
    through_a_file,
    values,
)

SCHEDULERS = {
    "torch": lambda optimizer: [OneCycleLR(optimizer, 0.1, total_steps=8)],
    "timm": lambda optimizer: [CosineLRScheduler(optimizer, 8, warmup_t=2, warmup_lr_init=0.01, t_in_epochs=False)],
    "two": lambda optimizer: [ExponentialLR(optimizer, 0.9), ExponentialLR(optimizer, 0.7)],
}
EMAS = {
    "timm": lambda model: ModelEmaV3(model, use_warmup=True),
    "torch": lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)),
}


@pytest.mark.parametrize(("scheduler", "ema"), [("torch", "timm"), ("timm", "torch"), ("two", "timm")])
def test_both_equal_a_plain_loop_over_the_good_batches(kind, scheduler, ema):
    good = batches(5)
    bad = poisoned(good[0])
    updater = kind.build(net(batchnorm=True))
    updater.scheduler, updater.ema = SCHEDULERS[scheduler](updater.optimizer), EMAS[ema](updater.model)
    run(updater, [bad, *good[:2], bad, bad, *good[2:], bad])

    model = net(batchnorm=True).to(kind.device)  # XLA has a running variance of its own.
    optimizer = OPTIMIZERS["sgd"](model.parameters())
    schedulers, average = SCHEDULERS[scheduler](optimizer), EMAS[ema](model)
    for count, batch in enumerate(good, 1):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        for each in schedulers:
            each.step_update(count) if scheduler == "timm" else each.step()
        average.update(model, step=count) if ema == "timm" else average.update_parameters(model)

    assert (updater.num_updates, updater.get_average_lr()) == (5, optimizer.param_groups[0]["lr"])
    assert_same_weights(updater.model, model)
    ours, theirs = (on_cpu(dict(each.state_dict())) for each in (updater.ema, average))
    for state in (ours, theirs):
        del state["module.1.num_batches_tracked"]  # It counts the bad batches too.
    torch.testing.assert_close(ours, theirs)


def test_accumulating_calls_move_nothing_and_a_new_scheduler_gets_no_old_step(kind):
    updater = kind.build(Weights([0.0]), plain_sgd(), accum_steps=2)
    old = updater.scheduler = ExponentialLR(updater.optimizer, 0.5)
    for _ in range(4):
        push(updater, [1.0])
    new = updater.scheduler = ExponentialLR(updater.optimizer, 0.5)
    updater.flush()
    assert (old.last_epoch, new.last_epoch, values(updater.model.w[0])) == (2, 0, [-1.5])


def test_a_learning_rate_set_by_hand_survives_a_skip(kind):
    updater = kind.build(Weights([0.0]), plain_sgd())
    push(updater, [math.nan])
    updater.optimizer.param_groups[0]["lr"] = 0.25
    push(updater, [1.0])
    assert values(updater.model.w[0]) == [-0.25]


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau_scheduler_is_refused_on_assignment(kind):
    updater = kind.build()
    with pytest.raises(ValueError, match="needs a metric"):
        updater.scheduler = PlateauLRScheduler(updater.optimizer)
    assert updater.scheduler is None


@pytest.mark.parametrize("change", ["dropped", "cosine", "new group"])
def test_a_replaced_scheduler_leaves_the_new_rates_alone(kind, change):
    model = Weights([0.0], [0.0])
    updater = kind.build(model, lambda each: plain_sgd()([next(each)]))
    optimizer = updater.optimizer
    updater.scheduler = LambdaLR(optimizer, lambda count: 1 + count)
    for _ in range(2):
        push(updater, [1.0], None)
    if change == "new group":
        optimizer.add_param_group({"params": [model.w[1]], "lr": 0.5})
    else:
        optimizer.param_groups[0].update(lr=0.25, initial_lr=0.25)
    updater.scheduler = None if change == "dropped" else CosineAnnealingLR(optimizer, 10**6)
    for _ in range(2):
        push(updater, [1.0], [1.0])
    expected = [-9.0, -1.0] if change == "new group" else [-3.5, 0.0]
    assert [values(each)[0] for each in model.w] == pytest.approx(expected)


def test_a_scheduler_that_updates_would_not_move_is_refused(kind):
    updater = kind.build()
    with pytest.raises(ValueError, match="counts epochs"):
        updater.scheduler = CosineLRScheduler(updater.optimizer, 10)
    with pytest.raises(ValueError, match="another optimizer"):
        kind.build(scheduler=ExponentialLR(updater.optimizer, 0.5))


def cosine(kind, length):
    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.scheduler = CosineLRScheduler(updater.optimizer, length, t_in_epochs=False)
    return updater


def rates_used(updater, count):
    """With SGD and a gradient of 1, each step is as long as its rate."""
    weights = values(updater.model.w[0])
    for _ in range(count):
        push(updater, [1.0])
        weights += values(updater.model.w[0])
    return [before - after for before, after in pairwise(weights)]


def cosine_rates(length, counts):
    return pytest.approx([(1 + math.cos(math.pi * count / length)) / 2 for count in counts], abs=1e-5)


def test_a_timm_scheduler_keeps_its_settings_and_takes_only_the_count_from_a_checkpoint(kind):
    short, longer = cosine(kind, 12), cosine(kind, 24)
    rates_used(short, 6)
    longer.load_state_dict(through_a_file(short.state_dict()))
    assert rates_used(longer, 10) == cosine_rates(24, range(6, 16))


@pytest.mark.parametrize("earlier", [0, 2])
def test_a_timm_scheduler_follows_an_assigned_count(kind, earlier):
    updater = cosine(kind, 100)
    rates_used(updater, earlier)
    updater.num_updates = 50
    assert updater.num_updates == 50
    assert rates_used(updater, 3) == cosine_rates(100, range(50, 53))
    assert updater.state_dict()["updater"]["num_updates"] == 53


@pytest.mark.parametrize(("count", "error"), [(-1, ValueError), (2.5, TypeError), (None, TypeError)])
def test_a_wrong_count_is_refused_by_name(kind, count, error):
    updater = cosine(kind, 100)
    with pytest.raises(error, match=f"num_updates={count}"):
        updater.num_updates = count
    assert (updater.num_updates, updater.get_average_lr()) == (0, 1.0)


def test_a_scheduler_that_would_fail_after_a_skipped_update_does_not_fail_the_run(kind):
    updater = kind.build(Weights([0.0]), "adamw")
    updater.scheduler = OneCycleLR(updater.optimizer, 0.03, total_steps=2)  # A third step raises.
    for gradient in (1.0, 1.0, math.nan, math.nan):
        push(updater, [gradient])
    assert (updater.num_updates, updater.scheduler.last_epoch) == (2, 2)
    with pytest.raises(ValueError, match="total steps"):
        push(updater, [1.0])


def halving(kind, lr=1.0):
    updater = kind.build(Weights([0.0]), plain_sgd(lr))
    updater.scheduler = ExponentialLR(updater.optimizer, 0.5)
    return updater


READS = {
    "optimizer's state": lambda optimizer, _: optimizer.state_dict()["param_groups"][0]["lr"],
    "group": lambda optimizer, _: optimizer.param_groups[0]["lr"],
    "scheduler's state": lambda _, scheduler: 0.5 ** through_a_file(scheduler.state_dict())["last_epoch"],
    "last rate": lambda _, scheduler: scheduler.get_last_lr()[0],
    "pickle": lambda _, scheduler: 0.5 ** pickle.loads(pickle.dumps(scheduler)).last_epoch,
    "copy": lambda optimizer, _: copy.deepcopy(optimizer).param_groups[0]["lr"],
}


@pytest.mark.parametrize("gradient", [1.0, math.nan])
def test_whatever_the_loop_reads_of_the_schedule_is_at_the_true_count(kind, gradient):
    for name, read in READS.items():
        updater = halving(kind)
        for each in (1.0, gradient):
            push(updater, [each])
        assert read(updater.optimizer, updater.scheduler) == (0.25 if gradient == 1 else 0.5), name
        assert (type(updater.optimizer), type(updater.scheduler)) == (torch.optim.SGD, ExponentialLR)


def test_a_rate_that_is_a_tensor_is_the_true_one_after_a_skip(kind):
    updater = halving(kind, torch.tensor(1.0))
    for slope in (1.0, math.nan):
        push(updater, [slope])
    assert float(updater.optimizer.param_groups[0]["lr"]) == 0.5


@pytest.mark.parametrize("between", ["nothing", "micro-batch", "edit", "reset", "zero_grad"])
@pytest.mark.parametrize("by", ["plateau", "hand"])
def test_a_rate_that_is_computed_from_the_current_one_after_a_skip(kind, by, between):
    updater = halving(kind)
    plateau = ReduceLROnPlateau(updater.optimizer, factor=0.25, patience=0)
    plateau.step(1.0)
    push(updater, [math.nan])
    {
        "micro-batch": lambda: push(updater, [0.0], accumulate=True),
        "edit": lambda: updater.edit_weights(lambda name, weight: None),
        "reset": updater.reset,
        "zero_grad": lambda: updater.optimizer.zero_grad(),
        "nothing": lambda: None,
    }[between]()
    if by == "plateau":
        plateau.step(2.0)
    else:
        updater.optimizer.param_groups[0]["lr"] *= 0.25
    assert rates_used(updater, 2) == [0.25, 0.125]


def test_a_loop_waits_only_for_a_rate_that_it_reads_and_that_has_moved(kind):
    def has_waited():
        return updater._run.post_step.pending is None

    updater = kind.build(Weights([0.0]), plain_sgd())
    optimizer, waits = updater.optimizer, []
    updater.scheduler = StepLR(optimizer, 2)
    for _ in range(4):
        updater.after_step(lambda: optimizer.param_groups[0]["lr"])
        push(updater, [1.0])
        optimizer.zero_grad()
        assert isinstance(optimizer, torch.optim.SGD) and not isinstance(optimizer, list)
        assert has_waited() != kind.defers
        assert optimizer.param_groups
        waits.append(has_waited())
    assert waits == [not kind.defers, True] * 2


def test_an_edit_and_a_held_signal_see_the_true_rate(kind):
    updater, seen = halving(kind), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(updater.scheduler.get_last_lr()[0]))
    push(updater, [math.nan])
    updater.edit_weights(lambda name, weight: seen.append(updater.optimizer.param_groups[0]["lr"]))
    updater.transforms = [lambda gradients: signal.raise_signal(signal.SIGUSR1)]
    push(updater, [math.nan])
    signal.signal(signal.SIGUSR1, previous)
    assert seen == [1.0, 1.0]


def test_the_optimizer_inside_a_wrapper_shows_the_true_rate(kind):
    updater = kind.build(Weights([0.0]), lambda parameters: Lookahead(plain_sgd()(parameters)))
    inner, updater.scheduler = updater.optimizer._base_optimizer, ExponentialLR(updater.optimizer, 0.5)
    push(updater, [math.nan])
    assert inner.param_groups[0]["lr"] == 1


def test_a_scheduler_whose_subclasses_are_registered_gets_none(kind):
    class Registered(ExponentialLR):
        def __init_subclass__(cls):
            raise AssertionError

    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.scheduler = Registered(updater.optimizer, 0.5)
    push(updater, [math.nan])
    assert rates_used(updater, 2) == [1.0, 0.5]


def test_another_thread_may_pickle_the_scheduler_and_zero_grad_stays_itself(kind):
    updater = halving(kind)
    push(updater, [1.0])
    with ThreadPoolExecutor(1) as pool:
        assert type(pickle.loads(pool.submit(pickle.dumps, updater.scheduler).result())) is ExponentialLR
    zero_grad = updater.optimizer.zero_grad
    assert "set_to_none" in inspect.signature(zero_grad).parameters
    updater.flush()
    zero_grad()
    assert type(updater.optimizer) is torch.optim.SGD


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_torch_does_not_warn_of_the_order_of_steps_if_the_first_update_is_skipped(kind, optimizer):
    updater = kind.build(Weights([0.0]), optimizer)
    updater.scheduler = ExponentialLR(updater.optimizer, 0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for slope in (math.nan, 1.0):
            push(updater, [slope])
    assert not caught


def test_a_scheduler_outlives_its_updater(kind):
    updater = halving(kind)
    push(updater, [1.0])
    scheduler = updater.scheduler
    del updater
    gc.collect()
    assert (pickle.loads(pickle.dumps(scheduler)).last_epoch, type(scheduler)) == (1, ExponentialLR)


@pytest.mark.parametrize("gradient", [1.0, math.nan])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_rate_that_is_set_between_updates_is_the_next_updates(kind, gradient, as_tensor):
    updater = halving(kind, torch.tensor(1.0) if as_tensor else 1.0)
    (group,) = updater.optimizer.param_groups
    push(updater, [gradient])
    group["lr"].fill_(0.125) if as_tensor else group.update(lr=0.125)
    assert rates_used(updater, 2) == [0.125, 0.0625]


def test_a_rate_that_is_a_tensor_is_taken_back(kind):
    updater = halving(kind, torch.tensor(1.0))
    push(updater, [math.nan])
    assert rates_used(updater, 2) == [1.0, 0.5]


def test_a_scheduler_that_is_loaded_after_a_skip_keeps_what_was_loaded(kind):
    updater = halving(kind)
    push(updater, [math.nan])
    updater.scheduler.load_state_dict(updater.scheduler.state_dict() | {"last_epoch": 7})
    assert (updater.num_updates, updater.scheduler.last_epoch) == (0, 7)


def test_a_step_of_ones_own_runs_for_real_updates_only_and_before_apply_returns(kind):
    class Own:
        def step(self):
            seen.append(updater.num_updates)

    seen, updater = [], kind.build(Weights([0.0]), scheduler=Own())
    lengths = [(push(updater, [gradient]), len(seen))[1] for gradient in (1.0, math.nan, 1.0)]
    assert (seen, lengths) == ([1, 2], [1, 1, 2])


def test_a_loop_that_runs_until_a_count_stops_there(kind):
    updater, gradients = kind.build(Weights([0.0]), plain_sgd()), iter([1.0, math.nan, 1.0, 1.0, 1.0])
    while updater.num_updates < 3:
        push(updater, [next(gradients)])
    assert values(updater.model.w[0]) == [-3.0]


@pytest.mark.parametrize("ema", EMAS)
def test_an_ema_is_up_to_date_when_apply_returns_and_misses_a_later_clamp(kind, ema):
    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.ema = EMAS[ema](updater.model)  # Both copy the weights in their first step.
    push(updater, [1.0])
    assert values(updater.ema.module.w[0]) == [-1.0]
    updater.model.w[0].data.clamp_(min=0)
    push(updater, [math.nan])
    assert values(updater.ema.module.w[0]) == [-1.0]
