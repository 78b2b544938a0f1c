"""Which tests each stage of `make test` runs, and in what order."""

import inspect
import re
from collections import Counter
from itertools import groupby

KIND_FIXTURES = {"kind", "scaled_kind"}
# The workers take a file at a time. Starting with these, the longest first, they finish together.
LONGEST_FILES = [
    "examples/test_train.py",
    "xla/test_devices.py",
    "selftest/test_check.py",
    "kernels/test_triton.py",
    "examples/test_benchmark.py",
    "recipes/test_self_healing.py",
    "test_install.py",
    "recipes/test_pretrain_gpt.py",
    "gradients/test_property.py",
    "step/test_kernels.py",
    "ranks/",
    "xla/",
    "checkpoint/",
]


def longest_first(items):
    def place(item):
        found = (at for at, name in enumerate(LONGEST_FILES) if item.nodeid.startswith(f"tests/{name}"))
        return next(found, len(LONGEST_FILES))

    return sorted(items, key=place)


def has_nothing_for_xla(path):
    """Whether a file can be left without importing it."""
    return path.match("test_*.py") and path.parent.name != "xla" and not re.search(r"kind[,)]", path.read_text())


def for_xla(items):
    """The tests of tests/xla, and those that take a kind."""
    return [item for item in items if item.path.parent.name == "xla" or KIND_FIXTURES & set(item.fixturenames)]


def with_the_scaler_in_turns(items):
    """Each case of a test that takes `kind` stays on one class for each device, and the scaler takes turns.

    The first case has `Updater`, `UpdaterCudaWithScaler` and `UpdaterXlaWithScaler`, the second the other three,
    and so on. On a real GPU every case has both classes.
    """
    kept = []
    for cases in _by_function(items):
        if _needs_every_class(cases[0]):
            kept += cases
            continue
        turns = Counter()
        for case in cases:
            kind = case.callspec.params["kind"]
            turns[kind] += 1
            if kind.device == "cuda" or (turns[kind] % 2 == 1) == (kind.scales == kind.defers):
                kept.append(case)
    return kept


def _needs_every_class(item):
    """That is so for a test whose code mentions the scale, for one about XLA itself, and for one that says so."""
    if "kind" not in item.fixturenames or item.path.parent.name == "xla" or item.get_closest_marker("every_class"):
        return True
    return "scale" in inspect.getsource(item.function)


def for_the_oldest_torch(items):
    """The tests that depend on torch's version, each with every value of its parameters but not every combination."""
    items = [item for item in items if not item.get_closest_marker("any_torch")]
    return [item for cases in _by_function(items) for item in _with_every_value(cases)]


def _by_function(items):
    return [list(cases) for _, cases in groupby(items, lambda item: (item.parent, item.originalname))]


def _values(item):
    """What a case takes from each of its test's lists. A row for several names is one value."""
    params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    rows = [mark.args[0] for mark in item.iter_markers("parametrize")]
    rows = [row.replace(",", " ").split() if isinstance(row, str) else row for row in rows]
    rows += [[name] for name in params if not any(name in row for row in rows)]
    return [tuple((name, id(params[name])) for name in row) for row in rows]


def _with_every_value(cases):
    """Takes the case with the most new values until none is new. Among equals, the rarest values win."""
    values, uses, chosen = {case: _values(case) for case in cases}, Counter(), set()

    def merit(case):
        counts = [uses[value] for value in values[case]]
        return counts.count(0), -sum(counts)

    while merit(best := max(cases, key=merit))[0] or not chosen:
        chosen.add(best)
        uses.update(values[best])
    return [case for case in cases if case in chosen]
