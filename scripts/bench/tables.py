"""Markdown tables."""

from collections.abc import Iterable


def table(title: str, header: Iterable[object], rows: Iterable[Iterable[object]]) -> None:
    lines = [list(header), *map(list, rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)
