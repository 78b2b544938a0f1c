"""The runs whose files are in tests/data/0.3.0 and 0.4.0. The files are never written again."""

import torch
from timm.utils import ModelEmaV3
from torch import nn

from helpers import batches, loss_of
from updaters import Average, SkipSpikes, UpdaterWithScaler

RUNS = {
    "format_1": {},
    "format_2": {"state_bits": 8},
    "format_3": {"state_bits": 8, "averages": [Average(0.9)]},
    "format_4": {"state_bits": 8, "averages": [Average(0.9)]},
    "folder": {"averages": [Average(0.9)]},
}
BEFORE, AFTER = batches(8)[:5], batches(8)[5:]


def build(seed, wrap=lambda model: model, **fields):
    """Every kind of state, two optimizers, and a tensor outside the model. The large weight is transposed in memory."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 3)).bfloat16()
    model[2].weight.data = model[2].weight.data.t()
    scale = nn.Parameter(torch.rand(()) + 1)
    ema, wrapped = ModelEmaV3(model, decay=0.5).float(), wrap(model)
    optimizers = [
        torch.optim.AdamW(model[:3].parameters(), lr=0.01, eps=1e-4),
        torch.optim.SGD([*model[3].parameters(), scale], lr=0.01, momentum=0.9),
    ]
    fields |= {"scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [1, 3]), "transforms": [SkipSpikes()]}
    return UpdaterWithScaler(wrapped, optimizers, accum_steps=2, ema=ema, scaler_kwargs={"init_scale": 64.0}, **fields)


def train(updater, data):
    for batch in data:
        updater.apply(loss_of(updater.model, batch) * updater.optimizer[1].param_groups[0]["params"][-1])
    return updater


def figures(updater):
    return {
        "weights": updater.export_weights(),
        "average": updater.export_weights(average=0) if updater.averages else {},
        "ema": {key: value.clone() for key, value in updater.ema.state_dict().items()},
        "numbers": [updater.num_updates, updater.get_average_lr(), updater.scaler.get_scale()],
    }
