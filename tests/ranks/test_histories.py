"""Whatever happens in a run, the ranks end where one process ends. Each `on_ranks_*` function runs on every rank."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from histories import CLIPS, DECAY, Net, draw_history, freeze, make_optimizers, make_schedulers, reference
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from helpers import assert_identical, on_any_torch
from joined import no_warnings
from updaters import Average, Updater, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler

SEEDS = range(int(os.environ.get("UPDATERS_HISTORIES", 12)))


class Run:
    """One history on this rank. The `seed` chooses the class, the step, and DDP or `process_group`."""

    def __init__(self, history, seed, folder, dtype, **fields):
        rng = random.Random(seed)
        self.history, self.folder, self.dtype = history, folder, dtype
        self.cls = rng.choice([Updater, UpdaterWithScaler, UpdaterCuda, UpdaterCudaWithScaler])
        self.wraps, self.fields = rng.random() < 0.5, {"fuse": rng.choice([True, True, "torch", False]), **fields}
        if self.cls._scales:
            self.fields["scaler_kwargs"] = {"init_scale": 64.0}
        self.window = history.windows[0]
        self.build()

    def build(self):
        history, fields = self.history, dict(self.fields)
        self.net = model = Net(seed=dist.get_rank()).to(self.dtype)
        if self.wraps:
            model = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
        else:
            fields["process_group"] = dist.group.WORLD
        freeze(self.net, self.window.frozen)
        clip_fn = {"callable": nn.utils.clip_grad_norm_, "chosen": "norm"}.get(history.clip, history.clip)
        optimizers = make_optimizers(history.optimizer, self.net)
        self.updater = self.cls(
            model,
            optimizers,
            clip_fn,
            CLIPS[history.clip],
            clip_params_fn=self.net.last.parameters if history.clip == "chosen" else None,
            accum_steps=history.accum_steps,
            scheduler=make_schedulers(optimizers),
            transforms=[lambda _: self.window.vetoed_by == dist.get_rank()] if history.vetoes else [],
            averages=[Average(DECAY)],
            watch_every=1,
            **fields,
        )

    def apply(self, batch):
        return self.updater.apply(batch.loss(self.updater.model), weight=batch.size if self.history.weighted else None)

    def fail(self, batch):
        def doom(_module, _inputs, output):
            output.register_hook(lambda _: 1 / 0)

        with self.net.right.register_forward_hook(doom), pytest.raises(ZeroDivisionError):
            self.apply(batch)

    def play(self):
        figures = []
        for window in self.history.windows:
            self.window = window
            freeze(self.net, self.window.frozen)
            batches = [some[dist.get_rank()] for some in self.window.batches]
            if self.window.fails_first:
                self.fail(batches[0])
            results = list(map(self.apply, batches))
            result = self.updater.flush() if results[-1].accumulated else results[-1]
            figures.append(None if result.skipped else result.metrics())
            if self.window.then == "edit":
                self.updater.edit_weights(lambda _, weight: weight.mul_(0.99))
            elif self.window.then == "resume":
                self.updater.save(self.folder)
                self.build()
                self.updater.load(self.folder)
        self.updater.flush()
        models = [None] * dist.get_world_size()
        dist.all_gather_object(models, dict(self.net.state_dict()))
        assert_identical(models, models[:1] * len(models))
        return self.updater.export_weights(), self.updater.export_weights(average=0), figures


def assert_follows_reference(history, outcome, tolerance):
    """The `tolerance` is relative to how far training has moved the weights."""
    expected, start = reference(history), dict(Net().named_parameters())
    assert [each is None for each in outcome[2]] == [each is None for each in expected[2]]
    for actual, wanted in zip(outcome[:2], expected[:2], strict=True):
        error = torch.cat([(actual[name] - wanted[name]).flatten() for name in wanted]).norm()
        moved = torch.cat([(start[name] - wanted[name]).flatten() for name in wanted]).norm()
        assert error <= tolerance * moved + 2e-6, (error, moved)
    for metrics, wanted in zip(outcome[2], expected[2], strict=True):
        for name in wanted["norms"] if wanted else ():
            prefix = "module." if f"grad_norm/module.{name}" in metrics else ""
            assert metrics["grad_norm"] == pytest.approx(wanted["norm"], rel=tolerance)
            assert metrics[f"grad_norm/{prefix}{name}"] == pytest.approx(wanted["norms"][name], rel=5 * tolerance)
            change = pytest.approx(wanted["changes"][name], rel=5 * tolerance, abs=1e-6)
            assert metrics[f"update_ratio/{prefix}{name}"] == change


def on_ranks_float32(seed, folder):
    history = draw_history(seed, dist.get_world_size())
    with no_warnings():
        outcome = Run(history, seed, folder, torch.float32, shard_state=seed % 4 > 0).play()
    assert_follows_reference(history, outcome, tolerance=2e-4)


def on_ranks_low_precision(seed, folder):
    """Rounding is the same with and without `shard_state`, so those two are compared bit for bit."""
    dtype, bits = [(torch.bfloat16, 32), (torch.bfloat16, 8), (torch.bfloat16, 32), (torch.float32, 8)][seed % 4]
    # torch's SGD is fused only when all of a rank's tensors have state, and rounds in another way before that.
    history = draw_history(seed, dist.get_world_size(), ("adamw", "muon", "sgd", "two")[: 4 if bits == 8 else 2])
    with no_warnings():
        whole, sharded = (
            Run(history, seed, folder, dtype, state_bits=bits, shard_state=x).play() for x in (False, True)
        )
    assert_identical(sharded[:2], whole[:2])
    assert sharded[2] == [each and pytest.approx(each, rel=1e-5) for each in whole[2]]
    # These gradients have a low rank, so Muon magnifies their rounding. weights/test_muon.py has the tight bounds.
    assert_follows_reference(history, sharded, tolerance=0.7 if history.optimizer == "muon" else 0.1)


@pytest.mark.parametrize("seed", [*SEEDS[:6], *on_any_torch(SEEDS[6:])])
@pytest.mark.parametrize("check", [on_ranks_float32, on_ranks_low_precision], ids=["float32", "low precision"])
def test_a_random_history_equals_one_process_in_float64(two, four, check, seed, tmp_path):
    (four if seed % 3 == 0 else two)(check, seed, tmp_path / "run")
