"""The step is traced before the host waits for the last graph, and nothing but the timing shows it."""

import math
from itertools import groupby

import pytest
import torch
import torch_xla
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch.optim import lr_scheduler
from torch.overrides import TorchFunctionMode
from torch_xla.debug import metrics

from helpers import Weights, assert_identical, batches, everything, loss_of, net, on_cpu, poisoned, push, values
from updaters import SkipSpikes


class Events(TorchFunctionMode):
    """Notes when AdamW's last operator is traced, when the host waits for a value, and when a graph is launched."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.seen, sync = [], torch_xla.sync
        monkeypatch.setattr(torch_xla, "sync", lambda **options: (self.seen.append("launch"), sync(**options)))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "addcdiv_":
            self.seen.append("step")
        elif func.__name__ in ("cpu", "item", "tolist", "__bool__", "__float__") and args[0].device.type == "xla":
            self.seen.append("wait")
        return func(*args, **kwargs or {})

    def of(self, updater, gradient):
        self.seen.clear()
        with self:
            push(updater, [gradient, 1.0])
        return " ".join(event for event, _ in groupby(self.seen))


def warm_up_then_decay(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.3, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


SCHEDULERS = {
    "timm": lambda optimizer: CosineLRScheduler(optimizer, 41, t_in_epochs=False),
    "nested": warm_up_then_decay,
    "momentum": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=41),
}


@pytest.mark.parametrize("scheduler", [None, *SCHEDULERS])
def test_the_step_is_traced_before_the_wait_and_again_after_a_skip(kind, scheduler, monkeypatch):
    updater = kind.build(Weights([0.0, 0.0]), "adamw", clip_value=1.0, transforms=[SkipSpikes()])
    updater.scheduler = scheduler and SCHEDULERS[scheduler](updater.optimizer)
    events = Events(monkeypatch)
    orders = [events.of(updater, gradient) for gradient in (1.0, 1.0, math.nan, 1.0, 1.0)]
    assert orders == [
        "step launch",
        "step wait launch",
        "step wait launch",
        "step wait step launch",
        "step wait launch",
    ]


@pytest.mark.parametrize("field", ["transforms", "clip_fn", "clip_params_fn", "scheduler"])
def test_the_users_code_waits_for_the_verdict_and_runs_once(kind, field, monkeypatch):
    updater, counts = kind.build(Weights([0.0, 0.0]), "adamw", clip_value=1.0), []

    def note(answer):
        return lambda *_: (counts.append(updater.num_updates), answer)[1]

    made = {
        "transforms": lambda: [note(None)],
        "clip_fn": lambda: note(None),
        "clip_params_fn": lambda: note(list(updater.model.parameters())),
        "scheduler": lambda: lr_scheduler.LambdaLR(updater.optimizer, note(1.0)),
    }
    setattr(updater, field, made[field]())
    events = Events(monkeypatch)
    orders = [events.of(updater, gradient) for gradient in (1.0, math.nan, 1.0, 1.0)]
    assert orders[1:] == ["wait step launch"] * 3
    assert counts == ([0, 1, 2] if field == "scheduler" else [0, 1, 1, 2])


@pytest.mark.parametrize(
    ("scheduler", "optimizer", "dtype"),
    [
        ("timm", "adamw", torch.bfloat16),
        ("momentum", "sgd", torch.float32),
        ("nested", torch.optim.ASGD, torch.float32),
    ],
)
def test_it_equals_waiting_first_bit_for_bit_and_in_the_same_graphs(scaled_kind, scheduler, optimizer, dtype):
    def train(waits_first):
        updater = scaled_kind.build(net(batchnorm=True).to(dtype), optimizer, clip_value=0.3)
        updater.scheduler = SCHEDULERS[scheduler](updater.optimizer)
        updater.ema, results = ModelEmaV3(updater.model, use_warmup=True).float(), []
        for index, batch in enumerate(batches(12)):
            results.append(updater.apply(loss_of(updater.model, poisoned(batch) if index in (0, 4, 5, 7) else batch)))
            if waits_first:
                updater.report()
        rates = [result.metrics()["lr"] for result in results]
        return everything(updater), on_cpu(dict(updater.ema.state_dict())), rates, updater.num_updates

    expected = train(waits_first=True)
    metrics.clear_all()
    assert_identical(train(waits_first=False), expected)
    assert (metrics.metric_data("CompileTime"), expected[-1]) == (None, 8)


def test_a_scheduler_that_fails_on_a_wrong_guess_does_not_fail_the_run(kind):
    updater = kind.build(Weights([0.0, 0.0]), "adamw")
    updater.scheduler = lr_scheduler.OneCycleLR(updater.optimizer, 0.03, total_steps=2)  # A third step raises.
    for gradient in (1.0, 1.0, math.nan, math.nan):
        push(updater, [gradient, 1.0])
    updater.flush()
    assert (updater.num_updates, updater.scheduler.last_epoch) == (2, 2)
    push(updater, [1.0, 1.0])
    before = values(updater.model.w[0])
    with pytest.raises(ValueError, match="total steps"):
        push(updater, [1.0, 1.0])
    assert values(updater.model.w[0]) == before
