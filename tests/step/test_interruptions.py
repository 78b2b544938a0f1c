"""An update that is interrupted happens whole or not at all."""

import faulthandler
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from tempfile import TemporaryFile

import pytest
import torch
from timm.utils import ModelEmaV3

from helpers import (
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    loss_of,
    net,
    plain_loop,
    plain_sgd,
    push,
    run,
    values,
)
from updaters import Updater


class Finishing(torch.optim.Optimizer):
    """Plain SGD that has more to do once the weights have moved."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.finish = lambda: None

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad * group["lr"])
        self.finish()


@pytest.fixture(autouse=True)
def _pythons_own_ctrl_c():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def three_updates(kind, place, event, raised):
    """The states after the second update, in which `event()` runs at this place, and after the third."""
    armed = []

    def hook(*_):
        if armed and armed.pop():
            event()

    updater = kind.build(net().bfloat16(), Finishing if place == "end of step" else "adamw")
    optimizer, data = updater.optimizer, batches(3)
    updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    updater.ema = ModelEmaV3(updater.model, decay=0.5).float()
    if place == "end of step":
        optimizer.finish = hook
    else:
        (optimizer.register_step_pre_hook if place == "pre-hook" else optimizer.register_step_post_hook)(hook)
    run(updater, data[:1], flush=False)
    armed.append(True)
    with raised:
        run(updater, data[1:2], flush=False)
    interrupted = everything(updater)
    run(updater, data[2:])
    return [interrupted, everything(updater)]


@pytest.mark.parametrize("place", ["pre-hook", "end of step", "post-hook"])
def test_ctrl_c_is_held_until_the_update_is_complete(kind, place):
    states = three_updates(kind, place, lambda: signal.raise_signal(signal.SIGINT), pytest.raises(KeyboardInterrupt))
    assert_identical(states, three_updates(kind, place, lambda: None, nullcontext()))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("place", ["end of step", "post-hook"])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_exception_after_the_weights_moved_is_raised_once_the_update_is_complete(kind, place, error):
    def fail():
        raise error

    states = three_updates(kind, place, fail, pytest.raises(error))
    assert_identical(states, three_updates(kind, place, lambda: None, nullcontext()))


def test_a_programs_own_handler_sees_the_finished_update(kind):
    updater, seen = kind.build(Weights([0.0]).bfloat16(), plain_sgd()), []
    signal.signal(signal.SIGINT, lambda *_: seen.append(values(updater.model.w[0])))
    updater.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    push(updater, [1.0])
    assert seen == [[-1.0]]


def test_a_thread_that_cannot_hold_signals_still_updates(kind):
    updater = kind.build()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run, updater, batches(2)).result()
    assert_same_weights(updater.model, plain_loop(batches(2)))


@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM", "SIGUSR1"])
@pytest.mark.parametrize("during", [0, 1])
def test_a_handler_that_saves_during_a_backward_pass_gets_whole_micro_batches(kind, number, during):
    def build():
        return kind.build(Weights([0.0]), plain_sgd(), accum_steps=2)

    updater, saved, number, gradients = build(), [], getattr(signal, number), [1.0, 10.0]
    before = signal.signal(number, lambda *_: saved.append(everything(updater)))
    try:
        for index, gradient in enumerate(gradients):
            hook = (lambda _: signal.raise_signal(number)) if index == during else (lambda _: None)
            with updater.model.w[0].register_post_accumulate_grad_hook(hook):
                push(updater, [gradient])
    finally:
        signal.signal(number, before)
    resumed = build()
    resumed.model.load_state_dict(saved[0]["model"])
    resumed.load_state_dict(saved[0]["updater"])
    for gradient in gradients[during + 1 :]:
        push(resumed, [gradient])
    assert values(resumed.model.w[0]) == [-5.5]


@pytest.mark.parametrize(("presses", "finished"), [(1, True), (2, False)])
def test_a_second_ctrl_c_is_never_held(presses, finished):
    def hook(_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        reached.append(True)

    updater, reached = Kind(Updater, "cpu").build(Weights([0.0]), plain_sgd(), accum_steps=2), []
    updater.model.w[0].register_post_accumulate_grad_hook(hook)
    with pytest.raises(KeyboardInterrupt):
        push(updater, [1.0])
    assert (bool(reached), updater.state_dict()["updater"]["window"] is not None) == (finished, finished)


@pytest.mark.parametrize("trigger", ["apply", "flush", "report", "state_dict"])
def test_ctrl_c_in_a_deferred_step_of_the_scheduler_loses_no_step(kind, trigger):
    def factor(count):
        if count == 1:
            signal.raise_signal(signal.SIGINT)
        return 0.5**count

    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.scheduler = torch.optim.lr_scheduler.LambdaLR(updater.optimizer, factor)
    with pytest.raises(KeyboardInterrupt):
        push(updater, [1.0])
        push(updater, [1.0]) if trigger == "apply" else getattr(updater, trigger)()
    updater.flush()
    assert updater.get_average_lr() == 0.5**updater.num_updates < 1


def test_ctrl_c_waits_for_a_load_and_for_a_closures_step():
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    source, target = (Kind(Updater, "cpu").build(net(seed), "adamw") for seed in (0, 1))
    with source.optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        source.apply_closure(lambda: loss_of(source.model, batches(1)[0]))
    with target.optimizer.register_load_state_dict_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
        target.load_state_dict(source.state_dict())
    assert (source.num_updates, target.num_updates) == (1, 1)


def with_faulthandler():
    updater, handled = Kind(Updater, "cpu").build(), []
    signal.signal(signal.SIGTERM, lambda *_: handled.append(updater.num_updates))
    with TemporaryFile("w+") as file:
        faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
        run(updater, batches(1))
        signal.raise_signal(signal.SIGTERM)
        updater.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
        run(updater, batches(1))
        faulthandler.unregister(signal.SIGTERM)
        file.seek(0)
        return file.read().count("most recent call first"), handled


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="Windows has no faulthandler.register")
def test_faulthandler_still_dumps_between_updates_and_inside_one():
    before = signal.getsignal(signal.SIGTERM)
    try:
        assert with_faulthandler() == (2, [1, 2])
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_handler_that_is_installed_during_a_call_stays():
    updater = Kind(Updater, "cpu").build(Weights([0.0]))
    updater.model.w[0].register_hook(lambda _: signal.signal(signal.SIGINT, print) and None)
    push(updater, [1.0])
    assert signal.getsignal(signal.SIGINT) is print
