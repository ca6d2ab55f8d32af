"""Every way of classifying gives the same answers, and new parts can be added from outside."""

import json
import subprocess
import sys
import tracemalloc
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import ClassVar

import numpy as np
import pytest
from PIL import Image

import onesdaug
from onesdaug.engines.ort import CpuBackend, ort
from onesdaug.engines.table import BACKENDS
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.held_out import HeldOut
from onesdaug.fewshot.heads.linear import FittedInClosedForm
from onesdaug.settings import HEADS
from tests.support.commands import run
from tests.support.datasets import GARMENTS
from tests.support.pictures import garment
from tests.support.servers import serving, uploads


@pytest.fixture
def bundle(cpu_bundle):
    with onesdaug.load_bundle(cpu_bundle.folder) as loaded:
        yield loaded


def test_six_callers_give_the_same_answers(cpu_bundle, bundle, support, tmp_path):
    file, folder = tmp_path / "classes.zip", ("--bundle", cpu_bundle.folder)
    settings = ("--views", 0, "--head", "ridge")
    truths = [name for name in GARMENTS for _ in range(3)]
    paths = [tmp_path / "test" / name / f"{n:02}.png" for n, name in enumerate(truths)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        garment(path.parent.name, 5 + number % 3, (32, 32)).save(path)
    run("enroll", support, "--out", file, *folder, *settings).succeeded()
    episode = tmp_path / "episode.json"
    classes = {name: str(support / name) for name in GARMENTS}
    episode.write_text(json.dumps({"support": classes, "query": list(map(str, paths))}))

    def table(reply):
        return np.array([[one["scores"][n] for n in GARMENTS] for one in reply["predictions"]])

    expected = table(run("classify", file, *paths, *folder, "--json").json())
    found = {"infer": table(run("infer", episode, *folder, *settings, "--json").json())}
    found["Python"] = onesdaug.Classifier.load(file, bundle).predict_proba(paths)
    with serving(file, *folder, "--read-only") as (_, client):
        found["serve"] = table(client.post("/classify", files=uploads(*paths)).json())
    run("pack", file, "--out", tmp_path / "model.onnx", *folder).succeeded()
    pixels = np.array([Image.open(path).convert("RGB") for path in paths])
    found["pack"] = ort.InferenceSession(tmp_path / "model.onnx").run(None, {"image": pixels})[0]
    for caller, scores in found.items():
        assert scores == pytest.approx(expected, abs=5e-3 if caller == "pack" else 1e-5), caller

    tested = run("eval", tmp_path / "test", "--classes", file, *folder, "--json").json()
    labels = np.array(GARMENTS)[expected.argmax(1)]
    assert 20 < tested["accuracy"] == pytest.approx(100 * np.mean(labels == truths))
    confidence = sum(one["images"] * one["confidence"] for one in tested["reliability"])
    assert confidence == pytest.approx(100 * expected.max(1).sum(), abs=1e-2)


@pytest.mark.parametrize("settings", [{"views": 0}, {"views": 1, "steps": 1, "gate": 0.1}])
def test_a_stream_answers_each_frame_before_it_asks_for_the_next(bundle, enrolled, settings):
    classifier, taken = onesdaug.Classifier.load(enrolled, bundle, **settings), []
    frames = [np.asarray(garment(name, 7)) for name in GARMENTS]
    results = classifier.stream(taken.append(n) or frames[n % 5] for n in count())
    for number, expected in enumerate(classifier.classify(frames), 1):
        assert next(results).scores == pytest.approx(expected.scores, abs=1e-4)
        assert len(taken) == number
        assert classifier.predict(frames[:1]).size == 1  # The stream does not hold the bundle.


def test_an_endless_stream_runs_in_constant_memory(bundle, enrolled):
    frame = np.asarray(garment())
    results = onesdaug.Classifier.load(enrolled, bundle, views=0).stream(frame for _ in count())
    held = []
    tracemalloc.start()
    for frames in (50, 300):
        assert sum(1 for _ in islice(results, frames)) == frames
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 300 * 200  # A kept result would be over 1,000 bytes.


def test_importing_the_api_registers_no_stand_in_module():
    script = "import sys, onesdaug; onesdaug.Classifier; print('onesdaug.recipe' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@dataclass(frozen=True, kw_only=True)
class SumHead(Head):
    """Scores a class by the dot product with the sum of its examples."""

    name: ClassVar[str] = "sum"
    always_calibrated: ClassVar[bool] = True

    def fit_merged(self, vectors, labels):
        members = np.eye(labels.max() + 1)[labels]
        sums = members.T @ vectors
        left_out = vectors @ sums.T - members * np.square(vectors).sum(1, keepdims=True)
        return FittedInClosedForm(self, np.pad(sums, [(0, 0), (0, 1)]), HeldOut(labels, left_out))


def test_a_closed_form_head_can_be_added_from_outside(
    bundle, cpu_bundle, support, queries, tmp_path, monkeypatch
):
    monkeypatch.setitem(HEADS, "sum", f"{__name__}:SumHead")
    examples, asked = sorted(support.glob("*/*.png")), sorted(queries.iterdir())
    classifier = onesdaug.Classifier(bundle, views=0, head="sum")
    classifier.fit(examples, [path.parent.name for path in examples]).save(tmp_path / "c.zip")
    known, new = (classifier.transform(paths) for paths in (examples, asked))
    sums = (known / np.linalg.norm(known, axis=1, keepdims=True)).reshape(5, 2, -1).sum(1)
    expected = [GARMENTS[number] for number in (new @ sums.T).argmax(1)]
    assert [one.best_label for one in classifier.classify(asked)] == expected
    given = (tmp_path / "c.zip", "--bundle", cpu_bundle.folder)
    found = run("classify", *given, queries, "--threshold", "off", "--json").json()
    assert [one["label"] for one in found["predictions"]] == expected
    assert found["fit"]["measured_on"] == "examples"
    run("pack", *given, "--out", tmp_path / "model.onnx").succeeded()


class OutsideBackend(CpuBackend):
    name = "outside"


def test_a_backend_can_be_added_from_outside(bundle, cpu_bundle, enrolled, queries, monkeypatch):
    row = replace(BACKENDS["cpu"], implementation=f"{__name__}:OutsideBackend")
    monkeypatch.setitem(BACKENDS, "outside", row)
    asked = sorted(queries.iterdir())[:2]
    with onesdaug.load_bundle(cpu_bundle.folder, backend="outside") as outside:
        ours, theirs = (
            onesdaug.Classifier.load(enrolled, one, views=0).predict_proba(asked)
            for one in (bundle, outside)
        )
        assert outside.backend == "outside"
    assert theirs == pytest.approx(ours)
