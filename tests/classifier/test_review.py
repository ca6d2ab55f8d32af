"""What `enroll` says of the examples, and what an enrolment refuses with no option given."""

import shutil

import numpy as np
import pytest
from PIL import Image

from onesdaug import Classifier, load_bundle
from onesdaug.classifier.checks import review
from onesdaug.classifier.enrolment import EncodedExamples, Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample
from tests.support.commands import run
from tests.support.datasets import GARMENTS, write_garments
from tests.support.pictures import garment


@pytest.fixture
def reviewed(edge_bundle):
    """Reviews one example for each letter of `truth`, labelled by that of `labels`."""

    def check(truth, labels=None, noise=1.0, seed=0, names=False):
        random = np.random.default_rng(seed)
        centres = dict(zip("abcd", random.normal(size=(4, 256)), strict=True))
        features = [centres[name] + noise * random.normal(size=256) for name in truth]
        entries = [EnrolledExample.of(n, str(i), str(i)) for i, n in enumerate(labels or truth)]
        header = Enrolment.empty(edge_bundle, edge_bundle.settings()).header
        empty = Enrolment(header.model_copy(update={"width": 256}), np.zeros((0, 1, 256)))
        enrolment = empty.joined([EncodedExamples(entries, np.array(features)[:, None], None)])
        vectors = {name: random.normal(size=256) / 16 for name in enrolment.counts}
        return review(enrolment.with_names(vectors if names else {}))

    return check


def test_only_a_wrong_label_is_to_be_checked(reviewed):
    truth = "aaaaabbbbbcccccddddd"
    clean = [one for seed in range(20) for one in reviewed(truth, noise=3, seed=seed).doubts]
    assert "looks like another class" not in {one.kind for one in clean}
    found = reviewed(truth, "baaaaabbbbcccccddddd").doubts
    assert {(one.example, one.classes) for one in found} == {("0", ("b", "a")), ("5", ("a", "b"))}


def test_two_names_for_one_thing_are_hard_to_tell_apart(reviewed):
    found = reviewed("aaaaaaaaaacccccddddd", "aaaaabbbbbcccccddddd").doubts
    assert [(one.kind, one.classes) for one in found] == [("hard to tell apart", ("a", "b"))]


def test_classes_near_chance_are_said_not_to_be_told_apart(reviewed):
    found = reviewed("aaaaabbbbbcccccddddd", noise=30, names=True)
    (doubt,) = found.doubts
    assert "not being told apart" in doubt.message
    assert "--describe" in found.advice[0]


def test_the_classes_that_could_not_be_held_out_are_named(reviewed):
    assert "leaves out a, c, where" in reviewed("abbbbbcddddd").advice[0]


def test_enroll_counts_the_distinct_examples(cpu_bundle, tmp_path):
    photos = write_garments(tmp_path / "photos", 1)
    for quality in (70, 80, 90):
        garment("coat", 0).save(photos / f"coat/{quality}.jpg", quality=quality)
    garment("sneaker", 1).save(photos / "dress/other.png")
    options = ("--out", tmp_path / "c.zip", "--bundle", cpu_bundle.folder, "--views", 0)
    assert "Near copies count as one example, and there are some in coat." in " ".join(
        run("enroll", photos, *options).succeeded().out.split()
    )
    assert run("enroll", *options, "--json").json()["distinct"] == dict.fromkeys(GARMENTS, 1) | {
        "dress": 2
    }
    shutil.copy(photos / "coat/00.png", photos / "shirt/copy.png")
    assert "is also an example of" in run("enroll", photos, *options).succeeded().err


def blanks():
    random = np.random.default_rng(5)
    frames = [np.full((96, 128, 3), level) for level in (0, 128, 255)]
    frames += [random.normal(8, 3, (96, 128, 1)).repeat(3, 2), random.uniform(0, 255, (96, 128, 3))]
    return [Image.fromarray(frame.clip(0, 255).astype(np.uint8)) for frame in frames]


@pytest.mark.parametrize("shots", [1, 5])
def test_a_blank_frame_is_unknown_unless_such_frames_are_enrolled(cpu_bundle, shots):
    labels = GARMENTS * shots
    examples = [garment(name, row // 5) for row, name in enumerate(labels)]
    asked = [garment(name, index) for name in GARMENTS for index in range(6, 16)]
    with load_bundle(cpu_bundle.folder) as bundle:
        classifier = Classifier(bundle, views=0).fit(examples, labels)
        assert classifier.predict(blanks()).tolist() == ["unknown"] * 5
        assert np.mean(classifier.predict(asked) != "unknown") >= 0.94
        classifier.partial_fit([Image.new("RGB", (64, 48), (3, 3, 3))], ["night"])
        assert classifier.predict(blanks()[:3]).tolist() == ["night", "unknown", "unknown"]


def test_the_demos_head_scores_about_as_high_as_it_is_right(cpu_bundle):
    marks = []
    with load_bundle(cpu_bundle.folder) as bundle:
        truth = np.repeat(GARMENTS, 8)
        asked = [garment(name, 8 + row % 8) for row, name in enumerate(truth)]
        for index in range(8):
            classifier = Classifier(bundle, views=0)
            found = classifier.fit([garment(n, index) for n in GARMENTS], GARMENTS).classify(asked)
            marks += [(r.confidence, r.best_label == t) for r, t in zip(found, truth, strict=True)]
    score, accuracy = np.mean(marks, 0)
    assert score == pytest.approx(accuracy, abs=0.1)
