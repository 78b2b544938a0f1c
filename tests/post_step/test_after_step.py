"""`after_step`: once, in order, with the values that the tensors had."""

from collections import namedtuple

import pytest
import torch

from helpers import Weights, batches, net, on_cpu, plain_sgd, poisoned, push, run, values

Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("deferred", [None, True, False])
def test_each_call_runs_once_in_order_with_the_old_values(kind, deferred):
    updater = kind.build(Weights([0.0]), plain_sgd(), after_step_closure=deferred, accum_steps=2)
    deferred = kind.defers if deferred is None else deferred
    counter, seen = torch.zeros(()).to(kind.device), []

    def log(step, result, nested):
        pair = nested["pairs"][0]
        assert not deferred or pair.left.device.type == result.loss.device.type == "cpu"
        seen.append((step, result.accumulated, values(pair.left), values(pair.right)[0]))

    for step in range(5):
        result = push(updater, [1.0])
        assert len(seen) == step
        updater.after_step(log, step, result, {"pairs": [Pair(counter, updater.model.w[0])]})
        assert len(seen) == step + (not deferred)
        counter += 1
    updater.flush()
    updater.flush()
    assert seen == [(step, step % 2 == 0, step, -((step + 1) // 2)) for step in range(5)]


def test_a_call_that_raises_does_not_lose_those_behind_it(kind):
    updater, seen = kind.build(after_step_closure=True), []
    updater.after_step(lambda: 1 / 0)
    updater.after_step(seen.append, "second")
    with pytest.raises(ZeroDivisionError):
        updater.flush()
    updater.flush()
    assert seen == ["second"]


def test_a_deferred_call_may_flush(kind):
    updater, seen = kind.build(after_step_closure=True), []
    updater.after_step(updater.flush)
    updater.after_step(seen.append, 1)
    updater.flush()
    assert seen == [1]


def test_a_deferred_call_sees_the_same_weights_and_may_save(kind):
    kind.not_on_xla("its step closures run after the next call")
    updater, saved = kind.build(Weights([0.0]), plain_sgd(), after_step_closure=True), []

    def save():
        saved.append((updater.state_dict()["updater"]["num_updates"], values(updater.model.w[0])))

    for _ in range(3):
        push(updater, [1.0])
        updater.after_step(save)
    updater.flush()
    assert saved == [(1, [-1.0]), (2, [-2.0]), (3, [-3.0])]


def test_a_deferred_call_sees_batchnorm_without_the_next_batch_and_may_write_to_it(kind):
    kind.not_on_xla("its step closures run after the next call")
    updater, seen = kind.build(net(batchnorm=True), after_step_closure=True), []
    layer, data = updater.model[1], batches(2)
    mean = layer.running_mean
    run(updater, data[:1], flush=False)
    expected = values(mean)
    updater.after_step(lambda: seen.append(values(layer.state_dict()["running_mean"])))
    run(updater, [poisoned(data[1])])
    assert seen == [expected]

    updater.after_step(layer.reset_running_stats)
    updater.flush()
    assert (layer.running_mean is mean, values(mean)) == (True, [0.0] * 6)


def test_a_deferred_call_can_save_a_batchnorm_model_with_safetensors(kind, tmp_path):
    kind.not_on_xla("its step closures run after the next call")
    safetensors, path = pytest.importorskip("safetensors.torch"), str(tmp_path / "model.safetensors")
    updater, data = kind.build(net(batchnorm=True), after_step_closure=True), batches(2)
    run(updater, data[:1], flush=False)
    expected = on_cpu(dict(updater.model.state_dict()))
    updater.after_step(safetensors.save_model, updater.model, path)
    run(updater, data[1:])
    saved = safetensors.load_file(path)
    del saved["1.num_batches_tracked"], expected["1.num_batches_tracked"]
    torch.testing.assert_close(saved, expected, atol=0, rtol=0)


def test_a_deferred_call_runs_in_a_flush_under_inference_mode(kind):
    kind.not_on_xla("it swaps no statistics")
    updater, seen = kind.build(net(batchnorm=True), after_step_closure=True), []
    run(updater, batches(1), flush=False)
    updater.after_step(seen.append, 1)
    with torch.inference_mode():
        updater.flush()
    assert seen == [1]
