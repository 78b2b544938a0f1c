"""What the recipes' tests share."""

import sys

import torch


def weights(*modules):
    return torch.cat([each.detach().flatten().double() for module in modules for each in module.parameters()])


def distance(got, expected, initial):
    """Between two vectors of weights, as a share of how far training moved them."""
    return ((got - expected).norm() / (expected - initial).norm()).item()


def run_main(recipe, monkeypatch, capsys, *arguments):
    """The lines that a recipe prints."""
    monkeypatch.setattr(sys, "argv", [recipe.__file__, *map(str, arguments)])
    recipe.main()
    return capsys.readouterr().out.splitlines()
