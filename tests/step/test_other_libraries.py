"""Optimizers from other libraries that step elsewhere, keep gradients elsewhere, or save memory."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from helpers import (
    Kind,
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    everything,
    net,
    no_warning,
    plain_sgd,
    push,
    through_a_file,
    values,
    warns_once,
)
from updaters import SkipSpikes, Updater, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler

EAGER = Kind(Updater, "cpu")


@pytest.fixture(autouse=True)
def _no_compiling():
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step.
        yield


def test_a_hook_that_steps_inside_backward_is_refused_at_the_first_update(kind):
    def step(_):
        updater.optimizer.step()
        updater.optimizer.zero_grad()

    updater = kind.build(Weights([1.0]), plain_sgd(0.1), clip_value=0.5)
    updater.model.w[0].register_post_accumulate_grad_hook(step)
    with pytest.raises(RuntimeError, match="inside the backward pass"):
        push(updater, [1.0])


def test_optimis_gradient_release_is_refused_at_the_first_update():
    optimi, model = pytest.importorskip("optimi"), Weights([1.0])
    optimizer = optimi.SGD(model.parameters(), lr=0.1, gradient_release=True)
    optimi.prepare_for_gradient_release(model, optimizer)
    with pytest.raises(RuntimeError, match="inside the backward pass"):
        push(UpdaterWithScaler(model, optimizer, clip_value=0.5), [1.0])


def private_line():
    """A weight of 0 under Opacus, with no noise and a bound that clips nothing."""
    opacus = pytest.importorskip("opacus")
    model = opacus.GradSampleModule(nn.Linear(1, 1, bias=False))
    nn.init.zeros_(next(model.parameters()))
    options = {"noise_multiplier": 0.0, "max_grad_norm": 100.0, "expected_batch_size": 2}
    return model, opacus.optimizers.DPOptimizer(plain_sgd()(model.parameters()), **options)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("cls", "fields", "weights"),
    [
        (UpdaterWithScaler, {"scaler_kwargs": {"init_scale": 1024.0}}, [None]),
        (UpdaterCudaWithScaler, {"scaler_kwargs": {"init_scale": 1024.0}}, [None]),
        (Updater, {"accum_steps": 2}, [None, None]),
        (Updater, {"reduction": "mean"}, [None, None]),
        (Updater, {}, [1, 3]),
        (Updater, {"clip_value": 0.5}, [None]),
        (UpdaterCuda, {"clip_fn": "value", "clip_value": 0.5}, [None]),
    ],
)
def test_opacus_is_refused_where_its_per_sample_gradients_would_be_wrong(cls, fields, weights):
    model, optimizer = private_line()
    with pytest.raises(RuntimeError, match=r"Opacus|DPOptimizer|grad_sample"):
        updater = cls(model, optimizer, **fields)
        for count, weight in enumerate(weights, 1):
            updater.apply(model(torch.tensor([[1.0], [3.0]])).mean(), count < len(weights), weight=weight)
    assert values(next(model.parameters())) == [[0.0]]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("cls", [Updater, UpdaterCuda])
def test_opacus_trains_where_the_updater_leaves_gradients_as_they_are(cls):
    model, optimizer = private_line()
    updater = cls(model, optimizer)
    for count in (1, 2):
        updater.apply(model(torch.tensor([[1.0], [3.0]])).mean())
        assert values(next(model.parameters())) == [[-2.0 * count]]


def low_memory(library):
    """An AdamW that exists to save memory."""
    if library == "optimi":
        return partial(pytest.importorskip("optimi").AdamW, lr=0.01, kahan_sum=True)
    return partial(pytest.importorskip(f"{library}.optim").AdamW8bit, lr=0.01)


def table(dtype=torch.bfloat16):
    return Weights(torch.linspace(-1, 1, 4096, dtype=dtype))  # Smaller tensors would keep 32-bit state.


@pytest.mark.parametrize("library", ["optimi", "torchao", "bitsandbytes"])
def test_masters_beside_a_low_memory_optimizer_get_a_warning(library):
    make = low_memory(library)
    with warns_once("master_weights=False"):
        push(EAGER.build(table(), make), 1.0)


@no_warning
@pytest.mark.parametrize("library", ["optimi", "torchao", "bitsandbytes"])
@pytest.mark.parametrize("master_weights", [True, False])
def test_a_choice_of_masters_beside_a_low_memory_optimizer_gets_none(library, master_weights):
    updater = EAGER.build(table(), low_memory(library), master_weights=master_weights)
    push(updater, 1.0)
    assert len(updater.state_dict()["updater"]["masters"]) == master_weights
    assert not torch.equal(updater.model.w[0], table().w[0])


@pytest.mark.parametrize("override", ["by module", "by tensor"])
def test_bitsandbytes_settings_for_a_weight_that_gets_a_master_get_a_warning(override, request):
    bitsandbytes, model = pytest.importorskip("bitsandbytes"), nn.Embedding(64, 64).bfloat16()
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    request.addfinalizer(manager.initialize)
    if override == "by module":  # As its own embedding layers do.
        manager.register_module_override(model, "weight", {"optim_bits": 32})
    else:
        manager.override_config(model.weight, "optim_bits", 32)
    with warns_once("masters"):
        EAGER.build(model, low_memory("bitsandbytes"))


def state_bytes(optimizer):
    return sum(each.nbytes for each in tree_leaves(list(optimizer.state.values())) if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_8_bit_state_resumes_bit_for_bit_and_at_its_size(library):
    first, second = (EAGER.build(table(torch.float32), low_memory(library)) for _ in range(2))
    gradients = torch.randn(4, 4096)
    for gradient in gradients[:2]:
        push(first, gradient)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(through_a_file(first.state_dict()))
    assert state_bytes(second.optimizer) == state_bytes(first.optimizer)
    for gradient in gradients[2:]:
        for updater in (first, second):
            push(updater, gradient)
    assert_same_weights(second.model, first.model, atol=0, rtol=0)


def test_a_hook_that_steps_through_data_is_refused_too(kind):
    def step(weight):
        weight.data.add_(weight.grad, alpha=-0.1)

    updater = kind.build(Weights([1.0]), plain_sgd(0.1), clip_value=0.5)
    updater.model.w[0].register_post_accumulate_grad_hook(step)
    with pytest.raises(RuntimeError, match="inside the backward pass"):
        push(updater, [1.0])


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_in_bfloat16_is_told_to_go_without_masters():
    def update(**fields):
        model, optimizer = private_line()
        Updater(model.bfloat16(), optimizer, **fields).apply(model(torch.tensor([[1.0], [3.0]]).bfloat16()).mean())
        return values(next(model.parameters()))

    with pytest.raises(RuntimeError, match="master_weights=False"):
        update()
    assert update(master_weights=False) == [[-2.0]]


def test_int8_weights_in_bfloat16_train_as_in_a_plain_loop():
    prototype = pytest.importorskip("torchao.prototype.quantized_training")
    quantize, adamw = pytest.importorskip("torchao").quantize_, pytest.importorskip("torchao.optim")._AdamW

    def train(make_update):
        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(32, 32)).bfloat16(), torch.randn(8, 32).bfloat16()
        model[0].bias = None
        quantize(model, prototype.int8_weight_only_quantized_training())
        optimizer = adamw(model.parameters(), lr=0.01)
        update, start = make_update(model, optimizer), model[0].weight.dequantize().detach()
        for _ in range(5):
            update(model(inputs).square().mean())
        return model[0].weight.dequantize().detach() - start

    def plain(_, optimizer):
        return lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())

    ours, theirs = train(lambda *pair: Updater(*pair).apply), train(plain)
    assert theirs.abs().max() > 0.03
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_wrapper_that_drops_a_step_is_refused(steps):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=steps)
    model = Weights([0.0])
    updater = Updater(*accelerator.prepare(model, plain_sgd()(model.parameters())))
    refused = pytest.raises(RuntimeError, match="did not step the SGD") if steps > 1 else nullcontext()
    with accelerator.accumulate(model), refused:
        push(updater, [1.0])
    accelerator.gradient_state._reset_state()
    assert (updater.num_updates, values(model.w[0])) == ((1, [-1.0]) if steps == 1 else (0, [0.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fabric_saves_and_loads_an_updater_itself(dtype, tmp_path):
    fabric = pytest.importorskip("lightning_fabric").Fabric(accelerator="cpu", devices=1)

    def build(seed):
        model = net(seed).to(dtype)
        model, optimizer = fabric.setup(model), torch.optim.AdamW(model.parameters())
        scheduler = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return {
            "model": model,
            "updater": UpdaterCuda(model, optimizer, transforms=[SkipSpikes()], scheduler=scheduler),
        }

    def train(state, data):
        for inputs, targets in data:
            state["updater"].apply((state["model"](inputs.to(dtype)) - targets).square().mean())
        return state

    saving, resumed = train(build(0), batches(3)), build(1)
    fabric.save(tmp_path / "last.ckpt", saving)
    fabric.load(tmp_path / "last.ckpt", resumed)
    ends = [train(each, batches(2))["updater"] for each in (saving, resumed, train(build(0), batches(3)))]
    assert_identical(everything(ends[0]), everything(ends[2]))
    assert_identical(everything(ends[1]), everything(ends[2]))


def test_hydra_instantiates_a_list_of_transforms():
    spikes = {"_target_": "updaters.SkipSpikes", "factor": 4.0, "warmup": 2}
    config, model = {"_target_": "updaters.create_updater", "transforms": [spikes]}, Weights([0.0])
    updater = pytest.importorskip("hydra.utils").instantiate(config, model, plain_sgd()(model.parameters()))
    assert [values(push(updater, [size]).skipped) for size in (1.0, 1.0, 3.0, 9.0)] == [False, False, False, True]
