"""Reading the self-test's tables."""

PRECISIONS = ("fp32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true")
STEPS = ("plain", "torch", "kernels", "8-bit")


def rows(output):
    """The cells of each row by their column's name, under the row's precision, step and way to shard, if it has one."""
    found = {}
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if cells[0] == "precision":
            names = cells
        elif cells[0] in PRECISIONS:
            case = tuple(cells[: names.index("result")])
            assert case not in found
            found[case] = dict(zip(names, cells, strict=True))
    return found


def pair(cell):
    """The updater's figure and the recipe's."""
    ours, recipe = map(float, cell.split(" / "))
    return ours, recipe


def cases_that_are(result, output):
    return {case for case, row in rows(output).items() if row["result"] == result}


def every(precisions=PRECISIONS, steps=STEPS):
    return {(precision, step) for precision in precisions for step in steps}
