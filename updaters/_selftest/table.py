"""The report, in Markdown."""

import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

import torch

from .cases import Case
from .machine import Machine
from .speed import Speed, sizes

RIGHT, WRONG, CANNOT_RUN = "right", "WRONG", "cannot run"
# The columns, with their widths.
_WHOLE = {"precision": 10, "step": 7, "result": 10, "error": 5, "Muon": 5}
_WHOLE |= {"host reads": 10, "host ms": 15, "device ms": 15}
_SHARDED = {"precision": 10, "step": 7, "shard_state with": 16, "result": 10, "AdamW": 5, "Muon": 5, "state": 5}


@dataclass
class Row:
    case: Case
    verdict: str = RIGHT
    reason: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    """By the optimizer's name."""
    share: float | None = None
    ours: Speed | tuple[None, ...] = (None, None, None)
    recipe: Speed | tuple[None, ...] = (None, None, None)


def heading(machine: Machine) -> str:
    versions = [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    for package in ("triton", "updaters"):
        with suppress(metadata.PackageNotFoundError):
            versions.insert(0, f"{package} {metadata.version(package)}")
    lines = [
        f"- Versions: {', '.join(versions)}, on {platform.system()}",
        f"- Device: {machine.describe()}",
        f"- Ranks: {machine.ranks}",
    ]
    return "\n".join(lines)


def header(case: Case) -> str:
    """That of the table in which this case has its row."""
    columns = _SHARDED if case.sharded_with else _WHOLE
    return f"\n{_cells(columns, *columns)}\n{_cells(columns, *('-' * width for width in columns.values()))}"


def line(row: Row) -> str:
    case = row.case
    if case.sharded_with:
        errors = (_figure(row.errors.get(name), ".0e") for name in ("AdamW", "Muon"))
        share = _figure(row.share, ".0%")
        return _cells(_SHARDED, case.precision.name, case.step, case.sharded_with, row.verdict, *errors, share)
    pairs = zip(row.ours, row.recipe, ("d", ".2f", ".2f"), strict=True)
    figures = ("-" if None in (ours, recipe) else f"{ours:{form}} / {recipe:{form}}" for ours, recipe, form in pairs)
    error = _figure(max((each for name, each in row.errors.items() if name != "Muon"), default=None), ".0e")
    muon = _figure(row.errors.get("Muon"), ".0e")
    return _cells(_WHOLE, case.precision.name, case.step, row.verdict, error, muon, *figures)


def notes(rows: list[Row], machine: Machine) -> str:
    """Each step's reasons, with the precisions that they hold for, and then the verdict."""
    reasons: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        if row.reason:
            key = _label(row.case), row.verdict, " ".join(row.reason.split())
            reasons.setdefault(key, []).append(row.case.precision.name)
    bullets = [f"- {step} ({', '.join(names)}), {verdict}: {why}" for (step, verdict, why), names in reasons.items()]
    count, length = sizes(machine)
    legend = (
        "The error is that of the weights against a float64 loop, with AdamW and SGD. Muon has a column of its own. "
        "Reads and times are for one update of "
        f"{count * length:,} parameters in {count} tensors, with AdamW and a norm clip. Each pair is the updater / "
        f"torch's {'unfused' if machine.device.type == 'xla' else 'fused'} recipe on float32 weights."
    )
    if any(row.case.sharded_with for row in rows):
        legend += " With shard_state, each optimizer has its own error, and state is the most that one rank holds."
        if machine.shared_folder is None:
            legend += " Those runs were not saved and resumed, since the ranks share no temporary folder (TMPDIR)."
    right, wrong, absent = (sum(row.verdict == each for row in rows) for each in (RIGHT, WRONG, CANNOT_RUN))
    verdict = f"**{'FAILED' if wrong else 'Passed'}**: {right} right, {wrong} wrong, {absent} cannot run."
    return "\n" + "\n\n".join(filter(None, ("\n".join(bullets), legend, verdict)))


def stop(case: Case, rank: int, reason: str) -> str:
    """In place of the notes, from a rank that the others do not answer."""
    bullet = f"- {_label(case)} ({case.precision.name}), {WRONG}: Rank {rank}: {' '.join(reason.split())}"
    return f"\n{bullet}\n\n**FAILED**: the other ranks did not finish this case, so the check stops here."


def _label(case: Case) -> str:
    return f"{case.step}, shard_state with {case.sharded_with}" if case.sharded_with else case.step


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _cells(columns: dict[str, int], *texts: str) -> str:
    return f"| {' | '.join(text.ljust(width) for text, width in zip(texts, columns.values(), strict=True))} |"
