"""The teaching routes, without a browser."""

import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from scipy.stats import binomtest

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.teach import heap
from onesdaug.teach.routes import create_teaching_app
from onesdaug.teach.session import open_session
from onesdaug.teach.sorted_heap import CheckResult
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import garment
from tests.support.servers import refused, until
from tests.support.videos import write_video

FILE = Path("classes.zip")


@pytest.fixture
def teach(edge_bundle, tmp_path, monkeypatch):
    """Starts a session on `heap`, after closing any earlier one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(edge_bundle.folder))
    write_garments(Path("heap"), 6)
    with ExitStack() as stack:

        def start(token=None, wait_for=lambda heap: heap.is_finished):
            stack.close()
            chain = stack.enter_context(SharedChain(edge_bundle.folder, DeviceOptions()))
            session = stack.enter_context(open_session(Path("heap"), FILE, chain, Reader()))
            until(lambda: wait_for(session.heap))
            client = TestClient(create_teaching_app(session, token), "http://127.0.0.1")
            client.ids = {
                n.removeprefix("heap/")[:-4]: one.id
                for one in session.now().images
                for n in one.names
            }
            return client

        yield start


def post(client, action, **body):
    reply = client.post(f"/{action}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def label(client, name, *images, check=False):
    return post(client, "label", ids=[client.ids[one] for one in images], label=name, check=check)


def stored():
    return {name: len(own) for name, own in Enrolment.load(FILE).listing().items()}


def examples(file):
    return set(Enrolment.load(file).header.examples)


def test_the_file_is_the_one_that_enroll_writes(teach):
    client = teach()
    for name in ("coat", "dress", "sneaker"):
        label(client, name, f"{name}/00", f"{name}/01")
    post(client, "edit", name="coat", new_name="coat", description="a cape")
    Path("labels.csv").write_bytes(client.get("/labels.csv").content)
    run("enroll", "labels.csv", "--out", "other.zip", "--describe", "coat=a cape").succeeded()
    ours, theirs = (
        run("classify", f, "heap", "--json").json()["predictions"] for f in (FILE, "other.zip")
    )
    for one, other in zip(ours, theirs, strict=True):
        assert one["scores"] == pytest.approx(other["scores"], abs=1e-3)


def test_any_classes_come_back_from_the_csv(teach):
    client = teach()
    names = ["-18 frozen", "Orange", "Juice", "Orange Juice", "Unlabelled", "['Orange']"]
    for number, name in enumerate(names):
        label(client, name, f"coat/0{number}")
    label(client, " orange  JUICE", "dress/00")
    assert stored() == dict.fromkeys(names, 1) | {"Orange Juice": 2}
    Path("labels.csv").write_bytes(client.get("/labels.csv").content)
    run("enroll", "labels.csv", "--out", "other.zip").succeeded()
    assert examples(Path("other.zip")) == examples(FILE)


def test_a_videos_frames_come_back_from_the_csv(teach):
    shutil.rmtree("heap")
    Path("heap").mkdir()
    frames = [
        np.asarray(garment(name, n, (64, 48))) for name in ("coat", "dress") for n in range(10)
    ]
    write_video(Path("heap/my clip.mp4"), frames)
    client = teach()
    for number, id in enumerate(
        one["id"] for one in client.get("/images?view=ask").json()["images"]
    ):
        post(client, "label", ids=[id], label=["coat", "dress"][number % 2])
    Path("labels.csv").write_bytes(client.get("/labels.csv").content)
    run("enroll", "labels.csv", "--out", "other.zip").succeeded()
    assert examples(Path("other.zip")) == examples(FILE)
    assert {one.name for one in examples(FILE)} == {f"my clip.mp4#t={n / 2:.2f}" for n in range(4)}
    assert run("eval", "labels.csv", "--classes", FILE, "--json").json()["images"] == 4


def test_an_undo_takes_back_only_its_own_change(teach):
    client = teach()
    first = label(client, "coat", "coat/00", "coat/01")
    label(client, "dress", "dress/00", "coat/01")
    label(client, "Coat ", "coat/02")
    post(client, "undo", token=first)
    assert stored() == {"coat": 1, "dress": 2}
    removal = post(client, "remove", name="dress")
    label(client, "shirt", "shirt/00")
    post(client, "undo", token=removal)
    merging = post(client, "edit", name="shirt", new_name="coat", description="")
    assert stored() == {"coat": 2, "dress": 2}
    post(client, "undo", token=merging)
    assert stored() == {"coat": 1, "dress": 2, "shirt": 1}
    refused(client.post("/undo", json={"token": merging}), 400, "too old")
    refused(client.post("/remove", json={"name": "gone"}), 400, "no class")
    refused(client.post("/add", json={"name": "Unknown"}), 400, "another name")


def test_the_random_check_teaches_nothing_and_survives_a_restart(teach):
    client = teach()
    label(client, "coat", "coat/00")
    label(client, "sneaker", "sneaker/00")
    checked = [f"{name}/0{n}" for name in ("coat", "sneaker") for n in range(1, 6)]
    for image in checked:
        label(client, image[:-3], image, check=True)
    post(client, "skip", ids=[client.ids["dress/00"]])
    post(client, "add", name="hat")
    assert stored() == {"coat": 1, "sneaker": 1}
    state = teach().get("/state").json()
    answers = run("classify", FILE, *(f"heap/{one}.png" for one in checked), "--json").json()
    right = sum(one["label"] in one["image"] for one in answers["predictions"])
    assert (state["accuracy"]["checked"], state["accuracy"]["right"]) == (10, right)
    assert ([one["name"] for one in state["classes"]], state["skipped"]) == (
        ["coat", "sneaker", "hat"],
        1,
    )


def test_notes_of_version_1_open(teach):
    client = teach()
    label(client, "coat", "coat/00")
    ids = client.ids["coat/01"], client.ids["dress/00"]
    notes = '{"version":1,"classes":["hat","coat"],"checks":{"%s":"coat"},"skipped":["%s"]}'
    Path("classes.zip.teach.json").write_text(notes % ids)
    state = teach().get("/state").json()
    found = (
        [one["name"] for one in state["classes"]],
        state["accuracy"]["checked"],
        state["skipped"],
    )
    assert found == (["hat", "coat"], 1, 1)


@pytest.mark.parametrize(("right", "checked"), [(0, 5), (17, 20), (40, 40)])
def test_the_interval_is_wilsons(right, checked):
    found, expected = (
        CheckResult.of(right, checked),
        binomtest(right, checked).proportion_ci(method="wilson"),
    )
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-4)


def test_an_earlier_enrolment_keeps_all_that_it_had(teach):
    earlier = shutil.move("heap/coat", Path(write_garments(Path("earlier"), 1), "cape"))
    more = ("--validation", "heap", "--unlabelled", earlier, "--describe", "cape=a coat")
    run("enroll", "earlier", "--out", FILE, *more).succeeded()
    before, client = Enrolment.load(FILE), teach()
    label(client, "dress", "dress/05")
    post(client, "edit", name="shirt", new_name="top", description="")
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
    refused(client.post("/region", json={"edges": [0, 0, 0.5, 1]}), 400, "not in this heap")
    run("enroll", "earlier", "--out", FILE).failed(2, "Another onesdaug")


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
    reply = client.post("/label", json={"ids": [client.ids["dress/00"]], "label": "dress"})
    refused(reply, 400, "would lose 6 of its examples")
    assert stored() == {"hat": 6}


def test_a_bad_file_is_listed_and_a_large_heap_is_sampled(teach, monkeypatch):
    Path("heap/broken.jpg").write_text("not a picture")
    shutil.copy("heap/coat/00.png", "heap/copy.png")
    state = teach().get("/state").json()
    assert (state["images"], state["sampled_from"], state["unreadable"]["count"]) == (30, None, 1)
    assert "broken.jpg" in state["unreadable"]["reasons"][0]
    monkeypatch.setattr(heap, "MOST_IMAGES", 10)
    state = teach().get("/state").json()
    assert (state["reading"]["total"], state["sampled_from"]) == (10, 32)


def test_only_thumbnails_are_served_and_only_to_the_page(teach):
    client = teach()
    picture = f"/thumbnails/{client.ids['coat/00']}"
    assert client.get(picture).content.startswith(b"\xff\xd8")
    for path in ("/thumbnails/heap%2Fcoat%2F00.png", "/thumbnails/..", "/heap/coat/00.png"):
        assert client.get(path).headers["content-type"] != "image/jpeg"
    for headers in ({"Origin": "http://example.test"}, {"Host": "example.test"}):
        refused(client.get(picture, headers=headers), 403, "token")
        refused(client.post("/add", json={"name": "a"}, headers=headers), 403, "token")
    client = teach("a" * 16)
    assert [client.get(p).status_code for p in ("/", "/app.js", "/state", picture)] == [
        200,
        200,
        401,
        401,
    ]
    assert client.get(picture, headers={"Authorization": f"Bearer {'a' * 16}"}).status_code == 200


def test_a_change_that_cannot_be_saved_is_not_shown(teach, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    client = teach()
    monkeypatch.setattr(Enrolment, "save", full)
    refused(
        client.post("/label", json={"ids": [client.ids["coat/00"]], "label": "a"}), 500, "space"
    )
    assert client.get("/state").json()["classes"] == []


def test_a_small_heap_is_asked_about_though_a_request_came_after_its_last_image(teach, monkeypatch):
    for folder in sorted(Path("heap").iterdir())[2:]:
        shutil.rmtree(folder)
    go, encode = threading.Event(), heap.Heap._encode
    monkeypatch.setattr(heap.Heap, "_encode", lambda *given: (encode(*given), go.wait(60)))
    client = teach(wait_for=lambda one: one.done == one.total)
    assert client.get("/images?view=ask").json()["total"] == 0
    go.set()
    until(lambda: client.get("/state").json()["reading"]["finished"])
    assert client.get("/images?view=ask").json()["total"] == 8


def test_light_views_follow_a_label_and_are_those_of_enroll(teach):
    client = teach()
    label(client, "coat", "coat/00", "coat/01", "coat/02")
    label(client, "dress", "dress/00")
    client = teach()  # Closing a session waits for them.
    for name, numbers in (("coat", "012"), ("dress", "0")):
        photos = [f"heap/{name}/0{number}.png" for number in numbers]
        run("enroll", *photos, "--label", name, "--out", "enrolled.zip").succeeded()
    taught, enrolled = (Enrolment.load(Path(name)) for name in (FILE, "enrolled.zip"))
    assert taught.light_views.keys() == {client.ids[n] for n in ("coat/00", "coat/01", "dress/00")}
    for id, views in enrolled.light_views.items():
        assert taught.light_views[id].features == pytest.approx(views.features, abs=1e-4)
    assert taught.header.fit.scale == pytest.approx(enrolled.header.fit.scale, rel=1e-3)
