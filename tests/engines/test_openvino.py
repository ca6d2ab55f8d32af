import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.engines import loading
from onesdaug.engines.openvino import group_norms, linear_layers, ov
from onesdaug.engines.openvino.backend import OpenVinoBackend
from onesdaug.runtime.chain import Chain
from tests.support.commands import QUICK, run
from tests.support.pictures import features, garment, mixed_images, relative, view


@pytest.fixture
def bf16_bundle(cpu_bundle, copy_of):
    """The openvino target's default. It shares its graphs with the cpu target."""
    folder = copy_of(cpu_bundle).folder
    outcome = run("export", "--target", "openvino", "--recipe", "pocket", "--bundle", folder)
    assert "writing ONNX" not in outcome.succeeded().err
    return Bundle.open(folder)


@pytest.fixture
def compiled(monkeypatch):
    """As on a processor with BF16: each model's kinds of operation, and whether BF16 was asked."""
    models, start, create = [], OpenVinoBackend._start, OpenVinoBackend.__init__

    def with_bf16(self, request):
        create(self, request)
        self.fastest = "bf16"

    def recording(self, floats, stage, more):
        kinds = {node.get_type_name() for node in stage.model.get_ops()}
        models.append((floats == "bf16" and stage.is_network, kinds, stage.model))
        return start(self, "fp32", stage, more)

    monkeypatch.setattr(OpenVinoBackend, "__init__", with_bf16)
    monkeypatch.setattr(OpenVinoBackend, "_start", recording)
    monkeypatch.setattr(OpenVinoBackend, "_cache", lambda *_: None)
    return models


@pytest.mark.parametrize("settings", [{"noise": 0.5}, {"noise": 0.5, "guided_share": 0.4}])
def test_fp32_gives_onnx_runtimes_features_in_any_batch(cpu_bundle, settings):
    images = mixed_images(5)
    expected = features(cpu_bundle, images, **settings)
    assert relative(features(cpu_bundle, images, "openvino", 3, **settings), expected) < 5e-3


def test_feature_reuse_and_the_tiny_vae_run(lever_bundle):
    settings = {"noise": 0.5, "reuse_interval": 2, "guided_share": 0.5}
    expected = features(lever_bundle, [garment()], **settings)
    assert relative(features(lever_bundle, [garment()], "openvino", **settings), expected) < 5e-3


def test_the_default_says_which_precision_ran(bf16_bundle, episode):
    with Chain(bf16_bundle) as chain:
        expected = chain.device.backend.fastest
    options = ("--bundle", bf16_bundle.folder, *QUICK)
    found = run("infer", episode, *options, "--json").json()
    assert (found["backend"], found["precision"]) == ("openvino", expected)
    assert f"in {expected}." in run("infer", episode, *options, "--views", 0).succeeded().out
    on_cpu = run("infer", episode, *options, "--backend", "cpu", "--views", 0, "--json").json()
    assert on_cpu["precision"] == "fp32"


def test_only_the_networks_are_given_bf16(bf16_bundle, compiled):
    with Chain(bf16_bundle, batch_size=1) as chain:
        list(chain.embed([garment()], bf16_bundle.settings(noise=0.25)))
        assert chain.run_info.precision() == "bf16"
    assert all(bf16 == bool(kinds & {"Convolution", "MatMul"}) for bf16, kinds, _ in compiled)
    assert [bf16 for bf16, kinds, _ in compiled if "GridSample" in kinds] == [False]
    # The update takes the predicted noise, the latents, the carried ones and the step's constants.
    updates = [m for bf16, _, m in compiled if not bf16 and any(p.shape == (7,) for p in m.inputs)]
    assert updates
    for model in updates:
        assert sum(list(port.shape) == [1, 4, 8, 8] for port in model.inputs) >= 2


def test_fp32_is_kept_where_it_was_asked_for(cpu_bundle, copy_of, compiled):
    folder = copy_of(cpu_bundle).folder
    features(cpu_bundle, [garment()], "openvino", views=0)
    options = ("--target", "openvino", "--recipe", "pocket", "--keep-fp32", "encode")
    graphs = run("export", *options, "--bundle", folder, "--json").json()["manifest"]["graphs"]
    assert (graphs["encode"]["precision"], graphs["decode"]["precision"]) == ("fp32", "bf16")
    features(Bundle.open(folder), [garment()], views=0)
    assert [bf16 for bf16, _, _ in compiled] == [False, False]


@pytest.mark.parametrize(("error", "passes"), [(0.05, True), (0.2, False)])
def test_the_probe_allows_for_bf16_and_no_more(
    bf16_bundle, compiled, episode, monkeypatch, error, passes
):
    monkeypatch.setattr(loading, "probe_error", lambda *_: error)
    infer = ("infer", episode, "--bundle", bf16_bundle.folder, "--views", 0)
    assert run(*infer).status == (0 if passes else 1)
    run(*infer, "--backend", "cpu").failed(1, "past the tolerance of 0.001")


def with_default(monkeypatch, hint):
    """As on a processor for which OpenVINO's own choice is `hint`, whatever else it lists."""
    get, start = ov.Core.get_property, OpenVinoBackend._start
    properties = {"INFERENCE_PRECISION_HINT": hint, "OPTIMIZATION_CAPABILITIES": ["BF16", "FP16"]}
    monkeypatch.setattr(
        ov.Core, "get_property", lambda core, on, name: properties.get(name) or get(core, on, name)
    )
    monkeypatch.setattr(OpenVinoBackend, "_start", lambda b, _, *rest: start(b, "fp32", *rest))


@pytest.mark.parametrize(
    ("hint", "expected"), [(ov.Type.f32, "fp32"), (ov.Type.bf16, "bf16"), (ov.Type.f16, "fp16")]
)
def test_the_default_precision_is_the_processors_fastest(bf16_bundle, monkeypatch, hint, expected):
    with_default(monkeypatch, hint)
    encode = bf16_bundle.manifest.graphs["encode"]
    with Chain(bf16_bundle) as chain:
        assert chain.run_info.precision() == expected
        large = encode.model_copy(update={"largest_activation": 40_000})
        assert chain.device.backend.precision(large) == expected.replace("fp16", "fp32")


def test_a_graph_that_fails_its_probe_in_16_bits_runs_in_fp32_and_says_so(
    bf16_bundle, episode, monkeypatch
):
    with_default(monkeypatch, ov.Type.f16)
    errors = [0.04, 0.0]
    monkeypatch.setattr(loading, "probe_error", lambda *_: errors.pop(0))
    for _ in range(2):  # The second run remembers both probes.
        found = run("infer", episode, "--bundle", bf16_bundle.folder, "--views", 0, "--json")
        assert found.json()["precision"] == "fp32"
        assert "encode fails its probe in fp16, and runs in fp32" in found.err


def test_group_normalisation_from_channel_sums_gives_the_same_views(cpu_bundle, monkeypatch):
    replaced, replace = [], group_norms._replace
    monkeypatch.setattr(group_norms, "_replace", lambda *a: replaced.append(replace(*a)))
    monkeypatch.setattr(group_norms, "_LARGE", 0)
    monkeypatch.setattr(OpenVinoBackend, "_cache", lambda *_: None)
    for image in (garment(), Image.new("RGB", (32, 32), "white")):
        found, expected = (view(cpu_bundle, image, on, noise=0) for on in ("openvino", "cpu"))
        assert np.abs(found.astype(int) - expected).max() <= 1
    assert len(replaced) > 20


def test_int8_linear_layers_as_convolutions_give_the_same_features(int8_bundle, monkeypatch):
    found, replaced, replace = [], [], linear_layers._replace
    monkeypatch.setattr(linear_layers, "_replace", lambda *a: replaced.append(replace(*a)))
    monkeypatch.setattr(OpenVinoBackend, "_cache", lambda *_: None)
    graph = int8_bundle.manifest.graphs["condition"]
    for slow in (False, True):
        monkeypatch.setattr(linear_layers, "has_slow_int8_products", lambda _, slow=slow: slow)
        with Chain(int8_bundle) as chain:
            inputs = {"picture": int8_bundle.arrays(graph.probe)["picture"]}
            found.append(chain._load("condition").run_once(inputs)["image_kv"])
        assert bool(replaced) == slow
    assert relative(*found) < 0.02


def test_int8_linear_weights_are_stored_in_the_order_of_the_kernels(int8_bundle):
    """Otherwise a transposed copy of them stays in memory beside the kernels' own."""
    graph = int8_bundle.manifest.graphs["denoise"]
    model = ov.Core().read_model(int8_bundle.path(graph.onnx))
    model.reshape({name: list(spec.full_shape(1, 2)) for name, spec in graph.inputs.items()})
    products = [node for node in model.get_ops() if node.get_type_name() == "MatMul"]
    linear = [node for node in products if linear_layers._int8_weight(node.input_value(1))]
    assert linear
    assert all(node.get_attributes()["transpose_b"] for node in linear)


def test_importing_and_running_openvino_sends_no_telemetry(int8_bundle, episode, tmp_path):
    """With a stand-in for the package that would send it, which notes that it was imported."""
    (tmp_path / "openvino_telemetry.py").write_text("print('TELEMETRY'); raise ImportError")

    def output(script, *arguments):
        given = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(
            given, cwd=tmp_path, capture_output=True, text=True, check=True
        ).stdout

    assert "TELEMETRY" in output("import openvino")
    infer = ("infer", episode, "--bundle", int8_bundle.folder, "--views", 0, "--json")
    found = json.loads(output("from onesdaug.cli.main import main; main()", *infer))
    assert found["backend"] == "openvino"


@pytest.mark.skipif(sys.platform != "linux", reason="only there are the pages dropped")
def test_the_weights_file_does_not_stay_in_memory_beside_their_copy(cpu_bundle, copy_of):
    bundle = copy_of(cpu_bundle)
    weights = bundle.manifest.graphs["denoise"].weights
    with Chain(bundle, "openvino", 1) as chain:
        list(chain.embed([garment()], bundle.settings(steps=1, views=1)))
        maps = psutil.Process().memory_maps()
    assert sum(one.rss for one in maps if one.path == str(bundle.path(weights))) < weights.size / 2


def test_a_damaged_graph_is_named(int8_bundle, copy_of, episode):
    bundle = copy_of(int8_bundle)
    weights = bundle.path(bundle.manifest.graphs["encode"].weights)
    weights.write_bytes(np.roll(np.frombuffer(weights.read_bytes(), np.uint8), 1).tobytes())
    run("infer", episode, "--bundle", bundle.folder).failed(2, weights.name, "has changed")
