"""The lookup tells kernels that are wrong from those that cannot run, and knows when the native one is slower."""

import importlib
import sys
import sysconfig

import pytest
import torch
from jobs import CPU

from updaters._kernels import gpu, loader, native

MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&definition); }
"""


def test_the_native_kernel_is_slower_only_while_torch_has_threads_that_it_lacks(monkeypatch):
    lookup, answers = loader.native_kernels(CPU), {}
    for pool in (None, "pool"):
        for threads in (1, 4):
            monkeypatch.setattr(native, "thread_pool", lambda pool=pool: pool)
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            answers[pool, threads] = lookup.slower
            assert not loader.KernelLookup(gpu).slower and not loader.KernelLookup(None).slower
    assert [case for case, slower in answers.items() if slower] == [(None, 4)]


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_there_are_no_threads_off_linux(monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    assert native.thread_pool.__wrapped__() is None


def test_what_is_missing_gets_advice_only_on_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(native, "load", lambda: False)
    for find, fixable in ((loader.triton_kernels, ["cuda"]), (loader.native_kernels, [])):
        lookups = {name: find.__wrapped__(torch.device(name)) for name in ("cpu", "cuda", "mps")}
        assert all(each.kernels is None and not each.broken for each in lookups.values())
        assert [name for name, each in lookups.items() if each.fixable] == fixable


@pytest.fixture
def look_up(monkeypatch, tmp_path):
    """Looks up Triton kernels whose launch has Triton's own code build a C module, and then gives `answer()`."""
    pytest.importorskip("triton")
    build = importlib.import_module("triton.runtime.build")
    forget_compiler = getattr(getattr(build, "_find_compiler", None), "cache_clear", lambda: None)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("TRITON_INTERPRET", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpu, "unavailable", lambda device: None)
    monkeypatch.setattr(gpu, "step", native.step)

    def run(answer=native.norms):
        def norms(tensors, columns):
            build.compile_module_from_src(MODULE, "launcher")
            return answer(tensors, columns)

        forget_compiler()
        monkeypatch.setattr(gpu, "norms", norms)
        return loader.triton_kernels.__wrapped__(CPU)

    yield run
    forget_compiler()


@pytest.mark.parametrize(
    ("lack", "words"), [("PATH", "install gcc or clang"), ("CC", "correct CC"), ("headers", "python3-dev")]
)
def test_without_build_tools_triton_cannot_run_and_is_not_broken(look_up, monkeypatch, tmp_path, lack, words):
    if lack == "headers":
        paths = sysconfig.get_paths() | {"include": str(tmp_path)}
        monkeypatch.setattr(sysconfig, "get_paths", lambda scheme=None: paths)
    else:
        monkeypatch.setenv(lack, str(tmp_path / "nothing"))
    lookup = look_up()
    assert lookup.kernels is None and lookup.fixable and not lookup.broken and words in lookup.reason


def test_a_warm_cache_needs_no_compiler_and_wrong_kernels_are_still_broken(look_up, monkeypatch, tmp_path):
    assert look_up().kernels is gpu
    raising = look_up(lambda *_: 1 / 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert look_up().kernels is gpu
    wrong = look_up(lambda *given: 2 * native.norms(*given))
    assert raising.broken and wrong.broken and not raising.fixable and not wrong.fixable
