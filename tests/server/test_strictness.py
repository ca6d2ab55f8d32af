"""The server refuses what it does not understand, and then changes nothing."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support.datasets import GARMENTS
from tests.support.pictures import garment
from tests.support.servers import refused, uploads

ROUTES = [
    "POST /classify",
    "GET /classes",
    "POST /classes/dress",
    "DELETE /classes/dress",
    "GET /health",
    "GET /metrics",
    "GET /docs",
    "GET /openapi.json",
]


@pytest.fixture
def client(start, tmp_path):
    """A client whose requests must leave the classes and their file as they were."""
    client = start(plain=True)
    before = client.get("/classes").json()
    yield client
    assert client.get("/classes").json() == before
    assert not list(tmp_path.iterdir())


def test_a_misspelt_parameter_is_refused_on_every_route_and_deletes_nothing(client, queries):
    for method, path in map(str.split, ROUTES):
        files = uploads(queries / "0.png") if method == "POST" else None
        refused(client.request(method, f"{path}?name=a.png", files=files), 422, "parameter 'name'")
    refused(client.delete("/classes/dress?examples=a.png"), 422, "takes `example` and `short`")


def test_an_empty_or_repeated_parameter_is_refused(client, queries):
    for query in ("example=", "example", "example=0.png&example=", "short="):
        refused(client.delete(f"/classes/dress?{query}"), 422, "is empty")
    refused(client.delete("/classes/dress?=a.png"), 422, "no parameter ''")
    refused(client.delete("/classes/dress?short=a.png"), 422, "short: ")
    files = uploads(queries / "0.png")
    refused(client.post("/classify?threshold=", files=files), 422, "is empty")
    refused(client.post("/classify?threshold=1&threshold=0", files=files), 422, "given 2 times")


def test_a_body_is_refused_where_none_is_read(client):
    named = {"example": "a.png"}
    for sent in ({"json": named}, {"data": named}, {"content": iter([b"example=a.png"])}):
        refused(client.request("DELETE", "/classes/dress", **sent), 422, "takes no body")
    refused(client.request("GET", "/classes", json=named), 422, "takes no body")


@pytest.mark.parametrize("path", ["/classify", "/classes/new"])
def test_an_unknown_form_field_is_refused(client, queries, path):
    files = uploads(queries / "0.png")
    refused(client.post(path, files=files, data={"threshold": "0"}), 422, "field 'threshold'")
    refused(client.post(path, files=[*files, ("image", files[0][1])]), 422, "field 'image'")
    refused(client.post(path, files=files, data={"images": ""}), 422, "Upload 1 to 256 files")
    refused(client.post(path, files=files * 257), 422, "Upload 1 to 256 files")


def test_a_multipart_body_that_is_cut_short_enrols_nothing(client, queries):
    whole = client.build_request("POST", "/", files=uploads(*sorted(queries.iterdir())[:3]))
    body, kind = whole.read(), {"content-type": whole.headers["content-type"]}
    third = body.rindex(b"Content-Disposition")
    for end in (third - 2, third, third + 20, third + 200, body.rindex(b"\r\n--"), -4):
        refused(client.post("/classes/new", content=body[:end], headers=kind), 400, "cut short")
    for header in ("multipart/form-data", "multipart/form-data; boundary=other"):
        reply = client.post("/classes/new", content=body, headers={"content-type": header})
        refused(reply, 400, "The form ")


def test_a_class_name_that_is_not_utf_8_is_refused_and_unknown_is_not(start, queries):
    client, files = start(plain=True, threshold=0.5), uploads(queries / "0.png")
    refused(client.post("/classes/caf%E9", files=files), 422, "UTF-8")
    assert "unknown" in client.post("/classes/unknown", files=files).json()["classes"]


def test_a_trailing_slash_is_no_part_of_a_class_name(start, queries):
    client, files = start(plain=True), uploads(queries / "0.png", queries / "1.png")
    counts = client.post("/classes/coat/?short=true", files=files).json()["counts"]
    assert counts == dict.fromkeys(GARMENTS, 2) | {"coat": 4}
    left = client.delete("/classes/coat/?example=0.png&example=1.png").json()["classes"]["coat"]
    assert {"0.png", "1.png"}.isdisjoint(one["name"] for one in left)


def test_a_class_that_was_stored_with_a_trailing_slash_can_be_removed_alone(start):
    client = start(plain=True)
    held = client.service.classifier
    first, *rest = held.enrolment.header.examples
    slashed = [first.model_copy(update={"label": "coat/"}), *rest]
    client.service.classifier = replace(
        held, enrolment=held.enrolment.with_header(examples=slashed)
    )
    assert list(client.delete("/classes/coat/").json()["classes"]) == GARMENTS


def test_an_uncertain_range_is_refused_unless_the_bit_depth_is_known(start):
    grey, files = np.asarray(garment().convert("L")), []
    for name, pixels in (("plain.png", grey), ("deep.png", grey.astype(np.uint16) << 4)):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        files.append(("images", (name, file.getvalue())))
    client = start(plain=True)
    for path in ("/classify", "/classes/new", "/classes/new?short=true"):
        refused(client.post(path, files=files), 400, "--bit-depth")
    found = start(plain=True, bit_depth=12).post("/classify", files=files).json()
    assert found["predictions"][1]["scores"] == pytest.approx(found["predictions"][0]["scores"])


def test_the_page_of_routes_runs_and_loads_nothing(start):
    page = start(plain=True).get("/docs").text
    assert "POST /classify" in page
    assert not any(text in page for text in ("<script", "<link", "//"))
