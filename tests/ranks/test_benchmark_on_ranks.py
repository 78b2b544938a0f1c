"""What the benchmark measures on each rank, at a size that takes a second. No time is asserted."""

from dataclasses import replace

import pytest
import torch

from bench import resident, sharded


def on_ranks_measure():
    setup = resident.Setup(torch.device("cpu"), torch.float32, layers=1, width=32)
    way = sharded.Way(shard_state=True)
    assert list(sharded.update_times(setup, {"ours": way, "zero": sharded.Way(zero=True)}, rounds=1)) == [
        "ours",
        "zero",
    ]
    with pytest.raises(RuntimeError, match="muon differ"):
        sharded.update_times(setup, {"ours": way, "muon": replace(way, muon=True)}, rounds=1)
    assert len(sharded.replica_check(setup.workload, way, rounds=1)) == 2
    assert sharded.traffic(setup, way) == (3, pytest.approx(1, abs=0.01))


def test_the_contenders_must_agree_and_the_weights_are_counted_once(two):
    two(on_ranks_measure)
