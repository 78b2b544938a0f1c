"""The report, in Markdown."""

import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

import torch

from .cases import Case
from .machine import Machine
from .speed import Speed, sizes

RIGHT, WRONG, CANNOT_RUN = "right", "WRONG", "cannot run"
_COLUMNS = ("precision", "step", "result", "error", "host reads", "host ms", "device ms")
_WIDTHS = (10, 7, 10, 5, 10, 15, 15)


@dataclass
class Row:
    case: Case
    verdict: str = RIGHT
    reason: str = ""
    error: float | None = None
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
        "",
        _cells(*_COLUMNS),
        _cells(*("-" * width for width in _WIDTHS)),
    ]
    return "\n".join(lines)


def line(row: Row) -> str:
    pairs = zip(row.ours, row.recipe, ("d", ".2f", ".2f"), strict=True)
    figures = ("-" if None in (ours, recipe) else f"{ours:{form}} / {recipe:{form}}" for ours, recipe, form in pairs)
    error = "-" if row.error is None else f"{row.error:.0e}"
    return _cells(row.case.precision.name, row.case.step, row.verdict, error, *figures)


def notes(rows: list[Row], machine: Machine) -> str:
    """Each step's reasons, with the precisions that they hold for, and then the verdict."""
    reasons: dict[tuple[str, str, str], list[str]] = {}
    for row in rows:
        if row.reason:
            key = row.case.step, row.verdict, " ".join(row.reason.split())
            reasons.setdefault(key, []).append(row.case.precision.name)
    bullets = [f"- {step} ({', '.join(names)}), {verdict}: {why}" for (step, verdict, why), names in reasons.items()]
    count, length = sizes(machine)
    legend = (
        "The error is that of the weights against a float64 loop. Reads and times are for one update of "
        f"{count * length:,} parameters in {count} tensors, with AdamW and a norm clip. Each pair is the updater / "
        f"torch's {'unfused' if machine.device.type == 'xla' else 'fused'} recipe on float32 weights."
    )
    right, wrong, absent = (sum(row.verdict == each for row in rows) for each in (RIGHT, WRONG, CANNOT_RUN))
    verdict = f"**{'FAILED' if wrong else 'Passed'}**: {right} right, {wrong} wrong, {absent} cannot run."
    return "\n" + "\n\n".join(filter(None, ("\n".join(bullets), legend, verdict)))


def _cells(*texts: str) -> str:
    return f"| {' | '.join(text.ljust(width) for text, width in zip(texts, _WIDTHS, strict=True))} |"
