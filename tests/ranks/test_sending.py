"""How `process_group` sends gradients: when, to whom, and in which dtype. test_histories.py has the random runs."""

import datetime
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.counting import Operators
from helpers import Spy, Weights, assert_identical, on_any_torch, plain_sgd, push, values
from joined import no_warnings, small_buckets
from updaters import SkipSpikes, Updater, UpdaterCuda, UpdaterWithScaler
from updaters._ranks.hosts import Hosts

BOTH = pytest.mark.parametrize("shard_state", [False, True], ids=["all-reduce", "owners"])


def build(model, shard_state=True, cls=Updater, optimizer=None, **fields):
    optimizer = (optimizer or plain_sgd())(model.parameters())
    return cls(model, optimizer, process_group=dist.group.WORLD, shard_state=shard_state, **fields)


def sending(events):
    """Adds to `events` the dtype of each bucket of gradients that leaves."""

    def look(name, arguments):
        if "alltoall" in name or "allreduce" in name:
            dtype = (arguments.get("tensors") or [arguments["input"]])[0].dtype
            events.extend([dtype] if dtype.is_floating_point else [])

    return Spy(look)


class Chain(nn.Module):
    """Each layer fills a bucket of 256 bytes. They run in the `order` given, and log their gradients in `events`."""

    def __init__(self, layers=6):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.events = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(layers)), []
        for at, layer in enumerate(self.layers):
            layer.weight.register_hook(lambda _, at=at: self.events.append(at))

    def forward(self, order, seed=None, reentrant=False):
        generator = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
        hidden = torch.randn(3, 8, generator=generator).to(self.layers[0].weight.dtype).requires_grad_()
        for layer in (self.layers[at] for at in order):
            hidden = hidden + (checkpoint(layer, hidden, use_reentrant=True) if reentrant else layer(hidden)).tanh()
        return hidden.square().mean()


def on_ranks_overlap(shard_state):
    def events(order):
        model.events.clear()
        with sending(model.events):
            updater.apply(model(order))
        return "".join("." if each is torch.float32 else str(each) for each in model.events)

    with small_buckets(256):
        updater = build(model := Chain(4), shard_state)
        assert events([0, 1, 2, 3]) == "3.2.1.0."
        assert events([0, 1, 3]) == "3..1.0."  # Nothing waits for a layer that is not in the graph.
        assert [events([3, 2, 1, 0]) for _ in range(2)][1] == "0.1.2.3."  # The order is that of the update before.
        updater.accum_steps = 2
        assert [events([3, 2, 1, 0]).count(".") for _ in range(2)] == [4 * shard_state, 4]
        with updater.no_sync():
            assert "." not in events([3, 2, 1, 0])
        assert events([3, 2, 1, 0]) == "0.1.2.3."


@BOTH
def test_each_bucket_leaves_as_soon_as_it_is_full(two, shard_state):
    two(on_ranks_overlap, shard_state)


def on_ranks_any_order(shard_state, relayed):
    """Each rank runs layers of its own in an order of its own, some twice, and some with reentrant checkpointing."""
    count, model, twin = dist.get_world_size(), Chain(), Chain().double()
    decayed = lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.1)  # noqa: E731
    optimizer = decayed(twin.parameters())
    with small_buckets(200, relayed), no_warnings():
        updater = build(model, shard_state, UpdaterCuda, decayed)
        for rng in map(random.Random, range(12)):
            passes = [(rng.choices(range(6), k=rng.randint(0, 5)), rng.random() < 0.3) for _ in range(count)]
            passes[0][0].append(0)
            updater.apply(model(passes[dist.get_rank()][0], reentrant=passes[dist.get_rank()][1]))
            (sum(twin(order, seed) for seed, (order, _) in enumerate(passes)) / count).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.float().state_dict())


@pytest.mark.parametrize(("shard_state", "relayed"), [(False, False), (True, False), (True, True)])
def test_no_order_of_gradients_and_no_absent_one_changes_the_result(three, shard_state, relayed):
    three(on_ranks_any_order, shard_state, relayed)


def on_ranks_freed():
    model, gradients, alive = Chain(12), [], []

    def arrived(weight):
        gradients.append(weakref.ref(weight.grad.untyped_storage()))
        alive.append(sum(each() is not None for each in gradients))

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(arrived)
    with small_buckets(256):
        updater = build(model, accum_steps=2)
        updater.apply(model(range(12)))
        assert all(weight.grad is None for weight in model.parameters())
    assert len(alive) == 12
    assert max(alive) <= 4  # The new one, one in flight, and one for each of gloo's two threads.


def test_a_rank_frees_each_gradient_that_it_has_sent(two):
    two(on_ranks_freed)


def on_ranks_precision():
    """In bfloat16, 256 + 1 is 256. And two float16 gradients of 60,000 have no sum in float16."""
    model, events = Weights(*[torch.zeros(2).bfloat16()] * 2), []
    updater = build(model, accum_steps=2, reduction="sum")
    for muted in (False, True):
        with sending(events):
            with updater.no_sync() if muted else nullcontext():
                loss = model(*[(256.0, 1.0)[dist.get_rank()]] * 2)
            updater.apply(loss)
            push(updater, 1.0, 1.0)
    assert events == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert [values(each) for each in updater.export_weights().values()] == [[-259.0] * 2] * 2

    updater = build(Weights(torch.zeros(2).half()), cls=UpdaterWithScaler, scaler_kwargs={"init_scale": 60_000})
    assert values(push(updater, 1.0).grad_norm) == pytest.approx(2**0.5)


def test_gradients_travel_in_the_models_dtype_and_add_up_in_float32(two):
    two(on_ranks_precision)


def on_ranks_evaluation_under_no_sync():
    model, rank, events = Chain(1), dist.get_rank(), []
    updater = build(model, accum_steps=4)
    with sending(events):
        for grad_mode in (torch.no_grad, torch.enable_grad):
            if rank == 0:
                with updater.no_sync(), grad_mode():
                    model([0])
            updater.apply(model([0]))
        with updater.no_sync():
            outputs = model([0])
        updater.apply(outputs * 2)
    assert len(events) == 2


def test_no_sync_holds_back_only_a_loss_that_comes_from_its_block(two):
    two(on_ranks_evaluation_under_no_sync)


def on_ranks_uneven_windows():
    """Rank 1 has a micro-batch more, which it holds back."""
    updater = build(Weights(torch.zeros(2)), reduction="sum")
    if dist.get_rank():
        with updater.no_sync():
            updater.apply(updater.model(4.0), accumulate=True)
    push(updater, 1.0)
    assert values(updater.model.w[0]) == [-3.0, -3.0]


def test_a_rank_may_hold_back_micro_batches_that_the_others_lack(two):
    two(on_ranks_uneven_windows)


def on_ranks_with_nothing():
    """One tensor, so one rank owns nothing. It must still report, skip and name what the other does."""
    with no_warnings():
        updater = build(Weights(torch.zeros(4).double()), transforms=[SkipSpikes()], watch_every=1, norm_type=1)
        result = push(updater, 1.0 + 2 * dist.get_rank())
        assert_identical(result.grad_norm, torch.tensor(8.0).double())
        assert result.metrics()["grad_norm/w.0"] == 4.0
        updater.model.w[0].register_hook(lambda grad: grad / dist.get_rank())
        assert push(updater, 1.0).skipped
    assert [(each.cause, each.parameter) for each in updater.report().incidents] == [("gradient", "w.0")]


def test_a_rank_that_has_no_gradient_reports_the_same(two):
    two(on_ranks_with_nothing)


def on_ranks_changes_in_a_window():
    model, seen, mine = Weights(torch.zeros(2), torch.zeros(3), torch.zeros(0)), [], 1.0 + 2 * dist.get_rank()
    model.w[1].requires_grad_(False)
    updater = build(model, accum_steps=3, reduction="sum")
    push(updater, mine, mine, mine)
    model.w[1].requires_grad_(True)
    push(updater, mine, mine, mine)
    updater.transforms = [lambda gradients: seen.append([values(x.grad) for _, x in gradients.named_parameters()])]
    for _ in range(4):
        push(updater, mine, mine, mine)
    assert seen == [[[6.0] * 2, [4.0] * 3, []], [[6.0] * 2, [6.0] * 3, []]]
    assert list(map(values, model.w)) == [[-12.0] * 2, [-10.0] * 3, []]


def test_a_layer_may_thaw_and_a_transform_may_come_inside_a_window(two):
    two(on_ranks_changes_in_a_window)


class Subclass(torch.Tensor):
    pass


def on_ranks_subclass_in_a_window():
    model, mine = Weights(torch.zeros(2), torch.zeros(2)), 1.0 + 2 * dist.get_rank()
    model.w[1] = nn.Parameter(torch.zeros(2).as_subclass(Subclass), requires_grad=False)
    updater = build(model, accum_steps=2)
    push(updater, mine, mine)
    model.w[1].requires_grad_(True)
    with pytest.raises(RuntimeError, match="between windows"):
        push(updater, mine, mine)
    updater.reset()
    for _ in range(2):
        push(updater, mine, mine)
    assert list(map(values, model.w)) == [[-2.0] * 2] * 2


def test_a_tensor_without_an_owner_may_thaw_only_between_windows(two):
    two(on_ranks_subclass_in_a_window)


def on_ranks_loss_that_ignores_its_weight():
    class Deaf(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.sum())
        backward = staticmethod(lambda ctx, _: torch.ones(2))

    model = Weights(torch.zeros(2))
    with pytest.raises(RuntimeError, match="backward ignores"):
        build(model).apply(Deaf.apply(model.w[0]), weight=1 + dist.get_rank())
    assert values(model.w[0]) == [0.0, 0.0]


def test_on_several_ranks_even_a_lone_batchs_weight_must_reach_a_custom_loss(two):
    two(on_ranks_loss_that_ignores_its_weight)


def on_ranks_shared_memory(shard_state):
    """Autograd gives `a` and `b` views of one gradient, which it has yet to pass on to `c`."""
    model = Weights(*[torch.zeros(64)] * 3)
    c, b, a = model.w
    with small_buckets(256):
        build(model, shard_state).apply(((c[None] * 1 + b[None] + a[None]) * (1.0 + 2 * dist.get_rank())).sum())
    assert_identical(list(model.w), [torch.full((64,), -2.0)] * 3)


@BOTH
def test_a_gradient_that_autograd_still_reads_is_not_written_to(two, shard_state):
    two(on_ranks_shared_memory, shard_state)


def on_ranks_sparse(shard_state):
    """In the second update the embedding is tied to a dense use, on one rank. In the third, no rank uses it."""
    model, rank = nn.Embedding.from_pretrained(torch.zeros(3, 4), freeze=False, sparse=True), dist.get_rank()
    model.other = nn.Parameter(torch.zeros(()))
    updater = build(model, shard_state)
    assert values(updater.apply(model(torch.tensor([0, 0])).sum() if rank else model.other * 0).grad_norm) == 2.0
    updater.apply(model.weight.sum() * 2 if rank else model(torch.tensor([2])).sum() * 2)
    updater.apply(model.other * 1)
    assert values(model.weight[:, 0]) == [-2.0, -1.0, -2.0]


@BOTH
def test_sparse_gradients_are_averaged_at_the_windows_end(two, shard_state):
    two(on_ranks_sparse, shard_state)


def on_ranks_compiled():
    models = [nn.Sequential(*Chain(3).layers) for _ in range(2)]
    inputs = torch.randn(2, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    with small_buckets(256):
        for model in (models[0], torch.compile(models[1], backend="aot_eager", fullgraph=True)):
            updater = build(model, accum_steps=2, clip_value=0.1)
            for _ in range(4):
                updater.apply(model(inputs).square().mean())
    assert_identical(*(list(each.parameters()) for each in models))


@pytest.mark.parametrize("check", on_any_torch([on_ranks_compiled]))
def test_a_model_that_is_compiled_as_one_graph_gives_the_same(two, check):
    two(check)


def on_ranks_no_wait(shard_state):
    model, rng = Chain(), random.Random(dist.get_rank())
    with small_buckets(256):
        updater = build(model, shard_state, UpdaterCuda, torch.optim.AdamW, clip_value=1.0, accum_steps=2)
        for _ in range(4):
            updater.apply(model(range(6)), weight=3)
        updater.flush()
        with Operators(model.parameters()) as seen:
            for _ in range(6):
                seen.next_step()
                updater.apply(model(rng.choices(range(6), k=3), reentrant=rng.random() < 0.5), weight=3)
    assert seen.stalls == 0


@BOTH
def test_the_host_does_not_wait_for_absent_or_late_gradients(two, shard_state):
    two(on_ranks_no_wait, shard_state)


def on_ranks_sync_batchnorm():
    model = Chain(2)
    model.norm = nn.SyncBatchNorm(1, affine=False)
    with small_buckets(256), sending(model.events):
        build(model).apply(model([0, 1]))
    assert model.events == [1, 0, torch.float32, torch.float32]


def test_no_bucket_leaves_between_the_collectives_of_sync_batchnorm(two):
    two(on_ranks_sync_batchnorm)


def test_hosts_without_gloo_agree_through_the_store_and_leave_it_tidy(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cuda:nccl")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=datetime.timedelta(seconds=20))
    group, before = SimpleNamespace(get_group_store=lambda: store, size=lambda: 5), store.num_keys()

    def host(rank):
        hosts = Hosts(group, "test")
        return [hosts.union(bytes([0, 1 << rank, turn * (rank == turn % 5)])) for turn in range(40)]

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(host, range(5))) == [[bytes([0, 31, turn]) for turn in range(40)]] * 5
    assert store.num_keys() == before + 2
