import copy
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from comparing import distance, run_main, weights

import pretrain_gpt
from forks import output_of
from helpers import assert_identical, no_warning
from nanogpt import GPT
from pretrain_gpt import CONTEXT, WIDTH, Config

pytestmark = no_warning

FILE = Path(pretrain_gpt.__file__)
TEXT = torch.tensor(list(FILE.read_bytes()), dtype=torch.uint8)
FACTORS = [1, 1, 1, 1, 2 / 3, 1 / 3]  # A run of six steps is too short for a warm-up.


def gpt(width=16):
    torch.manual_seed(0)
    return GPT(CONTEXT, width)


def plain_loop(model, text, config):
    """One process on the joined batch, with float32 masters and state. Returns those masters, the norms and losses."""
    masters, figures = copy.deepcopy(model).float(), []
    optimizers = pretrain_gpt.build_optimizers(masters)
    peaks = [each.defaults["lr"] for each in optimizers]
    for step, factor in enumerate(FACTORS, 1):
        rows = pretrain_gpt.global_batch(text, step, config).long()
        loss = model(rows[:, :-1], rows[:, 1:])
        for master, gradient in zip(masters.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            master.grad = gradient.float()
        figures += [torch.nn.utils.clip_grad_norm_(masters.parameters(), 1.0).item(), loss.item()]
        for optimizer, peak in zip(optimizers, peaks, strict=True):
            optimizer.param_groups[0]["lr"] = peak * factor
            optimizer.step()
        model.load_state_dict(masters.state_dict())
    return masters, figures


@pytest.mark.parametrize(
    ("dtype", "state_bits", "tolerance"),
    [(torch.float32, 32, 0.04), (torch.bfloat16, 32, 0.1), (torch.bfloat16, 8, 0.2)],
)
def test_unequal_micro_batches_equal_the_plain_loop(tmp_path, capsys, dtype, state_bits, tolerance):
    config = Config(tmp_path, steps=6, batch_size=3, accum_steps=2, state_bits=state_bits, log_every=1)
    pretrain_gpt.train(model := gpt(64).to(dtype), TEXT, config, 6)
    expected, figures = plain_loop(gpt(64).to(dtype), TEXT, config)
    assert max(figures[::2]) > 1  # The clip has work to do.
    lines = capsys.readouterr().out.replace(",", "").splitlines()
    assert [float(word) for line in lines for word in line.split()[3::2]] == pytest.approx(figures, rel=0.02)
    assert distance(weights(model), weights(expected), weights(gpt(64))) < tolerance


def test_a_run_that_gets_a_sigterm_stops_and_resumes_bit_for_bit(tmp_path, capsys):
    def config(name):
        return Config(tmp_path / name, steps=4, batch_size=2, save_every=2)

    def signal_in_step_3(*_):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGTERM)

    pretrain_gpt.train(unbroken := gpt(64).bfloat16(), TEXT, config("unbroken"), 4)
    dying, calls = gpt(64).bfloat16(), iter(range(1, 5))
    dying.register_forward_hook(signal_in_step_3)
    pretrain_gpt.train(dying, TEXT, config("resumed"), 4)
    pretrain_gpt.train(resumed := gpt(64).bfloat16(), TEXT, config("resumed"), 4)
    assert capsys.readouterr().out == f"stopped on request after step 3\nresuming {tmp_path / 'resumed'} after step 3\n"
    assert sorted(path.name for path in (tmp_path / "resumed").iterdir()) == ["update-3", "update-4"]
    assert_identical(resumed.state_dict(), unbroken.state_dict())


def test_two_ranks_and_then_three_equal_the_plain_loop_on_the_joined_batch(tmp_path, monkeypatch, capsys):
    flags = FILE, "--device", "cpu", "--checkpoint", tmp_path, "--steps", 6, "--batch-size", 4
    output_of(FILE, *flags, "--stop-at", 3, ranks=2)
    resuming, held_out = output_of(FILE, *flags, ranks=3).splitlines()[-2:]  # Gloo may print before them.
    assert resuming.endswith("after step 3")
    # One process opens the folder too, and has nothing left to train.
    assert run_main(pretrain_gpt, monkeypatch, capsys, *flags) == [f"resuming {tmp_path} after step 6", held_out]

    dcp.load({"model": (model := gpt(WIDTH))}, checkpoint_id=tmp_path / "update-6")
    expected, _ = plain_loop(gpt(WIDTH).bfloat16(), TEXT[: len(TEXT) * 9 // 10], Config(batch_size=4))
    assert distance(weights(model), weights(expected), weights(gpt(WIDTH))) < 0.2
    assert float(held_out.split()[-1]) < 4  # A guess among 256 bytes scores 5.5.


def test_another_runs_checkpoint_is_not_resumed(tmp_path):
    pretrain_gpt.train(gpt(), TEXT, Config(tmp_path, steps=2, batch_size=1), 1)
    for text, changes, name in ((TEXT[1:], {}, "text"), (TEXT, {"seed": 1}, "seed"), (TEXT, {"steps": 3}, "steps")):
        with pytest.raises(SystemExit, match=f"differs in its {name}"):
            pretrain_gpt.train(gpt(), text, Config(tmp_path, **{"steps": 2, "batch_size": 1} | changes), 2)


def test_the_rate_rises_holds_and_falls():
    factors = [pretrain_gpt.lr_factor(update, 100) for update in (0, 4, 9, 50, 75, 99)]
    assert factors == pytest.approx([0.1, 0.5, 1, 1, 0.5, 0.02])


def test_each_step_and_seed_has_its_own_batch():
    batches = [pretrain_gpt.global_batch(TEXT, step, Config(seed=seed)) for step in (1, 2) for seed in (0, 1)]
    assert len(torch.stack(batches).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("size", "flags", "message"),
    [
        (None, [], "No such file"),
        (649, [], "a text of 650 bytes or more"),
        (650, ["--steps", 0], "--steps must be 1 or more"),
        (650, ["--stop-at", 301], "--stop-at between 1 and --steps"),
        (650, ["--accum-steps", 0], "--accum-steps must be 1 or more"),
        (650, ["--accum-steps", 17], "--batch-size must be 17 or more"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, capsys, size, flags, message):
    if size:
        (tmp_path / "text").write_bytes(bytes(size))
    with pytest.raises(SystemExit):
        run_main(pretrain_gpt, monkeypatch, capsys, tmp_path / "text", *flags)
    assert message in capsys.readouterr().err


def test_the_shortest_text_is_enough(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_bytes(bytes(650))
    flags = "--checkpoint", tmp_path / "new" / "run", "--steps", 2, "--batch-size", 1
    (line,) = run_main(pretrain_gpt, monkeypatch, capsys, tmp_path / "text", *flags)
    assert float(line.split()[-1]) < 4


def test_a_file_from_windows_gives_the_same_bytes_or_names_its_encoding(tmp_path, monkeypatch, capsys):
    text, file = "Un café.\n" * 100, tmp_path / "text"
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert pretrain_gpt.read_text(file).tolist() == list(text.encode())
    file.write_text(text, encoding="utf-16")
    with pytest.raises(SystemExit):
        run_main(pretrain_gpt, monkeypatch, capsys, file)
    assert "saved as UTF-8" in capsys.readouterr().err
