"""`background`, `keep`, `frozen` and `options`, the random numbers, `request_stop` and `read_weights`."""

import copy
import errno
import os
import random
import shutil
import threading
from functools import partial

import numpy as np
import pinned_runs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim import lr_scheduler

import helpers
from folders import DATA, STORAGES, Net, adamw, build, summary, train
from helpers import Kind, assert_identical, everything, loss_of, net, no_warning, peak_bytes, warns_once
from programs import python
from updaters import Average, Updater, read_weights
from updaters._checkpoint.folder import data, writer

EAGER = Kind(Updater, "cpu")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.distcp"))


@pytest.fixture
def gate(monkeypatch):
    """No file is written until it is set."""
    gate, write = threading.Event(), writer.Writer._write_file
    monkeypatch.setattr(writer.Writer, "_write_file", lambda *arguments: gate.wait(60) and write(*arguments))
    yield gate
    gate.set()


@no_warning
def test_a_background_save_is_the_run_as_it_was_at_the_call(kind, tmp_path, gate):
    first, second = (build(kind, "masters", seed, accum_steps=2) for seed in (0, 1))
    extra = {"seen": [1], "tensor": torch.zeros(2), "array": np.zeros(2)}
    future = train(first, DATA[:3]).save(tmp_path, extra, background=True)
    for key in extra:
        extra[key] += [1] if key == "seen" else 1
    ended = summary(train(first, DATA[3:]))
    assert (future.done(), future.cancel()) == (False, False)
    gate.set()
    assert future.result() == tmp_path
    assert repr(second.load(tmp_path)) == repr({"seen": [1], "tensor": torch.zeros(2), "array": np.zeros(2)})
    assert_identical(summary(train(second, DATA[3:])), ended)


def test_the_copy_is_used_again_and_freed_by_close(kind, tmp_path):
    updater = train(build(kind), DATA[:1])
    updater.save(tmp_path, {"x": torch.ones(2)}, background=True)
    copies = dict(updater._run.notes.background._copies)
    train(updater, DATA[1:2]).save(tmp_path, {"x": torch.ones(3)}, background=True)
    assert [key for key, x in updater._run.notes.background._copies.items() if x is not copies[key]] == ["extra.x"]
    assert kind.device != "cuda" or copies["model.up.weight"].is_pinned()
    assert copy.deepcopy(updater.load(tmp_path))["x"].shape == (3,)
    updater.close()
    assert not updater._run.notes.background._copies


@pytest.mark.parametrize("call", ["save", "load", "close"])
def test_the_next_call_raises_a_background_saves_error_once(call, tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    updater = train(build(EAGER), DATA[:1])
    updater.save(tmp_path)
    before, arguments = names(tmp_path), [] if call == "close" else [tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert train(updater, DATA[1:2]).save(tmp_path, background=True).exception().errno == errno.ENOSPC
    assert copy.deepcopy(updater).num_updates == 2 and "No space left" in caplog.text
    with pytest.raises(OSError, match="No space left"):
        getattr(updater, call)(*arguments)
    assert names(tmp_path) == before
    getattr(updater, call)(*arguments)


EXITS = """
import os, sys, time, torch, updaters
os.fsync = lambda _: time.sleep(0.05)
model = torch.nn.Linear(1, 1)
updaters.Updater(model, torch.optim.SGD(model.parameters())).save(sys.argv[1], background=True)
"""


@pytest.mark.any_torch
def test_the_interpreter_waits_for_the_last_save(tmp_path):
    python("-c", EXITS, tmp_path)
    assert list(read_weights(tmp_path)) == ["weight", "bias"]


@no_warning
def test_keep_follows_the_order_of_the_saves_through_a_rollback_and_a_copy(tmp_path):
    updater, run = build(EAGER), tmp_path / "run"
    updater.save(run, {"saved": "before keep"})
    updater.save(run / "update-99", {"saved": "by hand"})
    for batch in DATA[:4]:
        train(updater, [batch]).save(run, keep=3, background=True)
    assert (updater.load(run), updater.num_updates) == (None, 4)
    updater.load(run / "update-2")
    train(updater, DATA[:1]).save(run, {"saved": "again"}, keep=2)
    assert [name for name in names(run) if name.startswith("update-")] == ["update-3", "update-4", "update-99"]
    assert updater.load(shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copy)) == {"saved": "again"}
    updater.save(run, {"saved": "without keep"})
    assert updater.load(run) == {"saved": "without keep"}


@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata", "updaters.metadata"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(pattern, tmp_path):
    updater = build(EAGER)
    for count in (7, 5):
        updater.num_updates = count
        train(updater, DATA[:1]).save(tmp_path, {"count": count}, keep=2)
    os.truncate(next(tmp_path.glob(f"update-6/{pattern}")), 100)
    with warns_once("update-6 is damaged.*update-8 is taken instead"):
        assert updater.load(tmp_path) == {"count": 7}
    with warns_once("update-6 is damaged"):
        assert_identical(read_weights(tmp_path), updater.export_weights())
    os.truncate(next(tmp_path.glob(f"update-8/{pattern}")), 100)
    for folder in (tmp_path, tmp_path / "update-6"):
        with pytest.raises(ValueError, match="update-6 is damaged"):
            updater.load(folder)


def test_bad_arguments_are_named(tmp_path):
    updater = build(EAGER)
    for name, value in [("keep", 0), ("keep", True), ("background", 1), ("frozen", "no")]:
        with pytest.raises((TypeError, ValueError), match=f"{name}={value!r}"):
            updater.save(tmp_path, **{name: value})
    with pytest.raises(ValueError, match="options='mine'"):
        updater.load(tmp_path, options="mine")
    with pytest.raises(FileNotFoundError):
        read_weights(tmp_path)
    assert names(tmp_path) == []


def test_frozen_false_leaves_out_what_was_never_trained(kind, tmp_path):
    def make(thawed):
        model = Net(0).to(kind.device).requires_grad_(False)
        model.get_submodule(thawed).requires_grad_(True)
        return kind.build(model, helpers.plain_sgd(0.1), ema=ModelEmaV3(model, decay=0.5))

    first, second = train(make("first"), DATA[:2]), make("up")
    first.model.first.requires_grad_(False)  # SGD has no state to show that it was trained.
    first.save(tmp_path / "whole")
    first.save(tmp_path, frozen=False)
    assert list(read_weights(tmp_path)) == ["shift", "first.weight", "first.bias"]
    assert size(tmp_path / "whole") - size(tmp_path) > 2 * 4 * (64 * 68 + 68 * 62)
    second.model.gain.fill_(2)
    second.load(tmp_path)
    assert_identical(second.export_weights(), first.export_weights() | {"gain": torch.tensor([2.0])})
    assert_identical(second.ema.module.first.state_dict(), first.ema.module.first.state_dict())
    second.save(tmp_path, frozen=False)
    assert list(read_weights(tmp_path)) == ["shift", "first.weight", "first.bias", "up.weight", "up.bias"]
    second.model.down = nn.Linear(68, 5)
    with pytest.raises(ValueError, match=r"down\.weight has shape \(5, 68\).*read_weights"):
        second.load(tmp_path)


def test_a_tied_weight_is_written_once_and_torch_reads_both_names(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False))
        model[1].weight = model[0].weight
        return model

    EAGER.build(model := make(0)).save(tmp_path)
    assert size(tmp_path) < 1.5 * model[0].weight.nbytes
    dcp.load({"model": (state := {key: torch.zeros(256, 256) for key in model.state_dict()})}, checkpoint_id=tmp_path)
    assert_identical(state, dict(model.state_dict()))
    assert len(set(map(id, read_weights(tmp_path).values()))) == 1


SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lambda optimizer, length: lr_scheduler.CosineAnnealingLR(optimizer, length),
    "one cycle": lambda optimizer, length: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "warm-up": lambda optimizer, length: lr_scheduler.LambdaLR(optimizer, lambda count: count / 8),
    "timm": lambda optimizer, length: CosineLRScheduler(optimizer, length, warmup_t=1, t_in_epochs=False),
}


def scheduled(kind, schedule, lr, length):
    model = net().to(kind.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=lr)
    return kind.build(model, lambda _: optimizer, scheduler=SCHEDULES[schedule](optimizer, length))


def options_of(updater):
    updater.flush()
    return [updater.optimizer.param_groups[0][key] for key in ("lr", "weight_decay", "betas")]


@no_warning
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_other_options_are_refused_until_one_side_is_chosen(kind, schedule, tmp_path):
    saved, built = (train(scheduled(kind, schedule, *run), DATA[:3]) for run in [(0.01, 8), (0.02, 16)])
    saved.save(tmp_path)
    expected = {"saved": options_of(train(saved, DATA[3:5])), "built": options_of(train(built, DATA[3:5]))}
    updater = scheduled(kind, schedule, 0.02, 16)
    with pytest.raises(
        ValueError, match=r"lr=0\.0+[14] for 0\.weight, and this one with lr=0\.0+[28].*options='built'"
    ):
        updater.load(tmp_path, strict=False)
    for choice in ("built", "saved", "built"):
        updater.load(tmp_path, options=choice)
        assert options_of(train(updater, DATA[3:5])) == expected[choice]
        updater.save(tmp_path / "next")
        (saved if choice == "saved" else built).load(tmp_path / "next")


def test_a_rate_that_the_loop_has_set_is_no_change_of_options(tmp_path):
    first, second = (EAGER.build(optimizer="adamw") for _ in range(2))
    first.optimizer.param_groups[0]["lr"] = 0.5
    train(first, DATA[:1]).save(tmp_path)
    rates = [second.load(tmp_path, options=x) or second.get_average_lr() for x in (None, "built")]
    assert rates == [0.5, 0.5]
    for lr, expected in [(0.01, [0.5, 0.2]), (0.02, [0.02, 0.2])]:
        updater = EAGER.build(optimizer=partial(torch.optim.AdamW, lr=lr, eps=1e-4, weight_decay=0.2))
        updater.load(tmp_path, options="built")
        assert options_of(updater)[:2] == expected


def test_a_group_that_was_split_keeps_its_new_options(tmp_path):
    train(EAGER.build(optimizer="adamw"), DATA[:1]).save(tmp_path)
    model = net()
    updater = Updater(model, adamw([{"params": model[0].parameters()}, {"params": model[2].parameters(), "eps": 0.1}]))
    with pytest.raises(ValueError, match=r"eps=0\.0001 for 2\.weight, and this one with eps=0\.1"):
        updater.load(tmp_path)
    updater.load(tmp_path, options="built")
    assert [group["eps"] for group in updater.optimizer.param_groups] == [1e-4, 0.1]


def test_a_schedule_that_cannot_reach_the_count_changes_nothing(tmp_path):
    train(scheduled(EAGER, "one cycle", 0.01, 8), DATA).save(tmp_path)
    updater = train(scheduled(EAGER, "one cycle", 0.01, 4), DATA[:1])
    before = everything(updater)
    with pytest.raises(ValueError, match="Tried to step"):
        updater.load(tmp_path, options="built")
    assert_identical(everything(updater), before)


def test_another_optimizer_is_a_mismatch_and_stays_what_it_is(tmp_path):
    def make(cls):
        return EAGER.build(optimizer=lambda params: cls(params, lr=0.01, weight_decay=0.1))

    (first := train(make(torch.optim.AdamW), DATA[:1])).save(tmp_path)
    adam = make(torch.optim.Adam)
    for load in (lambda: adam.load(tmp_path), lambda: adam.load_state_dict(first.state_dict())):
        with pytest.raises(ValueError, match=r"as from AdamW, unlike this Adam"):
            load()
    with warns_once("its optimizer is AdamW, and the updater's is Adam"):
        adam.load(tmp_path, strict=False)
    assert (adam.num_updates, adam.optimizer.param_groups[0]["decoupled_weight_decay"]) == (1, False)


def test_random_numbers_go_on_as_if_nothing_had_happened(kind, tmp_path):
    def make():
        return kind.build(nn.Sequential(net(), nn.Dropout(0.5)))

    def go_on(updater):
        return train(updater, DATA[2:4]).export_weights(), random.random(), np.random.randn(), torch.rand(2)

    train(first := make(), DATA[:2]).save(tmp_path)
    expected = go_on(first)
    (second := make()).load(tmp_path)
    assert_identical(go_on(second), expected)


def test_should_stop_turns_true_at_the_end_of_a_window(kind):
    updater, seen = kind.build(accum_steps=2), []
    for at, batch in enumerate([DATA[0], DATA[1], DATA[2], helpers.poisoned(DATA[3]), DATA[4], DATA[5]]):
        updater.apply(loss_of(updater.model, batch))
        if at == 1:
            updater.request_stop()
        seen.append(updater.should_stop)
    assert seen == [False, False, False, True, False, True]


@pytest.mark.parametrize("storage", STORAGES)
def test_read_weights_gives_what_export_weights_gave_and_reads_no_moment(storage, tmp_path, monkeypatch):
    def freeze(model):
        model.first.bias.requires_grad_(False)
        model.up.weight.data = model.up.weight.data.t().contiguous().t()
        return model

    updater, read, verify = train(build(EAGER, storage, wrap=freeze), DATA[:3]), set(), data.DataFiles._verify
    updater.model.up.weight.data[0] = 0
    updater.save(tmp_path)
    monkeypatch.setattr(data.DataFiles, "_verify", lambda *x: read.add(x[2]) or verify(*x))
    for dtype in (None, torch.bfloat16, torch.float64):
        for average in (None, 0):
            weights = read_weights(tmp_path, dtype, average=average)
            assert_identical(weights, updater.export_weights(dtype, average=average))
            assert all(each.is_contiguous() for each in weights.values())
    assert "model.shift" in read and not [key for key in read if "exp_avg" in key]
    with pytest.raises(IndexError, match="no average 1"):
        read_weights(tmp_path, average=1)


@pytest.mark.parametrize("name", ["folder", "folder_2_ranks"])
def test_read_weights_takes_format_3(name):
    folder, saved = helpers.DATA / "0.3.0" / name, torch.load(helpers.DATA / "0.3.0" / f"{name}.pt")["saved"]
    assert_identical([read_weights(folder, average=x) for x in (None, 0)], [saved["weights"], saved["average"]])
    with pytest.raises(ValueError, match=r"has shape.*read_weights"):
        pinned_runs.build(0, lambda model: model.insert(0, nn.Linear(1, 1))).load(folder, strict=False)


def test_a_background_save_holds_one_copy(tmp_path):
    model = nn.Sequential(nn.Linear(4, 128), *(nn.Linear(128, 128) for _ in range(10)), nn.Linear(128, 3))
    updater, state = train(Updater(model, adamw(model.parameters())), DATA[:1]), 3 * 4 * 10 * 128 * 128
    peaks = [peak_bytes(lambda: updater.save(tmp_path, background=True).result()) for _ in range(2)]
    assert state < peaks[0] < 1.1 * state and peaks[1] < 0.05 * state


@pytest.mark.parametrize("storage", STORAGES)
def test_an_adapters_state_dict_with_other_keys_resumes(storage, tmp_path):
    def short_keys(model):
        model.state_dict = lambda **_: {f"{key}.short": x for key, x in nn.Module.state_dict(model.up).items()}
        model.requires_grad_(False).up.requires_grad_(True)
        model.load_state_dict({k: x for k, x in nn.Module.state_dict(Net()).items() if "up" not in k}, strict=False)
        return model

    first, second = (build(EAGER, storage, seed, short_keys) for seed in (0, 1))
    train(first, DATA[:2]).save(tmp_path)
    assert_identical(read_weights(tmp_path), first.export_weights())
    second.load(tmp_path)
    assert_identical(train(second, DATA[2:]).export_weights(), train(first, DATA[2:]).export_weights())


def test_a_state_dict_of_copies_that_the_model_does_not_take_is_refused(tmp_path):
    def copies(model):
        model.state_dict = lambda **_: {"short": model.up.weight.detach().clone()}
        return model

    build(EAGER, wrap=copies).save(tmp_path)
    with pytest.raises(ValueError, match="does not take the short"):
        build(EAGER, seed=1, wrap=copies).load(tmp_path)


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("container", ["folder", "model first", "updater first"])
def test_what_the_run_has_gained_since_is_gone(container, bits, tmp_path):
    model = Net(0, torch.bfloat16)
    model.up.requires_grad_(False)
    updater = Updater(model, torch.optim.AdamW(model.parameters(), lr=1e-5), averages=[Average(0.9)], state_bits=bits)
    train(updater, DATA[:1]).save(tmp_path)
    weights, state = copy.deepcopy((model.state_dict(), updater.state_dict()))
    expected = [updater.export_weights(torch.float32, average=x) for x in (None, 0)]
    model.up.requires_grad_(True)
    train(updater, DATA[1:])
    loads = [lambda: model.load_state_dict(weights), lambda: updater.load_state_dict(state)]
    for load in {"folder": [lambda: updater.load(tmp_path)], "model first": loads}.get(container, loads[::-1]):
        load()
    assert_identical([updater.export_weights(torch.float32, average=x) for x in (None, 0)], expected)
    updater.load_state_dict(state["optimizer"])
    assert_identical(updater.export_weights(average=0), updater.export_weights())


def test_an_export_inside_averaged_has_the_average_and_the_statistics_measured_for_it(kind):
    updater = train(kind.build(net(batchnorm=True).bfloat16(), averages=[Average(0.5), Average(0.9)]), DATA[:3])
    average, before = updater.export_weights(average=1), updater.export_weights()
    with updater.averaged(1), torch.no_grad():
        loss_of(updater.model, DATA[4])
        inside, buffers = updater.export_weights(), helpers.on_cpu(dict(updater.model.named_buffers()))
    assert not torch.equal(buffers["1.running_mean"], average["1.running_mean"])
    assert_identical((inside, updater.export_weights()), (average | buffers, before))


def test_frozen_false_loses_nothing_that_has_moved(tmp_path):
    def make():
        model = net()
        model[0].requires_grad_(False)
        return EAGER.build(model, helpers.plain_sgd(0.1))

    updater, resumed = train(make(), DATA[:1]), make()
    updater.save(tmp_path / "early", frozen=False)
    updater.model[0].bias.lerp_(torch.ones(6), 0.5)  # As a momentum teacher's is.
    updater.save(tmp_path, frozen=False)
    assert list(read_weights(tmp_path)) == ["0.bias", "2.weight", "2.bias"]
    updater.model[0].weight.requires_grad_(True)
    with pytest.raises(ValueError, match=r"left out 0\.weight, which this run has trained since"):
        train(updater, DATA[1:2]).load(tmp_path / "early")
    resumed.load_state_dict(updater.state_dict())
    resumed.save(tmp_path, frozen=False)
    assert "0.weight" in read_weights(tmp_path)


def test_keep_does_not_count_what_a_load_has_found_damaged(tmp_path):
    updater = EAGER.build()
    for updater.num_updates in (10, 20):
        updater.save(tmp_path, keep=2)
    os.truncate(next(tmp_path.glob("update-20/*.distcp")), 10)
    with warns_once("update-20 is damaged"):
        updater.load(tmp_path)
    for updater.num_updates, expected in [(15, [10, 15, 20]), (16, [15, 16])]:
        updater.save(tmp_path, keep=2)
        assert names(tmp_path) == [f"update-{each}" for each in expected]


def test_a_load_ends_a_stop_only_once_a_save_has_answered_it(kind, tmp_path):
    (updater := kind.build()).save(tmp_path)
    updater.request_stop()
    train(updater, DATA[:1]).load(tmp_path)
    assert updater.should_stop
    updater.save(tmp_path)
    updater.load(tmp_path)
    assert (updater.should_stop, train(updater, DATA[:2]).should_stop) == (False, False)
