"""BatchNorm's running statistics across skipped updates."""

import torch
from torch import nn

from helpers import (
    batches,
    loss_of,
    net,
    plain_sgd,
    poisoned,
    run,
    values,
)


def test_statistics_loaded_after_construction_survive_a_first_nan_batch(kind):
    updater = kind.build(net(batchnorm=True))
    loaded = {**net(batchnorm=True).state_dict(), "1.running_mean": torch.full((6,), 3.0)}
    updater.model.load_state_dict(loaded)
    run(updater, [poisoned(batches(1)[0])])
    assert values(updater.model[1].running_mean) == [3.0] * 6


def test_an_update_leaves_another_graph_through_batchnorm_usable(kind):
    model = nn.ModuleList([net(batchnorm=True), net(batchnorm=True)])
    updaters = [kind.build(model, lambda _, part=part: plain_sgd()(part.parameters())) for part in model]
    losses = [loss_of(part, batches(1)[0]) for part in model]
    assert [values(each.apply(loss).skipped) for each, loss in zip(updaters, losses, strict=True)] == [False, False]
