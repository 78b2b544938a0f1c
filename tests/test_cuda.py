"""The CUDA classes without a GPU: no read of a fresh value, no mix of devices, and a fixed count of operators."""

import math
import sys
from dataclasses import fields
from functools import partial

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.counting import Operators
from helpers import Kind, Spy, Weights, batches, loss_of, net, peak_bytes, plain_sgd, poisoned, push, run, values
from updaters import SkipSpikes, Updater, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler

both = pytest.mark.parametrize("cls", [UpdaterCuda, UpdaterCudaWithScaler])


def stalls_per_update(cls, optimizer, dtype=torch.float32, **fields):
    updater = Kind(cls, "cpu").build(net(batchnorm=True).to(dtype), optimizer, clip_value=0.1, accum_steps=2, **fields)
    updater.scheduler = CosineLRScheduler(updater.optimizer, 20, t_in_epochs=False)
    updater.ema = ModelEmaV3(updater.model).float()
    data, counts, logged = batches(12), [], []
    data[5] = poisoned(data[5])
    weight = torch.tensor(5)
    with Operators([*updater.model.parameters(), *updater.model.buffers(), weight]) as seen:
        for batch in data:
            seen.next_step()
            result = updater.apply(loss_of(updater.model, batch), weight=weight)
            updater.after_step(lambda result: logged.append(result.loss.item()), result)
            if not result.accumulated:
                counts.append(seen.stalls - sum(counts))
    assert len(logged) >= 11
    return counts[1:]


@both
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_stall_with_a_fused_optimizer(cls, optimizer, dtype):
    assert stalls_per_update(cls, optimizer, dtype, transforms=[SkipSpikes()]) == [0] * 5


@both
@pytest.mark.parametrize("clip_fn", ["value", "agc"])
def test_no_stall_with_the_other_clips(cls, clip_fn):
    assert stalls_per_update(cls, "adamw", clip_fn=clip_fn) == [0] * 5


@both
def test_one_stall_with_another_optimizer(cls):
    assert stalls_per_update(cls, "rmsprop") == [1] * 5


def test_the_counter_sees_the_stalls_of_an_eager_class():
    assert min(stalls_per_update(UpdaterWithScaler, "adamw", fuse="torch")) > 1


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operators_do_not_grow_with_the_number_of_tensors(cls, dtype):
    def count(layers):
        blocks = [each for _ in range(layers) for each in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
        updater = Kind(cls, "cpu").build(nn.Sequential(*blocks, nn.Linear(4, 3)).to(dtype), "adamw", clip_value=1.0)
        run(updater, batches(2))
        plain, loss = (loss_of(updater.model, batches(1)[0]) for _ in range(2))
        with Operators() as backward:
            plain.backward()
        updater.reset()
        with Operators() as whole:
            updater.apply(loss)
        return whole.count() - backward.count()

    assert count(2) == count(20) < 80


class DeviceRules(TorchDispatchMode):
    """With meta in the place of CUDA: fails on whatever would make a GPU wait. Host reads answer False."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        if func is torch.ops.aten._local_scalar_dense.default:
            assert devices == {"cpu"}, "read from the device"
            return False
        assert len(devices) < 2, f"{func} mixes devices"
        if func is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            assert kwargs.get("non_blocking"), "blocking transfer"
        return func(*args, **kwargs)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("clip_fn", ["norm", "value", "agc"])
def test_fake_tensors_mix_no_devices_and_read_only_host_copies(cls, dtype, clip_fn, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        make = partial(dict, device="meta", dtype=dtype)
        model = nn.Sequential(nn.Linear(4, 4, **make()), nn.BatchNorm1d(4, **make()))
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():  # As after a first update, which may wait.
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.ones((), device="meta"), **moments}
        updater = cls(model, optimizer, clip_fn, 1.0, accum_steps=2, transforms=[SkipSpikes(), lambda grads: False])
        updater.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        logged = []
        with DeviceRules():
            for weight in (1, 2.5, torch.ones((), device="meta"), 4, 5):
                result = updater.apply(model(torch.ones(3, 4, **make())).sum(), weight=weight)
                updater.after_step(lambda result: logged.append(result.loss.device.type), result)
            updater.flush()
            with pytest.raises(AssertionError, match="read from the device"):
                result.loss.item()
    assert (logged, updater.num_updates) == (["cpu"] * 5, 3)


class MetaAsGpu(TorchDispatchMode):
    """Lets meta tensors play a GPU's: counts the host's waits for them, and answers every read with 0."""

    def __init__(self):
        super().__init__()
        self.waits, self.pinned = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default and (args[0].is_meta or is_fake(args[0])):
            self.waits += args[0].device.type == "meta"
            return False
        if "_fused_" in str(func) and is_fake(args[0][0]):  # Not all of these have a meta kernel.
            return None
        if func is torch.ops.aten.is_pinned.default:
            return self.is_pinned(args[0])
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            copy = torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
            if kwargs.get("non_blocking"):  # CUDA makes such a copy in pinned memory.
                self.pinned.append(copy)
            else:
                self.waits += 1
            return copy
        return func(*args, **kwargs)

    def is_pinned(self, tensor):
        return any(tensor.untyped_storage() is each.untyped_storage() for each in self.pinned)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    with MetaAsGpu() as mode:
        yield mode


@pytest.fixture
def gpus(monkeypatch):
    """Fake tensors keep the index of a meta device, so they can play several GPUs."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
    with FakeTensorMode(allow_non_fake_inputs=True), MetaAsGpu() as mode:
        yield mode


def warm(cls, *devices, step=None):
    """An updater with a weight on each device, and with AdamW's state as after a first update."""
    model = nn.ParameterList([torch.zeros(3, device=device) for device in devices])
    optimizer = torch.optim.AdamW(model.parameters())
    for weight in model:
        moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": weight.new_ones(()) if step is None else step, **moments}
    return cls(model, optimizer, clip_value=1.0)


def one_update(updater):
    """The name and arguments of each operator in it."""
    calls, first = [], updater.model[0]
    loss = sum(weight.sum().to(first.device) for weight in updater.model)
    with Spy(lambda *call: calls.append(call)):
        updater.apply(loss)
    return calls


def fused(calls):
    return [arguments for name, arguments in calls if "_fused_" in name]


@both
@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
@pytest.mark.parametrize("clip", [{}, {"clip_value": math.inf}, {"clip_value": 1.0, "clip_fn": lambda *_: None}])
def test_fused_adam_steps_with_no_gradient_whose_square_overflows(cls, optimizer, clip):
    """From torch 2.14, the CUDA kernel would make NaN weights of it."""

    def look(name, arguments):
        if "_fused_" in name and not arguments.get("found_inf"):
            divisor = arguments.get("grad_scale")
            squares.append((arguments["grads"][0] / (1 if divisor is None else divisor)).square().max().item())

    updater, squares = Kind(cls, "cpu").build(Weights([0.0, 0.0]), optimizer, **clip), []
    with Spy(look):
        results = [push(updater, gradient) for gradient in ([1e20, 1.0], [3.0, 1.0], [1e30, 1.0])]
    assert squares == pytest.approx([9.0])
    assert [values(result.skipped) for result in results] == [True, False, True]
    assert updater.model.w[0].isfinite().all()


@both
@pytest.mark.parametrize(
    ("device", "dtype"), [("meta:1", torch.float64), ("meta:0", torch.float32), ("cpu", torch.float64)]
)
def test_the_kernel_gets_its_step_counts_in_float32_on_the_weights_device(cls, device, dtype, gpus):
    (call,) = fused(one_update(warm(cls, "meta:1", step=torch.ones((), device=device, dtype=dtype))))
    assert [(step.device, step.dtype) for step in call["state_steps"]] == [(torch.device("meta:1"), torch.float32)]


@both
def test_a_bare_optimizer_state_has_its_step_counts_on_the_host_as_a_plain_loop_wants(cls, gpus):
    updater = warm(cls, "meta:0")
    one_update(updater)
    assert updater.optimizer.state_dict()["state"][0]["step"].device.type == "cpu"
    gpus.waits = 0
    assert (len(fused(one_update(updater))), gpus.waits) == (1, 0)


@both
def test_the_kernel_gets_no_float64_rate_on_the_device(cls, gpus):
    rate = torch.full((), 0.1, dtype=torch.float64, device="meta:0")
    updater = warm(cls, "meta:0")
    updater.optimizer.param_groups[0]["lr"] = rate
    calls = fused(one_update(updater))
    updater.flush()
    assert [call["lr"].dtype for call in calls] == [torch.float32]
    assert updater.optimizer.param_groups[0]["lr"] is rate
    assert updater.num_updates == 1


@both
def test_a_model_on_two_gpus_costs_no_wait_and_no_division_pass(cls, gpus):
    updater = warm(cls, "meta:0", "meta:1")
    calls = one_update(updater)
    assert gpus.waits == 0
    assert [name for name, _ in calls if "_foreach_mul" in name or "_foreach_div" in name] == []
    places = [[call[key].device.index for key in ("grad_scale", "found_inf")] for call in fused(calls)]
    assert sorted(places) == [[0, 0], [1, 1]]


def test_gradients_on_the_host_get_the_fast_norm_without_float64(gpu):
    """As under FSDP2's CPU offload, where the updater's device is not that of the gradients."""
    model = nn.ParameterList([torch.zeros(3, device="meta"), torch.zeros(2**17)])
    updater, calls = UpdaterCuda(model, torch.optim.SGD(model.parameters(), foreach=False), clip_value=1.0), []
    model[1].register_hook(torch.ones_like)  # The gradient that comes from a meta loss has no values.
    with Spy(lambda *call: calls.append(call)):
        updater.apply(model[0].sum() + model[1].sum())
    on_host = [call for call in calls if any(getattr(leaf, "shape", ()) == (2**17,) for leaf in tree_leaves(call))]
    assert on_host
    assert [name for name, arguments in on_host if arguments.get("dtype") is torch.float64] == []


@both
def test_a_deferred_call_gets_ordinary_tensors_that_it_may_keep(cls, gpu):
    updater, history = warm(cls, "meta"), []
    updater.after_step(history.append, updater.apply(updater.model[0].sum()))
    updater.flush()
    tensors = [getattr(history[0], each.name) for each in fields(history[0])[1:]]
    assert gpu.pinned
    assert [(each.device.type, gpu.is_pinned(each)) for each in tensors] == [("cpu", False)] * 5


def test_a_trailing_ema_needs_no_more_memory_than_an_eager_one():
    def peak(cls):
        layers = [each for _ in range(16) for each in (nn.Linear(128, 128), nn.Tanh())]
        base = nn.Sequential(*layers).bfloat16().requires_grad_(False)
        model = nn.ModuleList([nn.Linear(4, 128), base])
        updater = cls(model, torch.optim.AdamW(model[0].parameters()), ema=ModelEmaV3(model).float())
        inputs = torch.ones(256, 4)

        def train():
            for _ in range(3):
                updater.after_step(id, updater.apply(base(model[0](inputs).bfloat16()).sum()))

        return peak_bytes(train)

    assert peak(UpdaterCuda) < 1.1 * peak(Updater)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_equal_weights_on_the_device_cost_no_pass_over_the_gradients_per_micro_batch(dtype):
    """With a loss scaler they still do, since a later, larger weight could overflow float16."""
    cls = UpdaterCuda

    def look(name, arguments):
        rescales = name.split(".")[1] in ("_foreach_mul_", "_foreach_div_", "mul_", "div_")
        passes.append(rescales and any(each.numel() == 1000 for each in tree_leaves(arguments["self"])))

    updater, passes = Kind(cls, "cpu").build(Weights(torch.zeros(1000, dtype=dtype)), plain_sgd(), accum_steps=8), []
    with Spy(look):
        for gradient in range(8):
            push(updater, float(gradient), weight=torch.tensor(32))
    assert sum(passes) <= 1
    assert values(updater.model.w[0]) == pytest.approx([-3.5] * 1000)


def test_apply_under_cuda_graph_capture_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with FakeTensorMode():
        model = nn.ParameterList([torch.zeros(3, device="cuda:0")])
        updater, leaf = UpdaterCuda(model, plain_sgd()(model.parameters())), torch.ones((), requires_grad=True)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            updater.apply(leaf * 2)  # On the host, since a backward pass over fake CUDA tensors needs a real GPU.
        assert leaf.grad is None
