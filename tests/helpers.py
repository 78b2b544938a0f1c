"""Small models, batches, and the plain torch loop that the tests compare with."""

import copy
import io
import math
import re
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from updaters import UpdaterWarning

DATA = Path(__file__).parent / "data"

# The tests' graphs are tiny and many, so compiling them is most of the time.
QUICK_COMPILES = (
    "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false "
    "--xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
)

no_warning = pytest.mark.filterwarnings("error::updaters.UpdaterWarning")

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=0.01, amsgrad=True, weight_decay=0.01, eps=1e-4),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, lr=0.01, momentum=0.5, eps=1e-2),
}


@dataclass(frozen=True)
class Kind:
    """A class, and the device to test it on."""

    cls: type
    device: str

    @property
    def scales(self):
        return self.cls.__name__.endswith("WithScaler")

    @property
    def defers(self):
        return "Cuda" in self.cls.__name__ or "Xla" in self.cls.__name__

    def __str__(self):
        return f"{self.cls.__name__}-{self.device}"

    def build(self, model=None, optimizer="sgd", **fields):
        """An updater over `model`, which is moved to the device. `optimizer` is a name or takes the parameters."""
        model = (net() if model is None else model).to(self.device)
        if self.scales:
            fields.setdefault("scaler_kwargs", {"init_scale": 256.0})
        return self.cls(model, make_optimizer(optimizer, model), **fields)

    def not_on_xla(self, reason):
        if self.device == "xla":
            pytest.skip(reason)


def on_any_torch(values):
    """Parameters whose cases check nothing that depends on torch's version."""
    return [pytest.param(each, marks=pytest.mark.any_torch) for each in values]


def make_optimizer(optimizer, model):
    return (OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer)(model.parameters())


def plain_sgd(lr=1.0):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr)


def net(seed=0, batchnorm=False):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(6)] if batchnorm else []
    return nn.Sequential(nn.Linear(4, 6, bias=not batchnorm), *middle, nn.Tanh(), nn.Linear(6, 3))


class Weights(nn.Module):
    """Bare parameters. The loss that `forward` makes has exactly the gradients that it is given."""

    def __init__(self, *values):
        super().__init__()
        self.w = nn.ParameterList([torch.as_tensor(value).clone() for value in values])

    def forward(self, *gradients):
        total = 0
        for weight, gradient in zip(self.w, gradients, strict=True):
            if gradient is not None:
                wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
                total = total + (wide * torch.as_tensor(gradient, dtype=wide.dtype).to(weight.device)).sum()
        return total


def push(updater, *gradients, **options):
    """Apply these gradients to an updater over `Weights`."""
    return updater.apply(updater.model(*gradients), **options)


def batches(count, sizes=(5,), seed=1):
    generator = torch.Generator().manual_seed(seed)
    sizes = [sizes[index % len(sizes)] for index in range(count)]
    return [(torch.randn(n, 4, generator=generator), torch.randn(n, 3, generator=generator)) for n in sizes]


def poisoned(batch):
    return torch.full_like(batch[0], math.nan), batch[1]


def joined(some):
    return tuple(torch.cat(parts) for parts in zip(*some, strict=True))


def loss_of(model, batch):
    first = next(model.parameters())
    outputs = model(batch[0].to(first.device, first.dtype))
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return (outputs - batch[1].to(outputs)).square().mean()


def run(updater, data, weighted=False, flush=True):
    results = []
    for batch in data:
        with updater.autocast():
            loss = loss_of(updater.model, batch)
        results.append(updater.apply(loss, weight=len(batch[0]) if weighted else None))
    if flush and (last := updater.flush()):
        results.append(last)
    return results


def plain_loop(data, optimizer="sgd", model=None, clip=None, after=None):
    """One update for each batch, with nothing but torch. `clip` takes the parameters, and `after` the model."""
    model = net() if model is None else model
    optimizer = make_optimizer(optimizer, model)
    for batch in data:
        loss_of(model, batch).backward(create_graph=getattr(optimizer, "is_second_order", False))
        if clip:
            clip(list(model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
        if after:
            after(model)
    return model


def norm_clip(limit, order=2.0):
    """The arithmetic of `clip_grad_norm_`, which importing torch_xla replaces."""

    def clip(parameters):
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None], order)
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)

    return clip


def on_cpu(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().clone(), value)


def assert_same_weights(model, reference, atol=2e-6, rtol=1e-5):
    actual, expected = on_cpu(list(model.parameters())), on_cpu(list(reference.parameters()))
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, check_dtype=False)


def assert_identical(actual, expected):
    """Nested state, equal bit for bit."""
    (leaves, layout), (wanted, wanted_layout) = tree_flatten(on_cpu(actual)), tree_flatten(on_cpu(expected))
    assert layout == wanted_layout
    for leaf, other in zip(leaves, wanted, strict=True):
        if isinstance(leaf, torch.Tensor):
            torch.testing.assert_close(leaf, other, atol=0, rtol=0, equal_nan=True)
        else:
            assert leaf == other


def stepped(updater):
    """The optimizers' tensors in their order, each as its master if it has one, and as shards where it is sharded."""
    parameters = updater._run.parameters
    parameters.refresh()
    storages = [
        parameters.by_id[id(x)] for each in parameters.optimizers for y in each.param_groups for x in y["params"]
    ]
    return [each.param if each.stepped is each.param or each.is_remote else each.read_merged() for each in storages]


def everything(updater):
    """A copy of the model's and the updater's state."""
    state = {"updater": updater.state_dict(), "model": dict(updater.model.state_dict())}
    return copy.deepcopy(on_cpu(state))


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def values(tensor):
    return tensor.detach().cpu().tolist()


@contextmanager
def warns_once(words):
    """The block gets one warning with these words. It is an `UpdaterWarning`, and points at a line of the tests."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    found = [each for each in caught if re.search(words, str(each.message))]
    assert [each.category for each in found] == [UpdaterWarning], [str(each.message) for each in caught]
    assert Path(found[0].filename).is_relative_to(Path(__file__).parent), found[0].filename


def peak_bytes(fn):
    """The most memory that tensors made by `fn()` take at once."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        fn()
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes), default=0)


class Spy(TorchDispatchMode):
    """Calls `look(name, arguments)` before each operator, with the arguments under the names in its schema."""

    def __init__(self, look):
        super().__init__()
        self.look = look

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        names = [argument.name for argument in func._schema.arguments]
        self.look(str(func), dict(zip(names, args, strict=False), **kwargs or {}))
        return func(*args, **kwargs or {})
