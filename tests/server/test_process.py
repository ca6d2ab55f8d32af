"""A real server on loopback."""

import shutil
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from onesdaug.classifier.enrolment import Enrolment
from tests.support.commands import assert_same_scores, run
from tests.support.datasets import GARMENTS, write_garments
from tests.support.pictures import png
from tests.support.servers import serving, until, uploads

KILLED_AT = """
import os, pathlib
from onesdaug.classifier.enrolment import Enrolment
owner, name, after = {}
real = getattr(owner, name)
def fatal(*arguments):
    if any("classes.zip" in str(argument) for argument in arguments):
        after and real(*arguments)
        os.kill(os.getpid(), 9)
    return real(*arguments)
setattr(owner, name, fatal)
"""
VAST_LISTING = """
from onesdaug.classifier.enrolment import Enrolment
Enrolment.listing = lambda self: {"coat": [{"name": "a" * 30_000_000, "id": "0"}]}
"""
STUCK_DEVICE = """
import threading
from onesdaug.classifier import FewShotClassifier
from onesdaug.server import listening
FewShotClassifier.classify = lambda *arguments: threading.Event().wait()
listening._CLOSING_SECONDS = 1
"""


def test_2000_requests_from_32_clients_each_get_their_own_answer_or_503(
    cpu_bundle, enrolled, tmp_path
):
    images = sorted(write_garments(tmp_path / "images", 10).glob("*/*.png"))
    given = (shutil.copy(enrolled, tmp_path), "--bundle", cpu_bundle.folder, "--views", 0)
    expected = run("classify", *given, *images, "--json").json()["predictions"]
    assert len({one["distance"] for one in expected}) == 50
    with serving(*given, "--queue", 24) as (process, client), ThreadPoolExecutor(32) as clients:

        def ask(number):
            reply = client.post("/classify", files=uploads(images[number % 50]))
            if reply.status_code != 503:
                (found,) = reply.json()["predictions"]
                assert_same_scores([found], [expected[number % 50]])
                assert found["distance"] == pytest.approx(
                    expected[number % 50]["distance"], abs=1e-5
                )
            return reply.status_code

        client.post("/classify", files=uploads(*images[:32])).raise_for_status()  # A full batch.
        statuses = Counter(clients.map(ask, range(500)))
        early = psutil.Process(process.pid).memory_info().rss
        statuses.update(clients.map(ask, range(1500)))
        assert psutil.Process(process.pid).memory_info().rss < 1.05 * early
        assert statuses.keys() <= {200, 503}
        assert statuses[200] > 200
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        assert samples["onesdaug_requests_total", "classify", "200"] == statuses[200] + 1
        assert samples["onesdaug_batch_images_sum",] == statuses[200] + 32
        assert samples["onesdaug_queue_requests",] == 0
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("moment", "kept"),
    [('pathlib.Path, "replace", False', False), ('Enrolment, "save", True', True)],
)
def test_killed_during_an_enrolment_it_restarts_whole(
    cpu_bundle, enrolled, queries, tmp_path, moment, kept
):
    given = (shutil.copy(enrolled, tmp_path), "--bundle", cpu_bundle.folder, "--views", 0)
    with serving(*given, start=KILLED_AT.format(moment)) as (process, client):
        with pytest.raises(httpx.TransportError):
            client.post("/classes/new", files=uploads(*queries.iterdir()))
        assert process.wait(60) == -9
    with serving(*given) as (process, client):
        counts = {name: len(one) for name, one in client.get("/classes").json()["classes"].items()}
        assert counts == dict.fromkeys(GARMENTS, 2) | ({"new": 7} if kept else {})
        assert client.post("/classify", files=uploads(queries / "0.png")).status_code == 200
        run("enroll", "--out", given[0], "--remove", "coat").failed(2, "serving")
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, "")
    assert not list(tmp_path.glob(".*.partial"))


def test_sigterm_stops_it_while_a_client_does_not_read_its_reply(cpu_bundle, tmp_path):
    given = (tmp_path / "classes.zip", "--bundle", cpu_bundle.folder, "--views", 0)
    with (
        serving(*given, "--stop-seconds", 1, start=VAST_LISTING) as (process, client),
        client.stream("GET", "/classes") as unread,
    ):
        process.send_signal(signal.SIGTERM)
        assert (unread.status_code, process.wait(60)) == (200, 0)
        assert "Traceback" not in process.stderr.read()


def test_sigterm_stops_it_while_the_device_is_stuck(cpu_bundle, enrolled, queries, tmp_path):
    given = (shutil.copy(enrolled, tmp_path), "--bundle", cpu_bundle.folder, "--views", 0)
    with (
        serving(*given, "--stop-seconds", 1, start=STUCK_DEVICE) as (process, client),
        ThreadPoolExecutor(1) as pool,
    ):
        reply = pool.submit(client.post, "/classify", files=uploads(queries / "0.png"))
        until(lambda: "onesdaug_queue_requests 1.0" in client.get("/metrics").text)
        process.send_signal(signal.SIGTERM)
        assert (reply.result().status_code, process.wait(60)) == (503, 1)
        assert "--stop-seconds" in process.stderr.read()


def test_it_uses_and_keeps_the_threshold_and_bit_depth_of_its_file(cpu_bundle, queries, tmp_path):
    (link := tmp_path / "link.zip").symlink_to("classes.zip")
    given, asked = (link, "--bundle", cpu_bundle.folder, "--views", 0), uploads(queries / "2.png")
    with serving(*given, "--threshold", 0, "--bit-depth", 12) as (process, client):
        for name in ("0", "1"):
            client.post(f"/classes/{name}", files=uploads(queries / f"{name}.png"))
        process.terminate()
        process.wait(60)
    with serving(*given) as (_, client):
        assert client.post("/classify", files=asked).json()["predictions"][0]["unknown"]
        dark = {"images": ("dark.png", png(1, 1, 16, [bytes(6)]))}
        assert "warnings" not in client.post("/classes/dark", files=dark).raise_for_status().json()
    header = Enrolment.load(tmp_path / "classes.zip").header
    assert (header.threshold, header.bit_depth, len(header.examples)) == (0, 12, 3)


def test_it_refuses_an_address_before_it_loads_anything(cpu_bundle, tmp_path, monkeypatch):
    monkeypatch.delenv("ONESDAUG_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = ("serve", tmp_path / "classes.zip", "--port", taken.getsockname()[1])
        run(*given).failed(2, "another --port")
        monkeypatch.setattr(socket, "create_server", None)
        run(*given, "--host", "0.0.0.0").failed(2, "needs a token", "ONESDAUG_TOKEN")
        run(*given, "--token", "short").failed(2, "16 or more")


def test_a_misspelt_file_is_announced_and_the_server_is_not_ready(cpu_bundle, enrolled, tmp_path):
    shutil.copy(enrolled, tmp_path / "classes.zip")
    given = (tmp_path / "clases.zip", "--bundle", cpu_bundle.folder, "--views", 0)
    question = f"Did you mean {tmp_path / 'classes.zip'}?"
    run("serve", *given, "--read-only").failed(2, "does not exist", question)
    with serving(*given) as (process, client):
        assert "DOES NOT EXIST" in process.said
        assert question in process.said
        assert client.get("/ready").status_code == 503
