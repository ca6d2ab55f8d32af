import gc
import json
import os
import shutil
from contextlib import ExitStack
from itertools import count

import pytest
from filelock import FileLock

os.environ["HF_HUB_OFFLINE"] = "1"  # Read on import. No test may need the network.
# The fetched models stay where they are, although each test gets a cache folder of its own.
os.environ.setdefault(
    "HF_HOME", os.path.expanduser(f"{os.getenv('XDG_CACHE_HOME', '~/.cache')}/huggingface")
)
os.environ.pop("ONESDAUG_BUNDLE", None)
os.environ.pop("ONESDAUG_DEBUG", None)
if os.environ.get("PYTEST_XDIST_WORKER"):
    # Two thread pools that spin on the same cores are several times slower than one.
    os.environ["OMP_NUM_THREADS"] = "1"

import logging

from onesdaug.bundle import Bundle
from onesdaug.bundle.pocket import unpack_pocket_bundle
from onesdaug.engines.build import find_builder
from onesdaug.engines.cuda import NoGpuError, describe_gpu
from onesdaug.errors import BackendError
from onesdaug.inputs.samples import write_episode
from tests.support.commands import QUICK, run
from tests.support.datasets import GARMENTS, write_garments, write_samples
from tests.support.fake_cuda import FakeCuda
from tests.support.levers import write_levers
from tests.support.pictures import garment
from tests.support.text_models import write_edge_recipe

WORKER = os.environ.get("PYTEST_XDIST_WORKER")


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="run the full-size tests too")
    parser.addoption("--slow", action="store_true", help="run the slow tests of rare options too")


def pytest_collection_finish():
    # The model libraries are loaded by now. Export collects garbage after every graph, and would
    # walk their millions of objects each time.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _user_caches(tmp_path_factory):
    """Folders that stand for the user's cache folder. The first is for the shared fixtures."""
    root = tmp_path_factory.mktemp("user-caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "shared"))
        yield (root / str(number) for number in count())


@pytest.fixture(autouse=True)
def user_cache(_user_caches, monkeypatch):
    """Where this test's features are kept. It starts empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := next(_user_caches)))
    return home / "onesdaug"


def pytest_runtest_setup(item):
    if item.get_closest_marker("full_size") and not item.config.getoption("--full-size"):
        pytest.skip("takes many minutes: pass --full-size")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("is slow, and tests a rare option: pass --slow")
    if item.get_closest_marker("gpu"):
        try:
            describe_gpu()
        except NoGpuError as reason:
            pytest.skip(f"needs an NVIDIA GPU: {reason}")


def exported(factory, target, start=None, recipe=None, precision=None):
    """Exported as a user would, to the default folder: once, for all of pytest's workers."""
    base = factory.getbasetemp()
    name = f"exported-{target}-{precision}{f'-{recipe.__name__}' if recipe else ''}"
    shared = (base.parent if WORKER else base) / name
    shared.mkdir(exist_ok=True)
    with FileLock(shared / "lock"), pytest.MonkeyPatch.context() as patch:
        patch.chdir(shared)
        if not (shared / "done").exists():
            if start:
                shutil.copytree(start.folder, "onesdaug-bundle", dirs_exist_ok=True)
            options = ["--target", target, "--recipe", recipe(shared) if recipe else "pocket"]
            if recipe is write_edge_recipe:
                options += ["--precision", "fp32"]
            if precision:
                options += [
                    "--precision",
                    precision,
                    "--samples",
                    write_samples(shared / "samples"),
                ]
                # Seeking overflow on the samples too would trace every graph again.
                patch.setattr("onesdaug.export.pipeline._OVERFLOW_SAMPLES", 0)
            run("export", *options).succeeded()
            (shared / "done").touch()
    own = factory.mktemp(target) / "onesdaug-bundle"
    return copied(Bundle.open(shared / "onesdaug-bundle"), own)


def copied(bundle, folder, ignore=None):
    """A copy that still knows where its models are, since their paths are stored as relative."""
    shutil.copytree(bundle.folder, folder, ignore=ignore)
    Bundle(folder, Bundle.open(bundle.folder).manifest).save()
    return Bundle.open(folder)


@pytest.fixture(scope="session")
def cpu_bundle(tmp_path_factory):
    """The pocket model in FP32."""
    return exported(tmp_path_factory, "cpu")


@pytest.fixture(scope="session")
def shipped_bundle(tmp_path_factory):
    return unpack_pocket_bundle(tmp_path_factory.mktemp("shipped") / "bundle")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def lever_bundle(tmp_path_factory, cpu_bundle):
    """In FP32: pruned, with a LoRA, a tiny VAE and feature reuse."""
    return exported(tmp_path_factory, "cpu", cpu_bundle, write_levers)


@pytest.fixture(scope="session")
def edge_bundle(tmp_path_factory):
    """The edge recipe with a tiny, random SigLIP."""
    return exported(tmp_path_factory, "cpu", recipe=write_edge_recipe)


@pytest.fixture(scope="session")
def half_bundle(tmp_path_factory):
    """The pocket model in FP16, for the torch target."""
    return exported(tmp_path_factory, "torch")


@pytest.fixture(scope="session")
def int8_bundle(tmp_path_factory, cpu_bundle):
    """The pocket model in INT8, for the openvino target."""
    return exported(tmp_path_factory, "openvino", cpu_bundle, precision="int8")


@pytest.fixture(scope="session")
def builder():
    try:
        return find_builder()
    except BackendError as reason:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def trt_bundle(tmp_path_factory, half_bundle, builder):
    """The graphs of `half_bundle`, with real engines."""
    return exported(tmp_path_factory, "trt", half_bundle)


@pytest.fixture(scope="session", params=["int8", pytest.param("fp8", marks=pytest.mark.slow)])
def trt_8bit_bundle(request, tmp_path_factory, half_bundle, builder):
    return exported(tmp_path_factory, "trt", half_bundle, precision=request.param)


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture
def copy_of(tmp_path):
    """A bundle that the test may change."""

    def copy(bundle):
        return copied(bundle, tmp_path / "bundle", shutil.ignore_patterns("cache"))

    return copy


@pytest.fixture(scope="session")
def episode(tmp_path_factory):
    return write_episode(tmp_path_factory.mktemp("episode"), seed=0)


@pytest.fixture(scope="session")
def support(tmp_path_factory):
    """A folder per class, with two examples in each."""
    return write_garments(tmp_path_factory.mktemp("support"), 2)


@pytest.fixture(scope="session")
def queries(tmp_path_factory):
    """Seven other images, in the order of their names. One is small enough for the upscaler."""
    folder = tmp_path_factory.mktemp("queries")
    for index, size in enumerate([(28, 28)] * 5 + [(8, 8), (60, 40)]):
        garment(GARMENTS[index % 5], 5 + index, size).save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="session")
def enrolled(tmp_path_factory, cpu_bundle, support):
    """With quick views. A test that changes it must copy it."""
    path = tmp_path_factory.mktemp("enrolled") / "classes.zip"
    run("enroll", support, "--out", path, "--bundle", cpu_bundle.folder, *QUICK).succeeded()
    return path


@pytest.fixture(scope="session")
def inferred(tmp_path_factory, cpu_bundle, support, queries):
    """What `infer` predicts for those queries."""
    path = tmp_path_factory.mktemp("inferred") / "episode.json"
    classes = {name: str(support / name) for name in reversed(GARMENTS)}
    path.write_text(json.dumps({"support": classes, "query": str(queries)}))
    return run("infer", path, "--bundle", cpu_bundle.folder, "--json", *QUICK).json()["predictions"]


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch)


class Heard(logging.Handler):
    def __init__(self):
        super().__init__(logging.INFO)
        self.clear()

    def clear(self):
        self.notes, self.warnings = [], []

    def emit(self, record):
        kind = self.warnings if record.levelno >= logging.WARNING else self.notes
        kind.append(record.getMessage())


@pytest.fixture
def heard():
    """The library's notes and warnings."""
    library, handler = logging.getLogger("onesdaug"), Heard()
    library.addHandler(handler)
    library.setLevel(logging.INFO)
    yield handler
    library.removeHandler(handler)
    library.setLevel(logging.NOTSET)
