"""Where the update phase goes, read from the updater's ranges in `torch.profiler`."""

from collections import defaultdict
from statistics import median

import torch

from .contenders import Maker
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
