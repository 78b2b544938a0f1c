"""Small models that train from scratch, and their scores on held-out data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import timm
import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, LlamaConfig, LlamaForCausalLM

from training.data import load_digits

from .arms import Arm

Scores = dict[str, float]
WEIGHT_DECAY = 0.05


def adamw(model: nn.Module) -> list[Optimizer]:
    return [torch.optim.AdamW(param_groups_weight_decay(model, WEIGHT_DECAY))]


def muon_beside_adamw(model: nn.Module) -> list[Optimizer]:
    """Muon takes the linear layers but for the last, which is the head. Its steps are scaled to suit AdamW's rate."""
    matrices = [each.weight for each in model.modules() if isinstance(each, nn.Linear)][:-1]
    groups = param_groups_weight_decay(model, WEIGHT_DECAY)
    for group in groups:
        group["params"] = [each for each in group["params"] if each not in set(matrices)]
    muon = torch.optim.Muon(matrices, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.AdamW(groups)]


@dataclass
class Method:
    """How a task's model is trained."""

    arm: Arm
    optimizers: Callable[[nn.Module], list[Optimizer]] = adamw
    dtype: torch.dtype = torch.bfloat16

    def train(self, model: nn.Module, batches: Sequence[object], loss_of: Callable[..., Tensor]) -> None:
        """One update for each batch. The rate warms up for a tenth of them, and falls along a cosine."""
        peak, count = 3e-3, len(batches)
        optimizers = self.optimizers(model.to(self.dtype))
        update = self.arm(model, optimizers)
        model.train()
        for index, batch in enumerate(batches):
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                group["lr"] = peak * min(1, 10 * (index + 1) / count) * (1 + math.cos(math.pi * index / count)) / 2
            update(loss_of(batch))
        model.eval()


def resnet() -> nn.Module:
    return timm.create_model("test_resnet", num_classes=10)


def mlp() -> nn.Module:
    """With ten classes, its gradients have few strong directions."""
    hidden = nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU()
    return nn.Sequential(nn.AdaptiveAvgPool3d((1, 8, 8)), nn.Flatten(), *hidden, nn.Linear(256, 10))


def llama() -> nn.Module:
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4)
    )


def gpt() -> nn.Module:
    return GPTNeoXForCausalLM(
        GPTNeoXConfig(
            vocab_size=256, hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
        )
    )


def digits(build: Callable[[], nn.Module], method: Method, seed: int, epochs: int = 10) -> Scores:
    """The data and the length of `train.py`'s default run."""
    data = load_digits()
    torch.manual_seed(seed)
    model = build()

    def loss_of(batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(model(images.to(method.dtype)).float(), labels)

    batches = [batch for epoch in range(epochs) for batch in data.train_loader(32, seed * epochs + epoch, 0, 1, 0)]
    method.train(model, batches, loss_of)
    images, labels = data.val.tensors
    with torch.no_grad():
        top1 = 100 * (model(images.to(method.dtype)).argmax(1) == labels).float().mean().item()
        return {"top-1, %": top1, "loss": loss_of(data.val.tensors).item()}


def text(build: Callable[[], nn.Module], method: Method, seed: int, updates: int = 600, batch_size: int = 16) -> Scores:
    """The model predicts the bytes of Python's help text. Every tenth paragraph is held out."""
    paragraphs = list(dict.fromkeys(" ".join(each.split()) for each in "\n\n".join(topics.values()).split("\n\n")))
    held_out = as_rows(paragraphs[::10])
    rows = as_rows([each for index, each in enumerate(paragraphs) if index % 10])
    torch.manual_seed(seed)
    model = build()

    def loss_of(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    method.train(model, [rows[torch.randint(len(rows), (batch_size,))] for _ in range(updates)], loss_of)
    with torch.no_grad():
        return {"loss per byte": loss_of(held_out).item()}


def as_rows(paragraphs: list[str], length: int = 64) -> Tensor:
    return torch.tensor(list("\n".join(paragraphs).encode())).unfold(0, length, length)
