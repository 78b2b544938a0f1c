"""The folder of a run, with its summary and plots. Each file is replaced whole or not at all."""

import csv
import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import UserError, blame
from .history import History
from .layers import plot_layers

CHECKPOINT, SUMMARY, PLOT, LAYERS = "last.pth.tar", "summary.csv", "training.png", "layers.png"
STATE, METADATA = "last", ".metadata"
"""The folder for `updater.save`, and the file that it has once a save is complete."""


def choose_folder(output: Path | None, resume: Path | None, model: str) -> Path:
    """A folder that holds no results, unless they are those of the run that is being resumed."""
    if resume and (not resume.exists() or (resume / CHECKPOINT).exists()):
        example = resume / CHECKPOINT if resume.exists() else f"the {CHECKPOINT} of an earlier run, or its {STATE}/"
        raise UserError(f"--resume {resume} is not a file or a checkpoint's folder. Pass {example}.")
    if output is None:
        fresh = Path("output") / f"{time.strftime('%Y%m%d-%H%M%S')}-{model.replace('/', '-')}"
        output = resume.parent if resume and resume.name == (STATE if resume.is_dir() else CHECKPOINT) else fresh
    if output.exists() and not output.is_dir():
        raise UserError(f"--output {output} is not a folder.")
    file, state = output / CHECKPOINT, output / STATE
    has_state = (state / METADATA).exists()
    continues = resume and any(each.exists() and resume.samefile(each) for each in (file, state))
    if not continues and (has_state or any((output / name).exists() for name in (CHECKPOINT, SUMMARY, PLOT, LAYERS))):
        raise UserError(
            f"{output} holds an earlier run. Pass another --output, or --resume {state if has_state else file}."
        )
    if state.is_file():  # `updater.save` would refuse it too, but only after an epoch of work.
        raise UserError(f"{state} is a file, where the script may have to save a folder. Move it away.")
    return output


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
