"""Our step for torch's Muon beside torch's own, which `fuse=False` chooses."""

import random
import statistics
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode

from updaters import Updater, UpdaterCuda

from .counting import Operators
from .on_ranks import can_start, on_ranks
from .tables import table
from .timing import now

Shapes = Sequence[tuple[int, int]]
_WAYS = {"ours": True, "torch": False}


def layers(count: int, width: int) -> Shapes:
    """Three shapes, as a transformer's layer has."""
    return [(width, width), (2 * width, width), (width, 2 * width)] * count


class Matrices(nn.Module):
    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        chance = torch.Generator().manual_seed(0)
        self.weights = nn.ParameterList([torch.randn(shape, generator=chance) / 10 for shape in shapes])

    def forward(self, seed: int) -> Tensor:
        """A loss whose gradients are random, and so of full rank."""
        chance = torch.Generator().manual_seed(seed)
        losses = [(each * torch.randn(each.shape, generator=chance).to(each)).sum() for each in self.weights]
        return torch.stack(losses).sum()


class Run:
    """The updates start from gradients that are already there, so no backward pass is timed or counted."""

    def __init__(self, cls: type[Updater], model: nn.Module, **fields: Any) -> None:
        self.model, self.start, self.count = model, _joined(model.parameters()), 0
        self.updater = cls(model, torch.optim.Muon(model.parameters(), lr=0.02), clip_value=1.0, **fields)
        for _ in range(2):
            self.backward().updater.apply_gradients()

    def backward(self) -> "Run":
        self.count += 1
        self.model(self.count).backward()
        return self

    def moved(self) -> Tensor:
        return _joined(self.model.parameters()) - self.start


def _joined(tensors: Any) -> Tensor:
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in tensors]
    return nn.utils.parameters_to_vector(whole).detach().float()


def race(cls: type[Updater], build: Callable[[], nn.Module], device: torch.device, rounds: int) -> dict[str, float]:
    """The median seconds of an update, in interleaved rounds. The slowest rank counts."""
    runs = {name: Run(cls, build(), fuse=fuse) for name, fuse in _WAYS.items()}
    ours, torchs = (run.moved() for run in runs.values())
    if not (error := ((ours - torchs).norm() / torchs.norm()).item()) < 0.05:
        raise RuntimeError(f"Our Muon's weights differ from those of torch's by {error:.1%}.")
    times, order, chance = {name: list[float]() for name in runs}, list(runs), random.Random(0)
    for _ in range(rounds):
        chance.shuffle(order)
        for name in order:
            updater = runs[name].backward().updater
            if dist.is_initialized():
                dist.barrier()
            begin = now(device)
            updater.apply_gradients()
            seconds = torch.tensor(now(device) - begin, device=device)
            if dist.is_initialized():
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
            times[name].append(seconds.item())
    return {name: statistics.median(each) for name, each in times.items()}


def operators(cls: type[Updater], model: nn.Module, **fields: Any) -> int:
    updater = Run(cls, model, **fields).backward().updater
    with Operators() as seen:
        updater.apply_gradients()
    return seen.count()


def sharded(shapes: Shapes, device: torch.device) -> nn.Module:
    model = Matrices(shapes).to(device.type)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    return model


def collectives(cls: type[Updater], model: nn.Module, **fields: Any) -> int:
    """Those of one update, the norm's included."""
    updater = Run(cls, model, **fields).backward().updater
    with CommDebugMode() as seen:
        updater.apply_gradients()
    return seen.get_total_counts()


def under_fsdp2(cls: type[Updater], shapes: Shapes, device: torch.device, rounds: int) -> list[dict[str, float]]:
    counts = {name: float(collectives(cls, sharded(layers(4, 16), device), fuse=fuse)) for name, fuse in _WAYS.items()}
    return [counts, race(cls, partial(sharded, shapes, device), device, rounds)]


def distance_from_float64(cls: type[Updater], shapes: Shapes, device: torch.device, **fields: Any) -> float:
    """That of the third step from the same formula in float64, over the step's length. The worst matrix counts."""
    model = Matrices(shapes).to(device)
    optimizer = torch.optim.Muon(model.parameters(), lr=1.0, weight_decay=0.0, momentum=0.95)
    updater = cls(model, optimizer, **fields)
    group, momenta, errors = optimizer.param_groups[0], [0.0] * len(shapes), []
    for seed in range(3):
        model(seed).backward()
        grads, before = [x.grad.double() for x in model.weights], [x.detach().double() for x in model.weights]
        momenta = [0.95 * momentum + 0.05 * grad for momentum, grad in zip(momenta, grads, strict=True)]
        updater.apply_gradients()
    for grad, momentum, old, new in zip(grads, momenta, before, model.weights, strict=True):
        exact = _newton_schulz(0.05 * grad + 0.95 * momentum, group) * max(1, len(old) / old.size(1)) ** 0.5
        errors.append(((old - new - exact).norm() / exact.norm()).item())
    return max(errors)


def _newton_schulz(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """The iteration is a polynomial of the singular values."""
    (left, values, right), (a, b, c) = torch.linalg.svd(matrix, full_matrices=False), group["ns_coefficients"]
    values = values / values.norm()
    for _ in range(group["ns_steps"]):
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def muon(args: Namespace) -> None:
    """`UpdaterCuda` also runs over CPU tensors, where it takes the path that it takes on a GPU."""
    device, rows = args.device, []

    def add(title: str, cls: type[Updater], found: dict[str, float], unit: float = 1) -> None:
        ours, torchs = found["ours"], found["torch"]
        rows.append([title, cls.__name__, f"{torchs * unit:.4g}", f"{ours * unit:.4g}", f"{ours / torchs:.2f}"])

    def tiny(width: int, dtype: torch.dtype = torch.float32) -> nn.Module:
        return Matrices(layers(16, width)).to(device, dtype)

    for cls in (Updater, UpdaterCuda) if device.type == "cpu" else (UpdaterCuda,):
        for dtype in (torch.float32, torch.bfloat16):
            counts: dict[str, float] = {name: operators(cls, tiny(4, dtype), fuse=fuse) for name, fuse in _WAYS.items()}
            add(f"operators for 48 matrices of 3 shapes, {dtype}", cls, counts)
        if cls is Updater or device.type != "cpu":  # Over CPU tensors, UpdaterCuda has no kernels for 8 bits.
            counts["ours"] = operators(cls, tiny(64, torch.bfloat16), state_bits=8)
            add("the same with our state in 8 bits", cls, counts)
        for width in (4, 8, 16):
            times = race(cls, partial(tiny, width), device, 10 * args.rounds)
            add(f"ms for those matrices at width {width}", cls, times, 1e3)
        if can_start(2, device):
            measure = partial(under_fsdp2, cls, layers(4, args.muon_width), device, args.rounds)
            counts, times = on_ranks(measure, 2, device)[0]
            add("collectives under FSDP2 for 12 matrices", cls, counts)
            add(f"ms under FSDP2 on 2 ranks, 12 matrices at width {args.muon_width}", cls, times, 1e3)
        distances = {name: distance_from_float64(cls, layers(2, 128), device, fuse=x) for name, x in _WAYS.items()}
        add("the step's distance from float64, in %", cls, distances, 100)
        distances["ours"] = distance_from_float64(cls, layers(2, 128), device, state_bits=8)
        add("the same with our state in 8 bits", cls, distances, 100)
    table("Muon's update, with a norm clip.", ["", "class", "torch's step", "ours", "ours over torch's"], rows)
