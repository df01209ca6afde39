import functools
import gc
import importlib
import signal
import tempfile
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

from offloadctl.collector import collector_paused
from offloadctl.control.session import Session
from offloadctl.tiers import gpu as gpu_tier
from tests import simulated_gpu
from tests.integrations.ranks import Launcher

ROOT = Path(__file__).parent.parent


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="leave the simulated device out of the process")


def pytest_configure(config):
    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("--real-gpu"):
        return
    # Autograd counts devices at its first backward pass, so this cannot wait for a fixture.
    simulated_gpu.install()
    gpu_tier.DRIVER_LIBRARIES["simgpu"] = simulated_gpu.driver_path()


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--real-gpu") and collection_path.name == "simulated_gpu") or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Freezes what was imported, or else each collection and each of offloadctl's searches would walk it."""
    with collector_paused():
        importlib.import_module("torch._dynamo")  # The first optimizer would.
        collected = yield
    gc.collect()
    gc.freeze()
    return collected


def pytest_runtest_setup(item):
    real = item.config.getoption("--real-gpu")
    if item.get_closest_marker("gpu") and not (real and torch.cuda.is_available()):
        pytest.skip("needs a CUDA device and --real-gpu")
    if item.get_closest_marker("simulated_gpu") and real:
        pytest.skip("the simulated device cannot share a process with a real one")


@contextmanager
def _folder_on_disk(prefix):
    """In the checkout, because the system's temporary folder may be RAM."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=ROOT / "build") as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def swap_folder(monkeypatch):
    with _folder_on_disk("swap-") as parent:
        monkeypatch.setenv("OFFLOADCTL_NVME_PATH", str(parent / "swap"))
        yield parent / "swap"


@pytest.fixture(scope="module")
def module_folder():
    with _folder_on_disk("module-") as folder:
        yield folder


@pytest.fixture(autouse=True)
def _close_wrappers(monkeypatch):
    """A failed test's traceback would keep its optimizers, with their hooks and memory, for later tests."""
    sessions, start = weakref.WeakSet(), Session.start
    monkeypatch.setattr(Session, "start", lambda self, *args: (start(self, *args), sessions.add(self))[0])
    yield
    for session in list(sessions):
        session.close(discard=True)


@pytest.fixture(scope="module")
def run_forked():
    """As `run_child`, in a fork of a process that has imported the scenario's module."""
    with ExitStack() as stack:
        launcher_of = functools.cache(lambda module: stack.enter_context(Launcher(module)))
        yield lambda scenario, **arguments: launcher_of(scenario.__module__).run(
            scenario.__name__, 1, **arguments
        )[0]


GPUS = [
    pytest.param("simgpu:0", marks=pytest.mark.simulated_gpu),
    pytest.param("cuda:0", marks=pytest.mark.gpu),
]


def _checked_device(name):
    device = torch.device(name)
    if device.type != "simgpu":
        yield device
        return
    if any(torch.simgpu.memory_allocated(index) for index in (0, 1)):
        gc.collect()
    simulated_gpu.reset()
    yield device
    violations = simulated_gpu.violations()
    simulated_gpu.reset()
    assert violations == []


@pytest.fixture(params=GPUS)
def gpu(request):
    yield from _checked_device(request.param)


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    yield from _checked_device(request.param)
