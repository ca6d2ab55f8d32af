"""The page on a heap, in a real browser."""

from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.server.listening import answering, listening
from tests.support.commands import run
from tests.support.pictures import garment
from tests.support.servers import until
from tests.support.teaching import act, keys
from tests.support.videos import scene, write_video

MARKUP = "<img src=x onerror=alert(1)>"
TEACH = ("teach", "heap", "--out", "classes.zip")


@pytest.fixture
def opened(teach, page, shipped_bundle):
    """Shows the page of a session in this process, in which these classes have a label each."""

    def start(*names, source="heap", step="", token=None):
        client = teach(source, token, shipped_bundle)
        for name, id in zip(names, sorted(client.ids.items())[::6], strict=False):
            act(client, "label", targets=[id[1]], name=name, tab="before")
        listener, url = client.stack.enter_context(listening("127.0.0.1", 0))
        client.stack.enter_context(answering(listener, client.app))
        page.goto(f"{url}/#{step}")
        return client

    return start


def stored():
    return Enrolment.load(Path("classes.zip")).counts


def settled(page, told=None):
    """Wait as a user would: for the page's word, and then long enough to have seen the picture."""
    if told:
        expect(page.locator("#toast")).to_contain_text(told)
    expect(page.locator("body")).not_to_have_class("busy")
    expect(page.locator(".card.current:not(.leaving)")).to_be_visible()
    page.wait_for_timeout(350)


def current(page):
    return page.locator(".card.current").evaluate("card => card.image.id")


def test_from_a_heap_to_the_answers_of_classify(process, page):
    Path("heap").mkdir()
    for name in ("dress", "sneaker", "coat"):
        for number in range(12):
            garment(name, number).save(f"heap/{name}-{number}.png")
    Path("heap/broken.png").write_text("no picture")
    url = process(*TEACH)

    def is_read():
        return httpx.get(f"{url}/state", trust_env=False).json()["reading"]["finished"]

    until(is_read)  # The questions depend on which images have been read.
    page.goto(url)
    cards, keyboard = page.locator(".card"), page.keyboard
    expect(page.get_by_text("1 file could not be read")).to_be_visible()
    for left in range(8, 0, -1):  # By keyboard alone.
        expect(cards).to_have_count(left)
        keyboard.type(page.locator(".card.current").get_attribute("title").partition("-")[0] + "\n")
    expect(cards).to_have_count(8)
    assert (sum(stored().values()), len(stored())) == (8, 3)

    before = stored()
    page.get_by_label("Edit coat").click()
    page.locator("[name=label]").fill(MARKUP)
    keyboard.press("Enter")
    page.get_by_label(f"Edit {MARKUP}").click()
    page.get_by_role("button", name="Remove class").click()
    expect(page.locator("#classes li")).to_have_count(2)
    process.kill()
    expect(page.locator("#trouble")).to_contain_text("is not answering")
    keyboard.press("Control+z")
    expect(page.locator("#toast")).to_contain_text("Nothing was saved")
    process(*TEACH)
    expect(page.locator("#trouble")).to_be_hidden()
    keyboard.press("Control+z")
    expect(page.locator("#toast")).to_contain_text(f"Undid: the removal of the class “{MARKUP}”")
    assert sorted(stored().values()) == sorted(before.values())
    until(is_read)

    answers = run("classify", "classes.zip", "heap", "--skip-unreadable", "--json").json()
    for name in (*stored(), "unknown"):
        page.locator("aside a").filter(has=page.get_by_text(name, exact=True)).click()
        expected = {Path(a["image"]).name for a in answers["predictions"] if a["label"] == name}
        expect(page.locator("h1")).to_have_text(name)
        expect(cards).to_have_count(len(expected))
        assert {one.get_attribute("title") for one in cards.all()} == expected

    page.locator("nav").get_by_text("Check").click()
    settled(page)
    page.get_by_label("Label as dress").click()
    expect(page.locator("#accuracy")).to_contain_text("of 1 random picture (95% interval")
    page.locator("nav").get_by_text("Finish").click()
    expect(page.locator("h1")).not_to_have_text("Your classifier is ready")
    expect(page.locator("code").first).to_contain_text("onesdaug classify classes.zip heap")


def test_typing_is_never_a_shortcut_and_a_part_of_a_name_saves_nothing(opened, page):
    opened("plastic", "glass")
    settled(page)
    page.keyboard.type("12 pack\n")
    settled(page, "1 label of the new class “12 pack”")
    page.keyboard.type("pla\n")
    expect(page.locator("#found li")).to_have_text(["plastic", "New class “pla”"])
    assert stored() == {"12 pack": 1, "glass": 1, "plastic": 1}
    page.keyboard.press("Enter")
    settled(page, "1 label of “plastic”")
    page.keyboard.type("gla")
    page.keyboard.press("Escape")
    page.keyboard.type("paperr")
    page.locator("h1").click()  # The name goes on, wherever the last click was.
    page.keyboard.press("Backspace")
    page.keyboard.press("Enter")
    settled(page, "“paper”")
    assert stored() == {"12 pack": 1, "glass": 1, "paper": 1, "plastic": 2}


def test_enter_accepts_the_guess_after_any_click_and_undo_returns_to_the_photo(opened, page):
    opened("boot", "coat", "dress", "shirt", "sneaker", step="review")
    for button, told in (("Label as boot", "“boot”"), ("Skip", "1 skip"), ("Undo", "Undid")):
        settled(page)
        page.get_by_role("button", name=button).click()
        settled(page, told)
        while page.locator("#accept").is_disabled():
            page.keyboard.press("ArrowRight")
        guess, before = page.locator(".card.current span").inner_text()[:-1], stored()
        page.keyboard.press("Enter")
        settled(page, f"Saved: 1 label of “{guess}”")
        assert stored() == before | {guess: before[guess] + 1}
    page.locator("nav").get_by_text("Label").click()
    expect(page.locator(".card")).to_have_count(8)
    photo = current(page)
    page.keyboard.type("unknown\n")
    settled(page, "Nothing was saved")
    assert current(page) == photo
    page.keyboard.type("coat\n")
    settled(page, "“coat”")
    page.keyboard.press("Meta+z")  # As on a Mac.
    settled(page, "Undid: 1 label of “coat”")
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".card:visible")).to_have_count(1)
    page.keyboard.type("dress\n")
    settled(page, "“dress”")
    assert [
        e.label for e in Enrolment.load(Path("classes.zip")).header.examples if e.id == photo
    ] == ["dress"]
    page.keyboard.press("Backspace")
    settled(page, "1 skip")


def test_a_quick_second_key_or_click_acts_on_no_other_photo(opened, page):
    opened("boot", "coat")
    settled(page)
    page.get_by_label("Label as coat").dblclick()
    settled(page, "“coat”")
    assert stored() == {"boot": 1, "coat": 2}
    page.keyboard.press("Control+a")
    page.locator(".card").last.click()
    page.keyboard.press("Delete")
    expect(page.locator(".card")).to_have_count(1)
    settled(page)
    page.keyboard.type("hat\n\n")
    expect(page.locator(".card")).to_have_count(8)
    settled(page)
    assert stored() == {"boot": 1, "coat": 2, "hat": 1}


def test_a_lost_reply_is_found_out_and_a_merge_asks_first(opened, page):
    opened("boot", "coat")
    settled(page)

    def lose_the_reply(route):
        route.fetch()
        route.abort()

    page.route("**/change", lose_the_reply, times=1)
    page.keyboard.type("hat\n")
    settled(page, "Saved: 1 label of the new class “hat”")
    page.route("**/change", lambda route: route.abort(), times=1)
    page.keyboard.press("Control+z")
    settled(page, "was not saved")
    assert stored() == {"boot": 1, "coat": 1, "hat": 1}
    page.get_by_label("Edit hat").click()
    page.locator("[name=label]").fill("Coat")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Yes").click()
    settled(page, "the merging of “hat” into “coat”")
    assert stored() == {"boot": 1, "coat": 2}


@pytest.mark.parametrize("size", [(1280, 720), (375, 667), (667, 375)])
def test_many_classes_keep_whole_names_and_a_photo_in_sight(opened, page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    client = opened(*(f"Oatly natural oat milk, kind {n}" for n in range(5)))
    for number in range(10):
        act(client, "add", name=f"Arla {number}")
    expect(page.locator("#classes li")).to_have_count(15)
    settled(page)
    expect(page.locator(".card.current img")).to_be_in_viewport(ratio=0.9)
    cut = "all => all.filter(one => one.scrollWidth > one.clientWidth + 1).length"
    assert page.locator("#chips button, .card p").evaluate_all(cut) == 0
    assert page.evaluate("document.documentElement.scrollWidth") == size[0]
    card = client.get("/images", params={"view": "ask", "id": current(page)}).json()["images"][0]
    names = {key: name for name, key in keys(client).items()}
    expect(page.locator("#chips button")).to_have_text([names[key] for key in card["likeliest"]])
    page.get_by_label("Find a class").fill("arla 7")
    expect(page.locator("#classes li")).to_have_count(1)


def test_steps_have_addresses_and_each_state_says_what_it_is(opened, page):
    opened("boot", "coat", step="check")
    expect(page.locator("h1")).to_have_text("How good is it?")
    page.locator("nav").get_by_text("Review").click()
    page.reload()
    expect(page.locator("h1")).to_have_text("Least sure")
    page.go_back()
    expect(page.locator("h1")).to_have_text("How good is it?")
    Path("broken.mp4").write_text("no video")
    opened(source="broken.mp4", token="a" * 16)
    for token in ("b" * 16, "a" * 16):
        page.get_by_label("ONESDAUG_TOKEN").fill(token)
        page.keyboard.press("Enter")
        said = "That token is wrong" if token[0] == "b" else "No picture in broken.mp4 can be read"
        expect(page.get_by_text(said)).to_be_visible()


def test_a_video_gets_a_region_on_any_frame_and_labels_from_its_timeline(opened, page):
    write_video("day.mp4", [scene("dress", "coat")] * 20 + [scene("sneaker", "coat")] * 20)
    page.set_viewport_size({"width": 375, "height": 700})
    opened(source="day.mp4", step="timeline")
    page.get_by_role("button", name="Regions").click()
    picture = page.locator("#canvas img")
    expect(picture).to_have_js_property("naturalWidth", 192)
    with page.expect_request("**/shots/video-0-3500*"):
        page.get_by_label("Another picture").fill("1")
    box = picture.bounding_box()

    def drag(*points):
        for number, (x, y) in enumerate(points):
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            page.mouse.up() if number else page.mouse.down()

    drag((0.5, 0.5), (0.505, 0.505))
    expect(page.locator("#canvas .box")).to_have_count(0)
    drag((0.3, 0.99), (-0.05, -0.05))
    drag((0.3, 0.5), (0.5, 0.5))  # Its right edge.
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#toast")).to_contain_text("the change of region")
    assert Enrolment.load(Path("classes.zip")).header.region == pytest.approx(
        (0, 0, 0.5, 1), abs=0.02
    )
    for seconds, name in (("0.7", "dress"), ("3.2", "sneaker")):
        expect(page.locator("#live .box")).to_be_visible()
        with page.expect_response(f"**/shots/video-0-{float(seconds) * 1000:.0f}*"):
            page.get_by_role("slider", name="Time").fill(seconds)
        page.wait_for_timeout(200)
        page.keyboard.type(f"{name}\n")
        expect(page.locator("#toast")).to_contain_text(f"“{name}”")
    names = [one.name for one in Enrolment.load(Path("classes.zip")).header.examples]
    assert names == ["day.mp4#t=0.70", "day.mp4#t=3.20"]
    page.get_by_role("slider", name="Time").fill("1.5")
    expect(page.locator("#live .box")).to_have_text("dress")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#live .box")).to_have_text("sneaker")


def test_every_button_is_safe_before_the_first_reply_and_a_picture_is_asked_for_again(opened, page):
    page.route("**/state*", lambda route: route.abort())
    page.route("**/thumbnails/*", lambda route: route.abort())
    opened()
    expect(page.locator("#trouble")).to_contain_text("is not answering")
    for button in page.locator("button:enabled:visible, a:visible").all():
        button.click()
        page.keyboard.press("Escape")
    page.locator("nav").get_by_text("Label").click()
    page.unroute("**/state*")
    expect(page.get_by_alt_text("The picture did not come").first).to_be_visible()
    page.route("**/state*", lambda route: route.abort())
    expect(page.locator("#trouble")).to_be_visible()
    page.unroute_all()
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 28)
