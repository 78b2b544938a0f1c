"""Making the short run with an updater, and comparing it with the float64 loop."""

import io
import math

import torch
from torch import Tensor, nn

from .. import Updater
from . import problem
from .cases import Case
from .machine import Machine
from .problem import MakeOptimizer, Model, Trace

NORM_TOLERANCE = 1e-4
# As a share of how far a tensor's weights moved.
WEIGHT_TOLERANCE, WEIGHT_TOLERANCE_8_BIT = 1e-4, 3e-2


class WrongResult(Exception):
    """The updater's run is not the float64 loop's."""


def weight_error(case: Case, machine: Machine) -> float:
    """The largest error of the weights over all optimizers, if that and all else is right."""
    # All runs come first: a rank that raised between two would leave the others alone in an all-reduce.
    runs = {name: _run(case, machine, make_optimizer) for name, make_optimizer in problem.OPTIMIZERS.items()}
    tolerance = WEIGHT_TOLERANCE_8_BIT if case.step == "8-bit" else WEIGHT_TOLERANCE
    errors = []
    for name, got in runs.items():
        expected = problem.float64_loop(problem.OPTIMIZERS[name], machine.ranks, case.precision.scales)
        _compare_windows(name, got, expected)
        for key, initial in Model().state_dict().items():
            errors.append(_error(got.weights[key], expected.weights[key], initial))
            if not errors[-1] <= tolerance:
                raise WrongResult(f"With {name}, the error of {key} is {errors[-1]:.1e}, above {tolerance:.0e}.")
    return max(errors)


def _run(case: Case, machine: Machine, make_optimizer: MakeOptimizer) -> Trace:
    trace, resume_at = Trace(), len(problem.BEFORE_RESUME)
    model, wrapped, updater = _build(case, machine, make_optimizer)
    for index in range(resume_at):
        _run_window(case, machine, wrapped, updater, index, trace)

    file = io.BytesIO()
    torch.save({"model": _weights(model), **updater.state_dict()}, file)
    file.seek(0)
    checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    model, wrapped, updater = _build(case, machine, make_optimizer)
    model.load_state_dict(checkpoint["model"])
    updater.load_state_dict(checkpoint)

    for index in range(resume_at, len(problem.WINDOWS)):
        _run_window(case, machine, wrapped, updater, index, trace)
    updater.flush()
    trace.weights = _weights(model)
    return trace


def _build(case: Case, machine: Machine, make_optimizer: MakeOptimizer) -> tuple[Model, nn.Module, Updater]:
    model = Model().to(machine.device, case.precision.weights)
    wrapped, optimizer = machine.wrap(model), make_optimizer(model.parameters())
    scaler = {"init_scale": problem.INIT_SCALE, "growth_interval": problem.GROWTH_INTERVAL}
    updater = case.updater(
        wrapped,
        optimizer,
        clip_value=problem.CLIP,
        accum_steps=problem.ACCUM_STEPS,
        scheduler=problem.make_scheduler(optimizer),
        scaler_kwargs=scaler if case.precision.scales else None,
    )
    return model, wrapped, updater


def _run_window(case: Case, machine: Machine, model: nn.Module, updater: Updater, index: int, trace: Trace) -> None:
    for inputs, slopes in problem.micro_batches(index, machine.rank):
        with updater.autocast():
            outputs = model(inputs.to(machine.device, case.precision.weights))
        if outputs.dtype is not case.precision.forward:
            raise WrongResult(f"The forward pass ran in {outputs.dtype}.")
        result = updater.apply((outputs.float() * slopes.to(machine.device)).sum())
    update = updater.flush() if problem.WINDOWS[index].length < problem.ACCUM_STEPS else result
    if update is None or update.grad_norm is None:
        raise WrongResult(f"Window {index} did not end with an update.")
    trace.skipped.append(bool(update.skipped))
    trace.norms.append(update.grad_norm.item())
    trace.scales.append(update.loss_scale.item())


def _weights(model: Model) -> dict[str, Tensor]:
    return {key: value.cpu() for key, value in model.state_dict().items()}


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
