"""Models are trained from scratch with 8-bit and with 32-bit state, by AdamW and by Muon beside AdamW."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean

import torch

from bench.tables import table

from .arms import ARMS, plain_loop
from .tasks import Method, Scores, digits, gpt, llama, mlp, muon_beside_adamw, resnet, text

ADAMW = {name: Method(arm) for name, arm in ARMS.items()}
MUON = {
    "float32 weights and state": Method(plain_loop, muon_beside_adamw, torch.float32),
    **{name: Method(arm, muon_beside_adamw) for name, arm in ARMS.items()},
}
# torch's Muon takes no convolutions, so it gets an MLP for the digits. Orthogonalising magnifies the rounding noise of
# a momentum of low rank, so the GPT gets batches with fewer tokens than its matrices have rows or columns.
TASKS: dict[str, tuple[Callable[[Method, int], Scores], dict[str, Method]]] = {
    "adamw-resnet": (partial(digits, resnet), ADAMW),
    "adamw-llama": (partial(text, llama), ADAMW),
    "muon-mlp": (partial(digits, mlp), MUON),
    "muon-llama": (partial(text, llama), MUON),
    "muon-gpt": (partial(text, gpt, updates=1000, batch_size=1), MUON),
}


def run(seeds: int, titles: Sequence[str]) -> None:
    for title in titles:
        task, methods = TASKS[title]
        results = {name: [task(method, seed) for seed in range(seeds)] for name, method in methods.items()}
        for score in results["32-bit state"][0]:
            columns = {name: [each[score] for each in runs] for name, runs in results.items()}
            rows = [[name, *(f"{value:.4g}" for value in (*each, mean(each)))] for name, each in columns.items()]
            table(f"{title}: held-out {score}.", ["", *(f"seed {seed}" for seed in range(seeds)), "mean"], rows)
