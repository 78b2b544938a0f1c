"""The survey reads what torch's own methods read, and no tensor that has changed gets past it to a kernel."""

import pytest
import torch
from jobs import FAULTS

from helpers import Kind, Weights, assert_identical, push
from updaters import Updater
from updaters._kernels import native
from updaters._kernels.survey import survey
from updaters._step import table

pytestmark = pytest.mark.skipif(not native.load(), reason="the package was built without a compiler")
needs_a_survey = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch has no exchange API"
)


def columns():
    return {name: [torch.ones(4, 3), torch.ones(13)[1:].view(4, 3), torch.ones(())] for name in ("weight", "grad")}


@needs_a_survey
def test_it_finds_the_addresses_and_only_a_gradient_may_move():
    tensors = columns()
    before = survey(tensors)
    assert {name: list(column) for name, column in before.addresses.items()} == {
        name: [tensor.data_ptr() for tensor in column] for name, column in tensors.items()
    }
    moved = {name: [tensor.clone() for tensor in column] for name, column in tensors.items()}
    assert survey({**tensors, "grad": moved["grad"]}).fingerprints == before.fingerprints
    assert set(survey({**tensors, "weight": moved["weight"]}).fingerprints).isdisjoint(before.fingerprints)


@needs_a_survey
@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[:3], lambda x: x[None], lambda x: x.view(torch.int32), torch.nn.Parameter],
    ids=["transposed", "shorter", "deeper", "dtype", "class"],
)
def test_another_view_of_the_same_memory_changes_its_row_alone(view):
    for name in ("weight", "grad"):
        tensors = columns()
        before = survey(tensors).fingerprints
        tensors[name][1] = view(tensors[name][1])
        assert [old == new for old, new in zip(before, survey(tensors).fingerprints, strict=True)] == [1, 0, 1]


@pytest.mark.parametrize("odd", [[None], [1.0], [torch.ones(2).to_sparse()], [torch.ones(2, device="meta")], []])
def test_there_is_none_of_what_is_not_memory(odd):
    assert survey({"weight": odd, "grad": [torch.ones(2)]}) is None


@needs_a_survey
def test_memory_that_is_copied_on_write_is_copied_before_its_address_is_given_out():
    original = torch.ones(4)
    assert survey({"grad": [original._lazy_clone()]}).addresses["grad"][0] != original.data_ptr()


@pytest.mark.parametrize("surveyed", [True, False])
@pytest.mark.parametrize("others", [1.0, None], ids=["all have gradients", "some have none"])
@pytest.mark.parametrize("where", ["grad", "exp_avg"])
def test_a_bad_tensor_after_many_good_ones_is_refused_before_any_write(monkeypatch, where, others, surveyed):
    if not surveyed:
        monkeypatch.setattr(table, "survey", lambda _: None)
    for name, fault in FAULTS.items():
        if where == "grad" and name in ("mistyped", "short", "elsewhere"):
            continue  # torch refuses these itself.
        updater = Kind(Updater, "cpu").build(Weights(*torch.ones(2, 4, 3)), "adamw", fuse="kernels")
        for _ in range(4):
            push(updater, 1.0, 1.0)
        weight, other = updater.model.w
        state, before = updater.optimizer.state[weight], [each.detach().clone() for each in updater.model.w]
        weight.grad, other.grad = torch.ones(4, 3), others and torch.ones(4, 3)
        if where == "grad":
            weight.grad = fault(weight.grad)
        else:
            state[where] = fault(state[where].clone())
        updater.skip_nonfinite = False  # No norm, for which torch's own operators would read freed memory.
        with pytest.raises(RuntimeError, match=r"cannot run|must match the size"):
            updater.apply_gradients()
        assert_identical([each.detach() for each in updater.model.w], before)
