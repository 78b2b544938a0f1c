"""Whatever happens in a run, the ranks end where one process ends. Each `on_ranks_*` function runs on every rank."""

import os
import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from histories import CLIPS, DECAY, Net, draw_history, freeze, make_optimizers, make_schedulers, reference
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from helpers import assert_identical, on_any_torch
from joined import no_warnings, small_buckets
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
            if output.requires_grad:  # Under reentrant checkpointing, that is when it is computed again.
                output.register_hook(lambda _: 1 / 0)

        with self.doomed_layer().register_forward_hook(doom), pytest.raises(ZeroDivisionError):
            self.apply(batch)

    def doomed_layer(self):
        return self.net.right

    def train(self, batches):
        results = list(map(self.apply, batches))
        return self.updater.flush() if results[-1].accumulated else results[-1]

    def play(self):
        figures = []
        for window in self.history.windows:
            self.window = window
            freeze(self.net, self.window.frozen)
            batches = [some[dist.get_rank()] for some in self.window.batches]
            if self.window.fails_first:
                self.fail(batches[0])
            result = self.train(batches)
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


class GroupRun(Run):
    """With `process_group`. Each rank checkpoints and fails in ways of its own, and some windows are held back."""

    def __init__(self, history, seed, folder, dtype, **fields):
        self.shared, self.own = random.Random(seed), random.Random(seed * 100 + dist.get_rank())
        super().__init__(history, seed, folder, dtype, **fields)

    def build(self):
        self.wraps = False
        super().build()

    def train(self, batches):
        if self.updater.scaler or self.history.weighted or self.shared.random() < 0.7:
            return super().train(batches)
        for batch in batches:
            (batch.loss(self.net) / len(batches)).backward()
        return self.updater.apply_gradients()

    def apply(self, batch):
        self.net.reentrant = self.own.choice([None, None, True, False])
        with self.updater.no_sync() if self.shared.random() < 0.25 else nullcontext():
            loss = batch.loss(self.net)
        return self.updater.apply(loss, weight=batch.size if self.history.weighted else None)

    def doomed_layer(self):
        return self.own.choice([self.net.right, self.net.last])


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
    """Under DDP, rounding is the same with and without `shard_state`, so those two are compared bit for bit."""
    dtype, bits = [(torch.bfloat16, 32), (torch.bfloat16, 8), (torch.bfloat16, 32), (torch.float32, 8)][seed % 4]
    # torch's SGD is fused only when all of a rank's tensors have state, and rounds in another way before that.
    history = draw_history(seed, dist.get_world_size(), ("adamw", "muon", "sgd", "two")[: 4 if bits == 8 else 2])
    with no_warnings():
        sharded = (run := Run(history, seed, folder, dtype, state_bits=bits, shard_state=True)).play()
        if run.wraps:
            whole = Run(history, seed, folder, dtype, state_bits=bits).play()
            assert_identical(sharded[:2], whole[:2])
            assert sharded[2] == [each and pytest.approx(each, rel=1e-5) for each in whole[2]]
    # These gradients have a low rank, so Muon magnifies their rounding. weights/test_muon.py has the tight bounds.
    assert_follows_reference(history, sharded, tolerance=0.7 if history.optimizer == "muon" else 0.1)


@pytest.mark.parametrize("seed", [*SEEDS[:6], *on_any_torch(SEEDS[6:])])
@pytest.mark.parametrize("check", [on_ranks_float32, on_ranks_low_precision], ids=["float32", "low precision"])
def test_a_random_history_equals_one_process_in_float64(two, four, check, seed, tmp_path):
    (four if seed % 3 == 0 else two)(check, seed, tmp_path / "run")


def on_ranks_sending(seed, folder):
    """The buckets are so small that a tensor may need several, and that owners' sums are relayed in some runs."""
    rng, history = random.Random(-seed), draw_history(seed + 1000, dist.get_world_size())
    dtype, tolerance = (torch.bfloat16, 0.1) if seed % 5 == 4 else (torch.float32, 2e-4)
    with no_warnings(), small_buckets(rng.choice([600, 5000, 40_000]), relayed=rng.random() < 0.4):
        outcome = GroupRun(history, seed, folder, dtype, shard_state=seed % 4 > 0).play()
    assert_follows_reference(history, outcome, tolerance)


@pytest.mark.parametrize("seed", [*SEEDS[:6], *on_any_torch(SEEDS[6:])])
def test_gradients_that_are_sent_during_the_backward_pass_give_the_same(two, four, seed, tmp_path):
    (four if seed % 3 == 0 else two)(on_ranks_sending, seed, tmp_path / "run")
