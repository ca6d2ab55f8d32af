"""The TensorRT backend, driven through the strict doubles."""

import gc
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest

from onesdaug.bundle import Bundle
from onesdaug.engines import cuda as cuda_module
from onesdaug.engines.base import Buffer
from onesdaug.engines.cuda import CudaMemory
from onesdaug.runtime.chain import Chain
from tests.support import fake_tensorrt
from tests.support.commands import run
from tests.support.fake_cuda import FakeCuda, Status
from tests.support.fake_tensorrt import FakeTensorRT
from tests.support.pictures import features, mixed_images, relative

QUICK = {"noise": 0.25, "views": 2}


def with_engines(bundle, **changes):
    engines = {n: e.model_copy(update=changes) for n, e in bundle.manifest.engines.items()}
    changed = Bundle(bundle.folder, bundle.manifest.model_copy(update={"engines": engines}))
    changed.save()
    return changed


@pytest.fixture
def bundle(trt_bundle, copy_of):
    return with_engines(copy_of(trt_bundle), library="tensorrt_rtx", gpu=None)


@pytest.fixture
def trt(bundle, cuda, monkeypatch):
    """Whatever the test does, the backend must leave nothing behind."""
    fake = FakeTensorRT(cuda, bundle, monkeypatch)
    yield fake
    gc.collect()
    assert fake.faults == []
    cuda.assert_released()


def infer(episode, bundle, views=1):
    options = ("--noise", 0.25, "--views", views, "--json")
    return run("infer", episode, "--bundle", bundle.folder, *options)


@pytest.mark.parametrize("library", ["tensorrt_rtx", "tensorrt"])
def test_features_equal_those_of_the_cpu_backend(bundle, cuda, monkeypatch, library):
    bundle = with_engines(bundle, library=library)
    trt = FakeTensorRT(cuda, bundle, monkeypatch)
    images = mixed_images(7)
    found = features(bundle, images, batch_size=3, **QUICK)
    assert relative(found, features(bundle, images, "cpu", batch_size=3, **QUICK)) < 1e-3
    assert {name for name, _, _ in trt.launches} == set(bundle.manifest.graphs)
    assert trt.faults == []
    cuda.assert_released()


def test_steady_state_allocates_nothing_and_takes_one_graph_a_loop_and_one_wait_a_batch(
    bundle, trt, cuda
):
    settings, images = bundle.settings(**QUICK), mixed_images(11)
    with Chain(bundle, batch_size=4) as chain:
        list(chain.embed(images, settings))
        before = cuda.allocations, cuda.captures, cuda.synchronisations + 3, cuda.graph_launches + 6
        trt.launches.clear()
        list(chain.embed(images, settings))
        assert (
            cuda.allocations,
            cuda.captures,
            cuda.synchronisations,
            cuda.graph_launches,
        ) == before
        assert "denoise" not in {name for name, _, _ in trt.launches}
        assert len({workspace for _, _, workspace in trt.launches}) == 1
    assert cuda.streams_made == 1


def test_recorded_loops_follow_new_settings_batches_and_working_memory(bundle, trt, cuda):
    """Each is compared with a chain that has recorded nothing."""
    changes = [(1, {}), (1, {"guidance": 7}), (1, {"noise": 0.3}), (3, {}), (1, {"seed": 1})]
    with Chain(bundle, batch_size=3) as chain, Chain(bundle, "cpu", 3) as direct:
        for count, change in changes:
            settings, images = bundle.settings(**QUICK | change), mixed_images(count)
            found, expected = (
                [e.features for e in c.embed(images, settings)] for c in (chain, direct)
            )
            assert relative(found, expected) < 2e-3
    assert cuda.captures == 4  # Two step counts, a larger batch, and then the first again.


def test_the_next_images_are_read_while_the_gpu_has_work(bundle, trt, cuda):
    busy = []

    def images():
        for _ in range(4):
            busy.append(any(cuda.queues.values()))
            yield mixed_images(1)[0]

    with Chain(bundle, batch_size=1) as chain:
        list(chain.embed(images(), bundle.settings(**QUICK)))
    assert busy == [False, True, True, True]


@pytest.mark.parametrize(
    "replayed", [lambda work: [], lambda work: work[:1], lambda work: work[::-1]]
)
def test_a_cuda_graph_that_differs_from_its_launches_is_refused(
    bundle, trt, cuda, episode, replayed
):
    cuda.replayed = replayed
    infer(episode, bundle, 2).failed(1, "CUDA graph of denoise is off", "ONESDAUG_NO_CUDA_GRAPHS=1")


def test_kernels_that_never_repeat_exactly_do_not_fail_the_recording(bundle, trt, cuda):
    random = np.random.default_rng(0)

    def jitter(name, outputs):
        if name == "denoise":
            outputs["next_latents"] += random.normal(0, 0.005, outputs["next_latents"].shape)

    trt.tamper = jitter
    features(bundle, mixed_images(1), noise=0.25, views=3)
    assert cuda.graph_launches == 2


def test_a_failed_capture_names_the_way_out_and_that_works(bundle, trt, cuda, episode, monkeypatch):
    trt.refuse = "capture"
    infer(episode, bundle, 2).failed(1, "could not be recorded", "ONESDAUG_NO_CUDA_GRAPHS=1")
    monkeypatch.setenv("ONESDAUG_NO_CUDA_GRAPHS", "1")
    features(bundle, mixed_images(1), **QUICK)
    assert cuda.graph_launches == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_in_the_first_step_of_a_recorded_loop_is_seen_at_its_end(bundle, trt, cuda, value):
    spoiled = []

    def spoil_once(name, outputs):
        if name == "denoise" and not spoiled:
            spoiled.append(name)
            outputs["next_latents"].flat[0] = value

    with Chain(bundle, batch_size=1) as chain:
        list(chain.embed(mixed_images(1), bundle.settings(**QUICK)))
        trt.tamper = spoil_once
        with pytest.raises(ArithmeticError, match="denoise stage"):
            list(chain.embed(mixed_images(1), bundle.settings(**QUICK)))
    assert cuda.graph_launches == 3


def test_copies_survive_a_staging_block_that_is_too_small(bundle, trt, monkeypatch):
    expected = features(bundle, mixed_images(3), **QUICK)
    monkeypatch.setattr(cuda_module, "_STAGING_BYTES", 512)
    assert np.array_equal(features(bundle, mixed_images(3), **QUICK), expected)


def test_kernels_are_compiled_and_probes_run_on_first_load_only(bundle, trt, episode):
    first = infer(episode, bundle)
    assert first.json()["backend"] == "tensorrt-rtx"
    compiled = list(trt.compiled)
    assert {one[0] for one in compiled} == {"condition", "decode", "denoise", "encode", "perturb"}
    assert "compiling the denoise kernels" in first.err
    assert "checking denoise against its probe" in first.err
    launches = len(trt.launches)
    second = infer(episode, bundle)
    assert second.json() == first.json()
    assert trt.compiled == compiled
    assert (
        len(trt.launches) == 2 * launches - 6
    )  # The denoise probe runs with two branches and one.


def test_kernels_are_saved_by_a_chain_that_is_never_closed(bundle, trt):
    with Chain(bundle, batch_size=1) as chain:
        list(chain.embed(mixed_images(1), bundle.settings(**QUICK)))
        assert len(list(bundle.cache.glob("*.kernels"))) == 5


def test_after_warming_up_no_batch_size_compiles_allocates_or_records(bundle, trt, cuda):
    settings = bundle.settings(views=2, steps=1)
    with Chain(bundle, batch_size=6) as chain, Chain(bundle, "cpu", 1) as unpadded:
        chain.warm_up(settings)
        before = len(trt.compiled), cuda.allocations, cuda.captures
        for count in range(1, 8):
            found, expected = (
                [one.features for one in c.embed(mixed_images(count), settings)]
                for c in (chain, unpadded)
            )
            assert relative(found, expected) < 1e-2
        assert (len(trt.compiled), cuda.allocations, cuda.captures) == before
    assert {batch for _, batch, _ in trt.launches} == {1, 2, 4, 6}


def test_tensorrts_warnings_go_to_standard_error(bundle, trt, episode):
    said = infer(episode, bundle, 0)
    assert said.json()["predictions"]
    assert "TensorRT: this is a double" in said.err
    assert "a runtime was made" not in said.err


def test_the_real_tensorrt_takes_that_logger():
    pytest.importorskip("tensorrt_rtx")
    script = (
        "import tensorrt_rtx as trt; from onesdaug.engines.tensorrt import _logger;"
        "builder = trt.Builder(_logger(trt));"
        "config = builder.create_builder_config();"
        "builder.build_serialized_network(builder.create_network(), config)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "")
    assert re.search("TensorRT: .*at least one output", ended.stderr)


@pytest.mark.parametrize(
    ("card", "graph", "phrase"),
    [
        (
            (7, 5),
            "encode",
            "(compute capability 7.5), so export again with --target cuda",
        ),
        ((8, 6), "denoise", "does not fuse FP32 attention"),
        ((8, 6), "encode", "Export again with --keep-fp32 encode."),
    ],
)
def test_the_advice_after_a_nan_fits_the_card(bundle, trt, cuda, episode, card, graph, phrase):
    cuda.gpu = (b"Fake RTX", *card)
    trt.tamper = lambda name, outputs: name == graph and outputs["health"].fill(np.nan)
    infer(episode, with_engines(bundle, cards=("sm75", "sm86"))).failed(1, phrase)


def test_portable_engines_are_refused_on_turing(bundle, trt, cuda, episode):
    cuda.gpu = (b"Old RTX", 7, 5)
    infer(episode, bundle).failed(1, "for Ampere and later cards", "onesdaug build")


def test_a_damaged_kernel_cache_is_replaced(bundle, trt):
    features(bundle, mixed_images(1), views=0)
    (kernels,) = bundle.cache.glob("*.kernels")
    kernels.write_bytes(b"junk")
    features(bundle, mixed_images(1), views=0)
    assert kernels.read_bytes() == b"kernels:('encode', 1, 2)"
    written = kernels.stat().st_ino
    features(bundle, mixed_images(1), views=0)
    assert kernels.stat().st_ino == written


def test_a_bundle_whose_cache_cannot_be_written_still_runs(bundle, trt, episode):
    bundle.cache.write_text("a file in the folder's place")
    assert "each run compiles kernels" in infer(episode, bundle).succeeded().err


def test_another_gpu_is_probed_again(bundle, trt, cuda, episode):
    infer(episode, bundle).succeeded()
    cuda.gpu = (b"Other RTX", 8, 9)
    assert "checking denoise against its probe" in infer(episode, bundle).succeeded().err


@pytest.mark.parametrize(
    ("graph", "output"),
    [
        ("condition", "image_kv"),
        ("perturb", "latents"),
        ("denoise", "next_latents"),
        ("decode", "picture"),
        ("decode", "image"),
        ("encode", "features"),
    ],
)
def test_an_engine_with_a_solid_output_fails_its_probe(bundle, trt, episode, graph, output):
    def flatten(name, outputs):
        if name == graph:
            outputs[output][...] = outputs[output].mean()

    trt.tamper = flatten
    for _ in range(2):  # A failed check is not remembered as passed.
        infer(episode, bundle).failed(1, f"the {graph} engine is off by", f"--keep-fp32 {graph}")


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"version": "0.9.1"}, ["built with tensorrt-rtx 0.9.1", "is installed"]),
        ({"cards": ("sm89",)}, ["built for sm89", "this GPU is Fake RTX"]),
        ({"gpu": "Old (compute capability 7.5)"}, ["for Old (", "this GPU is Fake RTX"]),
    ],
)
def test_engines_from_elsewhere_give_both_values_and_the_command(
    bundle, trt, episode, change, phrases
):
    infer(episode, with_engines(bundle, **change)).failed(1, *phrases, "onesdaug build --bundle")


@pytest.mark.parametrize(
    ("call", "phrase"),
    [("deserialize", "could not load"), ("context", "could not prepare"), ("launch", "refused")],
)
def test_a_refusal_by_tensorrt_names_the_engine(bundle, trt, episode, call, phrase):
    trt.refuse = call
    infer(episode, bundle).failed(1, phrase, "encode engine")


def test_an_engine_of_another_graph_is_refused(bundle, trt, episode):
    engines = bundle.manifest.engines | {"condition": bundle.manifest.engines["encode"]}
    Bundle(bundle.folder, bundle.manifest.model_copy(update={"engines": engines})).save()
    infer(episode, bundle).failed(1, "The condition engine has image as", "the manifest has None")


def test_an_altered_engine_is_refused(bundle, trt, episode):
    infer(episode, bundle).succeeded()
    path = bundle.folder / bundle.manifest.engines["decode"].file.path
    path.write_bytes(path.read_bytes()[::-1])
    infer(episode, bundle).failed(2, path.name, "has changed")


def test_a_full_gpu_names_the_option_to_lower(bundle, trt, cuda, episode):
    cuda.capacity = 100_000
    infer(episode, bundle).failed(1, "out of memory", "--batch-size")


def test_the_bench_reports_the_gpu(bundle, trt):
    found = run(
        "bench", "--bundle", bundle.folder, "--noise", 0.25, "--repeats", 1, "--json"
    ).json()
    assert found["device"] == "Fake RTX (compute capability 8.6)"
    assert found["systems"]["onesdaug"]["libraries"]["CUDA driver"] == "13.0"
    assert 0 < found["rows"][0]["peak_mib"] < 1
    assert found["rows"][0]["images_per_second"] > 0


def test_without_a_gpu_the_error_gives_the_flag_and_the_flag_works(trt_bundle, cuda, episode):
    cuda.gpu = None
    infer(episode, trt_bundle).failed(1, "needs an NVIDIA GPU", "--backend cpu")
    found = run(
        "infer", episode, "--bundle", trt_bundle.folder, "--backend", "cpu", "--views", 0, "--json"
    )
    assert found.json()["backend"] == "onnxruntime-cpu"


class TestTheDoubles:
    def test_they_catch_what_a_gpu_would_let_pass(self, cuda):
        memory = CudaMemory()
        buffer = Buffer(memory.allocate(16), (4,), np.dtype("float32"))
        early = np.zeros(4, np.float32)
        memory.upload(buffer, np.ones(4, np.float32))
        memory.download(buffer, early)
        assert not early.any()
        with pytest.raises(AssertionError, match="while work is queued"):
            cuda.cudaFree(buffer.pointer)
        memory.synchronize()
        assert early.all()
        memory.download(Buffer(buffer.pointer + 4, (4,), buffer.dtype), early)
        with pytest.raises(AssertionError, match="not in a live allocation"):
            memory.synchronize()
        memory.download(Buffer(memory.allocate(16), (4,), buffer.dtype), early)
        with pytest.raises(AssertionError, match="read before it is written"):
            memory.synchronize()

    def test_cuda_calls_have_the_signatures_of_the_real_bindings(self):
        real = pytest.importorskip("cuda.bindings.runtime")
        functions = [
            n for n, f in vars(FakeCuda).items() if n.startswith("cuda") and inspect.isfunction(f)
        ]
        assert len(functions) == 18
        for name in functions:
            ours = list(inspect.signature(getattr(FakeCuda(), name)).parameters)
            assert ours == list(inspect.signature(getattr(real, name)).parameters), name
        assert {*Status.__members__} <= {*real.cudaError_t.__members__}
        for enum in (FakeCuda.cudaMemcpyKind, FakeCuda.cudaStreamCaptureMode):
            assert {*enum.__members__} <= {*getattr(real, enum.__name__).__members__}

    @pytest.mark.parametrize(
        "name", ["Runtime", "ICudaEngine", "IRuntimeConfig", "IRuntimeCache", "IExecutionContext"]
    )
    def test_tensorrt_members_exist_in_the_real_bindings(self, name):
        real = getattr(pytest.importorskip("tensorrt_rtx"), name)
        members = {member for member in vars(getattr(fake_tensorrt, name)) if member[0] != "_"}
        assert members
        assert members <= set(dir(real))

    @pytest.mark.parametrize("enum", [fake_tensorrt.Allocation, fake_tensorrt.Specialisation])
    def test_tensorrt_constants_exist_in_the_real_bindings(self, enum):
        real = getattr(pytest.importorskip("tensorrt_rtx"), enum.__name__)
        assert {*enum.__members__} <= {*real.__members__}
