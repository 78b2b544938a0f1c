"""What each rank measures for the parts about `shard_state`."""

import random
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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


class Run:
    def __init__(self, workload: Workload, way: Way, create: Callable[..., Updater] = create_updater) -> None:
        self.workload, self.parameters = workload, list(workload.model.parameters())
        self.model = (
            DistributedDataParallel(workload.model, gradient_as_bucket_view=True) if way.wraps else workload.model
        )
        self.update: Callable[[Tensor], object]
        if way.zero:
            zero = ZeroRedundancyOptimizer(self.parameters, torch.optim.AdamW, lr=LR, fused=True)
            self.update = plain_loop(self.model, zero).update
            return
        group = None if way.wraps else dist.group.WORLD
        fields = {"shard_state": way.shard_state, "state_bits": way.state_bits, "process_group": group}
        self.updater = create(self.model, _optimizers(self.parameters, way), clip_value=CLIP, **fields)
        self.update = self.updater.apply

    def loss(self) -> Tensor:
        return self.workload.loss(self.model)

    def train(self, updates: int = 3) -> "Run":
        for _ in range(updates):
            self.update(self.loss())
        return self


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
    _check_agreement(start.parameters(), runs)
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


def _check_agreement(initial: Iterable[Tensor], runs: dict[str, Run]) -> None:
    start = nn.utils.parameters_to_vector(initial).detach().float()
    (first, expected), *others = [(x, nn.utils.parameters_to_vector(runs[x].parameters).detach() - start) for x in runs]
    for name, moved in others:
        if not (error := ((moved - expected).norm() / expected.norm()).item()) < 0.02:
            raise RuntimeError(f"The weights of {name} differ from those of {first} by {error:.1%}.")


class Collectives(TorchDispatchMode):
    """Records each collective, with the bytes of its first argument. Of a gather it is the result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self.calls.append((func.__name__, sum(each.nbytes for each in tree_leaves(args[0]))))
        return func(*args, **kwargs or {})


def traffic(setup: resident.Setup, way: Way) -> tuple[int, float]:
    """The calls of one update beyond the gradients' average, and their bytes over those of the weights."""
    run = Run(setup.workload(), way).train(2)
    with Collectives() as seen:
        run.train(1)
    sizes = [size for name, size in seen.calls if not name.startswith("allreduce")]
    return len(sizes), sum(sizes) / sum(each.nbytes for each in run.parameters)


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
