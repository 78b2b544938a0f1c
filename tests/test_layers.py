"""Imports point down the table in docs/architecture.md, so they form no circle between its rows."""

import ast
import re

from programs import ROOT

PACKAGE = ROOT / "updaters"


def imported_parts(file):
    """The top-level modules and folders of the package that a file imports from."""
    depth = len(file.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            module = ".".join(filter(None, ["updaters" if node.level else "", node.module]))
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, part in (name.split(".")[:2] for name in names if "." in name):
            if package == "updaters" and ((PACKAGE / part).is_dir() or (PACKAGE / f"{part}.py").exists()):
                yield part


def test_each_part_imports_only_from_the_rows_below_it():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## The folders")[1].split("##")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    upward = [
        (str(file.relative_to(PACKAGE)), part)
        for file in PACKAGE.rglob("*.py")
        if (own := file.relative_to(PACKAGE).parts[0].removesuffix(".py")) not in ("__init__", "__main__")
        for part in imported_parts(file)
        if part != own and rows[part] <= rows[own]
    ]
    assert (upward, len(rows) > 20) == ([], True)
