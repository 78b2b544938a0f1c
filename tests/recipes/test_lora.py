import pytest
import torch
from comparing import distance, run_main, weights

from helpers import no_warning
from updaters import read_weights

pytestmark = no_warning

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
lora = pytest.importorskip("lora")

LENGTHS = [2, 3, 14, 12, 2, 2, 5, 16, 3, 9]
EXAMPLES = [torch.randint(20, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in LENGTHS]


def llama(vocab_size=20):
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3)
    )


def adapted(dtype):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")
    return peft.get_peft_model(llama().to(dtype), config)


def plain_loop(model):
    """One big batch for each window of 3 micro-batches of 2."""
    trained, losses = [each for each in model.parameters() if each.requires_grad], []
    optimizer = torch.optim.AdamW(trained, weight_decay=0.0)
    for index, examples in enumerate([EXAMPLES[:6], EXAMPLES[6:]] * 2):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - index / 4)
        loss = model(**lora.collate(examples)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)], ids=str)
def test_micro_batches_equal_a_plain_loop_over_big_batches(capsys, tmp_path, dtype, tolerance):
    model, expected = adapted(dtype), adapted(dtype)
    batches = [lora.collate(EXAMPLES[start : start + 2]) for start in range(0, 10, 2)]
    lora.train(model, batches, epochs=2, accum_steps=3, lr=0.01, checkpoint=tmp_path)
    losses = plain_loop(expected)
    assert distance(weights(model), weights(expected), weights(adapted(dtype))) < tolerance
    logged = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert logged == pytest.approx(losses, rel=max(tolerance / 10, 1e-4))


def test_a_checkpoint_has_the_adapters_alone_and_resumes_bit_for_bit(tmp_path):
    def die_in_the_second_epoch(*_):
        if (tmp_path / "resumed").exists():
            raise KeyboardInterrupt

    unbroken, dying, resumed = (adapted(torch.bfloat16) for _ in range(3))
    run = [lora.collate(EXAMPLES[:5]), lora.collate(EXAMPLES[5:])], 3, 1, 0.01
    lora.train(unbroken, *run, tmp_path / "unbroken")
    dying.register_forward_hook(die_in_the_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        lora.train(dying, *run, tmp_path / "resumed")
    assert list(read_weights(tmp_path / "resumed")) == [key for key in dying.state_dict() if "lora_" in key]
    lora.train(resumed, *run, tmp_path / "resumed", resume=True)
    assert torch.equal(weights(resumed), weights(unbroken))


def test_the_program_saves_adapters_that_have_learned(tmp_path, monkeypatch, capsys):
    base, text, output = tmp_path / "base", tmp_path / "examples.txt", tmp_path / "adapters"
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.save_pretrained(base)
    llama(len(tokenizer)).save_pretrained(base)
    text.write_text("one line\n\nand another\n")
    run_main(lora, monkeypatch, capsys, base, text, "--epochs", 8, "--lr", 0.01, "--output", output)

    batch = lora.collate([tokenizer("one line")["input_ids"]])
    tuned = peft.PeftModel.from_pretrained(llama(len(tokenizer)), output)
    assert tuned(**batch).loss < llama(len(tokenizer))(**batch).loss - 1
