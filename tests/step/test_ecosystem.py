"""Every optimizer in torch and timm, and some beyond, each against its own plain loop."""

import copy
from functools import partial

import pytest
import schedulefree
import torch
from timm.optim import create_optimizer_v2, list_optimizers
from torch import nn

from helpers import (
    Kind,
    assert_same_weights,
    batches,
    loss_of,
    net,
    norm_clip,
    on_any_torch,
    plain_loop,
    poisoned,
    run,
    stepped,
    through_a_file,
)
from updaters import UpdaterWithScaler

pytestmark = pytest.mark.filterwarnings(
    "error::updaters.UpdaterWarning", "ignore:Using backward.. with create_graph=True", "ignore:.*opt_einsum"
)

# L-BFGS is in test_closure.py and SparseAdam in test_clipping.py.
TORCH = [name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", "LBFGS", "SparseAdam")]
# These are thin names for apex's and bitsandbytes' optimizers, which need those packages and a GPU.
TIMM = [name for name in list_optimizers() if not name.startswith(("fused", "bnb"))]
MAKERS = {
    **{f"torch.{name}": partial(getattr(torch.optim, name), lr=0.01) for name in TORCH},
    **{name: partial(create_optimizer_v2, opt=name, lr=0.01) for name in (*TIMM, "lookahead_adam")},
}
# XLA compiles for each, so it gets those that keep unusual state.
ON_XLA = ("torch.NAdam", "torch.ASGD", "torch.Rprop", "torch.Muon", "lookahead_adam", "adan", "mars", "radam")


def matrices(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False))


def maker(name):
    return lambda parameters: MAKERS[name](list(parameters))


@pytest.fixture(autouse=True)
def _no_compiling():
    with torch.compiler.set_stance("force_eager"):  # Kron compiles its step, which takes half a minute.
        yield


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        torchs = [name for name in MAKERS if name.startswith("torch.")]
        names = [*torchs, *on_any_torch(name for name in MAKERS if name not in torchs)]
        metafunc.parametrize("name", ON_XLA if metafunc.config.getoption("--xla") else names)


def test_each_equals_its_plain_loop_with_a_scaler_a_clip_and_a_skip(scaled_kind, name):
    good = batches(7)
    updater = scaled_kind.build(matrices(), maker(name), clip_value=0.5)
    torch.manual_seed(1)
    run(updater, [poisoned(good[0]), *good[:5], poisoned(good[0]), *good[5:]])
    # Kron and Adahessian draw random numbers on the device, so a GPU's reference has to run there too.
    model = matrices().to("cpu" if scaled_kind.device == "xla" else scaled_kind.device)
    torch.manual_seed(1)
    plain_loop(good, maker(name), model, norm_clip(0.5))
    assert updater.num_updates == 7
    assert not torch.equal(model[0].weight.cpu(), matrices()[0].weight)
    # Muon orthogonalises in bfloat16, which magnifies the last digit of the clip.
    assert_same_weights(updater.model, model, atol=2e-3 if "muon" in name.lower() else 2e-5)


def test_each_resumes_bit_for_bit_over_masters(name):
    eager, data = Kind(UpdaterWithScaler, "cpu"), batches(8)
    if name == "adahessian":
        with pytest.raises(ValueError, match=r"not in the graph.*mixed precision"):
            eager.build(matrices().bfloat16(), maker(name))
        return
    first, second = (eager.build(matrices(seed).bfloat16(), maker(name)) for seed in (0, 1))
    run(first, data[:3])
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(through_a_file(first.state_dict()))
    for updater in (first, second):
        torch.manual_seed(1)
        run(updater, data[3:])
    ends = [nn.ParameterList(stepped(updater)) for updater in (first, second)]
    assert_same_weights(*ends, atol=0, rtol=0)


def test_second_order_curvature_is_that_of_the_weighted_mean(kind):
    kind.not_on_xla("Adahessian draws from a generator on the device")
    data, make = batches(2, sizes=(2, 6)), partial(create_optimizer_v2, opt="adahessian", lr=0.1)
    updater = kind.build(matrices(), lambda parameters: make(list(parameters)), accum_steps=2)
    run(updater, data, weighted=True)
    whole = [tuple(map(torch.cat, zip(*data, strict=True)))]
    reference = plain_loop(whole, lambda parameters: make(list(parameters)), matrices().to(kind.device))
    assert_same_weights(updater.model, reference, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_schedule_free_with_its_switch_to_evaluation(kind, dtype):
    def make(parameters):
        made.append(schedulefree.AdamWScheduleFree(parameters, lr=0.1, foreach=False))
        made[-1].train()
        return made[-1]

    made, good = [], batches(5)
    updater = kind.build(net().to(dtype), make)
    run(updater, [*good[:2], poisoned(good[0]), *good[2:]])
    reference = plain_loop(good, make)
    before = copy.deepcopy(reference)
    for optimizer in made:
        optimizer.eval()
    updater.sync_weights()
    assert (reference[0].weight - before[0].weight).abs().max() > 0.01
    assert_same_weights(updater.model, reference, atol=1e-5 if dtype is torch.float32 else 9e-3)


def test_muon_beside_adamw(kind):
    def make(parameters):
        parameters = list(parameters)
        muon = torch.optim.Muon([each for each in parameters if each.ndim == 2], lr=0.02)
        return [muon, torch.optim.AdamW([each for each in parameters if each.ndim != 2], lr=0.02)]

    good, model = batches(3), net()
    updater, optimizers = kind.build(optimizer=make, clip_value=0.5), make(model.parameters())
    run(updater, [good[0], poisoned(good[0]), *good[1:]])
    for batch in good:
        loss_of(model, batch).backward()
        norm_clip(0.5)(list(model.parameters()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(updater.model, model, atol=2e-3)


@pytest.mark.filterwarnings("error:The parameters already have gradients")
def test_a_gan_with_two_updaters(kind):
    def train(forger, critic, step):
        for noise, real in batches(3):
            noise, real = (each.to(critic.weight.device) for each in (noise, real))
            fake = forger(noise)
            step(1, nn.functional.softplus(critic(fake.detach()) - critic(real)).mean())
            step(0, nn.functional.softplus(-critic(fake)).mean())

    def plain_step(index, loss):
        optimizers[index].zero_grad()
        loss.backward()
        optimizers[index].step()

    def step(index, loss):
        updaters[index].apply(loss, inputs=list(ours[index].parameters()))

    theirs = [net(), nn.Linear(3, 1, bias=False)]
    ours = copy.deepcopy(theirs)
    optimizers = [torch.optim.RMSprop(each.parameters(), eps=0.01) for each in theirs]
    updaters = [kind.build(each, partial(torch.optim.RMSprop, eps=0.01)) for each in ours]
    train(*theirs, plain_step)
    train(*ours, step)
    assert_same_weights(nn.ModuleList(ours), nn.ModuleList(theirs))
