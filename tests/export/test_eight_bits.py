"""8-bit export of the pocket model, as a user meets it."""

import shutil
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

from onesdaug.bundle import Bundle
from onesdaug.export.quantize import comparison, mixed_precision, static
from onesdaug.export.quantize.calibration import record_runs
from onesdaug.export.quantize.samples import find_samples
from onesdaug.runtime.chain import Chain
from tests.support.builder import builder_log, operations, share_in_8_bits
from tests.support.commands import QUICK, run, run_without_torch_or_network
from tests.support.datasets import GARMENTS, write_garments
from tests.support.encoders import write_encoder
from tests.support.pictures import features, garment, relative

UNSEEN = [garment(name, index) for name in GARMENTS for index in (8, 9)]


@pytest.fixture
def export(cpu_bundle, copy_of, samples):
    """Of the pocket's encoder alone, in INT8."""
    folder = copy_of(cpu_bundle).folder
    options = ("--recipe", "pocket", "--generator", "none", "--precision", "int8")

    def export(*more, target="cpu", samples=samples):
        given = ("--samples", samples) if samples else ()
        return run("export", "--target", target, *options, *given, "--bundle", folder, *more)

    export.folder = folder
    return export


def spread_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))


def test_export_infer_and_bench_run_in_turn(int8_bundle, episode, monkeypatch):
    monkeypatch.chdir(int8_bundle.folder.parent)
    found = run_without_torch_or_network("infer", episode, "--json").json()
    assert (found["backend"], found["precision"][:4]) == ("openvino", "int8")
    assert found["accuracy"] >= found["plain_accuracy"] + 10  # In FP32, 70 against 50.
    timed = run("bench", "--noise", 0.25, 0.5, 0.75, 1.0, "--repeats", 1, "--json").json()
    assert [row["steps"] for row in timed["rows"]] == [2, 5, 9, 20]
    assert timed["systems"]["onesdaug"]["precision"] == found["precision"]


@pytest.mark.parametrize("backend", ["openvino", "cpu"])
def test_the_chain_stays_near_fp32_on_unseen_images(int8_bundle, cpu_bundle, backend):
    found = features(int8_bundle, UNSEEN, backend, noise=0.5)
    expected = features(cpu_bundle, UNSEEN, noise=0.5)
    assert 1e-3 < spread_error(found[:, 0], expected[:, 0]) < 0.1
    assert spread_error(found[:, 1:], expected[:, 1:]) < 0.25


def test_every_graph_is_standard_qdq_with_7_bit_weights_by_channel(int8_bundle, cpu_bundle):
    for name, graph in int8_bundle.manifest.graphs.items():
        path = int8_bundle.path(graph.onnx)
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path).graph
        assert {node.domain for node in model.node} == {""}
        stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.initializer}
        weights = [
            n for n in model.node if n.op_type == "DequantizeLinear" and n.input[0] in stored
        ]
        assert weights
        for node in weights:
            integers, scales = stored[node.input[0]], stored[node.input[1]]
            (axis,) = (attribute.i for attribute in node.attribute)
            peaks = np.abs(np.moveaxis(integers, axis, 0).reshape(len(scales), -1)).max(1)
            assert integers.dtype == np.int8
            assert (peaks == 64).all()  # So two products with bytes cannot saturate 16 bits.
        counts = operations(int8_bundle, name)
        share = sum(n for node, n in counts.items() if "8bit" in node) / sum(counts.values())
        assert graph.quantisation.share == pytest.approx(share, abs=0.01)
        assert share > 0.8
    sizes = [
        sum(f.stat().st_size for f in b.folder.glob("graphs/*/*.data"))
        for b in (int8_bundle, cpu_bundle)
    ]
    assert sizes[0] < sizes[1] / 2


def test_the_first_and_last_layers_and_the_time_embedding_are_left_out(int8_bundle):
    graph = int8_bundle.manifest.graphs["denoise"]
    model = onnx.load(int8_bundle.path(graph.onnx), load_external_data=False).graph
    floats = {t.name for t in model.initializer if t.data_type == onnx.TensorProto.FLOAT}
    assert {"unet.conv_in.weight", "unet.conv_out.weight"} <= floats
    assert "unet.down_blocks.0.resnets.0.time_emb_proj.weight" in floats
    assert "unet.down_blocks.0.resnets.0.conv1.weight" not in floats


def test_the_ranges_come_from_several_noise_levels_on_both_branches(lever_bundle, samples):
    found = find_samples(samples, large=False, random_weights=False)
    assert (len(found.for_ranges), len(found.held_out)) == (17, 5)
    assert {s.identity for s in found.for_ranges}.isdisjoint(s.identity for s in found.held_out)
    for runs in record_runs(lever_bundle, found):
        assert runs.keys() == lever_bundle.manifest.graphs.keys()
        assert len({tuple(one["mix"]) for one in runs["perturb"]}) == 5
        assert {tuple(one["conditioned"]) for one in runs["denoise"]} == {(0, 1)}


@pytest.mark.parametrize("target", ["cpu", "openvino"])
def test_the_worst_layers_go_back_until_the_tolerance_is_met(
    export, cpu_bundle, monkeypatch, target
):
    """One layer is given a range that is so wide that all its inputs round to zero."""
    measure, spoilt = mixed_precision.measure_ranges, []

    def spoiling(marked, layers, runs):
        ranges = measure(marked, layers, runs)
        spoilt.append(layers[3].name)
        ranges[layers[3].node.inputs[0].name, layers[3].is_convolution].highest[:] *= 1000
        return ranges

    monkeypatch.setattr(mixed_precision, "measure_ranges", spoiling)
    said = export(target=target).succeeded().err
    bundle = Bundle.open(export.folder)
    found = bundle.manifest.graphs["encode"].quantisation
    assert found.returned == tuple(spoilt)
    assert f"{found.share:.0%} of its convolution and linear work is in 8 bits" in said
    assert f"by {found.error:.3f} (tolerance 0.1)" in said
    ours, theirs = (features(one, UNSEEN, views=0) for one in (bundle, cpu_bundle))
    assert spread_error(ours, theirs) < 0.1


@pytest.mark.parametrize(("of_bf16", "allowed"), [(0.2, False), (0.0, True)])
def test_the_other_layers_leave_bf16_if_it_causes_the_error(export, monkeypatch, of_bf16, allowed):
    """As on a processor with BF16, whose rounding is made as large as the test says."""
    running = static.running

    @contextmanager
    def with_rounding(mixer, graph, chosen, target):
        bf16 = graph.precision == "bf16" or (chosen and graph.quantisation.allows_bf16)
        gain = 1 + of_bf16 * bool(bf16 and target == "openvino")
        with running(mixer, graph, chosen, "cpu") as run:
            yield lambda inputs: {name: gain * value for name, value in run(inputs).items()}

    monkeypatch.setattr(static, "has_bf16", lambda *_: True)
    monkeypatch.setattr(static, "running", with_rounding)
    export(target="openvino").succeeded()
    bundle = Bundle.open(export.folder)
    found = bundle.manifest.graphs["encode"].quantisation
    assert (found.allows_bf16, found.returned) == (allowed, ())
    with Chain(bundle) as chain:
        chain.device.backend.fastest = "bf16"
        assert chain.run_info.precision() == ("int8+bf16" if allowed else "int8")


def test_a_graph_that_cannot_meet_its_tolerance_stays_unquantised(export, cpu_bundle, monkeypatch):
    monkeypatch.setitem(comparison.TOLERANCES, "encode", 1e-5)
    assert "WARNING: encode stays in fp32" in export().succeeded().err
    bundle = Bundle.open(export.folder)
    assert bundle.manifest.graphs["encode"].precision == "fp32"
    assert relative(*(features(one, UNSEEN, views=0) for one in (bundle, cpu_bundle))) < 1e-5


def test_a_rerun_remakes_nothing_and_other_samples_remake_the_graph(export, samples, tmp_path):
    first = export("--json").json()["manifest"]
    again = export("--json")
    assert again.json()["manifest"] == first
    assert "loading" not in again.err
    assert len(list(export.folder.glob("graphs/*"))) == 1
    others = export("--json", samples=write_garments(tmp_path / "others", 4)).json()["manifest"]
    assert others["graphs"]["encode"]["weights"] != first["graphs"]["encode"]["weights"]


def test_too_few_samples_are_refused_with_the_number_needed(export, tmp_path):
    before = Bundle.open(export.folder)
    export(samples=None).failed(2, "at least 16", "none were given", "--samples")
    few = write_garments(tmp_path / "few", 3)
    shutil.copytree(few / "coat", few / "copies")
    export(samples=few).failed(2, "at least 16 different", "has 15")
    export(samples=tmp_path / "nowhere").failed(2, "does not exist")
    (few / "broken.png").write_bytes(b"not an image")
    export(samples=few).failed(2, "broken.png")
    assert Bundle.open(export.folder) == before


def test_random_weights_need_no_samples():
    found = find_samples(None, large=True, random_weights=True)
    assert len({sample.identity for sample in found.for_ranges + found.held_out}) == 4


@pytest.mark.parametrize("kind", ["convnet", "optimum"])
def test_a_checkpoint_with_a_head_and_an_onnx_file_are_quantised(export, tmp_path, episode, kind):
    encoder, _ = write_encoder(kind, tmp_path / "encoder")
    graph = export("--encoder", encoder, "--json").json()["manifest"]["graphs"]["encode"]
    assert graph["precision"] == "int8"
    assert bool(graph["head"]) == (kind == "convnet")
    assert run("infer", episode, "--bundle", export.folder, "--json").json()["precision"] == "int8"


def test_an_enrolment_records_its_precision_and_works_in_another(
    int8_bundle, enrolled, inferred, queries, tmp_path
):
    file = shutil.copy(enrolled, tmp_path / "classes.zip")
    assert run("enroll", "--out", file, "--json").json()["precision"] == "fp32"
    using = ("--bundle", int8_bundle.folder, "--backend", "cpu", "--json")
    outcome = run("classify", file, queries, *using)
    assert "enrolled in fp32, and this run is in int8" in outcome.err
    for ours, theirs in zip(outcome.json()["predictions"], inferred, strict=True):
        assert ours["distance"] == pytest.approx(theirs["distance"], abs=0.03)
    more = write_garments(tmp_path / "more", 3)
    assert run("enroll", more, "--out", file, *using).json()["precision"] == "fp32, int8"
    replaced = run("enroll", more, "--out", file, "--replace", *using, *QUICK)
    assert replaced.json()["precision"] == "int8"


def test_tensorrt_builds_most_of_the_unet_in_8_bits(trt_8bit_bundle):
    manifest = trt_8bit_bundle.manifest
    assert manifest.engines.keys() == manifest.graphs.keys()
    log = builder_log(trt_8bit_bundle, "denoise")
    assert share_in_8_bits(trt_8bit_bundle, "denoise", log) > 0.8
    assert ("Datatype: FP8" in log) == (manifest.graphs["denoise"].precision == "fp8")


def test_a_gpu_bundle_runs_elsewhere_only_if_it_can(trt_8bit_bundle, cpu_bundle, episode, cuda):
    infer = ("infer", episode, "--bundle", trt_8bit_bundle.folder)
    run(*infer, "--backend", "openvino").failed(2, "not on openvino")
    if trt_8bit_bundle.manifest.graphs["encode"].precision == "fp8":
        run(*infer, "--backend", "cpu").failed(2, "run on trt,")
        run(*infer).failed(2, "Ada", "8.6")
    else:
        ours = features(trt_8bit_bundle, UNSEEN, "cpu", views=0)
        assert spread_error(ours, features(cpu_bundle, UNSEEN, views=0)) < 0.1
