import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from onesdaug.classifier import FewShotClassifier
from onesdaug.classifier.images import ImageStream
from onesdaug.errors import BackendError, NumericalError
from onesdaug.server.decoder import MeasuredUploads
from tests.support.commands import assert_same_scores, run
from tests.support.datasets import GARMENTS
from tests.support.servers import refused, until, uploads

TOKEN = "0123456789abcdef"


def test_classes_enrolled_by_upload_give_the_scores_of_infer(
    start, cpu_bundle, support, queries, inferred, tmp_path
):
    client, asked = start(empty=True), uploads(*sorted(queries.iterdir()))
    refused(client.post("/classify", files=asked), 409, "POST examples")
    for name in [*GARMENTS, "coat"]:  # A retry adds nothing.
        client.post(
            f"/classes/{name}", files=uploads(*(support / name).iterdir())
        ).raise_for_status()
    odd = "/classes/%2E%2E%2Fa b/猫"
    client.post(odd, files=asked[:2]).raise_for_status()
    listed = client.delete(odd, params={"example": "0.png"}).json()["classes"]
    assert [one["name"] for one in listed["../a b/猫"]] == ["1.png"]
    assert list(client.delete(odd).json()["classes"]) == GARMENTS
    refused(client.delete("/classes/caot"), 404, "Did you mean 'coat'")

    found = client.post("/classify", files=asked).json()
    assert (found["backend"], found["steps"]) == ("onnxruntime-cpu", 2)
    assert [one["image"] for one in found["predictions"]] == [f"{n}.png" for n in range(7)]
    assert_same_scores(found["predictions"], inferred)
    assert [path.name for path in tmp_path.iterdir()] == ["classes.zip"]
    stored = run(
        "classify", tmp_path / "classes.zip", queries, "--bundle", cpu_bundle.folder, "--json"
    )
    assert_same_scores(stored.json()["predictions"], inferred)
    assert found["predictions"][0].keys() == stored.json()["predictions"][0].keys()
    far = client.post("/classify", files=asked[:1], params={"threshold": 0}).json()
    assert far["predictions"][0]["label"] == "unknown"


def test_a_name_in_another_case_is_the_same_class_even_if_both_are_new(start, queries, monkeypatch):
    client, both, encode = start(plain=True), threading.Barrier(2, timeout=60), MeasuredUploads.of

    def post(name, number):
        sent = uploads(queries / f"{number}.png")
        return client.post(f"/classes/{name}", files=sent).raise_for_status()

    async def together(*given):  # Each request has looked up its class before either is saved.
        await asyncio.to_thread(both.wait)
        return await encode(*given)

    post("COAT", 0)
    monkeypatch.setattr(MeasuredUploads, "of", together)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(post, ["top hat", "Top%20%20Hat"], [1, 2]))
    counts = client.delete("/classes/Dress", params={"short": True}).json()["counts"]
    found = sorted((name.lower(), count) for name, count in counts.items())
    assert found == [("ankle-boot", 2), ("coat", 3), ("shirt", 2), ("sneaker", 2), ("top hat", 2)]


def test_waiting_requests_share_a_batch_and_a_full_queue_answers_503(
    start, queries, inferred, monkeypatch
):
    client, predict, go, batches = start(queue=4), FewShotClassifier.classify, threading.Event(), []

    def held(classifier, images):
        batches.append(len(images := list(images)))
        go.wait(60)
        return predict(classifier, ImageStream(images))

    def ask(number):
        return client.post("/classify", files=uploads(queries / f"{number}.png"))

    monkeypatch.setattr(FewShotClassifier, "classify", held)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(ask, 0)]
        until(lambda: batches)
        replies += [pool.submit(ask, number) for number in (1, 2, 3)]
        until(lambda: len(client.service._jobs) == 3)
        full, health = ask(4), client.get("/health")
        go.set()
    refused(full, 503, "queue is full")
    assert (full.headers["retry-after"], health.status_code, batches) == ("1", 200, [1, 3])
    assert_same_scores([one.result().json()["predictions"][0] for one in replies], inferred[:4])


def test_only_uploads_are_taken_and_only_so_large(start, queries):
    client, path = start(upload_bytes=5000), queries / "0.png"
    for sent in ({"data": {"images": str(path)}}, {"json": {"images": [str(path)]}}, {}):
        refused(client.post("/classify", **sent), 422, "Paths and URLs are not read")
    refused(client.post("/classify", files={"images": ("a.png", b"text")}), 400, "a.png is not")
    refused(client.post("/classify", files=uploads(path), params={"threshold": 3}), 400, "0 to 2")
    refused(client.post("/classes/", files=uploads(path)), 400, "Invalid class")
    large = client.build_request("POST", "/classify", files={"images": ("a.png", bytes(6000))})
    refused(client.send(large), 413, "--max-upload-mib")
    kind = {"content-type": large.headers["content-type"]}
    refused(client.post("/classify", content=iter([large.read()]), headers=kind), 413, "--max-up")
    assert {"/classify", "/classes", "/classes/{label}", "/health", "/ready", "/metrics"} == set(
        client.get("/openapi.json").json()["paths"]
    )


def test_a_stalled_upload_gives_up_its_place(start):
    async def stalled():
        yield b"--x\r\n"
        await asyncio.Event().wait()

    async def send(app):
        kind = {"content-type": "multipart/form-data; boundary=x"}
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://localhost/classify", content=stalled(), headers=kind)

    refused(asyncio.run(send(start(upload_seconds=0.05).app)), 408, "too long")


def test_a_token_guards_all_but_health_and_the_page(start, queries):
    client = start(token=TOKEN)
    for method, route in [("GET", "/classes"), ("GET", "/metrics"), ("DELETE", "/classes/coat")]:
        for headers in ({}, {"authorization": f"Bearer {TOKEN[:-1]}"}):
            refused(client.request(method, route, headers=headers), 401, "Bearer")
        allowed = {"authorization": f"Bearer {TOKEN}", "host": "device.example"}
        assert client.request(method, route, headers=allowed).status_code == 200
    refused(client.post("/classify", files=uploads(queries / "0.png")), 401, "Bearer")
    assert [client.get(route).status_code for route in ("/health", "/docs")] == [200, 200]


def test_without_a_token_a_web_page_cannot_reach_it(start):
    client = start()
    refused(client.get("/classes", headers={"host": "site.example"}), 403, "token")
    refused(client.delete("/classes/coat", headers={"origin": "http://site.example"}), 403, "token")
    assert client.get("/classes", headers={"origin": "http://localhost"}).status_code == 200


def test_a_failure_is_reported_and_changes_nothing(start, queries, monkeypatch):
    def failing(error):
        def fail(*arguments):
            raise error

        return fail

    client, asked = start(), uploads(queries / "0.png")
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", failing(OSError(28, "No space left on device")))
        refused(client.post("/classes/new", files=asked), 500, "Free some space")
        patch.setattr(
            FewShotClassifier, "classify", failing(NumericalError("The decode stage gave NaN"))
        )
        refused(client.post("/classify", files=asked), 500, "decode stage")
        patch.setattr(FewShotClassifier, "classify", failing(BackendError("The GPU is gone")))
        refused(client.post("/classify", files=asked), 500, "GPU is gone")
        assert client.get("/health").status_code == 503
    assert (
        list(client.post("/classify", files=asked).json()["predictions"][0]["scores"]) == GARMENTS
    )
    assert client.get("/health").json() == {
        "status": "ok",
        "backend": "onnxruntime-cpu",
        "classes": 5,
    }


def test_ready_fails_until_a_class_is_enrolled_and_needs_no_token(start, support):
    client = start(empty=True, plain=True, token=TOKEN)
    refused(client.get("/ready"), 503, "needs examples")
    assert client.get("/health").status_code == 200
    body, headers = (support / "coat" / "00.png").read_bytes(), {"Authorization": f"Bearer {TOKEN}"}
    client.post("/classes/coat", content=body, headers=headers).raise_for_status()
    assert client.get("/ready").json() == {"ready": True, "detail": None}


@pytest.mark.parametrize(
    "kind", ["image/png", "application/octet-stream", "application/x-www-form-urlencoded", None]
)
def test_a_body_that_is_an_image_is_classified_as_a_file_in_a_form_is(start, queries, kind):
    client, path = start(plain=True), queries / "6.png"
    headers = {"Content-Type": kind} if kind else {"Content-Disposition": "inline; filename=6.png"}
    (found,) = client.post("/classify", content=path.read_bytes(), headers=headers).json()[
        "predictions"
    ]
    (expected,) = client.post("/classify", files=uploads(path)).json()["predictions"]
    assert found == expected | {"image": "upload" if kind else "6.png"}


def test_a_body_that_is_no_image_is_refused(start, queries):
    client, png = start(plain=True, upload_bytes=5000), {"Content-Type": "image/png"}
    refused(client.post("/classify", json={"image": "a.png"}), 422, "one image as the body")
    refused(client.post("/classify", content=b"", headers=png), 422, "one image as the body")
    cut = (queries / "6.png").read_bytes()[:100]
    refused(client.post("/classify", content=cut, headers=png), 400, "upload")
    assert client.post("/classify", content=iter([cut] * 60), headers=png).status_code == 413
