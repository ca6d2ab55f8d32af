"""One rule says which names are one class, by every way in. `unknown` is never a class."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onesdaug import Classifier, InputError, load_bundle
from onesdaug.classifier.enrolment import Enrolment
from tests.support.commands import run
from tests.support.pictures import garment


@pytest.fixture
def onesdaug(edge_bundle, support, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, source in {
        "first/Red Coat": "coat",
        "first/Dress": "dress",
        "later/red  coat": "shirt",
    }.items():
        shutil.copytree(support / source, name)
    return lambda *words: run(*words, "--bundle", edge_bundle.folder)


@pytest.fixture(scope="module")
def bundle(cpu_bundle):
    with load_bundle(cpu_bundle.folder) as loaded:
        yield loaded


def stored():
    return Enrolment.load(Path("c.zip"))


def test_a_later_run_finds_its_class_in_any_case(onesdaug):
    def enroll(*words):
        return onesdaug("enroll", "--out", "c.zip", *words).succeeded()

    enroll("first")
    enroll("later", "--describe", "DRESS=a frock")
    assert stored().counts == {"Dress": 2, "Red Coat": 4}
    assert stored().header.descriptions == {"Dress": "a frock"}
    enroll(
        "--remove-example", f"red coat/{stored().header.examples[-1].id}", "--validation", "later"
    )
    assert {one.label for one in stored().header.validation} == {"Red Coat"}
    assert onesdaug("eval", "later", "--classes", "c.zip", "--json").json()["images"] == 2
    Path("first/Dress").rename("first/dress")
    enroll("first", "--replace")
    assert stored().counts == {"Red Coat": 2, "dress": 2}
    assert stored().header.descriptions == {"dress": "a frock"}
    both = ("--describe", "hat=a cap", "--describe", "Hat=a beret")
    onesdaug("enroll", "--out", "c.zip", *both).failed(2, "two descriptions")


def test_a_file_that_has_both_spellings_keeps_both(onesdaug):
    later = ("enroll", "later", "--out", "c.zip", "--label")
    onesdaug("enroll", "first", "--out", "c.zip").succeeded()
    onesdaug(*later, "dress", "--exact-labels").succeeded()
    onesdaug(*later, "dress").succeeded()
    onesdaug(*later, "DRESS").failed(2, "could be the class 'Dress' or 'dress'")
    assert stored().counts == {"Dress": 2, "Red Coat": 2, "dress": 2}


def test_the_csv_of_answers_reads_back_without_a_class_for_unknown(onesdaug):
    Path("first/Dress").rename("first/=dress")
    Image.new("RGB", (32, 32), "white").save("white.png")
    onesdaug("enroll", "first", "--out", "c.zip").succeeded()
    listed = onesdaug("classify", "c.zip", "first", "white.png", "--format", "csv").succeeded().out
    Path("answers.csv").write_text(listed)
    onesdaug("enroll", "answers.csv", "--out", "again.zip").succeeded()
    assert ",unknown," in listed
    assert Enrolment.load(Path("again.zip")).listing() == stored().listing()


def test_python_follows_the_same_rule(bundle):
    images = [garment(name, index) for index in range(2) for name in ("coat", "sneaker")]
    classifier = Classifier(bundle, views=0).fit(images[:3], ["Coat", "Rh-", "coat "])
    classifier.partial_fit([images[3], garment("dress")], ["RH-", "Rh"])
    assert classifier.classes_.tolist() == ["Coat", "Rh", "Rh-"]
    assert classifier.remove("rh").score(images, ["COAT", "rh-"] * 2) == 1
    assert classifier.fit(images[:2], ["Coat", "coat"]).classes_.tolist() == ["Coat"]
    with pytest.raises(InputError, match="exact_labels=True"):
        classifier.fit(images[:2], ["a", "A"])
    classifier.fit(images[:2], ["a", "A"], exact_labels=True)
    assert classifier.predict(images[:2]).tolist() == ["a", "A"]


@pytest.mark.parametrize(
    ("labels", "unknown"),
    [([0, 1], -1), ([-1, 1], -2), ([-1, -2], -3), (["unknown", "coat"], "(unknown)")],
)
def test_a_blank_frame_never_gets_the_label_of_a_class(bundle, labels, unknown):
    images = [garment("coat"), garment("sneaker")]
    classifier = Classifier(bundle, views=0).fit(images, labels)
    blank = np.full((28, 28, 3), 255, np.uint8)
    assert classifier.predict([*images, blank]).tolist() == [*labels, unknown]
    assert classifier.unknown_label_ == unknown
