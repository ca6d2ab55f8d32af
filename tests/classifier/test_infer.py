import base64
import io
import json
import os
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import run, run_without_torch_or_network
from tests.support.pictures import garment, view


@pytest.fixture
def infer(cpu_bundle, episode):
    def with_options(*options, episode=episode):
        return run("infer", episode, "--bundle", cpu_bundle.folder, *options)

    return with_options


def test_the_command_as_typed_and_its_json(cpu_bundle, episode, monkeypatch):
    monkeypatch.chdir(cpu_bundle.folder.parent)
    found = run("infer", episode, "--noise", 0.5, "--views", 1, "--seed", 3, "--json").json()
    assert [found[k] for k in ("backend", "noise", "steps", "seed")] == [
        "onnxruntime-cpu",
        0.5,
        5,
        3,
    ]
    written = json.loads(episode.read_text())
    right = 0
    for prediction, query in zip(found["predictions"], written["query"], strict=True):
        scores = prediction["scores"]
        assert (prediction["image"], prediction["views"]) == (query["image"], 1)
        assert list(scores) == list(written["support"])
        assert sum(scores.values()) == pytest.approx(1)
        assert prediction["label"] == max(scores, key=scores.get)
        right += prediction["label"] == query["label"]
    assert found["accuracy"] == pytest.approx(100 * right / 30)


def test_the_plain_answer_is_that_of_a_run_without_views(infer):
    plain, augmented = (infer("--views", n, "--noise", 0.25, "--json").json() for n in (0, 1))
    assert plain["steps"] == 0
    assert plain["accuracy"] == augmented["plain_accuracy"]
    assert [p["label"] for p in plain["predictions"]] == [
        p["plain_label"] for p in augmented["predictions"]
    ]


@pytest.mark.parametrize(
    "option",
    [
        ("--noise-map", "strength"),
        ("--schedule-steps", 10),
        ("--guidance", 1.5),
        ("--adapter-scale", 0),
        ("--no-shape-tweak",),
        ("--original-weight", 0.9),
        ("--metric", "cosine"),
        ("--head", "logistic"),
        ("--temperature", 7),
        ("--seed", 1),
    ],
)
def test_each_setting_changes_the_scores(infer, option):
    first, second = (
        infer("--noise", 0.25, "--views", 1, "--json", *o).json() for o in ((), option)
    )
    assert first["predictions"] != second["predictions"]


def test_the_commands_run_a_moved_bundle_without_torch_or_network(
    cpu_bundle, episode, infer, support, tmp_path
):
    moved = shutil.copytree(cpu_bundle.folder, tmp_path / "another place é")

    def isolated(*arguments):
        environment = os.environ | {"ONESDAUG_BUNDLE": str(moved)}
        return run_without_torch_or_network(*arguments, env=environment, cwd=tmp_path)

    options = ("--noise", 0.25, "--json")
    assert isolated("infer", episode, *options).json() == infer(*options).json()
    assert isolated("bench", "--repeats", 1, *options).json()["rows"][0]["steps"] == 2
    enrolled = isolated("enroll", support, "--out", "classes.zip", *options)
    assert len(enrolled.json()["classes"]) == 5
    found = isolated("classify", "classes.zip", support, "--head", "logistic", "--json")
    assert len(found.json()["predictions"]) == 10
    isolated("export", "--target", "cpu").failed(1, "pip install", '[export]"')


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_unlabelled_queries_and_the_report(infer, cpu_bundle, tmp_path):
    garment("coat").save(tmp_path / "coat.png")
    garment("sneaker").save(tmp_path / "shoe.png")
    name = "<script>[bold]x"
    episode, report = tmp_path / "episode.json", tmp_path / "out" / "report.html"
    content = {"support": {name: "coat.png", "shoe": "shoe.png"}, "query": ["coat.png"]}
    episode.write_text(json.dumps(content))
    found = infer("--json", episode=episode).json()
    assert (found["accuracy"], found["predictions"][0]["label"]) == (None, name)

    shown = infer("--views", 2, "--report", report, episode=episode).succeeded().out
    assert name in shown
    assert "Accuracy" not in shown
    page = Page(report)
    assert name in page.text
    assert "script" not in page.tags
    encoded = [source.removeprefix("data:image/png;base64,") for source in page.sources]
    pictures = [Image.open(io.BytesIO(base64.b64decode(text))) for text in encoded]
    assert len(pictures) == 3 * 3
    assert np.array_equal(pictures[3], garment("sneaker"))
    assert np.abs(np.asarray(pictures[4], int) - view(cpu_bundle, garment("sneaker"))).max() <= 1


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (("--noise", 1.01), "noise"),
        (("--views", -1), "views"),
        (("--guidance", 0), "guidance"),
        (("--batch-size", 0), "batch-size"),
        (("--report", "episode.json"), "ends in .html"),
        (("--bundle", "nowhere"), "onesdaug export"),
    ],
)
def test_bad_input_exits_with_2(infer, options, phrase):
    infer(*options).failed(2, phrase)


def test_a_bundle_without_a_generator_classifies_and_refuses_views(
    cpu_bundle, copy_of, episode, infer
):
    options = ("--bundle", copy_of(cpu_bundle).folder)
    run(
        "export", "--target", "cpu", "--recipe", "pocket", "--generator", "none", *options
    ).succeeded()
    expected = infer("--views", 0, "--json").json() | dict.fromkeys(("noise", "steps", "seed"))
    assert run("infer", episode, "--json", *options).json() == expected
    run("infer", episode, "--views", 1, *options).failed(2, "no generator")
    assert "Fashion-MNIST only" in run("infer", episode, *options).err
