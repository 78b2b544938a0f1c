"""The host's time for an update, which is what an update costs on a GPU. It needs no GPU.

Small CPU tensors get their gradients by hand. In all contenders, the multi-tensor operators and Triton's launches are
replaced by nothing. What is left is Python and the operators on scalars, and its figure is the least of many rounds.
"""

import gc
import importlib.util
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import updaters
from updaters._weights.masters import masters, scratch

from .contenders import CLIP, adamw, import_baseline
from .fresh import in_fresh_process
from .tables import table

RECIPE = "fused recipe"
# The smallest tensor whose state is stored in 8 bits.
_ELEMENTS = 4096
_EXPERTS = 8
_IN_A_ROW = 5
_BULK_OPERATORS = ("_fused_adamw_", "_foreach_add_", "_foreach_sub_", "_foreach_mul_", "_foreach_copy_")


@dataclass(frozen=True)
class Setup:
    """One contender. Without `cls` it is the fused recipe: `clip_grad_norm_`, a fused step and `zero_grad`."""

    cls: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    tensors: int = 300
    elements: int = _ELEMENTS
    optimizers: int = 1
    experts: bool = False
    """Whether only a random quarter of the layers gets gradients in each update."""
    scaler: bool = False
    baseline: Path | None = None


class Run:
    """A contender with its own parameters. Their gradients stay alive here, so that freeing them costs nothing."""

    def __init__(self, setup: Setup) -> None:
        model = nn.ParameterList(torch.ones(setup.elements, dtype=setup.dtype) for _ in range(setup.tensors))
        self._pairs = [(weight, torch.ones_like(weight)) for weight in model]
        self._experts, self._chance = setup.experts, random.Random(0)
        weights = list(model)
        optimizers = [adamw(weights[at :: setup.optimizers], not setup.cls) for at in range(setup.optimizers)]
        if setup.cls is None:
            self._update = partial(_recipe, weights, optimizers, torch.amp.GradScaler("cpu", enabled=setup.scaler))
        else:
            library = import_baseline(setup.baseline) if setup.baseline else updaters
            updater = getattr(library, setup.cls)(model, optimizers, clip_value=CLIP, **setup.fields)
            self._update = updater.apply
            # The released version has no `step_names`. Asking also checks the kernels, before they are replaced.
            if "plain" in repr(updater):
                raise RuntimeError(f"{updater} has no fused step, so its time would not be the host's.")

    def seconds(self) -> float:
        """The thread's time for one update, less that of handing out the gradients."""
        chosen = self._chance.sample(range(_EXPERTS), _EXPERTS // 4) if self._experts else range(_EXPERTS)
        pairs, spent = [pair for at, pair in enumerate(self._pairs) if at % _EXPERTS in chosen], []

        def backward(*_: object, **__: object) -> None:
            start = time.thread_time()
            for weight, grad in pairs:
                weight.grad = grad
            spent.append(time.thread_time() - start)

        loss = torch.ones((), requires_grad=True)
        with patch.object(torch.autograd, "backward", backward):
            start = time.thread_time()
            self._update(loss)
            return time.thread_time() - start - spent.pop()


def _recipe(weights: list[Tensor], optimizers: list[torch.optim.AdamW], scaler: Any, loss: Tensor) -> None:
    scaler.scale(loss).backward()
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(weights, CLIP, foreach=True)
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()


@contextmanager
def without_bulk_work() -> Iterator[None]:
    norms = list(torch.ones(100_000, dtype=torch.float64).unbind())

    def nothing(*_: object, **__: object) -> None:
        pass

    def merged(*_: object, **__: object) -> None:
        """Its operators work on a whole bucket. The host's part is to call them, so here they get one element."""
        real_merged(half, master, out=master)

    real_merged, half, master = masters.merged, torch.ones(1, dtype=torch.bfloat16), torch.ones(1)
    with ExitStack() as patches:
        patches.enter_context(patch.object(masters, "merged", merged))
        patches.enter_context(patch.object(scratch, "_CPU_BUCKET", scratch._GPU_BUCKET))  # As many calls as on a GPU.
        for name in (*_BULK_OPERATORS, "_amp_foreach_non_finite_check_and_unscale_"):
            patches.enter_context(patch.object(torch, name, nothing))
        patches.enter_context(patch.object(torch, "_foreach_norm", lambda tensors, *_, **__: norms[: len(tensors)]))
        if importlib.util.find_spec("triton"):
            from triton.runtime.interpreter import InterpretedFunction

            def launch(kernel: Any, *args: Any, **_: object) -> None:
                if kernel.fn.__name__ == "finish_norms":  # Or whatever was in that memory might skip the update.
                    args[-1].fill_(1.0)

            patches.enter_context(patch.object(InterpretedFunction, "__getitem__", lambda x, _: partial(launch, x)))
        yield


def least_times(setups: dict[str, Setup], rounds: int, stubbed: bool = True) -> dict[str, float]:
    """Microseconds. In each round, every contender makes a few updates."""
    torch.set_num_threads(1)  # Another thread's share of the work would not be on this one's clock.
    runs = {name: Run(setup) for name, setup in setups.items()}
    with without_bulk_work() if stubbed else ExitStack():
        gc.collect()
        gc.freeze()
        times = [[min(run.seconds() for _ in range(_IN_A_ROW)) for run in runs.values()] for _ in range(rounds)]
        gc.unfreeze()
    return {name: 1e6 * min(each) for name, each in zip(runs, zip(*times, strict=True), strict=True)}


def _race(args: Namespace, title: str, setups: dict[str, Setup], rival: Callable[[str], str], **options: bool) -> None:
    """Print a table. `rival` gives, for each contender, the one that its time is divided by."""
    released = {
        f"{name} (baseline)": replace(setup, baseline=args.baseline_path)
        for name, setup in setups.items()
        if setup.cls and args.baseline_path
    }
    measure = partial(least_times, setups | released, args.rounds * 4, **options)
    times = in_fresh_process(measure, TRITON_INTERPRET="1")  # Triton reads this variable when it is imported.
    rows = [[name, f"{time:.0f}", f"{time / times[rival(name)]:.2f}", rival(name)] for name, time in times.items()]
    table(title, ["", "µs", "ratio", "to"], rows)


def host_time(args: Namespace) -> None:
    cuda = partial(Setup, "UpdaterCuda")
    setups = {RECIPE: Setup(), "UpdaterCuda": cuda(), "bfloat16 weights": cuda(dtype=torch.bfloat16)}
    if importlib.util.find_spec("triton"):
        setups["Triton kernels"] = cuda({"fuse": "kernels"})
        setups["Triton kernels, 8-bit state"] = cuda({"state_bits": 8})
        setups["Triton kernels, 8-bit state, bfloat16 weights"] = cuda({"state_bits": 8}, torch.bfloat16)
    scaled = f"{RECIPE} with GradScaler"
    setups |= {scaled: Setup(scaler=True), "UpdaterCudaWithScaler": Setup("UpdaterCudaWithScaler")}
    _race(args, "The host's time for 300 tensors.", setups, lambda name: scaled if "Scaler" in name else RECIPE)

    turns = {name: replace(setup, experts=True) for name, setup in setups.items() if "Scaler" not in name}
    _race(args, "The host's time where a random quarter of 300 tensors has gradients.", turns, lambda _: RECIPE)

    tiny = {RECIPE: Setup(elements=16), "Updater": Setup("Updater", elements=16)}
    _race(args, "The update of 300 tensors of 16 elements, nothing left out.", tiny, lambda _: RECIPE, stubbed=False)


def host_scaling(args: Namespace) -> None:
    cuda = partial(Setup, "UpdaterCuda", elements=16)
    for unit, setups in (
        ("tensors", {f"{count} tensors": cuda(tensors=count) for count in (300, 3000)}),
        ("optimizers", {f"{count} optimizers": cuda(tensors=10 * count, optimizers=count) for count in (30, 300)}),
    ):
        few = next(iter(setups))
        rival = partial(lambda few, name: f"{few} (baseline)" if "baseline" in name else few, few)
        _race(args, f"The host's time for UpdaterCuda with ten times the {unit}.", setups, rival)


PARTS = host_time, host_scaling
