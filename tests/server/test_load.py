"""Large requests are bounded, take turns with small ones, and end when their clients leave."""

import asyncio
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import httpx
import numpy as np
import pytest
from PIL import Image

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import EnrolledExample
from onesdaug.inputs.images import decoding
from onesdaug.runtime.chain import Chain
from onesdaug.server.lanes import Lane, Rank
from tests.support.datasets import GARMENTS
from tests.support.pictures import png
from tests.support.servers import refused, until, uploads


def blank(name, mode, size, count=1, **options):
    Image.new(mode, size).save(file := io.BytesIO(), name.partition(".")[2], **options)
    return [("images", (name, file.getvalue()))] * count


def distinct(count):
    return [("images", (f"{n}.png", png(1, 1, 8, [bytes([n, 0, 0])]))) for n in range(count)]


@pytest.fixture
def device(monkeypatch):
    """Returns a function that makes each later batch wait for a permit, and lists their sizes."""
    submit, permits, batches = Chain.submit, threading.Semaphore(0), []

    def held(chain, images, settings, **options):
        batches.append(len(images))
        assert permits.acquire(timeout=60)
        return submit(chain, images, settings, **options)

    def hold():
        monkeypatch.setattr(Chain, "submit", held)
        return permits, batches

    return hold


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("path", ["/classify", "/classes/new"])
def test_a_request_with_too_many_pixels_is_refused_from_its_headers(start, path):
    client = start(plain=True)
    for side, phrase in ((11_300, "a.png counts as more"), (2000, "These images count as more")):
        without_pixels = [("images", ("a.png", png(side, side, 8, [])))] * 256
        reply = client.post(path, files=without_pixels)
        refused(reply, 413, phrase)
        refused(reply, 413, "--max-megapixels")


def test_an_image_counts_as_the_memory_that_its_decoding_takes(start):
    client, square, photo = start(plain=True, image_pixels=1_500_000), (1000, 1000), (2048, 2048)
    for taken in (blank("a.png", "RGB", square), blank("a.jpeg", "RGB", photo)):
        assert client.post("/classify", files=taken).status_code == 200
    for files in (
        blank("a.png", "RGBA", square),
        blank("a.webp", "RGB", square),
        blank("a.png", "L", (1, 600_000)),
        blank("a.jpeg", "RGB", photo, progressive=True),
    ):
        refused(client.post("/classify", files=files), 413, "limit of 1.5 megapixels")


def test_a_small_query_is_answered_while_a_large_image_is_decoded(start, queries, monkeypatch):
    client, decode, begun, go = start(plain=True), decoding._loaded, [], threading.Event()

    def held(file, name, *how):
        if name != "large.png":
            return decode(file, name, *how)
        begun.append(name)
        assert go.wait(60)
        return decode(io.BytesIO((queries / "0.png").read_bytes()), name, *how)

    monkeypatch.setattr(decoding, "_loaded", held)
    large = [("images", ("large.png", png(5000, 5000, 8, [])))] * 2
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(client.post, "/classify", files=large) for _ in range(5)]
        until(lambda: begun)
        small, at_once = client.post("/classify", files=uploads(queries / "0.png")), len(begun)
        go.set()
    assert (small.status_code, at_once) == (200, 1)
    assert [reply.result().status_code for reply in replies] == [200] * 5


@pytest.mark.parametrize("path", ["/classify", "/classes/new"])
def test_a_small_query_keeps_a_place_and_overtakes_large_requests(start, device, path):
    client = start(plain=True, queue=4)
    (permits, batches), size = device(), client.service.batch_size
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(client.post, path, files=distinct(3 * size)) for _ in range(3)]
        until(lambda: batches and len(client.service._jobs) == 2)
        another = client.post(path, files=distinct(3 * size))
        replies.append(pool.submit(client.post, "/classify", files=distinct(1)))
        until(lambda: len(client.service._jobs) == 3)
        permits.release(10)
    refused(another, 503, "requests this large")
    assert batches[:2] == [size, 1]
    assert [reply.result().status_code for reply in replies] == [200] * 4


def test_small_requests_cannot_starve_a_large_one():
    order, go = [], threading.Event()
    with closing(Lane("test")) as lane:
        lane.call(Rank(0, 0), lambda: go.wait(60))
        large = lane.call(Rank(100, 1), lambda: order.append("large"))
        small = [lane.call(Rank(1, 2 + n), lambda: order.append("small")) for n in range(9)]
        go.set()
        for future in (large, *small):
            future.result(60)
    assert order.index("large") == 2


def test_an_error_does_not_keep_the_image_that_caused_it():
    images = []

    def fail():
        image = Image.new("L", (1, 1))
        images.append(weakref.ref(image))
        raise ValueError("cut short")

    with closing(Lane("test")) as lane:
        error = lane.call(Rank(0, 0), fail).exception(60)
    assert (str(error), images[0]()) == ("cut short", None)


@pytest.mark.parametrize("path", ["/classify", "/classes/new"])
def test_the_work_of_a_client_that_has_left_is_dropped(start, device, tmp_path, path):
    client = start(plain=True)
    (permits, batches), size = device(), client.service.batch_size
    request = httpx.Request("POST", f"http://localhost{path}", files=distinct(3 * size))
    messages = [{"type": "http.request", "body": request.read()}]
    headers = [(name.lower(), value) for name, value in request.headers.raw]

    async def receive():
        if messages:
            return messages.pop()
        await asyncio.to_thread(until, lambda: batches)
        return {"type": "http.disconnect"}

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    asyncio.run(client.app(scope | {"headers": headers}, receive, send))
    permits.release(10)
    assert list(client.post("/classify", files=distinct(1)).json()["predictions"][0]["scores"]) == (
        GARMENTS
    )
    assert batches == [size, 1]
    assert 'status="499"} 1.0' in client.get("/metrics").text
    assert not list(tmp_path.iterdir())


def test_one_enrolment_among_many_examples_encodes_only_itself_and_can_have_a_short_reply(
    start, device, tmp_path
):
    client = start(plain=True)
    classifier = client.service.classifier
    held = classifier.enrolment
    many = [EnrolledExample(label=GARMENTS[n % 5], name="a", id=f"{n}") for n in range(5000)]
    features = np.repeat(held.features, 500, 0)
    grown = replace(held.with_header(examples=many), features=features)
    client.service.classifier = replace(classifier, enrolment=grown)
    permits, batches = device()
    permits.release()
    counts = {"counts": dict.fromkeys(GARMENTS, 1000) | {"new": 1}}
    assert client.post("/classes/new?short=true", files=distinct(1)).json() == counts
    assert batches == [1]
    assert np.array_equal(Enrolment.load(tmp_path / "classes.zip").features[:-1], features)
    assert client.get("/classes?short=true").json() == counts
    assert len(client.get("/classes").json()["classes"]["coat"]) == 1000
    assert "new" not in client.delete("/classes/new?short=true").json()["counts"]


def test_a_query_does_not_wait_for_a_change_to_reach_the_disk(start, monkeypatch):
    client, saving, go = start(plain=True), threading.Event(), threading.Event()
    monkeypatch.setattr(Enrolment, "save", lambda *_: saving.set() or go.wait(60))
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(client.delete, "/classes/coat")
        assert saving.wait(60)
        (found,) = client.post("/classify", files=distinct(1)).json()["predictions"]
        go.set()
    assert list(found["scores"]) == GARMENTS
    assert "coat" not in removal.result().json()["classes"]
