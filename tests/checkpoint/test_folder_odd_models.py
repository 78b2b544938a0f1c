"""`save` and `load` for models that take part in their own loading, and for runs that were built in another way."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from folders import adamw
from helpers import assert_identical, everything, warns_once
from updaters import Updater

INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def train(updater):
    for _ in range(3):
        updater.apply(updater.model(INPUTS).square().mean())
    return updater


class Cached(nn.Linear):
    """A load hook computes what the forward pass needs."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("basis", torch.randn(4, 4))
        self.register_load_state_dict_post_hook(Cached.refresh)
        self.refresh()

    def refresh(self, *_):
        self.rotation = torch.linalg.qr(self.basis)[0]

    def forward(self, inputs):
        return super().forward(inputs @ self.rotation)


class Migrating(nn.Linear):
    """It takes a state without a version for an old one."""

    def __init__(self):
        super().__init__(4, 4)
        self.gain = torch.rand(())

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}gain"] = self.gain.clone()

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.gain = state.pop(f"{prefix}gain") * (1 if "version" in metadata else 2)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Noted(nn.Linear):
    def __init__(self, vocabulary=0):
        super().__init__(4, 4)
        self.notes, self.vocabulary = torch.randn(4), vocabulary

    def get_extra_state(self):
        return {"notes": self.notes, "vocabulary": self.vocabulary}

    def set_extra_state(self, state):
        self.notes.copy_(state["notes"])
        if state["vocabulary"] != self.vocabulary:
            raise ValueError("another vocabulary")


class Observing(nn.Linear):
    """As an observer for quantization does, it sizes a buffer in its first pass or in a load."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("peak", torch.zeros(1))

    def forward(self, inputs):
        outputs = super().forward(inputs)
        self.peak = torch.maximum(self.peak, outputs.detach().amax(0))
        return outputs / (1 + self.peak)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.peak.resize_as_(state[f"{prefix}peak"])
        super()._load_from_state_dict(state, prefix, *rest)


def build(make, seed, ema=False):
    torch.manual_seed(seed)
    model = make()
    return Updater(model, adamw(model.parameters()), ema=AveragedModel(model) if ema else None)


@pytest.mark.parametrize(
    ("make", "ema"), [(Cached, False), (Migrating, False), (Observing, False), (Noted, True), (Cached, True)]
)
def test_the_run_goes_on_bit_for_bit(make, ema, tmp_path):
    first, second = train(build(make, 0, ema)), build(make, 1, ema)
    first.save(tmp_path, {"$tensor": 1})
    assert second.load(tmp_path) == {"$tensor": 1}
    assert_identical(everything(train(second)), everything(train(first)))


@pytest.mark.parametrize("make", [Cached, Migrating])
def test_an_import_is_a_load_to_the_model(make):
    first, second = build(make, 0), build(make, 1)
    second.import_weights(first.export_weights())
    assert_identical(train(second).export_weights(), train(first).export_weights())


@pytest.mark.parametrize(
    ("make", "other", "words"),
    [
        (Noted, lambda: Noted(vocabulary=1), "another vocabulary"),
        (Cached, lambda: resized(Cached()), "size mismatch for basis"),
    ],
)
def test_a_refusal_by_the_model_changes_nothing(make, other, words, tmp_path):
    train(build(make, 0)).save(tmp_path)
    updater = train(build(other, 1))
    before = updater.export_weights()
    with pytest.raises(ValueError, match=words):
        updater.load(tmp_path)
    assert_identical(updater.export_weights(), before)


def resized(model):
    model.basis = torch.randn(4, 5)
    return model


def two_layers(tied=False):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[not tied].weight
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_tying_or_untying_is_a_mismatch(tied, tmp_path):
    train(build(lambda: two_layers(tied), 0)).save(tmp_path)
    updater = build(lambda: two_layers(not tied), 1)
    with pytest.raises(ValueError, match=r"1\.weight is tied to 0\.weight in only one"):
        updater.load(tmp_path)
    with warns_once("tied"):
        updater.load(tmp_path, strict=False)


def test_optimizers_in_another_order_are_refused(tmp_path):
    def make(order):
        model = two_layers()
        return Updater(model, [adamw(layer.parameters()) for layer in model][::order])

    train(make(1)).save(tmp_path)
    with pytest.raises(ValueError, match=r"1\.weight.* under another optimizer than number 0"):
        make(-1).load(tmp_path)


@pytest.mark.parametrize("named", [False, True])
def test_tensors_outside_the_model_keep_their_values(named, tmp_path):
    def make(start, changed):
        model, outside = nn.Linear(4, 4), {"scale": torch.tensor(start), "shift": torch.tensor(-start)}
        pairs = [*model.named_parameters()][changed:] + [(name, x.requires_grad_()) for name, x in outside.items()]
        pairs = pairs[::-1] if named and changed else pairs
        return Updater(model, adamw(pairs if named else [x for _, x in pairs])), outside

    make(10.0, changed=False)[0].save(tmp_path)
    updater, outside = make(0.0, changed=True)
    updater.load(tmp_path)
    assert [x.item() for x in outside.values()] == [10, -10]


def test_a_bad_batch_gives_reordered_batchnorms_their_own_statistics(tmp_path):
    class Branches(nn.ModuleDict):
        def forward(self, inputs):
            return self["a"](inputs) + self["b"](5 * inputs + 7)

    def make(names):
        return build(lambda: Branches([(name, nn.BatchNorm1d(4)) for name in names]), 0)

    first, second = train(make("ab")), make("ba")
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.apply(second.model(INPUTS * torch.nan).sum()).skipped
    assert torch.equal(second.model["a"].running_mean, first.model["a"].running_mean)
