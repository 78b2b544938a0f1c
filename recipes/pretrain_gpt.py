"""Pretrain a small GPT on the bytes of a file, without DDP: Muon beside AdamW, bfloat16 and sharded 8-bit state.

Stop on one number of ranks, and go on with another, or as one process:

torchrun --nproc-per-node 2 recipes/pretrain_gpt.py README.md --stop-at 100
torchrun --nproc-per-node 3 recipes/pretrain_gpt.py README.md --stop-at 200
python recipes/pretrain_gpt.py README.md
"""

import argparse
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from nanogpt import GPT
from updaters import StepResult, Updater, create_updater, resolve_device

CONTEXT, WIDTH = 64, 128
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets these.


@dataclass
class Config:
    checkpoint: Path = Path("output/pretrain_gpt")
    steps: int = 300
    batch_size: int = 16
    """The rows of one update, on all ranks together."""
    accum_steps: int = 1
    state_bits: int = 8
    seed: int = 0
    log_every: int = 20
    save_every: int = 100


def build_optimizers(model: GPT) -> list[Optimizer]:
    """Muon takes the blocks' matrices. AdamW takes the embeddings, the head that is tied to them, and the norms."""
    matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
    others = [each for each in model.parameters() if each not in set(matrices)]
    return [
        torch.optim.Muon(matrices, lr=0.02, weight_decay=0.01),
        torch.optim.AdamW(others, lr=0.005, betas=(0.9, 0.95), weight_decay=0.0),
    ]


def lr_factor(update: int, steps: int) -> float:
    """It rises for the first tenth of the run, holds, and falls towards 0 in the second half."""
    return min(10 * (update + 1) / steps, 1.0, 2 * (steps - update) / steps)


def global_batch(text: Tensor, step: int, config: Config) -> Tensor:
    """The rows depend on the seed and the step alone. So all ranks draw the same, and there is no loader to save."""
    windows = text.unfold(0, CONTEXT + 1, 1)
    chance = torch.Generator().manual_seed(config.seed * 1_000_003 + step)
    return windows[torch.randint(len(windows), (config.batch_size,), generator=chance)]


def loss_of(model: GPT, rows: Tensor) -> Tensor:
    tokens = rows.to(model.head.weight.device, non_blocking=True).long()
    return model(tokens[:, :-1], tokens[:, 1:])


def train(model: GPT, text: Tensor, config: Config, stop_at: int) -> None:
    """Trains up to step `stop_at`, or to a SIGTERM, from the checkpoint if there is one. Every rank calls it."""
    optimizers = build_optimizers(model)
    updater = create_updater(
        model,
        optimizers,  # The two share one norm, one clip, and one decision to skip.
        clip_value=1.0,
        accum_steps=config.accum_steps,
        scheduler=[LambdaLR(each, lambda update: lr_factor(update, config.steps)) for each in optimizers],
        process_group=dist.group.WORLD,  # In place of DDP. Without torchrun, it is None.
        shard_state=True,  # Each tensor has one owner, which keeps its state and takes its step.
        state_bits=config.state_bits,
    )
    run = {"text": int(text.sum()), "steps": config.steps, "batch size": config.batch_size, "seed": config.seed}
    done = resume(updater, config.checkpoint, run)
    signal.signal(signal.SIGTERM, lambda *_: updater.request_stop())  # It is enough that one rank gets it.

    for step in range(done + 1, stop_at + 1):
        mine = global_batch(text, step, config)[RANK::RANKS]
        for rows in mine.tensor_split(config.accum_steps):
            # With the weight, every row counts the same, even where the ranks do not divide the batch.
            result = updater.apply(loss_of(model, rows), weight=len(rows))
        if step % config.log_every == 0:
            updater.after_step(log, step, result)  # It runs once the values have reached the host.
        is_last = updater.should_stop or step == stop_at
        if is_last or step % config.save_every == 0:
            updater.flush()
            # A save waits for the one before it, so nothing is still being written after the last.
            updater.save(config.checkpoint, extra={"step": step, "run": run}, keep=2, background=not is_last)
        if updater.should_stop:
            say(f"stopped on request after step {step}")
            break
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def resume(updater: Updater, folder: Path, run: dict[str, int]) -> int:
    """Returns the number of steps that are done."""
    try:
        extra = updater.load(folder)  # Any number of ranks may have saved it.
    except FileNotFoundError:
        return 0
    if other := next((name for name in run if run[name] != extra["run"][name]), None):
        raise SystemExit(f"{folder} holds a run that differs in its {other}. Keep that, or pass a new --checkpoint.")
    say(f"resuming {folder} after step {extra['step']}")
    return extra["step"]


def log(step: int, result: StepResult) -> None:
    """The loss and the norm are those of the global batch."""
    metrics = result.metrics()
    say(f"step {step}: norm {metrics['grad_norm']:.4f}, loss {metrics['loss']:.4f}")


def say(line: str) -> None:
    if RANK == 0:
        print(line, flush=True)


def join_ranks(device: torch.device) -> torch.device:
    """Give this rank a GPU of its own, if it trains on those, and connect it to the others: by NCCL, or else gloo."""
    if device.type == "cuda":
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def read_text(path: str) -> Tensor:
    try:
        text = Path(path).read_text(encoding="utf-8-sig").encode()
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} ({error}). Pass a text file, saved as UTF-8.") from error
    if len(text) < (least := 10 * (CONTEXT + 1)):
        raise argparse.ArgumentTypeError(f"{path} is too short. Pass a text of {least} bytes or more.")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Pretrain a small GPT on the bytes of a file, on any number of ranks.")
    add = parser.add_argument
    add("text", type=read_text, help="a UTF-8 file, whose last tenth is held out")
    add("--checkpoint", type=Path, default=Config.checkpoint, help="resumed if it exists (default: %(default)s)")
    add("--steps", type=int, default=Config.steps, help="the length of the schedule")
    add("--stop-at", type=int, help="save and stop after this step, and not the last")
    add("--batch-size", type=int, default=Config.batch_size, help="rows in one update, on all ranks together")
    add("--accum-steps", type=int, default=Config.accum_steps, help="micro-batches into which a rank splits its rows")
    add("--state-bits", type=int, default=Config.state_bits, choices=(8, 32))
    add("--seed", type=int, default=Config.seed)
    add("--device", default="auto", choices=("auto", "cpu", "cuda"))
    args = parser.parse_args()

    args.stop_at = args.steps if args.stop_at is None else args.stop_at
    if not 1 <= args.stop_at <= args.steps:
        parser.error("--steps must be 1 or more, and --stop-at between 1 and --steps.")
    if args.accum_steps < 1:
        parser.error("--accum-steps must be 1 or more.")
    if args.batch_size < (least := RANKS * args.accum_steps):
        parser.error(f"--batch-size must be {least} or more, so that each micro-batch of each rank has a row.")
    return args


def main() -> None:
    args = parse_args()
    config = Config(args.checkpoint, args.steps, args.batch_size, args.accum_steps, args.state_bits, args.seed)
    training, held_out = args.text.tensor_split([len(args.text) * 9 // 10])

    device = resolve_device(args.device)
    if RANKS > 1:
        device = join_ranks(device)
    torch.manual_seed(config.seed)
    model = GPT(CONTEXT, WIDTH).to(device, torch.bfloat16)
    train(model, training, config, args.stop_at)
    with torch.no_grad():  # Every rank has all the weights. The model has no dropout to turn off.
        say(f"held-out loss {loss_of(model, held_out.unfold(0, CONTEXT + 1, CONTEXT)[:512]):.4f}")
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
