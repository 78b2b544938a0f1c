import dataclasses
import math

import pytest
import torch
from comparing import distance, run_main, weights

import nanogpt
from helpers import assert_identical, no_warning

pytestmark = no_warning

CONFIG = nanogpt.Config(max_iters=6, warmup_iters=2, lr_decay_iters=5, grad_clip=1.0, log_interval=1)
ROWS = torch.randint(16, (24, 2, 9), generator=torch.Generator().manual_seed(0))


def gpt():
    torch.manual_seed(0)
    return nanogpt.GPT(block_size=8, width=16)


def batches_from(iter_num):
    return ((rows[:, :-1], rows[:, 1:]) for rows in ROWS[4 * iter_num :]).__next__


def plain_loop(config):
    model, get_batch, losses = gpt(), batches_from(0), []
    optimizer = nanogpt.configure_optimizer(model)
    scaler = torch.amp.GradScaler("cpu", enabled=config.dtype == "float16")
    rates = [1e-3, 2e-3, *(3e-4 + 2.7e-3 * (1 + math.cos(math.pi * third / 3)) / 2 for third in range(4))]
    for rate in rates[: config.max_iters]:
        for group in optimizer.param_groups:
            group["lr"] = rate
        losses.append(0)
        for _ in range(4):
            with torch.autocast("cpu", getattr(torch, config.dtype), enabled=config.dtype != "float32"):
                loss = model(*get_batch()) / 4
            scaler.scale(loss).backward()
            losses[-1] += loss.item()
        if config.grad_clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model, optimizer, losses


@pytest.mark.parametrize(
    ("dtype", "grad_clip", "tolerance"),
    [("float32", 1.0, 1e-4), ("float32", 0.0, 1e-4), ("bfloat16", 1.0, 1e-2), ("float16", 1.0, 1e-2)],
)
def test_it_equals_the_plain_loop(tmp_path, capsys, dtype, grad_clip, tolerance):
    config, model = dataclasses.replace(CONFIG, dtype=dtype, grad_clip=grad_clip), gpt()
    nanogpt.train(model, batches_from(0), config, tmp_path / "ckpt.pt")
    expected, _, losses = plain_loop(config)
    assert distance(weights(model), weights(expected), weights(gpt())) < tolerance
    logged = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert logged == pytest.approx(losses, rel=tolerance)


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    config = dataclasses.replace(CONFIG, dtype="float16")
    nanogpt.train(gpt(), batches_from(0), config, tmp_path / "unbroken.pt")
    nanogpt.train(gpt(), batches_from(0), dataclasses.replace(config, max_iters=3), tmp_path / "resumed.pt")
    nanogpt.train(gpt(), batches_from(3), config, tmp_path / "resumed.pt")
    assert_identical(torch.load(tmp_path / "resumed.pt"), torch.load(tmp_path / "unbroken.pt"))


def test_it_resumes_from_the_plain_loops_checkpoint(tmp_path):
    half, optimizer, _ = plain_loop(dataclasses.replace(CONFIG, max_iters=3))
    torch.save({"model": half.state_dict(), "optimizer": optimizer.state_dict(), "iter_num": 3}, tmp_path / "ckpt.pt")
    nanogpt.train(model := gpt(), batches_from(3), CONFIG, tmp_path / "ckpt.pt")
    assert distance(weights(model), weights(plain_loop(CONFIG)[0]), weights(gpt())) < 1e-4


def test_the_program_learns(tmp_path, monkeypatch, capsys):
    arguments = nanogpt.__file__, "--max-iters", 21, "--checkpoint", tmp_path / "new" / "ckpt.pt"
    first, last = (float(line.split()[-1]) for line in run_main(nanogpt, monkeypatch, capsys, *arguments))
    assert last < first - 1
