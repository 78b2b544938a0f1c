"""Folders that would run code, that are damaged or copied, or that two processes use."""

import argparse
import collections
import copy
import io
import json
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pinned_runs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from test_folder_files import EAGER, data_file, in_child, loaded, posix, updater  # noqa: F401

import helpers
from bench import mishaps
from folders import DATA, build, summary, train
from forks import in_a_fork
from helpers import assert_identical, everything
from updaters import read_weights
from updaters._checkpoint.folder import contents, files, items, kept

# ruff: noqa: F811


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def old(tmp_path):
    """A copy of a folder in format 3, and a run that it fits."""
    folder = shutil.copytree(helpers.DATA / "0.3.0" / "folder", tmp_path / "old")
    return folder, pinned_runs.build(1, **pinned_runs.RUNS["folder"])


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def put_extra_into_format_3(folder, value):
    def edit(metadata):
        place = metadata.storage_data[dcp.metadata.MetadataIndex("index.extra")]
        data, new = (folder / place.relative_path).read_bytes(), io.BytesIO()
        torch.save(value, new)
        (folder / place.relative_path).write_bytes(
            data[: place.offset] + new.getvalue() + data[place.offset + place.length :]
        )
        for other in metadata.storage_data.values():
            other.offset += (new.tell() - place.length) * (other.offset > place.offset)
        place.length = new.tell()

    edit_metadata(folder, edit)


def test_a_metadata_file_runs_no_code(updater, old, tmp_path):
    for folder in (tmp_path, old[0]):
        (folder / ".metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
        for call in (updater.load, updater.save, read_weights):
            with pytest.raises(ValueError, match=r"would run code, since it names _?io\.open"):
                call(folder)
    assert not (tmp_path / "ran").exists()


def test_a_value_runs_no_code(updater, old, tmp_path, monkeypatch):
    def unchecked(value, _):
        torch.save(value, file := io.BytesIO())
        return file.getvalue()

    before = set(tmp_path.iterdir())
    with pytest.raises(TypeError, match=r"extra holds _?io\.open"):
        updater.save(tmp_path, {"x": Touch(tmp_path / "ran")})
    assert set(tmp_path.iterdir()) == before
    monkeypatch.setattr(items, "encode", unchecked)
    updater.save(tmp_path, {"x": Touch(tmp_path / "ran")})
    put_extra_into_format_3(old[0], {"x": Touch(tmp_path / "ran")})
    for folder, run in ((tmp_path, updater), old):
        with pytest.raises(ValueError, match=r"extra holds _?io\.open"):
            run.load(folder)
    assert not (tmp_path / "ran").exists()


def test_extra_takes_containers_and_numpy_in_both_formats(updater, old, tmp_path):
    extra = {
        "numpy": [np.arange(3, dtype=np.uint32), np.float32(0.5), np.bool_(True), np.array(["a", "bc"]), np.ones(0)],
        "state": np.random.default_rng(0).bit_generator.state,
        "plain": [b"", b"\xff", {1}, frozenset({2}), range(3), 1j, torch.bfloat16, collections.Counter("aab")],
        "containers": (collections.defaultdict(list, a=[collections.deque([1, 2], maxlen=2)]),),
    }
    known = set(torch.serialization.get_safe_globals())
    updater.save(tmp_path, extra)
    put_extra_into_format_3(old[0], extra)
    assert repr(updater.load(tmp_path)) == repr(old[1].load(old[0])) == repr(extra)
    assert set(torch.serialization.get_safe_globals()) == known


def test_a_class_is_named_until_it_is_allowed(updater, tmp_path):
    extra = {"args": argparse.Namespace(lr=0.1)}
    with pytest.raises(TypeError, match=r"argparse\.Namespace.*add_safe_globals"):
        updater.save(tmp_path, extra)
    with torch.serialization.safe_globals([argparse.Namespace]):
        updater.save(tmp_path, extra)
        assert updater.load(tmp_path) == extra
    with pytest.raises(ValueError, match=r"argparse\.Namespace.*add_safe_globals"):
        updater.load(tmp_path)


class Tagged(torch.Tensor):
    pass


def test_a_tensors_class_is_refused_before_anything_has_changed(tmp_path):
    first, second = (train(build(EAGER, seed=seed), DATA[:1]) for seed in (0, 1))
    first.optimizer.state[first.model.gain]["tag"] = torch.ones(1).as_subclass(Tagged)
    with torch.serialization.safe_globals([Tagged]):
        first.save(tmp_path)
    before = everything(second)
    with pytest.raises(ValueError, match=r"gain\.tag holds test_folder_safety\.Tagged"):
        second.load(tmp_path)
    assert_identical(everything(second), before)


def test_no_flipped_bit_loads():
    assert mishaps.flip_bits(150) == {"refused": 150}


def test_no_flipped_bit_changes_what_format_3_gives(old):
    (folder, run), chance, refused = old, random.Random(0), 0
    expected = run.load(folder), everything(run)
    for path in [folder / ".metadata", data_file(folder)] * 15:
        data = bytearray(good := path.read_bytes())
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        try:
            assert run.load(folder) == expected[0]
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        assert_identical(everything(run), expected[1])
        path.write_bytes(good)
    assert refused > 20


def drop_a_chunk(metadata):
    next(iter(metadata.state_dict_metadata.values())).chunks.pop()


def claim_a_petabyte(metadata):
    entry = next(x for x in metadata.state_dict_metadata.values() if len(getattr(x, "size", ())) == 2)
    entry.size = entry.chunks[0].sizes = torch.Size([2**24, 2**24])


def claim_a_long_value(metadata):
    max(metadata.storage_data.values(), key=lambda place: place.offset).length = 2**50


@posix
def test_a_table_that_lacks_a_chunk_or_claims_absurd_sizes_is_refused_in_little_memory(updater, old, tmp_path):
    def work():
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, used + 2**28))
        for folder, run in ((tmp_path, updater), old):
            good = (folder / ".metadata").read_bytes()
            for edit in (drop_a_chunk, claim_a_petabyte, claim_a_long_value, b"\x80\x04Nr\xff\xff\xff\x7f."):
                edit_metadata(folder, edit) if callable(edit) else (folder / ".metadata").write_bytes(edit)
                with pytest.raises(ValueError, match="damaged") as caught:
                    run.load(folder)
                assert "MemoryError" not in str(caught.getrepr())
                (folder / ".metadata").write_bytes(good)
        table = files.read_contents(tmp_path)
        table.entries["model.gain"].shape[0] = table.entries["model.gain"].chunks[0].sizes[0] = 2**48
        (tmp_path / files.VISIBLE).write_bytes(contents.sealed(table))
        with pytest.raises(ValueError, match=r"model\.gain does not add up"):
            read_weights(tmp_path)

    assert in_child(work) == 0


def test_another_torchs_fields_do_not_matter(updater, old, tmp_path, monkeypatch):
    five = dcp.metadata.TensorProperties.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(dcp.metadata.TensorProperties, "__getstate__", lambda self: (*five(self), None))
        updater.save(tmp_path)
        edit_metadata(old[0], lambda _: None)
    monkeypatch.delattr(dcp.metadata, "TensorProperties")
    assert (loaded(tmp_path).num_updates, old[1].load(old[0])) == (3, {"epoch": 3})


def test_a_newer_table_is_not_taken_for_a_damaged_one(updater, tmp_path):
    table = json.dumps([5, {"a new": "layout"}]).encode()
    data = table + len(table).to_bytes(8, "little")
    (tmp_path / files.VISIBLE).write_bytes(data + zlib.crc32(data).to_bytes(4, "little") + b"updaters")
    with pytest.raises(ValueError, match=r"format version is 5.*upgrade updaters"):
        updater.load(tmp_path)


def test_a_load_writes_nothing(updater, tmp_path, monkeypatch):
    """The tests may run as root, whom no permission stops."""
    updater.save(tmp_path, keep=1)
    paths = [tmp_path, *tmp_path.rglob("*")]
    before = [(path, path.stat().st_mtime_ns) for path in paths]
    for path in paths:
        path.chmod(0o555)
    assert (loaded(tmp_path).num_updates, "gain" in read_weights(tmp_path)) == (3, True)
    for path in paths:
        path.chmod(0o755)
    assert [(path, path.stat().st_mtime_ns) for path in (tmp_path, *tmp_path.rglob("*"))] == before


def test_a_copy_without_hidden_files_over_another_checkpoint_loads_as_the_copy(updater, old, tmp_path):
    updater.save(tmp_path / "last")
    for path in (tmp_path / "last").glob("[!.]*"):
        shutil.copy(path, tmp_path)
        shutil.copy(path, old[0])
    assert_identical(summary(loaded(tmp_path)), summary(updater))
    with pytest.raises(ValueError, match=r"\.metadata is not from the save that wrote updaters\.metadata"):
        old[1].load(old[0])


@posix
def test_a_mirror_that_was_copied_during_a_save_survives_a_killed_one(updater, tmp_path, monkeypatch):
    def copy_and_commit(*arguments):
        shutil.copytree(source, mirror)
        commit(*arguments)

    def killed_save():
        files.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        updater.save(mirror)

    source, mirror, commit = tmp_path / "source", tmp_path / "mirror", files.commit
    monkeypatch.setattr(files, "commit", copy_and_commit)
    updater.save(source)
    shutil.copytree(source, mirror, dirs_exist_ok=True)
    assert list(mirror.glob("*.pending")) and in_child(killed_save) == -signal.SIGKILL
    assert_identical(summary(loaded(mirror)), summary(updater))


@pytest.mark.any_torch
@pytest.mark.parametrize("keep", [None, 1])
def test_another_save_at_any_line_of_a_save_or_a_load_leaves_a_whole_checkpoint(tmp_path, keep, monkeypatch):
    """The other run stands for another process, since the two share nothing but the folder."""

    def small(updates):
        return train(EAGER.build(torch.nn.Linear(4, 3, bias=False), helpers.plain_sgd(0.1)), DATA[:updates])

    def interrupted(call, line):
        def trace(frame, event, _):
            if frame.f_code.co_filename != files.__file__:
                return None
            if event == "line" and (place := frame.f_lineno) not in seen and len(seen) <= line:
                seen.add(place)
                if len(seen) > line:
                    other.save(tmp_path, {"updates": 2}, keep=keep)
            return trace

        seen = set()
        sys.settrace(trace)
        try:
            call(tmp_path)
        except OSError as error:
            assert "another process" in str(error)
        finally:
            sys.settrace(None)
        return len(seen) > line

    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(kept, "_PATIENCE", 0)  # As on a file system without locks.
    first, other, reader = small(1), small(2), small(0)
    weights = {1: copy.deepcopy(first.model.weight), 2: other.model.weight}
    for call in (lambda folder: first.save(folder, {"updates": 1}, keep=keep), reader.load):
        line = 0
        while interrupted(call, line):
            assert torch.equal(weights[reader.load(tmp_path)["updates"]], reader.model.weight)
            other.num_updates += 1
            line += 1
        assert line > 15


@posix
def test_two_processes_that_keep_one_never_delete_both(updater, tmp_path):
    def save_often():
        for updater.num_updates in range(15):
            with suppress(OSError):
                updater.save(tmp_path / "run", keep=1)
            read_weights(tmp_path / "run")

    updater.save(tmp_path / "run", keep=1)
    children = [*mishaps._fork(save_often, 1, tmp_path / "store"), *mishaps._fork(save_often, 1, tmp_path / "store")]
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]


@posix
@pytest.mark.parametrize(("ranks", "background"), [(1, False), (1, True), (2, False), (2, True)])
@pytest.mark.any_torch
def test_a_kill_leaves_a_whole_checkpoint(ranks, background):
    counts = in_a_fork(mishaps.kill_saves, 2, ranks, background)
    assert counts["old"] + counts["new"] == 2


@posix
def test_two_ranks_with_dropout_stop_together_after_a_sigterm_to_one_and_resume_bit_for_bit():
    (first, second), is_identical = in_a_fork(mishaps.stop_and_resume, 20)
    assert (first == second < 20, is_identical) == (True, True)


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(updater, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for call in (updater.save, updater.load, read_weights):
        with pytest.raises(ValueError, match="is a URL"):
            call(Path("gs://bucket/run"))
    updater.save("~/run")
    assert loaded(tmp_path / "home" / "run").num_updates == loaded("~/run").num_updates == 3


def test_ordinary_files_are_left_alone(updater, tmp_path):
    (folder := tmp_path / "new" / "lost+found").mkdir(parents=True)
    others = {folder, *(folder.with_name(name) for name in (".DS_Store", ".gitkeep", "config.json"))}
    for path in others:
        path.touch()
    for keep in (None, None, 1):
        updater.save(folder.parent, keep=keep)
    assert others < set(folder.parent.iterdir()) and loaded(folder.parent).num_updates == 3


def test_a_mount_without_rename_fails_before_anything_is_written(updater, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(38, "Function not implemented")

    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("It has written."))
    with pytest.raises(OSError, match="cannot rename a file"):
        updater.save(tmp_path)
    assert set(tmp_path.iterdir()) == before


def test_a_save_from_another_thread_is_refused(updater, tmp_path):
    def save():
        with pytest.raises(RuntimeError, match="background=True") as caught:
            updater.save(tmp_path)
        errors.append(caught.value)

    errors = []
    for work in (save, lambda: train(updater, DATA[3:4]).save(tmp_path)):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert (len(errors), loaded(tmp_path).num_updates) == (1, 4)


def test_a_handler_that_saves_at_any_line_of_averaged_gets_the_weights_or_a_refusal(updater, tmp_path):
    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_name in ("averaged", "temporary_weights"):
            try:
                updater.save(tmp_path)
                found.append(torch.equal(read_weights(tmp_path)["gain"], gain))
            except RuntimeError as error:
                found.append("holds an average" in str(error) and None)
        return trace

    gain, found = updater.model.gain.detach().clone(), []
    sys.settrace(trace)
    try:
        with updater.averaged():
            assert not torch.equal(updater.model.gain, gain)
    finally:
        sys.settrace(None)
    assert set(found) == {True, None}


def test_gradients_that_wait_are_refused(updater, tmp_path):
    helpers.loss_of(updater.model, DATA[0]).backward()
    for call in (lambda: updater.save(tmp_path), updater.state_dict):
        with pytest.raises(RuntimeError, match=r"gain has a gradient.*after apply_gradients"):
            call()
    updater.apply_gradients()
    updater.save(tmp_path)
    assert loaded(tmp_path).num_updates == 4


def test_damage_is_found_in_each_threads_share_of_a_large_file(tmp_path):
    updater = EAGER.build(helpers.Weights(*torch.rand(4, 300_000)))
    updater.save(tmp_path)
    updater.load(tmp_path)
    good = (path := data_file(tmp_path)).read_bytes()
    for at in range(1_100_000, 4_800_000, 1_200_000):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(ValueError, match=rf"damaged: model\.w\.{at // 1_200_000} in"):
            updater.load(tmp_path)
