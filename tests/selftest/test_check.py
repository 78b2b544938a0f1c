"""`python -m updaters check` passes on a healthy library, and fails on a broken one."""

import re
import timeit
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from reports import cases_that_are, every, pair, rows

from forks import output_of
from helpers import QUICK_COMPILES, peak_bytes
from programs import python
from updaters import LossScaler, Updater
from updaters.__main__ import main
from updaters._selftest import cases, machine, speed

BROKEN = Path(__file__).parent / "broken.py"
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
# With None in sys.modules, an import raises as if the package were not installed.
WITH_TORCH_ALONE = """
import runpy, sys
sys.modules.update(numpy=None, timm=None, triton=None)
runpy.run_module("updaters", run_name="__main__")
"""


def in_precisions(*names):
    return f"""
import runpy
from updaters._selftest import cases, speed
cases.PRECISIONS[:] = [each for each in cases.PRECISIONS if each.name in {names}]
speed.sizes = lambda machine: (2, 4096)
runpy.run_module("updaters", run_name="__main__")
"""


def failing(*arguments, **options):
    out = output_of(*arguments, status=1, **options)
    assert "**FAILED**" in out, out
    return out


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Checks some precisions in this process, and returns the exit status and the output."""

    def run(*names):
        monkeypatch.setattr(cases, "PRECISIONS", [each for each in cases.PRECISIONS if each.name in names])
        monkeypatch.setattr(speed, "sizes", lambda machine: (2, 4096))  # No time is looked at.
        return main(["check", "--device", "cpu"]), capsys.readouterr().out

    return run


def test_it_passes_with_torch_alone():
    out = python("-c", WITH_TORCH_ALONE, "check", "--device", "cpu")
    assert cases_that_are("right", out) == every()
    assert f"torch {torch.__version__}" in out and "**Passed**: 20 right" in out
    assert all(float(rows(out)[case]["Muon"]) < 6e-2 for case in every(steps=["kernels", "8-bit"]))
    assert all(min(pair(row["host ms"])) > 0 and row["device ms"] == "-" for row in rows(out).values())


@pytest.mark.any_torch
def test_it_passes_under_torchrun_with_shard_state_and_prints_once(tmp_path):
    (tmp_path / "short.py").write_text(in_precisions("fp16-mixed", "bf16-true"))
    out = python(*TORCHRUN, tmp_path / "short.py", "check", "--device", "cpu", TMPDIR=str(tmp_path))
    kinds = {("fp16-mixed", "torch"), *every(["bf16-true"], ["plain", "kernels", "8-bit"])}
    sharded = {(*kind, way) for kind in kinds for way in ("DDP", "process_group")}
    assert cases_that_are("right", out) == every(["fp16-mixed", "bf16-true"]) | sharded
    for case in sharded:
        assert 50 <= int(rows(out)[case]["state"].rstrip("%")) <= 55
        assert 0 <= float(rows(out)[case]["Muon"]) < 6e-2
    assert "Ranks: 2" in out and "not saved" not in out
    assert not list(tmp_path.glob("updaters-*"))


def test_it_passes_on_two_ranks_in_float32(tmp_path):
    """This one runs on every version of torch."""
    out = output_of(BROKEN, "none", ranks=2, TMPDIR=str(tmp_path))
    assert cases_that_are("right", out) == every(["fp32"]) | {("fp32", "plain", x) for x in ("DDP", "process_group")}
    assert "not saved" not in out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_passes_on_a_gpu():
    out = python("-m", "updaters", "check", "--device", "cuda")
    assert cases_that_are("right", out) >= every(["fp32"])
    assert min(pair(rows(out)["fp32", "torch"]["device ms"])) > 0


@pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")
def test_it_passes_on_xla_and_says_what_cannot_run():
    program = in_precisions("fp16-true")  # Compiling takes most of the time. This one has both a scaler and masters.
    out = python("-c", program, "check", "--device", "xla", PJRT_DEVICE="CPU", XLA_FLAGS=QUICK_COMPILES)
    assert cases_that_are("right", out) == {("fp16-true", "plain")}
    assert cases_that_are("cannot run", out) == every(["fp16-true"], ["torch", "kernels", "8-bit"])
    row = rows(out)["fp16-true", "plain"]
    assert pair(row["host reads"]) == (1, 0)
    assert min(*pair(row["host ms"]), *pair(row["device ms"])) > 0


class Queue:
    """An accelerator on paper. It has a clock for the host, and one for the end of the work that is queued."""

    def __init__(self, monkeypatch, product_ms):
        self.host = self.device = 0.0
        queue = self

        class Square:
            def mm(self, _):
                queue.launch(0.01, product_ms)
                return self

            def __getitem__(self, _):
                return self

            def item(self):
                queue.wait()

        class Event:
            def __init__(self, device, *, enable_timing):
                assert enable_timing

            def record(self):
                self.at = max(queue.host, queue.device)

            def elapsed_time(self, end):
                assert queue.host >= end.at, "Both events must be completed before calculating elapsed time."
                return end.at - self.at

        monkeypatch.setattr(torch, "ones", lambda *_, device: Square())
        monkeypatch.setattr(torch, "Event", Event)
        monkeypatch.setattr(torch.accelerator, "synchronize", self.wait)
        monkeypatch.setattr(machine, "repeat", partial(timeit.repeat, timer=lambda: self.host / 1e3))

    def launch(self, host_ms, device_ms):
        self.host += host_ms
        self.device = max(self.host, self.device) + device_ms

    def wait(self):
        self.host = max(self.host, self.device) + 0.02


@pytest.mark.parametrize(("product_ms", "host_ms", "device_ms"), [(0.04, 8, 0.4), (40, 8, 0.4), (0.4, 0.4, 8)])
def test_the_devices_time_holds_none_of_the_hosts(monkeypatch, product_ms, host_ms, device_ms):
    queue = Queue(monkeypatch, product_ms)

    def update():
        for _ in range(10):
            queue.launch(host_ms / 10, device_ms / 10)

    assert machine.Machine(torch.device("xpu")).device_ms(update, host_ms) == pytest.approx(device_ms)


def test_a_device_whose_events_cannot_be_timed_has_no_time_and_no_fault(monkeypatch):
    def refuse(*_):
        raise RuntimeError("This device's events cannot be timed.")

    update = partial(Queue(monkeypatch, 0.4).launch, 1, 2)
    measure = partial(machine.Machine(torch.device("xpu")).device_ms, update, 1.0)
    assert measure() == pytest.approx(2)
    monkeypatch.setattr(torch.Event, "elapsed_time", refuse)
    assert measure() is None


def test_the_timed_backward_pass_neither_computes_nor_copies(monkeypatch):
    """Or its time would count as the update's. It is watched for both the updater and the recipe."""
    backward, passes = torch.autograd.backward, []

    def watched(*arguments, **options):
        passes.append(peak_bytes(partial(backward, *arguments, **options)))

    monkeypatch.setattr(torch.autograd, "backward", watched)
    monkeypatch.setattr(speed, "sizes", lambda machine: (2, 4096))
    (case,) = (each for each in cases.whole_cases() if (each.precision.name, each.step) == ("fp16-true", "torch"))
    speed.measure(case, machine.Machine(torch.device("cpu")))
    assert max(passes) < 4096


@pytest.mark.any_torch
def test_a_kernel_that_the_updater_rejects_fails_it():
    out = failing(BROKEN, "always")
    assert cases_that_are("WRONG", out) == every(["fp32"], ["kernels", "8-bit"])
    assert "reference" in out


@pytest.mark.any_torch
def test_a_kernel_that_is_wrong_by_a_fifth_of_a_percent_fails_it():
    out = failing(BROKEN, "on_matrices")
    assert cases_that_are("WRONG", out) == every(["fp32"], ["kernels"])
    assert float(re.search(r"the error of heads.0.weight is (\S+),", out)[1]) == pytest.approx(2e-3, rel=0.2)


@pytest.mark.any_torch
def test_each_fault_among_the_ranks_fails_it(tmp_path):
    out = failing(BROKEN.with_name("broken_ranks.py"), ranks=2, TMPDIR=str(tmp_path))
    reports = dict(part.split("\n", 1) for part in out.split("### ")[1:])
    plain, masters = ("fp32", "plain", "process_group"), ("bf16-true", "kernels")
    for fault, case, reason in [
        ("kernel_on_rank_1", ("fp32", "kernels"), "Rank 1: With AdamW, the error of"),
        ("one_flipped_bit", plain, "after window 0, heads.1.bias differs between rank 0 and rank 1"),
        ("state_on_all_ranks", plain, r"the state of heads.0.weight is on the ranks \[0, 1\]"),
        ("masters_on_all_ranks", (*masters, "DDP"), r"the state of heads.0.weight is on the ranks \[0, 1\]"),
        ("one_owner", plain, r"the ranks hold the state of \[18156, 0\] parameters"),
        ("no_average", (*masters, "process_group"), "the gradient norm of window 0"),
        ("no_skip", plain, "the skipped flags were"),
        ("muon_a_tenth_too_fast", ("bf16-true", "8-bit", "process_group"), "With Muon, the error of heads.0.weight"),
        ("load_forgets_on_rank_1", plain, "With AdamW, the error of"),
    ]:
        assert cases_that_are("WRONG", reports[fault]) == {case}, reports[fault]
        assert re.search(reason, reports[fault]), reports[fault]
    assert re.search(r"(?s)not saved and resumed.*Passed", reports["no_shared_folder"])
    assert re.search(r"(?s)Rank 1: It raised ZeroDivisionError.*FAILED.*stops here", reports["rank_1_raises_alone"])


@pytest.mark.any_torch
def test_a_scaler_that_backs_off_wrongly_fails_it(monkeypatch, run_here):
    build = LossScaler.__init__
    monkeypatch.setattr(LossScaler, "__init__", lambda self, **kwargs: build(self, **kwargs | {"backoff_factor": 0.25}))
    status, out = run_here("bf16-mixed", "fp16-mixed")
    assert (status, cases_that_are("WRONG", out)) == (1, every(["fp16-mixed"]))
    assert "the loss scales were" in out


@pytest.mark.any_torch
def test_a_scaler_that_forgets_its_state_fails_it(monkeypatch, run_here):
    save = LossScaler.state_dict
    monkeypatch.setattr(LossScaler, "state_dict", lambda self: {**save(self), "_growth_tracker": 0})
    status, out = run_here("fp16-true")
    assert (status, cases_that_are("WRONG", out)) == (1, every(["fp16-true"]))
    assert "the loss scales were" in out


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("fields", "precision", "reason"),
    [
        ({"clip_value": None}, "fp32", "the error of"),
        ({"scheduler": None}, "fp32", "the error of"),
        ({"reduction": "sum"}, "fp32", "the gradient norm of window 0"),
        ({"master_weights": False}, "bf16-true", "the error of"),
        ({"precision": "fp32"}, "bf16-mixed", "The forward pass ran in torch.float32"),
        ({"accum_steps": 5}, "fp32", "Window 0 did not end"),
        ({"max_skips": 1}, "fp32", "It raised NonFiniteError"),
    ],
    ids=str,
)
def test_an_updater_that_does_something_else_fails_it(monkeypatch, run_here, fields, precision, reason):
    build = Updater.__init__
    monkeypatch.setattr(cases, "STEPS", {"plain": cases.STEPS["plain"]})

    def build_otherwise(self, model, optimizer, clip_fn, clip_value, **kwargs):
        build(self, model, optimizer, clip_fn, **{"clip_value": clip_value, **kwargs, **fields})

    monkeypatch.setattr(Updater, "__init__", build_otherwise)
    status, out = run_here(precision)
    assert status == 1 and reason in out


@pytest.mark.any_torch
def test_a_package_without_the_native_kernel_passes():
    out = output_of(BROKEN, "absent")
    assert cases_that_are("right", out) == every(["fp32"], ["plain", "torch", "8-bit"])
    assert re.search(r"- kernels \(fp32\), cannot run: .* no native kernel", out)


def test_a_precision_that_the_device_lacks_passes(monkeypatch, run_here):
    def linear(*_):
        raise RuntimeError("not implemented for 'Half'")

    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    status, out = run_here("fp16-true")
    assert (status, cases_that_are("cannot run", out)) == (0, every(["fp16-true"]))
    assert "not implemented for 'Half'" in out


@pytest.mark.parametrize("device", ["abacus", "cuda:99", "meta"])
def test_a_wrong_device_is_a_usage_error(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", device])
    assert f"device={device!r}" in capsys.readouterr().err


@pytest.mark.any_torch
def test_the_library_does_not_import_it():
    assert python("-c", "import sys, updaters; print(any('selftest' in name for name in sys.modules))") == "False\n"
