"""Models that are trained from scratch end as good with 8-bit state as with 32-bit state."""

import math
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from statistics import mean

import timm
import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from bench.tables import table
from training.data import load_digits

from .arms import ARMS, Arm

Scores = dict[str, float]


def train(model: nn.Module, arm: Arm, batches: Sequence[object], loss_of: Callable[..., Tensor]) -> None:
    """One update for each batch. The rate warms up for a tenth of them, and falls along a cosine."""
    peak, count = 3e-3, len(batches)
    optimizer = torch.optim.AdamW(param_groups_weight_decay(model, weight_decay=0.05))
    update = arm(model, optimizer)
    model.train()
    for index, batch in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = peak * min(1, 10 * (index + 1) / count) * (1 + math.cos(math.pi * index / count)) / 2
        update(loss_of(batch))
    model.eval()


def digits(arm: Arm, seed: int, epochs: int = 10) -> Scores:
    """The model, the data and the length of `train.py`'s default run."""
    data = load_digits()
    torch.manual_seed(seed)
    model = timm.create_model("test_resnet", num_classes=10).bfloat16()

    def loss_of(batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images.bfloat16()).float(), labels)

    batches = [batch for epoch in range(epochs) for batch in data.train_loader(32, seed * epochs + epoch, 0, 1, 0)]
    train(model, arm, batches, loss_of)
    images, labels = data.val.tensors
    with torch.no_grad():
        top1 = 100 * (model(images.bfloat16()).argmax(1) == labels).float().mean().item()
        return {"top-1, %": top1, "loss": loss_of(data.val.tensors).item()}


def language_model(arm: Arm, seed: int, updates: int = 600) -> Scores:
    """A Llama of two layers predicts the bytes of Python's help text. Every tenth paragraph is held out."""
    paragraphs = list(dict.fromkeys(" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n")))
    held_out = as_rows(paragraphs[::10])
    rows = as_rows([each for index, each in enumerate(paragraphs) if index % 10])
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config).bfloat16()

    def loss_of(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    train(model, arm, [rows[torch.randint(len(rows), (16,))] for _ in range(updates)], loss_of)
    with torch.no_grad():
        return {"loss per byte": loss_of(held_out).item()}


def as_rows(paragraphs: list[str], length: int = 64) -> Tensor:
    return torch.tensor(list("\n".join(paragraphs).encode())).unfold(0, length, length)


def run(seeds: int) -> None:
    for title, task in (("The digits", digits), ("The language model", language_model)):
        results = {name: [task(arm, seed) for seed in range(seeds)] for name, arm in ARMS.items()}
        for score in results["32-bit state"][0]:
            columns = {name: [each[score] for each in runs] for name, runs in results.items()}
            rows = [[name, *(f"{value:.4g}" for value in (*each, mean(each)))] for name, each in columns.items()]
            table(f"{title}: held-out {score}.", ["", *(f"seed {seed}" for seed in range(seeds)), "mean"], rows)
