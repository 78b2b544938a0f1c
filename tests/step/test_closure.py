"""`apply_closure`: L-BFGS and SAM, against their plain float32 loops."""

import math
from functools import partial

import pytest
import torch
from pytorch_optimizer import SAM

from helpers import (
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    loss_of,
    net,
    norm_clip,
    plain_loop,
    push,
    values,
)

lbfgs = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
sam = partial(SAM, base_optimizer=torch.optim.SGD, lr=0.1, momentum=0.9, rho=0.5)


def plain_closure_loop(make, data, clip=None):
    model, calls = net(), []
    optimizer = make(model.parameters())

    def closure(batch):
        optimizer.zero_grad()
        calls.append(loss_of(model, batch))
        calls[-1].backward()
        if clip:
            clip(list(model.parameters()))
        return calls[-1]

    for batch in data:
        if make is sam:
            closure(batch)
        optimizer.step(partial(closure, batch))
    return model, [call.item() for call in calls]


def closure_loop(updater, data):
    calls = []

    def closure(batch):
        calls.append(loss_of(updater.model, batch))
        return calls[-1]

    results = [updater.apply_closure(partial(closure, batch)) for batch in data]
    updater.flush()
    return results, list(map(values, calls))


@pytest.mark.parametrize(("make", "limit"), [(lbfgs, None), (sam, None), (sam, 0.3)], ids=["lbfgs", "sam", "sam-clip"])
def test_equals_the_plain_loop_evaluation_for_evaluation(kind, make, limit):
    updater = kind.build(optimizer=make, clip_value=limit, accum_steps=4)
    results, calls = closure_loop(updater, batches(2))
    reference, expected = plain_closure_loop(make, batches(2), limit and norm_clip(limit))
    assert calls == pytest.approx(expected, rel=1e-3)
    assert values(results[0].loss) == calls[0]
    assert updater.num_updates == 2
    assert_same_weights(updater.model, reference, atol=1e-3 if make is lbfgs else 2e-6)


@pytest.mark.parametrize("make", [lbfgs, sam], ids=["lbfgs", "sam"])
def test_half_weights_are_refreshed_between_evaluations(kind, make):
    updater = kind.build(net().half(), make)
    _, calls = closure_loop(updater, batches(1))
    reference, expected = plain_closure_loop(make, batches(1))
    assert calls == pytest.approx(expected, rel=0.02)
    assert_same_weights(updater.model, reference, atol=0.02)


def test_an_ordinary_optimizer_costs_one_evaluation(kind):
    updater = kind.build(optimizer="adamw")
    assert len(closure_loop(updater, batches(2))[1]) == 2
    assert_same_weights(updater.model, plain_loop(batches(2), "adamw"))


def test_a_write_through_data_counts_as_a_change(kind):
    class Probe(torch.optim.SGD):
        def step(self, closure):
            self.param_groups[0]["params"][0].data.add_(1.0)
            seen.append(values(closure()))

    seen, updater = [], kind.build(Weights([1.0]), Probe)
    updater.apply_closure(lambda: updater.model([2.0]))
    assert seen == [4.0]


def test_an_overflow_is_retried_at_a_lower_scale(scaled_kind):
    updater = scaled_kind.build(Weights([8.0]).half(), sam, scaler_kwargs={"init_scale": 2.0**16, "hysteresis": 5})
    gradients = iter([2.0] * 3 + [8.0] * 3)
    result = updater.apply_closure(lambda: updater.model([next(gradients)]))
    assert (values(result.skipped), values(result.loss_scale), updater.scaler.get_scale()) == (False, 2**14, 2**12)
    assert values(updater.model.w[0]) == pytest.approx([7.2], abs=0.01)


@pytest.mark.parametrize("make", [lbfgs, sam], ids=["lbfgs", "sam"])
@pytest.mark.parametrize(("trouble", "good_calls"), [("loss", 0), ("loss", 1), ("gradient", 1), ("exception", 1)])
def test_a_hopeless_step_is_undone_whole(kind, make, trouble, good_calls):
    fields = {"scaler_kwargs": {"init_scale": 8.0, "min_scale": 1.0}} if kind.scales else {}
    updater, batch = kind.build(net().bfloat16(), make, **fields), batches(1)[0]
    closure_loop(updater, [batch])
    before, calls = everything(updater), iter(range(99))

    def closure():
        loss = loss_of(updater.model, batch)
        if next(calls) < good_calls:
            return loss
        if trouble == "exception":
            raise KeyError
        return loss * math.nan if trouble == "loss" else loss + (loss - loss.detach()).sqrt()

    if trouble == "exception":
        with pytest.raises(KeyError):
            updater.apply_closure(closure)
    else:
        assert values(updater.apply_closure(closure).nonfinite)
        assert not kind.scales or updater.scaler.get_scale() == (8.0 if trouble == "loss" else 4.0)
    after = everything(updater)
    for state in (before, after):
        del state["updater"]["updater"]["nonfinite_streak"]
        state["updater"].pop("grad_scaler", None)
    assert_identical(after, before)


def test_a_veto_skips_the_step_and_the_callers_autocast_reaches_the_closure(kind):
    updater, dtypes = kind.build(optimizer=sam, precision="bf16-mixed", transforms=[lambda grads: True]), []

    def closure():
        outputs = updater.model(torch.ones(1, 4).to(kind.device))
        dtypes.append(outputs.dtype)
        return outputs.sum()

    with updater.autocast():
        assert values(updater.apply_closure(closure).skipped)
    assert dtypes == [torch.bfloat16]
    assert_same_weights(updater.model, net())


def test_misuse_is_refused_before_anything_changes(kind):
    for make in (lbfgs, sam):
        with pytest.raises(TypeError, match="apply_closure"):
            push(kind.build(Weights([1.0]), make), [1.0])
    updater = kind.build(Weights([1.0]), accum_steps=2)
    push(updater, [1.0])
    with pytest.raises(RuntimeError, match="flush"):
        updater.apply_closure(lambda: updater.model([1.0]))
    assert values(updater.flush().grad_norm) == 1.0
    several = kind.build(Weights([1.0], [1.0]), lambda parameters: [torch.optim.SGD([each]) for each in parameters])
    with pytest.raises(ValueError, match="one optimizer"):
        several.apply_closure(lambda: None)
