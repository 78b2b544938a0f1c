"""`state_bits=8`, against the same run with full state."""

import copy
import math
from functools import partial

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.utils._pytree import tree_leaves

from helpers import (
    DATA,
    Kind,
    Weights,
    assert_identical,
    batches,
    everything,
    no_warning,
    peak_bytes,
    plain_sgd,
    poisoned,
    push,
    run,
    stepped,
    through_a_file,
    values,
)
from updaters import SkipSpikes, Updater, UpdaterCudaWithScaler, UpdaterWithScaler

EAGER = Kind(UpdaterWithScaler, "cpu")
# Over CPU tensors, the CUDA classes run the reference formulation.
both = pytest.mark.parametrize("which", [EAGER, Kind(UpdaterCudaWithScaler, "cpu")], ids=str)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
optimizers = pytest.mark.parametrize("optimizer", ["sgd", "adamw"])


def wide_net(dtype=torch.bfloat16, seed=0):
    """Only the middle weight is large enough for 8 bits."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 65), nn.Tanh(), nn.Linear(65, 65), nn.Tanh(), nn.Linear(65, 3)).to(dtype)


def build(which=EAGER, dtype=torch.bfloat16, optimizer="adamw", seed=0, state_bits=8, **fields):
    return which.build(wide_net(dtype, seed), optimizer, state_bits=state_bits, clip_value=0.5, **fields)


def precise(updater):
    """All weights with all their digits, as a 32-bit updater loads them."""
    twin = EAGER.build(copy.deepcopy(updater.model), lambda each: type(updater.optimizer)(each))
    twin.load_state_dict(
        {"optimizer": (state := updater.state_dict())["optimizer"], "updater": state["updater"] | BARE}
    )
    return torch.cat([each.detach().flatten() for each in stepped(twin)])


BARE = {"ema": None, "schedulers": [], "transforms": []}


def resume(updater, saved, model_first=True):
    steps = [lambda: updater.model.load_state_dict(saved["model"]), lambda: updater.load_state_dict(saved["updater"])]
    for step in steps if model_first else reversed(steps):
        step()
    return updater


@no_warning
@both
@dtypes
@optimizers
def test_a_run_with_a_clip_weights_a_skip_and_an_ema_stays_near_full_state(which, dtype, optimizer):
    data, ends = batches(16, sizes=(2, 7, 4)), []
    data[0], data[7] = poisoned(data[0]), poisoned(data[7])
    for state_bits in (8, 32):
        updater = build(which, dtype, optimizer, state_bits=state_bits, accum_steps=2, transforms=[SkipSpikes()])
        start, updater.ema = precise(updater), ModelEmaV3(updater.model, decay=0.5).float()
        run(updater, data, weighted=True)
        assert updater.num_updates == 6
        ends.append([precise(updater) - start, nn.utils.parameters_to_vector(updater.ema.parameters()) - start])
    for narrow, full in zip(*ends, strict=True):
        assert 0 < (narrow - full).norm() < 0.02 * full.norm()


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 3.125), (torch.float32, 2.125)])
def test_the_state_and_its_checkpoint_are_small_and_the_optimizer_keeps_the_models_weights(dtype, size):
    updater = EAGER.build(Weights(torch.ones(2**14, dtype=dtype)), "adamw", state_bits=8)
    push(updater, 1.0)
    state = updater.state_dict()
    assert sum(each.nbytes for each in tree_leaves(state) if isinstance(each, torch.Tensor)) == size * 2**14 + 4
    assert updater.optimizer.param_groups[0]["params"][0] is updater.model.w[0]


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_updates_too_small_for_the_weight_and_its_extra_bits_add_up(which, dtype):
    updater = which.build(Weights(torch.ones(4096, dtype=dtype)), plain_sgd(1e-6), state_bits=8)
    for _ in range(300):
        push(updater, 1.0)
    assert (1 - precise(updater).double()).mean().item() == pytest.approx(3e-4, rel=0.02)


@both
@dtypes
@optimizers
@pytest.mark.parametrize("model_first", [True, False])
def test_resume_is_bit_identical_also_in_an_open_window(which, dtype, optimizer, model_first):
    make, data = partial(build, which, dtype, optimizer, accum_steps=2), batches(8)
    unbroken, saving = make(), make()
    run(unbroken, data)
    for start, stop in ((0, 1), (1, 4), (4, 5)):
        run(saving, data[start:stop], flush=False)
        resumed = resume(make(seed=1), through_a_file(everything(saving)), model_first)
        run(resumed, data[stop:])
        assert_identical(everything(resumed), everything(unbroken))


@dtypes
@optimizers
@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("bits", [(8, 32), (32, 8)], ids=str)
def test_either_width_loads_into_the_other(dtype, optimizer, model_first, bits):
    source, target = (build(EAGER, dtype, optimizer, seed, state_bits=each) for seed, each in enumerate(bits))
    data = batches(8)
    run(source, data[:4])
    resume(target, through_a_file(everything(source)), model_first)
    start = precise(source)
    torch.testing.assert_close(precise(target), start, rtol=2**-14, atol=1e-7)
    for updater in (source, target):
        run(updater, data[4:])
    assert (precise(target) - precise(source)).norm() < 0.02 * (precise(source) - start).norm()
    native = build(EAGER, dtype, optimizer, state_bits=bits[1])
    run(native, data[:1])
    assert [set(each) for each in target.optimizer.state.values()] == [set(x) for x in native.optimizer.state.values()]


@pytest.mark.parametrize(("bits", "state_bytes"), [((8, 8), 3.125), ((32, 8), 3.125), ((8, 32), 9)])
def test_a_load_converts_tensor_by_tensor(bits, state_bytes):
    source, target = (
        EAGER.build(Weights(*torch.ones(32, 2**13).bfloat16()), "adamw", state_bits=each) for each in bits
    )
    push(source, *[1.0] * 32)
    state = source.state_dict()
    assert peak_bytes(lambda: target.load_state_dict(state)) / 2**18 < state_bytes + 2


def test_state_that_the_optimizer_has_already_is_converted():
    first, data = build(dtype=torch.float32, state_bits=32), batches(4)
    run(first, data[:2])
    start, (model, optimizer) = precise(first), copy.deepcopy((first.model, first.optimizer))
    second = UpdaterWithScaler(model, optimizer, clip_value=0.5, state_bits=8)
    for updater in (first, second):
        run(updater, data[2:])
    assert optimizer.state[model[2].weight]["exp_avg_8bit"].dtype is torch.int8
    assert (precise(second) - precise(first)).norm() < 0.02 * (precise(first) - start).norm()


def test_format_2_still_opens_whole():
    """The file holds `build(accum_steps=2)` after 5 calls, and the weights after the other 3. Never rewrite it."""
    saved = torch.load(DATA / "format_2.pt", weights_only=True)
    updater = resume(build(seed=1, accum_steps=2), saved)
    state = updater.state_dict()
    old = saved["updater"]["updater"]
    assert_identical(list(state["updater"]["window"]["gradients"].values()), list(old["window"]["gradients"].values()))
    assert (updater.num_updates, state["updater"]["window"]["count"]) == (old["num_updates"], 1)
    assert_identical(state["optimizer"]["state"], saved["updater"]["optimizer"]["state"])
    start = precise(updater)
    assert_identical(start, saved["precise"])
    run(updater, saved["batches"])
    assert (precise(updater) - saved["end"]).norm() < 0.02 * (saved["end"] - start).norm()


@pytest.mark.parametrize("key", ["exp_avg_8bit", "exp_avg_sq_scale", "extra_bits", "step"])
@pytest.mark.parametrize("damage", ["missing", "short"])
def test_a_damaged_state_is_refused_whole(key, damage):
    source, target = build(seed=1), build()
    for updater in (source, target):
        run(updater, batches(2))
    state, before = through_a_file(source.state_dict()), everything(target)
    entry = state["optimizer"]["state"][2]
    if damage == "missing":
        del entry[key]
    else:
        entry[key] = entry[key].flatten()[:-1]
    with pytest.raises(ValueError, match=key):
        target.load_state_dict(state)
    assert_identical(everything(target), before)


@both
@pytest.mark.parametrize("size", [8, 4096])
def test_a_write_to_the_model_is_the_new_weight(which, size):
    updater = which.build(Weights(torch.ones(size).bfloat16()), plain_sgd(1e-3), state_bits=8)
    push(updater, 1.0)
    updater.model.w[0].data.fill_(3.0)
    push(updater, 0.0)
    assert values(updater.model.w[0]) == [3.0] * size


@both
@pytest.mark.parametrize("where", ["transform", "clip_fn", "pre-hook", "post-hook"])
def test_user_code_gets_the_models_own_parameters_with_unscaled_gradients(which, where):
    def look(parameters, *_):
        seen.extend((each is updater.model.w[0], values(each.grad)[0]) for each in parameters)

    fields = {
        "transform": {"transforms": [lambda grads: look(each for _, each in grads.named_parameters())]},
        "clip_fn": {"clip_fn": look, "clip_value": 1.0},
    }.get(where, {})
    seen, updater = (
        [],
        which.build(Weights(torch.zeros(4096).bfloat16()), plain_sgd(), state_bits=8, accum_steps=2, **fields),
    )
    if "hook" in where:
        register = getattr(updater.optimizer, f"register_step_{where.replace('-', '_')}")
        register(lambda optimizer, *_: look(optimizer.param_groups[0]["params"]))
    for gradient in (1.0, 2.0):
        push(updater, gradient)
    assert (seen, values(updater.model.w[0])[0]) == ([(True, 1.5)], -1.5)


@both
@pytest.mark.parametrize("clip_fn", ["value", "agc"])
def test_the_other_clips_hold_with_float16(which, clip_fn):
    ends = []
    for bits in (8, 32):
        model = Weights(torch.ones(64, 64).half())
        push(updater := which.build(model, plain_sgd(), state_bits=bits, clip_fn=clip_fn, clip_value=0.25), 4.0)
        ends.append(precise(updater))
    torch.testing.assert_close(*ends, rtol=1e-4, atol=0)


def test_sparse_gradients_and_a_change_of_layout_are_stepped():
    model = nn.ModuleList([nn.Embedding(64, 64, sparse=True), nn.Conv2d(32, 32, 2, bias=False)])
    ends = []
    for bits in (8, 32):
        updater = EAGER.build(copy.deepcopy(model), partial(torch.optim.SGD, lr=0.1, momentum=0.5), state_bits=bits)
        table, conv = updater.model
        for layout in (torch.contiguous_format, torch.channels_last):
            conv.to(memory_format=layout)
            updater.apply(table(torch.tensor([1, 1, 5])).sum() + conv.weight.square().sum())
        ends.append(list(updater.model.parameters()))
    torch.testing.assert_close(*ends, atol=5e-3, rtol=0)


def test_another_optimizer_in_the_list_keeps_full_state_and_masters():
    def pair(parameters):
        first, second = parameters
        return [torch.optim.RMSprop([first], lr=1e-3), torch.optim.AdamW([second], weight_decay=0)]

    updater = EAGER.build(Weights(*torch.zeros(2, 4096).bfloat16()), pair, state_bits=8)
    push(updater, 1.0, 1.0)
    updater.load_state_dict(through_a_file(updater.state_dict()))
    (rmsprop,), (adamw,) = (each.state.values() for each in updater.optimizer)
    assert (rmsprop["square_avg"].dtype, adamw["exp_avg_8bit"].dtype) == (torch.float32, torch.int8)
    assert [values(each)[0] for each in updater.model.w] == pytest.approx([-1e-2, -1e-3], rel=0.01)


def test_torchs_generator_is_left_alone_and_a_copy_trains_alike():
    updater, data = build(), batches(4)
    before = torch.get_rng_state()
    run(updater, data[:2])
    twin = copy.deepcopy(updater)
    for each in (updater, twin):
        run(each, data[2:])
    assert torch.equal(torch.get_rng_state(), before)
    assert_identical(everything(twin), everything(updater))


def test_a_skipped_first_update_leaves_no_state(kind):
    kind.not_on_xla("it refuses 8-bit state")
    updater = kind.build(Weights(torch.ones(4096)), "adamw", state_bits=8)
    push(updater, math.nan)
    assert updater.state_dict()["optimizer"]["state"] == {}


def test_the_optimizers_own_step_raises():
    updater = build()
    with pytest.raises(RuntimeError, match=r"8-bit.*updater\.apply"):
        updater.optimizer.step()


@pytest.mark.parametrize(
    ("dtype", "make", "fields", "reason"),
    [
        (torch.float32, torch.optim.RMSprop, {}, "RMSprop"),
        (torch.float32, partial(torch.optim.Adam, amsgrad=True), {}, "amsgrad"),
        (torch.float64, torch.optim.Adam, {}, "float64"),
        (torch.bfloat16, torch.optim.Adam, {"master_weights": False}, "master_weights=False"),
        (torch.float16, torch.optim.Adam, {"transforms": [print]}, "float16"),
        (torch.float16, torch.optim.Adam, {"clip_fn": print, "clip_value": 1.0}, "float16"),
    ],
)
def test_what_cannot_work_is_refused_at_build_and_changes_nothing(dtype, make, fields, reason):
    model = wide_net(dtype)
    optimizer = make(model.parameters())
    with pytest.raises(ValueError, match=f"state_bits=8.*{reason}"):
        Updater(model, optimizer, state_bits=8, **fields)
    optimizer.step()


def test_it_is_refused_on_xla_alone(kind):
    if kind.device == "xla":
        with pytest.raises(ValueError, match=r"state_bits=8.*XLA"):
            kind.build(state_bits=8)
    else:
        with pytest.raises(AttributeError, match="state_bits"):
            kind.build(state_bits=8).state_bits = 32


def test_the_optimizers_own_load_casts_nothing():
    def by_key(state):
        return [sorted(entry.items()) for _, entry in sorted(state["updater"]["optimizer"]["state"].items())]

    updater = build(dtype=torch.float16)
    run(updater, batches(1))
    before = everything(updater)
    updater.optimizer.load_state_dict(through_a_file(updater.optimizer.state_dict()))
    assert_identical(by_key(everything(updater)), by_key(before))


def test_a_clip_by_value_frees_each_half_gradient_as_it_widens_it():
    model = Weights(*torch.ones(32, 2**13).bfloat16())
    updater = EAGER.build(model, "adamw", state_bits=8, clip_fn="value", clip_value=1.0)
    push(updater, *[1.0] * 32)
    assert peak_bytes(lambda: updater.apply(sum(each.sum() for each in model.w))) / 2**18 < 4.5


@both
@pytest.mark.parametrize("size", [8, 4096])
@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("value", "moved"), [(0.0, 1.0), (4.0, 3.0), (None, 1.0)])
def test_a_momentum_that_is_assigned_counts(which, size, saved, value, moved):
    def make():
        return which.build(Weights(torch.zeros(size)), partial(torch.optim.SGD, lr=1.0, momentum=0.5), state_bits=8)

    push(updater := make(), 2.0)
    for _ in range(2):
        push(updater, 2.0)
        state, before = updater.optimizer.state[updater.model.w[0]], values(updater.model.w[0])[0]
        state["momentum_buffer"] = None if value is None else torch.ones(size)
        if value is not None:
            state["momentum_buffer"].mul_(value)
        stepping = resume(make(), everything(updater)) if saved else updater
        push(stepping, 1.0)
        assert values(stepping.model.w[0]) == pytest.approx([before - moved] * size, abs=0.02)


@both
@pytest.mark.parametrize("how", ["assigned", "zeroed", "cleared"])
def test_adam_starts_anew_once_its_state_is_reset(which, how):
    model = Weights(torch.zeros(4096).bfloat16())
    updater = which.build(model, partial(torch.optim.Adam, lr=1.0), state_bits=8)
    for _ in range(3):
        push(updater, 100.0)
    state = updater.optimizer.state[model.w[0]]
    keys = set(state)
    if how == "assigned":
        state.update(exp_avg=torch.zeros_like(model.w[0]), exp_avg_sq=torch.zeros_like(model.w[0]), step=0)
    elif how == "zeroed":
        for tensor in state.values():
            tensor.zero_()
    else:
        state.clear()
    push(updater, -1.0)
    assert values(model.w[0]) == pytest.approx([-2.0] * 4096, abs=0.05)
    assert set(updater.optimizer.state[model.w[0]] if how == "cleared" else state) == keys


LAYOUTS = torch.contiguous_format, torch.channels_last


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("trained", LAYOUTS, ids=str)
@pytest.mark.parametrize("resumed", LAYOUTS, ids=str)
@pytest.mark.parametrize("file", LAYOUTS, ids=str)
def test_the_memory_order_of_a_file_does_not_matter(bits, trained, resumed, file):
    def make(layout, state_bits=8):
        conv = nn.Conv2d(32, 32, 2, bias=False).to(memory_format=layout)
        return EAGER.build(conv, partial(torch.optim.SGD, lr=1.0, momentum=0.5), state_bits=state_bits)

    source, gradient = make(trained), torch.logspace(-1, 1, 32).view(32, 1, 1).expand(32, 32, 2, 2)
    source.apply((source.model.weight * gradient).sum())
    state, target = through_a_file(source.state_dict()), make(resumed, bits)
    entry = state["optimizer"]["state"][0]
    entry["momentum_buffer_8bit"] = entry["momentum_buffer_8bit"].contiguous(memory_format=file)
    target.load_state_dict(state)
    if (bits, trained) == (8, resumed):
        assert_identical(target.optimizer.state_dict()["state"], source.optimizer.state_dict()["state"])
    before = target.model.weight.detach().clone()
    target.apply(target.model.weight.sum() * 0)
    torch.testing.assert_close(before - target.model.weight, gradient / 2, rtol=0.2, atol=0)


def test_a_model_that_is_cast_to_float32_loses_its_extra_bits():
    updater = build(watch_every=1)
    run(updater, batches(2))
    updater.model.float()
    run(updater, batches(2))
    assert not {"extra_bits", "master"} & {key for state in updater.optimizer.state.values() for key in state}


def test_an_assigned_moment_of_another_shape_is_refused():
    updater = EAGER.build(Weights(torch.ones(100, 64)), "adamw", state_bits=8)
    push(updater, 1.0)
    updater.optimizer.state[updater.model.w[0]]["exp_avg"] = torch.zeros(64)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(64,\)"):
        push(updater, 1.0)
