"""Flow matching on a ring of points, with EDM2's forced weight normalisation and two power-function averages.

Both methods are from Karras et al., https://arxiv.org/abs/2312.02696.

python recipes/flow.py --dtype bfloat16
"""

import argparse
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, mse_loss, normalize, silu

from updaters import Average, Updater, create_updater, resolve_device

SIGMA_RELS = (0.05, 0.10)


class Velocity(nn.Module):
    """An MLP that normalises each row of its weights on use, so their length never reaches the output."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        shapes = (width, 4), (width, width), (width, width), (2, width)
        self.layers = nn.ParameterList(torch.randn(shape) for shape in shapes)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, points: Tensor, time: Tensor) -> Tensor:
        # The constant input stands in for the biases.
        hidden = torch.cat([points, 4 * time - 2, torch.ones_like(time)], dim=1).to(self.gain.dtype)
        for index, weight in enumerate(self.layers):
            hidden = silu(hidden) / 0.596 if index else hidden  # The divisor keeps a standard normal's magnitude.
            hidden = linear(hidden, normalize(weight.float()).to(hidden.dtype))
        return (self.gain * hidden).float()


def force_norm(name: str, weight: Tensor) -> None:
    """Gives each row a root mean square of 1. Rows that grew would lower their own effective learning rate."""
    if name.startswith("layers."):
        weight.div_(weight.square().mean(dim=1, keepdim=True).sqrt())


def flow_loss(model: nn.Module, data: Tensor) -> Tensor:
    """The model learns the velocity of a straight path from noise, at time 0, to the data, at time 1."""
    noise, time = torch.randn_like(data), torch.rand_like(data[:, :1])
    return mse_loss(model(noise.lerp(data, time), time), data - noise)


def train(model: nn.Module, batches: Iterable[Tensor], lr: float = 0.05) -> Updater:
    """Returns the updater, which holds the precise weights and their averages."""
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, betas=(0.9, 0.99))
    updater = create_updater(model, optimizer, averages=[Average(sigma_rel=each) for each in SIGMA_RELS])
    updater.edit_weights(force_norm)
    for data in batches:
        updater.apply(flow_loss(model, data))
        updater.edit_weights(force_norm)  # It edits the precise weights, so a bfloat16 model loses no digits.
    updater.flush()
    return updater


@torch.no_grad()
def sample(model: nn.Module, points: Tensor, steps: int = 50) -> Tensor:
    """Carries noise to the data with Euler's method."""
    for step in range(steps):
        points = points + model(points, torch.full_like(points[:, :1], step / steps)) / steps
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a flow model on a ring of radius 2.")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more.")

    torch.manual_seed(0)
    device = resolve_device()
    model = Velocity().to(device, getattr(torch, args.dtype))
    updater = train(model, (2 * normalize(torch.randn(256, 2, device=device)) for _ in range(args.steps)))
    noise = torch.randn(2000, 2, device=device)

    def show(label: str) -> None:
        spread, radius = torch.std_mean(sample(model, noise).norm(dim=1))
        print(f"{label}: radius {radius.item():.3f} +- {spread.item():.3f}")

    show("last weights")
    for index, sigma_rel in enumerate(SIGMA_RELS):
        with updater.averaged(index):
            show(f"sigma_rel {sigma_rel:.2f}")


if __name__ == "__main__":
    main()
