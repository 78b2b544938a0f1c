"""Making the short run with an updater. On several ranks, all of them make the same collectives in it."""

import io
import zlib
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import Updater
from . import problem
from .cases import GROUP, Case
from .machine import Machine
from .problem import Model, Trace


class WrongResult(Exception):
    """The updater's run is not what it should be."""


@dataclass
class Run(Trace):
    """With `shard_state`, this rank also notes what it holds after each window."""

    checksums: list[dict[str, int]] = field(default_factory=list)
    """Of the bytes of each weight."""
    state_bytes: list[dict[str, int]] = field(default_factory=list)
    """For each weight, those of its optimizer state and its master."""


def make_run(case: Case, machine: Machine, optimizer_name: str) -> Run:
    run, trainer = Run(), _Trainer(case, machine, optimizer_name)
    for index in range(len(problem.WINDOWS)):
        if index == len(problem.BEFORE_RESUME):
            trainer = trainer.resumed()
        trainer.train(index, run)
        if case.sharded_with:
            run.checksums.append({name: _checksum(each) for name, each in trainer.weights().items()})
            run.state_bytes.append(trainer.state_bytes())
    trainer.updater.flush()
    run.weights = trainer.weights()
    return run


class _Trainer:
    def __init__(self, case: Case, machine: Machine, optimizer_name: str) -> None:
        self._case, self._machine, self._optimizer_name = case, machine, optimizer_name
        self._model = Model(machine.ranks).to(machine.device, case.precision.weights)
        self._wrapped = self._model if case.sharded_with == GROUP else machine.wrap(self._model)
        self._optimizers = problem.OPTIMIZERS[optimizer_name](list(self._model.parameters()))
        names = {each: name for name, each in self._model.named_parameters()}
        self._names = [names[tensor] for _, tensor in self._stepped()]
        scaler = {"init_scale": problem.INIT_SCALE, "growth_interval": problem.GROWTH_INTERVAL}
        scaler["backoff_on_bad_loss"] = True  # The window that overflows has an infinite loss too.
        self.updater: Updater = case.updater(
            self._wrapped,
            self._optimizers,
            clip_value=problem.CLIP,
            accum_steps=problem.ACCUM_STEPS,
            scheduler=problem.make_schedulers(self._optimizers),
            scaler_kwargs=scaler if case.precision.scales else None,
            process_group=dist.group.WORLD if case.sharded_with == GROUP else None,
            shard_state=bool(case.sharded_with),
        )

    def train(self, index: int, trace: Trace) -> None:
        """One window."""
        machine, precision, updater = self._machine, self._case.precision, self.updater
        for inputs, slopes in problem.micro_batches(index, machine.rank, machine.ranks):
            with updater.autocast():
                outputs = self._wrapped(inputs.to(machine.device, precision.weights))
            if outputs.dtype is not precision.forward:
                raise WrongResult(f"The forward pass ran in {outputs.dtype}.")
            result = updater.apply((outputs.float() * slopes.to(machine.device)).sum())
        update = updater.flush() if problem.WINDOWS[index].length < problem.ACCUM_STEPS else result
        if update is None or update.grad_norm is None:
            raise WrongResult(f"Window {index} did not end with an update.")
        trace.skipped.append(bool(update.skipped))
        trace.norms.append(update.grad_norm.item())
        trace.scales.append(update.loss_scale.item())

    def resumed(self) -> "_Trainer":
        """A new model and updater that go on from here. Sharded state can move only through a folder."""
        folder = self._machine.shared_folder
        if self._case.sharded_with and folder is None:
            return self
        new = _Trainer(self._case, self._machine, self._optimizer_name)
        if self._case.sharded_with and folder:
            self.updater.save(folder)
            new.updater.load(folder)
            return new
        file = io.BytesIO()
        torch.save({"model": self.weights(), **self.updater.state_dict()}, file)
        file.seek(0)
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        new._model.load_state_dict(checkpoint["model"])
        new.updater.load_state_dict(checkpoint)
        return new

    def weights(self) -> dict[str, Tensor]:
        return {key: value.cpu() for key, value in self._model.state_dict().items()}

    def state_bytes(self) -> dict[str, int]:
        """The optimizer's state is counted in torch's own tables, so that the updater is not asked about it."""
        masters = {id(each.param): each.stepped for each in self.updater._run.parameters.masters.storages}
        sizes = {}
        for name, (optimizer, tensor) in zip(self._names, self._stepped(), strict=True):
            held = [masters.get(id(tensor)), *optimizer.state.get(tensor, {}).values()]
            sizes[name] = sum(each.nbytes for each in held if isinstance(each, Tensor))
        return sizes

    def _stepped(self) -> list[tuple[Optimizer, nn.Parameter]]:
        return [(each, x) for each in self._optimizers for group in each.param_groups for x in group["params"]]


def _checksum(weight: Tensor) -> int:
    return zlib.crc32(bytes(weight.flatten().view(torch.uint8).tolist()))
