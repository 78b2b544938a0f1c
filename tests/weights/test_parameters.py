"""Which tensors are trained: models that change under the updater, and tensors outside one module."""

import math

import pytest
import torch
from torch import nn

from helpers import (
    OPTIMIZERS,
    Weights,
    assert_identical,
    batches,
    loss_of,
    net,
    no_warning,
    plain_sgd,
    poisoned,
    push,
    run,
    through_a_file,
    values,
    warns_once,
)
from updaters import Updater, UpdaterWithScaler, create_updater

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def test_an_update_in_which_nothing_has_a_gradient_gets_a_warning(kind):
    updater, outsider = kind.build(), torch.ones((), requires_grad=True)
    with warns_once("gradient"):
        for _ in range(3):
            updater.apply(outsider.to(kind.device) * 2)


@both_dtypes
@pytest.mark.parametrize("noticed", ["at the first update", "in flush", "within 100 updates"])
def test_a_head_that_was_replaced_gets_a_warning(kind, dtype, noticed):
    updater = kind.build(net().to(dtype))
    if noticed != "at the first update":
        run(updater, batches(1))
    updater.model[2] = nn.Linear(6, 3).to(kind.device, dtype)
    with warns_once(r"2\.weight"):
        run(updater, batches(100 if noticed == "within 100 updates" else 1), flush=noticed == "in flush")


@both_dtypes
def test_a_peft_adapter_that_was_added_gets_a_warning(dtype):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(net().to(dtype), peft.LoraConfig(r=2, target_modules=["0"]))
    updater = Updater(model, plain_sgd()(model.parameters()))
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["0"]))
    model.set_adapter("second")
    with warns_once(r"lora_[AB]\.second"):
        run(updater, batches(3))


def test_a_half_embedding_that_was_resized_in_place_trains_once_its_state_is_dropped(kind):
    updater = kind.build(nn.Sequential(nn.Embedding(3, 2)).bfloat16(), lambda each: torch.optim.SGD(each, 1.0, 0.5))
    table = updater.model[0].weight
    updater.apply(table.sum())
    table.data = torch.zeros(5, 2).to(table)  # As `resize_token_embeddings` in transformers does.
    with pytest.raises(RuntimeError, match=r"0\.weight was resized.*state\.pop"):
        updater.apply(table.sum())
    updater.optimizer.state.pop(table)
    updater.apply(updater.model(torch.tensor([4]).to(kind.device)).sum())
    assert values(table) == [[0.0, 0.0]] * 4 + [[-1.0, -1.0]]


@no_warning
def test_parameters_left_out_on_purpose_or_added_to_the_optimizer_get_no_warning(kind):
    updater = kind.build(Weights([0.0], [0.0]), lambda parameters: plain_sgd()([next(parameters)]))
    added, frozen = (nn.Parameter(torch.zeros(1).to(kind.device), trained) for trained in (True, False))
    updater.model.w.extend([added, frozen])
    updater.optimizer.add_param_group({"params": [added]})
    push(updater, [1.0], [1.0], [1.0], [1.0])
    updater.flush()
    assert list(map(values, updater.model.w)) == [[-1.0], [0.0], [-1.0], [0.0]]


@no_warning
@both_dtypes
def test_a_list_of_modules_trains_like_one_module_that_holds_them(kind, dtype):
    def train(wrap):
        critics = [net(seed, batchnorm=True).to(kind.device, dtype) for seed in (0, 1)]
        optimizer = OPTIMIZERS["adamw"](nn.ModuleList(critics).parameters())
        fields = {"scaler_kwargs": {"init_scale": 256.0}} if kind.scales else {}
        updater, good = kind.cls(wrap(critics), optimizer, clip_value=0.5, **fields), batches(2)
        for batch in (good[0], poisoned(good[0]), good[1]):
            updater.apply(sum(loss_of(critic, batch) for critic in critics))
        updater.flush()
        assert updater.num_updates == 2
        return [updater.state_dict(), dict(nn.ModuleList(critics).state_dict())]

    assert_identical(train(list), train(nn.ModuleList))


@no_warning
@both_dtypes
def test_a_bare_tensor_trains_and_resumes_with_none_as_the_model(kind, dtype):
    log_alpha = torch.zeros((), dtype=dtype, device=kind.device, requires_grad=True)
    updater = kind.cls(None, plain_sgd()([log_alpha]), clip_value=0.5)
    for gradient in (0.25, math.nan, 0.25):
        with updater.autocast():
            updater.apply(log_alpha * gradient)
        updater.load_state_dict(through_a_file(updater.state_dict()))
    assert (values(log_alpha), updater.num_updates) == (-0.5, 2)


def test_the_factory_takes_a_list_or_none_and_reads_the_precision_off_the_tensors():
    halves, bare = [net().half(), net().half()], torch.zeros(1, dtype=torch.float16, requires_grad=True)
    for model, parameters in ((halves, nn.ModuleList(halves).parameters()), (None, [bare])):
        updater = create_updater(model, plain_sgd()(parameters))
        assert (updater.precision, type(updater)) == ("fp16-true", UpdaterWithScaler)
        assert updater.model is model
    with pytest.raises(TypeError, match="model="):
        create_updater([net(), "critic"], plain_sgd()(net().parameters()))
