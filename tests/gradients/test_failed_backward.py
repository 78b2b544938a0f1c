"""A backward pass that dies halfway, as it does when memory runs out."""

import pytest
import torch

from helpers import Weights, no_warning, plain_sgd, push, values

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def die_halfway(updater):
    """The second weight gets its gradient of 1, and the first raises before it gets its own."""
    with updater.model.w[0].register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        push(updater, [1.0], [1.0])


@both_dtypes
@pytest.mark.parametrize("call", ["apply", "flush", "state_dict"])
def test_an_open_window_is_refused_until_reset(kind, dtype, call):
    updater = kind.build(Weights([0.0], [0.0]).to(dtype), plain_sgd(), accum_steps=2)
    push(updater, [1.0], [1.0])
    die_halfway(updater)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"reset\(\)"):
            push(updater, [1.0], [1.0]) if call == "apply" else getattr(updater, call)()
    assert list(map(values, updater.model.w)) == [[0.0], [0.0]]
    updater.reset()
    for _ in range(2):
        push(updater, [1.0], [1.0])
    assert list(map(values, updater.model.w)) == [[-1.0], [-1.0]]


@no_warning
@both_dtypes
@pytest.mark.parametrize(("steps", "zero_grad"), [(1, False), (1, True), (2, False)])
def test_a_windows_first_micro_batch_can_simply_be_repeated(kind, dtype, steps, zero_grad):
    updater = kind.build(Weights([0.0], [0.0]).to(dtype), plain_sgd(), accum_steps=steps)
    die_halfway(updater)
    if zero_grad:
        updater.model.zero_grad()
    for _ in range(steps):
        push(updater, [1.0], [1.0])
    assert list(map(values, updater.model.w)) == [[-1.0], [-1.0]]
