"""Seed a fault in a small timm or Hugging Face model, and print what the updater says. It downloads nothing."""

import argparse
import math
import statistics
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import timm
import torch
from torch import Tensor, nn

from training.data import load_digits
from updaters import NonFiniteError, Updater, UpdaterWarning, create_updater

Loss = Callable[[int], Tensor]
"""The loss of the batch with this number."""


@dataclass
class Run:
    """All that a user gets to see."""

    updater: Updater
    metrics: list[dict[str, float]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: NonFiniteError | None = None

    def figures(self, kind: str, call: int) -> dict[str, float]:
        """One of the watched figures, by parameter."""
        return {key.partition("/")[2]: value for key, value in self.metrics[call].items() if key.startswith(f"{kind}/")}

    def median_ratio(self, call: int) -> float:
        """Biases are left out. They start at 0, so their ratios are large in a healthy run too."""
        ratios = self.figures("update_ratio", call)
        return statistics.median(ratio for name, ratio in ratios.items() if not name.endswith("bias"))


def train(updater: Updater, loss_of: Loss, calls: int) -> Run:
    run = Run(updater)
    with noting_complaints(run):
        for call in range(calls):
            with updater.autocast():
                loss = loss_of(call)
            updater.after_step(lambda result: run.metrics.append(result.metrics()), updater.apply(loss))
        updater.flush()
    return run


@contextmanager
def noting_complaints(run: Run) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except NonFiniteError as error:
            run.error = error
    run.warnings = [str(each.message) for each in caught if each.category is UpdaterWarning]


# The faults. Each is left out with `seeded=False`.


def poisoned_batch(seeded: bool = True) -> Run:
    """A timm ViT in float16. One pixel of batch 5 is NaN, and an epoch has 8 batches."""
    model, images, labels = vit_and_digits()
    if seeded:
        images[5, 0, 0, 3, 3] = math.nan
    updater = create_updater(model, adamw(model), precision="fp16-mixed", watch_every=20)
    return train(updater, classify(model, images, labels), 140)


class RootOfPositivePart(nn.Module):
    """The slope of a square root at 0 is infinite."""

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs * (inputs > 0)).sqrt()


def sqrt_of_zero(seeded: bool = True) -> Run:
    """A timm ViT in float32. The activation blocks.1.mlp.act takes the square root of 0."""
    model, images, labels = vit_and_digits()
    if seeded:
        model.blocks[1].mlp.act = RootOfPositivePart()
    return train(create_updater(model, adamw(model), watch_every=20), classify(model, images, labels), 60)


def float16_overflow(seeded: bool = True) -> Run:
    """A Hugging Face Llama in float16. The MLP of layer 1 has weights so large that its activations overflow."""
    model = language_model("llama", intermediate_size=64)
    with torch.no_grad():
        for layer in (model.model.layers[1].mlp.gate_proj, model.model.layers[1].mlp.up_proj):
            layer.weight *= 2000
    updater = create_updater(model, adamw(model), precision="fp16-mixed" if seeded else "bf16-mixed", watch_every=20)
    return train(updater, predict_text(model), 60)


def replaced_head(seeded: bool = True) -> Run:
    """A frozen timm ViT. It gets its new head after the optimizer and the updater were built."""
    model, images, labels = vit_and_digits()
    model.requires_grad_(False)
    if not seeded:
        model.reset_classifier(10)
    updater = create_updater(model, adamw(model, lr=0.03), watch_every=20)
    if seeded:
        model.reset_classifier(10)
    return train(updater, classify(model, images, labels), 60)


def high_rate(seeded: bool = True) -> Run:
    """A Hugging Face GPT-2, with a learning rate of 1 in the place of 0.001."""
    model = language_model("gpt2")
    updater = create_updater(model, adamw(model, lr=1.0 if seeded else 1e-3), watch_every=10)
    return train(updater, predict_text(model), 40)


FAULTS = {each.__name__: each for each in (poisoned_batch, sqrt_of_zero, float16_overflow, replaced_head, high_rate)}


# Models and data.


def adamw(model: nn.Module, lr: float = 1e-3) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=lr)


def vit_and_digits() -> tuple[Any, Tensor, Tensor]:
    """A model, and the images and labels of 8 batches of 16."""
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=8, patch_size=4, embed_dim=32, depth=3, num_classes=10)
    images, labels = (each[:128].unflatten(0, (8, 16)).clone() for each in load_digits(8).train.tensors)
    return model, images, labels


def classify(model: nn.Module, images: Tensor, labels: Tensor) -> Loss:
    return lambda call: nn.functional.cross_entropy(model(images[call % len(images)]), labels[call % len(images)])


def language_model(kind: str, **settings: int) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **sizes, **settings)
    return AutoModelForCausalLM.from_config(config)


def predict_text(model: nn.Module) -> Loss:
    """The next byte of Python's own help text."""
    text = torch.tensor(list(topics["specialnames"].encode()[: 60 * 4 * 32])).view(60, 4, 32)
    return lambda call: nn.functional.cross_entropy(model(text[call]).logits[:, :-1].mT, text[call][:, 1:])


# Printing.


def describe(run: Run) -> str:
    lines = ["call     loss  loss_scale  grad_norm  update_ratio  largest weight_norm"]
    for call in range(0, len(run.metrics), run.updater.watch_every or 1):
        row, norms = run.metrics[call], run.figures("weight_norm", call)
        lines.append(f"{call:4}  {row['loss']:7.3f}  {row['loss_scale']:10.5g}  {row['grad_norm']:9.3g}")
        if norms:
            largest = max(norms, key=norms.__getitem__)
            lines[-1] += f"  {run.median_ratio(call):12.2g}  {norms[largest]:6.1f} {largest}"
    complaints = [f"UpdaterWarning: {message}" for message in run.warnings]
    complaints += [f"NonFiniteError: {run.error}"] if run.error else []
    wrapped = [textwrap.fill(each, 110, subsequent_indent="  ") for each in complaints]
    return "\n\n".join(["\n".join(lines), *wrapped, str(run.updater.report())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS, help="default: all")
    parser.add_argument("--mended", action="store_true", help="make the same runs without their faults")
    args = parser.parse_args()
    for name in [args.fault] if args.fault else FAULTS:
        title = f"{name}, mended" if args.mended else f"{name}: {FAULTS[name].__doc__}"
        print(f"## {title}\n\n{describe(FAULTS[name](not args.mended))}\n")


if __name__ == "__main__":
    main()
