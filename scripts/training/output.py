"""The files of a run: its checkpoint, summary and plots. Each is replaced whole or not at all."""

import csv
import io
import os
import pickle
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from updaters import Updater

from .errors import UserError, blame
from .history import History
from .layers import plot_layers

CHECKPOINT, SUMMARY, PLOT, LAYERS = "last.pth.tar", "summary.csv", "training.png", "layers.png"


def choose_folder(output: Path | None, resume: Path | None, model: str) -> Path:
    """A folder that holds no results, unless they are those of the run that is being resumed."""
    if resume and not resume.is_file():
        raise UserError(f"--resume {resume} is not a file. Pass the {CHECKPOINT} of an earlier run.")
    if output is None:
        fresh = Path("output") / f"{time.strftime('%Y%m%d-%H%M%S')}-{model.replace('/', '-')}"
        output = resume.parent if resume and resume.name == CHECKPOINT else fresh
    if output.exists() and not output.is_dir():
        raise UserError(f"--output {output} is not a folder.")
    continues = resume and (output / CHECKPOINT).exists() and resume.samefile(output / CHECKPOINT)
    if not continues and any((output / name).exists() for name in (CHECKPOINT, SUMMARY, PLOT, LAYERS)):
        raise UserError(f"{output} holds an earlier run. Pass another --output, or --resume {output / CHECKPOINT}.")
    return output


def load_checkpoint(
    path: Path, classes: list[str], model: nn.Module, updater: Updater, updates_per_epoch: int
) -> History:
    with blame(f"{path} is damaged, or is not the {CHECKPOINT} that this script writes"):
        checkpoint = _read_checkpoint(path)
        history = History(**checkpoint["history"])
    _check_classes(path, checkpoint.get("classes", classes), classes)  # The first release saved no names.
    with blame(f"{path} was saved with other classes or other flags (--model {checkpoint.get('arch')})"):
        model.load_state_dict(checkpoint["state_dict"])
    wanted = _optimizer_flags(updater.optimizer)
    with blame(f"{path} was saved with other flags (see --opt, --sched and --model-ema)"):
        # The schedule counts updates, and another batch size or number of ranks changes how many an epoch has.
        updater.load_state_dict(checkpoint, num_updates=history.updates_made(updates_per_epoch))
    for flag, saved in _optimizer_flags(updater.optimizer).items():
        if saved != wanted[flag]:
            raise UserError(f"{path} was saved with {flag} {saved}, and a resumed run keeps that. Pass the same.")
    return history


def _read_checkpoint(path: Path) -> dict[str, Any]:
    fix = f"--resume needs the {CHECKPOINT} that this script writes."
    with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums.
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds Python objects, such as a whole model or timm's arguments. {fix}") from None
    keys = checkpoint if isinstance(checkpoint, dict) else {}
    if "optimizer" not in keys:
        raise UserError(f"{path} has no optimizer state. Weights alone are not a run to resume: {fix}")
    if missing := [key for key in ("state_dict", "history") if key not in keys]:
        raise UserError(f"{path} is another program's checkpoint, with no {' and no '.join(missing)}. {fix}")
    return checkpoint


def _check_classes(path: Path, saved: list[str], found: list[str]) -> None:
    """One class may have a new name, if it keeps its number. With more changes, labels may have traded places."""
    changes = [(old, new) for old, new in zip_longest(saved, found, fillvalue="nothing") if old != new]
    if len(changes) > 1 or len(saved) != len(found):
        shown = ", ".join(f"{old} is now {new}" for old, new in changes[:3])
        raise UserError(f"{path} was saved with other classes: {shown}. Restore the folders, or start a new run.")


def _optimizer_flags(optimizer: Any) -> dict[str, float]:
    last = optimizer.param_groups[-1]
    return {"--lr": last.get("initial_lr", last["lr"]), "--weight-decay": last.get("weight_decay", 0)}


def save_checkpoint(
    folder: Path, arch: str, classes: list[str], model: nn.Module, updater: Updater, history: History
) -> None:
    """In timm's layout, so that timm's own tools can load the weights."""
    checkpoint = {
        "version": 2,
        "arch": arch,
        "classes": classes,
        "epoch": len(history.epochs) - 1,
        "state_dict": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        "history": vars(history),
        **updater.state_dict(),
    }
    with replacing(folder / CHECKPOINT) as file:
        torch.save(checkpoint, file)


def write_reports(folder: Path, history: History) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(history.epochs[-1]))
    writer.writeheader()
    writer.writerows(history.epochs)
    with replacing(folder / SUMMARY) as file:
        file.write(text.getvalue().encode())
    with replacing(folder / PLOT) as file:
        history.plot().savefig(file, format="png")
    if history.layers:
        with replacing(folder / LAYERS) as file:
            plot_layers(history.layers).savefig(file, format="png")


@contextmanager
def replacing(path: Path) -> Iterator[IO[Any]]:
    partial = path.with_name(f".{path.name}.partial")
    with blame(f"cannot write {path}"):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except RuntimeError as error:  # torch.save hides a full disk's OSError behind an error of its own.
            raise (error.__context__ or error) from None
        finally:
            partial.unlink(missing_ok=True)
