"""`save` and `load` in one process."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from timm.optim import create_optimizer_v2, list_optimizers
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from folders import DATA, STORAGES, Net, adamw, build, summary, train
from helpers import Kind, assert_identical, everything, loss_of, net, no_warning, on_any_torch, peak_bytes, warns_once
from updaters import Average, Updater

EAGER = Kind(Updater, "cpu")
TORCH = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
TIMM = [name for name in list_optimizers() if not name.startswith(("fused", "bnb"))]  # Those need a GPU.


@no_warning
@pytest.mark.parametrize("storage", STORAGES)
def test_a_run_resumes_bit_for_bit_from_an_open_window(kind, storage, tmp_path):
    if storage == "8-bit":
        kind.not_on_xla("XLA has no 8-bit state")
    first, second = (build(kind, storage, seed, accum_steps=2) for seed in (0, 1))
    train(first, DATA[:3]).save(tmp_path, {"epoch": 2, "random": {1: torch.arange(3), "1": torch.ones(2)}})
    assert_identical(second.load(tmp_path), {"epoch": 2, "random": {1: torch.arange(3), "1": torch.ones(2)}})
    assert_identical(summary(train(second, DATA[3:])), summary(train(first, DATA[3:])))


def test_a_run_goes_back_with_its_ema_and_statistics(kind, tmp_path):
    model = net(batchnorm=True).to(kind.device)
    updater = train(kind.build(model, "adamw", ema=ModelEmaV3(model, decay=0.5)), DATA[:2])
    updater.save(tmp_path)
    saved = everything(updater)
    assert train(updater, DATA[2:4]).load(tmp_path) is None
    assert_identical(everything(updater), saved)


@pytest.mark.parametrize("storage", ["plain", "masters"])
def test_a_run_moves_from_the_cpu_to_any_class_and_back(kind, storage, tmp_path):
    first, second = train(build(EAGER, storage), DATA[:2]), build(kind, storage, seed=1)
    for source, target in [(first, second), (second, first)]:
        source.save(tmp_path)
        target.load(tmp_path)
        assert_identical(summary(target), summary(source))
        train(target, DATA[2:3])


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(STORAGES, 2)))
def test_another_storage_gets_the_precise_weights_and_the_state(old, new, tmp_path):
    first, second = train(build(EAGER, old), DATA[:3]), build(EAGER, new, seed=1)
    first.save(tmp_path)
    second.load(tmp_path)
    actual, expected = summary(second), summary(first)
    for each in (actual, expected):  # A buffer has no master.
        del each["weights"]["shift"], each["average"]["shift"]
    for got, wanted in zip(*(itertools.chain(*x.pop("moments")) for x in (actual, expected)), strict=True):
        assert (got - wanted).abs().max() <= (0.02 if new == "8-bit" else 1e-6) * wanted.abs().max()
    torch.testing.assert_close(actual, expected, atol=0, rtol=2**-15 if "8-bit" in (old, new) else 0)
    assert train(second, DATA[3:]).report().updates == 3


def test_eight_bit_state_keeps_its_order_in_memory(tmp_path):
    def make(seed, bits):
        torch.manual_seed(seed)
        return EAGER.build(nn.Conv2d(16, 32, 3).to(memory_format=torch.channels_last), adamw, state_bits=bits)

    first, second = make(0, 8), make(1, 8)
    first.apply(first.model(torch.randn(2, 16, 3, 3)).square().sum())
    first.save(tmp_path)
    second.load(tmp_path)
    assert_identical(everything(second), everything(first))


def test_parameters_groups_and_their_schedule_are_matched_by_name(tmp_path):
    def make(seed, order):
        model = Net(seed, torch.bfloat16)
        groups = [
            {"params": list(x.parameters())[::order], "lr": lr} for x, lr in [(model.up, 0.1), (model.down, 0.01)]
        ]
        optimizer = adamw(groups[::order])
        return Updater(model, optimizer, scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n))

    first, second = train(make(0, 1), DATA[:3]), make(1, -1)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_identical(train(second, DATA[3:]).export_weights(), train(first, DATA[3:]).export_weights())


@pytest.mark.parametrize("optimizer", [adamw, torch.optim.Adagrad])
@pytest.mark.parametrize("listed", [True, False], ids=["frozen in the optimizer", "left out"])
def test_layers_may_be_frozen_and_thawed(optimizer, listed, tmp_path):
    def make(seed, frozen):
        model = Net(seed, torch.bfloat16)
        model.get_submodule(frozen).requires_grad_(False)
        return Updater(model, optimizer([x for x in model.parameters() if listed or x.requires_grad]))

    first, second = train(make(0, "up"), DATA[:3]), make(1, "down")
    first.save(tmp_path)
    second.load(tmp_path)
    assert_identical(second.model.state_dict(), first.model.state_dict())
    train(second, DATA[3:4])
    steps = {tuple(param.shape): int(state["step"]) for param, state in second.optimizer.state.items()}
    assert (steps[64, 4], steps[68, 64]) == (4, 1)
    assert torch.equal(second.model.down.weight, first.model.down.weight)


def make_any(name, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(4, 64, sparse=name == "SparseAdam"), nn.Linear(64, 64, bias=False))
    params = list((model[0] if name == "SparseAdam" else model).parameters())
    if name == "AdamW8bit":
        return Updater(model, pytest.importorskip("torchao.optim").AdamW8bit(params))
    make = getattr(torch.optim, name) if name in TORCH else lambda x, lr: create_optimizer_v2(x, name, lr=lr)
    return Updater(model, make(params, lr=0.01))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True", "ignore:.*opt_einsum")
@pytest.mark.parametrize("name", [*TORCH, *on_any_torch(TIMM), "lookahead_adam", "AdamW8bit"])
def test_every_optimizer_resumes_in_an_updater_that_has_made_no_update(name, tmp_path):
    def go_on(updater):
        def loss():
            return updater.model(torch.arange(4)).sin().square().mean()

        torch.manual_seed(2)
        with torch.compiler.set_stance("force_eager"):
            for _ in range(3):
                updater.apply_closure(loss) if name == "LBFGS" else updater.apply(loss())
        return updater.export_weights()

    first, second, reference = make_any(name, 0), make_any(name, 1), make_any(name, 1)
    go_on(first)
    first.save(tmp_path)
    second.load(tmp_path)
    if name == "adahessian":  # Its own `state_dict()` leaves out its random generator.
        reference.model.load_state_dict(first.model.state_dict())
        reference.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert_identical(go_on(second), go_on(reference if name == "adahessian" else first))


class Odd(nn.Module):
    """A tied weight, and state that the module makes up as it is saved."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.a, self.b, self.notes = nn.Linear(4, 4), nn.Linear(4, 4), {"seed": torch.zeros(seed + 2)}
        self.b.weight = self.a.weight

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_tied_weights_extra_state_and_tensors_outside_the_model_arrive_with_all_digits(tmp_path):
    def make(seed, dtype):
        model, outside = Odd(seed).to(dtype), nn.Parameter(torch.randn(4, dtype=dtype))
        return Updater(torch.compile(model) if seed else model, adamw([*model.parameters(), outside])), outside

    (first, outside), (second, _) = make(0, torch.bfloat16), make(1, torch.float32)
    first.apply(first.model.b(first.model.a(outside)).sum())
    first.save(tmp_path)
    second.load(tmp_path)
    assert_identical(second.export_weights(), first.export_weights())


def test_torch_reads_the_folder(tmp_path):
    updater, model = train(build(EAGER), DATA[:2]), Net(seed=1)
    updater.save(tmp_path / "run")
    dcp.load({"model": model}, checkpoint_id=tmp_path / "run", no_dist=True)
    assert_identical(model.state_dict(), updater.model.state_dict())
    dcp_to_torch_save(tmp_path / "run", tmp_path / "merged.pt")
    state = torch.load(tmp_path / "merged.pt", weights_only=False)["optimizers"]["0"]["state"]["up.weight"]
    assert_identical(state, updater.optimizer.state[updater.model.up.weight])


def wider(model):
    model.first = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 64))
    return model


def regained(model):
    model.gain = nn.Parameter(torch.ones(3))
    return model


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"wrap": wider}, "its model lacks first.0.weight"),
        ({"wrap": regained}, r"gain has shape \(3,\), and was saved with \(1,\)"),
        ({"optimizer": "rmsprop"}, "not from a RMSprop"),
        ({"averages": [Average(0.5)]}, "decay=0.9"),
    ],
)
def test_what_does_not_fit_changes_nothing(changes, words, tmp_path):
    train(build(EAGER), DATA[:2]).save(tmp_path)
    updater = train(build(EAGER, seed=1, **changes), DATA[:1])
    before = everything(updater)
    with pytest.raises(ValueError, match=words):
        updater.load(tmp_path)
    assert_identical(everything(updater), before)


def test_without_strict_what_both_have_is_loaded(tmp_path):
    first, second = train(build(EAGER), DATA[:2]), build(EAGER, seed=1, wrap=wider, transforms=[])
    first.save(tmp_path)
    with warns_once("lacks first.0.weight.*unknown first.weight.*SkipSpikes"):
        second.load(tmp_path, strict=False)
    assert torch.equal(second.model.up.weight, first.model.up.weight)
    assert train(second, DATA[2:]).num_updates == 6


def test_a_moment_that_is_not_finite_gets_a_warning(tmp_path):
    updater = train(build(EAGER), DATA[:1])
    updater.optimizer.state[updater.model.up.weight]["exp_avg"][0, 0] = torch.nan
    updater.save(tmp_path)
    with warns_once("exp_avg of up.weight is not finite"):
        updater.load(tmp_path)


@pytest.mark.parametrize("bits", [32, 8])
def test_neither_call_holds_a_second_copy(bits, tmp_path):
    def make(bits):
        model = nn.Sequential(nn.Linear(4, 128), *(nn.Linear(128, 128) for _ in range(30)), nn.Linear(128, 3))
        return Updater(model.bfloat16(), adamw(model.parameters()), state_bits=bits)

    first, second, largest = make(32), make(bits), 4 * 128 * 128
    first.apply(loss_of(first.model, DATA[0]))
    assert peak_bytes(lambda: (torch.ones(1), first.save(tmp_path))) < 4 * largest
    state = 30 * largest * {32: 2, 8: 3.125 / 4}[bits]
    assert state < peak_bytes(lambda: second.load(tmp_path)) < state + 12 * largest
