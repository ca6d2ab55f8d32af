"""Light views and single classes, through the commands, the server and Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from PIL import Image, ImageEnhance

from onesdaug import Classifier, load_bundle
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.images.light import KINDS
from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.datasets import GARMENTS, write_garments
from tests.support.pictures import garment, photo
from tests.support.servers import serving
from tests.support.videos import write_video


@pytest.fixture(autouse=True)
def _photos(edge_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(edge_bundle.folder))
    write_garments(Path("photos"), 4)


@pytest.fixture
def encoded(monkeypatch):
    """Gets an entry for each image that the encoder runs on."""
    seen, submit = [], Chain.submit

    def counting(chain, batch, *others, **named):
        seen.extend(batch)
        return submit(chain, batch, *others, **named)

    monkeypatch.setattr(Chain, "submit", counting)
    return seen


def onesdaug(line, *more):
    return run(*line.split(), *more)


def scores(document):
    return np.array([[one["scores"][n] for n in GARMENTS] for one in document["predictions"]])


def uploads(paths):
    return [("images", (path.name, path.read_bytes())) for path in paths]


def test_every_interface_gets_the_same_classifier(edge_bundle):
    queries = [Path(f"{number}.png") for number in range(4)]
    for path, name, light in zip(queries, GARMENTS, (1, 1, 0.5, 0.2), strict=False):
        ImageEnhance.Brightness(garment(name, 6, (32, 32)).convert("RGB")).enhance(light).save(path)
    said = onesdaug("enroll photos --out c.zip").succeeded().out
    assert "It has learnt from light views: " in said
    answers = onesdaug("classify c.zip --json", *queries).json()
    expected, found = scores(answers), {}

    episode = {"support": {n: f"photos/{n}" for n in GARMENTS}, "query": list(map(str, queries))}
    Path("episode.json").write_text(json.dumps(episode))
    found["infer"] = scores(onesdaug("infer episode.json --json").json())
    with load_bundle(edge_bundle.folder) as bundle:
        found["Python"] = Classifier(bundle).fit("photos").predict_proba(queries)
        without = Classifier(bundle, light_views=False).fit("photos").predict_proba(queries)
    with serving(Path("served.zip"), "--batch-size", 1) as (_, client):
        for name in GARMENTS:
            files = uploads(sorted(Path("photos", name).iterdir()))
            client.post(f"/classes/{name}", files=files).raise_for_status()
        found["serve"] = scores(client.post("/classify", files=uploads(queries)).json())
    onesdaug("pack c.zip --out m.onnx").succeeded()
    pixels = np.array([Image.open(path) for path in queries])
    found["pack"], unknown = ort.InferenceSession("m.onnx").run(None, {"image": pixels})
    for caller, given in found.items():
        assert given == pytest.approx(expected, abs=5e-3), caller
    assert unknown.tolist() == [one["unknown"] for one in answers["predictions"]]

    assert np.abs(without - expected).max() > 0.02
    switched_off = onesdaug("classify c.zip --no-light-views --json", *queries).json()
    tested = onesdaug("eval photos --classes c.zip --no-light-views --json").json()
    assert (tested["fit"]["light_views"], switched_off["fit"]["light_views"]) == ([], [])
    assert scores(switched_off) == pytest.approx(without, abs=1e-4)


def test_two_examples_of_a_class_get_views_and_none_is_encoded_twice(encoded):
    references = 10
    onesdaug("enroll photos --out plain.zip --no-light-views").succeeded()
    assert len(encoded) == references + 20
    encoded.clear()
    onesdaug("enroll photos --out c.zip").succeeded()  # The others' features are cached.
    assert len(encoded) == 5 * 2 * len(KINDS)
    encoded.clear()
    onesdaug("enroll photos --out again.zip").succeeded()
    garment("coat", 9).save("more.png")
    onesdaug("enroll more.png --label coat --out c.zip").succeeded()
    assert len(encoded) == 1
    first, again = (Enrolment.load(Path(name)) for name in ("c.zip", "again.zip"))
    assert np.array_equal(first.arrays["light_views"], again.arrays["light_views"])
    assert np.array_equal(first.arrays["fingerprints"], again.arrays["fingerprints"])


def test_views_leave_with_their_examples_and_move_with_them():
    onesdaug("enroll photos --out c.zip").succeeded()
    removing = "enroll --out c.zip --remove-example coat/00.png --remove-example coat/01.png"
    assert "no light views of coat" in onesdaug(removing).succeeded().out
    assert len(Enrolment.load(Path("c.zip")).light_views) == 8
    said = onesdaug("enroll photos/dress/00.png --label coat --out c.zip").succeeded().out
    assert "no light views" not in said


def test_a_lamp_keeps_only_the_kind_that_leaves_its_light_alone():
    for name, light in (("on", 1), ("off", 0.4)):
        Path("lamp", name).mkdir(parents=True)
        ImageEnhance.Brightness(photo((64, 64))).enhance(light).save(f"lamp/{name}/1.png")
    found = onesdaug("enroll lamp --out c.zip --json").json()
    assert found["fit"]["light_views"] == ["soft"]
    assert "left out" in " ".join(found["advice"])


def test_other_heads_and_recipes_get_no_views(cpu_bundle, encoded):
    onesdaug("enroll photos --out c.zip --head prototype").succeeded()
    assert not Enrolment.load(Path("c.zip")).light_views
    assert not cpu_bundle.settings(views=0, head="auto").light_views
    onesdaug("eval photos --queries 2 --views-from light --head lda").failed(2, "--head auto")
    onesdaug("eval photos --queries 2 --light-views").failed(2, "--classes")
    onesdaug("eval photos --queries 2 --views-from light --grid").failed(2, "on its own")


def test_one_class_gives_its_label_or_unknown_in_every_command():
    Path("good").mkdir()
    for number in range(12):
        garment("coat", number, (32, 32)).convert("RGB").save(f"good/{number}.png")
    fit = onesdaug("enroll good --label good --out c.zip --accept 0.7 --json").json()["fit"]
    assert (fit["accept"], fit["measured_on"]) == (0.7, "examples")
    shutil.copytree("good", "test/good")
    Path("test/bad").mkdir()
    photo((32, 32)).save("test/bad/cat.png")
    paths = ["test/good/0.png", "test/bad/cat.png"]
    answers = onesdaug("classify c.zip --json", *paths).json()["predictions"]
    assert [one["label"] for one in answers] == ["good", "unknown"]

    for form in ("", "--fixed-size"):
        onesdaug(f"pack c.zip --out m{len(form)}.onnx {form}").succeeded()
    pixels = np.array([Image.open(path) for path in paths])
    packed, unknown = ort.InferenceSession("m0.onnx").run(None, {"image": pixels})
    assert (packed.tolist(), unknown.tolist()) == ([[1], [1]], [False, True])

    tested = onesdaug("eval test --classes c.zip --json").json()["unknown"]
    assert (tested["auroc"], tested["trade_offs"][0]["false_alarms"]) == (1, 0)
    assert (tested["trade_offs"][-1]["false_alarms"], tested["trade_offs"][-1]["misses"]) == (50, 0)
    page = onesdaug("eval test --classes c.zip --report r.html").succeeded().out
    assert "Misses against false alarms" in page
    assert "Accuracy" not in page

    write_video("clip.mp4", [pixels[1]] * 3)
    events = onesdaug("watch clip.mp4 c.zip --json").json()["events"]
    assert [(one["label"], one["confidence"]) for one in events] == [("unknown", 0)]


def test_garments_that_only_look_alike_all_count(cpu_bundle):
    write_garments(Path("many"), 17)
    shutil.copy("many/coat/00.png", "many/coat/copy.png")
    Image.open("many/coat/01.png").save("many/coat/saved-again.jpg", quality=98)
    found = onesdaug("enroll many --out c.zip --views 0 --json --bundle", cpu_bundle.folder).json()
    assert found["distinct"]["coat"] == 17
    assert sum(found["distinct"].values()) >= 83  # To this encoder, a few sneakers are one.
