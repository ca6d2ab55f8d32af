"""One enrolment that answers for several named regions."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import onesdaug
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.images import decoding
from onesdaug.inputs.lists.regions import regions_of
from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.server.app import create_app
from onesdaug.server.guard import RequestRules
from onesdaug.server.starting import start_server
from tests.support.commands import run
from tests.support.servers import uploads
from tests.support.videos import scene

REGIONS = {"Küche 1": (0, 0, 0.5, 1), "=B": (0.5, 0, 1, 1)}
FILE = "name,left,top,right,bottom\nKüche 1,0,0,0.5,1\n=B,0.5,0,1,1\n"
FRAMES = {"a.png": ("dress", "sneaker"), "b.png": ("coat", "dress")}


@pytest.fixture
def lot(shipped_bundle, tmp_path, monkeypatch):
    """Two frames, their crops, and an enrolment of those crops."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(shipped_bundle.folder))
    Path("regions.csv").write_text(FILE)
    for file, names in FRAMES.items():
        Image.fromarray(scene(*names)).save(file)
        for name in names:
            Path("crops", name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(scene(name)).save(f"crops/{name}/0.png")
    run("enroll", "crops", "--out", "lot.zip", "--views", 0).succeeded()


def test_every_interface_gives_each_region_the_answer_of_its_crop(lot, shipped_bundle, monkeypatch):
    crops = [f"crops/{name}/0.png" for names in FRAMES.values() for name in names]
    expected = run("classify", "lot.zip", *crops, "--json").json()["predictions"]
    scores = np.array([list(one["scores"].values()) for one in expected])
    places = [(file, region) for file in FRAMES for region in REGIONS]

    def check(found):
        assert [(one["image"], one["region"]) for one in found] == places
        assert [[*one["scores"].values()] for one in found] == pytest.approx(scores, abs=1e-4)

    decoded, load = [], decoding._loaded
    monkeypatch.setattr(decoding, "_loaded", lambda f, *a: decoded.append(a[0]) or load(f, *a))
    for _ in range(2):  # The second time, the features are in the cache.
        given = ("classify", "lot.zip", *FRAMES, "--regions", "regions.csv")
        check(run(*given, "--json").json()["predictions"])
    assert sorted(decoded) == list(FRAMES)
    rows = csv.DictReader(io.StringIO(run(*given, "--format", "csv").succeeded().out))
    assert [row["region"] for row in rows] == ["Küche 1", "'=B"] * 2
    run(*given, "--sort-into", "sorted").failed(2, "no one folder")

    with onesdaug.load_bundle() as bundle:
        classifier = onesdaug.Classifier.load("lot.zip", bundle, regions=REGIONS)
        assert classifier.predict([*FRAMES]).tolist() == [[*names] for names in FRAMES.values()]
        assert classifier.predict_proba([*FRAMES]) == pytest.approx(
            scores.reshape(2, 2, 3), abs=1e-4
        )
        assert classifier.score("crops") == 1
        classifier.save("stored.zip")
        assert onesdaug.Classifier.load("stored.zip", bundle).regions == REGIONS
    check(run("classify", "stored.zip", *FRAMES, "--json").json()["predictions"])
    with SharedChain(shipped_bundle.folder, DeviceOptions(batch_size=1)) as chain:
        given = Path("stored.zip"), chain, ("127.0.0.1", 0), {}, None, Reader()
        with start_server(*given, read_only=True, tuned=False, regions=None) as (_, service):
            client = TestClient(create_app(service, RequestRules()), "http://127.0.0.1")
            check(client.post("/classify", files=uploads(*map(Path, FRAMES))).json()["predictions"])
    assert not run("enroll", "--out", "stored.zip", "--forget", "regions", "--json").json()[
        "regions"
    ]


def test_regions_of_frames_are_the_same_examples_as_their_crops(lot):
    rows = "file,region,label\na.png,küche 1,dress\na.png,=B,sneaker\nb.png,Küche 1,coat\n"
    Path("frames.csv").write_text(rows)
    enroll = ("enroll", "frames.csv", "--views", 0, "--out")
    run(*enroll, "new.zip").failed(2, "give --regions")
    run(*enroll, "new.zip", "--regions", "regions.csv").succeeded()
    crops, parts = Enrolment.load(Path("lot.zip")), Enrolment.load(Path("new.zip"))
    assert parts.rows == crops.rows
    assert parts.features == pytest.approx(crops.features, abs=1e-5)
    assert run("eval", "frames.csv", "--classes", "new.zip", "--json").json()["accuracy"] == 100
    run(*enroll, "cut.zip", "--regions", "regions.csv", "--region", 0, 0, 1, 0.5).failed(
        2, "already"
    )
    Path("frames.csv").write_text(rows.replace("=B", "C"))
    run(*enroll, "new.zip").failed(2, "line 3", "no region named 'C'")


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-16"),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace(",", ";").replace(".", ",").encode(),
        "Top,Name,Note,Left,Bottom,Right\n0%,Küche 1,x,0%,100%,50%\n\n0, =B ,,0.5,1,1\n".encode(),
    ],
)
def test_a_regions_file_is_read_as_it_is_saved(saved, tmp_path):
    (file := tmp_path / "regions.csv").write_bytes(saved)
    assert regions_of(file) == REGIONS


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ("c,10,20,300,400", "fractions from 0 to 1"),
        ("c,0,0,1", "got ''"),
        ("c,0,0,0,5,1", "more cells"),
        ("=b,0,0,1,1", "Two regions"),
        (",0,0,1,1", "a name"),
        ("c,0,0,nan,1", "fractions"),
    ],
)
def test_a_bad_region_is_named_by_its_line(row, phrase, tmp_path):
    (file := tmp_path / "regions.csv").write_text(FILE + row)
    with pytest.raises(onesdaug.InputError, match=f"line 4: .*{phrase}"):
        regions_of(file)
