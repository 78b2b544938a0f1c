"""Comparing the ranks of a run with `shard_state`: they hold the same weights, and each its own part of the state."""

from .machine import Machine
from .run import Run, WrongResult


def largest_fraction(runs: dict[str, Run], machine: Machine) -> float:
    """The most that one rank ends up with of all ranks' state, if the weights are equal and the state is split."""
    # One exchange comes before any verdict, so that no rank is left waiting for another.
    ranks = machine.gather({name: (run.checksums, run.state_bytes) for name, run in runs.items()})
    fractions = []
    for name, run in runs.items():
        sizes = {key: weight.numel() for key, weight in run.weights.items()}
        for index in range(len(run.checksums)):
            checksums, state_bytes = ([rank[name][kind][index] for rank in ranks] for kind in range(2))
            if fault := _unequal_weights(checksums) or _unsplit_state(state_bytes, sizes):
                raise WrongResult(f"With {name}, after window {index}, {fault}.")
        totals = [sum(each.values()) for each in state_bytes]
        fractions.append(max(totals) / sum(totals))
    return max(fractions)


def _unequal_weights(checksums: list[dict[str, int]]) -> str | None:
    for rank, each in enumerate(checksums):
        for key, checksum in each.items():
            if checksum != checksums[0][key]:
                return f"{key} differs between rank 0 and rank {rank}"
    return None


def _unsplit_state(state_bytes: list[dict[str, int]], sizes: dict[str, int]) -> str | None:
    for key in sizes:
        if len(holders := [rank for rank, each in enumerate(state_bytes) if each[key]]) != 1:
            return f"the state of {key} is on the ranks {holders}, and not on one"
    owned = [sum(size for key, size in sizes.items() if each[key]) for each in state_bytes]
    if max(owned) - min(owned) > max(sizes.values()):
        return f"the ranks hold the state of {owned} parameters, which differ by more than the largest tensor"
    return None
