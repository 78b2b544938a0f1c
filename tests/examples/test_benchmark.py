"""The benchmark, at a size that takes seconds. Nothing is downloaded or timed."""

import sys
from functools import partial

import pytest
import torch

from bench import accelerators, contenders, timing, workloads

CPU = torch.device("cpu")


def test_the_benchmark_refuses_a_contender_that_does_other_work():
    makers = {"ours": contenders.ours, "unclipped": partial(contenders.plain, clip=False)}
    with pytest.raises(RuntimeError, match="unclipped differ"):
        timing.race(workloads.tiny_mlp(CPU), makers, rounds=3)


def test_the_benchmark_runs(monkeypatch, capsys, tmp_path):
    for peer in ("accelerate", "lightning_fabric"):
        pytest.importorskip(peer)
    import benchmark

    flags = f"--device cpu --models test_resnet --rounds 3 --steps 20 --chart {tmp_path}/chart.png --parts"
    parts = ["models", "bfloat16", "profile", "peak_memory", "counts"]
    monkeypatch.setattr(sys, "argv", ["benchmark.py", *flags.split(), *parts])
    monkeypatch.setattr("logging.disable", lambda level: None)
    benchmark.main()
    out = capsys.readouterr().out
    assert all(f"| {name} |" in out for name in (*contenders.WITH_SCALER, *contenders.WITHOUT_SCALER))
    assert "| UpdaterCudaWithScaler | 0 |" in out
    assert "| test_resnet, bfloat16 |" in out
    assert (tmp_path / "chart.png").exists()


def test_the_recipe_stalls_where_the_updater_does_not():
    stalls = [accelerators.cuda_counts(name, 2, True)[0] for name in ("updaters", "recipe, fused", "recipe")]
    assert stalls == [0, 2, 3]
