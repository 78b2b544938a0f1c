"""A tensor has one name, which is that of an export."""

import math

import pytest
import torch

from updaters import NonFiniteError


def test_in_transforms_metrics_edits_errors_and_checkpoints(kind):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(1, 1, bias=False)}).bfloat16().to(kind.device)
    scale, seen, edited = torch.ones((), device=kind.device, requires_grad=True), [], []
    updater = kind.build(
        torch.compile(model),
        lambda params: torch.optim.SGD([*params, scale]),
        transforms=[lambda grads: seen.extend(name for name, _ in grads.named_parameters())],
        watch_every=1,
        max_skips=1,
    )
    metrics = updater.apply(model.fc.weight.sum() * scale).metrics()
    updater.edit_weights(lambda name, _: edited.append(name))
    watched = [key.removeprefix("grad_norm/") for key in metrics if key.startswith("grad_norm/")]
    saved = list(updater.state_dict()["updater"]["parameters"])
    assert seen == edited == watched == saved == list(updater.export_weights()) == ["fc.weight", "outside_model.0"]
    with pytest.raises(NonFiniteError, match=r"of outside_model\.0, fc\.weight were"):
        updater.apply(model.fc.weight.sum() * scale * math.nan)
        updater.flush()
