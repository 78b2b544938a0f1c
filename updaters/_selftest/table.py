"""The report, in Markdown."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

import torch

from . import speed
from .cases import Case
from .machine import Machine
from .speed import Speed

RIGHT, WRONG, CANNOT_RUN = "right", "WRONG", "cannot run"
_COLUMNS = ("precision", "step", "result", "error", "host reads", "recipe's reads", "ms", "recipe's ms")
_WIDTHS = [max(len(name), 10) for name in _COLUMNS]


@dataclass
class Row:
    case: Case
    verdict: str = RIGHT
    reason: str = ""
    error: float | None = None
    ours: Speed | None = None
    recipe: Speed | None = None


def heading(machine: Machine) -> str:
    versions = [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    for package in ("triton", "updaters"):
        with suppress(metadata.PackageNotFoundError):
            versions.insert(0, f"{package} {metadata.version(package)}")
    lines = [
        f"- Versions: {', '.join(versions)}, on {platform.system()}",
        f"- Device: {machine.describe()}",
        f"- Ranks: {machine.ranks}",
        "",
        _cells(*_COLUMNS),
        _cells(*("-" * width for width in _WIDTHS)),
    ]
    return "\n".join(lines)


def line(row: Row) -> str:
    speeds = (row.ours, row.recipe)
    return _cells(
        row.case.precision.name,
        row.case.step,
        row.verdict,
        "-" if row.error is None else f"{row.error:.0e}",
        *("-" if each is None or each.host_reads is None else str(each.host_reads) for each in speeds),
        *("-" if each is None else f"{each.seconds * 1e3:.2f}" for each in speeds),
    )


def notes(rows: list[Row], machine: Machine) -> str:
    """Each step's reasons, with the precisions that they hold for, and then the verdict."""
    reasons: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        if row.reason:
            key = row.case.step, row.verdict, " ".join(row.reason.split())
            reasons.setdefault(key, []).append(row.case.precision.name)
    bullets = [f"- {step} ({', '.join(names)}), {verdict}: {why}" for (step, verdict, why), names in reasons.items()]
    legend = (
        "The error is that of the weights against a float64 loop. Reads and times are for one backward pass and "
        f"update of {speed.parameter_count(machine):,} parameters, with AdamW and a norm clip. The recipe is torch's "
        f"own, {'unfused' if machine.device.type == 'xla' else 'fused'}, on float32 weights."
    )
    right, wrong, absent = (sum(row.verdict == each for row in rows) for each in (RIGHT, WRONG, CANNOT_RUN))
    verdict = f"**{'FAILED' if wrong else 'Passed'}**: {right} right, {wrong} wrong, {absent} cannot run."
    return "\n" + "\n\n".join(filter(None, ("\n".join(bullets), legend, verdict)))


def _cells(*texts: str) -> str:
    return f"| {' | '.join(text.ljust(width) for text, width in zip(texts, _WIDTHS, strict=True))} |"
