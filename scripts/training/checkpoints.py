"""Saving and resuming a run: in one file, or in a folder where the ranks' states differ."""

import pickle
import re
import zipfile
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import nn

from updaters import Updater

from .errors import UserError, blame
from .history import History
from .output import CHECKPOINT, METADATA, STATE, replacing


def load_checkpoint(path: Path, classes: list[str], model: nn.Module, updater: Updater) -> History:
    wanted = _optimizer_flags(updater.optimizer)
    history = _load_folder(path, classes, updater) if path.is_dir() else _load_file(path, classes, model, updater)
    for flag, saved in _optimizer_flags(updater.optimizer).items():
        if saved != wanted[flag]:
            raise _other_flag(path, flag, saved)
    return history


def _other_flag(path: Path, flag: str, saved: object) -> UserError:
    return UserError(f"{path} was saved with {flag} {saved}, and a resumed run keeps that. Pass the same.")


def _load_folder(path: Path, classes: list[str], updater: Updater) -> History:
    fix = f"--resume needs the {CHECKPOINT} or the folder {STATE}/ that this script writes."
    with blame(f"{path} is damaged, or was saved with other classes or flags (--model, --opt, --sched, --model-ema)"):
        try:
            extra = updater.load(path)
        except FileNotFoundError:
            raise UserError(f"{path} holds no finished checkpoint. {fix}") from None
        except ValueError as error:
            if option := re.search(r"was built with (lr|weight_decay)=(\S+)", str(error)):
                raise _other_flag(path, f"--{option[1].replace('_', '-')}", option[2]) from error
            raise
    if not {"history", "classes"} <= set(extra or ()):
        raise UserError(f"{path} is another program's checkpoint, with no history. {fix}")
    _check_classes(path, extra["classes"], classes)
    with blame(f"{path} is another program's checkpoint"):
        return History(**extra["history"])


def _load_file(path: Path, classes: list[str], model: nn.Module, updater: Updater) -> History:
    with blame(f"{path} is damaged, or is not the {CHECKPOINT} that this script writes"):
        checkpoint = _read_file(path)
        if "state_folder" in checkpoint:
            return _load_folder(_folder_beside(path), classes, updater)
        history = History(**checkpoint["history"])
    _check_classes(path, checkpoint.get("classes", classes), classes)  # The first release saved no names.
    with blame(f"{path} was saved with other classes or other flags (--model {checkpoint.get('arch')})"):
        model.load_state_dict(checkpoint["state_dict"])
    with blame(f"{path} was saved with other flags (see --opt, --sched and --model-ema)"):
        updater.load_state_dict(checkpoint, num_updates=0)  # The caller sets the count.
    return history


def _folder_beside(path: Path) -> Path:
    """Beside a copy under another name, the folder may be that of a later epoch."""
    if path.name != CHECKPOINT or not (path.parent / STATE).is_dir():
        raise UserError(
            f"{path} has the weights alone, as after --opt-shard-state or a stop. Pass --resume the folder {STATE}/ "
            "that was written with it."
        )
    return path.parent / STATE


def _read_file(path: Path) -> dict[str, Any]:
    fix = f"--resume needs the {CHECKPOINT} that this script writes."
    with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums.
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds Python objects, such as a whole model or timm's arguments. {fix}") from None
    keys = checkpoint if isinstance(checkpoint, dict) else {}
    if "state_folder" in keys:
        return checkpoint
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
    folder: Path, arch: str, classes: list[str], model: nn.Module, updater: Updater, history: History, rank: int
) -> None:
    """Every rank calls this. The file is in timm's layout, so that timm's own tools can load the weights.

    A run may resume with the other form. Its old state then goes only once the new one is whole.
    """
    run = {"version": 2, "arch": arch, "classes": classes, "epoch": len(history.epochs) - 1, "history": vars(history)}
    # In the middle of an epoch, each rank has its own random numbers and BatchNorm statistics.
    if in_folder := bool(updater.shard_state or history.current):
        with blame(f"cannot write {folder / STATE}"):
            # Each rank has logged its own losses. One that saves no `extra` loads the first rank's.
            updater.save(folder / STATE, extra=None if rank else run)
    if rank:
        return
    if in_folder:
        rest = {"state_folder": STATE, "ema": _on_cpu(updater.ema.module) if updater.ema else None}
    else:
        rest = updater.state_dict()
    with replacing(folder / CHECKPOINT) as file:
        torch.save({**run, "state_dict": _on_cpu(model), **rest}, file)
    if not in_folder:
        _delete_state(folder / STATE)


def _on_cpu(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def _delete_state(folder: Path) -> None:
    """A later resume must not take it for the newest. Files that the user has put there stay."""
    if (folder / METADATA).exists():
        with blame(f"cannot delete the earlier epoch in {folder}"):
            for path in (folder / METADATA, *folder.glob("updaters.metadata"), *folder.glob("updaters-*.distcp")):
                path.unlink()
        with suppress(OSError):
            folder.rmdir()
