"""A GAN that learns a ring of points, with one updater for each network.

python recipes/gan.py --precision fp16-mixed
"""

import argparse
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from updaters import create_updater, resolve_device

NOISE = 8


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def train(generator: nn.Module, discriminator: nn.Module, batches: Iterable[Tensor], precision: str) -> AveragedModel:
    """Returns the moving average of the generator, which is the one to sample from."""
    average = AveragedModel(generator, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    # In float16 each updater has a loss scale of its own, so an overflow in one network leaves the other's alone.
    g_updater = create_updater(generator, g_optimizer, precision=precision, ema=average)
    d_updater = create_updater(discriminator, d_optimizer, precision=precision)

    for real in batches:
        with g_updater.autocast():
            fake = generator(torch.randn(len(real), NOISE, device=real.device))

        with d_updater.autocast():
            d_loss = softplus(-discriminator(real).float()).mean()
            d_loss += softplus(discriminator(fake.detach()).float()).mean()
        d_updater.apply(d_loss)

        with g_updater.autocast():
            g_loss = softplus(-discriminator(fake).float()).mean()
        # This loss reaches the generator through the discriminator. `inputs=` keeps its gradients out of the
        # discriminator, whose next update they would join, and saves the work of computing them.
        g_updater.apply(g_loss, inputs=list(generator.parameters()))

    d_updater.flush()
    g_updater.flush()  # On a GPU the average trails by one update until here.
    return average


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a GAN on a ring of radius 2.")
    parser.add_argument("--precision", default="fp32", choices=("fp32", "bf16-mixed", "fp16-mixed"))
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = resolve_device()
    rings = (2 * normalize(torch.randn(128, 2, device=device)) for _ in range(args.steps))
    average = train(mlp(NOISE, 2).to(device), mlp(2, 1).to(device), rings, args.precision)
    with torch.no_grad():
        spread, radius = torch.std_mean(average(torch.randn(1000, NOISE, device=device)).norm(dim=1))
    print(f"radius {radius.item():.2f} +- {spread.item():.2f}")


if __name__ == "__main__":
    main()
