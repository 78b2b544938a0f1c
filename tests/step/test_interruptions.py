"""An update that is interrupted happens whole or not at all."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from timm.utils import ModelEmaV3

from helpers import (
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    net,
    plain_loop,
    plain_sgd,
    push,
    run,
    values,
)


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
