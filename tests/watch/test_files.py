"""Watching a recording."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import onesdaug
from onesdaug.watch import kept_frames
from tests.support.commands import run
from tests.support.videos import scene, write_video

BLACK = 0 * scene("dress", "dress")


def gist(events):
    return [(one["name"], one["seconds"], one["label"]) for one in events]


def test_two_regions_give_their_own_events_in_every_form(enrol):
    frames = [scene("dress", "dress")] * 20 + [scene("sneaker", "dress")] * 20 + [BLACK] * 20
    frames[14] = frames[25]
    given = (write_video("day.mp4", frames), enrol("left.zip"), enrol("right.zip", 1))
    found = run("watch", *given, "--json").json()
    assert gist(found["events"]) == [
        ("left", 0, "dress"),
        ("right", 0, "dress"),
        ("left", 2, "sneaker"),
        ("left", 4, "unknown"),
        ("right", 4, "unknown"),
    ]
    assert (found["frames"], found["encoded"]) == (60, 7)
    assert [*map(json.loads, run("watch", *given).succeeded().out.splitlines())] == found["events"]
    with onesdaug.load_bundle() as bundle:
        assert [*map(asdict, onesdaug.Watch(*given, bundle=bundle))] == found["events"]


@pytest.mark.parametrize("noise", [2, 12])
def test_a_still_scene_with_noise_is_hardly_encoded(noise, enrol):
    random, still = np.random.default_rng(0), scene("dress", "dress") * 0.7 + 40
    frames = [random.normal(still, noise).clip(0, 255).astype(np.uint8) for _ in range(150)]
    found = run("watch", write_video("still.mp4", frames, 25), enrol("c.zip"), "--json").json()
    assert found["encoded"] < 0.02 * found["frames"]


def test_a_change_too_slow_for_two_frames_to_show_is_found(enrol):
    before, after = scene("dress", "dress"), scene("sneaker", "sneaker")
    frames = [(before * (1 - t) + after * t).astype(np.uint8) for t in np.linspace(0, 1, 500)]
    found = run("watch", write_video("slow.mp4", frames, 25), enrol("c.zip"), "--json").json()
    assert [found["events"][n]["label"] for n in (0, -1)] == ["dress", "sneaker"]


def test_a_changed_enrolment_is_picked_up_and_a_broken_one_is_not(enrol, heard):
    frames = [one for name in ("dress", "sneaker", "dress") for one in [scene(name, name)] * 30]
    video, file = write_video("day.mp4", frames), Path(enrol("c.zip"))
    newer = Path(enrol("newer.zip", frock="dress", shoe="sneaker"))
    with onesdaug.load_bundle() as bundle:
        events = iter(onesdaug.Watch(video, file, bundle=bundle))
        assert next(events).label == "dress"
        file.write_bytes(b"PK")
        assert next(events).label == "sneaker"
        newer.replace(file)
        assert [event.label for event in events] == ["shoe", "frock"]


def test_doubtful_frames_are_kept_whole_once_and_within_the_limit(enrol, monkeypatch):
    frames = [scene("dress", "dress")] * 20 + [BLACK] * 30 + [BLACK + 255] * 30 + [BLACK] * 20
    given = ("watch", write_video("day.mp4", frames), enrol("c.zip"), "--save-doubtful")
    for _ in range(2):
        run(*given, "kept").succeeded()
    answers = run("classify", "c.zip", "kept", "--json").json()["predictions"]
    assert [one["label"] for one in answers] == ["unknown"] * 2
    assert len(list(Path("kept").iterdir())) == 2
    monkeypatch.setattr(kept_frames, "MOST_FRAMES", 1)
    assert "has reached 1 frames" in run(*given, "few").succeeded().err
    assert len(list(Path("few").iterdir())) == 1


def test_what_cannot_be_watched_is_named(enrol):
    file = enrol("c.zip")
    run("watch", "nothing.mp4", file).failed(2, "There is no video at nothing.mp4")
    run("watch", file, file).failed(2, "c.zip", "a video")
    run("watch", "/dev/video99", file).failed(2, "Cannot read /dev/video99")
    run("watch", "a.mp4", file, file).failed(2, "another name")
    run("watch", "a.mp4", file, "--hold", -1).failed(2, "--hold")
    run("watch", "a.mp4", file, "--mqtt", "mqtt://me:${UNSET_WORD}@localhost").failed(
        2, "UNSET_WORD"
    )
    assert (
        "secret"
        not in run("watch", file, "rtsp://me:secret@localhost/a").failed(2, "source first").err
    )
    assert (
        "secret"
        not in run("watch", "a.mp4", file, "--mqtt", "mqtt://me:secret/@localhost").failed(2).err
    )


def test_each_region_keeps_its_own_doubtful_frames_though_they_are_dim(enrol):
    dim = [scene(name, "dress") // 16 for name in ("coat", "shirt") for _ in range(30)]
    Path("regions.csv").write_text("name,left,top,right,bottom\nL,0,0,0.5,1\nR,0.5,0,1,1\n")
    given = ("--regions", "regions.csv", "--save-doubtful", "kept", "--threshold", 0)
    run("watch", write_video("night.mp4", dim), enrol("c.zip"), *given).succeeded()
    assert sorted(file.parent.name for file in Path("kept").glob("*/*.jpg")) == ["L", "L", "R"]
