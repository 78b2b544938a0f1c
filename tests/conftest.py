"""`pytest` tests the eager and CUDA classes. `pytest --xla` tests the XLA classes, in a process of its own.

The process that only hands tests to its workers loads this file too, so torch is imported where it is first needed.
"""

import gc
import os

import pytest

import selection


def pytest_addoption(parser):
    parser.addoption("--xla", action="store_true", help="run the XLA tests, and no others")
    parser.addoption("--oldest", action="store_true", help="run only what another version of torch could change")
    parser.addoption("--every-class", action="store_true", help="run each case both with and without a scaler")


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session):
    os.environ["HF_HUB_OFFLINE"] = "1"  # On import, bitsandbytes would ask the hub for a kernel.
    if session.config.pluginmanager.has_plugin("dsession"):
        return
    gc.disable()  # Imports make millions of objects and little garbage.
    import torch

    from helpers import QUICK_COMPILES

    torch.set_num_threads(1)
    if session.config.getoption("--xla"):
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
        import torch_xla

        torch_xla.device()  # It cannot start after the first backward pass.


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--xla"):
        return selection.has_nothing_for_xla(collection_path) or None
    return collection_path.name == "xla" or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--xla"):
        items[:] = selection.for_xla(items)
    if config.getoption("--oldest"):
        items[:] = selection.for_the_oldest_torch(items)
    elif not config.getoption("--every-class"):
        items[:] = selection.with_the_scaler_in_turns(items)
    items[:] = selection.longest_first(items)


def pytest_generate_tests(metafunc):
    """A test that takes `kind` gets every class, and one that takes `scaled_kind` those with a scaler.

    selection.py then leaves some of the cases out.
    """
    import torch

    from helpers import Kind
    from updaters import (
        Updater,
        UpdaterCuda,
        UpdaterCudaWithScaler,
        UpdaterWithScaler,
        UpdaterXla,
        UpdaterXlaWithScaler,
    )

    if metafunc.config.getoption("--xla"):
        kinds = [Kind(UpdaterXla, "xla"), Kind(UpdaterXlaWithScaler, "xla")]
    else:
        kinds = [Kind(cls, "cpu") for cls in (Updater, UpdaterWithScaler, UpdaterCuda, UpdaterCudaWithScaler)]
        if torch.cuda.is_available():
            kinds += [Kind(UpdaterCuda, "cuda"), Kind(UpdaterCudaWithScaler, "cuda")]
    for name in selection.KIND_FIXTURES & set(metafunc.fixturenames):
        metafunc.parametrize(name, [kind for kind in kinds if name == "kind" or kind.scales], ids=str)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """What earlier files have imported stays for good, and a garbage collection would take a second to look at it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    import torch

    torch.manual_seed(0)
