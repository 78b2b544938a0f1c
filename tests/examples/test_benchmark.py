"""The benchmark, at a size that takes seconds. Nothing is downloaded or timed."""

import io
import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import pytest
import torch
from matplotlib.figure import Figure

from bench import accelerators, chart, contenders, host, resident, timing, weights, workloads
from bench.fresh import in_fresh_process
from forks import in_a_fork
from programs import ROOT
from proofs import arms, small_updates

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _stay_frozen(monkeypatch):
    """A race ends with `gc.unfreeze()`, after which each collection would look at all that pytest has imported."""
    monkeypatch.setattr("gc.unfreeze", lambda: None)


def test_the_benchmark_refuses_a_contender_that_does_other_work():
    makers = {"ours": contenders.ours, "unclipped": partial(contenders.plain, clip=False)}
    with pytest.raises(RuntimeError, match="unclipped differ"):
        timing.race(workloads.tiny_mlp(CPU), makers, rounds=3)


def test_the_benchmark_refuses_an_ema_that_does_not_move():
    def idle(model):
        return replace(contenders.recipe(model), ema=contenders.timm_ema(model))

    with pytest.raises(RuntimeError, match="averages of idle differ"):
        timing.race(workloads.tiny_mlp(CPU), {"ours": partial(contenders.ours, ema=True), "idle": idle}, rounds=3)


def test_the_looser_check_for_8_bit_state_still_refuses_another_rate():
    def slow(model):
        return contenders.plain_loop(model, torch.optim.AdamW(model.parameters(), lr=0.8 * contenders.LR))

    makers = {"ours": partial(contenders.ours, state_bits=8), "plain": contenders.plain, "slow": slow}
    with pytest.raises(RuntimeError, match="weights of slow differ"):
        timing.race(workloads.bare_tensors(2, 8192, CPU), makers, rounds=3, exact=False)


def test_the_benchmark_runs(monkeypatch, capsys, tmp_path):
    for peer in ("accelerate", "lightning_fabric"):
        pytest.importorskip(peer)
    import benchmark

    flags = f"--device cpu --models test_resnet --rounds 3 --images 1 --steps 20 --chart {tmp_path}/chart.png"
    parts = ["models", "ema", "bfloat16", "eight_bit", "health", "profile", "peak_memory"]
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *flags.split(), "--baseline", str(ROOT), "--parts", *parts])
    monkeypatch.setattr("logging.disable", lambda level: None)
    benchmark.main()
    out = capsys.readouterr().out
    rows = (*contenders.WITH_SCALER, *contenders.WITHOUT_SCALER, "baseline", "watch_every=100", "test_resnet, bfloat16")
    assert [name for name in rows if f"| {name} |" not in out] == []
    assert "| UpdaterCudaWithScaler | 0 |" in out
    assert (tmp_path / "chart.png").exists()


def test_the_recipe_stalls_where_the_updater_does_not():
    loops = accelerators.our_loop, partial(accelerators.recipe_loop, fused=True), accelerators.recipe_loop
    assert [accelerators.cuda_counts(loop, 2, True).stalls for loop in loops] == [0, 2, 3]


def test_our_kernels_take_fewer_operators_than_the_fused_recipe():
    pytest.importorskip("triton")
    count = partial(accelerators.cuda_counts, hidden_layers=0, followers=False)
    ours = in_fresh_process(partial(count, partial(accelerators.our_loop, fuse="kernels")), TRITON_INTERPRET="1")
    assert (ours.stalls, ours.triton_launches) == (0, 4)
    assert ours.operators < count(partial(accelerators.recipe_loop, fused=True)).operators


@pytest.mark.skipif(not resident.can_measure(CPU), reason="resident memory is read from Linux's /proc")
def test_resident_memory_finds_the_four_copies_of_a_plain_loop():
    measure = partial(resident.plain_loop, resident.Setup(CPU, torch.float32, layers=4))
    # By default glibc keeps a varying few freed tensors, which would count on a model this small.
    assert in_fresh_process(measure, MALLOC_MMAP_THRESHOLD_="65536") == pytest.approx(16, rel=0.05)


def test_the_memory_chart_has_each_figure_in_its_row_and_under_its_name(tmp_path, monkeypatch):
    peaks = {
        "float32": {"torch": 16.0, "kernels": 15.0, "8 bits": 10.2},
        "bfloat16": {"torch": 20.0, "kernels": 14.0, "8 bits": 7.1},
    }
    figure = Figure()
    monkeypatch.setattr(chart, "Figure", lambda **_: figure)
    chart.memory(peaks, tmp_path / "memory.png")
    (axes,) = figure.axes
    rows = {round(each.get_position()[1]): each.get_text() for each in axes.get_yticklabels()}
    drawn = {row: {} for row in peaks}
    for bars in axes.containers:
        for bar in bars:
            drawn[rows[round(bar.get_center()[1])]][bars.get_label()] = bar.get_width()
    assert drawn == peaks
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")


def test_small_updates_add_up_on_8_bit_state_and_vanish_in_plain_bfloat16():
    distance = partial(small_updates.distance, lr=1e-3, updates=100, size=8192)
    exact = distance(arms.plain_loop, torch.float32)
    assert distance(arms.ARMS["8-bit state"], torch.bfloat16) == pytest.approx(exact, rel=0.02)
    assert distance(arms.plain_loop, torch.bfloat16) == 0


def test_the_host_time_is_taken_only_of_a_fused_step():
    setups = {"recipe": host.Setup(tensors=8), "ours": host.Setup("UpdaterCuda", tensors=8, experts=True)}
    times = in_a_fork(host.least_times, setups, rounds=1)
    assert list(times) == ["recipe", "ours"]
    with pytest.raises(RuntimeError, match="no fused step"):
        host.Run(host.Setup("UpdaterCuda", {"fuse": False}, tensors=8))


def printed_by(function, *arguments):
    with redirect_stdout(io.StringIO()) as out:
        function(*arguments)
    return out.getvalue()


def test_the_cuda_class_keeps_no_gradient_memory_through_the_forward_pass():
    out = in_a_fork(printed_by, weights.forward_memory, Namespace(baseline=None))
    assert re.findall(r"(\d+)\.0\d \|", out) == ["14", "14", "18", "22"]
