import gc
import os
import sys
import tempfile
import zlib
from pathlib import Path

import platformdirs
import pytest

from graphconv.core.errors import DeviceError
from graphconv.planning import options
from graphconv.runtime.discovery import find_gpu


def pytest_addoption(parser):
    parser.addoption("--without-pycuda", action="store_true", help="hide PyCUDA, so cuda-bindings launches")


def pytest_configure(config):
    """Hide the user's tuning store from child processes too, yet share compiled kernels and models."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    kernels = platformdirs.user_cache_path("graphconv") / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    Path(folder.name, "graphconv").mkdir()
    Path(folder.name, "graphconv", "kernels").symlink_to(kernels)
    os.environ.setdefault("HF_HOME", str(platformdirs.user_cache_path("huggingface")))
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or Inductor tries each instruction set, for 15 s
    os.environ["XDG_CACHE_HOME"] = folder.name
    if config.getoption("numprocesses", None):  # a worker's idle threads would spin on the others' cores
        os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
    if config.getoption("--without-pycuda"):
        _hide_pycuda(Path(folder.name, "hiding"))


def _hide_pycuda(folder):
    """Behind an empty package, from child processes too."""
    (folder / "pycuda").mkdir(parents=True)
    (folder / "pycuda" / "__init__.py").touch()
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """By a checksum, as a fixed step would keep meeting the same value of a parameter."""
    for item in items:
        is_sampled = item.get_closest_marker("sampled") and not item.get_closest_marker("gpu")
        if is_sampled and zlib.crc32(item.name.encode()) % 3:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """The collector would otherwise walk through PyTorch and every test's record many times in each test."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def default_store(monkeypatch):
    """Each test has a default tuning store of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache", "tuning.json")
        monkeypatch.setattr(options, "default_store", lambda: path)
        yield path


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            find_gpu(0)
        except DeviceError as error:
            pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
