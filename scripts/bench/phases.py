"""Where the update phase goes: the updater's ranges in `torch.profiler`, and clocks on a few functions."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from time import perf_counter
from unittest.mock import patch

import torch

from updaters._health.checks import Checks
from updaters._health.monitor import Monitor
from updaters._kernels import native

from .contenders import Maker, ours
from .timing import race
from .workloads import Workload


def milliseconds(workload: Workload, make: Maker, rounds: int) -> dict[str, float]:
    """The median host time of each phase, and of the rest of `apply` beyond its backward pass."""
    contender = make(workload.model)
    for _ in range(2):
        contender.update(workload.loss(workload.model))
    spans = defaultdict(list)
    for _ in range(rounds):
        loss = workload.loss(workload.model)
        with torch.profiler.profile() as profile, torch.profiler.record_function("updater.apply"):
            contender.update(loss)
        events = [each for each in profile.events() if each.name.startswith("updater.") and each.cpu_time_total]
        times: dict[str, float] = defaultdict(float)
        for each in events:
            times[each.name.removeprefix("updater.")] += each.cpu_time_total / 1e3
        times["rest"] = times.pop("apply") - sum(times.values())
        del times["backward"]
        for name, time in times.items():
            spans[name].append(time)
    return {name: median(each) for name, each in spans.items()}


def health_share(workload: Workload, rounds: int) -> float:
    """The report and the warnings cannot be turned off, so their cost is taken by a clock on their code."""
    return _share_in([(Checks, "before_step"), (Monitor, "record")], workload, ours, rounds)


def kernel_share(workload: Workload, make: Maker, rounds: int) -> float:
    """What is left is Python, and freeing the gradients."""
    library = native._library()
    return _share_in([(library, "updaters_norms"), (library, "updaters_step")], workload, make, rounds)


def _share_in(functions: list[tuple[object, str]], workload: Workload, make: Maker, rounds: int) -> float:
    """The share of the update phase that goes to these functions, each of which runs once per update."""
    spans: list[float] = []

    def clocked(function: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object) -> object:
            start, result = perf_counter(), function(*args)
            spans.append(perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in functions:
            patches.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        times = race(workload, {"ours": make}, rounds)["ours"].update
    return sum(spans[-rounds * len(functions) :]) / sum(times)
