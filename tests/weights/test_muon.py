"""Our step for torch's Muon, in 32 and 8 bits. The reference is its own step on float32 weights."""

import copy

import pytest
import torch
from torch import nn

from bench.muon import distance_from_float64
from helpers import DATA, Spy, Weights, assert_identical, everything, peak_bytes, push, through_a_file
from updaters import Average, Updater, UpdaterCuda
from updaters._step import stacks

SHAPES = (96, 64), (64, 160), (96, 64), (8, 12)  # The last is too small for 8 bits.
both_widths = pytest.mark.parametrize("bits", [8, 32])
both_passes = pytest.mark.parametrize("cls", [Updater, UpdaterCuda], ids=["our kernels", "torch's fused SGD"])


def matrices(seed, dtype=torch.bfloat16, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=generator) * scale).bfloat16().to(dtype) for shape in SHAPES]


def build(kind, dtype=torch.bfloat16, options=None, **fields):
    kind.not_on_xla("8-bit state is refused on XLA")
    model = Weights(*matrices(0, dtype, 0.1))
    return kind.build(model, lambda each: torch.optim.Muon(each, **options or {}), **{"state_bits": 8, **fields})


def train(updater, seeds):
    for seed in seeds:
        push(updater, *matrices(seed))
    updater.flush()
    return updater


def plain_muon(seeds, clip=None, **options):
    model = Weights(*matrices(0, torch.float32, 0.1))
    optimizer = torch.optim.Muon(model.parameters(), **options)
    for seed in seeds:
        model(*matrices(seed)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def assert_moved_like(updater, optimizer, tolerance=0.04):
    """Each matrix is where the reference's is, up to this share of the way that it has come."""
    starts, expected = matrices(0, torch.float32, 0.1), optimizer.param_groups[0]["params"]
    for start, actual, wanted in zip(starts, updater.export_weights().values(), expected, strict=True):
        assert (actual - wanted).norm() < tolerance * (wanted - start).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_8_bit_muon_follows_torchs(kind, dtype):
    updater = train(build(kind, dtype, {"lr": 0.01}, clip_value=1.0), range(1, 9))
    assert_moved_like(updater, plain_muon(range(1, 9), clip=1.0, lr=0.01))
    state = updater.optimizer.state[updater.model.w[0]]
    assert sum(each.nbytes for each in state.values()) < (2.1 if dtype.itemsize == 2 else 1.1) * 96 * 64


@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False},
        {"momentum": 0.0},
        {"momentum": 0.5, "weight_decay": 3.0},
        {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 3.0},
        {"ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5)},
        {"lr": torch.tensor(0.02)},
    ],
    ids=str,
)
@pytest.mark.parametrize(("cls", "bits"), [(Updater, 8), (UpdaterCuda, 8), (Updater, 32), (UpdaterCuda, 32)])
def test_each_of_muons_options_counts(options, cls, bits):
    model, options = Weights(*matrices(0, scale=0.1)), {"lr": 0.01, **options}
    updater = cls(model, torch.optim.Muon(model.parameters(), **options), state_bits=bits)
    assert_moved_like(train(updater, range(1, 4)), plain_muon(range(1, 4), **options), 0.04 if bits == 8 else 0.02)


@both_widths
def test_the_momentum_is_torchs_moving_average_of_the_clipped_gradients(kind, bits):
    """Orthogonalising hides the momentum's scale from the weights, but a plain Muon would go on from it."""
    updater = train(build(kind, torch.float32, clip_value=1.0, state_bits=bits), range(1, 5))
    updater.close()
    reference = plain_muon(range(1, 5), clip=1.0)
    for param, other in zip(updater.model.w, reference.param_groups[0]["params"], strict=True):
        state, wanted = updater.optimizer.state[param], reference.state[other]
        assert state.keys() == wanted.keys()
        error = (state["momentum_buffer"].cpu() - wanted["momentum_buffer"]).norm()
        assert error < (0.02 if bits == 8 else 1e-5) * wanted["momentum_buffer"].norm()


def test_a_clip_does_not_shrink_muons_steps(kind):
    assert_moved_like(train(build(kind, clip_value=0.01), [1]), plain_muon([1]), tolerance=0.06)


def test_muon_steps_once_for_a_window_on_its_mean(kind):
    updater = train(build(kind, options={"lr": 0.01}, accum_steps=2), [1, 1, 2, 2])
    assert_moved_like(updater, plain_muon([1, 2], lr=0.01))


@both_widths
def test_a_skipped_update_changes_nothing(kind, bits):
    updater = train(build(kind, averages=[Average(0.5)], state_bits=bits), [1, 2])
    before = everything(updater)
    assert push(updater, *[each * torch.nan for each in matrices(3)]).skipped
    after = everything(updater)
    for part in (
        lambda x: x["model"],
        lambda x: x["updater"]["optimizer"],
        lambda x: x["updater"]["updater"]["averages"],
    ):
        assert_identical(part(after), part(before))


@both_widths
def test_an_average_follows_the_precise_weights(kind, bits):
    updater, expected = build(kind, averages=[Average(0.5)], state_bits=bits), matrices(0, torch.float32, 0.1)
    for seed in range(1, 4):
        weights = train(updater, [seed]).export_weights().values()
        expected = [(old + new) / 2 for old, new in zip(expected, weights, strict=True)]
    torch.testing.assert_close(list(updater.export_weights(average=0).values()), expected, atol=1e-5, rtol=0)


@both_widths
def test_a_resumed_run_is_the_unbroken_one(kind, bits, tmp_path):
    first, second, third = (build(kind, state_bits=bits) for _ in range(3))
    state = through_a_file(train(first, [1, 2]).state_dict())
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(state)
    first.save(tmp_path / "run")
    third.load(tmp_path / "run")
    assert_identical(
        [everything(train(each, [3, 4])) for each in (second, third)], [everything(train(first, [3, 4]))] * 2
    )


@pytest.mark.parametrize(("then", "now"), [(32, 8), (8, 32)])
def test_a_run_goes_on_with_the_other_width(kind, then, now):
    first, second = (build(kind, options={"lr": 0.01}, state_bits=bits) for bits in (then, now))
    second.model.load_state_dict(train(first, [1, 2, 3]).model.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_moved_like(train(second, [4, 5]), plain_muon(range(1, 6), lr=0.01))


def test_a_step_hook_of_a_later_optimizer_still_finds_muons_gradients():
    model, seen = Weights(*matrices(0)), []
    optimizers = [torch.optim.Muon(model.w[:2].parameters()), torch.optim.AdamW(model.w[2:].parameters())]
    optimizers[1].register_step_post_hook(lambda *_: seen.append([each.grad is not None for each in model.w]))
    push(Updater(model, optimizers, state_bits=8), *matrices(1))
    assert seen == [[True] * 4]


@pytest.mark.parametrize(("dtype", "fields"), [(torch.float64, {}), (torch.bfloat16, {"master_weights": False})])
def test_a_muon_that_cannot_have_8_bits_keeps_its_state_beside_adamw_and_is_refused_alone(dtype, fields):
    model = Weights(matrices(0, dtype)[0], matrices(0, torch.float32)[1])
    muon, adamw = torch.optim.Muon([model.w[0]]), torch.optim.AdamW([model.w[1]])
    with pytest.raises(ValueError, match=r"float64|master_weights=False"):
        Updater(model, muon, state_bits=8, **fields)
    push(Updater(model, [muon, adamw], state_bits=8, **fields), *matrices(1)[:2])
    assert muon.state[model.w[0]]["momentum_buffer"].dtype is dtype
    assert "exp_avg_8bit" in adamw.state[model.w[1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_32_bit_muon_takes_our_step_by_default(kind, dtype):
    updater = train(build(kind, dtype, {"lr": 0.01}, clip_value=1.0, state_bits=32), range(1, 4))
    assert updater.step_names == ("kernels",)
    assert_moved_like(updater, plain_muon(range(1, 4), clip=1.0, lr=0.01), tolerance=0.02)


@pytest.mark.parametrize("fuse", [False, "torch"])
def test_without_our_kernels_muon_takes_its_own_step(fuse):
    model = Weights(*matrices(0, torch.float32, 0.1))
    updater = train(Updater(model, torch.optim.Muon(model.parameters()), fuse=fuse), [1, 2])
    assert updater.step_names == ("plain",)
    assert_identical(list(model.parameters()), plain_muon([1, 2]).param_groups[0]["params"])


@both_passes
def test_the_step_is_as_near_to_float64_as_torchs(cls):
    ours, torchs = (distance_from_float64(cls, SHAPES, torch.device("cpu"), fuse=fuse) for fuse in (True, False))
    assert 0.001 < ours < 1.2 * torchs < 0.05


@both_passes
@pytest.mark.parametrize("bucket", [2**21, 500])
def test_groups_layouts_and_absent_gradients_in_any_buckets(cls, bucket, monkeypatch):
    """Matrices of one shape differ in their scale, group, dtype or layout, and in when they first get a gradient."""
    monkeypatch.setattr(stacks, "_BUCKET_WITHOUT_LAUNCHES", bucket)
    shapes = [(12, 20)] * 5 + [(20, 12)] * 3 + [(1, 7), (9, 1), (0, 4)]
    starts = [torch.randn(shape).bfloat16().float() for shape in shapes]
    ours, theirs = Weights(*starts), Weights(*starts)
    ours.w[1].data = ours.w[1].data.bfloat16()
    for at in (2, 5):
        ours.w[at].data = ours.w[at].data.T.contiguous().T

    def muon(model):
        other = {"params": [model.w[3], model.w[6]], "lr": 0.3, "momentum": 0.5, "ns_steps": 2}
        return torch.optim.Muon([{"params": [x for at, x in enumerate(model.w) if at not in (3, 6)]}, other], lr=0.1)

    updater, plain = cls(ours, muon(ours)), muon(theirs)
    for absent in ({0, 5}, {1, 4}, set(), {3, 6, 8}):
        grads = [(torch.randn(shape) * 3**at).bfloat16() for at, shape in enumerate(shapes)]
        grads = [None if at in absent else grad for at, grad in enumerate(grads)]
        push(updater, *grads)
        theirs(*grads).backward()
        plain.step()
        plain.zero_grad()
    assert updater.step_names == ("kernels",)
    for start, actual, wanted in zip(starts, updater.export_weights().values(), theirs.w, strict=True):
        assert (actual - wanted).norm() <= 0.02 * (wanted - start).norm()


@both_passes
def test_a_write_to_a_half_weight_stays(cls):
    model = Weights(*matrices(0))
    updater = train(cls(model, torch.optim.Muon(model.parameters())), [1])
    model.w[0].data.fill_(5)
    assert (train(updater, [2]).export_weights()["w.0"] - 5).abs().max() < 0.01


@both_passes
@pytest.mark.parametrize("options", [{"ns_steps": 100}, {"ns_coefficients": (1.0, 2.0)}], ids=str)
def test_options_that_torch_refuses_are_refused(cls, options):
    model = Weights(*matrices(0))
    with pytest.raises(ValueError, match=r"less than 100|exactly 3"):
        push(cls(model, torch.optim.Muon(model.parameters(), **options)), *matrices(1))


@both_passes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_operators_do_not_grow_with_the_matrices_of_one_shape(cls, dtype):
    def operators(layers):
        model, names = Weights(*[torch.ones(shape, dtype=dtype) for shape in [(4, 8), (8, 4), (4, 4)] * layers]), []
        updater = cls(model, torch.optim.Muon(model.parameters()), clip_value=1.0)
        for _ in range(3):
            model(*[1.0] * 3 * layers).backward()
            names.clear()
            with Spy(lambda name, _: names.append(name)):
                updater.apply_gradients()
        return len(names)

    assert operators(2) == operators(16) <= 200


def test_the_step_needs_little_more_memory_than_the_gradients(monkeypatch):
    """The bucket is as small beside this model as the real one is beside a real model."""
    monkeypatch.setattr(stacks, "_BUCKET_WITHOUT_LAUNCHES", 2 * 128 * 128)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its products take memory that depends on the CPU.
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(48))).bfloat16()
    updater = Updater(model, torch.optim.Muon(model.parameters(), ns_steps=2), clip_value=1.0, state_bits=8)

    def update():
        updater.apply(model(torch.ones(128).bfloat16()).float().sum())

    update()
    assert peak_bytes(update) < 2.3 * 48 * 128 * 128


@both_widths
def test_the_cuda_class_reads_nothing_after_the_first_update(kind, bits):
    if not kind.defers:
        pytest.skip("this class reads the norm")
    updater, reads = train(build(kind, clip_value=1.0, state_bits=bits), [1]), []
    with Spy(lambda name, _: reads.append(name) if "_local_scalar_dense" in name else None):
        push(updater, *[each * torch.nan for each in matrices(2)])
    assert reads == []


def test_the_pinned_state_of_format_3_opens_whole(kind):
    """Version 0.3.0 wrote it with torch 2.9, after `train(updater, [1, 2])`. Never rewrite it."""
    saved, updater = torch.load(DATA / "format_3.pt"), build(kind, options={"lr": 0.01}, averages=[Average(0.5)])
    updater.model.load_state_dict(saved["model"])
    updater.load_state_dict(saved["updater"])
    assert_identical([updater.export_weights(average=each)["w.0"] for each in (None, 0)], saved["exports"])
    assert_moved_like(train(updater, [3, 4]), plain_muon(range(1, 5), lr=0.01))


def test_muons_own_load_state_dict_takes_both_widths(kind):
    first, second, wide = (
        train(build(kind, options={"lr": 0.01}, state_bits=bits), seeds)
        for bits, seeds in ((8, [1, 2]), (8, [7, 8]), (32, [1, 2]))
    )
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(through_a_file(first.optimizer.state_dict()))
    assert_identical(train(second, [3]).export_weights(), train(first, [3]).export_weights())

    before = first.export_weights()
    first.optimizer.load_state_dict(through_a_file(train(wide, [3]).state_dict()["optimizer"]))
    assert_identical(first.export_weights(), before)
    assert_moved_like(train(first, [4, 5]), plain_muon(range(1, 6), lr=0.01))
