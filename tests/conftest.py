import gc
import os
import tempfile
from types import SimpleNamespace

import pytest
import torch


def pytest_configure(config):
    """Give the emulator one folder for this run's builds, which workers and their children inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="aoquant-builds-")
        config.add_cleanup(folder.cleanup)
        os.environ["AOQUANT_TEST_BUILDS"] = folder.name


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make lives as long as the run, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    """After an error such as an illegal address every CUDA call fails, so an xdist worker makes way for a new one."""
    if hasattr(item.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def marlin_device(request, monkeypatch):
    """A device on which the CUDA kernels run: the CPU with an emulator of them, and a GPU if there is one."""
    if request.param == "cuda":
        return torch.device("cuda", 0)
    from tests.kernels.cuda.emulator import emulate

    emulate(monkeypatch)
    return torch.device("cpu")


@pytest.fixture
def fused_device(marlin_device, monkeypatch):
    """A device on which the engine takes the fused runner. On the CPU, a graph's replay runs its Python again."""
    from aoquant.engine import graphs

    if marlin_device.type == "cpu":
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(graphs, "capture", lambda run, keep, *_: SimpleNamespace(replay=lambda: keep(run())))
    return marlin_device
