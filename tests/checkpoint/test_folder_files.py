"""Saves that fail, and folders that are damaged."""

import errno
import os
import signal
import sys
from collections import Counter

import pytest
import torch
import torch.distributed.checkpoint as dcp

from folders import DATA, build, summary, train
from helpers import Kind, assert_identical, everything
from updaters import Updater
from updaters._checkpoint.folder import reader, writer

EAGER = Kind(Updater, "cpu")
posix = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and limits the size of files")


@pytest.fixture
def updater(tmp_path):
    """It has saved two updates in `tmp_path`, and made a third."""
    updater = train(build(EAGER), DATA[:2])
    updater.save(tmp_path)
    return train(updater, DATA[2:3])


def data_file(folder):
    (path,) = folder.glob("*.distcp")
    return path


def loaded(folder):
    updater = build(EAGER, seed=1)
    updater.load(folder)
    return updater


def in_child(work):
    """The exit code of a forked process that runs `work()`."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def save_until(updater, folder, count):
    """The process is killed at the line of `files.py` that comes after `count` others. A loop counts twice."""

    def trace(frame, event, _):
        nonlocal count
        if frame.f_code.co_name not in ("begin_save", "commit", "sync", "sweep"):
            return None
        seen[frame.f_lineno] += event == "line"
        if event == "line" and seen[frame.f_lineno] <= 2 and (count := count - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    seen = Counter()
    sys.settrace(trace)
    updater.save(folder)


@pytest.mark.any_torch
@posix
def test_a_save_that_is_killed_at_any_line_leaves_the_old_checkpoint_or_the_new(updater, tmp_path):
    states, seen = {2: summary(loaded(tmp_path)), 3: summary(updater)}, []
    (tmp_path / "config.json").write_text("{}")
    while code := in_child(lambda: save_until(updater, tmp_path, len(seen))):
        assert code == -signal.SIGKILL
        resumed = loaded(tmp_path)
        assert_identical(summary(resumed), states[resumed.num_updates])
        seen.append(resumed.num_updates)
    assert (seen == sorted(seen), set(seen)) == (True, {2, 3})
    assert {path.name for path in tmp_path.iterdir()} == {
        ".metadata",
        "updaters.metadata",
        "config.json",
        data_file(tmp_path).name,
    }


@posix
def test_a_first_save_that_was_killed_is_no_checkpoint(updater, tmp_path):
    folder, count = tmp_path / "new", 0
    while not list(folder.glob("*.distcp")):
        in_child(lambda: save_until(updater, folder, count))  # noqa: B023
        count += 1
    with pytest.raises(FileNotFoundError, match="No save was ever completed"):
        updater.load(folder)
    updater.save(folder)
    assert (loaded(folder).num_updates, len(list(folder.iterdir()))) == (3, 3)


@posix
@pytest.mark.parametrize("room", [0, 5000, 100_000])
def test_a_full_disk_leaves_the_old_checkpoint(updater, tmp_path, room):
    def work():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(OSError, match="earlier checkpoint there is unchanged") as caught:
            updater.save(tmp_path)
        assert caught.value.errno == errno.EFBIG

    before = set(tmp_path.iterdir())
    assert in_child(work) == 0
    assert (set(tmp_path.iterdir()), loaded(tmp_path).num_updates) == (before, 2)


@pytest.mark.parametrize("fault", ["missing", "cut short"])
@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata"])
def test_a_damaged_folder_is_refused_and_can_be_saved_over(updater, tmp_path, pattern, fault):
    (path,), before = tmp_path.glob(pattern), everything(updater)
    path.unlink() if fault == "missing" else os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ValueError, match=f"{path.name} is {fault}"):
        updater.load(tmp_path)
    assert_identical(everything(updater), before)
    updater.save(tmp_path)
    assert loaded(tmp_path).num_updates == 3


def test_a_newer_format_is_refused(updater, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "VERSION", 5)
    updater.save(tmp_path)
    with pytest.raises(ValueError, match=r"format version is 5.*upgrade updaters"):
        updater.load(tmp_path)


def test_after_a_read_that_failed_halfway_only_a_load_is_allowed(updater, tmp_path, monkeypatch):
    def failing(self, key, like):
        if key == "optimizers.0.state.up.weight.exp_avg":
            raise OSError(errno.EIO, "Input/output error")
        return read(self, key, like)

    read = reader.Reader.read
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"only in part.*Input/output error"):
        patch.setattr(reader.Reader, "read", failing)
        updater.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        updater.load(tmp_path / "nothing")
    for call in (lambda: train(updater, DATA), lambda: updater.save(tmp_path), updater.state_dict):
        with pytest.raises(RuntimeError, match="A load failed halfway"):
            call()
    updater.load(tmp_path)
    assert_identical(summary(train(updater, DATA[2:])), summary(train(build(EAGER), DATA)))


def test_other_peoples_folders_are_left_alone(updater, tmp_path):
    dcp.save({"weight": torch.ones(1)}, checkpoint_id=tmp_path / "torch", no_dist=True)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match=r"no checkpoint that updater\.save"):
        updater.save(tmp_path / "torch")
    with pytest.raises(ValueError, match="did not write it"):
        updater.load(tmp_path / "torch")
    assert set(tmp_path.rglob("*")) == before


def test_bad_arguments_are_named(updater, tmp_path):
    for call, error, words in [
        (lambda: updater.save(None), TypeError, "not a path"),
        (lambda: updater.save("s3://bucket/run"), ValueError, "is a URL"),
        (lambda: updater.save(tmp_path, 3), TypeError, "not a dict"),
        (lambda: updater.save(tmp_path, {"fn": lambda: 0}), TypeError, "in extra cannot be pickled"),
        (lambda: updater.load(data_file(tmp_path)), ValueError, "is a file"),
        (lambda: updater.save(data_file(tmp_path)), ValueError, "is a file"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert loaded(tmp_path).num_updates == 2
