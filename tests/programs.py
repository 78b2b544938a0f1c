"""Running the project's programs as a user would, each under a time limit."""

import csv
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from PIL import Image

ROOT = Path(__file__).parent.parent
TRAIN = ROOT / "scripts" / "train.py"


@contextmanager
def _started(*arguments, cwd=None, **variables):
    path = os.pathsep.join(str(ROOT / folder) for folder in (".", "tests", "scripts"))
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables},
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With its children.
        process.communicate()


def python(*arguments, **options):
    """The standard output of a program that must succeed."""
    with _started(*arguments, **options) as process:
        out, err = process.communicate(timeout=240)
    assert process.returncode == 0, err[-4000:]
    return out


def summary(folder):
    with (folder / "summary.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def checkpoint(folder):
    return torch.load(folder / "last.pth.tar", weights_only=True)


def image_folder(root):
    """Flat red, green and blue images. val/ has no blue, and an odd count."""
    for split, colours, count in (("train", ("blue", "green", "red"), 6), ("val", ("green", "red"), 3)):
        for colour in colours:
            (root / split / colour).mkdir(parents=True)
            for index in range(count - (split == "val" and colour == "red")):
                Image.new("RGB", (20, 20), colour).save(root / split / colour / f"{index}.png")
    return root
