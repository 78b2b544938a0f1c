"""The rule for many ranks: they end where one process ends on the joined batches."""

import contextlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from helpers import (
    OPTIMIZERS,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    joined,
    norm_clip,
    on_cpu,
    poisoned,
    stepped,
    values,
)
from updaters import UpdaterWarning

CALLS, STEPS, CLIP = 8, 3, 0.4


class Branched(nn.Module):
    """Odd sizes, so that shards are uneven or empty. With `branches`, some parameters go unused."""

    def __init__(self, branches=False):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 3)
        self.gain = nn.Parameter(torch.ones(1))
        if branches:
            self.rare, self.never = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))

    def forward(self, inputs, rare=None):
        outputs = self.down(self.up(inputs).tanh()) * self.gain
        return outputs if rare is None else outputs + rare * self.rare


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        if not isinstance(module, nn.ParameterList):
            fully_shard(module, mesh=mesh, **options)
    return model


def share_of(rank, weighted):
    """One rank's batches: unequal in size if weighted, and on rank 1 with a NaN in the second window."""
    sizes = [(1, 7, 3), (5, 2, 9, 4)][rank % 2] if weighted else (4,)
    data = batches(CALLS, sizes, seed=10 + rank)
    if rank == 1:
        data[4] = poisoned(data[4])
    return data


def uses_rare(rank, call):
    return rank == 0 and call == 0


def loss_on(model, batch, rare=False):
    first = next(model.parameters())
    extra = (1.0,) if rare else ()
    outputs = model(batch[0].to(first.device, first.dtype), *extra)
    return (outputs.float() - batch[1].to(first.device)).square().mean()


def train(updater, rank, weighted=True, style="steps", branches=False, calls=range(CALLS), loss_on=loss_on):
    """Two full windows and a short one. `style` says how the windows are ended."""
    results, data = [], share_of(rank, weighted)
    for call in calls:
        accumulate = None if style == "steps" else (call + 1) % STEPS != 0
        with updater.no_sync() if style == "no_sync" and accumulate else contextlib.nullcontext(), updater.autocast():
            loss = loss_on(updater.model, data[call], branches and uses_rare(rank, call))
        results.append(updater.apply(loss, accumulate, weight=len(data[call][0]) if weighted else None))
    results.append(updater.flush())
    return [result for result in results if result and not result.accumulated]


def one_process(ranks, weighted=True, optimizer="adamw", branches=False, clip=None, after=None):
    """The plain loop on the joined batches. Returns the model, and the loss and norm of each window."""
    model, shares, figures = Branched(branches), {rank: share_of(rank, weighted) for rank in ranks}, []
    stepper = OPTIMIZERS[optimizer](model.parameters())
    for start in range(0, CALLS, STEPS):
        parts = [(rank, call) for rank in ranks for call in range(start, min(start + STEPS, CALLS))]
        inputs, targets = joined([shares[rank][call] for rank, call in parts])
        rare = torch.cat([torch.full((len(shares[r][c][0]), 1), float(uses_rare(r, c))) for r, c in parts])
        loss = (model(inputs, rare if branches and rare.any() else None) - targets).square().mean()
        loss.backward()
        norm = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]).norm()
        figures.append((loss.item(), norm.item()))
        if loss.isfinite():
            (clip or norm_clip(CLIP))(list(model.parameters()))
            stepper.step()
            if after:
                after(model)
        stepper.zero_grad()
    return model, figures


def whole(tensors):
    return nn.ParameterList(on_cpu([each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]))


@contextlib.contextmanager
def no_warnings():
    """pytest's own filters do not reach the ranks."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UpdaterWarning)
        yield


def assert_ranks_agree(updater):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, everything(updater))
    assert_identical(states[0], states[-1])


def check(updater, results, ranks, weighted=True, tolerance=1e-5, place=None, **reference):
    model, figures = one_process(ranks, weighted, **reference)
    assert [values(result.nonfinite) for result in results] == [False, True, False]
    for result, (loss, norm) in zip(results, figures, strict=True):
        assert values(result.grad_norm) == pytest.approx(norm, rel=tolerance * 10, nan_ok=True)
        assert not weighted or values(result.loss) == pytest.approx(loss, rel=tolerance * 10, nan_ok=True)
    assert math.isfinite(figures[0][1]) and figures[0][1] > CLIP
    assert updater.num_updates == 2
    assert updater.scaler is None or updater.scaler.get_scale() == 256.0  # The bad batch's loss was NaN.
    expected = whole(place(model).parameters()) if place else model
    assert_same_weights(whole(stepped(updater)), expected, atol=tolerance)
