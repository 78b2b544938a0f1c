"""float32 masters, against the hand-written master-weight loop and against exact arithmetic."""

import copy
import logging
import math
import pickle
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch
from torch import nn

from bench.counting import Operators
from helpers import (
    OPTIMIZERS,
    Kind,
    Spy,
    Weights,
    assert_same_weights,
    batches,
    loss_of,
    net,
    no_warning,
    norm_clip,
    plain_sgd,
    poisoned,
    push,
    run,
    stepped,
    values,
)
from updaters import Updater, UpdaterCuda, UpdaterWithScaler, create_updater
from updaters._weights.masters import scratch


def bf16(*numbers):
    return Weights(*numbers).bfloat16()


def masters(updater):
    return list(map(values, stepped(updater)))


@pytest.mark.any_torch
@pytest.mark.parametrize(("master_weights", "expected"), [(None, 0.9), (False, 1.0)])
def test_a_thousand_small_updates_add_up(kind, master_weights, expected):
    if kind.scales or master_weights is False:
        kind.not_on_xla("a thousand graphs are slow, and one case shows the sum")
    updater = kind.build(bf16([1.0]), plain_sgd(1e-4), master_weights=master_weights)
    for _ in range(1000):
        push(updater, [1.0])
    assert masters(updater) == [[pytest.approx(expected, abs=1e-4)]]
    assert values(updater.model.w[0]) == values(torch.tensor([expected]).bfloat16())


def test_small_gradients_accumulate_in_float32(kind):
    updater = kind.build(bf16([0.0]), plain_sgd())
    for gradient in [1.0] + [2.0**-10] * 256:
        push(updater, [gradient], accumulate=True)
    updater.flush()
    assert values(updater.model.w[0]) == [-1.25]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop"])
def test_equals_the_hand_written_loop(kind, dtype, optimizer):
    updater = kind.build(net().to(dtype), optimizer, clip_value=0.5)
    run(updater, batches(4))

    model, scale = net().to(kind.device, dtype), 256.0 if kind.scales else 1.0
    copies = [each.detach().float().requires_grad_() for each in model.parameters()]
    stepper = OPTIMIZERS[optimizer](copies)
    for batch in batches(4):
        gradients = torch.autograd.grad(loss_of(model, batch) * scale, list(model.parameters()))
        for master, gradient in zip(copies, gradients, strict=True):
            master.grad = gradient.float() / scale
        norm_clip(0.5)(copies)
        stepper.step()
        with torch.no_grad():
            for weight, master in zip(model.parameters(), copies, strict=True):
                weight.copy_(master)
    # XLA keeps more digits inside a graph, so its rounding depends on where the graphs are cut.
    atol = 1e-3 if kind.device == "xla" else 1e-6
    assert_same_weights(nn.ParameterList(stepped(updater)), nn.ParameterList(copies), atol)


def test_a_mixed_group_keeps_its_order_and_its_state(kind, caplog):
    model = Weights(*(torch.ones(1, dtype=dtype) for dtype in (torch.float16, torch.float32, torch.bfloat16)))
    optimizer = torch.optim.SGD(model.to(kind.device).parameters(), lr=0.25, momentum=0.5)
    model([1.0], [1.0], [1.0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    with caplog.at_level(logging.INFO, "updaters"):
        updater = kind.build(model, lambda _: optimizer)
    push(updater, [1.0], [1.0], [1.0])
    held = optimizer.param_groups[0]["params"]
    assert held[1] is model.w[1]
    assert set(map(id, optimizer.state)) == set(map(id, held))
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float32}
    assert [values(each) for each in model.w] == [[0.375]] * 3
    assert ["MiB" in record.message for record in caplog.records] == [True]


def test_layers_unfrozen_or_added_later_get_masters(kind):
    model = bf16([1.0], [1.0], [1.0])
    model.w[1].requires_grad_(False)
    updater = kind.build(model, lambda parameters: plain_sgd(1e-3)(list(parameters)[:2]))
    push(updater, [1.0], [1.0], None)
    assert updater.optimizer.param_groups[0]["params"][1] is model.w[1]
    model.w[1].requires_grad_(True)
    updater.optimizer.add_param_group({"params": [model.w[2]]})
    push(updater, [1.0], [1.0], [1.0])
    assert [each[0] for each in masters(updater)] == pytest.approx([0.998, 0.999, 0.999])


@pytest.mark.parametrize("write", ["clamp", "data", "load"])
def test_writes_to_the_model_are_merged_by_value(kind, write):
    updater = kind.build(bf16([1.0, 4.0]), plain_sgd(1e-3))
    push(updater, [1.0, 1.0])
    if write == "clamp":
        with torch.no_grad():
            updater.model.w[0].clamp_(max=2.0)
    elif write == "data":
        updater.model.w[0].data.clamp_(max=2.0)
    else:
        updater.model.load_state_dict({"w.0": torch.tensor([1.0, 2.0])})
    push(updater, [1.0, 1.0])
    assert masters(updater) == [pytest.approx([0.998, 1.999])]


@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_one_element_written_through_data_is_found_in_tensors_of_any_size_and_layout(cls, monkeypatch):
    monkeypatch.setattr(scratch, "_CPU_BUCKET", 2**16)  # So some share a bucket, and some have one to themselves.
    shapes = [(3,), (128, 128), (9001,), (96, 100), (10_000,), (5,), (2**14,), (2**13,)]
    model = bf16(*map(torch.ones, shapes))
    model.w[3].data, model.w[4].data = model.w[3].data.t(), torch.ones(10_001).bfloat16()[1:]
    updater = Kind(cls, "cpu").build(model, plain_sgd(2**-10), fuse="torch")
    expected = [weight.detach().float() for weight in model.w]
    for step in range(4):
        for weight, precise in zip(model.w, expected, strict=True):
            place = torch.unravel_index(torch.randint(weight.numel(), ()), weight.shape)
            weight.data[place] = precise[place] = step + 2.0
            precise -= 2**-10
        push(updater, *[1.0] * len(shapes))
    assert updater.step_names == ("torch",)
    assert all(map(torch.equal, stepped(updater), expected))


@pytest.mark.parametrize("fields", [{"fuse": "torch"}, {}, {"state_bits": 8}, {"master_weights": False}], ids=str)
@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_half_gradients_that_share_memory_are_clipped_once(cls, fields):
    def train(shared):
        make = partial(torch.optim.Adam, lr=1.0, eps=1.0, fused=True if "master_weights" in fields else None)
        updater = Kind(cls, "cpu").build(bf16([0.0], [0.0]), make, clip_value=1.0, **fields)
        first, second = updater.model.w
        for _ in range(4):
            first.grad = torch.full_like(first, 4.0)
            second.grad = first.grad if shared else first.grad.clone()
            updater.apply_gradients()
        return updater.model

    assert_same_weights(train(shared=True), train(shared=False), atol=0)


def test_sync_weights_carries_an_edit_to_the_model(kind):
    updater = kind.build(bf16([1.0]))
    updater.load_state_dict(updater.state_dict())
    with torch.no_grad():
        updater.optimizer.param_groups[0]["params"][0].add_(2.0)
    updater.sync_weights()
    assert values(updater.model.w[0]) == [3.0]


def test_transforms_and_clips_get_the_masters_under_the_models_names(kind):
    seen = []
    updater = kind.build(
        bf16([1.0], [1.0]),
        clip_fn=lambda parameters, _: seen.append([each.grad.dtype for each in parameters]),
        clip_value=1.0,
        transforms=[lambda grads: seen.append({name: each.dtype for name, each in grads.named_parameters()})],
    )
    updater.clip_params_fn = lambda: [updater.model.w[1]]
    push(updater, [1.0], [1.0])
    assert seen == [{"w.0": torch.float32, "w.1": torch.float32}, [torch.float32]]


def test_a_skipped_update_leaves_the_masters(kind):
    updater = kind.build(bf16([1.0]), plain_sgd(1e-3))
    for gradient in (1.0, math.nan, 1.0):
        push(updater, [gradient])
    assert masters(updater) == [[pytest.approx(0.998)]]


def test_lora_on_a_frozen_float16_base_gets_a_scaler_and_no_masters():
    model = Weights(torch.ones(1, dtype=torch.float16), [1.0])
    model.w[0].requires_grad_(False)
    updater = create_updater(model, plain_sgd()(model.parameters()))
    push(updater, [1.0], [0.25])
    assert (type(updater), updater.precision) == (UpdaterWithScaler, "fp16-true")
    assert updater.state_dict()["updater"]["masters"] == {}
    assert [values(each) for each in model.w] == [[1.0], [0.75]]


def test_masters_take_the_fused_path_with_multi_tensor_copies():
    updater = Kind(UpdaterWithScaler, "cpu").build(net().bfloat16(), "adamw", clip_value=0.1, fuse="torch")
    with Operators() as seen:
        run(updater, batches(1))
    assert (seen.count("_fused_adamw"), seen.count("_foreach_copy")) == (1, 2)


@pytest.mark.parametrize("order", ["model first", "updater first", "model alone"])
def test_an_edit_through_the_optimizer_starts_from_a_model_that_was_just_loaded(kind, order):
    updater = kind.build(Weights(torch.zeros(1, dtype=torch.bfloat16)), plain_sgd())
    if order == "updater first":
        push(updater, [1.0])
        updater.load_state_dict(updater.optimizer.state_dict())
    updater.model.load_state_dict({"w.0": torch.tensor([5.0])})
    if order == "model first":
        updater.load_state_dict(updater.optimizer.state_dict())
    with torch.no_grad():
        updater.optimizer.param_groups[0]["params"][0].add_(1)  # As schedule-free's `train()` does.
    updater.sync_weights()
    assert values(updater.model.w[0]) == [6.0]


def test_weights_swapped_in_and_out_leave_the_masters_their_digits(kind):
    updater = kind.build(Weights(torch.ones(1, dtype=torch.bfloat16)), plain_sgd())
    push(updater, [2**-12])
    for value in (7.0, 1.0):
        updater.model.load_state_dict({"w.0": torch.tensor([value])})
    push(updater, [2**-12])
    assert values(stepped(updater)[0]) == [1 - 2**-11]


def test_an_updater_and_its_model_can_be_copied(kind):
    kind.not_on_xla("it holds the torch_xla module")
    updater = kind.build(Weights(torch.ones(1, dtype=torch.bfloat16)), plain_sgd())
    push(updater, [2**-12])
    updater.flush()
    assert len(pickle.dumps(updater.model)) < 3000
    twin = copy.deepcopy(updater)
    twin.clip_value, twin.clip_params_fn = 2**-12, twin.model.parameters
    push(twin, [1.0])
    assert values(twin.state_dict()["updater"]["masters"]["w.0"]) == [1 - 2**-11]


@pytest.mark.parametrize("keeper", ["optimizer", "pre-hook", "post-hook", "clip_fn"])
def test_a_gradient_that_someone_keeps_is_never_overwritten(kind, keeper):
    def keep(*_):
        kept.append(updater.optimizer.param_groups[0]["params"][0].grad)

    class Keeper(torch.optim.SGD):
        step = keep

    fields = {"clip_fn": keep, "clip_value": 9.0} if keeper == "clip_fn" else {}
    kept, updater = [], kind.build(bf16([1.0]), Keeper if keeper == "optimizer" else plain_sgd(), **fields)
    if keeper == "pre-hook":
        updater.optimizer.register_step_pre_hook(keep)
    if keeper == "post-hook":
        updater.optimizer.register_step_post_hook(keep)
    for gradient in (1.0, 2.0, 3.0):
        push(updater, [gradient])
    assert list(map(values, kept)) == [[1.0], [2.0], [3.0]]


@no_warning
def test_state_is_kept_by_the_models_weight(kind):
    updater = kind.build(bf16([1.0]), "adamw")
    push(updater, [1.0])
    assert updater.optimizer.state[updater.model.w[0]]["exp_avg"].dtype is torch.float32
    updater.optimizer.state[updater.model.w[0]].clear()  # As ReLoRA resets the momentum.
    push(updater, [1.0])
    assert updater.state_dict()["optimizer"]["state"][0]["step"] == 1


def test_each_multi_tensor_call_gets_lists_of_one_dtype(kind):
    """On CUDA, torch 2.9's `_foreach_copy_` treats all destinations as having the first one's dtype."""
    kind.not_on_xla("it has no multi-tensor kernels")

    def look(name, arguments):
        for tensors in arguments.values() if "_foreach_" in name else ():
            if isinstance(tensors, list) and all(isinstance(each, torch.Tensor) for each in tensors):
                lists.add((name, frozenset(each.dtype for each in tensors)))

    dtypes, lists = (torch.bfloat16, torch.float16, torch.float32), set()
    model = nn.ModuleList(net(batchnorm=True).to(dtype) for dtype in dtypes)
    updater, data = kind.build(model, "adamw", clip_value=0.1, accum_steps=2, fuse="torch"), batches(6)
    data[3] = poisoned(data[3])
    with Spy(look):
        for batch in data:
            updater.after_step(id, updater.apply(sum(loss_of(part, batch) for part in model)))
        updater.flush()
    assert updater.num_updates == 2
    assert {len(found) for _, found in lists} == {1}, lists


def test_a_model_loads_while_another_thread_builds_an_updater():
    def build_meanwhile(*_):
        others.append(pool.submit(lambda: Kind(Updater, "cpu").build(bf16([1.0]))))
        wait(others[-1:], timeout=0.2)  # It may have to wait for the load.

    updater, others = Kind(Updater, "cpu").build(bf16([1.0])), []
    state = {"w.0": torch.tensor([5.0])}
    with ThreadPoolExecutor(1) as pool, Spy(build_meanwhile):
        updater.model.load_state_dict(state)
    assert masters(updater) == [[5.0]]
    assert {masters(other.result())[0][0] for other in others} == {1.0}


@no_warning
def test_a_lazy_half_model_gets_its_masters_once_it_has_weights(kind):
    kind.not_on_xla("a lazy module cannot move there")
    lazy = kind.build(nn.LazyLinear(3, dtype=torch.bfloat16), "adamw")
    loss_of(lazy.model, batches(1)[0])
    twin = nn.Linear(4, 3, dtype=torch.bfloat16)
    twin.load_state_dict(lazy.model.state_dict())
    built = kind.build(twin, "adamw")
    for updater in (lazy, built):
        run(updater, batches(3))
    assert masters(lazy) == masters(built)
    assert_same_weights(lazy.model, twin, atol=0, rtol=0)


def test_saving_while_other_weights_are_swapped_in_changes_nothing(kind):
    updater = kind.build(bf16([1.0]), plain_sgd(1e-4))
    push(updater, [1.0])
    own = {"w.0": updater.model.w[0].detach().clone()}
    updater.model.load_state_dict({"w.0": torch.tensor([5.0])})
    assert values(updater.state_dict()["updater"]["masters"]["w.0"]) == [5.0]
    updater.model.load_state_dict(own)
    push(updater, [1.0])
    assert masters(updater)[0] == pytest.approx([0.9998])
