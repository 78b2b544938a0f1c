"""What only a real GPU can show. With one present, every test that takes `kind` runs on it as well."""

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3

from helpers import OPTIMIZERS, Spy, batches, loss_of, net, run
from updaters import SkipSpikes, UpdaterCuda, UpdaterCudaWithScaler, create_updater

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def build(optimizer="adamw", dtype=torch.float32, **fields):
    model = net(batchnorm=True).to("cuda", dtype)
    return create_updater(model, OPTIMIZERS[optimizer](model.parameters()), clip_value=1.0, **fields)


def gpu_batches(count):
    return [(inputs.cuda(), targets.cuda()) for inputs, targets in batches(count)]


def test_the_factory_picks_the_cuda_classes():
    assert type(build(device="cuda")) is UpdaterCuda
    assert type(build(precision="fp16-mixed")) is UpdaterCudaWithScaler


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_torch_reports_no_synchronising_call(optimizer, dtype):
    updater = build(optimizer, dtype, loss_scale=128, accum_steps=2, transforms=[SkipSpikes()])
    updater.scheduler = CosineLRScheduler(updater.optimizer, 20, t_in_epochs=False)
    updater.ema = ModelEmaV3(updater.model).float()
    data, logged = gpu_batches(8), []
    run(updater, data[:2], weighted=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in data[2:]:
            result = updater.apply(loss_of(updater.model, batch), weight=5)
            updater.after_step(lambda result: logged.append(result.loss.item()), result)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    updater.flush()
    assert (len(logged), updater.num_updates) == (6, 4)


def test_apply_returns_while_the_device_is_busy_and_the_copies_are_still_right():
    updater, data, logged = build(), gpu_batches(3), []
    for batch in data:
        updater.after_step(lambda _: None, *run(updater, [batch], flush=False))
    updater.flush()
    torch.cuda._sleep(2_000_000_000)
    (result,) = run(updater, data[:1], flush=False)
    updater.after_step(lambda result: logged.append(result.loss.item()), result)
    assert not torch.cuda.current_stream().query()
    updater.flush()
    assert logged == [result.loss.item()]


def test_adams_step_counts_are_saved_on_the_host_and_move_back():
    updater = build()
    run(updater, gpu_batches(2))
    state = updater.state_dict()
    assert all(each["step"].is_cpu for each in state["optimizer"]["state"].values())
    updater.load_state_dict(state)
    run(updater, gpu_batches(1))
    assert all(each["step"].is_cuda and each["step"] == 3 for each in updater.optimizer.state.values())


def test_an_export_gathers_offloaded_shards_on_the_gpu():
    """NCCL takes no tensors of the CPU. This process is one of two ranks, of which the other is imitated."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, devices = torch.distributed.init_device_mesh("cuda", (2,)), []
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh, offload_policy=CPUOffloadPolicy())
        updater = create_updater(model, torch.optim.SGD(model.parameters()))
        with Spy(lambda name, given: devices.append(given["input"].device.type) if "all_gather" in name else None):
            updater.export_weights()
    finally:
        torch.distributed.destroy_process_group()
    assert (model.weight.device.type, devices) == ("cpu", ["cuda"] * 2)
