"""Folders that two FSDP2 ranks wrote with torch 2.9. They are never written again, and every release must load them."""

import pytest
import torch
from torch import nn

from helpers import DATA, Kind, assert_identical, batches, loss_of, warns_once
from updaters import Average, SkipSpikes, Updater, read_weights


def build(seed, wrap=lambda model: model):
    """The run that was saved has seed 0 and two updates."""
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 64), nn.Linear(64, 3)).bfloat16())
    updater = Kind(Updater, "cpu").build(
        model, "adamw", state_bits=8, averages=[Average(0.9)], transforms=[SkipSpikes()]
    )
    updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(updater.optimizer, 0.5)
    return updater


@pytest.mark.parametrize("name", ["format_3_folder", "0.4.0/folder_2_ranks"])
def test_it_loads_in_one_process(name):
    updater, expected = build(seed=1), torch.load(DATA / f"{name}.pt")
    assert_identical(read_weights(DATA / name), expected["weights"])
    with warns_once("saved on 2 ranks"):
        assert_identical(updater.load(DATA / name), {"rank": 0, "position": torch.tensor([7])})
    assert_identical(updater.export_weights(), expected["weights"])
    assert_identical(updater.export_weights(average=0), expected["average"])
    assert_identical(dict(sorted(updater.optimizer.state[updater.model[2].weight].items())), expected["state"])
    updater.apply(loss_of(updater.model, batches(1)[0]))
    assert (updater.num_updates, updater.get_average_lr()) == (3, 0.01 / 8)
