"""`pytest` tests the eager and CUDA classes. `pytest --xla` tests the XLA classes, in a process of its own."""

import os

import pytest
import torch

from helpers import QUICK_COMPILES, Kind
from updaters import Updater, UpdaterCuda, UpdaterCudaWithScaler, UpdaterWithScaler, UpdaterXla, UpdaterXlaWithScaler

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--xla", action="store_true", help="run the XLA tests, and no others")


def pytest_configure(config):
    os.environ["HF_HUB_OFFLINE"] = "1"  # On import, bitsandbytes would ask the hub for a kernel.
    if config.getoption("--xla"):
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
        import torch_xla

        torch_xla.device()  # It cannot start after the first backward pass.


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "xla" and not config.getoption("--xla") else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--xla"):
        items[:] = [item for item in items if item.path.parent.name == "xla" or _kind_fixtures(item)]


def _kind_fixtures(item):
    return {"kind", "scaled_kind"} & set(getattr(item, "fixturenames", ()))


def pytest_generate_tests(metafunc):
    """A test that takes `kind` runs on every class, and one that takes `scaled_kind` on those with a scaler."""
    if metafunc.config.getoption("--xla"):
        kinds = [Kind(UpdaterXla, "xla"), Kind(UpdaterXlaWithScaler, "xla")]
    else:
        kinds = [Kind(cls, "cpu") for cls in (Updater, UpdaterWithScaler, UpdaterCuda, UpdaterCudaWithScaler)]
        if torch.cuda.is_available():
            kinds += [Kind(UpdaterCuda, "cuda"), Kind(UpdaterCudaWithScaler, "cuda")]
    for name in _kind_fixtures(metafunc):
        metafunc.parametrize(name, [kind for kind in kinds if name == "kind" or kind.scales], ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
