"""`onesdaug pack`, with `classify` as the oracle."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image

from onesdaug.engines import build
from onesdaug.fewshot.predictor import Predictor
from onesdaug.packing import model as packing
from tests.support.commands import run
from tests.support.datasets import GARMENTS, write_garments, write_stripes
from tests.support.packed import packed_answers
from tests.support.pictures import garment


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_garments(Path("photos"), 4)
    write_stripes(Path("new"), [0, 5], 2)
    for number, name in enumerate(GARMENTS * 2):
        garment(name, 5 + number, (28 + 3 * number, 28)).save(f"new/{number}.png")


def commands_for(bundle):
    return lambda line, *more: run(*line.split(), *more, "--bundle", bundle.folder)


def assert_answers_as_classify(onesdaug, tolerance=2e-3):
    """Returns the unknown flags."""
    expected = onesdaug("classify c.zip new --json").json()["predictions"]
    classes, scores, unknown = packed_answers("m.onnx", [one["image"] for one in expected])
    table = np.array([[one["scores"][name] for name in classes] for one in expected])
    assert np.ptp(table) > 0.1
    assert scores == pytest.approx(table, abs=tolerance)
    assert unknown.tolist() == [one["unknown"] for one in expected]
    return set(unknown.tolist())


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ("--head prototype --temperature 20 --threshold off", {False}),
        ("--head prototype --metric cosine --calibrate --threshold 0.3", {False, True}),
        ("--head logistic --logistic-c 50", {False, True}),
        ("--head lda --threshold auto --accept 0.7", {False, True}),
        ("--head ridge --threshold auto --accept 0.7 --unlabelled new", {False, True}),
    ],
)
def test_every_head_gives_the_scores_and_flags_of_classify(cpu_bundle, options, flags):
    onesdaug = commands_for(cpu_bundle)
    onesdaug(f"enroll photos --out c.zip --views 0 {options}").succeeded()
    onesdaug("pack c.zip --out m.onnx").succeeded()
    assert assert_answers_as_classify(onesdaug, 0.01) == flags


@pytest.mark.parametrize(
    "line",
    [
        "enroll photos --out c.zip --threshold auto --accept 0.6",
        "enroll photos --out c.zip --describe hat --describe bag",
        "enroll --out c.zip --describe hat --describe bag --describe coat",
    ],
)
def test_class_names_are_packed_too(edge_bundle, monkeypatch, line):
    # The tiny model's random names would otherwise get no weight.
    monkeypatch.setattr("onesdaug.fewshot.heads.ridge.trust_in_names", lambda *_: 0.8)
    onesdaug = commands_for(edge_bundle)
    onesdaug(line).succeeded()
    onesdaug("pack c.zip --out m.onnx").succeeded()
    assert_answers_as_classify(onesdaug, 0.01)


def test_the_file_is_standard_and_has_the_documented_interface(edge_bundle):
    onesdaug = commands_for(edge_bundle)
    Path("photos/coat").rename('photos/猫 "coat"')
    onesdaug("enroll photos --out c.zip").succeeded()
    found = onesdaug("pack c.zip --out out/m.onnx --samples new --threshold 0.5 --json").json()
    assert {path.name for path in Path("out").iterdir()} == {"m.onnx", "m.classes.json"}
    assert (found["size"], found["check"]["images"]) == (None, 8 + 14)
    onnx.checker.check_model("out/m.onnx", full_check=True)
    stored = onnx.load("out/m.onnx")
    assert {node.domain for node in stored.graph.node} == {""}
    session = ort.InferenceSession("out/m.onnx")
    tensors = [(t.name, t.type, t.shape[1:]) for t in session.get_inputs() + session.get_outputs()]
    assert tensors == [
        ("image", "tensor(uint8)", ["height", "width", 3]),
        ("scores", "tensor(float)", [5]),
        ("unknown", "tensor(bool)", []),
    ]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == found["classes"] == ["ankle-boot", "dress", "shirt", "sneaker", '猫 "coat"']
    batch = np.stack([garment(name, 9, (50, 35)) for name in GARMENTS])
    alone = [session.run(None, {"image": one[None]})[0][0] for one in batch]
    assert session.run(None, {"image": batch})[0] == pytest.approx(np.array(alone), abs=1e-4)


def test_openvino_runs_it_too(edge_bundle):
    from onesdaug.engines.openvino import ov

    onesdaug = commands_for(edge_bundle)
    onesdaug("enroll photos --out c.zip --threshold auto --accept 0.6").succeeded()
    onesdaug("pack c.zip --out m.onnx").succeeded()
    compiled = ov.Core().compile_model("m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found = compiled(np.asarray(Image.open("new/3.png"))[None])
    assert found["scores"] == pytest.approx(packed_answers("m.onnx", ["new/3.png"])[1], abs=0.01)


def test_an_int8_encoder_is_packed_for_a_cpu(int8_bundle):
    onesdaug = commands_for(int8_bundle)
    onesdaug("enroll photos --out c.zip --views 0 --head ridge").succeeded()
    onesdaug("pack c.zip --out m.onnx").succeeded()
    assert_answers_as_classify(onesdaug, 0.15)


def test_the_fixed_size_form_answers_alike_and_builds_for_turing(half_bundle, builder):
    onesdaug = commands_for(half_bundle)
    options = "--backend cpu --views 0 --head ridge --threshold auto --accept 0.7"
    onesdaug(f"enroll photos --out c.zip {options}").succeeded()
    onesdaug("pack c.zip --out any.onnx --backend cpu").succeeded()
    side = onesdaug("pack c.zip --out m.onnx --fixed-size --backend cpu --json").json()["size"]
    paths = [Path(f"{name}.png") for name in GARMENTS]
    for path in paths:
        garment(path.stem, 9, (side, side)).save(path)
    fixed, flexible = packed_answers("m.onnx", paths), packed_answers("any.onnx", paths)
    assert fixed[1] == pytest.approx(flexible[1], abs=1e-3)
    assert fixed[2].tolist() == flexible[2].tolist()

    turing, graph = replace(builder, gpu=None, card="sm75"), half_bundle.manifest.graphs["encode"]
    if turing.library == build.RTX:
        job = build.build_job(half_bundle, graph, turing) | {"onnx": "m.onnx", "engine": "m.engine"}
        build._run_worker(job, graph, turing)
        assert Path("m.engine").stat().st_size > 0


def test_a_classifier_that_needs_views_is_refused(cpu_bundle, enrolled):
    onesdaug = commands_for(cpu_bundle)
    onesdaug("pack --out m.onnx", enrolled).failed(2, "`onesdaug distill`")
    onesdaug("pack --out m.zip", enrolled).failed(2, "ends in .onnx")
    assert not list(Path().glob("m.*"))


def test_views_of_the_examples_alone_are_packed(cpu_bundle):
    onesdaug = commands_for(cpu_bundle)
    onesdaug("enroll photos --out c.zip --views 1 --steps 1 --gate 0 --head ridge").succeeded()
    onesdaug("pack c.zip --out m.onnx").succeeded()
    assert_answers_as_classify(onesdaug, 0.01)


@pytest.mark.parametrize("stage", ["resize", "head"])
def test_a_model_that_fails_its_check_leaves_the_old_file(cpu_bundle, monkeypatch, stage):
    onesdaug, resize, formula = commands_for(cpu_bundle), packing.write_resize, Predictor.formula
    onesdaug("enroll photos --out c.zip --views 0 --head ridge").succeeded()
    if stage == "resize":
        monkeypatch.setattr(
            packing, "write_resize", lambda op, image, how: resize(op, image, how.fitted("pad"))
        )
    else:
        monkeypatch.setattr(Predictor, "formula", lambda self: replace(formula(self), scale=1))
    Path("m.onnx").write_text("old")
    onesdaug("pack c.zip --out m.onnx").failed(1, f"model's {stage} is off", "no file was written")
    assert Path("m.onnx").read_text() == "old"


def test_the_file_has_the_lowest_ir_version_and_its_names_beside_it(cpu_bundle):
    onesdaug = commands_for(cpu_bundle)
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    found = onesdaug("pack c.zip --out m.onnx --json").json()
    assert onnx.load("m.onnx").ir_version == 8  # That of opset 18.
    assert found["classes_file"] == "m.classes.json"
    assert (
        json.loads(Path("m.classes.json").read_text()) == packed_answers("m.onnx", ["new/0.png"])[0]
    )
