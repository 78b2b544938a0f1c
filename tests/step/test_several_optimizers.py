"""Optimizers that take different steps share one update."""

import pytest
import torch
from timm.utils import ModelEmaV3

from helpers import Weights, plain_sgd, push, values


def one_each(*makers):
    return lambda parameters: [make([each]) for make, each in zip(makers, parameters, strict=True)]


def test_a_hook_of_one_sees_the_final_gradients_of_all(kind):
    updater, seen = kind.build(Weights([0.0], [0.0]), one_each(plain_sgd(), plain_sgd())), []
    updater.optimizer[0].register_step_pre_hook(lambda *_: seen.extend(values(x.grad)[0] for x in updater.model.w))
    push(updater, [1.0], [2.0])
    assert (seen, list(map(values, updater.model.w))) == ([1.0, 2.0], [[-1.0], [-2.0]])


def test_the_ema_sees_what_a_hook_of_the_last_one_did(kind):
    updater = kind.build(Weights([0.0], [0.0]), one_each(plain_sgd(), plain_sgd()))
    updater.ema = ModelEmaV3(updater.model)
    updater.optimizer[1].register_step_post_hook(lambda *_: updater.model.w[0].detach().clamp_(-0.5, 0.5))
    push(updater, [1.0], [1.0])
    updater.flush()
    assert values(updater.ema.module.w[0]) == [-0.5]


def test_a_clip_that_only_one_of_them_can_take_along(kind):
    model = Weights(torch.zeros(4).bfloat16(), [0.0])
    fields = {"scaler_kwargs": {"init_scale": 1.0}} if kind.scales else {}
    updater = kind.build(model, one_each(plain_sgd(), torch.optim.RMSprop), clip_value=0.1, **fields)
    skipped = values(push(updater, 1e38, [1.0]).skipped)
    assert values(model.w[0]) == pytest.approx([0.0 if skipped else -0.05] * 4, rel=0.01)
