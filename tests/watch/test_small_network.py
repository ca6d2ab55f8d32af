"""The small network saves runs of the encoder, and decides nothing."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import onesdaug
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import SMALL
from onesdaug.fewshot.vectors import unit
from onesdaug.inputs.samples import photos
from onesdaug.models.sources import ModelSource
from onesdaug.runtime.chain import Chain
from onesdaug.watch import student as students
from onesdaug.watch.events import Listener
from onesdaug.watch.follower import Follower, Scene
from onesdaug.watch.states import Answer
from onesdaug.watch.student import Student
from tests.support.commands import run
from tests.support.text_models import write_edge_recipe
from tests.support.videos import scene, write_video

MODEL = "timm/mobilenetv3_small_100.lamb_in1k"


@pytest.fixture(scope="module")
def with_small(shipped_bundle, tmp_path_factory):
    """The pocket model, behind the real small network."""
    root = tmp_path_factory.mktemp("small")
    given = "--recipe", write_edge_recipe(root), "--small-network", MODEL, "--no-names"
    run("export", *given, "--precision", "fp32", "--bundle", root / "edge").succeeded()
    if not (graph := (edge := Bundle.open(root / "edge")).manifest.graphs.get(SMALL)):
        assert not os.environ.get("CI")
        pytest.skip("needs MobileNet's weights, which `scripts/fetch_test_parts.py` downloads")
    folder = shutil.copytree(shipped_bundle.folder, root / "bundle")
    item = edge.path(graph.onnx).parent
    shutil.copytree(item, folder / "graphs" / item.name)
    (bundle := Bundle.open(folder).with_graphs([graph])).save()
    return bundle


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_its_features_are_timms(with_small, backend):
    pictures = np.array([Image.open(path).resize((96, 96)) for path in photos()])
    weights = {"file": str(ModelSource(MODEL, "encoder").file("model.safetensors"))}
    model = timm.create_model("mobilenetv3_small_100", True, pretrained_cfg_overlay=weights).eval()
    pixels = (pictures / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    with torch.no_grad():
        expected = model.forward_features(torch.tensor(pixels).float().permute(0, 3, 1, 2))
    with Chain(with_small, backend) as chain:
        assert chain.small_features(pictures) == pytest.approx(expected.mean((2, 3)), abs=1e-3)


def shaking(*parts):
    """Frames of two garments that never stand still."""
    frames = [scene(left, right) for left, right, seconds in parts for _ in range(10 * seconds)]
    return [np.roll(one, round(3 * np.sin(n)), 0) for n, one in enumerate(frames)]


def test_named_regions_get_the_same_events_from_far_fewer_runs(enrol, with_small):
    parts = [("dress", "dress", 8), ("sneaker", "dress", 8), ("sneaker", "sneaker", 8)]
    frames = shaking(*parts, ("dress", "sneaker", 8))
    frames[40:44] = frames[100:104]  # Too short for the hold.
    Image.fromarray(frames[0]).save("frame.png")
    with open("regions.csv", "w") as file:
        file.write("name,left,top,right,bottom\nL,0,0,0.5,1\nR,0.5,0,1,1\n")
    given = ("watch", write_video("day.mp4", frames), enrol("c.zip"), "--regions", "regions.csv")
    alone = run(*given, "--json").json()
    found, again = (run(*given, "--json", "--bundle", with_small.folder).json() for _ in range(2))
    expected = [("L", 0, "dress"), ("R", 0, "dress"), ("L", 8, "sneaker"), ("R", 16, "sneaker")]
    for events in (alone["events"], found["events"]):
        gist = [(one["region"], one["seconds"], one["label"]) for one in events]
        assert gist == [*expected, ("L", 24, "dress")]
    assert found == again
    assert found["encoded"] < alone["encoded"] / 5


def test_a_small_network_that_sees_nothing_hides_a_change_only_until_the_next_check(
    enrol, with_small, monkeypatch
):
    monkeypatch.setattr(Chain, "small_features", lambda self, some: np.ones((len(some), 4)))
    video = write_video("day.mp4", shaking(("dress", "dress", 4), ("sneaker", "dress", 12)))
    found = run("watch", video, enrol("c.zip"), "--json", "--bundle", with_small.folder).json()
    assert [(one["seconds"], one["label"]) for one in found["events"]] == [
        (0, "dress"),
        (10.8, "sneaker"),
    ]


def test_it_cannot_hide_a_change_in_a_still_picture(enrol, with_small, monkeypatch):
    monkeypatch.setattr(Chain, "small_features", lambda self, some: np.ones((len(some), 4)))
    frames = [scene("dress", "dress")] * 40 + [scene("sneaker", "dress")] * 30
    given = "watch", write_video("day.mp4", frames), enrol("c.zip"), "--json"
    found = run(*given, "--bundle", with_small.folder).json()
    assert [(one["seconds"], one["label"]) for one in found["events"]] == [
        (0, "dress"),
        (4, "sneaker"),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_encoder_has_seen_both_ends_of_every_hold(seed):
    random, follower, student = np.random.default_rng(seed), Follower(1.0), Student()
    truth = np.repeat(random.choice(["a", "b", "c"], 40), random.integers(1, 15, 40)).tolist()
    looks, seen, events = {name: random.normal(size=8) for name in "abc"}, {}, []
    for number, label in enumerate(truth):
        follower.add(number / 5, Scene(number, None, unit(looks[label] + random.normal(0, 0.5, 8))))
        while True:
            events += [(number, state) for state in follower.advance(student)]
            if not (wanted := follower.wanted):
                break
            name = seen[wanted.frame] = truth[wanted.frame]
            wanted.result = SimpleNamespace(
                label=name, scores={name: 1.0}, confidence=1.0, unknown=False, threshold_margin=None
            )
            student.learn(wanted.features, wanted.answer)
    assert len(events) > 5
    for now, state in events[1:]:
        first = round(5 * state.since)
        assert seen[first] == state.label
        assert state.label in [seen.get(number) for number in range(first + 5, now + 1)]


def test_the_student_is_bounded_and_steps_back_after_a_mistake(monkeypatch):
    monkeypatch.setattr(students, "MOST_SAMPLES", 20)
    random, student = np.random.default_rng(0), Student()
    a, b = (Answer(name, 1, 1) for name in "ab")
    rare, *usual = unit(np.eye(8)[[0] + [1] * 60 + [2]] + random.normal(0, 0.01, (62, 8)))
    student.learn(rare, b)
    for features in usual:
        student.learn(features, a)
    near = unit(np.eye(8)[0] + 0.3 * np.eye(8)[3])
    assert (len(student._samples), student.sure_of(near)) == (20, "b")
    student.learn(usual[-1], b)
    assert student.sure_of(near) is None


def test_under_overload_a_real_change_goes_first_and_no_region_starves(enrol, monkeypatch, heard):
    lit = [(scene(*["dress"] * 6) * (0.5 + n % 7 / 14)).astype(np.uint8) for n in range(120)]
    for frame in lit[62:]:
        frame[:, -96:] = scene("sneaker")
    regions = {str(n): (n / 6, 0, (n + 1) / 6, 1) for n in range(6)}
    with onesdaug.load_bundle() as bundle:
        watch = onesdaug.Watch(
            write_video("day.mp4", lit, 5), enrol("c.zip"), bundle=bundle, regions=regions
        )
        watcher, turns = watch._watcher, []
        # As if it were live, and had time for one run of the encoder in each frame.
        watcher._gap, feed = -1, type(watcher.feed)
        monkeypatch.setattr(feed, "is_live", property(lambda _: True, lambda *_: None), False)
        monkeypatch.setattr(feed, "now", property(lambda self: self.seconds + 7.5))
        for region in watcher.regions:
            region.encode = lambda *a, r=region, f=region.encode: (
                turns.append((a[2], r.name)),
                f(*a),
            )
        last = list(watch)[-1]
    assert (last.region, last.label, last.seconds) == ("5", "sneaker", 12.4)
    assert (12.4, "5") in turns
    for name in "01234":
        assert np.diff([0, *(at for at, one in turns if one == name), 24]).max() < 4
    assert sum("not keeping up" in message for message in heard.warnings) == 1


def test_a_states_confidence_is_kept_current(enrol):
    dress, sneaker, heard = scene("dress", "dress"), scene("sneaker", "sneaker"), []
    frames = [dress] * 20 + [sneaker] * 10  # That is too short to be a state.
    Image.fromarray(frames[-1]).save("last.png")
    with onesdaug.load_bundle() as bundle:
        given = write_video("day.mp4", frames), enrol("c.zip")
        watch = onesdaug.Watch(*given, bundle=bundle, threshold="off", hold=1.5)
        (listener := Listener()).on_confidence = heard.append
        watch._watcher.enrolments[0].listeners.append(listener)
        first = next(events := iter(watch))
        list(events)
        (now,) = onesdaug.Classifier.load("c.zip", bundle, threshold="off").classify(["last.png"])
    assert (heard[0].seconds, heard[0].label) == (0, "dress")
    assert heard[0].confidence == pytest.approx(now.scores["dress"], abs=0.05)
    assert heard[0].confidence < first.confidence - 0.05
