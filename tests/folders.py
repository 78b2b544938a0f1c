"""A small run with every kind of state, for the tests of `save` and `load`."""

import torch
from torch import nn

from helpers import batches, loss_of, on_cpu
from updaters import Average, SkipSpikes

STORAGES = {"plain": (torch.float32, 32), "masters": (torch.bfloat16, 32), "8-bit": (torch.bfloat16, 8)}
DATA = batches(6)


class Net(nn.Module):
    """`up` and `down` are large enough for 8-bit state, and only the rows of `up` are made of whole blocks."""

    def __init__(self, seed=0, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.up, self.down = nn.Linear(4, 64), nn.Linear(64, 68), nn.Linear(68, 62)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.randn(3))
        self.to(dtype)

    def forward(self, inputs):
        return self.down(self.up(self.first(inputs).tanh()).tanh())[:, :3] * self.gain + self.shift


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4)


def build(kind, storage="plain", seed=0, wrap=lambda model: model, optimizer=adamw, **fields):
    dtype, bits = STORAGES[storage]
    fields = {"state_bits": bits, "averages": [Average(0.9)], "transforms": [SkipSpikes()], **fields}
    updater = kind.build(wrap(Net(seed, dtype)), optimizer, clip_value=1.0, **fields)
    updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.9)
    return updater


def train(updater, data):
    for batch in data:
        updater.apply(loss_of(updater.model, batch))
    return updater


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def moment(state, key):
    """In float32, decoded as docs/checkpoints.md says."""
    if key in state:
        return whole(state[key]).float()
    codes, scales = whole(state[f"{key}_8bit"]).float(), whole(state[f"{key}_scale"]).float()
    values = codes.sign() * (codes / 127) ** 2 if key == "exp_avg" else (codes / 255) ** 4
    return values * scales.flatten().repeat_interleave(32)[: codes.numel()].view(codes.shape)


def summary(updater):
    """The precise weights, the average and Adam's state, whole and in a form that no layout shows in."""
    updater.flush()
    group = updater.optimizer.param_groups[0]
    states = [updater.optimizer.state[tensor] for tensor in group["params"]]
    return on_cpu(
        {
            "weights": updater.export_weights(torch.float32),
            "average": updater.export_weights(torch.float32, average=0),
            "moments": [[moment(state, key) for key in ("exp_avg", "exp_avg_sq")] for state in states],
            "counts": [updater.num_updates, group["lr"], *(float(state["step"]) for state in states)],
        }
    )
