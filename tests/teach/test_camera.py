"""The page on a live camera."""

import json
from datetime import datetime, timezone
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from playwright.sync_api import expect

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.samples import photos
from onesdaug.teach.camera import event_log
from onesdaug.teach.camera.lacks import MOVED, Look, lacks
from onesdaug.watch.events import Event
from tests.support.commands import run
from tests.support.servers import until
from tests.support.videos import Camera, rtsp_server, scene

PASSWORD = "hunter2hunter2"


def test_from_an_empty_folder_to_right_events_and_a_correction_that_outlasts_a_kill(
    process, page, stack, tmp_path
):
    stack.callback((server := rtsp_server(tmp_path, PASSWORD)).stop)
    stack.callback((camera := Camera(server.port, scene("dress", "sneaker"))).close)
    until(lambda: camera.sent > 2)
    address = f"rtsp://viewer:{PASSWORD}@127.0.0.1:{server.port}/camera"
    page.goto(url := process("teach", address, "--out", "shelf.zip"))
    boxes, toast = page.locator("#live .box"), page.locator("#toast")
    expect(boxes).to_be_visible()

    page.get_by_role("button", name="Regions").click()
    expect(page.locator("#canvas img")).to_have_js_property("naturalWidth", 192)
    box = page.locator("#canvas img").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] - 1)
    page.mouse.down()
    page.mouse.move(box["x"] - 9, box["y"] - 9)
    page.mouse.up()
    page.locator("#region-name").fill("A1")
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Save").click()
    expect(boxes).to_have_text(["A1", "A2"])
    for number, name in enumerate(["full", "empty"]):
        boxes.nth(number).click()
        page.keyboard.type(f"{name}\n")
        expect(toast).to_contain_text(f"“{name}”")
    expect(boxes).to_contain_text(["A1: full", "A2: empty"])
    camera.pixels = scene("sneaker", "dress")
    expect(boxes).to_contain_text(["A1: empty", "A2: full"])
    expect(page.locator("#why img")).to_have_js_property("naturalWidth", 96)
    assert PASSWORD not in page.content() + httpx.get(f"{url}/state", trust_env=False).text

    watch = ("watch", address, "shelf.zip", "--page", "--hold", 0.3, "--threshold", "off")
    process(*watch)

    def event():
        found = json.loads(process.out.readline())
        age = datetime.now(timezone.utc) - datetime.fromisoformat(found["time"])
        assert 0 < age.total_seconds() < 30
        return found["region"], found["label"]

    assert {event(), event()} == {("A1", "empty"), ("A2", "full")}
    camera.pixels = scene("coat", "dress")  # It has never seen a coat, which we call empty.
    assert event() == ("A1", "full")
    page.locator("nav").get_by_text("Events").click()
    latest = page.locator(".card").first
    expect(latest).to_contain_text("A1")
    expect(latest.locator("span")).to_have_text("full")
    page.wait_for_timeout(350)
    latest.get_by_text("That is wrong").click()
    expect(toast).to_contain_text("Saved: 1 label of “empty”")
    assert event() == ("A1", "empty")

    process(*watch)
    page.reload()
    expect(page.locator(".card.labelled")).to_contain_text("It said full")
    expect(page.locator(".card.labelled img")).to_have_js_property("naturalWidth", 96)
    assert {event(), event()} == {("A1", "empty"), ("A2", "full")}
    page.locator("nav").get_by_text("Camera").click()
    server.stop()
    expect(page.locator("#lacks")).to_contain_text(f"rtsp://127.0.0.1:{server.port} is away")
    process.kill()
    run("enroll", "shelf-examples", "--out", "again.zip", "--views", 0).succeeded()
    taught, again = (Enrolment.load(Path(name)) for name in ("shelf.zip", "again.zip"))
    assert (again.counts, again.rows.keys()) == ({"empty": 2, "full": 1}, taught.rows.keys())


def test_it_says_what_it_lacks():
    room, other = (Image.open(path).convert("RGB").resize((320, 180)) for path in photos())
    night = ImageEnhance.Brightness(ImageOps.grayscale(room).convert("RGB")).enhance(0.3)
    busy = room.copy()
    busy.paste(other.resize((100, 180)))
    turned = Image.fromarray(np.roll(np.asarray(room), 20, 1))
    taught = {"open": [Look.of(room)], "closed": [Look.of(room), Look.of(night)]}
    at_night = "There is no example of “open” at night."
    assert lacks(Look.of(busy), taught) == [f"{at_night} Add some after dark."]
    assert lacks(Look.of(night), taught) == [f"{at_night} It is dark now, so add some."]
    assert [lacks(Look.of(one), taught)[0] for one in (turned, other)] == [MOVED] * 2


def test_the_history_of_events_is_bounded_and_drops_its_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MOST_EVENTS", 3)
    monkeypatch.setattr(event_log, "as_jpeg", lambda frame: frame.encode())
    log = event_log.EventLog(tmp_path)
    for number in range(6):
        log._add(Event("door", number, "open", 0.9), f"frame {number}", None)
    again = event_log.EventLog(tmp_path)
    assert [again.jpeg(one.frame) for one in again.events] == [b"frame 3", b"frame 4", b"frame 5"]
    assert len(list(tmp_path.glob("*.jpg"))) == 3
    with pytest.raises(ValueError, match="no longer kept"):
        again.jpeg("event-0")
