"""Argument checks whose messages name the argument, the value and the fix."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def builtin(value: Any) -> Any:
    """A NumPy number as Python's own, which `torch.load(weights_only=True)` accepts. Anything else as it is."""
    return (int(value) if isinstance(value, Integral) else float(value)) if is_number(value) else value


def check_number(name: str, value: Any, above: float = 0, below: float | None = math.inf, also: str = "") -> None:
    """Require `above < value < below`. With `below=None`, infinity is allowed too. `also` ends the advice."""
    upper = "" if below in (None, math.inf) else f" and below {below}"
    kind = "a finite number" if below == math.inf else "a number"
    if not is_number(value):
        raise TypeError(f"{name}={value!r} is not a number. Pass {kind} above {above}{upper}{also}.")
    if not (value > above and (below is None or value < below)):
        raise ValueError(f"{name}={value!r} is out of range. Pass {kind} above {above}{upper}{also}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not an integer. Pass an integer of {least} or more.")
    if value < least:
        raise ValueError(f"{name}={value!r} is too small. Pass an integer of {least} or more.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is not a bool. Pass True or False.")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name}={brief(value)} is not callable. Pass a function, not its result.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name}={value!r} is unknown. Pass one of {', '.join(map(repr, choices))}.")


def brief(value: object) -> str:
    """The repr if it is one short line, else the name of the type."""
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"<{type(value).__name__}>"


def as_tuple(value: T | Sequence[T] | None) -> tuple[T, ...]:
    """For fields that take nothing, one thing or a sequence of them."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)  # type: ignore[return-value]


def some_of(names: list[str], most: int) -> str:
    """The first few names for a message, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
