"""nanoGPT's training loop with an updater, on the bytes of a text file.

python recipes/nanogpt.py README.md --dtype bfloat16
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from updaters import StepResult, create_updater, resolve_device


@dataclass
class Config:
    """The names are nanoGPT's."""

    dtype: str = "float32"
    max_iters: int = 200
    warmup_iters: int = 20
    lr_decay_iters: int = 200
    learning_rate: float = 3e-3
    min_lr: float = 3e-4
    gradient_accumulation_steps: int = 4
    grad_clip: float = 1.0
    log_interval: int = 20


class GPT(nn.Module):
    def __init__(self, block_size: int = 32, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(block_size, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True, bias=False)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, 256, bias=False)
        self.tokens.weight = self.head.weight
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        length = inputs.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, inputs.device)
        hidden = self.tokens(inputs) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden)).float()  # A loss in bfloat16 would have three digits.
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def configure_optimizer(model: nn.Module) -> torch.optim.AdamW:
    matrices = [each for each in model.parameters() if each.dim() > 1]
    vectors = [each for each in model.parameters() if each.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95))


def get_lr(iter_num: int, config: Config) -> float:
    """A linear warm-up, and then half a cosine."""
    if iter_num < config.warmup_iters:
        return config.learning_rate * (iter_num + 1) / (config.warmup_iters + 1)
    progress = min((iter_num - config.warmup_iters) / (config.lr_decay_iters - config.warmup_iters), 1.0)
    return config.min_lr + (config.learning_rate - config.min_lr) * math.cos(progress * math.pi / 2) ** 2


def train(model: nn.Module, get_batch: Callable[[], tuple[Tensor, Tensor]], config: Config, path: Path) -> None:
    """Trains up to `config.max_iters`. It resumes from `path` if that exists, and saves there at the end."""
    optimizer = configure_optimizer(model)
    updater = create_updater(
        model,  # Compile it and wrap it in DDP first. DDP then synchronizes in the last micro-step alone.
        optimizer,
        precision=config.dtype,  # "float16" brings a loss scaler with it.
        accum_steps=config.gradient_accumulation_steps,
        clip_value=config.grad_clip or None,  # nanoGPT spells "do not clip" as 0.0.
    )
    start = 0
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(checkpoint["model"])
        updater.load_state_dict(checkpoint)  # This takes the optimizer from nanoGPT's own ckpt.pt too.
        start = checkpoint["iter_num"]

    for iter_num in range(start, config.max_iters):
        for group in optimizer.param_groups:
            group["lr"] = get_lr(iter_num, config)
        for _ in range(config.gradient_accumulation_steps):
            with updater.autocast():
                loss = model(*get_batch())
            result = updater.apply(loss)  # The loss is not divided. The last micro-step updates.
        if iter_num % config.log_interval == 0:
            updater.after_step(log, iter_num, result)  # It runs once the values have reached the host.
    updater.flush()
    # Beside the optimizer, the updater's state has the loss scale.
    torch.save({"model": model.state_dict(), "iter_num": max(start, config.max_iters), **updater.state_dict()}, path)


def log(iter_num: int, result: StepResult) -> None:
    print(f"iter {iter_num}: loss {result.loss.item():.4f}")  # The mean over all micro-steps.


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on the bytes of a file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--max-iters", type=int, default=Config.max_iters)
    parser.add_argument("--checkpoint", type=Path, default=Path("output/nanogpt.pt"))
    args = parser.parse_args()

    torch.manual_seed(0)
    device = resolve_device()
    windows = torch.tensor(list(args.text.read_bytes())).unfold(0, 33, 1)

    def get_batch() -> tuple[Tensor, Tensor]:
        rows = windows[torch.randint(len(windows), (8,))].to(device)
        return rows[:, :-1], rows[:, 1:]

    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    train(GPT().to(device), get_batch, Config(args.dtype, args.max_iters), args.checkpoint)


if __name__ == "__main__":
    main()
