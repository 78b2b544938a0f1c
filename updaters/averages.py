"""What a moving average of the weights is to be like."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from ._base.checks import builtin, check_number, is_number

if TYPE_CHECKING:
    Decay = float | Callable[[int], float] | None
else:
    Decay = Any  # Hydra reads a dataclass's annotations, and refuses such a union.


@dataclass(frozen=True)
class Average:
    """After real update `n`, counted from 1, `average = d * average + (1 - d) * weight`.

    >>> Average(0.999).decay_at(5)
    0.999
    >>> round(Average(sigma_rel=0.05).decay_at(100), 4)
    0.8347
    """

    decay: Decay = None
    """`d`, as a number or as a function of `n`."""
    _: KW_ONLY
    sigma_rel: float | None = None
    """In place of `decay`, the relative width of the power function of Karras et al. (arXiv 2312.02696)."""

    def __post_init__(self) -> None:
        if (self.decay is None) == (self.sigma_rel is None):
            raise ValueError("Average takes one of decay and sigma_rel, as in Average(0.999), Average(sigma_rel=0.05).")
        if self.sigma_rel is not None:
            check_number("sigma_rel", self.sigma_rel, below=0.3)
        elif not callable(self.decay):
            self.decay_at(1)

    def decay_at(self, n: int) -> float:
        if self.sigma_rel is not None:
            return (1 - 1 / n) ** (_exponent(self.sigma_rel) + 1)
        decay = self.decay(n) if callable(self.decay) else self.decay
        if not is_number(decay) or not 0 <= decay <= 1:  # type: ignore[operator]
            error = ValueError if is_number(decay) else TypeError
            raise error(f"The decay of an Average is {decay!r} at update {n}. It has to be a number from 0 to 1.")
        return builtin(decay)


def describe(average: Average) -> str:
    """As a checkpoint records it. A function cannot be compared with that of another process."""
    if average.sigma_rel is not None:
        return f"sigma_rel={float(average.sigma_rel)}"
    return "decay=<function>" if callable(average.decay) else f"decay={float(average.decay_at(1))}"


@cache
def _exponent(sigma_rel: float) -> float:
    """The `g` for which `sigma_rel**2 == (g + 1) / ((g + 2)**2 * (g + 3))`, on the side where that falls with `g`."""
    low, high = -0.38, 1 / sigma_rel
    for _ in range(100):
        g = (low + high) / 2
        low, high = (g, high) if (g + 1) / ((g + 2) ** 2 * (g + 3)) > sigma_rel**2 else (low, g)
    return float(g)
