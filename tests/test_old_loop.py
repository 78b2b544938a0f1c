"""What is left of a hand-written loop gives the right result or an error, and its near misses are not refused."""

import copy
import math
import pickle
from contextlib import nullcontext

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.autograd.function import once_differentiable
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingWarmRestarts, ExponentialLR, SequentialLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from helpers import (
    Weights,
    assert_identical,
    assert_same_weights,
    batches,
    loss_of,
    net,
    no_warning,
    plain_loop,
    plain_sgd,
    push,
    run,
    values,
)
from updaters import Average, Updater, create_updater

pytestmark = no_warning
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@dtypes
def test_a_backward_pass_before_apply_is_refused(kind, dtype):
    updater = kind.build(Weights([0.0]).to(dtype), plain_sgd())
    updater.model([1.0]).backward()
    with pytest.raises(RuntimeError, match=r"inputs=.*reset\(\).*apply_gradients"):
        push(updater, [2.0])
    assert values(updater.model.w[0].grad) == [1.0]
    updater.reset()
    push(updater, [2.0])
    assert values(updater.model.w[0]) == [-2.0]


@pytest.mark.parametrize("cure", ["inputs", "zero_grad", "zeros", None])
def test_a_gan_must_keep_the_generators_loss_from_the_critic(kind, cure):
    generator, critic = (kind.build(Weights([1.0]), plain_sgd(0.25)) for _ in range(2))
    (made,), (judge,) = generator.model.w, critic.model.w
    generator.apply((made * judge).sum(), **{"inputs": [made]} if cure == "inputs" else {})
    if cure in ("zero_grad", "zeros"):
        critic.optimizer.zero_grad(set_to_none=cure == "zero_grad")
    if cure is None:
        with pytest.raises(RuntimeError, match="GAN"):
            critic.apply(judge.sum())
    else:
        critic.apply(judge.sum())
    assert values(made) + values(judge) == [0.75, 0.75 if cure else 1.0]


LEFTOVERS = {
    "zero_grad": lambda updater: updater.optimizer.zero_grad(),
    "clip": lambda updater: nn.utils.clip_grad_norm_(updater.model.parameters(), 0.5),
    "backward": lambda updater: updater.model([1.0]).backward(),
}


@pytest.mark.parametrize("leftover", LEFTOVERS)
@pytest.mark.parametrize("end", ["apply", "flush"])
def test_a_change_to_an_open_windows_gradients_is_refused(kind, leftover, end):
    updater = kind.build(Weights([0.0]), plain_sgd(), accum_steps=2)
    push(updater, [2.0])
    LEFTOVERS[leftover](updater)
    with pytest.raises(RuntimeError, match=r"open window were changed.*reset\(\)"):
        push(updater, [4.0]) if end == "apply" else updater.flush()
    updater.reset()
    push(updater, [2.0]), push(updater, [4.0])
    assert values(updater.model.w[0]) == [-3.0]


@pytest.mark.parametrize("leftover", ["zero_grad", "clip"])
def test_the_float32_sums_of_half_weights_are_out_of_a_leftovers_reach(kind, leftover):
    updater = kind.build(Weights([0.0]).bfloat16(), plain_sgd(), accum_steps=2)
    push(updater, [2.0])
    LEFTOVERS[leftover](updater)
    push(updater, [4.0])
    assert values(updater.model.w[0]) == [-3.0]


@dtypes
def test_a_step_in_an_open_window_is_refused_before_it_moves_anything(kind, dtype):
    updater = kind.build(Weights([0.0]).to(dtype), plain_sgd(), accum_steps=2)
    push(updater, [2.0])
    with pytest.raises(RuntimeError, match=r"Remove optimizer\.step"):
        updater.optimizer.step()
    push(updater, [4.0])
    updater.optimizer.step()  # Now it has no gradients.
    assert values(updater.model.w[0]) == [-3.0]


SCHEDULERS = {
    "plain": lambda optimizer: ExponentialLR(optimizer, 0.5),
    "restarts": lambda optimizer: CosineAnnealingWarmRestarts(optimizer, 9),
    "nested": lambda optimizer: SequentialLR(optimizer, [ConstantLR(optimizer), ExponentialLR(optimizer, 0.5)], [1]),
}


@pytest.mark.parametrize(("scheduler", "skips"), [*((each, 0) for each in SCHEDULERS), ("plain", 1)])
def test_a_scheduler_that_the_loop_steps_too_is_refused(kind, scheduler, skips):
    updater = kind.build(Weights([0.0]), plain_sgd())
    updater.scheduler = SCHEDULERS[scheduler](updater.optimizer)
    for slope in [1.0] + [math.nan] * skips:
        push(updater, [slope])
    updater.scheduler.step()
    with pytest.raises(RuntimeError, match=r"Remove scheduler\.step"):
        push(updater, [1.0])
    assert updater.num_updates == 1
    assert not push(updater, [1.0]).skipped


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_scheduler_may_be_loaded_between_updates_and_stepped_before_the_first(kind):
    updater, other = (kind.build(Weights([0.0]), plain_sgd()) for _ in range(2))
    updater.scheduler, other.scheduler = (ExponentialLR(each.optimizer, 0.5) for each in (updater, other))
    earlier = updater.scheduler.state_dict()
    for _ in range(5):
        other.scheduler.step()
    push(other, [1.0])
    for state in (other.scheduler.state_dict(), earlier):
        push(updater, [1.0])
        updater.scheduler.load_state_dict(state)
    push(updater, [1.0])
    assert (updater.scheduler.last_epoch, values(other.model.w[0])) == (1, [-1 / 32])


@pytest.mark.parametrize(("cls", "method"), [(ModelEmaV3, "update"), (AveragedModel, "update_parameters")])
def test_an_ema_that_the_loop_updates_too_is_refused(cls, method):
    model = net()
    updater = Updater(model, plain_sgd()(model.parameters()), ema=(ema := cls(model)))
    run(updater, batches(2))
    before = copy.deepcopy(ema.state_dict())
    with pytest.raises(RuntimeError, match=rf"{method}\(\) would move it twice"):
        getattr(ema, method)(model)
    assert_identical(ema.state_dict(), before)
    ema.load_state_dict(before)
    for twin in (copy.deepcopy(ema), pickle.loads(pickle.dumps(ema))):
        getattr(twin, method)(model)
    assert_identical(ema.state_dict(), before)
    updater.close()
    assert method not in vars(ema)


@pytest.mark.parametrize("fields", [{"loss_scale": 64}, {"accum_steps": 4}], ids=str)
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("by", ["step", "apply_gradients"])
def test_a_second_optimizer_must_not_step_on_unfinished_gradients(fields, inside, by):
    model, head = net(), nn.Linear(3, 3)
    both, other = nn.Sequential(model, head), plain_sgd()(head.parameters())
    updater = create_updater(both if inside else model, plain_sgd()(model.parameters()), **fields)
    updater.apply(loss_of(both, batches(1)[0]))
    before = head.weight.clone()
    with pytest.raises(RuntimeError, match="list of optimizers"):
        other.step() if by == "step" else Updater(head, other).apply_gradients()
    assert torch.equal(head.weight, before)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_second_optimizer_may_step_where_its_gradients_are_the_mean(steps):
    model = net()
    updater = Updater(model, plain_sgd(0.1)(model[0].parameters()), accum_steps=steps)
    other = plain_sgd(0.1)(model[2].parameters())
    for batch in batches(3):
        run(updater, [batch] * steps)
        other.step(), other.zero_grad()
    assert_same_weights(model, plain_loop(batches(3), plain_sgd(0.1)))


def test_a_critic_may_keep_its_plain_optimizer_if_that_clears_its_gradients():
    generator, critic = Weights([1.0]), Weights([1.0])
    updater = create_updater(generator, plain_sgd(0.0)(generator.parameters()), loss_scale=64)
    optimizer = plain_sgd()(critic.parameters())
    for _ in range(5):
        updater.apply((generator.w[0] * critic.w[0]).sum())
        optimizer.zero_grad()
        critic([1.0]).backward()
        optimizer.step()
    assert values(critic.w[0]) == [-4.0]


def test_a_linear_probe_may_leave_its_backbone_unfrozen(kind):
    def on_the_head(params):
        return plain_sgd(0.1)(list(params)[2:])

    updater = kind.build(optimizer=on_the_head, accum_steps=2)
    run(updater, [batch for batch in batches(3) for _ in range(2)])
    assert_same_weights(updater.model, plain_loop(batches(3), on_the_head))


class ChunkedLoss(torch.autograd.Function):
    """It runs the head's backward pass in `forward`, and ignores its incoming gradient."""

    @staticmethod
    def forward(ctx, hidden, head):
        with torch.enable_grad():
            loss = head(leaf := hidden.detach().requires_grad_()).square().mean()
            loss.backward()
        ctx.grad = leaf.grad
        return loss.detach()

    @staticmethod
    def backward(ctx, _):
        return ctx.grad, None


def test_a_loss_that_runs_a_backward_pass_of_its_own_is_refused_and_works_with_apply_gradients():
    model, reference, inputs = net(), net(), batches(1)[0][0]
    updater = Updater(model, plain_sgd()(model.parameters()), accum_steps=4)
    with pytest.raises(RuntimeError, match="apply_gradients"):
        updater.apply(ChunkedLoss.apply(model[:2](inputs), model[2]))
    updater.reset()
    ChunkedLoss.apply(model[:2](inputs), model[2]).backward()
    reference(inputs).square().mean().backward()
    norm = nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    torch.testing.assert_close(updater.apply_gradients().grad_norm, norm)


def test_a_backward_pass_inside_averaged_leaves_no_trace_outside_the_model():
    model, scale = Weights([0.0]), nn.Parameter(torch.ones(()))
    updater = Updater(model, plain_sgd()([*model.parameters(), scale]), averages=[Average(0.5)])
    with updater.averaged():
        (model([1.0]) + scale).backward()
    updater.apply(model([1.0]) + scale)
    assert scale.item() == 0


def test_bad_batches_do_not_lower_the_scale(scaled_kind):
    updater = scaled_kind.build(Weights([0.0]), plain_sgd())
    for slope in [1.0, math.nan] * 10:
        push(updater, [slope])
    assert (updater.scaler.get_scale(), updater.num_updates) == (256, 10)


def test_the_scaler_cannot_be_replaced_inside_a_window(scaled_kind):
    updater = scaled_kind.build(Weights([0.0]), plain_sgd(), accum_steps=2)
    push(updater, [1.0])
    with pytest.raises(RuntimeError, match="open window"):
        updater.scaler = None
    push(updater, [1.0])
    assert values(updater.model.w[0]) == [-1.0]


def hidden_float16(way, model):
    inputs = batches(1)[0][0]
    if way == "cast":
        return (model(inputs).half() * 2).float().sum()
    with torch.autocast("cpu", torch.float16, enabled=way == "autocast"):
        return (model.half()(inputs.half()) if way == "half" else model(inputs)).float().sum()


@pytest.mark.parametrize("way", ["autocast", "cast", "half"])
@pytest.mark.parametrize("loss_scale", [None, False, 8.0])
def test_float16_that_the_updater_did_not_know_of_needs_a_choice_of_loss_scale(way, loss_scale):
    model = net()
    updater = create_updater(model, plain_sgd(0.01)(model.parameters()), loss_scale=loss_scale)
    for _ in range(2):
        if loss_scale is None:
            with pytest.raises(RuntimeError, match=r"float16.*loss_scale='dynamic'"):
                updater.apply(hidden_float16(way, model))
        else:
            updater.apply(hidden_float16(way, model))
    assert updater.num_updates == (0 if loss_scale is None else 2)


class Container(torch.optim.Optimizer):
    def __init__(self, optimizers):
        self.optimizers = optimizers
        super().__init__([x for each in optimizers for x in each.param_groups[0]["params"]], {})


def test_a_container_of_optimizers_is_refused():
    model = net()
    with pytest.raises(TypeError, match=r"Container holds other optimizers.*as a list"):
        Updater(model, Container([plain_sgd()(model[at].parameters()) for at in (0, 2)]))


class Wrapper:
    """It has no `defaults` and no `state`."""

    def __init__(self, params):
        self.inner = torch.optim.AdamW(params, lr=0.01)

    param_groups = property(lambda self: self.inner.param_groups)

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@dtypes
def test_a_wrapper_without_defaults_saves_and_loads(dtype, tmp_path):
    first, second = (Updater(model := net(seed).to(dtype), Wrapper(model.parameters())) for seed in range(2))
    assert run(first, batches(2))[0].metrics()["lr"] == 0.01
    first.save(tmp_path)
    second.load(tmp_path)
    run(first, batches(2)), run(second, batches(2))
    assert_identical(second.export_weights(), first.export_weights())


@pytest.mark.parametrize("way", ["clipped", "bare", "thawed"])
def test_a_second_optimizer_is_refused_however_it_came_by_its_gradients(way):
    model = Weights([0.0], [0.0])
    tensor = torch.zeros(1, requires_grad=True) if way == "bare" else model.w[1].requires_grad_(way != "thawed")
    updater = create_updater(model, plain_sgd()([model.w[0]]), loss_scale=64)
    if way == "thawed":
        push(updater, [1.0], None)
    updater.apply(model([1.0], None) + tensor.requires_grad_().sum())
    nn.utils.clip_grad_norm_([tensor], 100.0)
    with pytest.raises(RuntimeError, match="list of optimizers"):
        plain_sgd()([tensor]).step()


def custom_loss(backward, model):
    def forward(ctx, weight):
        ctx.grad = torch.ones(1)
        return weight.sum()

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), members).apply(model.w[0])


IGNORE = [lambda ctx, grad: ctx.grad, lambda ctx, *grads: ctx.grad, once_differentiable(lambda ctx, _: ctx.grad)]
USE = [
    lambda ctx, grad: ctx.grad * grad,
    lambda ctx, *grads: ctx.grad * grads[0],
    lambda ctx, grad: tuple(each * grad for each in [ctx.grad]),
    lambda *both: both[0].grad * both[1],
    once_differentiable(lambda ctx, grad: ctx.grad * grad),
]
GIVE_NOTHING = [lambda ctx, grad: None, lambda ctx, grad: torch.zeros_like(ctx.grad)]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_custom_loss_that_ignores_its_incoming_gradient_is_still_averaged(compiled):
    class Deaf(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.sum()

        @staticmethod
        def backward(ctx, _):
            return torch.ones(1)

    model = Weights([0.0])
    updater = Updater(model, plain_sgd()(model.parameters()), accum_steps=4)
    loss = torch.compile(lambda weight: Deaf.apply(weight), backend="aot_eager", disable=not compiled)
    assert [updater.apply(loss(model.w[0])) for _ in range(4)][-1].grad_norm == 1


@pytest.mark.parametrize(("fields", "call"), [({"loss_scale": 8.0}, {}), ({}, {"weight": 3})])
def test_with_a_scale_or_a_weight_a_custom_loss_must_use_its_incoming_gradient(fields, call):
    for backwards, expected in ((IGNORE, 0), (USE, -2), (GIVE_NOTHING, -1)):
        for backward in backwards:
            model = Weights([0.0])
            updater = create_updater(model, plain_sgd()(model.parameters()), accum_steps=2, **fields)
            for _ in range(2):
                with nullcontext() if expected else pytest.raises(RuntimeError, match="backward ignores"):
                    updater.apply(custom_loss(backward, model) + model([1.0]), **call)
            assert values(model.w[0]) == [expected]


def test_a_scaled_custom_loss_is_divided_before_its_backward_pass_as_in_a_plain_loop():
    model, incoming = Weights([0.0]), []
    updater = create_updater(model, plain_sgd()(model.parameters()), accum_steps=4, loss_scale=8.0)
    updater.apply(custom_loss(lambda ctx, grad: incoming.append(float(grad)) or ctx.grad * grad, model))
    assert incoming == [8 / 4]


def test_the_weight_of_a_lone_batch_does_not_reach_a_custom_loss():
    model = Weights([0.0])
    assert Updater(model, plain_sgd()(model.parameters())).apply(custom_loss(IGNORE[0], model), weight=7).grad_norm == 1


def test_a_checkpointed_layer_may_normalise_its_weight():
    def loss(table):
        return checkpoint(lambda x: table(torch.tensor([0])) * x, torch.ones(()), use_reentrant=False).sum()

    table = nn.Embedding(2, 4, max_norm=1.0)
    reference = copy.deepcopy(table)
    Updater(table, plain_sgd()(table.parameters())).apply(loss(table))
    loss(reference).backward()
    plain_sgd()(reference.parameters()).step()
    assert_same_weights(table, reference)
