import os
import shutil

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # Read on import. No test may need the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("ONESDAUG_BUNDLE", None)
os.environ.pop("ONESDAUG_DEBUG", None)

from onesdaug.bundle import Bundle
from onesdaug.engines.build import find_builder
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.errors import BackendError
from onesdaug.runtime.samples import write_episode
from tests.support.commands import run
from tests.support.fake_cuda import FakeCuda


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


@pytest.fixture(scope="session")
def cpu_bundle(tmp_path_factory):
    """The pocket model in FP32, exported as a user would, to the default folder."""
    folder = tmp_path_factory.mktemp("cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run("export", "--target", "cpu", "--recipe", "pocket").succeeded()
    return Bundle.open(folder / "onesdaug-bundle")


@pytest.fixture(scope="session")
def half_bundle(tmp_path_factory):
    """The pocket model in FP16, for the torch target."""
    folder = tmp_path_factory.mktemp("half") / "bundle"
    run("export", "--target", "torch", "--recipe", "pocket", "--bundle", folder).succeeded()
    return Bundle.open(folder)


@pytest.fixture(scope="session")
def trt_bundle(tmp_path_factory, half_bundle):
    """The same graphs, with real engines."""
    try:
        find_builder()
    except BackendError as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(reason))
    folder = shutil.copytree(half_bundle.folder, tmp_path_factory.mktemp("trt") / "bundle")
    run("export", "--target", "trt", "--recipe", "pocket", "--bundle", folder).succeeded()
    return Bundle.open(folder)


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
