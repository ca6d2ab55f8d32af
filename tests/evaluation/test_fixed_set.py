"""`eval --classes`, against scikit-learn on the predictions of `classify`."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.evaluation.fixed_set import figures_of
from onesdaug.evaluation.per_class import ClassesTest
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.result import Result
from onesdaug.reports.mistakes import MistakesReport
from tests.support.commands import run
from tests.support.datasets import write_garments, write_samples

HOSTILE = "<i>coat&"


@pytest.fixture
def onesdaug(edge_bundle, tmp_path, monkeypatch):
    """The encoder is random and the test photos are mirrored, so there are mistakes."""
    monkeypatch.chdir(tmp_path)
    for folder in (write_garments(Path("photos"), 3), write_samples(Path("test"))):
        (folder / "coat").rename(folder / HOSTILE)
    for number in (0, 1):
        Path(f"test/dress/0{number}.png").rename(f"test/{HOSTILE}/dress-{number}.png")

    def command(line):
        return run(*line.split(), "--bundle", edge_bundle.folder)

    command("enroll photos --out c.zip --exclude shirt --threshold auto --accept 0.5").succeeded()
    return command


def test_the_figures_are_scikit_learns(onesdaug):
    found = onesdaug("eval test --classes c.zip --json").json()
    answers = onesdaug("classify c.zip test --json").json()["predictions"]
    classes, truth = (
        list(answers[0]["scores"]),
        np.array([Path(a["image"]).parent.name for a in answers]),
    )
    table, known = np.array([list(one["scores"].values()) for one in answers]), truth != "shirt"
    true, given, scores = (
        truth[known],
        np.array(classes)[table.argmax(1)][known],
        table.max(1)[known],
    )
    right = true == given

    assert 0 < found["accuracy"] == pytest.approx(100 * metrics.accuracy_score(true, given))
    low, high = binomtest(right.sum(), len(right)).proportion_ci(method="wilson")
    assert found["ci95"] == pytest.approx(50 * (high - low), abs=0.01)
    recalls = metrics.recall_score(true, given, labels=classes, average=None)
    assert [found["per_class"][name]["recall"] for name in classes] == pytest.approx(100 * recalls)
    matrix = metrics.confusion_matrix(true, given, labels=classes) * (1 - np.eye(4, dtype=int))
    expected = {(classes[a], classes[b], matrix[a, b]) for a, b in np.argwhere(matrix)}
    assert {tuple(one.values()) for one in found["confusions"]} == expected != set()
    shares, means = calibration_curve(right, scores, n_bins=10)
    counts = np.histogram(scores, 10, (0, 1))[0]
    error = np.average(abs(shares - means), weights=counts[counts > 0])
    assert found["calibration_error"] == pytest.approx(100 * error, abs=0.01)
    for row in found["coverage"]:
        answered = scores >= row["least_score"] - 1e-6
        assert row["answered"] == pytest.approx(100 * answered.mean())
        assert row["accuracy"] == pytest.approx(100 * right[answered].mean())
    novelty, unknown = (np.array([one[key] for one in answers]) for key in ("novelty", "unknown"))
    assert found["unknown"]["auroc"] == pytest.approx(metrics.roc_auc_score(~known, novelty))
    assert found["unknown"]["accepted"] == pytest.approx(100 - 100 * unknown[known].mean())
    assert found["unknown"]["strangers_refused"] == pytest.approx(100 * unknown[~known].mean())


def test_the_page_shows_each_mistake_beside_an_example_wherever_that_is(onesdaug):
    def page(options=""):
        outcome = onesdaug(f"eval test --classes c.zip --report r.html {options}").succeeded()
        text = Path("r.html").read_text()
        return text, text.count('alt="test image"'), text.count('alt="nearest example"'), outcome

    text, mistakes, examples, outcome = page()
    assert mistakes == examples == int(re.search(r"(\d+) mistakes", text)[1]) > 0
    assert re.search(r"Accuracy: .*", outcome.out)[0] in text
    assert "&lt;i&gt;coat&amp;" in text
    assert not re.search(r"<i>|<script|https?:", text)
    shutil.move("photos", "moved")
    write_samples(Path("photos"))  # Other pictures under the examples' names.
    _, _, examples, outcome = page()
    assert examples == 0
    assert "--examples" in outcome.err
    assert page("--examples moved")[2] == mistakes


def test_examples_among_the_test_images_and_misspelt_classes_are_warned_of(onesdaug):
    shutil.copy("photos/dress/01.png", "test/dress/again.png")
    Path("test/ankle-boot").rename("test/Ankle_boot")
    told = onesdaug("eval test --classes c.zip").succeeded().err
    assert "1 test images are examples too" in told
    assert "'Ankle_boot' counts as a class that is not enrolled" in told
    found = onesdaug("eval test --include shirt --classes c.zip --report r.html --json").json()
    assert (found["accuracy"], found["unknown"]["strangers"]) == (None, 4)


def test_options_of_the_other_kind_of_evaluation_are_refused(onesdaug):
    onesdaug("eval test --classes c.zip --way 5").failed(2, "--way is for episodes")
    onesdaug("eval test --report r.html").failed(2, "Add --classes")
    onesdaug("eval test --classes c.zip --report r.pdf").failed(2, ".html")


def test_ten_thousand_mistakes_fit_in_twenty_megabytes(edge_bundle, tmp_path):
    random, classes = np.random.default_rng(0), [f"{'long name ' * 9}{n}" for n in range(300)]
    noise = random.integers(0, 2, (128, 128, 1), np.uint8).repeat(3, 2) * 255
    report = MistakesReport(Enrolment.empty(edge_bundle, edge_bundle.settings()).header, None)
    blank = Result("", 0, False, {}, 0, None, None, None, None, None, "", "", 0, 0, None)
    outcomes = [
        (truth, replace(blank, best_label=best, scores={best: random.random()}, image=image))
        for image in (f"{'folder/' * 20}{n}.jpg" for n in range(10_000))
        for truth, best in [random.choice(classes, 2)]
    ]
    for one in outcomes:
        report.add(one, noise)
    about = dict.fromkeys(("classes", "dataset", "backend", "precision"), "")
    figures = figures_of(outcomes, classes, "distance", None)
    report.write(tmp_path / "r.html", ClassesTest(about, HeadFit(), figures, []), edge_bundle)
    assert 10e6 < (tmp_path / "r.html").stat().st_size < 20e6
