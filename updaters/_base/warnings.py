"""Warnings that point at the user's own line."""

import sys
import warnings
from types import FrameType


class UpdaterWarning(UserWarning):
    """The class of every warning that this package gives."""


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("updaters", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UpdaterWarning, stacklevel=level)


class Warner:
    """Gives each kind of warning once. The parts of one updater share it."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def once(self, kind: str, message: str) -> None:
        if kind not in self.given:
            self.given.add(kind)
            warn(message)
