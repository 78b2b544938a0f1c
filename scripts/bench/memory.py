"""The memory that tensors take at the peak, and whether anything piles up in a long run."""

import gc
import itertools
import tracemalloc
from collections.abc import Callable

import torch

from updaters import Updater

from .contenders import CLIP, Maker, adamw
from .workloads import Workload, tiny_mlp


def peak_bytes(build: Callable[[], Workload], make: Maker, device: torch.device) -> int:
    """Counted by torch's allocator, from building the model to the end of three steps."""

    def train() -> None:
        workload = build()
        contender = make(workload.model)
        for _ in range(3):
            contender.update(workload.loss(workload.model))

    return peak_of(train, device)


def peak_of(work: Callable[[], object], device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    return max(_totals(work))


def kept_bytes(build: Callable[[], object]) -> int:
    """The memory of the CPU tensors that `build` makes, and that its result keeps alive."""
    kept = []
    return _totals(lambda: kept.append(build()))[-1]


def _totals(work: Callable[[], object]) -> list[int]:
    """The bytes in use after each allocation and each release."""
    gc.collect()  # Or the release of older garbage would be counted.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
        gc.collect()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return list(itertools.accumulate(size for _, size in changes))


def growth(cls: type[Updater], device: torch.device, steps: int) -> tuple[int, int]:
    """How many more tensors and Python bytes are alive after all the steps than after the first tenth."""
    workload = tiny_mlp(device)
    updater = cls(workload.model, adamw(workload.model.parameters(), fused=False), clip_value=CLIP)

    def alive_after(count: int) -> tuple[int, int]:
        for _ in range(count):
            updater.after_step(lambda result: result.loss.item(), updater.apply(workload.loss(workload.model)))
        gc.collect()
        tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late = alive_after(steps // 10), alive_after(steps - steps // 10)
    tracemalloc.stop()
    return late[0] - early[0], late[1] - early[1]
