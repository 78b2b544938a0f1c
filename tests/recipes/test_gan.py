import copy

import pytest
import torch
from comparing import distance, run_main, weights
from torch.nn.functional import binary_cross_entropy_with_logits

import gan
from helpers import no_warning

pytestmark = no_warning

BATCHES = torch.randn(8, 16, 2, generator=torch.Generator().manual_seed(0))


def networks():
    torch.manual_seed(0)
    return gan.mlp(gan.NOISE, 2), gan.mlp(2, 1)


def plain_loop(dtype):
    generator, discriminator = networks()
    average = None
    g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    g_scaler, d_scaler = (torch.amp.GradScaler("cpu", enabled=dtype is torch.float16) for _ in range(2))

    def forward(network, inputs):
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            return network(inputs)

    def judged(points, label):
        return binary_cross_entropy_with_logits(forward(discriminator, points).float(), torch.full((16, 1), label))

    def step(loss, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    for real in BATCHES:
        fake = forward(generator, torch.randn(16, gan.NOISE))
        step(judged(real, 1.0) + judged(fake.detach(), 0.0), d_optimizer, d_scaler)
        step(judged(fake, 1.0), g_optimizer, g_scaler)
        average = weights(generator) if average is None else 0.99 * average + 0.01 * weights(generator)
    return weights(generator), weights(discriminator), average


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("fp32", torch.float32, 1e-4), ("bf16-mixed", torch.bfloat16, 2e-2), ("fp16-mixed", torch.float16, 2e-2)],
)
def test_it_equals_the_plain_loop(precision, dtype, tolerance):
    generator, discriminator = networks()
    initial = copy.deepcopy([generator, discriminator, generator])
    average = gan.train(generator, discriminator, BATCHES, precision)
    for got, expected, before in zip((generator, discriminator, average), plain_loop(dtype), initial, strict=True):
        assert distance(weights(got), expected, weights(before)) < tolerance


def test_the_program_learns(monkeypatch, capsys):
    (line,) = run_main(gan, monkeypatch, capsys, "--steps", 400)
    assert float(line.split()[1]) == pytest.approx(2, abs=0.5)
