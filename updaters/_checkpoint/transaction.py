"""A load takes all of a checkpoint or none of it: every part checks its key of the tree before any commits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._base.parts import Commit, Load, Part
from .._base.warnings import warn

VERSION = 4

Together = Callable[[Callable[[], Any]], Any]
"""Calls a function, and raises on all ranks if it has raised on any."""


class Damaged(ValueError):
    """A checkpoint's files are not as they were written."""


def check_version(version: object) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(f"its format version is {version!r}, which this release predates; upgrade updaters")


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, ValueError) else repr(error)
        # What follows a semicolon is a fix of its own.
        fix = "" if "; " in reason else " Build the run as it was when it was saved, and make changes after loading."
        raise ValueError(
            f"{subject} does not fit this updater: {reason.rstrip('.')}. Nothing was loaded.{fix}"
        ) from error


def load_parts(
    parts: Mapping[str, Part],
    load: Load,
    strict: bool,
    subject: str,
    halfway: Callable[[bool], None],
    together: Together = lambda work: work(),
) -> None:
    """`halfway` gets True before the commits, in which only reading can still fail, and False after them."""

    def check() -> list[Commit]:
        commits = []
        with refusing(subject):
            for key, part in parts.items():
                commits.append(part.check(load.tree[key] if load.complete else load.tree.get(key), load))
                if strict and load.mismatches:
                    raise ValueError(f"{load.mismatches[0]}; strict=False loads what both have")
        return commits

    def commit() -> None:
        try:
            for each in commits:
                each()
        except Exception as error:
            raise RuntimeError(
                f"{subject} was loaded only in part: {str(error).rstrip('.')}. The updater will not train until a load "
                "succeeds. Try again, or load an earlier checkpoint."
            ) from error

    with load.undo:
        commits = together(check)
        load.undo.pop_all()
    halfway(True)
    together(commit)
    halfway(False)
    if load.mismatches:
        warn(f"The state was loaded in part: {'; '.join(load.mismatches)}. The rest stays as it was built.")
    if load.spoiled:
        warn(
            f"The loaded {load.spoiled}, so what depends on it will stop training or turn NaN. Load an earlier "
            "checkpoint, or reset that value."
        )
