"""What a run has logged, and its plot."""

import math
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure

from updaters import StepResult

from .layers import Layers, by_layer


@dataclass
class History:
    epochs: list[dict[str, float]] = field(default_factory=list)
    """The rows of summary.csv."""
    loss: list[float] = field(default_factory=list)
    grad_norm: list[float] = field(default_factory=list)
    loss_scale: list[float] = field(default_factory=list)
    skipped: list[bool] = field(default_factory=list)
    layers: dict[int, Layers] = field(default_factory=dict)
    """For the updates that were watched, by their place in the lists above."""
    current: dict[str, float] = field(default_factory=dict)
    """Of an epoch that has not ended: its first rate and update, its ranks, and the images that they have seen."""

    def add(self, result: StepResult | None) -> None:
        if result is None or result.accumulated:
            return
        metrics = result.metrics()
        if layers := by_layer(metrics):
            self.layers[len(self.loss)] = layers
        self.loss.append(metrics["loss"])
        self.grad_norm.append(metrics["grad_norm"])
        self.loss_scale.append(metrics["loss_scale"])
        self.skipped.append(bool(metrics["skipped"]))

    def begin_epoch(self, lr: float, ranks: int) -> None:
        """Or go on with the one that was stopped."""
        self.current = {"lr": lr, "update": len(self.loss), "images": 0, **self.current, "ranks": ranks}

    def end_epoch(self, eval_loss: float, eval_top1: float) -> dict[str, float]:
        """Returns its row."""
        losses = [loss for loss in self.loss[int(self.current["update"]) :] if math.isfinite(loss)]
        row = {"epoch": len(self.epochs), "train_loss": sum(losses) / len(losses) if losses else math.nan}
        self.epochs.append(row | {"eval_loss": eval_loss, "eval_top1": eval_top1, "lr": self.current["lr"]})
        self.current = {}
        return self.epochs[-1]

    def updates_made(self, per_epoch: int, images_per_update: int) -> int:
        """The real updates so far, had all epochs and updates been of these lengths."""
        attempts = len(self.epochs) * per_epoch + self.current.get("images", 0) / images_per_update
        return round(attempts * self.skipped.count(False) / len(self.skipped))

    def plot(self) -> Any:
        figure = Figure(figsize=(8, 7))
        figure.subplots_adjust(left=0.12, right=0.97, top=0.97, bottom=0.08, hspace=0.1)
        curves = {"loss": self.loss, "gradient norm": self.grad_norm, "loss scale": self.loss_scale}
        skips = [index for index, skipped in enumerate(self.skipped) if skipped]
        for axes, (label, values) in zip(figure.subplots(3, sharex=True), curves.items(), strict=True):
            axes.plot(values, linewidth=1)
            marks = f"skipped updates ({len(skips)})"
            axes.vlines(skips, 0, 1, transform=axes.get_xaxis_transform(), color="red", alpha=0.4, label=marks)
            axes.set_ylabel(label)
            if label != "loss scale" and any(0 < value < math.inf for value in values):
                axes.set_yscale("log")
                axes.minorticks_off()
        axes.set_xlabel("update")
        axes.legend(loc="upper right")
        return figure
