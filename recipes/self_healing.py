"""A run that heals itself: it skips an update whose loss is a spike, and rolls back if the loss stays high.

The program seeds three faults in a small language model, and prints the held-out loss under three guards.

python recipes/self_healing.py --seeds 1 2
"""

import argparse
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from nanogpt import GPT
from updaters import Gradients, SkipSpikes, Updater, create_updater, resolve_device

GUARDS = ("clip alone", "SkipSpikes", "recipe")
FAULTS = ("no fault", "degenerate batches", "random tokens", "ruinous update")
CHECK_EVERY = 10


@dataclass
class SkipLossSpikes:
    """Vetoes an update whose loss is far from the running mean of the accepted ones. The loss must be positive.

    A batch of padding can have a loss near 0. That counts too, since it would drag the mean below the healthy losses.
    """

    above: float = 1.5
    below: float = 0.5
    warmup: int = 50
    """So many updates pass unjudged, while the loss falls faster than the mean can follow."""
    mean: Tensor = field(default_factory=lambda: torch.zeros(()))

    def __call__(self, grads: Gradients) -> Tensor:
        # The decision stays in tensors, so the host does not wait for the device.
        loss, mean = grads.loss.float(), self.mean.to(grads.loss.device)
        far = (loss > self.above * mean) | (loss < self.below * mean)
        spike = (far & (grads.num_updates >= self.warmup)) | ~loss.isfinite()
        moved = mean.lerp(loss, max(0.1, 1 / (grads.num_updates + 1)))
        self.mean = torch.where(spike | grads.nonfinite, mean, moved)
        return spike

    def state_dict(self) -> dict[str, float]:
        return {"mean": self.mean.item()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.mean = torch.tensor(state["mean"])


class Rollback:
    """Keeps the last two healthy states in `folder`. Call `check` every few updates, and after the last one.

    A high training loss may be the fault of the batches or of the weights. `probe` tells them apart: it returns the
    loss on one fixed batch that is known to be good, which only bad weights can raise.
    """

    def __init__(
        self, updater: Updater, folder: str, probe: Callable[[], float], tolerance: float = 1.1, patience: int = 10
    ) -> None:
        self.updater, self.probe, self.tolerance, self.patience = updater, probe, tolerance, patience
        self.folder, self.rollbacks, self.idle_checks = folder, 0, 0
        self.take_snapshot(probe())

    def take_snapshot(self, loss: float) -> None:
        self.updater.save(self.folder, extra={"loss": loss}, keep=2, background=True)
        self.loss, self.num_updates = loss, self.updater.num_updates

    def check(self) -> None:
        self.updater.flush()
        loss = self.probe()
        if not loss <= self.tolerance * self.loss:  # A NaN is too high as well.
            # This takes the one saved last, or if that is damaged, the one before. Random numbers go back too.
            self.loss, self.num_updates = self.updater.load(self.folder)["loss"], self.updater.num_updates
            self.rollbacks += 1
        if self.updater.num_updates > self.num_updates:
            self.take_snapshot(loss)
            self.idle_checks = 0
            return
        self.idle_checks += 1
        if self.idle_checks >= self.patience:
            raise RuntimeError(
                f"For {self.idle_checks} checks, every update after number {self.num_updates} was skipped or rolled "
                "back. Lower the learning rate, or if the data has changed for good, widen SkipLossSpikes's bounds."
            )


@torch.no_grad()
def evaluate(model: nn.Module, rows: Tensor) -> float:
    """The model has no dropout, so it can stay in training mode."""
    return float(model(rows[:, :-1], rows[:, 1:]))


def train(model: nn.Module, steps: Iterable[tuple[Tensor, float]], guard: str, probe: Tensor) -> tuple[int, int]:
    """Takes batches with their learning rates, and returns the numbers of skipped updates and of rollbacks."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    transforms: dict[str, list] = {"clip alone": [], "SkipSpikes": [SkipSpikes()], "recipe": [SkipLossSpikes()]}
    updater = create_updater(model, optimizer, clip_value=1.0, transforms=transforms[guard])

    with TemporaryDirectory() as folder, closing(updater):  # `close` waits for the last save.
        rollback = Rollback(updater, folder, lambda: evaluate(model, probe)) if guard == "recipe" else None
        for step, (rows, lr) in enumerate(steps):
            if rollback and step and step % CHECK_EVERY == 0:
                rollback.check()  # The data and the schedule go on, so the run does not meet the same fault again.
            optimizer.param_groups[0]["lr"] = lr
            updater.apply(model(rows[:, :-1], rows[:, 1:]))
        if rollback:
            rollback.check()
        updater.flush()
        return updater.report().skipped, rollback.rollbacks if rollback else 0


def faulty_steps(text: Tensor, count: int, fault: str, seed: int) -> Iterator[tuple[Tensor, float]]:
    """Batches with their learning rates. Outside the fault, they depend on the seed alone."""
    chance = torch.Generator().manual_seed(seed)
    windows = text.unfold(0, 33, 1)
    start = int(torch.randint(count * 6 // 10, count * 7 // 10, (), generator=chance))
    for step in range(count):
        rows = windows[torch.randint(len(windows), (16,), generator=chance)]
        noise = torch.randint(256, rows.shape, generator=chance).to(rows.device)
        lr = 5e-3 * min((step + 1) / 20, 0.1 + 0.9 * math.cos(step / count * math.pi / 2) ** 2)
        if fault == "degenerate batches" and start <= step < start + count // 30:
            rows = rows[0, 0].expand_as(rows)  # One byte of the text fills the whole batch.
        if fault == "random tokens" and start <= step < start + count // 30:
            rows = noise
        if fault == "ruinous update" and step == start:
            lr *= 300
        yield rows, lr


def run(guard: str, fault: str, seed: int, count: int) -> tuple[float, int, int]:
    """Trains on the bytes of Python's help. Returns the held-out loss, the skipped updates and the rollbacks."""
    device = resolve_device()
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=device)
    pages = text.unfold(0, 3300, 3300)
    held = torch.arange(len(pages), device=device) % 20 == 0
    training, held_out = pages[~held].flatten(), pages[held].view(-1, 33)
    probe = training.view(-1, 33)[::400]

    torch.manual_seed(seed)
    model = GPT().to(device)
    counts = train(model, faulty_steps(training, count, fault, seed), guard, probe)
    return evaluate(model, held_out), *counts


def main() -> None:
    parser = argparse.ArgumentParser(description="Seed three faults in a small language model, under three guards.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--steps", type=int, default=600, help="batches in each run")
    args = parser.parse_args()
    if args.steps < 30:
        parser.error("--steps must be 30 or more, since a fault lasts for a thirtieth of the run.")

    for seed in args.seeds:
        clean = None
        for fault in FAULTS:
            for guard in GUARDS:
                loss, skipped, rollbacks = run(guard, fault, seed, args.steps)
                clean = clean or loss  # The first run has no fault, and the clip alone.
                figures = f"loss {loss:.3f} {loss / clean - 1:+7.1%}  skipped {skipped:2}  rollbacks {rollbacks}"
                print(f"seed {seed}  {fault:18}  {guard:10}  {figures}", flush=True)


if __name__ == "__main__":
    main()
