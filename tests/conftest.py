import os
import shutil

import pytest
from filelock import FileLock

os.environ["HF_HUB_OFFLINE"] = "1"  # Read on import. No test may need the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("ONESDAUG_BUNDLE", None)
os.environ.pop("ONESDAUG_DEBUG", None)
if os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["OMP_NUM_THREADS"] = "1"

import onnxruntime

from onesdaug.bundle import Bundle
from onesdaug.engines.build import find_builder
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.errors import BackendError
from onesdaug.runtime.samples import write_episode
from tests.support.commands import run
from tests.support.fake_cuda import FakeCuda
from tests.support.levers import write_levers

WORKER = os.environ.get("PYTEST_XDIST_WORKER")


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="run the full-size tests too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full_size") and not item.config.getoption("--full-size"):
        pytest.skip("takes many minutes: pass --full-size")
    if item.get_closest_marker("gpu"):
        try:
            describe_gpu()
        except NoGpuError as reason:
            pytest.skip(f"needs an NVIDIA GPU: {reason}")


def exported(factory, target, start=None, recipe=None):
    """Exported as a user would, to the default folder: once, for all of pytest's workers."""
    base = factory.getbasetemp()
    shared = (base.parent if WORKER else base) / f"exported-{target}{'-own' * bool(recipe)}"
    shared.mkdir(exist_ok=True)
    with FileLock(shared / "lock"), pytest.MonkeyPatch.context() as patch:
        patch.chdir(shared)
        if not (shared / "done").exists():
            if start:
                shutil.copytree(start.folder, "onesdaug-bundle", dirs_exist_ok=True)
            run(
                "export", "--target", target, "--recipe", recipe(shared) if recipe else "pocket"
            ).succeeded()
            (shared / "done").touch()
    own = factory.mktemp(target) / "onesdaug-bundle"
    return Bundle.open(shutil.copytree(shared / "onesdaug-bundle", own))


@pytest.fixture(scope="session")
def cpu_bundle(tmp_path_factory):
    """The pocket model in FP32."""
    return exported(tmp_path_factory, "cpu")


@pytest.fixture(scope="session")
def lever_bundle(tmp_path_factory, cpu_bundle):
    """In FP32: pruned, with a LoRA, a tiny VAE and feature reuse."""
    return exported(tmp_path_factory, "cpu", cpu_bundle, write_levers)


@pytest.fixture(scope="session")
def half_bundle(tmp_path_factory):
    """The pocket model in FP16, for the torch target."""
    return exported(tmp_path_factory, "torch")


@pytest.fixture(scope="session")
def trt_bundle(tmp_path_factory, half_bundle):
    """The same graphs, with real engines."""
    try:
        find_builder()
    except BackendError as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(reason))
    return exported(tmp_path_factory, "trt", half_bundle)


@pytest.fixture(scope="session", autouse=True)
def one_thread_a_worker():
    """Two thread pools that spin on the same cores are several times slower than one."""

    class OneThread(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.intra_op_num_threads = 1

    with pytest.MonkeyPatch.context() as patch:
        if WORKER:
            patch.setattr(onnxruntime, "SessionOptions", OneThread)
        yield


@pytest.fixture
def copy_of(tmp_path):
    """A bundle that the test may change."""

    def copy(bundle):
        ignore = shutil.ignore_patterns("cache")
        return Bundle.open(shutil.copytree(bundle.folder, tmp_path / "bundle", ignore=ignore))

    return copy


@pytest.fixture(scope="session")
def episode(tmp_path_factory):
    return write_episode(tmp_path_factory.mktemp("episode"), seed=0)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch)
