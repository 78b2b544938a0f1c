"""What each rank measures for the parts about `shard_state`."""

import random
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from updaters import Updater, UpdaterCuda, create_updater

from . import memory, resident
from .contenders import CLIP, LR, adamw, plain_loop
from .counting import Operators
from .timing import backward_clock, now
from .workloads import Workload, tiny_mlp


@dataclass(frozen=True)
class Way:
    """One way to train a model on the ranks."""

    shard_state: bool = False
    state_bits: int = 32
    muon: bool = False
    wraps: bool = True
    """In DDP. Otherwise the updater gets `process_group`."""
    ns_steps: int = 5
    zero: bool = False
    """torch's ZeroRedundancyOptimizer with a fused step, in a plain loop."""
    fsdp: bool = False
    """FSDP2 around each layer, in the place of DDP."""
    alone: bool = False
    """With neither a wrapper nor `process_group`."""
    accum_steps: int = 1


class Run:
    def __init__(self, workload: Workload, way: Way, create: Callable[..., Updater] = create_updater) -> None:
        self.workload, self.model, self.accum_steps = workload, _wrapped(workload.model, way), way.accum_steps
        self.parameters = list(self.model.parameters())
        self.update: Callable[[Tensor], object]
        if way.zero:
            zero = ZeroRedundancyOptimizer(self.parameters, torch.optim.AdamW, lr=LR, fused=True)
            self.update = plain_loop(self.model, zero).update
            return
        group = None if way.wraps or way.alone else dist.group.WORLD
        fields = {"shard_state": way.shard_state, "state_bits": way.state_bits, "process_group": group}
        optimizers = _optimizers(self.parameters, way)
        self.updater = create(self.model, optimizers, clip_value=CLIP, accum_steps=way.accum_steps, **fields)
        self.update = self.updater.apply

    def loss(self) -> Tensor:
        return self.workload.loss(self.model)

    def train(self, updates: int = 3) -> "Run":
        for _ in range(updates * self.accum_steps):
            self.update(self.loss())
        return self


def _wrapped(model: nn.Module, way: Way) -> nn.Module:
    if not way.fsdp:
        return DistributedDataParallel(model, gradient_as_bucket_view=True) if way.wraps else model
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def _optimizers(parameters: list[nn.Parameter], way: Way) -> list[torch.optim.Optimizer]:
    if not way.muon:
        return [adamw(parameters, fused=False)]
    matrices, others = ([each for each in parameters if (each.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, lr=LR, ns_steps=way.ns_steps), adamw(others, fused=False)]


def peaks(setup: resident.Setup, way: Way) -> tuple[float, float]:
    """Bytes per parameter, from building the model to the end of three updates: in tensors, and resident."""
    way = replace(way, ns_steps=2)  # More of Muon's iterations take no more memory, but minutes on a CPU.
    meter = resident.Meter(setup, lambda small: Run(small.workload(), way).train())
    Run(setup.workload(), way).train()
    process = meter.bytes_per_parameter()
    tensors = memory.peak_of(lambda: Run(setup.workload(), way).train(), setup.device)
    return tensors / meter.count, process


def update_times(setup: resident.Setup, ways: dict[str, Way], rounds: int) -> dict[str, list[float]]:
    """In each round every way takes one update, in an order that all ranks share. The slowest rank counts."""
    start, runs = setup.workload().model, {name: Run(setup.workload(), way).train(2) for name, way in ways.items()}
    check_agreement(start.parameters(), runs)
    times, order, chance = {name: list[float]() for name in ways}, list(ways), random.Random(0)
    with backward_clock(setup.device) as backwards:
        for _ in range(rounds):
            chance.shuffle(order)
            for name in order:
                loss = runs[name].loss()
                dist.barrier()
                begin = now(setup.device)
                runs[name].update(loss)
                seconds = torch.tensor(now(setup.device) - begin - backwards.pop(), device=setup.device)
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
                times[name].append(seconds.item())
    return times


def check_agreement(initial: Iterable[Tensor], runs: dict[str, Run]) -> None:
    def joined(weights: Iterable[Tensor]) -> Tensor:
        return nn.utils.parameters_to_vector(x.full_tensor() if isinstance(x, DTensor) else x for x in weights).detach()

    start = joined(initial).float()
    (first, expected), *others = [(name, joined(run.parameters) - start) for name, run in runs.items()]
    for name, moved in others:
        if not (error := ((moved - expected).norm() / expected.norm()).item()) < 0.02:
            raise RuntimeError(f"The weights of {name} differ from those of {first} by {error:.1%}.")


def host_times(device: torch.device, ways: dict[str, Way], rounds: int) -> dict[str, list[float]]:
    """The CPU time of `apply` on 300 tiny tensors, with the backward pass and without the backend's threads."""
    runs = {name: Run(tiny_mlp(device, 149), way, UpdaterCuda).train(3) for name, way in ways.items()}
    times = {name: list[float]() for name in ways}
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(rounds):
            for name, run in runs.items():
                loss, begin = run.loss(), time.thread_time()
                run.update(loss)
                times[name].append(time.thread_time() - begin)
    return times


def replica_check(build: Callable[[], Workload], way: Way, rounds: int) -> tuple[float, float]:
    """The median seconds of a check, and of the update phase."""
    run, checks, updates = Run(build(), way).train(2), [], []
    device, check = run.parameters[0].device, run.updater._run.checks.replicas
    with backward_clock(device) as backwards:
        for _ in range(rounds):
            loss, begin = run.loss(), now(device)
            run.update(loss)
            updates.append(now(device) - begin - backwards.pop())
            dist.barrier()
            begin = now(device)
            check.compare(*check.gather())
            checks.append(now(device) - begin)
    return statistics.median(checks), statistics.median(updates)


def stalls(way: Way, updates: int = 101) -> int:
    """Those of `UpdaterCuda` over CPU tensors, in all updates but the first, which makes the state."""
    run = Run(tiny_mlp(torch.device("cpu")), replace(way, wraps=False), UpdaterCuda).train(1)
    run.updater.flush()
    with Operators(run.parameters) as seen:
        for _ in range(updates - 1):
            seen.next_step()
            run.train(1)
    return seen.stalls
