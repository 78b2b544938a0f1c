"""The CUDA classes without a GPU: no read of a fresh value, no mix of devices, and a fixed count of operators."""

import sys
from functools import partial

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.counting import Operators
from helpers import Kind, batches, loss_of, net, poisoned, run
from updaters import SkipSpikes, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler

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
    assert min(stalls_per_update(UpdaterWithScaler, "adamw")) > 1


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
