"""`scripts/finetune_lm.py`, at a size that takes seconds. Nothing is downloaded."""

import random
import re
import signal
import sys
from unittest.mock import Mock

import pytest
import torch
from disk import files_limited_to

from training.errors import UserError

transformers = pytest.importorskip("transformers")
finetune_lm = pytest.importorskip("finetune_lm")
micro_batches = pytest.importorskip("proofs.micro_batches")


def test_the_curve_of_weighted_micro_batches_lies_on_that_of_one_big_batch():
    chance = random.Random(0)
    sequences = [[chance.randrange(20) for _ in range(chance.randrange(2, 16))] for _ in range(40)]
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2))
    big, ours, unweighted, half = micro_batches.loss_curves(model, sequences, updates=5, half=True).values()
    assert ours == pytest.approx(big, abs=1e-5)
    assert half == pytest.approx(big, abs=5e-3)
    assert unweighted != pytest.approx(big, abs=1e-3)


def read(path):
    def letters(paragraphs, **_):
        return {"input_ids": list(map(list, paragraphs))}

    return ["".join(each) for each in finetune_lm.read_sequences(path, letters, 3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "BOM"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_read_alike_however_they_were_saved(tmp_path, encoding, mark, newline):
    (tmp_path / "text").write_bytes(f"{mark}é b\nc\n \nd🙂\n\nf\n".replace("\n", newline).encode(encoding))
    assert read(tmp_path / "text") == ["é b", " c", "d🙂"]


def test_an_accent_reads_alike_as_one_character_or_two(tmp_path):
    (tmp_path / "text").write_text("e\u0301te\u0301", encoding="utf-8")
    assert read(tmp_path / "text") == ["\xe9t\xe9"]


def test_a_code_page_is_refused_and_not_guessed(tmp_path):
    (tmp_path / "text").write_bytes("é bc".encode("cp1252"))
    with pytest.raises(UserError, match="save it as UTF-8"):
        read(tmp_path / "text")


def base_model_and_flags(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, n_embd=128, n_layer=1, n_head=2))
    model.save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "vocab.json").write_text('{"a": 0, "b": 1, "c": 2, "<|endoftext|>": 3}')
    (tmp_path / "base" / "merges.txt").write_text("#version: 0.2\n")
    (tmp_path / "text").write_text("abcabc")
    return model, ["--device", "cpu", "--model", str(tmp_path / "base"), "--text", str(tmp_path / "text")]


def test_the_script_trains_on_8_bit_state_and_shows_what_it_watches(tmp_path, monkeypatch, capsys):
    flags = [*base_model_and_flags(tmp_path)[1], "--model-dtype", "bfloat16", "--updates", "5", "--lr", "1e-3"]
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", *flags, "--opt-state-bits", "8", "--updater-watch-every", "3"])
    monkeypatch.setattr(finetune_lm, "finetune", spy := Mock(wraps=finetune_lm.finetune))
    finetune_lm.main(finetune_lm.parse_args())
    out = capsys.readouterr().out
    losses = [float(each) for each in re.findall(r"  loss (\S+)", out)]
    assert spy.call_args.args[0].state_bits == 8
    assert losses[-1] < losses[0] / 2
    assert out.count("largest update_ratio/transformer.") == 2


def test_sequences_that_are_too_long_for_the_model_name_the_flag(tmp_path, monkeypatch):
    _, flags = base_model_and_flags(tmp_path)
    (tmp_path / "text").write_text("a" * 1026)
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", *flags, "--max-length", "2048"])
    with pytest.raises(UserError, match=r"at most 1024 tokens.*--max-length"):
        finetune_lm.main(finetune_lm.parse_args())


def test_the_tuned_model_is_saved_whole_or_not_at_all(tmp_path, monkeypatch):
    model, flags = base_model_and_flags(tmp_path)
    tuned = tmp_path / "runs" / "tuned"
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", *flags, "--updates", "1", "--output", str(tuned)])
    with pytest.raises(UserError, match=r"cannot write .*File too large"), files_limited_to(1_000_000):
        finetune_lm.main(finetune_lm.parse_args())
    assert list(tuned.parent.iterdir()) == []
    finetune_lm.main(finetune_lm.parse_args())
    assert list(tuned.parent.iterdir()) == [tuned]
    assert transformers.AutoTokenizer.from_pretrained(tuned)("cab")["input_ids"] == [2, 0, 1]
    assert not torch.equal(type(model).from_pretrained(tuned).lm_head.weight, model.lm_head.weight)


def tune(tmp_path, monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", *flags, "--output", str(tmp_path / "tuned")])
    finetune_lm.main(finetune_lm.parse_args())
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", dtype="auto")


def test_a_run_that_gets_a_sigterm_resumes_to_the_same_end(tmp_path, monkeypatch, capsys):
    def token_loss(*arguments):
        if next(calls) == 5:
            signal.raise_signal(signal.SIGTERM)
        return plain(*arguments)

    flags = [*base_model_and_flags(tmp_path)[1], "--updates", "3", "--checkpoint", str(tmp_path / "run")]
    (tmp_path / "text").write_text("abcabc\n\ncab\n\nbbac")
    unbroken, plain, calls = tune(tmp_path / "unbroken", monkeypatch, flags), finetune_lm.token_loss, iter(range(12))
    monkeypatch.setattr(finetune_lm, "token_loss", token_loss)
    monkeypatch.setattr(sys, "argv", ["finetune_lm.py", *flags, "--output", str(tmp_path / "tuned")])
    finetune_lm.main(finetune_lm.parse_args())
    with pytest.raises(UserError, match="differs in its seed"):
        tune(tmp_path, monkeypatch, [*flags, "--seed", "1"])
    torch.testing.assert_close(tune(tmp_path, monkeypatch, flags).state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert "after update 2\nupdate 3" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_at_a_rate_of_0_the_pretrained_weights_come_back_bit_for_bit(tmp_path, monkeypatch, dtype):
    base, flags = base_model_and_flags(tmp_path)
    tuned = tune(tmp_path, monkeypatch, [*flags, "--model-dtype", dtype, "--updates", "1", "--lr", "0"])
    torch.testing.assert_close(tuned.state_dict(), base.state_dict(), rtol=0, atol=0)
    assert tuned.lm_head.weight is tuned.transformer.wte.weight


def test_a_step_below_the_last_digit_of_bfloat16_is_saved(tmp_path, monkeypatch):
    base, flags = base_model_and_flags(tmp_path)
    tuned = tune(tmp_path, monkeypatch, [*flags, "--model-dtype", "bfloat16", "--updates", "1", "--lr", "1e-6"])
    # Adam's first step moves each weight by the rate.
    assert (tuned.lm_head.weight - base.lm_head.weight).abs().median().item() == pytest.approx(1e-6, rel=0.02)


def test_the_printed_losses_are_those_of_the_saved_model_and_of_its_rounding(tmp_path, monkeypatch, capsys):
    base, flags = base_model_and_flags(tmp_path)
    tuned = tune(tmp_path, monkeypatch, [*flags, "--model-dtype", "bfloat16", "--updates", "2", "--eval-rounding"])
    printed = [float(each) for each in re.findall(r"weights: loss (\S+)", capsys.readouterr().out)]
    tokens, expected = torch.tensor([[0, 1, 2, 0, 1, 2]]), []
    for model in base.eval(), tuned.eval():
        precise = model(tokens, labels=tokens).loss.item()
        expected += [model.bfloat16().float()(tokens, labels=tokens).loss.item(), precise]
    assert printed == pytest.approx(expected, abs=6e-5)
    assert printed[2] != printed[3]


@pytest.mark.parametrize("title", ["adamw-llama", "muon-gpt"])
def test_the_quality_experiment_learns_alike_on_8_and_32_bit_state(title):
    from proofs import quality

    task, methods = quality.TASKS[title]
    full, narrow = (task(methods[name], 0, updates=8)["loss per byte"] for name in ("32-bit state", "8-bit state"))
    assert full < 4.5  # A guess among 256 bytes scores 5.5.
    assert narrow != full
    assert narrow == pytest.approx(full, abs=0.02)


def test_the_quality_experiment_gives_muon_the_hidden_matrices_and_adamw_the_rest():
    from proofs import tasks

    for model, count in (tasks.mlp(), 2), (tasks.llama(), 14), (tasks.gpt(), 8):
        names = {each: name for name, each in model.named_parameters()}
        muon, adamw = (
            [names[each] for group in optimizer.param_groups for each in group["params"]]
            for optimizer in tasks.muon_beside_adamw(model)
        )
        assert sorted(muon + adamw) == sorted(names.values())
        assert len(muon) == count
        assert not re.search("embed|head", " ".join(muon))
