"""The teaching routes, without a browser."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.teach import heap
from onesdaug.teach.guidance import CheckResult
from tests.support.commands import run
from tests.support.datasets import GARMENTS, write_garments
from tests.support.pictures import garment
from tests.support.servers import refused, until
from tests.support.teaching import act, cards, keys, send
from tests.support.videos import scene, write_video

FILE = Path("classes.zip")
LEFT, RIGHT = [0, 0, 0.5, 1], [0.5, 0, 1, 1]


def label(client, name, *images, **more):
    return act(client, "label", targets=[client.ids[one] for one in images], name=name, **more)


def stored():
    return Enrolment.load(FILE).counts


def examples(file):
    return set(Enrolment.load(Path(file)).header.examples)


def state(client):
    return client.get("/state").json()


def test_the_file_is_the_one_that_enroll_writes(teach):
    client = teach()
    for name in ("coat", "dress", "sneaker"):
        label(client, name, f"{name}/00", f"{name}/01", f"{name}/02")
    act(client, "edit", key=keys(client)["coat"], description="a cape")
    Path("labels.csv").write_bytes(client.get("/labels.csv").content)
    teach.stop()  # That waits for the light views.
    run("enroll", "labels.csv", "--out", "other.zip", "--describe", "coat=a cape").succeeded()
    ours, theirs = (
        run("classify", f, "heap", "--json").json()["predictions"] for f in (FILE, "other.zip")
    )
    for one, other in zip(ours, theirs, strict=True):
        assert one["scores"] == pytest.approx(other["scores"], abs=1e-3)
    assert len(Enrolment.load(FILE).light_views) == 6


def test_any_classes_come_back_from_the_csv(teach):
    client = teach()
    names = ["-18 frozen", "Orange", "Juice", "Orange Juice", "Unlabelled", "['Orange']"]
    for number, name in enumerate(names):
        label(client, name, f"coat/0{number}")
    label(client, " orange  JUICE", "dress/00")
    assert stored() == dict.fromkeys(names, 1) | {"Orange Juice": 2}
    Path("labels.csv").write_bytes(client.get("/labels.csv").content)
    run("enroll", "labels.csv", "--out", "other.zip").succeeded()
    assert examples("other.zip") == examples(FILE)
    refused(send(client, "add", name="Unknown"), 400, "Choose another")


def test_a_videos_frames_outlast_it_in_a_dataset_and_can_be_cut_again(teach):
    frames = [scene(name, "coat") + np.uint8(n) for name in ("dress", "shirt") for n in range(10)]
    client = teach(write_video(Path("my clip.mp4"), frames))
    marks = client.get("/timeline").json()
    assert [mark["seconds"] for mark in marks] == [0, 0.5, 1, 1.5]
    first = next(one for one in cards(client, "all") if one["name"].endswith("t=0.00"))
    act(client, "label", targets=[first["id"]], name="dress")
    act(client, "label", targets=[{"shot": "video-0-1260"}], name="shirt")  # One that was not read.
    assert {one.name for one in examples(FILE)} == {"my clip.mp4#t=0.00", "my clip.mp4#t=1.30"}
    teach.stop()
    Path("my clip.mp4").unlink()
    Path("classes.zip.teach.json").unlink()
    client = teach()
    act(client, "regions", boxes=[{"name": "", "edges": LEFT}])
    run("enroll", "classes-examples", "--out", "other.zip", "--region", *LEFT).succeeded()
    ours, theirs = Enrolment.load(FILE), Enrolment.load(Path("other.zip"))
    assert (ours.rows, ours.counts) == (theirs.rows, theirs.counts)
    assert ours.features == pytest.approx(theirs.features, abs=1e-5)
    assert act(client, "undo") == "Undid: the change of region."
    assert Enrolment.load(FILE).header.region is None


def test_examples_follow_their_region_from_one_to_several_named_ones(teach):
    client = teach()
    act(client, "regions", boxes=[{"name": "", "edges": LEFT}])
    until(lambda: len(cards(client, "all")) == 30)
    label(client, "coat", "coat/00")
    before = Enrolment.load(FILE).features
    boxes = [{"name": "A", "edges": LEFT, "was": LEFT}, {"name": "B", "edges": RIGHT}]
    act(client, "regions", boxes=boxes)
    after = Enrolment.load(FILE)
    assert (after.header.region, list(after.header.regions)) == (None, ["A", "B"])
    assert after.features == pytest.approx(before, abs=1e-5)
    until(lambda: state(client)["reading"] == {"done": 60, "total": 60, "finished": True})
    boxes[0]["edges"] = [0, 0, 0.25, 1]
    for recut, edges in ((False, "0,0,0.5,1"), (True, "0,0,0.25,1")):
        act(client, "regions", boxes=boxes, recut=recut)
        assert [one.name for one in examples(FILE)] == [f"00.png#region={edges}"]
    refused(send(client, "regions", boxes=[]), 400, "keep at least one")
    refused(send(client, "regions", boxes=[boxes[1]] * 2), 400, "Two regions")
    refused(send(client, "regions", boxes=[{"name": "a", "edges": [0, 0, 1, 0.002]}]), 400, "1%")


def test_an_example_from_elsewhere_can_be_seen_and_one_that_is_lost_removed(teach):
    run("enroll", "heap", "--out", FILE, "--per-class", 2).succeeded()
    Path("heap/coat/00.png").unlink()
    garment("shirt", 9).save("heap/dress/00.png")
    Path("new").mkdir()
    garment("coat", 9).save("new/1.png")
    client = teach("new")
    shown = {one["name"]: one for one in cards(client, "examples", key=keys(client)["coat"])}
    assert [shown[name]["lost"] for name in ("00.png", "01.png")] == [True, False]
    assert client.get(f"/thumbnails/{shown['01.png']['id']}").content.startswith(b"\xff\xd8")
    replaced = cards(client, "examples", key=keys(client)["dress"])[-1]["id"]
    refused(client.get(f"/thumbnails/{replaced}"), 400, "lost")
    box = [{"name": "", "edges": LEFT}]
    refused(send(client, "regions", boxes=box), 400, "2 examples that are lost")
    act(client, "label", targets=[shown["01.png"]["id"]], name="shirt")
    act(client, "unlabel", targets=[shown["00.png"]["id"], replaced])
    act(client, "regions", boxes=box)
    assert stored() == {"ankle-boot": 2, "dress": 1, "shirt": 3, "sneaker": 2}


def test_a_guess_never_replaces_a_label_and_one_undo_takes_back_one_action(teach):
    client = teach()
    for name in GARMENTS:
        label(client, name, f"{name}/00")
    guesses = list(keys(client).values())
    images = [*(f"{name}/01" for name in GARMENTS), "coat/00"]
    given = [{"id": client.ids[one], "guess": guesses[n % 5]} for n, one in enumerate(images)]
    assert act(client, "label", targets=given) == "Saved: 5 labels."
    client = teach()
    assert (act(client, "undo"), stored()) == ("Undid: 5 labels.", dict.fromkeys(GARMENTS, 1))
    assert (act(client, "redo"), stored()) == ("Redid: 5 labels.", dict.fromkeys(GARMENTS, 2))


def test_two_tabs_lose_nothing_and_a_merge_asks_first(teach):
    client = teach()
    label(client, "coat", "coat/00")
    label(client, "dress", "dress/00")
    coat = {"key": keys(client)["coat"], "was": ["coat", ""]}
    act(client, "edit", **coat, name="coat", description="warm", tab="b")
    act(client, "edit", **coat, name="cape", description="")
    refused(send(client, "edit", **coat, description="long"), 400, "“warm”")
    refused(send(client, "edit", key=coat["key"], name="DRESS"), 409, "Merge “cape”")
    act(client, "edit", key=coat["key"], name="DRESS", merge=True)
    assert (stored(), Enrolment.load(FILE).header.descriptions) == ({"dress": 2}, {"dress": "warm"})
    refused(send(client, "label", targets=[client.ids["coat/01"]], key=coat["key"]), 400, "merged")
    refused(send(client, "undo", tab="b"), 409, "another tab: the merging of “cape” into “dress”")


def test_the_check_is_drawn_first_teaches_nothing_and_survives_a_restart(teach):
    client = teach(draws=True)
    drawn = list(client.session.now().drawn)
    names = {id: name for name, id in client.ids.items()}
    assert 3 < len(drawn) < 15
    while asked := cards(client, "ask"):  # All that is ever suggested, whatever the answers.
        for one in asked:
            label(client, names[one["id"]][:-3], names[one["id"]])
    assert Enrolment.load(FILE).rows.keys() == names.keys() - set(drawn)
    # One that the user picks out counts only in its turn, but its label is its answer at once.
    answers = {one["id"]: one["guess"] for one in cards(client, "check")}
    wrong = next(name for name, key in keys(client).items() if key != answers[drawn[1]])
    label(client, wrong, names[drawn[1]])
    assert state(client)["accuracy"]["checked"] == 0
    assert drawn[1] in [one["id"] for one in cards(client, "answer", key=keys(client)[wrong])]
    act(client, "label", targets=drawn[:1], name=names[drawn[0]][:-3], is_check=True)
    Path("heap/broken.png").write_text("no picture")
    client = teach(draws=True, exclude=["shirt/05.png"])
    right = run("classify", FILE, f"heap/{names[drawn[0]]}.png", "--json").json()["predictions"]
    expected = {"checked": 2, "right": int(right[0]["label"] in names[drawn[0]])}
    assert state(client)["accuracy"].items() >= expected.items()
    assert Enrolment.load(FILE).rows.keys().isdisjoint(drawn)

    run(*shlex.split(state(client)["commands"]["classify"])[1:]).succeeded()
    for name, key in keys(client).items():
        assert len(list(Path("sorted", name).glob("*"))) == len(cards(client, "answer", key=key))
    assert len(list(Path("sorted").glob("*/*"))) == 29


@pytest.mark.parametrize(("is_right", "last"), [(True, "good"), (False, "alike")])
def test_the_guidance_goes_from_step_to_step_and_never_back(teach, is_right, last, shipped_bundle):
    shutil.rmtree("heap")
    random = np.random.default_rng(0)
    for name in ("dress", "sneaker"):
        Path("heap", name).mkdir(parents=True)
        for n in range(70):
            noisy = np.asarray(garment(name)).clip(0, 250) + random.integers(
                0, 3, (28, 28, 1), np.uint8
            )
            Image.fromarray(noisy).save(f"heap/{name}/{n:02}.png")
    client, stages = teach(draws=True, bundle=shipped_bundle), []
    truth = {id: name[:-3] for name, id in client.ids.items()}
    while (now := state(client)["guidance"])["stage"] != last:
        stages.append((now["stage"], now["step"]))
        assert len(stages) < 50
        view = {"label": "ask", "check": "check"}[now["step"]]
        id = cards(client, view)[0]["id"]
        name = truth[id] if is_right else ("a", "b")[len(stages) % 2]
        act(client, "label", targets=[id], name=name, is_check=view == "check")
    expected = [("starting", "label"), ("labelling", "label"), ("unchecked", "check")]
    assert stages == sorted(stages, key=expected.index)
    assert set(stages) == set(expected)


def test_notes_of_version_1_open(teach):
    client = teach()
    label(client, "coat", "coat/00")
    label(client, "shirt", "shirt/00")
    ids = client.ids["coat/01"], client.ids["dress/00"]
    teach.stop()
    notes = '{"version":1,"classes":["hat","coat"],"checks":{"%s":"coat"},"skipped":["%s"]}'
    Path("classes.zip.teach.json").write_text(notes % ids)
    for _ in range(2):
        found = state(client := teach())
        names = [one["name"] for one in found["classes"]]
        assert (names, found["accuracy"]["checked"], found["skipped"]) == (
            ["coat", "hat", "shirt"],
            1,
            1,
        )
        label(client, "shirt", "shirt/01")
    assert json.loads(Path("classes.zip.teach.json").read_text())["version"] == 2


@pytest.mark.parametrize(("right", "checked"), [(0, 5), (17, 20), (40, 40)])
def test_the_interval_is_wilsons(right, checked):
    found = CheckResult.of([("a", n < right) for n in range(checked)])
    expected = binomtest(right, checked).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-4)


def test_an_earlier_enrolment_keeps_all_that_it_had(teach):
    earlier = shutil.move("heap/coat", Path(write_garments(Path("earlier"), 1), "cape"))
    more = ("--validation", "heap", "--unlabelled", earlier, "--describe", "cape=a coat")
    run("enroll", "earlier", "--out", FILE, *more).succeeded()
    before, client = Enrolment.load(FILE), teach()
    label(client, "dress", "dress/05")
    act(client, "edit", key=keys(client)["shirt"], name="top")
    after = Enrolment.load(FILE)
    assert after.counts == {
        "ankle-boot": 1,
        "cape": 6,
        "coat": 1,
        "dress": 2,
        "sneaker": 1,
        "top": 1,
    }
    assert (after.header.descriptions, after.header.unlabelled) == ({"cape": "a coat"}, 6)
    assert sum(one.label == "top" for one in after.header.validation) == 6
    assert (after.name_vectors["cape"] == before.name_vectors["cape"]).all()
    refused(send(client, "regions", boxes=[{"name": "", "edges": LEFT}]), 400, "--forget")
    run("enroll", "earlier", "--out", FILE).failed(2, "Another onesdaug")


def test_it_follows_what_enroll_did_between_runs(teach):
    client = teach()
    for name in ("coat", "dress", "shirt"):
        label(client, name, f"{name}/00")
    act(client, "edit", key=keys(client)["coat"], description="a cape")
    teach.stop()
    run("enroll", "--out", FILE, "--remove", "dress", "--no-names").succeeded()
    client = teach()
    assert (list(keys(client)), state(client)["undo"]) == (["coat", "shirt"], None)
    label(client, "hat", "dress/01")
    assert stored() == {"coat": 1, "hat": 1, "shirt": 1}
    assert Enrolment.load(FILE).header.descriptions == {"coat": "a cape"}


def test_it_follows_its_folder(teach):
    client = teach()
    act(client, "skip", targets=[client.ids["coat/00"]])
    shutil.rmtree("heap/coat")
    until(lambda: state(client)["images"] == 24)
    assert state(client)["skipped"] == 0
    refused(send(client, "label", targets=[client.ids["coat/01"]], name="a"), 400, "no longer")
    Path("heap/new.png").write_text("half copied")
    until(lambda: state(client)["unreadable"]["count"] == 1)
    garment("coat", 8).save("heap/new.png")
    until(lambda: (state(client)["images"], state(client)["unreadable"]["count"]) == (25, 0))


def test_the_file_is_locked_while_the_heap_is_listed(teach, monkeypatch):
    enroll, outcomes = ("enroll", "heap/coat/00.png", "--label", "hat", "--out", FILE), []
    listed = heap.Heap.__init__
    monkeypatch.setattr(
        heap.Heap, "__init__", lambda *given: outcomes.append(run(*enroll)) or listed(*given)
    )
    label(teach(), "dress", "dress/00")
    outcomes[0].failed(2, "Another onesdaug")
    assert stored() == {"dress": 1}


def test_a_label_does_not_erase_a_file_that_was_copied_over_the_taught_one(teach):
    client = teach()
    run("enroll", "heap/coat", "--label", "hat", "--out", "other.zip").succeeded()
    shutil.copy("other.zip", FILE)
    reply = send(client, "label", targets=[client.ids["dress/00"]], name="dress")
    refused(reply, 400, "would lose 6 of its examples")
    assert stored() == {"hat": 6}


def test_a_bad_file_is_listed_and_a_large_heap_is_sampled(teach, monkeypatch):
    Path("heap/broken.jpg").write_text("not a picture")
    shutil.copy("heap/coat/00.png", "heap/copy.png")
    found = state(teach())
    assert (found["images"], found["sampled_from"], found["unreadable"]["count"]) == (30, None, 1)
    assert "broken.jpg" in found["unreadable"]["reasons"][0]
    monkeypatch.setattr(heap, "MOST_IMAGES", 10)
    found = state(teach())
    assert (found["reading"]["total"], found["sampled_from"]) == (10, 32)


def test_only_thumbnails_are_served_and_only_to_the_page(teach):
    client = teach()
    picture = f"/thumbnails/{client.ids['coat/00']}"
    assert client.get(picture).content.startswith(b"\xff\xd8")
    for path in ("/thumbnails/heap%2Fcoat%2F00.png", "/thumbnails/..", "/heap/coat/00.png"):
        assert client.get(path).headers["content-type"] != "image/jpeg"
    for headers in ({"Origin": "http://example.test"}, {"Host": "example.test"}):
        refused(client.get(picture, headers=headers), 403, "token")
        refused(client.post("/change", json={}, headers=headers), 403, "token")
    client = teach(token="a" * 16)
    assert {client.get(path).status_code for path in ("/", "/app.js")} == {200}
    for path in ("/state", picture, "/live", "/events", "/shots/live-1", "/labels.csv"):
        assert client.get(path).status_code == 401
    assert client.get(picture, headers={"Authorization": f"Bearer {'a' * 16}"}).status_code == 200


@pytest.mark.parametrize("full", ["classifier.enrolment.Enrolment", "teach.notes.Notes"])
def test_a_change_that_cannot_be_saved_is_neither_shown_nor_kept(teach, monkeypatch, full):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    client = teach()
    label(client, "dress", "dress/00")
    monkeypatch.setattr(f"onesdaug.{full}.save", refuse)
    refused(send(client, "label", targets=[client.ids["coat/00"]], name="a"), 500, "space")
    assert (list(keys(client)), stored()) == (["dress"], {"dress": 1})
