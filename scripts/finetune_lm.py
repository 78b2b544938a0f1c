"""Fine-tune a causal language model on a text file, in micro-batches that hold unequal numbers of tokens."""

import argparse
import json
import random
import re
import sys
import time
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from training.errors import UserError, blame
from training.signals import stopping_on_sigterm
from updaters import StepResult, Updater, add_updater_args, create_updater_from_args, resolve_device

PADDING = -100
MODEL = "distilbert/distilgpt2"


def finetune(updater: Updater, batches: Iterator[Tensor], done: int = 0) -> list[float]:
    """Returns the mean loss per token of each update. `done` updates came before these."""
    losses: list[float] = []

    def log(result: StepResult | None) -> None:
        if result is not None and not result.accumulated:
            metrics = result.metrics()
            losses.append(metrics["loss"])
            print(f"update {done + len(losses)}  loss {losses[-1]:.4f}")
            if ratios := [name for name in metrics if name.startswith("update_ratio/")]:  # --updater-watch-every
                largest = max(ratios, key=metrics.__getitem__)
                print(f"  largest {largest} {metrics[largest]:.1e}")

    for tokens in batches:
        with updater.autocast():
            loss, count = token_loss(updater.model, tokens)
        updater.after_step(log, updater.apply(loss, weight=count))
        if updater.should_stop:
            break
    log(updater.flush())
    return losses


def token_loss(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The mean loss over the tokens that are predicted, and their number."""
    tokens = tokens.to(model.device)
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    logits = model(inputs.clamp(min=0), attention_mask=inputs != PADDING).logits
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=PADDING)
    return loss, (targets != PADDING).sum()


def read_sequences(path: Path | None, tokenizer: Any, longest: int) -> list[list[int]]:
    """The paragraphs as tokens, long ones in pieces. The default text is Python's own help."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n\n".join(topics.values())
    else:
        with blame(f"cannot read {path} as text; save it as UTF-8"):
            raw = path.read_bytes()
            text = raw.decode(json.detect_encoding(raw))  # UTF-8, UTF-16 or UTF-32
    text = unicodedata.normalize("NFC", text)  # An accent that is stored apart from its letter would be other tokens.
    paragraphs = [" ".join(each.split()) for each in re.split(r"\n\s*\n", "\n".join(text.splitlines()))]
    encoded = tokenizer(paragraphs, verbose=False)["input_ids"]
    pieces = [each[start : start + longest] for each in encoded for start in range(0, len(each), longest)]
    if not (sequences := [each for each in pieces if len(each) > 1]):
        raise UserError(f"{path} has no paragraph of two tokens or more.")
    return sequences


def draw_batches(sequences: list[list[int]], size: int, count: int, seed: int) -> Iterator[Tensor]:
    """Padded batches. The order of the sequences depends on the seed alone, not on the size."""
    chance = random.Random(seed)
    for _ in range(count):
        rows = [torch.tensor(chance.choice(sequences)) for _ in range(size)]
        yield nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def load_model(name: str, dtype: str = "float32") -> Any:
    with blame(f"--model {name}"):
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def import_pretrained(updater: Updater, name: str) -> Any:
    """Brings back the digits that loading in half precision has dropped. Returns the float32 model's configuration."""
    pretrained = load_model(name)
    updater.import_weights(pretrained.state_dict())
    return pretrained.config


@torch.no_grad()
def compare_rounding(updater: Updater, name: str, batches: list[Tensor], when: str) -> None:
    """Prints the loss of both forms of the weights. Both run in float32 on the CPU, so only the weights differ."""
    judge = load_model(name).eval()
    for form, weights in ("rounded", updater.model.state_dict()), ("precise", updater.export_weights()):
        judge.load_state_dict(weights)
        pairs = [token_loss(judge, tokens) for tokens in batches]
        mean = sum(loss * count for loss, count in pairs) / sum(count for _, count in pairs)
        print(f"{when}, {form} weights: loss {mean:.4f}")


def save(folder: Path, updater: Updater, config: Any, tokenizer: Any) -> None:
    """Saves the precise weights. The folder appears whole or not at all."""
    model: Any = updater.model
    with blame(f"cannot write {folder}"), TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, folder.name)
        model.save_pretrained(partial, state_dict=updater.export_weights())
        # That has recorded the model's own dtype, to which `from_pretrained` would round the weights again.
        config.architectures = model.config.architectures
        config.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        partial.rename(folder)


def resume(updater: Updater, folder: Path, run: dict[str, Any]) -> int:
    """Returns the number of updates that are done."""
    with blame(f"--checkpoint {folder}"):
        try:
            extra = updater.load(folder, options="built")
        except FileNotFoundError:
            return 0
        if other := next((name for name in run if run[name] != extra["run"][name]), None):
            raise UserError(f"{folder} holds a run that differs in its {other}. Keep that, or pass a new --checkpoint.")
    print(f"resuming {folder} after update {extra['done']}")
    return extra["done"]


def main(args: argparse.Namespace) -> None:
    if min(args.updates, args.batch_size, args.max_length - 1) < 1:
        raise UserError("--updates and --batch-size must be 1 or more, and --max-length 2 or more.")
    if args.output and args.output.exists():
        raise UserError(f"--output {args.output} exists. Pass a new folder.")
    torch.manual_seed(args.seed)
    with blame(f"--model {args.model}"):
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        sequences = read_sequences(args.text, tokenizer, args.max_length)
    model = load_model(args.model, args.model_dtype or "float32")
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and max(map(len, sequences)) > positions + 1:  # The last token is only predicted.
        raise UserError(f"--model {args.model} reads at most {positions} tokens. Pass that or less as --max-length.")
    with blame("flags"):
        model.to(resolve_device(args.device)).train()
        updater = create_updater_from_args(model, torch.optim.AdamW(model.parameters(), lr=args.lr), args)
    config = model.config if model.dtype == torch.float32 else import_pretrained(updater, args.model)
    if args.output:
        with blame(f"--output {args.output}"):
            args.output.parent.mkdir(parents=True, exist_ok=True)
    print(f"{updater} on {len(sequences)} sequences")
    sample = list(draw_batches(sequences, 2, 32, args.seed + 1))
    if args.eval_rounding:
        compare_rounding(updater, args.model, sample, "before training")
    run = {"text": zlib.crc32(repr(sequences).encode()), "seed": args.seed, "batch size": args.batch_size}
    run["accumulation"] = updater.accum_steps
    done = resume(updater, args.checkpoint, run)
    batches = draw_batches(sequences, args.batch_size, args.updates * updater.accum_steps, args.seed)
    with stopping_on_sigterm(updater):
        done += len(finetune(updater, islice(batches, done * updater.accum_steps, None), done))
        if done < args.updates:
            with blame(f"cannot write {args.checkpoint}"):
                updater.save(args.checkpoint, extra={"done": done, "run": run})
            print(f"Stopped on request. To go on, add --checkpoint {args.checkpoint}")
            return
    if args.output:
        save(args.output, updater, config, tokenizer)
    if args.eval_rounding:
        compare_rounding(updater, args.model, sample, "after training")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="paragraphs, with blank lines between (default: Python's help)")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder (default: %(default)s)")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2, help="sequences in a micro-batch")
    parser.add_argument("--max-length", type=int, default=64, help="tokens in a sequence, at most")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a new folder to save the model in, in float32")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        default=Path("output", f"{time.strftime('%Y%m%d-%H%M%S')}-finetune_lm"),
        help="where a SIGTERM saves the run, which is resumed if it is there (default: a new folder in output/)",
    )
    parser.add_argument("--eval-rounding", action="store_true", help="print the loss of rounded and precise weights")
    add_updater_args(parser)
    parser.set_defaults(grad_accum_steps=4, clip_grad=1.0)
    return parser.parse_args()


if __name__ == "__main__":
    try:
        main(parse_args())
    except UserError as error:
        sys.exit(error.line())
