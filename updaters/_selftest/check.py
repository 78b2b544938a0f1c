"""Running every case on every rank, and printing the tables."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

import torch

from .. import UpdaterWarning
from .._kernels.loader import CANNOT_RUN
from . import speed, table
from .accuracy import weight_error
from .cases import Case, sharded_cases, whole_cases
from .machine import Machine
from .problem import Model
from .run import WrongResult, make_run
from .shards import largest_fraction
from .table import Row

_PATIENCE = timedelta(seconds=30)
"""How long a rank that has met a fault waits for the others to finish the stage."""


class CannotRun(Exception):
    """The device lacks this precision or this kind of step, which is no fault."""


def check(machine: Machine) -> bool:
    """Whether all that can run here is right. Rank 0 prints each row as soon as it is known."""

    def show(text: str) -> None:
        if machine.rank == 0:
            print(text, flush=True)

    show(table.heading(machine))
    rows: list[Row] = []
    for cases in filter(None, (whole_cases(), sharded_cases() if machine.ranks > 1 else [])):
        show(table.header(cases[0]))
        for case in cases:
            rows.append(_row(case, machine))
            show(table.line(rows[-1]))
    show(table.notes(rows, machine))
    return not any(row.verdict == table.WRONG for row in rows)


def _row(case: Case, machine: Machine) -> Row:
    """The ranks exchange their verdicts after each stage, so that all of them go on to the next, or none."""
    row = Row(case)
    with _stage(row, machine):
        _require_precision(case, machine)
        _require_step(case, machine)
    if row.verdict == table.RIGHT:
        with _stage(row, machine):
            runs = {name: make_run(case, machine, name) for name in case.optimizers(machine.device)}
    if row.verdict == table.RIGHT:
        with _stage(row, machine):
            if case.sharded_with:
                row.share = largest_fraction(runs, machine)
            row.errors = {name: weight_error(case, machine.ranks, name, run) for name, run in runs.items()}
    if row.verdict == table.RIGHT and not case.sharded_with:
        with _stage(row, machine):
            row.ours, row.recipe = speed.measure(case, machine)
    return row


@contextmanager
def _stage(row: Row, machine: Machine) -> Iterator[None]:
    """Writes into the row what went amiss on any rank. A healthy run gets no warning, so that counts too."""
    fault = obstacle = ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UpdaterWarning)
        try:
            yield
        except CannotRun as error:
            obstacle = str(error)
        except WrongResult as error:
            fault = str(error)
        except Exception as error:
            fault = f"It raised {type(error).__name__}: {error}"
    messages = [str(each.message) for each in caught if issubclass(each.category, UpdaterWarning)]
    obstacle = obstacle or next((each for each in messages if each.startswith(CANNOT_RUN)), "")
    warned = [f"It warned: {each}" for each in messages if not each.startswith(CANNOT_RUN)]
    try:
        answers = machine.gather((obstacle, warned[0] if warned else fault), _PATIENCE if fault else None)
    except torch.distributed.DistStoreError:
        if not fault:
            raise
        # The others wait in a collective that this rank has left. Once it is gone, torchrun ends them.
        print(table.stop(row.case, machine.rank, fault), flush=True)
        os._exit(1)  # To shut NCCL down in order would wait for them too.
    for verdict, texts in zip((table.CANNOT_RUN, table.WRONG), zip(*answers, strict=True), strict=True):
        if reasons := [(rank, text) for rank, text in enumerate(texts) if text]:
            rank, text = reasons[0]
            row.verdict, row.reason = verdict, f"Rank {rank}: {text}" if rank else text


def _require_precision(case: Case, machine: Machine) -> None:
    """Asks torch alone, so that a fault of the updater cannot pass for a limit of the device."""
    precision = case.precision
    try:
        weight = torch.ones(8, 8).to(machine.device, precision.weights).requires_grad_()
        with torch.autocast(machine.device.type, precision.forward, enabled=precision.forward != precision.weights):
            output = torch.nn.functional.linear(weight, weight)
        output.sum().backward()
        output.sum().item()
    except (RuntimeError, TypeError) as error:
        raise CannotRun(f"torch has no {precision.name} on this device: {error}") from error
    if output.dtype is not precision.forward:
        raise CannotRun(f"torch's autocast has no {precision.forward} on this device.")


def _require_step(case: Case, machine: Machine) -> None:
    try:
        names = _step_names(case, machine)
    except (ValueError, RuntimeError) as error:
        if case.step not in ("kernels", "8-bit"):
            raise
        # fuse="kernels" is refused whether they are absent or wrong. With 8-bit state, wrong ones get a warning.
        with suppress(ValueError, RuntimeError):
            _step_names(replace(case, step="8-bit"), machine)
        raise CannotRun(str(error)) from error
    if case.step == "torch" and names != ("torch",):
        raise CannotRun("The updater does not use torch's fused step on this device.")


def _step_names(case: Case, machine: Machine) -> tuple[str, ...]:
    model = Model().to(machine.device, case.precision.weights)
    return case.updater(model, [torch.optim.AdamW(model.parameters())]).step_names
