"""`enroll` and `classify`."""

import csv
import io
import json
import shutil
import tracemalloc
import zipfile
from contextlib import redirect_stdout, suppress

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from onesdaug.bundle import Bundle
from onesdaug.classifier.enrolment_lock import lock_enrolment
from onesdaug.cli.main import main
from onesdaug.runtime.views import ViewGenerator
from tests.support.commands import QUICK, assert_same_scores, run
from tests.support.datasets import GARMENTS
from tests.support.pictures import features, garment


@pytest.fixture
def file(enrolled, tmp_path):
    return shutil.copy(enrolled, tmp_path / "classes.zip")


@pytest.fixture
def enroll(cpu_bundle, file):
    return lambda *more: run("enroll", "--out", file, "--bundle", cpu_bundle.folder, *more)


@pytest.fixture
def classify(cpu_bundle, file):
    return lambda *more: run("classify", file, "--bundle", cpu_bundle.folder, *more)


@pytest.fixture
def augmented(monkeypatch):
    """The images that reach the generator."""
    sources, prepare = [], ViewGenerator.prepare
    monkeypatch.setattr(ViewGenerator, "prepare", lambda a, s: sources.extend(s) or prepare(a, s))
    return sources


def test_the_scores_are_those_of_infer_and_only_queries_are_augmented(
    classify, queries, inferred, augmented
):
    found = classify(queries, "--json").json()
    assert [found[key] for key in ("backend", "noise", "steps", "seed", "accuracy")] == [
        "onnxruntime-cpu",
        0.25,
        2,
        3,
        None,
    ]
    assert [one["image"] for one in found["predictions"]] == [one["image"] for one in inferred]
    assert_same_scores(found["predictions"], inferred)
    assert len(augmented) == 7


def test_every_format_carries_the_same_answers(classify, queries, inferred):
    def shown(format):
        given = (queries / "0.png", queries, "--threshold", "off")
        return classify(*given, "--format", format).succeeded().out

    expected = [inferred[0], *inferred]
    assert_same_scores([json.loads(line) for line in shown("jsonl").splitlines()], expected)
    rows = list(csv.DictReader(io.StringIO(shown("csv"))))
    scores = [{name: float(row[f"score:{name}"]) for name in GARMENTS} for row in rows]
    assert_same_scores([r | {"scores": s} for r, s in zip(rows, scores, strict=True)], expected)
    table = [line.split() for line in shown("table").splitlines()[1:]]
    assert [(row[0], row[-1]) for row in table] == [(p["label"], p["image"]) for p in expected]


def test_classes_and_examples_come_and_go_without_redoing_the_others(
    enroll, classify, support, queries, inferred, augmented, tmp_path
):
    listed = enroll("--remove", "coat", "--remove-example", "dress/01.png", "--json").json()
    assert {name: len(examples) for name, examples in listed["classes"].items()} == {
        "ankle-boot": 2,
        "dress": 1,
        "shirt": 2,
        "sneaker": 2,
    }
    assert enroll("--json").json()["classes"] == listed["classes"]
    enroll(support).succeeded()
    assert len(augmented) == 3
    assert_same_scores(classify(queries, "--json").json()["predictions"], inferred)

    other = tmp_path / "other"
    shutil.copytree(support / "coat", other / "coat")
    garment("coat", 9).save(other / "coat" / "00.png")
    added = enroll(other, "--json")
    assert len(added.json()["classes"]["coat"]) == 3
    assert "--replace drops" in added.err
    augmented.clear()
    assert list(enroll(other, "--replace", *QUICK, "--json").json()["classes"]) == ["coat"]
    assert not augmented
    enroll("--remove", "coat").succeeded()
    classify(queries).failed(2, "needs examples")


def test_a_refused_change_leaves_the_file_as_it_was(enroll, file, support, tmp_path):
    before = file.read_bytes()
    enroll("--remove", "shirt", "--remove", "caot").failed(2, "Did you mean 'coat'")
    enroll("--remove-example", "coat/7.png").failed(2, "no example of 'coat'")
    enroll(support, "--noise", 0.5).failed(2, "noise 0.25", "--replace")
    broken = shutil.copytree(support, tmp_path / "broken")
    (broken / "coat" / "cut.png").write_bytes((support / "coat" / "00.png").read_bytes()[:60])
    assert "loading" not in enroll(broken).failed(2, "cut.png", "--skip-unreadable").err
    with lock_enrolment(file):
        enroll(support).failed(2, "Another onesdaug")
    assert file.read_bytes() == before
    (skipped,) = enroll(broken, "--skip-unreadable", "--json").json()["skipped"]
    assert skipped["image"].endswith("cut.png")

    file.write_text("someone's notes")
    enroll(support, "--replace").failed(2, "not an enrolment")
    assert file.read_text() == "someone's notes"


def test_another_encoder_is_refused_and_another_export_of_the_same_is_not(
    file, cpu_bundle, half_bundle, copy_of, support, queries
):
    def using(bundle, *arguments):
        return run(*arguments, "--bundle", bundle.folder)

    def changed(role):
        digests = cpu_bundle.manifest.weight_digests | {role: "other"}
        bundle = Bundle(copy.folder, copy.manifest.model_copy(update={"weight_digests": digests}))
        bundle.save()
        return bundle

    copy, one = copy_of(cpu_bundle), queries / "0.png"
    using(half_bundle, "classify", file, one, "--backend", "cpu", "--views", 0).succeeded()
    using(changed("encoder"), "classify", file, one).failed(2, "another encoder", "enrol again")
    using(changed("encoder"), "enroll", support, "--out", file).failed(2, "another encoder")
    using(changed("unet"), "enroll", support, "--out", file).failed(2, "another generator")
    assert "another generator" in using(changed("unet"), "classify", file, one).succeeded().err


def test_a_damaged_or_newer_file_is_explained(classify, file, queries):
    whole = file.read_bytes()
    for damaged in (whole[:-30], whole[:2000] + b"garbled!" + whole[2008:], b""):
        file.write_bytes(damaged)
        classify(queries).failed(2, "damaged")
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("enrolment.json", '{"version": 99}')
    classify(queries).failed(2, "version 99", "Upgrade")


def test_the_threshold_answers_unknown_far_from_every_class(
    enroll, classify, cpu_bundle, support, queries, tmp_path
):
    enroll(support, "--replace", "--views", 0).succeeded()
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    paths = [support / "coat" / "00.png", tmp_path / "noise.png"]
    known = [garment(name, index) for name in GARMENTS for index in range(2)]
    means = features(cpu_bundle, known, views=0).reshape(5, 2, -1).mean(1)
    asked = features(cpu_bundle, [garment(), Image.fromarray(noise)], views=0)[:, 0]
    near, far = cdist(asked, means, "cosine").min(1)
    found = classify(*paths, "--threshold", (near + far) / 2, "--json").json()["predictions"]
    assert [one["distance"] for one in found] == pytest.approx([near, far], abs=1e-5)
    assert [(one["label"], one["unknown"]) for one in found] == [("coat", False), ("unknown", True)]

    shutil.copytree(queries, tmp_path / "more" / "unknown")
    enroll(tmp_path / "more").succeeded()
    found = classify(queries / "1.png", paths[1], "--json").json()["predictions"]
    assert "unknown" in found[0]["scores"]
    assert [one["unknown"] for one in found] == [False, True]


def test_a_bad_image_stops_the_run_at_once_or_is_listed(classify, queries, inferred, tmp_path):
    folder = shutil.copytree(queries, tmp_path / "in" / "deep")
    (folder / "3b.jpg").write_text("no image")
    assert "loading" not in classify(folder.parent).failed(2, "3b.jpg", "--skip-unreadable").err
    outcome = classify(folder.parent, "--skip-unreadable", "--json")
    assert_same_scores(outcome.json()["predictions"], inferred)
    assert [one["image"] for one in outcome.json()["skipped"]] == [str(folder / "3b.jpg")]
    assert "Skipped 1 file" in outcome.err
    classify(folder / "3b.jpg", "--skip-unreadable", "--json").failed(2, "None of the images")
    classify(tmp_path / "nowhere").failed(2, "does not exist")


def test_names_stay_text(enroll, classify, support, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1", "\x1b[2J[bold]猫"]
    for name, source in zip(names, ("coat", "sneaker"), strict=True):
        shutil.copytree(support / source, tmp_path / "odd" / name)
    shutil.copy(support / "coat" / "00.png", "@SUM(A1)\n\udcff.png")
    assert "\\x1b[2J[bold]猫" in enroll("odd", "--replace", "--views", 0).succeeded().out
    paths = ("@SUM(A1)\n\udcff.png", support / "sneaker" / "00.png")
    table = classify(*paths).succeeded().out
    assert "\x1b" not in table
    assert len(table.splitlines()) == 3
    rows = list(csv.reader(io.StringIO(classify(*paths, "--format", "csv").out)))
    assert rows[1][:2] == ["'@SUM(A1)\\n\\udcff.png", "'=1+1"]
    assert [one["label"] for one in classify(*paths, "--json").json()["predictions"]] == names


def test_results_stream_and_none_is_kept(cpu_bundle, file, queries):
    class Sink(io.TextIOBase):
        def write(self, text):
            return len(text)

    def peak(repeats):
        given = ["classify", file, *[queries] * repeats, "--bundle", cpu_bundle.folder]
        tracemalloc.start()
        with redirect_stdout(Sink()), suppress(SystemExit):
            main([*map(str, given), "--views", "0", "--json"])
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)
    # A kept prediction would be about 1,000 bytes.
    assert peak(120) - peak(20) < 300 * 700
