"""The C kernel as gcc and as clang build it, raced in one run."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from updaters._kernels import native
from updaters._kernels.job import Batch, Settings
from updaters._kernels.verify import norms_by, sample_job

from .tables import table

COMPILERS = ("gcc", "clang")
STORAGES = {
    "float32": (torch.float32, 32),
    "bfloat16 with masters": (torch.bfloat16, 32),
    "bfloat16 with 8-bit state": (torch.bfloat16, 8),
}
SIZES = [2**21] * 12 + [2**10] * 100  # They add up to about resnet50's.


def compilers(args: Namespace) -> None:
    if missing := [name for name in COMPILERS if shutil.which(name) is None]:
        print(f"\nThe compilers are not compared, because the PATH has no {' and no '.join(missing)}.")
        return
    with TemporaryDirectory() as folder:
        libraries = [_build(name, Path(folder, name)) for name in COMPILERS]
        rows = [[name, *_race(libraries, *storage, args.rounds)] for name, storage in STORAGES.items()]
    title = f"The C kernel's norm and AdamW step over {sum(SIZES) / 1e6:.0f} million elements, ms."
    table(title, ["", *COMPILERS, "ratio", "same bits"], rows)


def _build(compiler: str, folder: Path) -> ctypes.CDLL:
    command = [sys.executable, "setup.py", "--quiet", "build_ext", f"--build-lib={folder}", f"--build-temp={folder}"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"CC": compiler}, check=True)
    if (path := next(folder.rglob("libnative.so"), None)) is None:
        raise RuntimeError(f"{compiler} could not build the C kernel. Its messages are above.")
    return native.open_library(path)


def _race(libraries: list[ctypes.CDLL], dtype: torch.dtype, state_bits: int, rounds: int) -> list[str]:
    """The libraries take turns, each on its own copy of the same tensors."""
    settings = Settings(adam=True, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01, decoupled=True)
    batches = [
        Batch.of(*(sample_job(settings, (size,), dtype, state_bits=state_bits) for size in SIZES)) for _ in libraries
    ]
    times: list[list[float]] = [[] for _ in libraries]
    for _ in range(rounds + 1):
        for library, batch, own_times in zip(libraries, batches, times, strict=True):
            with patch.object(native, "_library", lambda library=library: library):
                start = time.perf_counter()
                norms = norms_by(native, batch.tensors["grad"])
                assert norms is not None
                native.step([batch], norms[-1], None, 0.0)
                own_times.append(1e3 * (time.perf_counter() - start))
    first, second = (median(each[1:]) for each in times)
    same = all(all(map(torch.equal, column, batches[1].tensors[name])) for name, column in batches[0].tensors.items())
    return [f"{first:.1f}", f"{second:.1f}", f"{second / first:.2f}", "yes" if same else "no"]
