"""`scripts/train.py`."""

import argparse
import json
import math
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from disk import files_limited_to
from PIL import Image
from safetensors.torch import save_file

import train
from forks import forked, output_of
from helpers import assert_identical
from programs import ROOT, TRAIN, checkpoint, image_folder, python, summary
from training.data import load_digits
from training.errors import UserError
from training.layers import by_layer, plot_layers
from updaters import Updater

SHARD = "--opt-shard-state"
# Several runs in one job of two ranks. It prints each rank's errors.
RUNS = """
import json, sys, warnings
import torch, torch.distributed as dist
from disk import files_limited_to
import train

warnings.filterwarnings("error", "The run was saved on")
dist.init_process_group("gloo")
ranks = train.Ranks(torch.device("cpu"), dist.get_rank(), dist.get_world_size())
for flags, disk_of_rank_1 in json.loads(sys.argv[1]):
    sys.argv[1:] = flags
    try:
        with files_limited_to(disk_of_rank_1 if ranks.rank else -1):
            train.main(train.parse_args(), ranks)
    except train.UserError as error:
        sys.stdout.write(f"rank {ranks.rank} {error.line()}\\n")
    sys.stdout.flush()
    dist.barrier()
dist.destroy_process_group()
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def call(monkeypatch, tmp_path):
    """Runs the script in this process, on a tiny image folder."""

    def call(*flags, folder="out"):
        common = ["--data-dir", tmp_path / "data", "--output", tmp_path / folder, "--img-size", 32, "--epochs", 1]
        monkeypatch.setattr(sys, "argv", ["train.py", "--device", "cpu", *map(str, [*common, *flags])])
        train.launch(train.main, train.parse_args())
        return tmp_path / folder

    image_folder(tmp_path / "data")
    return call


def test_with_no_arguments_it_learns_the_digits(tmp_path):
    python(TRAIN, cwd=tmp_path)
    (folder,) = (tmp_path / "output").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["last.pth.tar", "summary.csv", "training.png"]
    assert list(summary(folder)[-1]) == ["epoch", "train_loss", "eval_loss", "eval_top1", "lr"]
    assert summary(folder)[-1]["eval_top1"] >= 97
    Image.open(folder / "training.png").verify()


def test_on_two_ranks_it_resumes_with_and_without_shards_evaluates_exactly_and_learns(call, tmp_path):
    def on_ranks(folder, *flags, disk=-1):
        data = ["--data-dir", tmp_path / "data", "--img-size", 32, "--epochs", 1, *tiny] if folder != "digits" else []
        return list(map(str, ["--device", "cpu", "--output", tmp_path / folder, *data, *flags])), disk

    tiny, watch = ["-b", 3, "--sched", "none", "--model-ema"], ["--updater-watch-every", 50]
    resume = ["--epochs", 2, "--resume", tmp_path / "first" / "last"]
    runs = [
        on_ranks("digits", "--epochs", 1, *watch),
        on_ranks("whole", "--epochs", 2),
        on_ranks("first", SHARD),
        on_ranks("first", SHARD, *resume, disk=100_000),
        on_ranks("sharded", SHARD, *resume),
        on_ranks("alone", "--epochs", 2, "--resume", call(SHARD, *tiny, folder="alone") / "last"),
        on_ranks("lamb", SHARD, "--opt", "lamb"),
    ]
    (tmp_path / "runs.py").write_text(RUNS)
    shutil.copy(Path(__file__).with_name("disk.py"), tmp_path)
    out = output_of(tmp_path / "runs.py", json.dumps(runs), ranks=2)
    for rank in range(2):
        full, lamb = re.findall(rf"rank {rank} error: (.*)", out)
        assert re.search(r"cannot write .*first/last: .*File too large", full) and "Lamb is not known" in lamb
    assert len(list((tmp_path / "first" / "last").glob("*.distcp"))) == 2
    assert len(checkpoint(tmp_path / "alone")["history"]["loss"]) == 6 + 3
    # With no epoch left, one process without the flag turns the folder into a file. All state must be in it.
    sharded = call(*tiny, "--epochs", 2, "--resume", tmp_path / "sharded" / "last", folder="sharded")
    joined, whole = checkpoint(sharded), checkpoint(tmp_path / "whole")
    torch.testing.assert_close(joined.pop("updater")["ema"], whole.pop("updater")["ema"])
    assert_identical(joined, whole)
    assert not (sharded / "last").exists()

    tmp_path /= "digits"
    flags = ["--device", "cpu", "--output", tmp_path, *watch, SHARD]
    out = output_of(TRAIN, *flags, "--epochs", 5, "--resume", tmp_path / "last.pth.tar", ranks=2)
    assert (tmp_path / "last" / ".metadata").exists() and "optimizer" not in checkpoint(tmp_path)
    assert (out.count("epoch 0"), out.count("epoch 1"), out.count("top-1")) == (0, 1, 1)
    assert [row["epoch"] for row in summary(tmp_path)] == [0, 1, 2, 3, 4]
    assert summary(tmp_path)[-1]["eval_top1"] >= 97
    assert "fc" in checkpoint(tmp_path)["history"]["layers"][0]
    model = timm.create_model("test_resnet", num_classes=10, checkpoint_path=str(tmp_path / "last.pth.tar")).eval()
    images, labels = load_digits().val.tensors
    loss = torch.nn.functional.cross_entropy(model(images), labels).item()
    assert summary(tmp_path)[-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)


def test_a_folder_resumes_through_the_file_beside_it_and_a_wrong_one_changes_nothing(call, tmp_path):
    flags = [SHARD, "-b", 9, "--model-ema", "--model-dtype", "bfloat16", "--opt-state-bits", 8, "--epochs", 2]
    folder = call(*flags, "--epochs", 1)
    state, file = folder / "last", folder / "last.pth.tar"
    first, before = shutil.copy(file, folder / "first.pth.tar"), contents(folder)
    cut, hidden = (shutil.copytree(state, tmp_path / name) for name in ("cut", "hidden"))
    next(cut.glob("*.distcp")).write_bytes(b"")
    (hidden / ".metadata").unlink()
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "last").touch()
    renamed = shutil.copytree(tmp_path / "data", tmp_path / "renamed")
    (renamed / "train" / "blue").rename(renamed / "train" / "navy")
    other = timm.create_model("test_resnet", num_classes=3)
    ema, optimizer = timm.utils.ModelEmaV3(other), timm.optim.create_optimizer_v2(other, "adamw", 3e-3, 0.05)
    Updater(other, optimizer, ema=ema).save(tmp_path / "other")
    for more, where, named in [
        ([], "out", f"out holds an earlier run. Pass another --output, or --resume {state}"),
        ([], "taken", "taken/last is a file"),
        (["--resume", folder], "new", f"Pass {file}"),
        (["--resume", tmp_path / "data"], "new", "data holds no finished checkpoint"),
        (["--resume", first], "new", "first.pth.tar has the weights alone"),
        (["--resume", cut], "new", "distcp is cut short"),
        (["--resume", hidden], "new", "passed over hidden files"),
        (["--resume", tmp_path / "other", "--sched", "none"], "new", "another program's checkpoint"),
        (["--resume", state, "--sched", "step"], "out", "other classes or flags"),
        (["--resume", state, "--lr", 0.1], "out", "--lr 0.003"),
        (["--resume", state, "--data-dir", renamed], "out", "blue is now green"),
    ]:
        with pytest.raises(UserError) as caught:
            call(*flags, *more, folder=where)
        assert named in caught.value.line()
    assert contents(folder) == before

    second = checkpoint(call(*flags, "--resume", file))
    assert [row["epoch"] for row in summary(folder)] == [0, 1]
    assert second["ema"].keys() == second["state_dict"].keys()
    shutil.copy(first, file)  # As if the run had died between its folder and its file.
    (folder / "summary.csv").unlink()
    assert_identical(checkpoint(call(*flags, "--resume", file)), second)
    assert len(summary(folder)) == 2
    (state / "notes.txt").touch()
    assert checkpoint(call(*flags[1:], "--resume", state))["updater"]["num_updates"] == 4
    assert [path.name for path in state.iterdir()] == ["notes.txt"]


def test_a_killed_run_resumes_to_the_same_end(call, tmp_path):
    flags = ["--epochs", 4, "-b", 4, "--grad-accum-steps", 3, "--model-ema", "--loss-scale", "dynamic"]
    killed = tmp_path / "killed"
    common = ["--device", "cpu", "--data-dir", tmp_path / "data", "--img-size", 32, "--output", killed]
    with forked(TRAIN, *common, *flags) as job:
        while not (killed / "last.pth.tar").exists():
            assert job.is_running(), job.err
            time.sleep(0.01)
    assert checkpoint(killed)["epoch"] < 3
    call(*flags, "--resume", killed / "last.pth.tar", folder="killed")
    unbroken = call(*flags)
    assert_identical(checkpoint(killed), checkpoint(unbroken))
    assert summary(killed) == summary(unbroken)


def test_a_run_that_is_stopped_in_and_between_epochs_resumes_to_the_same_end(call, tmp_path, monkeypatch, capsys):
    def apply(updater, *args, **options):
        if next(calls) in (0, 3):
            signal.raise_signal(signal.SIGTERM)
        return plain(updater, *args, **options)

    flags = ["--epochs", 2, "-b", 4, "--grad-accum-steps", 2, "--model-ema"]
    for at, path in enumerate(sorted(tmp_path.glob("data/train/*/*.png"))):  # So that the random crops matter.
        Image.fromarray(np.random.default_rng(at).integers(256, size=(20, 20, 3), dtype=np.uint8)).save(path)
    unbroken, plain, calls = call(*flags, folder="unbroken"), Updater.apply, iter(range(8))
    monkeypatch.setattr(Updater, "apply", apply)
    file = call(*flags) / "last.pth.tar"
    assert checkpoint(file.parent)["history"]["current"]["images"] == 8
    assert checkpoint(call(*flags, "--resume", file))["epoch"] == 0
    assert capsys.readouterr().out.count(f"To go on, add --resume {file}") == 2
    assert_identical(checkpoint(call(*flags, "--resume", file)), checkpoint(unbroken))
    assert summary(file.parent) == summary(unbroken)


@pytest.mark.parametrize("more", [[], [SHARD]], ids=str)
def test_a_checkpoint_of_the_first_release_resumes_as_it_did_there(tmp_path, monkeypatch, more):
    """The file is that release's first epoch with these flags, and the figures are its second."""
    narrow = {"channels": [8, 8, 8, 8], "stem_width": 8}
    config = {"architecture": "test_resnet", "model_args": narrow, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    flags = "--device cpu --model local-dir:. --opt sgd --lr 0.05 --img-size 8 -b 128 --model-ema --output out"
    resume = ["--epochs", "2", "--resume", str(ROOT / "tests" / "data" / "train_0.1.0.pth.tar")]
    monkeypatch.setattr(sys, "argv", ["train.py", *flags.split(), *resume, *more])
    train.launch(train.main, train.parse_args())
    _, second = summary(tmp_path / "out")
    assert (second["lr"], second["train_loss"], second["eval_loss"]) == pytest.approx(
        (0.025, 1.95907, 2.11644), rel=1e-3
    )


@pytest.mark.parametrize("change", [["-b", 9], ["-b", 2], ["-b", 3, "--grad-accum-steps", 4]])
def test_the_schedule_goes_on_from_its_epoch_when_epochs_change_their_length(call, change):
    folder = call("-b", 3, "--warmup-epochs", 0)
    for epochs in (2, 4):
        call(*change, "--warmup-epochs", 0, "--epochs", epochs, "--resume", folder / "last.pth.tar")
    cosine = [0.003 * (1 + math.cos(math.pi * done)) / 2 for done in (0, 1 / 2, 2 / 4, 3 / 4)]
    assert [row["lr"] for row in summary(folder)] == pytest.approx(cosine)


def test_a_resume_does_not_count_skipped_updates(call):
    flags = ["-b", 3, "--amp", "--loss-scale", 2**40]
    folder = call(*flags)
    call(*flags, "--epochs", 2, "--resume", folder / "last.pth.tar")
    assert checkpoint(folder)["history"]["skipped"] == [True] * 12
    assert checkpoint(folder)["updater"]["num_updates"] == 0


def test_it_ends_with_the_report_and_draws_the_watched_layers_across_a_resume(call, capsys):
    flags = ["-b", 3, "--updater-watch-every", 4]
    folder = call(*flags)
    assert "updates: 6 (0 clipped), skipped: 0, not finite: 0\n" in capsys.readouterr().out
    history = checkpoint(call(*flags, "--epochs", 2, "--resume", folder / "last.pth.tar"))["history"]
    assert list(history["layers"]) == [0, 4, 6, 10]
    assert list(history["layers"][10])[-1] == "fc"
    assert math.hypot(*(norm for norm, _ in history["layers"][10].values())) == pytest.approx(history["grad_norm"][10])
    Image.open(folder / "layers.png").verify()


def test_a_layers_figures_are_those_of_its_weight_and_bias_as_one_vector():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    before = torch.nn.utils.parameters_to_vector(model.parameters()).norm().item()
    updater = Updater(model, torch.optim.SGD(model.parameters(), lr=0.1), watch_every=1)
    layers = by_layer(updater.apply(model(torch.ones(3)).sum()).metrics())
    assert layers == {"0": pytest.approx((8**0.5, 0.1 * 8**0.5 / before))}


@pytest.mark.parametrize(
    ("update", "colours"),
    [((math.nan, 0.0), ["red", "grey"]), ((0.0, 0.0), ["grey", "grey"]), ((1.0, 1.0), ["scale", "scale"])],
    ids=str,
)
def test_one_update_is_drawn_red_for_nan_grey_for_0_and_else_on_the_scale(update, colours, tmp_path):
    figure = plot_layers({0: {"fc": update}})
    figure.savefig(tmp_path / "layers.png")
    image = Image.open(tmp_path / "layers.png").convert("RGB")
    middles = [panel.transAxes.transform((0.5, 0.5)) for panel in figure.axes[:2]]
    names = {(255, 0, 0): "red", (211, 211, 211): "grey", (255, 255, 255): "blank"}
    assert [names.get(image.getpixel((int(x), int(image.height - y))), "scale") for x, y in middles] == colours


def test_8_bit_state_resumes_exactly_and_also_into_32_bits(call):
    flags = ["-b", 6, "--model-dtype", "bfloat16", "--sched", "none", "--opt-state-bits"]
    first = call(*flags, 8) / "last.pth.tar"
    unbroken = checkpoint(call(*flags, 8, "--epochs", 2, folder="unbroken"))
    narrow, wide = (call(*flags, bits, "--epochs", 2, "--resume", first, folder=str(bits)) for bits in (8, 32))
    assert_identical(checkpoint(narrow), unbroken)
    assert unbroken["updater"]["num_updates"] == checkpoint(wide)["updater"]["num_updates"] == 6
    keys = [checkpoint(each)["optimizer"]["state"].values() for each in (narrow, wide)]
    assert [any("exp_avg_8bit" in entry for entry in each) for each in keys] == [True, False]
    assert checkpoint(wide)["history"]["loss"][:5] == pytest.approx(unbroken["history"]["loss"][:5], rel=0.05)
    assert (narrow / "last.pth.tar").stat().st_size < 0.5 * (wide / "last.pth.tar").stat().st_size


def test_a_renamed_class_resumes_only_if_it_keeps_its_number(call, tmp_path):
    resume, classes = ["--epochs", 2, "--resume", call() / "last.pth.tar"], tmp_path / "data" / "train"
    (classes / "blue").rename(classes / "navy")
    with pytest.raises(UserError, match="blue is now green, green is now navy"):
        call(*resume)
    (classes / "navy").rename(classes / "azure")
    assert checkpoint(call(*resume))["classes"] == ["azure", "green", "red"]


def test_a_truncated_validation_image_is_found_before_training(call, tmp_path, capsys):
    image = tmp_path / "data" / "val" / "red" / "1.png"
    image.write_bytes(image.read_bytes()[:50])
    with pytest.raises(UserError, match=r"red/1\.png.*truncated"):
        call()
    assert "epoch 0" not in capsys.readouterr().err


def test_the_white_level_reaches_the_loaders_workers(call, tmp_path):
    for split in ("train", "val"):
        Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "data" / split / "red" / "z.png")
    with pytest.raises(UserError, match=r"z\.png.*--white-level"):
        call()
    assert len(summary(call("--white-level", 4095, "--workers", 1))) == 1


def test_batches_of_one_image_are_refused_only_where_batchnorm_cannot_take_them(call, tmp_path):
    with pytest.raises(UserError, match=r"BatchNorm needs more\. Raise --batch-size or --img-size"):
        call("-b", 1)
    saved = checkpoint(call("-b", 1, "--img-size", 64))
    assert saved["updater"]["num_updates"] == saved["state_dict"]["bn1.num_batches_tracked"] == 18
    for split in ("train", "val"):
        for image in sorted((tmp_path / "data" / split).rglob("*.png"))[:-1]:
            image.unlink()
    with pytest.raises(UserError, match=r"BatchNorm needs more\. Add training images"):
        call(folder="new")


def test_a_file_that_is_no_run_of_this_script_is_named_for_what_it_is(call, tmp_path):
    model = torch.nn.Linear(1, 1)
    timms = {"state_dict": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters()).state_dict()}
    for content, named in [
        (model.state_dict(), "Weights alone"),
        ({"state_dict": model.state_dict(), "epoch": 3}, "Weights alone"),
        (model.weight, "Weights alone"),
        (model, "a whole model"),
        ({**timms, "args": argparse.Namespace()}, "timm's arguments"),
        (timms, "another program's checkpoint, with no history"),
    ]:
        torch.save(content, tmp_path / "other.pth")
        with pytest.raises(UserError, match=rf"other\.pth .*{named}.* --resume needs the last\.pth\.tar"):
            call("--resume", tmp_path / "other.pth")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"not the last\.pth\.tar that this script writes"):
        call("--resume", tmp_path / "model.safetensors")


def test_files_that_are_left_out_are_counted_aloud(call, tmp_path, capsys):
    (tmp_path / "data" / "train" / "red" / "photo.heic").touch()
    call()
    assert "Files left out: 1 .heic\n" in capsys.readouterr().out


def test_a_full_disk_is_named_and_leaves_the_last_epoch_as_it_was(call):
    folder = call()
    before = contents(folder)
    with pytest.raises(UserError, match=r"last\.pth\.tar: .*File too large$"), files_limited_to(1_000_000):
        call("--epochs", 2, "--resume", folder / "last.pth.tar")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        (["--amp", "--loss-scale", 8], "fp16-mixed"),
        (["--amp", "--amp-dtype", "bfloat16", "--clip-grad", 0.1, "--clip-mode", "agc"], "bf16-mixed"),
        (["--model-dtype", "bfloat16", "--model-ema", "--sched", "step"], "bf16-true"),
        (["--precision", "fp16-true", "--loss-scale", 8, "--sched", "none", "--opt", "sgd"], "fp16-true"),
    ],
)
def test_each_precision_trains(call, capsys, flags, precision):
    folder = call(*flags)
    assert f"precision='{precision}'" in capsys.readouterr().out
    assert checkpoint(folder)["updater"]["num_updates"] == 1
    assert bool(checkpoint(folder)["updater"]["masters"]) == precision.endswith("true")


def test_mistakes_get_one_line_and_overwrite_nothing(call, tmp_path):
    folder = call()
    good, before = folder / "last.pth.tar", contents(folder)
    cut, flipped, middle = tmp_path / "cut.tar", tmp_path / "flipped.tar", len(before[good]) // 2
    cut.write_bytes(before[good][:middle])
    flipped.write_bytes(before[good][:middle] + b"x" * 4096 + before[good][middle + 4096 :])
    broken = shutil.copytree(tmp_path / "data", tmp_path / "broken")
    (broken / "train" / "red" / "0.png").write_text("no image")
    for flags, where, named in [
        ([], "out", "out holds an earlier run"),
        (["--resume", cut], "out", "out holds an earlier run"),
        (["--resume", good, "--model", "resnet10t"], "out", "other flags"),
        (["--resume", good, "--model-ema"], "out", "--model-ema"),
        (["--resume", good, "--lr", 0.1], "out", "--lr 0.003"),
        (["--resume", good, "--data-dir", broken, "--epochs", 2], "out", "red/0.png"),
        (["--data-dir", broken, "--workers", 1], "new", "red/0.png"),
        (["--resume", cut], "new", "cut.tar is damaged"),
        (["--resume", flipped], "new", "flipped.tar is damaged"),
        (["--resume", tmp_path / "none.tar"], "new", "none.tar is not a file"),
        (["--data-dir", tmp_path / "nowhere"], "new", "nowhere is not a folder"),
        (["--device", "cuda:99"], "new", "cuda:99"),
        (["--model", "no_such_net"], "new", "no_such_net"),
        (["--opt", "no_such_opt"], "new", "no_such_opt"),
        (["--amp", "--precision", "fp32"], "new", "contradict"),
        (["--epochs", 0], "new", "--epochs 0"),
        (["--img-size", 0], "new", "--img-size 0"),
        (["--white-level", 0], "new", "--white-level 0"),
    ]:
        with pytest.raises(UserError) as caught:
            call(*flags, folder=where)
        assert named in caught.value.line()
        assert "\n" not in caught.value.line()
    assert contents(folder) == before
