"""Jobs of every kind, and the comparisons that the tests of all kernels share."""

import dataclasses

import torch

from updaters._kernels import reference
from updaters._kernels.job import DTYPES, Batch, Settings
from updaters._kernels.verify import copy_job, differing_field, sample_job, tensors_of

CPU = torch.device("cpu")
ADAM = Settings(adam=True, lr=0.1, beta1=0.9, beta2=0.999, eps=1e-3)
SGD = Settings(adam=False, lr=0.1, beta1=0.9)
SETTINGS = {
    "adam": ADAM,
    "adam-decay-maximize": dataclasses.replace(ADAM, weight_decay=0.1, maximize=True),
    "adam-no-momentum": dataclasses.replace(ADAM, beta1=0.0, beta2=0.5),
    "adamw": dataclasses.replace(ADAM, weight_decay=0.1, decoupled=True),
    "sgd": dataclasses.replace(SGD, beta1=0.0),
    "sgd-dampening-maximize": dataclasses.replace(SGD, dampening=0.3, maximize=True),
    "sgd-nesterov-decay": dataclasses.replace(SGD, nesterov=True, weight_decay=0.1),
}
STORAGES = {f"{str(dtype)[6:]}-{bits}": {"dtype": dtype, "state_bits": bits} for dtype in DTYPES for bits in (32, 8)}


def make_job(settings="adamw", storage="float32-32", shape=(1_061,), **options):
    """The names are keys of SETTINGS and STORAGES. The options are `amsgrad`, `ema` and `seed`."""
    return sample_job(dataclasses.replace(SETTINGS[settings]), shape, **STORAGES[storage], **options)


def every_job(shape=(1_061,)):
    return [make_job(settings, storage, shape, ema=True) for settings in SETTINGS for storage in STORAGES]


def clone(job, device=CPU):
    return copy_job(job, device)


def with_tensors(job, change):
    """A job with `change(tensor)` in place of each tensor."""
    return dataclasses.replace(job, **{name: change(tensor) for name, tensor in tensors_of(job).items()})


def channels_last(job):
    return with_tensors(job, lambda each: each.to(memory_format=torch.channels_last) if each.ndim == 4 else each)


def unaligned(job):
    """Each tensor is a view that starts one element into its storage."""
    return with_tensors(job, lambda each: each.new_empty(each.numel() + 1)[1:].view(each.shape).copy_(each))


def step(kernels, jobs, *others):
    """Jobs that share their settings, flags and dtypes go in one batch."""
    alike = {}
    for job in jobs:
        dtypes = tuple((name, tensor.dtype) for name, tensor in tensors_of(job).items())
        alike.setdefault((job.settings, job.first_step, job.model_write_wins, dtypes), []).append(job)
    kernels.step([Batch.of(*members) for members in alike.values()], *others)


def batches_of_several():
    """Three sets of settings, of which two need the same kernel, each over tensors of several sizes."""
    jobs = []
    for settings, storage in (("adamw", "bfloat16-8"), ("sgd", "float32-32"), ("adam-decay-maximize", "bfloat16-8")):
        members = [make_job(settings, storage, (size,), seed=size) for size in (5, 9_000, 1_024, 70)]
        jobs += [dataclasses.replace(job, settings=members[0].settings) for job in members]
    return jobs


def assert_close(got, expected):
    assert differing_field(clone(got), clone(expected)) is None, differing_field(clone(got), clone(expected))


def assert_identical(got, expected):
    for name, tensor in tensors_of(expected).items():
        torch.testing.assert_close(getattr(got, name).cpu(), tensor.cpu(), rtol=0, atol=0, equal_nan=True, msg=name)


def assert_steps_as_the_reference(kernels, jobs, divisor=3.0, skip=None, ema_rate=0.25):
    assert all(job.fits() for job in jobs)
    expected = [clone(job, job.weight.device) for job in jobs]
    step(kernels, jobs, divisor, skip, ema_rate)
    reference.step([Batch.of(job) for job in expected], divisor, skip, ema_rate)
    for job, other in zip(jobs, expected, strict=True):
        assert_close(job, other)


def assert_counts_beyond_2_to_the_24(kernels, device=CPU):
    """With 8-bit storage the count goes on to the next float32. Without, it stalls as torch's does."""
    largest = torch.finfo(torch.float32).max
    for before, after in ((2**24 - 1, 2**24), (2**24, 2**24 + 2), (2**25, 2**25 + 4), (largest, 2**24)):
        kinds = ("adamw", "float32-8"), ("sgd", "bfloat16-8"), ("adamw", "float32-32")
        jobs = [clone(make_job(*kind), device) for kind in kinds]
        for job in jobs:
            job.step.fill_(before)
        assert_steps_as_the_reference(kernels, jobs)
        assert [job.step.item() for job in jobs] == [after, after, max(before, 2**24)]


def assert_trains_as_torch(kernels, settings, amsgrad=False):
    """Ten float32 steps from fresh state, against torch's own optimizer in float64."""
    job = make_job(settings, amsgrad=amsgrad)
    for name in tensors_of(job).keys() - {"weight"}:
        getattr(job, name).zero_()
    weight, of = job.weight.double(), job.settings
    common = {"lr": of.lr, "weight_decay": of.weight_decay, "maximize": of.maximize}
    if of.adam:
        adam = torch.optim.AdamW if of.decoupled else torch.optim.Adam
        optimizer = adam([weight], betas=(of.beta1, of.beta2), eps=of.eps, amsgrad=amsgrad, **common)
    else:
        optimizer = torch.optim.SGD([weight], momentum=of.beta1, dampening=of.dampening, nesterov=of.nesterov, **common)
    for index in range(10):
        job.first_step = index == 0
        weight.grad = job.grad.normal_().double() / 3
        step(kernels, [job], 3.0, None, 0.0)
        optimizer.step()
    torch.testing.assert_close(job.weight, weight.float())
    for name, state in optimizer.state[weight].items():
        torch.testing.assert_close(getattr(job, name.replace("momentum_buffer", "exp_avg")), state.float())


class Subclass(torch.Tensor):
    pass


def freed(tensor):
    view = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)
    view.untyped_storage().resize_(0)
    return view


FAULTS = {
    "mistyped": lambda tensor: tensor.double(),
    "short": lambda tensor: tensor.reshape(-1)[1:],
    "strided": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "expanded": lambda tensor: tensor.new_zeros(()).expand(tensor.shape),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "sparse": lambda tensor: tensor.to_sparse(),
    "negated lazily": torch._neg_view,
    "elsewhere": lambda tensor: tensor.to("meta"),
    "subclass": lambda tensor: tensor.as_subclass(Subclass),
    "freed": freed,
    "zero without memory": lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype),
}
