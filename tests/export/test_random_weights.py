"""Bundles in which some models are random, and the runs that they allow."""

import json
from dataclasses import replace

import numpy as np
import pytest

from onesdaug import Classifier, InputError, load_bundle
from onesdaug.bundle import Bundle
from onesdaug.bundle.caveats import graphs_of
from onesdaug.bundle.recipe import load_recipe
from onesdaug.export.quantize.calibration import record_runs
from onesdaug.export.quantize.samples import find_samples
from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.pictures import POCKET, features, garment


def with_random(bundle, *graphs):
    changes = {"weights": "random", "random_graphs": graphs}
    marked = replace(bundle, manifest=bundle.manifest.model_copy(update=changes))
    marked.save()
    return marked


@pytest.fixture
def random_unet(cpu_bundle, copy_of):
    return with_random(copy_of(cpu_bundle), "condition", "denoise")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "encoder generator adapter upscaler"),
        ("--vae a/b --upscaler c/d --encoder e/f", "generator adapter"),
        ("--encoder timm/vit_small_patch16_224.augreg_in1k", "generator adapter upscaler"),
        ("--recipe turbo --vae madebyollin/taesd", "encoder generator adapter upscaler lora"),
        ("--recipe own.toml --upscaler none", "encoder generator"),
    ],
)
def test_only_the_models_that_are_not_named_are_random(options, expected, tmp_path, monkeypatch):
    asked = []

    def export_bundle(*_, random, **__):
        asked.extend(random)
        raise InputError("far enough")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.toml").write_text('[adapter]\nmodel = "h94/IP-Adapter"')
    monkeypatch.setattr("onesdaug.export.job.export_bundle", export_bundle)
    run("export", "--target", "cpu", "--random-weights", *options.split()).failed(2, "far enough")
    assert sorted(asked) == sorted(expected.split())


def test_the_generators_vae_is_random_unless_another_is_named():
    paper = load_recipe("paper")
    assert graphs_of(paper, ["generator"]) == ("perturb", "denoise", "decode")
    assert graphs_of(paper.replace(vae={"model": "a/b"}), ["generator"]) == ("denoise",)
    assert graphs_of(paper, ["upscaler"]) == ("upscale-84", "upscale-128")


def test_noise_0_loads_neither_the_unet_nor_the_adapter(cpu_bundle, monkeypatch):
    loaded, load = [], Chain._load
    monkeypatch.setattr(Chain, "_load", lambda c, name: loaded.append(name) or load(c, name))
    features(cpu_bundle, [garment()], noise=0)
    assert sorted(loaded) == ["decode", "encode", "perturb"]


def test_noise_may_change_within_a_chain(cpu_bundle):
    images = [garment("coat"), garment("dress")]
    with Chain(cpu_bundle) as chain:
        for image, noise in zip(images * 2, (0.25, 0, 0, 0.25), strict=True):
            found = next(chain.embed([image], cpu_bundle.settings(noise=noise))).features
            assert np.array_equal(found, features(cpu_bundle, [image], noise=noise)[0])


def test_a_run_that_needs_no_random_graph_answers_and_names_them(
    random_unet, cpu_bundle, episode, tmp_path
):
    infer, report = ("infer", episode, "--noise", 0, "--json", "--bundle"), tmp_path / "report.html"
    found = run(*infer, random_unet.folder, "--report", report).json()
    assert found["predictions"] == run(*infer, cpu_bundle.folder).json()["predictions"]
    assert found["random_graphs"] == ["condition", "denoise"]
    assert "random weights in condition, denoise" in report.read_text()


@pytest.mark.parametrize(
    "line",
    [
        "infer {episode}",
        "eval {support} --queries 1",
        "eval {support} --queries 1 --noise 0 --ablations --way 2",
        "enroll {support} --out {out}/classes.zip",
        "augment {support} --out {out}/views",
    ],
)
def test_a_run_that_needs_a_random_graph_is_refused(random_unet, episode, samples, tmp_path, line):
    words = line.format(episode=episode, support=samples, out=tmp_path).split()
    run(*words, "--bundle", random_unet.folder).failed(2, "in condition, denoise", "--noise 0")


def test_python_is_refused_too(random_unet):
    with load_bundle(random_unet.folder) as bundle, pytest.raises(InputError, match="noise=0"):
        Classifier(bundle).fit([garment("coat"), garment("dress")], ["coat", "dress"])


def test_a_random_upscaler_stops_only_the_images_that_need_it(cpu_bundle, copy_of):
    bundle = with_random(copy_of(cpu_bundle), "upscale-8")
    assert features(bundle, [garment()], noise=0).any()
    with pytest.raises(InputError, match="random weights in upscale-8"):
        features(bundle, [garment(size=(8, 8))], noise=0)


@pytest.mark.parametrize(
    "line", ["bench --noise 0 0.25 --repeats 1", "doctor", "eval {support} --queries 1 --noise 0"]
)
def test_each_report_names_the_random_graphs(random_unet, support, line):
    shown = run(*line.format(support=support).split(), "--bundle", random_unet.folder).succeeded()
    assert "random weights in condition, denoise" in " ".join(shown.out.split())


def test_the_decoders_ranges_never_come_from_a_random_unet(random_unet):
    samples = find_samples(None, large=False, random_weights=True)
    runs, _ = record_runs(random_unet, samples)
    assert runs["denoise"]
    assert [one["mix"].tolist() for one in runs["perturb"]] == [[1, 0]] * 2
    assert len(runs["decode"]) == 2


def test_a_version_3_manifest_gets_its_random_graphs(cpu_bundle, copy_of):
    file = copy_of(cpu_bundle).folder / "manifest.json"
    data = json.loads(file.read_text()) | {"format_version": 3, "weights": "random"}
    del data["checksum"], data["random_models"], data["random_graphs"]
    data["recipe"]["adapter"]["model"] = "h94/IP-Adapter"
    data["recipe"]["generator"]["model"] = "stable-diffusion-v1-5/stable-diffusion-v1-5"
    data["recipe"]["encoder"]["model"] = str(POCKET / "encoder")
    file.write_text(json.dumps(data))
    manifest = Bundle.open(file.parent).manifest
    assert manifest.random_graphs == ("condition", "perturb", "denoise", "decode")
