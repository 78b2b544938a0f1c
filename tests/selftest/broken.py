"""`python broken.py FAULT` runs the self-test on a native kernel with that fault, in float32.

It needs a process of its own, since a process checks its kernels only once.
"""

import dataclasses
import sys

from updaters.__main__ import main
from updaters._kernels import native
from updaters._kernels.job import Batch
from updaters._selftest import speed
from updaters._selftest.cases import PRECISIONS

step = native.step


def with_rate(job, factor):
    return dataclasses.replace(job, settings=dataclasses.replace(job.settings, lr=job.settings.lr * factor))


def one_by_one(batches):
    return [Batch.of(job) for batch in batches for job in batch.jobs()]


def always(batches, *rest):
    step([with_rate(job, 1.5) for job in batches], *rest)


def on_matrices(batches, *rest):
    """The check at first use has vectors only, so it misses this."""
    step([with_rate(job, 1.002) if job.tensors["weight"][0].dim() == 2 else job for job in one_by_one(batches)], *rest)


if __name__ == "__main__":
    if sys.argv[1] == "absent":
        native.load = lambda: False
    elif sys.argv[1] != "none":
        native.step = globals()[sys.argv[1]]
    PRECISIONS[:] = [each for each in PRECISIONS if each.name == "fp32"]
    speed.sizes = lambda machine: (2, 4096)  # No time is looked at.
    sys.exit(main(["check", "--device", "cpu"]))
