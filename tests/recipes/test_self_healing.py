from functools import partial

import pytest
import torch
from comparing import distance, run_main, weights

import self_healing
from nanogpt import GPT
from self_healing import Rollback, SkipLossSpikes
from updaters import create_updater

pytestmark = pytest.mark.filterwarnings("ignore::updaters.UpdaterWarning")  # The faults are meant to be noticed.

ROWS = torch.randint(4, (100, 8, 17), generator=torch.Generator().manual_seed(0))  # The loss settles near log(4).
HEALTHY = [(rows, 1e-2) for rows in ROWS]
RANDOM = torch.randint(256, (8, 17), generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(0)
    return GPT(16, 16)


def plain_loop(steps):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    for rows, _ in steps:
        optimizer.zero_grad()
        model(rows[:, :-1], rows[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize(
    ("faults", "lost", "counts"),
    [
        pytest.param({}, (), (0, 0), id="no fault"),
        pytest.param(dict.fromkeys(range(65, 85), (RANDOM, 1e-2)), range(65, 85), (20, 0), id="random tokens"),
        pytest.param({72: (torch.full((8, 17), 9), 1e-2)}, [72], (1, 0), id="a degenerate batch"),
        pytest.param({73: (ROWS[73], 3.0)}, range(70, 80), (6, 1), id="a ruinous update"),
        pytest.param({99: (ROWS[99], 3.0)}, range(90, 100), (0, 1), id="at the very end"),
        pytest.param({73: (ROWS[73], 1e30)}, range(70, 80), (6, 1), id="a loss that is not finite"),
        pytest.param({79: (ROWS[79], 3.0), 89: (ROWS[89], 3.0)}, range(70, 90), (0, 2), id="one snapshot twice"),
    ],
)
def test_it_equals_a_plain_loop_that_never_saw_the_lost_batches(faults, lost, counts):
    model = network()
    steps = [faults.get(index, step) for index, step in enumerate(HEALTHY)]
    assert self_healing.train(model, steps, "recipe", ROWS[0]) == counts
    expected = plain_loop([step for index, step in enumerate(HEALTHY) if index not in lost])
    assert distance(weights(model), expected, weights(network())) < 1e-3


def test_losses_that_are_too_high_too_low_or_nan_are_skipped_and_leave_the_mean_alone():
    model, transform = torch.nn.Linear(1, 1), SkipLossSpikes(warmup=2)
    updater = create_updater(model, torch.optim.SGD(model.parameters(), lr=0), transforms=[transform])
    losses = [1.0, 3.0, 3.1, 0.9, float("nan"), 2.9]
    skipped = [bool(updater.apply(model.bias.sum() - model.bias.item() + loss).skipped) for loss in losses]
    assert skipped == [False, False, True, True, True, False]
    assert transform.state_dict() == {"mean": pytest.approx((1.0 + 3.0 + 2.9) / 3)}


def test_a_rollback_restores_the_precise_weights_and_the_mean(tmp_path):
    model, transform = torch.nn.Linear(8, 1).bfloat16(), SkipLossSpikes()
    updater = create_updater(model, torch.optim.AdamW(model.parameters(), lr=1e-5), transforms=[transform])
    updater.apply(model.weight.square().sum())
    before = updater.export_weights(), transform.state_dict()
    rollback = Rollback(updater, tmp_path, lambda: model.weight.square().sum().item())
    updater.optimizer.param_groups[0]["lr"] = 10.0
    updater.apply(2 * model.weight.square().sum())
    rollback.check()
    torch.testing.assert_close((updater.export_weights(), transform.state_dict()), before, rtol=0, atol=0)


def test_a_run_that_cannot_go_on_stops_and_names_the_fix():
    with pytest.raises(RuntimeError, match=r"after number 60 was skipped or rolled back.*widen"):
        self_healing.train(network(), HEALTHY[:60] + [(RANDOM, 1e-2)] * 110, "recipe", ROWS[0])


def test_on_real_text_the_recipe_ends_within_2_percent_of_the_clean_run():
    clean = self_healing.run("clip alone", "no fault", seed=1, count=210)[0]
    for fault in self_healing.FAULTS[1:]:
        loss, skipped, rollbacks = self_healing.run("recipe", fault, seed=1, count=210)
        assert loss < 1.02 * clean
        assert rollbacks == 1 if fault == "ruinous update" else skipped > 0
    assert self_healing.run("SkipSpikes", "ruinous update", seed=1, count=210)[0] > 1.05 * clean


def test_the_program_prints_each_fault_under_each_guard(monkeypatch, capsys):
    monkeypatch.setattr(self_healing, "GPT", partial(GPT, width=16))
    lines = run_main(self_healing, monkeypatch, capsys, "--steps", 30)
    assert len(lines) == 12
    assert "+0.0%" in lines[0]
    with pytest.raises(SystemExit):
        run_main(self_healing, monkeypatch, capsys, "--steps", 29)
    assert "--steps must be 30 or more" in capsys.readouterr().err
