"""Files that earlier versions stored must open, and answer as they did then.

Before version 4, `prototype` was not calibrated, so it is asked without calibration. Before version
5, the edge recipe had another confidence and another novelty, so it must only give the same class.
"""

import json
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onesdaug import Classifier
from onesdaug.bundle.recipe import load_recipe
from onesdaug.classifier.enrolment import Enrolment
from tests.stored.questions import COMMANDS, answers, write_scenes
from tests.support.commands import run
from tests.support.datasets import write_garments


@pytest.fixture(params=[f"version-{number}" for number in range(1, 7)])
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def best_classes(numbers):
    """Of two queries, each with its scores, its novelty and its flag."""
    return np.reshape(numbers, (2, -1))[:, :-2].argmax(1).tolist()


def test_bundles_enrolments_and_checkpoints_answer_as_they_did(unpacked):
    found, earlier = answers(), not (unpacked / "one.zip").exists()
    for question, then in json.loads((unpacked / "answers.json").read_text()).items():
        if earlier and question.endswith("edge"):
            assert best_classes(found[question]) == best_classes(then), question
            continue
        assert found[question] == pytest.approx(then, abs=5e-3), question
    assert load_recipe("recipe.toml").generator.size == 16


def test_a_pickled_classifier_answers_as_its_enrolment_did_and_learns_more(unpacked):
    own = unpacked / "classifier.pickle"  # Version 1's lies beside its archive.
    file = own if own.exists() else Path(__file__).with_name("version-1.pickle")
    classifier = pickle.loads(file.read_bytes())
    now = run(*COMMANDS[1].split(), "--json").json()["predictions"][0]["scores"].values()
    assert classifier.predict_proba(["queries/coat.png"])[0] == pytest.approx([*now], abs=5e-3)
    classifier.partial_fit(["queries/small.png"], ["new"]).save("more.zip")
    assert Classifier.load("more.zip", classifier.bundle).predict(["queries/small.png"]) == ["new"]


def test_an_earlier_enrolment_gets_todays_defaults_and_keeps_all_that_it_holds(unpacked):
    for file in unpacked.glob("*.zip"):
        with zipfile.ZipFile(file) as archive:
            stored = {n[:-4]: archive.read(n) for n in archive.namelist() if n.endswith(".f32")}
        stored.pop("shifts", None)  # These are part of the fit.
        opened = Enrolment.load(file)
        arrays = {**opened.arrays, "features": opened.features}
        assert {name: arrays[name].tobytes() for name in stored} == stored
        assert (opened.header.threshold, opened.header.settings.calibrate) == ("auto", True)
    Image.new("RGB", (16, 16), "white").save("white.png")
    found = run(
        "classify", "classes.zip", "white.png", "--bundle", "bundle", "--views", 0, "--json"
    )
    assert found.json()["fit"]["scale"] > 0
    assert found.json()["predictions"][0]["unknown"]
    inferred = run("infer", "episode.json", "--bundle", "bundle", "--json").json()
    assert inferred["settings"]["calibrate"]


@pytest.mark.parametrize("unpacked", ["version-4"], indirect=True)
def test_an_earlier_edge_enrolment_gains_light_views_when_enrolled_again(unpacked):
    write_garments(Path("photos"), 3)  # Those that it was made from.
    before = Enrolment.load(Path("edge.zip"))
    assert "enrol those photos again" in run("enroll", "--out", "edge.zip").succeeded().out
    found = run("enroll", "photos", "--out", "edge.zip", "--bundle", "edge", "--json").json()
    after = Enrolment.load(Path("edge.zip"))
    assert after.features.tobytes() == before.features.tobytes()
    assert (len(before.light_views), len(after.light_views)) == (0, 2 * len(after.counts))
    assert found["fit"]["light_views"]
    assert not Enrolment.load(Path("classes.zip")).header.settings.light_views


def test_stored_work_can_be_continued(unpacked):
    options = ("--bundle", "bundle", "--json")
    assert run("infer", "episode.json", *options).json()["seed"] == 5  # From tuned.json.
    assert run("augment", "queries", "--out", "views", *options).json()["up_to_date"] == 2
    (unpacked / "queries").rename(unpacked / "support" / "new")
    classes = run("enroll", "support", "--out", "classes.zip", *options).json()["classes"]
    assert [len(examples) for examples in classes.values()] == [1, 1, 1, 2, 1, 1]


@pytest.mark.parametrize("unpacked", ["version-4"], indirect=True)
@pytest.mark.parametrize("version", [4, 5])
def test_a_regions_queries_are_read_as_its_examples_were(unpacked, version):
    def distances():
        found = run("classify", "region.zip", "scenes", "--bundle", "edge", "--json").json()
        return [one["nearest"]["distance"] for one in found["predictions"]]

    write_scenes(Path("scenes"))
    shutil.copy(Path(__file__).with_name(f"region-{version}.zip"), "region.zip")
    enroll = ("enroll", "scenes", "--out", "region.zip", "--bundle", "edge")
    assert ("--replace" in run(*enroll).succeeded().out) == (version == 4)
    assert distances() == pytest.approx([0, 0], abs=1e-5)
    run(*enroll, "--replace").succeeded()
    now, sharp = (
        Enrolment.load(f) for f in (Path("region.zip"), Path(__file__).with_name("region-5.zip"))
    )
    assert (now.header.version, now.features) == (7, pytest.approx(sharp.features, abs=1e-3))
