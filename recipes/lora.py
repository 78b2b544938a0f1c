"""A LoRA fine-tune of a Hugging Face language model, with one example on each line of a text file.

python recipes/lora.py distilbert/distilgpt2 README.md
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from updaters import StepResult, create_updater, resolve_device

IGNORED = -100  # The label that Hugging Face's loss leaves out.


def collate(examples: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    labels = pad_sequence([torch.tensor(each) for each in examples], batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED).long(), "labels": labels}


def train(
    model: nn.Module,
    batches: Sequence[dict[str, Tensor]],
    epochs: int,
    accum_steps: int,
    lr: float,
    checkpoint: Path,
    resume: bool = False,
) -> None:
    """`model` has its adapters already. Any that are added after the updater is built would not be trained."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr, weight_decay=0.0)
    updates = epochs * math.ceil(len(batches) / accum_steps)
    scheduler = get_linear_schedule_with_warmup(optimizer, updates // 10, updates)
    # The precision is read off the weights: a float16 base gets a loss scaler, and half adapters get masters.
    updater = create_updater(model, optimizer, clip_value=1.0, accum_steps=accum_steps, scheduler=scheduler)
    done = updater.load(checkpoint, options="built")["epochs"] if resume else 0

    model.train()
    for epoch in range(done, epochs):
        for batch in batches:
            loss = model(**{name: tensor.to(trained[0].device) for name, tensor in batch.items()}).loss
            # The loss is a mean over these tokens: each row's first label is predicted by nothing.
            # With their count as its weight, every token counts the same, however the examples were batched.
            tokens = int((batch["labels"][:, 1:] != IGNORED).sum())
            result = updater.apply(loss, weight=tokens)
            if not result.accumulated:
                updater.after_step(log, result)
        if last := updater.flush():  # The epoch's last window may be short.
            log(last)
        updater.save(checkpoint, extra={"epochs": epoch + 1}, frozen=False)  # The adapters, without the base.


def log(result: StepResult) -> None:
    print(f"loss {result.loss.item():.4f}")  # The mean over the window's tokens.


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model with LoRA.")
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--dtype", default="bfloat16", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--output", type=Path, default=Path("output/lora"))
    parser.add_argument("--resume", action="store_true", help="go on after the last epoch that --output has")
    args = parser.parse_args()

    torch.manual_seed(0)
    lines = [line for line in args.text.read_text(encoding="utf-8").splitlines() if line.strip()]
    encoded = AutoTokenizer.from_pretrained(args.model)(lines, truncation=True, max_length=256)["input_ids"]
    examples = [tokens for tokens in encoded if len(tokens) > 1]
    batches = [collate(examples[start : start + 4]) for start in range(0, len(examples), 4)]

    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    model.to(resolve_device())
    train(model, batches, args.epochs, 4, args.lr, checkpoint=args.output / "checkpoint", resume=args.resume)
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
