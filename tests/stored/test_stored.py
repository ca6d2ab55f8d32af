"""Files that earlier versions stored must open, and answer as they did then."""

import json
import pickle
import tarfile
from pathlib import Path

import pytest

from onesdaug import Classifier
from onesdaug.bundle.recipe import load_recipe
from tests.stored.questions import COMMANDS, answers
from tests.support.commands import run


@pytest.fixture(params=["version-1", "version-2", "version-3", "version-4"])
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_bundles_enrolments_and_checkpoints_answer_as_they_did(unpacked):
    found = answers()
    for question, then in json.loads((unpacked / "answers.json").read_text()).items():
        assert found[question] == pytest.approx(then, abs=5e-3), question
    assert load_recipe("recipe.toml").generator.size == 16


def test_a_pickled_classifier_answers_as_its_enrolment_did_and_learns_more(unpacked):
    own = unpacked / "classifier.pickle"  # Version 1's lies beside its archive.
    file = own if own.exists() else Path(__file__).with_name("version-1.pickle")
    classifier = pickle.loads(file.read_bytes())
    then = json.loads((unpacked / "answers.json").read_text())[COMMANDS[1]]
    assert classifier.predict_proba(["queries/coat.png"])[0] == pytest.approx(then[:5], abs=5e-3)
    classifier.partial_fit(["queries/small.png"], ["new"]).save("more.zip")
    assert Classifier.load("more.zip", classifier.bundle).predict(["queries/small.png"]) == ["new"]


def test_stored_work_can_be_continued(unpacked):
    options = ("--bundle", "bundle", "--json")
    assert run("infer", "episode.json", *options).json()["seed"] == 5  # From tuned.json.
    assert run("augment", "queries", "--out", "views", *options).json()["up_to_date"] == 2
    (unpacked / "queries").rename(unpacked / "support" / "new")
    classes = run("enroll", "support", "--out", "classes.zip", *options).json()["classes"]
    assert [len(examples) for examples in classes.values()] == [1, 1, 1, 2, 1, 1]
