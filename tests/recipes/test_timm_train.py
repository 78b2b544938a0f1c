"""The recipe beside a plain loop that accumulates, saves and resumes as timm's script does."""

import pytest
import torch
from comparing import distance, run_main, weights
from timm.models import load_checkpoint, resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import CheckpointSaver, ModelEmaV3

import timm_train
from helpers import assert_identical, everything, net, no_warning
from updaters import UpdaterWarning

pytestmark = no_warning

_generator = torch.Generator().manual_seed(0)
# In windows of 2, each epoch ends with a short one.
LOADER = [(torch.randn(6, 4, generator=_generator), torch.randint(3, (6,), generator=_generator)) for _ in range(5)]
EMA = "--model-ema"


class Stopped(Exception):
    pass


class StopsAfter(list):
    """A loader for a job that is killed when an epoch begins."""

    def __init__(self, batches, epochs):
        super().__init__(batches)
        self.epochs = epochs

    def __iter__(self):
        if not self.epochs:
            raise Stopped
        self.epochs -= 1
        return super().__iter__()


def arguments(folder, *flags):
    folder.mkdir()
    common = ["--device", "cpu", "--grad-accum-steps", 2, "--clip-grad", 0.3, "--output", folder]
    return timm_train.parse_args(list(map(str, [*common, *flags])))


def recipe(folder, *flags, loader=LOADER):
    updater = timm_train.train(net(batchnorm=True), loader, arguments(folder, *flags))
    return updater.model, updater.ema, updater


def plain_loop(folder, *flags, loader=LOADER):
    args, model, ema, first = arguments(folder, *flags), net(batchnorm=True), None, 0
    optimizer = create_optimizer_v2(model, "adamw", lr=args.lr, weight_decay=0.05)
    scaler = torch.amp.GradScaler("cpu", enabled=args.amp, init_scale=2.0**16)
    scaler.state_dict_key = "amp_scaler"
    if args.resume:
        parts = () if args.no_resume_opt else (optimizer, scaler if args.amp else None)
        first = resume_checkpoint(model, args.resume, *parts)
    if args.model_ema:
        ema = ModelEmaV3(model, decay=0.9)
        if args.resume:
            load_checkpoint(ema.module, args.resume, use_ema=True)
    scheduler = CosineLRScheduler(optimizer, 3 * args.epochs, warmup_t=3, warmup_lr_init=1e-5, t_in_epochs=False)
    first = first if args.start_epoch is None else args.start_epoch
    scheduler.step_update(count := 3 * first)
    saver = CheckpointSaver(model, optimizer, args, ema, scaler if args.amp else None, checkpoint_dir=args.output)
    for epoch in range(first, args.epochs):
        batches = list(iter(loader))
        for window in (batches[:2], batches[2:4], batches[4:]):
            for inputs, labels in window:
                with torch.autocast("cpu", torch.float16, enabled=args.amp):
                    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                scaler.scale(loss / len(window)).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            count += 1
            if ema:
                ema.update(model, step=count)
            scheduler.step_update(count)
        saver.save_checkpoint(epoch, metric=0.0)
    return model, ema, scaler


def two_of_four_epochs(run, folder, *flags, loader=LOADER):
    with pytest.raises(Stopped):
        run(folder, *flags, loader=StopsAfter(loader, 2))
    return folder / "last.pth.tar"


def assert_alike(got, expected, tolerance=1e-4):
    for one, other in zip(got[:2], expected[:2], strict=True):
        if other is not None:
            assert distance(weights(one), weights(other), weights(net(batchnorm=True))) < tolerance


@pytest.mark.parametrize(("flags", "tolerance"), [((), 1e-4), ((EMA,), 1e-4), ((EMA, "--amp"), 1e-2)])
def test_it_equals_the_plain_loop(tmp_path, flags, tolerance):
    assert_alike(recipe(tmp_path / "ours", *flags), plain_loop(tmp_path / "plain", *flags), tolerance)


@pytest.mark.parametrize("saver", [recipe, plain_loop])
@pytest.mark.parametrize(
    "flags",
    [(), ("--epochs", 6), ("--no-resume-opt",), ("--start-epoch", 1), ("--start-epoch", 0, "--no-resume-opt")],
    ids=str,
)
def test_it_resumes_from_either_checkpoint_as_the_plain_loop_does(tmp_path, saver, flags):
    saved, plain = (two_of_four_epochs(run, tmp_path / name, EMA) for run, name in ((saver, "a"), (plain_loop, "b")))
    assert_alike(
        recipe(tmp_path / "ours", EMA, "--resume", saved, *flags),
        plain_loop(tmp_path / "plain", EMA, "--resume", plain, *flags),
    )


def test_start_epoch_needs_no_checkpoint(tmp_path):
    assert_alike(*(run(tmp_path / run.__name__, EMA, "--start-epoch", 2) for run in (recipe, plain_loop)))


@pytest.mark.parametrize(("before", "after"), [((), (EMA,)), ((EMA,), ())], ids=["added", "dropped"])
def test_the_ema_may_be_added_or_dropped(tmp_path, before, after):
    saved, plain = (two_of_four_epochs(run, tmp_path / run.__name__, *before) for run in (recipe, plain_loop))
    with pytest.warns(UpdaterWarning, match="(?i)ema"):
        got = recipe(tmp_path / "ours", "--resume", saved, *after)
    assert_alike(got, plain_loop(tmp_path / "plain", "--resume", plain, *after))


@pytest.mark.parametrize("flags", [("--amp",), ("--model-dtype", "bfloat16")], ids=str)
def test_a_resume_is_exact_even_after_a_skipped_update(tmp_path, flags):
    loader = [*LOADER[:4], (LOADER[4][0] * torch.inf, LOADER[4][1])]
    saved = two_of_four_epochs(recipe, tmp_path / "first", EMA, *flags, loader=loader)
    resumed = recipe(tmp_path / "second", EMA, *flags, "--resume", saved, loader=loader)[2]
    unbroken = recipe(tmp_path / "unbroken", EMA, *flags, loader=loader)[2]
    assert resumed.num_updates == 8
    assert_identical(everything(resumed), everything(unbroken))


def test_the_way_back_to_timms_script(tmp_path):
    timm_train.convert_for_timm(two_of_four_epochs(recipe, tmp_path / "ours", EMA, "--amp"), tmp_path / "back.pth.tar")
    resumed = plain_loop(tmp_path / "resumed", EMA, "--amp", "--resume", tmp_path / "back.pth.tar")
    unbroken = plain_loop(tmp_path / "unbroken", EMA, "--amp")
    assert_alike(resumed, unbroken, 1e-2)
    assert resumed[2].state_dict() == unbroken[2].state_dict()


def test_the_program_learns(tmp_path, monkeypatch, capsys):
    lines = run_main(timm_train, monkeypatch, capsys, "--epochs", 2, "--output", tmp_path / "new")
    first, last = (float(line.split()[3].rstrip(",")) for line in lines)
    assert last < first / 2
