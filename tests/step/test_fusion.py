"""The fused path: that it runs, and that it stands back wherever it would be wrong."""

import copy
import math
import sys
from functools import partial, wraps
from types import MethodType

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bench.counting import Operators
from helpers import OPTIMIZERS, Kind, Weights, assert_same_weights, batches, loss_of, net, plain_loop, push, run, values
from updaters import Updater, UpdaterCudaWithScaler, UpdaterWithScaler


class TorchFused(Kind):
    """An eager class that takes torch's fused step in place of our kernels."""

    def __str__(self):
        return f"{super().__str__()}-torch"

    def build(self, *args, **fields):
        return super().build(*args, **{"fuse": "torch", **fields})


TORCH_FUSED = [TorchFused(UpdaterWithScaler, "cpu"), Kind(UpdaterCudaWithScaler, "cpu")]
torch_fused = pytest.mark.parametrize("eager", TORCH_FUSED, ids=str)
any_fused = pytest.mark.parametrize("eager", [Kind(UpdaterWithScaler, "cpu"), *TORCH_FUSED], ids=str)


def fused_calls(updater):
    run(updater, batches(1))
    with Operators() as seen:
        run(updater, batches(1))
    return [kwargs for name, kwargs in seen.calls if "_fused_" in name], seen


@torch_fused
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_torchs_fused_step_is_one_call_with_the_divisions_folded_in(eager, optimizer):
    updater = eager.build(optimizer=optimizer, clip_value=0.01)
    (call,), seen = fused_calls(updater)
    assert call["grad_scale"] > 256
    assert not seen.count("_foreach_mul")
    assert updater.optimizer.param_groups[0]["fused"] is None
    assert not hasattr(updater.optimizer, "grad_scale")


def test_a_divisor_of_one_is_not_passed_on():
    (call,), _ = fused_calls(Kind(Updater, "cpu").build(clip_value=1e6, fuse="torch"))
    assert call.get("grad_scale") is None


class Subclass(torch.optim.AdamW):
    pass


@torch_fused
@pytest.mark.parametrize(
    ("optimizer", "fields"),
    [
        (torch.optim.AdamW, {"fuse": False}),
        (partial(torch.optim.AdamW, foreach=True), {}),
        (partial(torch.optim.AdamW, fused=False), {}),
        (Subclass, {}),
    ],
)
def test_the_users_choice_of_kernel_stands(eager, optimizer, fields):
    assert fused_calls(eager.build(optimizer=optimizer, **fields))[0] == []


def transposed(tensor):
    return tensor.t().contiguous().t()


@any_fused
@pytest.mark.parametrize("asked", [None, True])
@pytest.mark.parametrize("what", ["gradient", "state", "gaps", "late"])
@pytest.mark.parametrize("optimizer", [partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam])
def test_layouts_that_the_kernel_gets_wrong_take_the_plain_path(eager, asked, what, optimizer):
    def relayout(grads):
        for _, parameter in grads.named_parameters():
            parameter.grad = transposed(parameter.grad)

    model = nn.Linear(4, 3, bias=False)
    reference = plain_loop(batches(4), partial(optimizer, lr=0.1), copy.deepcopy(model))
    if what == "gaps":
        model.weight.data = torch.zeros(3, 8)[:, ::2].copy_(model.weight.data)
    transforms = [relayout] if what == "gradient" else []
    updater = eager.build(model, partial(optimizer, lr=0.1, fused=asked), transforms=transforms)
    run(updater, batches(4)[:2])
    state = updater.optimizer.state[model.weight]
    if what == "state":
        state.update({key: transposed(value) for key, value in state.items() if value.ndim})
    if what == "late":
        model.weight.data = transposed(model.weight.data)
    run(updater, batches(4)[2:])
    assert_same_weights(model, reference)


@torch_fused
def test_channels_last_is_fused(eager):
    model = nn.Sequential(nn.Conv2d(3, 40, 5), nn.Conv2d(40, 2, 1)).to(memory_format=torch.channels_last)
    reference, images = copy.deepcopy(model), torch.randn(2, 3, 5, 5)
    updater = eager.build(model, "adamw")
    with Operators() as seen:
        result = updater.apply(model(images).sum())
    reference(images).sum().backward()
    OPTIMIZERS["adamw"](reference.parameters()).step()
    assert seen.count("_fused_") == 1
    torch.testing.assert_close(result.grad_norm, nn.utils.clip_grad_norm_(reference.parameters(), math.inf))
    assert_same_weights(model, reference)


@any_fused
def test_sgd_on_bfloat16_without_masters_is_right_even_if_fused_was_asked_for(eager):
    model = Weights(torch.zeros(100, dtype=torch.bfloat16))
    push(eager.build(model, partial(torch.optim.SGD, lr=0.5, fused=True), master_weights=False), 1.0)
    assert values(model.w[0]) == [-0.5] * 100


@any_fused
@pytest.mark.parametrize("hook", ["pre", "post", "global"])
def test_step_hooks_added_later_see_final_gradients_and_real_updates_only(eager, hook):
    updater, seen = eager.build(Weights([0.0, 0.0]), "adamw", clip_value=1.0), []
    push(updater, [3.0, 4.0])
    register = {
        "pre": updater.optimizer.register_step_pre_hook,
        "post": updater.optimizer.register_step_post_hook,
        "global": register_optimizer_step_pre_hook,
    }[hook]
    with register(lambda *_: seen.append(values(updater.model.w[0].grad))):
        push(updater, [math.nan, 4.0])
        push(updater, [3.0, 4.0])
    assert seen == [pytest.approx([0.6, 0.8])]


@any_fused
def test_a_graph_from_before_a_fused_step_is_caught_as_stale(eager):
    updater = eager.build(net(), "adamw")
    for _ in range(2):  # The first step makes the state, and takes another path.
        stale = loss_of(updater.model, batches(1)[0])
        run(updater, batches(1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


@any_fused
@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True, weight_decay=0.1),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
        partial(torch.optim.AdamW, lr=torch.tensor(0.01), maximize=True, amsgrad=True),
        partial(torch.optim.Adam, lr=0.01, betas=(torch.tensor(0.9), torch.tensor(0.99))),
    ],
)
def test_every_option_of_the_optimizer_survives_fusing(eager, optimizer):
    updater = eager.build(optimizer=optimizer)
    run(updater, batches(4))
    assert_same_weights(updater.model, plain_loop(batches(4), optimizer))


@any_fused
@pytest.mark.parametrize("patched", ["class", "before the scheduler", "after the scheduler"])
def test_a_patched_step_runs_and_sees_true_gradients(eager, patched, monkeypatch):
    updater, seen = eager.build(Weights([0.0]), "adamw", clip_value=1.0), []
    optimizer, owner = updater.optimizer, torch.optim.AdamW if patched == "class" else updater.optimizer
    if patched == "after the scheduler":
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    original = owner.step

    @wraps(original)
    def step(*self):
        seen.extend(values(updater.model.w[0].grad))
        return original(*self[: patched == "class"])

    monkeypatch.setattr(owner, "step", MethodType(step, optimizer) if patched == "before the scheduler" else step)
    if patched == "before the scheduler":
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        push(updater, [5.0])
    assert seen == pytest.approx([1.0] * 3)


@torch_fused
def test_the_fallback_leaves_torch_its_multi_tensor_step(eager, monkeypatch):
    # As on CUDA, where torch picks it if `fused` and `foreach` are both None.
    optimizer_module = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(optimizer_module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    updater = eager.build(net().bfloat16(), "adamw", master_weights=False)
    with Operators() as seen:
        run(updater, batches(1))
    assert (seen.count("_fused_"), seen.count("_foreach_addcdiv_")) == (0, 1)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@any_fused
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_gradients_of_another_dtype_take_the_step_that_torch_gives_them(eager, dtype):
    model, reference = net(), net()
    for parameter in (*model.parameters(), *reference.parameters()):
        parameter.grad_dtype = dtype
    run(eager.build(model, "sgd"), batches(3))
    assert_same_weights(model, plain_loop(batches(3), "sgd", reference))
