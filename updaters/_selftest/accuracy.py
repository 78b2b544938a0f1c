"""Comparing an updater's run with the float64 loop."""

import math

from torch import Tensor

from . import problem
from .cases import Case
from .problem import Model, Trace
from .run import WrongResult

NORM_TOLERANCE = 1e-4
# As a share of how far a tensor's weights moved. Muon orthogonalises in bfloat16, in the float64 loop too.
WEIGHT_TOLERANCE, WEIGHT_TOLERANCE_8_BIT, WEIGHT_TOLERANCE_MUON = 1e-4, 3e-2, 6e-2


def weight_error(case: Case, ranks: int, name: str, got: Trace) -> float:
    """The largest error of the weights in the run with the optimizer `name`, if that and all else is right."""
    expected = problem.float64_loop(name, ranks, case.precision.scales)
    _compare_windows(name, got, expected)
    usual, errors = WEIGHT_TOLERANCE_8_BIT if case.step == "8-bit" else WEIGHT_TOLERANCE, []
    for key, initial in Model(ranks).state_dict().items():
        tolerance = WEIGHT_TOLERANCE_MUON if name == "Muon" and initial.dim() == 2 else usual
        errors.append(_error(got.weights[key], expected.weights[key], initial))
        if not errors[-1] <= tolerance:
            raise WrongResult(f"With {name}, the error of {key} is {errors[-1]:.1e}, above {tolerance:.0e}.")
    return max(errors)


def _compare_windows(name: str, got: Trace, expected: Trace) -> None:
    if got.skipped != expected.skipped:
        raise WrongResult(f"With {name}, the skipped flags were {got.skipped}, not {expected.skipped}.")
    if got.scales != expected.scales:
        raise WrongResult(f"With {name}, the loss scales were {got.scales}, not {expected.scales}.")
    for index, (norm, wanted) in enumerate(zip(got.norms, expected.norms, strict=True)):
        if not expected.skipped[index] and not math.isclose(norm, wanted, rel_tol=NORM_TOLERANCE):
            raise WrongResult(f"With {name}, the gradient norm of window {index} was {norm:.6g}, not {wanted:.6g}.")


def _error(got: Tensor, expected: Tensor, initial: Tensor) -> float:
    """How much farther `got` is from `expected` than the nearest value of its dtype, over the distance moved."""
    unavoidable = (expected.to(got.dtype).double() - expected).abs()
    excess = ((got.double() - expected).abs() - unavoidable).clamp(min=0)
    return (excess.norm() / (expected - initial).norm()).item()
