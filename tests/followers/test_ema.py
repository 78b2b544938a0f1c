"""The moving average of the weights."""

import copy

import pytest
from timm.utils import ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from helpers import (
    Weights,
    plain_sgd,
    push,
    values,
)


@pytest.mark.parametrize(
    "make", [ModelEmaV3, lambda m, decay: AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(decay))]
)
def test_the_ema_of_half_weights_is_fed_from_the_masters(kind, make):
    model = Weights([1.0], [2.0]).bfloat16().to(kind.device)
    model.w[1].requires_grad_(False)
    weights = list(model.w)
    updater = kind.build(model, plain_sgd(2.0**-14), ema=make(copy.deepcopy(model).float(), decay=0.9))
    expected = 1 - 2.0**-14
    for count in range(1, 21):
        push(updater, [1.0], None)
        expected = 0.9 * expected + 0.1 * (1 - count * 2.0**-14)
    updater.flush()
    assert values(model.w[0]) == [1.0]
    assert [values(each)[0] for each in updater.ema.module.w] == pytest.approx([expected, 2.0], abs=1e-6)
    assert all(now is before for now, before in zip(model.w, weights, strict=True))
