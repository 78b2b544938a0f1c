"""Several XLA devices, and the training script on XLA."""

import os
import warnings
from pathlib import Path

import pytest

from forks import forked, output_of
from programs import TRAIN, checkpoint, image_folder, summary

DEVICES = Path(__file__).with_name("devices.py")
# A replica blocks a thread while it waits in a collective. With the runtime's default pools on 2 busy cores, the
# other one sometimes never starts.
THREADS = {"PJRT_CPU_ASYNC_CLIENT": "0", "XLA_THREAD_POOL_SIZE": "16", "PJRT_NPROC": "8"}


def test_a_mesh_equals_one_process_with_one_execution_per_call():
    assert output_of(DEVICES, "mesh", CPU_NUM_DEVICES="4", **THREADS).endswith("finished\n")


def test_replicas_equal_one_process_with_one_execution_per_call():
    """On the CPU they are threads, of which one can stall in the runtime. Only a stall gets a second try."""
    for _ in range(2):
        with forked(DEVICES, "replicas", CPU_NUM_DEVICES="2", **THREADS) as job:
            status, out, err = job.wait(), job.out, job.err
        if status != os.EX_TEMPFAIL:
            break
        warnings.warn(f"A replica has stalled:\n{err}", stacklevel=1)
    assert status == 0 and out.endswith("finished\n"), out + err


@pytest.mark.parametrize("devices", [1, 2])
def test_the_training_script(tmp_path, devices):
    flags = ["--device", "xla", "--amp", "--loss-scale", 8, "--epochs", 1, "--img-size", 32, "-b", 9]
    flags += ["--data-dir", image_folder(tmp_path / "data"), "--output", tmp_path / "out"]
    program = [TRAIN] if devices == 1 else [DEVICES, "script"]
    out = output_of(*program, *flags, CPU_NUM_DEVICES=str(devices), **THREADS)
    assert out.count("UpdaterXlaWithScaler(ResNet, AdamW, precision='fp16-mixed'") == 1
    assert f"on {devices} x xla" in out
    assert checkpoint(tmp_path / "out")["updater"]["num_updates"] == 2 // devices
    assert round(summary(tmp_path / "out")[0]["eval_top1"], 3) % 20 == 0
