"""Saves in the background, stops, and ranks that come late. Each `on_ranks_*` function runs on every rank."""

import errno
import os
import time
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from folders import DATA, build, summary, train
from helpers import Kind, assert_identical, loss_of, net, warns_once
from joined import sharded
from updaters import Updater, UpdaterCuda, read_weights
from updaters._checkpoint.folder import store
from updaters._ranks.ranks import collective_count

EAGER = Kind(Updater, "cpu")
LAYOUTS = {
    "ddp": lambda: {"wrap": DistributedDataParallel},
    "fsdp": lambda: {"wrap": sharded},
    "shard_state": lambda: {"process_group": dist.group.WORLD, "shard_state": True},
}


def on_ranks_background(layout, folder):
    def new(seed):
        options = LAYOUTS[layout]()
        wrap = options.pop("wrap", lambda model: model)
        return build(EAGER, "masters", seed, lambda model: wrap(freeze_gain(model)), **options)

    first, second, rank = new(0), new(1), dist.get_rank()
    torch.manual_seed(rank)
    for batch in DATA[:3]:
        saving = train(first, [batch]).save(folder, {"rank": rank}, background=True, keep=2, frozen=False)
    saved, drawn = first.export_weights(), torch.rand(2)
    ended = train(first, DATA[3:]).export_weights()
    assert (saving.result(), sorted(os.listdir(folder))) == (folder / "update-3", ["update-2", "update-3"])
    assert_identical(read_weights(folder), {key: x for key, x in saved.items() if key != "gain"})
    assert second.load(folder) == {"rank": rank}
    assert_identical((torch.rand(2), train(second, DATA[3:]).export_weights()), (drawn, ended))
    if rank:
        with next(folder.glob("update-3/*-1.distcp")).open("r+b") as file:
            file.write(b"x")
    with warns_once(r"-1\.distcp has changed.*update-2 is taken instead"):
        second.load(folder)
    assert second.num_updates == 2


def freeze_gain(model):
    model.gain.requires_grad_(False)
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_saves_in_the_background_and_resumes_bit_for_bit(two, layout, tmp_path):
    two(on_ranks_background, layout, tmp_path)
    torch.manual_seed(5)
    updater, before = build(EAGER, "masters", wrap=freeze_gain), torch.get_rng_state()
    with warns_once("saved on 2 ranks"):
        updater.load(tmp_path / "update-2")
    assert torch.equal(torch.get_rng_state(), before)


def on_ranks_failures(folder):
    rank, updater = dist.get_rank(), train(build(EAGER, wrap=sharded, accum_steps=2), DATA[:2])
    updater.save(folder)
    before = sorted(os.listdir(folder))
    for failing in range(2):
        full = patch.object(os, "fsync", side_effect=OSError(errno.EFBIG, "File too large"))
        with full if rank == failing else nullcontext():
            error = updater.save(folder, background=True).exception()
        assert "File too large" in str(error)
        with pytest.raises(OSError, match="File too large"):
            updater.load(folder)
        assert sorted(os.listdir(folder)) == before
    with pytest.raises(OSError, match="does not see the folder"):
        updater.save(folder / f"disk of rank {rank}", background=True)
    with pytest.raises(ValueError, match=r"'keep': 1.* on rank 0, and .*'keep': 2.* on rank 1"):
        updater.save(folder, keep=rank + 1)
    with pytest.raises(RuntimeError, match=r"open window.*flush\(\)"):
        train(updater, DATA[2:3]).state_dict()


def test_what_fails_in_the_background_on_one_rank_fails_on_all(two, tmp_path):
    two(on_ranks_failures, tmp_path)


def on_ranks_late_or_alone(folder):
    rank, updater = dist.get_rank(), train(build(EAGER, wrap=DistributedDataParallel), DATA[:1])
    count = collective_count()
    assert store.timeout_of(dist.new_group(timeout=timedelta(hours=2))) == 7200
    with patch.object(store, "PATIENCE", 0.05):
        if rank == 0:
            alone = pytest.raises(RuntimeError, match=r"waits for rank 1.*if rank == 0")
            with patch.object(store, "timeout_of", lambda _: 0.2), warns_once("waits for rank 1"), alone:
                updater.save(folder)
            assert collective_count() == count
        train(updater, DATA[1:2])
        if rank:
            time.sleep(0.5)
            updater.save(folder)
        else:
            with warns_once("waits for rank 1.*only late"):
                updater.save(folder)
    assert_identical(read_weights(folder), summary(updater)["weights"])


def test_a_rank_that_saves_alone_says_so_and_one_that_is_late_is_waited_for(two, tmp_path):
    two(on_ranks_late_or_alone, tmp_path)


def on_ranks_restarted(folder):
    """The store has what a job left that was killed while it waited. One tensor has two names on one rank only."""
    rank, updater = dist.get_rank(), train(build(EAGER, wrap=DistributedDataParallel), DATA[:1])
    keys = dist.PrefixStore("updaters", dist.distributed_c10d._get_process_group_store(dist.group.WORLD))
    for late in range(2):
        dist.barrier()
        keys.set("meeting", "stale")
        keys.set("stale/1", "gone")
        dist.barrier()
        time.sleep(0.05 * (rank == late))
        extra = {"start": (start := torch.zeros(2**16)), "position": start if rank else start + 1}
        updater.save(folder, extra, background=bool(late))
        assert_identical(updater.load(folder), extra)


def test_a_restarted_job_is_not_misled_by_its_store(two, tmp_path):
    two(on_ranks_restarted, tmp_path)


def test_a_program_that_has_crashed_does_not_wait_long_for_a_dead_rank(monkeypatch):
    monkeypatch.setattr(store, "PATIENCE", 0.01)
    monkeypatch.setattr(store, "_has_crashed", lambda: True)
    with pytest.raises(RuntimeError, match="nothing from rank 0 for 0 s"):
        store.Mailbox(dist.HashStore(), "token", 1, 2, timeout=30).ask_first(list, list)


def on_ranks_stop(cls, folder):
    """Only the last rank asks, and only the first reads the count, which makes it settle earlier than the others."""
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = dist.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("stages", "data"))
    stages = {"pipeline_group": mesh.get_group("stages")} if size > 2 else {}
    updater = Kind(cls, "cpu").build(net(rank // 2), process_group=mesh.get_group("data"), **stages)
    seen, collectives = [], []
    for at, batch in enumerate(DATA[:5]):
        if (at, rank) == (2, size - 1):
            updater.request_stop()
        count = collective_count()
        loss_of(updater.model, batch).backward()
        updater.apply_gradients()
        assert rank or updater.num_updates == at + 1
        seen.append(updater.should_stop)
        collectives.append(collective_count() - count)
    assert seen == [False, False, cls is Updater, True, True]
    assert collectives[2] == collectives[4]
    updater.save(folder, background=True, keep=1).result()
    weights = {f"stage{rank // 2}.{key}" if stages else key: x for key, x in updater.export_weights().items()}
    assert_identical({key: read_weights(folder)[key] for key in weights}, weights)


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_all_ranks_and_stages_stop_after_the_same_update(two, four, cls, tmp_path):
    two(on_ranks_stop, cls, tmp_path / "two")
    four(on_ranks_stop, cls, tmp_path / "four")


class Packed(torch.Tensor):
    """As a quantised weight does, it has its device among its attributes."""


def on_ranks_quantised(folder):
    torch.serialization.add_safe_globals([Packed])
    model = nn.Sequential(nn.Linear(4, 3))
    updater = EAGER.build(model, process_group=dist.group.WORLD)
    packed = torch.arange(4.0).as_subclass(Packed)
    packed.home = torch.device("cuda", dist.get_rank())
    updater.optimizer.state[model[0].bias]["packed"] = packed
    updater.save(folder)


def test_a_subclass_on_each_ranks_own_device_counts_as_one(two, tmp_path):
    two(on_ranks_quantised, tmp_path)
    updater = EAGER.build(nn.Sequential(nn.Linear(4, 3)), lambda x: torch.optim.SGD(x, 0.1, 0.9, weight_decay=0.01))
    with torch.serialization.safe_globals([Packed]):
        updater.load(tmp_path)
    assert updater.optimizer.state[updater.model[0].bias]["packed"].tolist() == [0, 1, 2, 3]
