"""What the benchmark measures on each rank, at a size that takes a second. No time is asserted."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bench import link, planned, resident, sharded
from bench.on_ranks import on_ranks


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


@pytest.mark.any_torch
def test_the_contenders_must_agree(two):
    two(on_ranks_measure)


@pytest.mark.skipif(not link.can_measure(torch.device("cpu")), reason="It needs Linux and a C compiler.")
@pytest.mark.any_torch
def test_the_wire_carries_each_gradient_and_each_weight_once():
    setup = resident.Setup(torch.device("cpu"), torch.bfloat16, layers=1, width=256)
    ways = {"DDP": sharded.Way(shard_state=True), "owners": sharded.Way(shard_state=True, wraps=False)}
    with link.preloaded():
        found = on_ranks(partial(link.on_the_wire, setup, ways), 2, setup.device)[0]
    assert [sent for _, sent in found.values()] == pytest.approx([3, 2], abs=0.02)


def test_the_planned_models_have_their_published_sizes():
    sizes = [sum(each.numel() for each in shapes.weights()) for shapes in planned.MODELS.values()]
    assert sizes == [1_100_048_384, 8_030_261_248]  # TinyLlama and Llama 3.
