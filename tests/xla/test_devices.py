"""Several XLA devices, and the training script on XLA."""

from pathlib import Path

import pytest

from forks import output_of
from programs import TRAIN, checkpoint, image_folder, summary

DEVICES = Path(__file__).with_name("devices.py")
# A replica blocks a thread while it waits in a collective. With the runtime's default pools on 2 busy cores, the
# other one sometimes never starts.
THREADS = {"PJRT_CPU_ASYNC_CLIENT": "0", "XLA_THREAD_POOL_SIZE": "16", "PJRT_NPROC": "8"}


@pytest.mark.parametrize(("program", "devices"), [("replicas", "2"), ("mesh", "4")])
def test_equals_one_process_with_one_execution_per_call(program, devices):
    assert output_of(DEVICES, program, CPU_NUM_DEVICES=devices, **THREADS).endswith("finished\n")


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
