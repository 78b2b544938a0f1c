"""Seeded random training histories, told once to the ranks and once to a plain float64 loop over the joined batches."""

import math
import random
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 64
CLIPS = {None: None, "norm": 0.3, "value": 0.004, "agc": 0.01, "callable": 0.3, "chosen": 0.1}
DECAY = 0.8


class Net(nn.Module):
    """`left` and `right` are tied, and with `inner` large enough for 8-bit state. Few batches use `rare`."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 3)
        self.left, self.inner, self.right = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.right.weight = self.left.weight
        self.rare, self.never = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2))
        self.bfloat16().float()  # So that every dtype starts from the same values.
        self.reentrant = None
        """With True or False, the layers are checkpointed in that way."""

    def forward(self, inputs, rare):
        hidden = self.first(inputs).tanh()
        for layer in (self.left, self.inner, self.right):
            plain = self.reentrant is None or not hidden.requires_grad
            hidden = (
                hidden + (layer(hidden) if plain else checkpoint(layer, hidden, use_reentrant=self.reentrant)).tanh()
            )
        return self.last(hidden) * self.rare if rare else self.last(hidden)


@dataclass
class Batch:
    seed: int
    size: int
    rare: bool
    poisoned: bool

    def loss(self, model):
        generator, dtype = torch.Generator().manual_seed(self.seed), next(model.parameters()).dtype
        inputs, targets = (torch.randn(self.size, width, generator=generator).bfloat16() for width in (4, 3))
        outputs = model(inputs.to(dtype) * (math.nan if self.poisoned else 1), self.rare)
        return (outputs.to(torch.promote_types(dtype, torch.float32)) - targets).square().mean()


@dataclass
class Window:
    batches: list  # For each micro-batch, one for each rank.
    frozen: tuple
    vetoed_by: int | None
    fails_first: bool
    then: str | None


@dataclass
class History:
    ranks: int
    optimizer: str
    clip: str | None
    weighted: bool
    vetoes: bool
    accum_steps: int
    windows: list = field(default_factory=list)


def draw_history(seed, ranks, optimizers=("sgd", "adamw", "rmsprop", "two"), length=7):
    rng = random.Random(seed)
    coin = lambda chance: rng.random() < chance  # noqa: E731
    history = History(ranks, rng.choice(optimizers), rng.choice(list(CLIPS)), coin(0.5), coin(0.4), rng.randint(1, 3))
    frozen = rng.choice([(), ("first",), ("inner",)])
    for _ in range(length):
        frozen = rng.choice([(), ("first",), ("inner",), ("left",)]) if coin(0.3) else frozen
        count = rng.randint(1, history.accum_steps) if coin(0.3) else history.accum_steps
        size = lambda: rng.randint(1, 9) if history.weighted else 4  # noqa: E731
        batches = [
            [Batch(rng.getrandbits(30), size(), coin(0.15), coin(0.02)) for _ in range(ranks)] for _ in range(count)
        ]
        veto = rng.randrange(ranks) if history.vetoes and coin(0.2) else None
        history.windows.append(Window(batches, frozen, veto, coin(0.15), rng.choice([None] * 4 + ["resume", "edit"])))
    return history


def make_optimizers(name, model):
    matrices = [model.left.weight, model.inner.weight]
    others = [each for each in model.parameters() if all(each is not matrix for matrix in matrices)]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    return {
        "sgd": lambda: [torch.optim.SGD(groups, lr=0.02, momentum=0.9, weight_decay=0.1)],
        "adamw": lambda: [torch.optim.AdamW(groups, lr=0.003, eps=1e-2)],
        "rmsprop": lambda: [torch.optim.RMSprop(groups, lr=0.001, eps=1e-2, momentum=0.5)],
        "two": lambda: [torch.optim.SGD(matrices, lr=0.05, momentum=0.5), torch.optim.Adam(others, 0.003, eps=1e-2)],
        "muon": lambda: [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.003, eps=1e-2)],
    }[name]()


def make_schedulers(optimizers):
    return [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]


def freeze(model, names):
    for name, param in model.named_parameters():
        param.requires_grad_(not name.startswith(names))


def clip_gradients(mode, model):
    trained, limit = [each for each in model.parameters() if each.grad is not None], CLIPS[mode]
    if mode in ("norm", "callable", "chosen"):
        nn.utils.clip_grad_norm_(model.last.parameters() if mode == "chosen" else trained, limit)
    elif mode == "value":
        nn.utils.clip_grad_value_(trained, limit)
    elif mode == "agc":
        from timm.utils import adaptive_clip_grad

        adaptive_clip_grad(trained, limit)


def reference(history):
    """The weights, their average, and each window's figures or None if it was skipped. It has no updater."""
    model = Net().double()
    optimizers = make_optimizers(history.optimizer, model)
    schedulers, average, figures = make_schedulers(optimizers), {}, []
    for window in history.windows:
        freeze(model, window.frozen)
        batches = [batch for some in window.batches for batch in some]
        loss = sum(batch.loss(model) * batch.size for batch in batches) / sum(batch.size for batch in batches)
        loss.backward()
        named = {name: param for name, param in model.named_parameters() if param.grad is not None}
        norms = {name: param.grad.norm().item() for name, param in named.items()}
        figures.append(None)
        with torch.no_grad():
            if loss.isfinite() and window.vetoed_by is None:
                before = {name: param.clone() for name, param in model.named_parameters()}
                clip_gradients(history.clip, model)
                for each in (*optimizers, *schedulers):
                    each.step()
                for name, param in model.named_parameters():
                    if param.requires_grad or name in average:
                        average[name] = torch.lerp(param, average.get(name, before[name]), DECAY)
                changes = {name: ((x - before[name]).norm() / before[name].norm()).item() for name, x in named.items()}
                figures[-1] = {"norm": math.hypot(*norms.values()), "norms": norms, "changes": changes}
            for param in model.parameters() if window.then == "edit" else ():
                param.mul_(0.99 if param.requires_grad else 1)
        model.zero_grad()
    weights = {name: param.detach() for name, param in model.named_parameters()}
    return weights, weights | average, figures
