"""Imports point down the table in docs/architecture.md and form no circle, and one folder knows the devices."""

import ast
import re
from graphlib import TopologicalSorter

from programs import ROOT

PACKAGE = ROOT / "updaters"
FILES = [file for file in PACKAGE.rglob("*.py") if file != PACKAGE / "__init__.py"]


def imported_files(file):
    """Those of the package, also where the import is inside a function."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            paths = [module, *(module / alias.name for alias in node.names)]
            yield from (path.with_suffix(".py") for path in paths if path.with_suffix(".py") in FILES)


def test_each_part_imports_only_from_the_rows_below_it():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## The folders")[1].split("##")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    rows = {PACKAGE / name: row for row, cell in enumerate(cells) for name in re.findall(r"`(.+?)`", cell)}

    def part_of(file):
        return next(path for path in (file, *file.parents) if path in rows)

    pairs = {(part_of(file), part_of(other)) for file in FILES for other in imported_files(file)}
    upward = [(own.name, other.name) for own, other in pairs if own != other and rows[other] <= rows[own]]
    assert (upward, len(pairs) > 50) == ([], True)


def test_no_import_runs_in_a_circle():
    order = TopologicalSorter({file: list(imported_files(file)) for file in FILES}).static_order()
    assert set(order) == set(FILES)


def test_the_shared_path_never_asks_which_device_it_is_on():
    choosing = ("_devices", "_kernels", "_selftest", "devices.py", "factory.py")
    shared = [file for file in FILES if file.relative_to(PACKAGE).parts[0] not in choosing]
    asking = [
        file.name for file in shared if re.search(r"""["'](xla|cuda|mps)["']|is_cuda|torch\.cuda""", file.read_text())
    ]
    assert asking == []
