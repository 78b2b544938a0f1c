"""Every file that versions 0.3.0 and 0.4.0 wrote opens whole, and its run goes on as it did there."""

import random

import numpy as np
import pytest
import torch
from pinned_runs import AFTER, BEFORE, RUNS, build, figures, train

from helpers import DATA, assert_identical, no_warning
from updaters import read_weights

FILES = DATA / "0.3.0"


def assert_resumes(updater, pinned, rest):
    assert_identical(figures(updater), pinned["saved"])
    if "moments" in pinned:
        moments = [each.state_dict()["state"] for each in updater.optimizer]
        moments = [
            {at: {key: x for key, x in entry.items() if key != "master_weights"} for at, entry in each.items()}
            for each in moments
        ]
        torch.testing.assert_close(moments, pinned["moments"], atol=0, rtol=0)
    ended = figures(train(updater, rest))
    assert ended.pop("numbers") == pinned["ended"].pop("numbers")
    torch.testing.assert_close(ended, pinned["ended"], atol=2e-3, rtol=0.02)


@no_warning
@pytest.mark.parametrize("name", ["0.3.0/format_1", "0.3.0/format_2", "0.3.0/format_3", "0.4.0/format_4"])
def test_a_state(name):
    updater, pinned = build(seed=1, **RUNS[name.partition("/")[2]]), torch.load(DATA / f"{name}.pt")
    updater.model.load_state_dict(pinned["model"])
    updater.optimizer[1].param_groups[0]["params"][-1].data.copy_(pinned["scale"])
    updater.load_state_dict(pinned["updater"])
    assert_resumes(updater, pinned, AFTER)


@no_warning
@pytest.mark.parametrize(("name", "rest"), [("folder", AFTER), ("folder_2_ranks", BEFORE[4:] + AFTER)])
def test_a_folder(name, rest):
    updater = build(seed=1, **RUNS["folder"])
    assert updater.load(FILES / name) == {"epoch": 3}
    assert_resumes(updater, torch.load(FILES / f"{name}.pt"), rest)


@no_warning
def test_a_folder_of_format_4():
    """It was saved with `keep`, and the figures have the random numbers that came after it."""
    folder, pinned = DATA / "0.4.0" / "folder", torch.load(DATA / "0.4.0" / "folder.pt")
    assert_identical(read_weights(folder), pinned["saved"]["weights"])
    extra = (updater := build(seed=1, **RUNS["folder"])).load(folder)
    assert (extra["epoch"], extra["order"].tolist()) == (3, [2, 0, 1])
    assert [torch.randint(2**30, ()).item(), random.random(), np.random.random()] == pinned["random"]
    assert_resumes(updater, pinned, AFTER)


def test_an_old_state_still_refuses_another_order_and_notices_damage():
    updater, pinned = build(seed=1), torch.load(FILES / "format_1.pt")["updater"]
    (params := updater.optimizer[0].param_groups[0]["params"]).reverse()
    with pytest.raises(ValueError, match="another order"):
        updater.load_state_dict(pinned)
    params.reverse()
    del pinned["updater"]["masters"]["1"]
    with pytest.raises(ValueError, match="masters/1, which is missing"):
        updater.load_state_dict(pinned)
