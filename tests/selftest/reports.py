"""Reading the self-test's table."""

PRECISIONS = ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
STEPS = ("plain", "torch", "kernels", "8-bit")


def rows(output):
    """The cells of each row by their column's name, under the row's precision and step."""
    names, _, *lines = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in output.splitlines() if line.startswith("|")
    )
    assert len(lines) == len({tuple(cells[:2]) for cells in lines})
    return {tuple(cells[:2]): dict(zip(names, cells, strict=True)) for cells in lines}


def pair(cell):
    """The updater's figure and the recipe's."""
    ours, recipe = map(float, cell.split(" / "))
    return ours, recipe


def cases_that_are(result, output):
    return {case for case, row in rows(output).items() if row["result"] == result}


def every(precisions=PRECISIONS, steps=STEPS):
    return {(precision, step) for precision in precisions for step in steps}
