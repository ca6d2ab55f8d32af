"""A classifier that was taught with `edge` on a CPU, on its way to TensorRT."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as tf

from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import load_recipe
from onesdaug.engines import build
from tests.support.commands import run
from tests.support.text_models import write_edge_recipe


@pytest.fixture
def taught(support, tmp_path, monkeypatch):
    """The options that export its encoder. The INT8 bundle and `c.zip` are in this folder."""
    monkeypatch.chdir(tmp_path)
    options = ["--recipe", write_edge_recipe(tmp_path)]
    run("export", *options, "--target", "cpu", "--precision", "int8").succeeded()
    run("enroll", support, "--out", "c.zip").succeeded()
    return options


def advised(outcome):
    return re.search(r"repeat its export with `(.*?)`", " ".join(outcome.err.split()))[1].split()


def test_the_enrolment_answers_alike_from_the_bundle_that_build_advises(taught, queries, builder):
    def scores(*options):
        found = run("classify", "c.zip", queries, "--json", *options).json()["predictions"]
        return [score for one in found for score in one["scores"].values()]

    before = scores()
    run("export", *taught, *advised(run("build").failed(2, "not on trt"))).succeeded()
    assert Bundle.open(Path("onesdaug-bundle")).manifest.engines.keys() == {"encode", "text"}
    assert max(before) - min(before) > 0.1
    assert scores("--backend", "cpu") == pytest.approx(before, abs=0.05)


def test_a_fixed_size_file_builds_or_is_refused_with_the_way_to_one(taught, builder):
    pack = ["pack", "c.zip", "--out", "m.onnx", "--fixed-size"]
    refused = run(*pack).failed(2, "TensorRT")
    assert not Path("m.onnx").exists()
    run("export", *taught, *advised(refused)).succeeded()
    run(*pack, "--bundle", "fp16").succeeded()
    bundle = Bundle.open(Path("fp16"))
    graph = bundle.manifest.graphs["encode"]
    if builder.library == build.RTX:
        builder = replace(builder, gpu=None, card="sm75")  # The card with the most limits.
    job = build.build_job(bundle, graph, builder) | {"onnx": "m.onnx", "engine": "m.engine"}
    build._run_worker(job, graph, builder)
    assert Path("m.engine").stat().st_size > 0


def test_the_advice_for_the_built_in_recipe_is_a_whole_command(edge_bundle):
    manifest = edge_bundle.manifest.model_copy(update={"recipe": load_recipe("edge")})
    advice = Bundle(edge_bundle.folder, manifest).how_to_export("--target trt")
    assert advice == "run `onesdaug export --recipe edge --target trt`"


def test_siglips_pooling_needs_little_working_memory(tmp_path, builder):
    """One block of SigLIP-base, which has the activations of twelve."""
    torch.manual_seed(0)
    tf.SiglipVisionModel(tf.SiglipVisionConfig(num_hidden_layers=1)).save_pretrained(tmp_path)
    tf.SiglipImageProcessorPil().save_pretrained(tmp_path)
    given = ["--recipe", "edge", "--encoder", tmp_path, "--bundle", tmp_path / "bundle"]
    manifest = json.loads(run("export", "--target", "trt", *given, "--json").out)["manifest"]
    assert manifest["engines"].keys() == manifest["graphs"].keys()  # The small network's too.
    assert manifest["graphs"]["encode"]["max_batch"] == 32
    assert manifest["engines"]["encode"]["activation_bytes"] < 400e6
