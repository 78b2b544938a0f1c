"""Our kernels as an updater's step, against torch's own."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn

from bench.fresh import in_fresh_process
from helpers import (
    OPTIMIZERS,
    Kind,
    Spy,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    net,
    no_warning,
    on_cpu,
    peak_bytes,
    plain_loop,
    plain_sgd,
    push,
    run,
    stepped,
    through_a_file,
    values,
    warns_once,
)
from updaters import Updater, UpdaterCuda, UpdaterWithScaler
from updaters._kernels import loader, native

pytestmark = pytest.mark.skipif(not native.load(), reason="the package was built without a compiler")

EAGER = Kind(UpdaterWithScaler, "cpu")
SGD, Adam, AdamW = torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW
SETTINGS = {
    "sgd": partial(SGD, lr=0.1),
    "nesterov": partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(SGD, lr=0.1, momentum=0.5, dampening=0.3, maximize=True),
    "amsgrad": partial(Adam, lr=0.01, amsgrad=True, weight_decay=0.1, betas=(0.5, 0.6), eps=1e-3),
    "adamw": partial(AdamW, lr=torch.tensor(0.01), maximize=True, eps=1e-3),
}


class Awkward(nn.Module):
    """Odd sizes, a channels-last weight, views, a tied weight, an empty one, a frozen one and BatchNorm."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.norm, self.first, self.second = nn.BatchNorm2d(5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        flat = torch.randn(70_004)
        self.view, self.transposed = nn.Parameter(flat[3:]), nn.Parameter(torch.randn(7, 3).t())
        self.empty, self.seldom = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.tensor(1.0))

    def forward(self, step):
        images = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(step)).to(self.view.dtype)
        outputs = self.second(self.first(self.norm(self.conv(images)).tanh().mean((2, 3))))
        parts = [outputs, self.view, self.transposed, *([self.seldom] if step % 3 == 1 else [])]
        return sum((part.float() - 1).square().mean() for part in parts) + self.empty.sum()


def in_two_groups(make):
    def build(parameters):
        first, *rest = parameters
        return make([{"params": [first], "lr": 0.03, "weight_decay": 0.2}, {"params": rest}])

    return build


@no_warning
@pytest.mark.parametrize("settings", SETTINGS)
def test_they_equal_the_plain_loop_on_awkward_tensors(settings):
    make, model = in_two_groups(SETTINGS[settings]), Awkward()
    updater, optimizer = EAGER.build(Awkward(), make, clip_value=0.5, fuse="kernels"), make(model.parameters())
    for step in range(5):
        updater.apply(updater.model(step))
        model(step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(updater.model, model)
    torch.testing.assert_close(updater.optimizer.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("exclude_buffers", [False, True])
def test_masters_and_timms_ema_move_in_the_same_pass_as_they_do_apart(dtype, steps, exclude_buffers):
    def train(fuse):
        updater = EAGER.build(Awkward().to(dtype), SETTINGS["adamw"], accum_steps=steps, fuse=fuse)
        updater.ema = ModelEmaV3(updater.model, decay=0.7, exclude_buffers=exclude_buffers).float()
        for step in range(4 * steps):
            updater.apply(updater.model(step) * (float("nan") if step == 1 else 1))
        for weight, master in zip(updater.model.parameters(), stepped(updater), strict=True):
            assert torch.equal(weight, master.to(dtype))
        return stepped(updater), dict(updater.ema.state_dict())

    atol = 1e-5 if dtype is torch.float32 else 3e-4  # A half weight that rounds the other way changes the gradients.
    torch.testing.assert_close(train("kernels"), train(False), atol=atol, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_operator_walks_the_tensors_and_no_gradient_is_written(dtype):
    updater = EAGER.build(Weights(torch.zeros(1000, dtype=dtype)), "adamw", clip_value=0.1)
    updater.ema, walked, kept = ModelEmaV3(updater.model).float(), [], []
    push(updater, 1.0)

    def look(name, arguments):
        if kept and any(getattr(each, "shape", ()) == (1000,) for each in torch.utils._pytree.tree_leaves(arguments)):
            walked.append(name)

    updater.model.w[0].register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
    with Spy(look):
        push(updater, 1.0)
    assert [name for name in walked if "detach" not in name] == []
    assert values(kept[0]) == [256.0] * 1000


@pytest.mark.parametrize(("steps", "most"), [(1, 2), (3, 4)])
def test_half_gradients_take_two_bytes_alone_and_four_in_a_sum(steps, most):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(32))).bfloat16()
    updater, inputs = EAGER.build(model, "adamw", accum_steps=steps), torch.ones(1, 128).bfloat16()

    def window():
        for _ in range(steps):
            updater.apply(model(inputs).sum())

    first_updates = peak_bytes(lambda: [window() for _ in range(3)]) / (32 * 128**2)
    assert most <= first_updates - 8 < most + 0.25, "beyond the two moments"


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_a_run_may_switch_between_the_steps_at_any_checkpoint(optimizer):
    data, saved = batches(8), None
    for index, fuse in enumerate(["kernels", "torch", "kernels", False]):
        updater = EAGER.build(net(seed=index), optimizer, fuse=fuse)
        if saved:
            updater.model.load_state_dict(saved["model"])
            updater.load_state_dict(saved["updater"])
        run(updater, data[2 * index : 2 * index + 2])
        saved = through_a_file(everything(updater))
    assert_same_weights(updater.model, plain_loop(data, optimizer))


def test_tensors_that_moved_since_the_last_update_are_found_anew():
    updater, data = EAGER.build(optimizer="adamw", fuse="kernels"), batches(4)
    run(updater, data[:2])
    stale = [weight.data for weight in updater.model.parameters()]
    before = on_cpu(stale)
    for weight in updater.model.parameters():
        weight.data, state = weight.data.clone(), updater.optimizer.state[weight]
        state.update({key: value.clone() for key, value in state.items()})
    run(updater, data[2:])
    assert_same_weights(updater.model, plain_loop(data, "adamw"))
    assert_identical(stale, before)


def test_they_step_their_own_optimizer_beside_another():
    def pair(parameters):
        first, *rest = parameters
        return [torch.optim.RMSprop([first], eps=1e-2), OPTIMIZERS["adamw"](rest)]

    ours, theirs = (EAGER.build(optimizer=pair, clip_value=0.1, fuse=fuse) for fuse in (True, False))
    for updater in (ours, theirs):
        run(updater, batches(3))
    assert ours.step_names == ("plain", "kernels")
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.parametrize(
    ("cls", "make", "fields", "step"),
    [
        (Updater, AdamW, {}, "kernels"),
        (Updater, AdamW, {"fuse": "torch"}, "torch"),
        (Updater, AdamW, {"fuse": False}, "plain"),
        (Updater, partial(AdamW, fused=True), {}, "torch"),
        (Updater, partial(AdamW, foreach=True), {}, "plain"),
        (Updater, partial(AdamW, foreach=True), {"fuse": "kernels"}, "kernels"),
        (Updater, torch.optim.RMSprop, {}, "plain"),
        (Updater, AdamW, {"state_bits": 8}, "kernels"),
        (Updater, AdamW, {"state_bits": 8, "fuse": False}, "plain"),
        (UpdaterCuda, AdamW, {}, "torch"),
    ],
)
def test_the_repr_names_the_step_before_and_after_an_update(cls, make, fields, step):
    updater = Kind(cls, "cpu").build(optimizer=make, **fields)
    before, operators = repr(updater), []
    with Spy(lambda name, _: operators.append(name)):
        run(updater, batches(1))
    assert before == repr(updater)
    assert (before.endswith(f"step={step!r})"), updater.step_names) == (True, (step,))
    seen = (
        "torch"
        if any("_fused" in x for x in operators)
        else "plain"
        if any("sqrt" in x for x in operators)
        else "kernels"
    )
    assert seen == step


@pytest.mark.parametrize(
    ("cls", "model", "make", "fields", "reason"),
    [
        (Updater, net, torch.optim.RMSprop, {}, "RMSprop is not"),
        (Updater, lambda: net().double(), AdamW, {}, r"0\.weight is torch.float64"),
        (Updater, lambda: net().bfloat16(), AdamW, {"master_weights": False}, "no master"),
        (UpdaterCuda, lambda: net().bfloat16(), AdamW, {}, "Triton"),
    ],
)
def test_insisting_on_them_gives_the_reason_why_they_cannot_run(cls, model, make, fields, reason):
    model = model()
    optimizer = make(model.parameters())
    with pytest.raises(ValueError, match=f"fuse='kernels'.*{reason}"):
        cls(model, optimizer, fuse="kernels", **fields)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight


def test_insisting_on_them_also_holds_for_what_only_a_gradient_shows():
    updater = EAGER.build(nn.Embedding(3, 2, sparse=True), SETTINGS["sgd"], fuse="kernels")
    before = everything(updater)
    with pytest.raises(RuntimeError, match=r"weight has a gradient .*sparse"):
        updater.apply(updater.model(torch.tensor([1])).sum())
    assert_identical(everything(updater), before)


def test_an_option_that_they_do_not_know_leaves_the_step_to_torch():
    updater = EAGER.build(optimizer="adamw")
    updater.optimizer.defaults["cautious"] = True
    run(updater, batches(1))
    assert updater.step_names == ("torch",)


@pytest.fixture
def _loaded_anew():
    loader.native_kernels.cache_clear()
    yield
    loader.native_kernels.cache_clear()


@pytest.mark.usefixtures("_loaded_anew")
def test_a_kernel_that_is_wrong_gets_a_warning_and_is_not_used(monkeypatch):
    step = native.step
    monkeypatch.setattr(native, "step", lambda jobs, divisor, *rest: step(jobs, divisor * 1.01, *rest))
    with warns_once("failed their check"):
        updater = EAGER.build(optimizer="sgd")
        run(updater, batches(3))
    assert_same_weights(updater.model, plain_loop(batches(3)))


@no_warning
@pytest.mark.usefixtures("_loaded_anew")
def test_a_package_without_the_library_takes_torchs_step_and_says_nothing(monkeypatch):
    monkeypatch.setattr(native, "load", lambda: False)
    updater = EAGER.build(optimizer="adamw")
    run(updater, batches(3))
    assert updater.step_names == ("torch",)


def in_tritons_interpreter():
    from bench.counting import Operators
    from helpers import loss_of, poisoned
    from updaters import UpdaterCudaWithScaler

    for fields in ({"fuse": "kernels"}, {"state_bits": 8}):
        ends = []
        for kind in (Kind(UpdaterCudaWithScaler, "cpu"), EAGER):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 1025), nn.Linear(1025, 3)).bfloat16()
            updater, data = kind.build(model, "adamw", clip_value=0.5, **fields), batches(3)
            updater.ema = ModelEmaV3(model, decay=0.5).float()
            run(updater, data[:1], flush=False)
            with Operators(model.parameters()) as seen:
                for batch in (poisoned(data[1]), *data[1:]):
                    seen.next_step()
                    updater.apply(loss_of(model, batch))
            updater.flush()
            assert (updater.step_names == ("kernels",), updater.num_updates) == (True, 3)
            assert seen.stalls == 0 or not kind.defers
            ends.append(updater.ema)
        assert_same_weights(*ends, atol=2e-4)


def test_the_cuda_classes_step_through_triton_with_no_stall():
    pytest.importorskip("triton")
    in_fresh_process(in_tritons_interpreter, TRITON_INTERPRET="1")


def with_equal_layers():
    def train(layers):
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))
        updater = Updater(model, AdamW(model.parameters()), state_bits=8)
        for _ in range(3):
            updater.apply(model(torch.ones(2, 1024)).sum())
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    one = train(1)
    peak = (train(41) - one) / (40 * 2**20)
    assert peak < 13, f"{peak:.2f} bytes per parameter, where 10.2 are live and the lost gradients would make 14.2"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's resident memory")
@pytest.mark.any_torch
def test_the_memory_of_the_first_gradients_is_used_again():
    in_fresh_process(with_equal_layers, OMP_NUM_THREADS="1")


@pytest.mark.parametrize("tied", ["before the first update", "later"])
def test_weights_that_share_memory_are_left_to_torch(tied):
    """Two threads would race for them."""
    updater = EAGER.build(Weights([0.0], [0.0]), plain_sgd())
    first, second = updater.model.w
    if tied == "later":
        push(updater, [0.0], [0.0])
    second.data = first.data
    push(updater, [1.0], [1.0])
    assert (values(first), updater.step_names == ("torch",)) == ([-2.0], True)


@pytest.mark.parametrize("change", ["transposed", "dtype", "freed"])
def test_state_that_changed_in_place_since_it_was_checked_does_not_reach_them(change):
    updater = EAGER.build(Weights(torch.zeros(4, 4)), "adamw", fuse="kernels")
    for _ in range(3):
        push(updater, 1.0)
    moment = updater.optimizer.state[updater.model.w[0]]["exp_avg"]
    if change == "freed":
        moment.untyped_storage().resize_(0)
    else:
        moment.data = moment.data.t() if change == "transposed" else moment.data.half()
    with pytest.raises(RuntimeError, match="cannot run"):
        push(updater, 1.0)


def test_an_ema_follows_a_layer_and_a_buffer_that_were_replaced():
    def train(fuse):
        updater = EAGER.build(net(batchnorm=True), "sgd", fuse=fuse)
        ema = updater.ema = ModelEmaV3(updater.model, decay=0.5)
        if not fuse:
            ema.update = ema.update  # With a method of the instance's own, timm's code runs.
        run(updater, batches(3))
        ema.module[3], updater.model[1].running_mean = net(seed=1)[2], torch.ones(6)
        run(updater, batches(2))
        return dict(ema.state_dict())

    torch.testing.assert_close(train(True), train(False))
