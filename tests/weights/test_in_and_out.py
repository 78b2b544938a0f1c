"""Precise weights out of a run and into it, edits of them, and giving the optimizer back."""

import copy
import gc
import math
from functools import partial

import pytest
import torch
from torch import nn

from bench.counting import Operators
from helpers import (
    OPTIMIZERS,
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    loss_of,
    no_warning,
    on_cpu,
    peak_bytes,
    plain_loop,
    plain_sgd,
    push,
    run,
    through_a_file,
    values,
)
from updaters import Average, Updater, UpdaterCuda

EAGER = Kind(Updater, "cpu")
STORAGES = {"float32": (torch.float32, 32), "masters": (torch.bfloat16, 32), "8 bits": (torch.bfloat16, 8)}
storages = pytest.mark.parametrize(("dtype", "bits"), STORAGES.values(), ids=STORAGES)


def build(kind, model, optimizer, dtype, bits, **fields):
    if bits == 8:
        kind.not_on_xla("it refuses 8-bit state")
    return kind.build(model.to(dtype), optimizer, state_bits=bits, **fields)


def both_sizes():
    """In 8 bits, the first has extra bits and the second a master."""
    return Weights(torch.ones(4096), torch.ones(3))


@no_warning
@storages
def test_an_export_has_the_digits_that_the_model_lacks(kind, dtype, bits):
    updater = build(kind, both_sizes(), plain_sgd(2.0**-12), dtype, bits)
    for _ in range(3):
        push(updater, 1.0, 1.0)
    exported = updater.export_weights()
    push(updater, 1.0, 1.0)
    assert [(key, each.dtype, each.device.type) for key, each in exported.items()] == [
        (key, torch.float32, "cpu") for key in ("w.0", "w.1")
    ]
    assert {value for each in exported.values() for value in values(each)} == {1 - 3 * 2.0**-12}


@no_warning
@storages
@pytest.mark.parametrize("updates_before", [0, 2])
def test_an_import_keeps_float32_digits_through_a_save_and_an_update(kind, dtype, bits, updates_before):
    make = partial(build, kind, optimizer=plain_sgd(2.0**-12), dtype=dtype, bits=bits)
    updater, resumed = make(both_sizes()), make(both_sizes())
    for _ in range(updates_before):
        push(updater, 1.0, 1.0)
    state = {"w.0": torch.rand(4096) + 1, "w.1": torch.rand(3) + 1}
    assert tuple(updater.import_weights(state)) == ([], [])
    assert_identical(dict(updater.model.state_dict()), {key: each.to(dtype) for key, each in state.items()})
    saved = through_a_file(everything(updater))
    resumed.load_state_dict(saved["updater"])
    resumed.model.load_state_dict(saved["model"])
    for each in (updater, resumed):
        push(each, 1.0, 1.0)
        expected = {key: value - 2.0**-12 for key, value in state.items()}
        torch.testing.assert_close(each.export_weights(), expected, atol=2.0**-15 if bits == 8 else 1e-7, rtol=0)


class Mixed(nn.Module):
    """A compiled layer, a tied weight, a frozen one, BatchNorm and extra state."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.norm = torch.compile(nn.Linear(3, 3)), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.second.weight, self.note = self.first.weight, seed
        self.second.bias.requires_grad_(False)
        self.norm.running_mean.fill_(seed)

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def mixed(seed=0):
    model, outside = Mixed(seed).bfloat16(), torch.full((2,), float(seed), requires_grad=True)
    return Updater(torch.compile(model), torch.optim.AdamW([*model.parameters(), outside]))


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_an_export_has_plain_keys_keeps_ties_and_casts_only_floats(dtype):
    exported = mixed().export_weights(dtype)
    trained = dict.fromkeys(["first.weight", "first.bias", "second.weight", "norm.weight", "norm.bias"], torch.float32)
    others = dict.fromkeys(["second.bias", "norm.running_mean", "norm.running_var"], torch.bfloat16)
    floats = {key: dtype or each for key, each in (trained | others | {"outside_model.0": torch.float32}).items()}
    assert exported.pop("_extra_state") == {"note": 0}
    assert {key: each.dtype for key, each in exported.items()} == floats | {"norm.num_batches_tracked": torch.int64}
    assert exported["first.weight"] is exported["second.weight"]


def test_an_export_goes_into_another_run_with_one_name_for_a_tied_weight():
    source, target = mixed(seed=1).export_weights(), mixed(seed=2)
    target.import_weights({key: value for key, value in source.items() if key != "first.weight"})
    assert_identical(target.export_weights(), source)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop("norm.bias"), "lacks norm.bias"),
        (lambda state: state.update(head=torch.ones(1)), "unknown head"),
        (lambda state: state.update({"module.x": state.pop("norm.bias")}), "lacks norm.bias.*unknown module.x"),
        (lambda state: state.update({"norm.bias": torch.ones(4)}), r"norm.bias.*\(4,\).*\(3,\)"),
        (lambda state: state.update({"norm.bias": [0.0] * 3}), "norm.bias.*no tensor"),
        (lambda state: state.update({"norm.bias": torch.ones(3, device="meta")}), "norm.bias.*no tensor"),
        (lambda state: state.update({"norm.bias": torch.ones(3) * 1j}), "norm.bias.*complex"),
        (lambda state: state.update({"second.weight": torch.ones(3, 3)}), "first.weight and second.weight"),
    ],
)
def test_a_wrong_import_is_named_and_changes_nothing(change, words):
    state, target = mixed(seed=1).export_weights(), mixed(seed=2)
    before = target.export_weights()
    change(state)
    with pytest.raises(ValueError, match=words):
        target.import_weights(state)
    assert_identical(target.export_weights(), before)


def test_without_strict_the_keys_that_one_side_lacks_are_returned():
    updater = EAGER.build(Weights([0.0], [0.0]))
    unmatched = updater.import_weights({"w.1": torch.tensor([2.0]), "head": torch.ones(1)}, strict=False)
    assert (unmatched.missing_keys, unmatched.unexpected_keys) == (["w.0"], ["head"])
    assert list(map(values, updater.model.w)) == [[0.0], [2.0]]


def test_strict_false_is_offered_only_if_it_would_import_something():
    updater = EAGER.build(Weights([0.0], [0.0]))
    for key, offered in (("w.0", True), ("module.w.0", False)):
        with pytest.raises(ValueError, match="unwrapped") as caught:
            updater.import_weights({key: torch.ones(1)})
        assert ("strict=False" in str(caught.value)) == offered


def test_packed_weights_are_never_cast():
    layer = (
        pytest.importorskip("bitsandbytes.nn").Linear4bit(64, 64, bias=False, quant_storage=torch.bfloat16).to("cpu")
    )
    model = nn.Sequential(layer, nn.Linear(64, 1).bfloat16())
    exported = Updater(model, plain_sgd()(model[1].parameters())).export_weights(torch.float16)
    base = {key: value for key, value in model.state_dict().items() if key.startswith("0.")}
    assert len(base) > 2
    assert_identical({key: exported[key] for key in base}, base)
    assert exported["1.weight"].dtype is torch.float16


@storages
def test_neither_direction_holds_more_than_a_few_copies_of_one_tensor(dtype, bits):
    updater = build(EAGER, Weights(*torch.ones(64, 2**13)), "adamw", dtype, bits)
    push(updater, *[1.0] * 64)
    kept = []
    assert peak_bytes(lambda: kept.append(updater.export_weights())) / 2**19 < 4.8
    # The profiler needs one allocation, and sees the new extra bits but not that the old ones are freed.
    assert peak_bytes(lambda: (torch.ones(1), updater.import_weights(kept[0]))) / 2**19 < 0.8 + (bits == 8)


@pytest.mark.parametrize("method", ["import_weights", "edit_weights"])
def test_only_changing_the_weights_needs_a_closed_window(method):
    updater = EAGER.build(accum_steps=2)
    run(updater, batches(1), flush=False)
    argument = updater.export_weights() if method == "import_weights" else print
    with pytest.raises(RuntimeError, match=f"{method}.*open window"):
        getattr(updater, method)(argument)


def unit_rows(_, weight):
    weight.div_(weight.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("bits", [32, 8])
def test_renormalised_rows_drift_no_further_from_float32_than_rows_that_are_left_alone(bits):
    def train(dtype, bits, edit):
        torch.manual_seed(0)
        start, drift = nn.functional.normalize(torch.randn(64, 64)), torch.randn(64, 64)
        updater = build(EAGER, Weights(start), plain_sgd(1e-4), dtype, bits)
        updater.import_weights({"w.0": start})
        for _ in range(300):
            push(updater, drift + torch.randn(64, 64))
            if edit:
                updater.edit_weights(unit_rows)
        return updater.export_weights()["w.0"]

    edited, alone = ((train(torch.bfloat16, bits, x) - train(torch.float32, 32, x)).norm() for x in (True, False))
    assert edited < (1.5 if bits == 8 else 1.3) * alone < 0.01, "in 8 bits, each step then rounds twice"


@no_warning
@storages
def test_an_edit_sees_and_sets_the_precise_weights_also_after_a_skip(kind, dtype, bits):
    updater, names = build(kind, both_sizes(), plain_sgd(2.0**-10), dtype, bits), []
    updater.model.w[1].requires_grad_(False)
    for gradient in (1.0, math.nan, 1.0):
        push(updater, gradient, None)
        updater.edit_weights(lambda name, weight: names.append(name) or weight.mul_(2))
    assert names == ["w.0"] * 3
    assert set(values(updater.export_weights()["w.0"])) == {8 - 10 * 2.0**-10}
    assert values(updater.model.w[0])[0] == torch.tensor(8 - 10 * 2.0**-10).to(dtype).item()


@pytest.mark.parametrize("bits", [32, 8])
def test_an_edit_never_waits_for_the_device(bits):
    updater = build(Kind(UpdaterCuda, "cpu"), Weights(torch.ones(64, 64)), "adamw", torch.bfloat16, bits)
    push(updater, 1.0)
    with Operators(updater.model.parameters()) as seen:
        push(updater, 1.0)
        updater.edit_weights(unit_rows)
    assert (seen.stalls, updater.num_updates) == (0, 2)


@storages
@pytest.mark.parametrize("fault", ["raises", "returns a new tensor"])
def test_a_run_goes_on_after_a_failed_edit(kind, dtype, bits, fault):
    def edit(name, weight):
        if name == "w.1":
            return 1 / 0 if fault == "raises" else weight * 2
        return weight.mul_(2)

    if fault != "raises":
        kind.not_on_xla("its tensors do not show their memory")
    updater = build(kind, both_sizes(), plain_sgd(0.25), dtype, bits)
    with pytest.raises(ZeroDivisionError if fault == "raises" else TypeError):
        updater.edit_weights(edit)
    assert [values(each)[0] for each in updater.model.w] == [2.0, 1.0]
    push(updater, 1.0, 1.0)
    assert [values(each)[0] for each in updater.model.w] == [1.75, 0.75]


def test_edits_that_are_too_small_for_the_extra_bits_add_up():
    updater = build(EAGER, Weights(torch.full((4096,), 1.5)), plain_sgd(0), torch.bfloat16, 8)
    for _ in range(100):
        push(updater, 1.0)
        updater.edit_weights(lambda _, weight: weight.sub_(2.0**-18))
    assert 1.5 - updater.export_weights()["w.0"].double().mean().item() == pytest.approx(100 * 2.0**-18, rel=0.03)


def hooks_of(*things):
    return [hook for each in things for name, table in vars(each).items() if "hooks" in name for hook in table or ()]


@no_warning
@storages
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_closed_updater_leaves_what_a_plain_loop_would_have(kind, dtype, bits, optimizer):
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 3))

    updater = build(kind, model(), optimizer, dtype, bits, accum_steps=2, averages=[Average(0.9)])
    run(updater, batches(3), flush=False)
    updater.close()
    updater.close()
    ours, theirs = updater.optimizer, OPTIMIZERS[optimizer](updater.model.parameters())
    assert (updater.num_updates, updater.report().updates, updater.flush()) == (2, 2, None)
    assert hooks_of(ours, *updater.model.modules()) == []
    assert all(a is b for a, b in zip(ours.param_groups[0]["params"], updater.model.parameters(), strict=True))
    moved = copy.deepcopy(on_cpu(ours.state_dict()))
    for each in (ours, theirs):
        loss_of(updater.model, batches(1)[0]).backward()
        each.step()
        each.zero_grad()

    def layout(state):
        return [{key: (x.dtype, x.shape) for key, x in entry.items()} for entry in state["state"].values()]

    assert layout(moved) == layout(theirs.state_dict())
    for refused in (partial(run, updater, batches(1)), updater.state_dict, updater.export_weights):
        with pytest.raises(RuntimeError, match="closed"):
            refused()
    run(kind.build(updater.model, lambda _: ours, state_bits=bits), batches(1))


def test_a_plain_loop_goes_on_from_a_closed_updater_as_from_itself(kind):
    updater, data = kind.build(optimizer="adamw"), batches(4)
    run(updater, data[:2], flush=False)
    updater.close()
    assert_same_weights(plain_loop(data[2:], lambda _: updater.optimizer, updater.model), plain_loop(data, "adamw"))


@pytest.mark.parametrize("deleted", [False, True])
def test_the_optimizers_own_step_names_close_where_it_would_train_nothing(deleted):
    updater = EAGER.build(Weights([1.0]).bfloat16(), plain_sgd())
    model, optimizer = updater.model, updater.optimizer
    optimizer.step()  # Without gradients it does no harm.
    if deleted:
        del updater
        gc.collect()
    model(1.0).backward()
    with pytest.raises(RuntimeError, match=r"close\(\)"):
        optimizer.step()


def test_the_optimizers_own_step_with_a_closure_names_close_too():
    updater = EAGER.build(Weights([1.0]).bfloat16(), plain_sgd())
    with pytest.raises(RuntimeError, match=r"close\(\)"):
        updater.optimizer.step(lambda: updater.model(1.0).backward())


@pytest.mark.parametrize("bits", [32, 8])
def test_a_copy_of_a_closed_updater_leaves_its_optimizer_plain(bits):
    updater = build(EAGER, both_sizes(), plain_sgd(), torch.bfloat16, bits)
    push(updater, 1.0, 1.0)
    updater.close()
    twin = copy.deepcopy(updater)
    assert hooks_of(twin.optimizer, *twin.model.modules()) == []


@pytest.mark.parametrize("bits", [32, 8])
def test_edits_before_the_first_update_keep_their_digits_and_get_plain_names(bits):
    model, names = torch.compile(both_sizes().bfloat16()), set()
    updater = Updater(model, plain_sgd()(model.parameters()), state_bits=bits)
    for _ in range(100):
        updater.edit_weights(lambda name, weight: names.add(name) or weight.mul_(0.999))
    expected = {"w.0": torch.full((4096,), 0.999**100), "w.1": torch.full((3,), 0.999**100)}
    torch.testing.assert_close(updater.export_weights(), expected, atol=0, rtol=2e-3)
    assert names == {"w.0", "w.1"}


def test_in_8_bits_an_export_agrees_with_the_model_on_ties_and_zeros():
    updater = build(EAGER, Weights(torch.randn(2**15)), "adamw", torch.bfloat16, 8)
    push(updater, torch.randn(2**15))
    weight, before = updater.model.w[0], updater.export_weights()
    assert torch.equal(updater.export_weights(torch.bfloat16)["w.0"], weight)
    updater.edit_weights(lambda *_: None)
    assert_identical(updater.export_weights(), before)
    weight.data.zero_()
    assert not updater.export_weights()["w.0"].any()


def test_another_quantised_base_is_refused_where_the_model_cannot_load_its_scales():
    def quantised(seed):
        torch.manual_seed(seed)
        layer = pytest.importorskip("bitsandbytes.nn").Linear4bit(64, 64, bias=False).to("cpu")
        model = nn.Sequential(layer, nn.Linear(64, 1))
        return Updater(model, plain_sgd()(model[1].parameters()))

    updater = quantised(seed=0)
    before = updater.export_weights()
    updater.import_weights(before)
    with pytest.raises(ValueError, match="absmax"):
        updater.import_weights(quantised(seed=1).export_weights())
    assert_identical(updater.export_weights(), before)


def test_extra_state_that_a_module_refuses_changes_nothing():
    state, target = mixed(seed=1).export_weights() | {"_extra_state": {}}, mixed(seed=2)
    before = target.export_weights()
    with pytest.raises(ValueError, match="_extra_state"):
        target.import_weights(state)
    assert_identical(target.export_weights(), before)


def test_a_module_that_detaches_what_it_saves_still_exports_its_precise_weights():
    class Detaching(Weights):
        def state_dict(self, *args, **kwargs):
            return {key: value.detach() for key, value in super().state_dict(*args, **kwargs).items()}

    updater = EAGER.build(Detaching([1.0]).bfloat16(), plain_sgd(2.0**-12))
    push(updater, 1.0)
    assert values(updater.export_weights()["w.0"]) == [1 - 2.0**-12]
