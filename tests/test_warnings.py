"""Every warning is an `UpdaterWarning`, is given once, and points at the user's line."""

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3

from helpers import Weights, batches, net, no_warning, plain_sgd, poisoned, run, through_a_file, warns_once
from updaters import SkipSpikes, UpdaterCudaWithScaler, UpdaterWarning, create_updater, create_updater_from_args


def test_it_is_a_user_warning():
    assert issubclass(UpdaterWarning, UserWarning)


@no_warning
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_healthy_run_gets_none(kind, dtype):
    updater = kind.build(net(batchnorm=True).to(dtype), "adamw", accum_steps=2, transforms=[SkipSpikes()])
    updater.scheduler = CosineLRScheduler(updater.optimizer, 10, t_in_epochs=False)
    updater.ema, updater.clip_value = ModelEmaV3(updater.model).float(), 1.0
    run(updater, [*batches(3), poisoned(batches(1)[0]), *batches(3)], weighted=True)
    updater.load_state_dict(through_a_file(updater.state_dict()))
    run(updater, batches(2))
    assert updater.num_updates == 4


CALLS = {
    "apply": lambda updater, loss: updater.apply(loss),
    "apply_closure": lambda updater, loss: updater.apply_closure(lambda: loss),
    "apply_gradients": lambda updater, loss: updater.apply_gradients(),
}


def lines_of(caught):
    return [(each.filename, each.lineno) for each in caught if each.category is UpdaterWarning]


@pytest.mark.parametrize("call", CALLS)
def test_it_points_at_the_line_of_any_call(call):
    model = Weights([0.0])
    with pytest.warns(UpdaterWarning, match="No trained parameter") as caught:
        CALLS[call](create_updater(model, plain_sgd()(model.parameters())), torch.ones((), requires_grad=True))
    assert lines_of(caught) == [(__file__, CALLS[call].__code__.co_firstlineno)]


BUILDS = {
    "class": lambda *pair: UpdaterCudaWithScaler(*pair),
    "factory": lambda *pair: create_updater(*pair),
    "flags": lambda *pair: create_updater_from_args(*pair, {}),
}


@pytest.mark.parametrize("build", BUILDS)
def test_it_points_at_the_line_of_any_way_to_build(build):
    model = net().bfloat16()
    with pytest.warns(UpdaterWarning, match="made to save memory") as caught:
        BUILDS[build](model, type("Sgd8bit", (torch.optim.SGD,), {})(model.parameters()))
    assert lines_of(caught) == [(__file__, BUILDS[build].__code__.co_firstlineno)]


def test_each_updater_gives_each_kind_once(kind):
    for _ in range(2):
        updater = kind.build(Weights([0.0]))
        with warns_once("No trained parameter"):
            for _ in range(3):
                updater.apply(torch.ones((), requires_grad=True, device=kind.device))
