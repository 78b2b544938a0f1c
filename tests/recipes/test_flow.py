import copy

import pytest
import torch
from comparing import distance, run_main, weights

import flow
from helpers import no_warning

pytestmark = no_warning

BATCHES = torch.randn(20, 16, 2, generator=torch.Generator().manual_seed(0))
EXPONENTS = (16.97, 6.94)  # Karras et al. give these for the relative widths 0.05 and 0.10.


def network(dtype):
    torch.manual_seed(0)
    return flow.Velocity(16).to(dtype)


def plain_loop(dtype, lr):
    """The last weights and the two averages, from a float32 copy of the model that the optimizer trains."""
    model = network(dtype)
    master = copy.deepcopy(model).float()
    optimizer = torch.optim.Adam(master.parameters(), lr=lr, betas=(0.9, 0.99))

    def project():
        for layer in master.layers:
            layer.data = torch.nn.functional.rms_norm(layer.data, layer.shape[1:], eps=0)
        model.load_state_dict(master.state_dict())

    project()
    initial, history = weights(master), []
    for data in BATCHES:
        noise, time = torch.randn(16, 2), torch.rand(16, 1)
        loss = (model(torch.lerp(noise, data, time), time) - (data - noise)).square().mean()
        for precise, grad in zip(master.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            precise.grad = grad.float()
        optimizer.step()
        history.append(weights(master))
        project()
    # Each update counts with its share of the area under t**exponent. No running average is involved.
    times = torch.linspace(0, 1, len(history) + 1, dtype=torch.float64)
    return initial, [weights(master), *((times ** (each + 1)).diff() @ torch.stack(history) for each in EXPONENTS)]


# At a rate of 1e-4 a step is below bfloat16's last digit, so normalising the rounded weights would undo it.
@pytest.mark.parametrize(
    ("dtype", "lr", "tolerance"),
    [(torch.float32, 0.05, 1e-4), (torch.bfloat16, 0.05, 2e-3), (torch.bfloat16, 1e-4, 2e-3)],
    ids=str,
)
def test_the_weights_and_both_averages_equal_the_plain_loop(dtype, lr, tolerance):
    updater = flow.train(network(dtype), BATCHES, lr)
    initial, references = plain_loop(dtype, lr)
    for average, expected in zip((None, 0, 1), references, strict=True):
        got = torch.cat([each.flatten() for each in updater.export_weights(average=average).values()])
        assert distance(got, expected, initial) < tolerance


def test_the_program_learns_and_samples_from_each_average(monkeypatch, capsys):
    lines = run_main(flow, monkeypatch, capsys, "--steps", 400)
    figures = [(float(line.split()[-3]), float(line.split()[-1])) for line in lines]
    assert len(set(figures)) == 3
    for radius, spread in figures[1:]:
        assert radius == pytest.approx(2, abs=0.15)
        assert spread < 0.3  # The noise has 0.66.
