"""In real models, the report, a warning or the metrics lead to each fault of `scripts/show_faults.py`."""

import math

import pytest

import show_faults
from programs import ROOT

pytestmark = pytest.mark.any_torch


def sick_and_mended(fault):
    """The mended run must get no complaint, and the docs must quote the sick one's warnings as they are."""
    sick, mended = fault(), fault(seeded=False)
    assert (mended.warnings, mended.error) == ([], None)
    assert mended.metrics[-1]["loss"] < 0.9 * mended.metrics[0]["loss"]
    texts = (ROOT / "docs" / "troubleshooting.md").read_text(), show_faults.describe(sick)
    for warning in sick.warnings:
        assert [warning in " ".join(text.split()) for text in texts] == [True, True]
    return sick, mended


def test_the_report_finds_a_poisoned_batch():
    sick, _ = sick_and_mended(show_faults.poisoned_batch)
    calls = [each.call for each in sick.updater.report().incidents if each.cause == "loss"]
    assert calls == list(range(5, 140, 8))
    assert (sick.warnings, sick.updater.scaler.get_scale()) == ([], 32768)  # One real overflow.


def test_the_report_and_the_error_find_the_layer_before_a_sqrt_of_0():
    sick, _ = sick_and_mended(show_faults.sqrt_of_zero)
    found = {(each.cause, each.parameter) for each in sick.error.report.incidents}
    assert found == {("gradient", "blocks.1.mlp.fc1.bias")}
    assert "the gradients of blocks.1.mlp.fc1.bias, " in str(sick.error)
    norms = sick.figures("grad_norm", 0)
    assert math.isnan(norms["blocks.1.mlp.fc1.weight"]) and math.isfinite(norms["blocks.1.mlp.fc2.weight"])


def test_the_report_and_the_weight_norms_find_a_float16_overflow():
    pytest.importorskip("transformers")
    sick, _ = sick_and_mended(show_faults.float16_overflow)
    assert (sick.error.report.updates, {each.cause for each in sick.error.report.incidents}) == (0, {"loss"})
    assert "the weights are not finite" not in str(sick.error)
    large = {name for name, norm in sick.figures("weight_norm", 0).items() if norm > 100}
    assert large == {"model.layers.1.mlp.gate_proj.weight", "model.layers.1.mlp.up_proj.weight"}


def test_a_warning_names_a_replaced_head():
    sick, _ = sick_and_mended(show_faults.replaced_head)
    assert sick.metrics[0]["loss"] == sick.metrics[56]["loss"]
    assert sum("Nothing trains head.weight, head.bias" in warning for warning in sick.warnings) == 1


def test_the_first_update_ratios_show_a_rate_that_is_1000_times_too_high():
    pytest.importorskip("transformers")
    sick, mended = sick_and_mended(show_faults.high_rate)
    assert (sick.updater.report().skipped, sick.warnings) == (0, [])
    assert sick.median_ratio(0) > 10
    assert sick.median_ratio(0) / mended.median_ratio(0) == pytest.approx(1000, rel=0.01)
    assert max(sick.figures("weight_norm", 10).values()) > 10 * max(mended.figures("weight_norm", 10).values())
