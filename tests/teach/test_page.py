"""The page, in a real Chromium."""

import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from onesdaug.classifier.enrolment import Enrolment
from tests.support.commands import command, run
from tests.support.pictures import garment
from tests.support.servers import until
from tests.support.videos import free_port, program, scene, write_video

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page, faults = browser.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        yield page
        browser.close()
    assert not faults


@pytest.fixture
def teach(cpu_bundle, page, tmp_path, monkeypatch):
    """Starts the command on one port, after killing any earlier one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(cpu_bundle.folder))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    port, running = free_port(), []

    def kill():
        for process in running:
            process.kill()
            process.communicate()

    def start(source):
        given = command("teach", source, "--out", "classes.zip", "--port", port)
        running[:] = [subprocess.Popen(given, stdout=subprocess.PIPE, text=True)]
        assert "Open http://127.0.0.1" in running[0].stdout.readline()
        return f"http://127.0.0.1:{port}"

    start.kill = kill
    yield start
    kill()


def stored():
    return Enrolment.load(Path("classes.zip")).counts


def test_from_a_heap_to_the_answers_of_classify(teach, page):
    Path("heap").mkdir()
    for name in ("dress", "sneaker", "coat"):
        for number in range(12):
            garment(name, number).save(f"heap/{name}-{number}.png")
    Path("heap/broken.png").write_text("no picture")
    url = teach("heap")

    def is_read():
        return httpx.get(f"{url}/state", trust_env=False).json()["reading"]["finished"]

    until(is_read)  # The questions depend on which images have been read.
    page.goto(url)
    cards, current, keys = page.locator(".card"), page.locator(".card.current img"), page.keyboard
    expect(page.get_by_text("1 file could not be read")).to_be_visible()

    for left in range(8, 0, -1):  # By keyboard alone.
        expect(cards).to_have_count(left)
        name = current.get_attribute("alt").partition("-")[0]
        keys.type(name)
        keys.press("Enter")
    expect(cards).to_have_count(8)
    assert (sum(stored().values()), len(stored())) == (8, 3)
    for _ in range(7):  # On to an image that has a guess.
        keys.press("Escape" if page.locator("#accept").is_enabled() else "ArrowRight")
    for key in ("Enter", "1"):
        keys.press(key)
        expect(cards).to_have_count(7)
        assert sum(stored().values()) == 9
        keys.press("Control+z")
        expect(cards).to_have_count(8)
        assert sum(stored().values()) == 8
    keys.press("Delete")
    expect(page.get_by_role("button", name="Skipped")).to_be_visible()

    before = stored()
    page.get_by_label("Edit coat").click()
    page.get_by_label("Name", exact=True).fill(MARKUP)
    keys.press("Enter")
    page.get_by_label(f"Edit {MARKUP}").click()
    page.get_by_role("button", name="Remove class").click()
    expect(page.locator("#classes li")).to_have_count(2)
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("#classes li")).to_have_count(3)
    assert stored()[MARKUP] == before["coat"]

    page.get_by_role("button", name="Review").click()
    expect(cards).to_have_count(36 - 8 - 1)
    for card in page.locator(".card:has(img[alt^=dress])").all()[:2]:
        card.click()
    page.get_by_label("Label as dress").click()
    expect(cards).to_have_count(25)
    teach.kill()
    expect(page.get_by_text("is not answering")).to_be_visible()
    teach("heap")
    expect(page.get_by_text("is not answering")).to_be_hidden()
    until(is_read)
    assert stored()["dress"] == before["dress"] + 2

    page.get_by_role("button", name="Check").click()
    expect(cards).to_have_count(8)
    page.get_by_label("Label as dress").click()
    expect(page.locator("#accuracy")).to_contain_text("of 1 random image (95% interval")

    answers = run("classify", "classes.zip", "heap", "--skip-unreadable", "--json").json()
    for name in (*stored(), "unknown"):
        page.locator("aside").get_by_title(name, exact=True).click()
        expected = {Path(a["image"]).name for a in answers["predictions"] if a["label"] == name}
        expect(page.locator("h1")).to_have_text(name)
        expect(cards).to_have_count(len(expected))
        assert {one.get_attribute("alt") for one in page.locator(".card img").all()} == expected

    page.get_by_role("button", name="Finish").click()
    expect(page.locator("code").first).to_contain_text("onesdaug classify classes.zip heap")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert Path(download.value.path()).read_text().count("\n") == 1 + 11


def test_a_region_is_drawn_on_a_frame_on_a_phone_with_a_token(teach, page, monkeypatch):
    monkeypatch.setenv("ONESDAUG_TOKEN", "a" * 16)
    write_video("day.mp4", [scene("dress", "coat")] * 20 + [scene("sneaker", "coat")] * 20)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(teach("day.mp4"))
    page.get_by_label("ONESDAUG_TOKEN").fill("a" * 16)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Region").click()
    picture = page.locator("#canvas img")
    expect(picture).to_have_js_property("naturalWidth", 192)
    box = picture.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] - 1)
    page.mouse.down()
    page.mouse.move(box["x"] - 9, box["y"] - 9)
    page.mouse.up()
    page.get_by_role("button", name="Use this region").click()
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 96)
    region = Enrolment.load(Path("classes.zip")).header.region
    assert region == pytest.approx((0, 0, 0.5, 1), abs=0.02)
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_every_button_is_safe_before_the_first_reply(teach, page):
    Path("heap").mkdir()
    garment("coat", 0).save("heap/coat.png")
    page.route("**/state", lambda route: None)  # The reply never comes.
    with page.expect_request("**/state"):
        page.goto(teach("heap"))
    offered = page.locator("button:enabled:visible")
    assert offered.count() == 5  # The four steps, and the one that adds a class.
    for button in offered.all():
        button.click()
        page.keyboard.press("Escape")
    page.unroute_all(behavior="ignoreErrors")


def test_a_picture_that_did_not_come_is_reported_or_asked_for_again(teach, page):
    Path("heap").mkdir()
    garment("coat", 0).save("heap/coat.png")
    page.route("**/thumbnails/*", lambda route: route.abort())
    with page.expect_event("requestfailed"):
        page.goto(teach("heap"))
    for opener in ("Region", "Enlarge"):
        page.get_by_role("button", name=opener).click()
        expect(page.locator("dialog[open] .error")).to_contain_text("could not be shown")
        page.keyboard.press("Escape")
    page.route("**/state", lambda route: route.abort())
    expect(page.get_by_text("is not answering")).to_be_visible()
    page.unroute_all()
    expect(page.locator(".card img")).to_have_js_property("naturalWidth", garment("coat", 0).width)
