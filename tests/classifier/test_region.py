"""A region is stored, and every way of classifying applies it."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image, ImageOps

import onesdaug
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.images.decoding import as_image
from onesdaug.server.decoder import memory_in_pixels
from tests.support.commands import assert_same_scores, run
from tests.support.packed import packed_answers
from tests.support.pictures import garment, photo

REGION = ("--region", 0.5, 0.25, 0.78, 0.75)


def in_scenes(folder, out):
    """Each 28-pixel image, pasted into a scene exactly where the region is."""
    for path in folder.rglob("*.png"):
        scene, target = photo((100, 56)), out / path.relative_to(folder)
        scene.paste(Image.open(path), (50, 14))
        target.parent.mkdir(parents=True, exist_ok=True)
        scene.save(target)
    return out


def test_a_region_gives_the_answers_of_the_cut_pictures(
    cpu_bundle, support, queries, tmp_path, monkeypatch
):
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(cpu_bundle.folder))
    monkeypatch.chdir(tmp_path)
    scenes = in_scenes(support, tmp_path / "support")
    asked = sorted(in_scenes(queries, tmp_path / "asked").iterdir())[:5]
    run("enroll", support, "--out", "cut.zip", "--views", 0).succeeded()
    run("enroll", scenes, "--out", "c.zip", "--views", 0).succeeded()
    run("classify", "c.zip", *asked).succeeded()  # The cache now has the whole scenes.
    run("enroll", scenes, "--out", "c.zip", *REGION).failed(2, "another region", "--replace")
    run("enroll", scenes, "--out", "c.zip", *REGION, "--replace").succeeded()
    assert run("enroll", scenes, "--out", "c.zip", "--replace", "--json").json()["region"] == [
        *REGION[1:]
    ]

    expected = run("classify", "cut.zip", queries, "--json").json()["predictions"][:5]
    scores = np.array([[*one["scores"].values()] for one in expected])
    assert_same_scores(run("classify", "c.zip", *asked, "--json").json()["predictions"], expected)
    with onesdaug.load_bundle() as bundle:
        found = onesdaug.Classifier.load("c.zip", bundle).predict_proba(asked)
    assert found == pytest.approx(scores, abs=1e-3)
    run("pack", "c.zip", "--out", "c.onnx").succeeded()
    assert packed_answers("c.onnx", asked)[1] == pytest.approx(scores, abs=0.02)
    run("pack", "c.zip", "--out", "c.onnx", "--fixed-size").failed(2, "region")


@pytest.mark.parametrize("edges", ["0 0 640 480", "0.5 0 0.5 1", "0.6 0 0.4 1", "nan 0 1 1"])
def test_a_region_is_four_fractions(edges, support, tmp_path):
    run("enroll", support, "--out", tmp_path / "c.zip", "--region", *edges.split()).failed(
        2, "from 0 to 1"
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_region_is_cut_from_the_upright_picture_at_its_full_size(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    speckled = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2100, 2200), np.uint8))
    speckled.save(file := io.BytesIO(), "JPEG", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    across, down = (side // 100 for side in upright.size)
    expected = upright.crop((10 * across, 60 * down, 15 * across, 64 * down)).tobytes()
    for given in (file, upright):
        assert as_image(given, None, 448, (0.1, 0.6, 0.15, 0.64)).tobytes() == expected
    assert memory_in_pixels(file, "") == 1050 * 1100
    assert memory_in_pixels(file, "", (0.1, 0.6, 0.15, 0.64)) == 2100 * 2200


def test_every_caller_sees_the_same_small_region_of_a_large_photo(
    cpu_bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(cpu_bundle.folder))
    monkeypatch.chdir(tmp_path)
    region, box = (0.5, 0.5, 0.5125, 0.5125), (1120, 1120, 1148, 1148)
    places = ["a/coat/0", "a/sneaker/0", "b/sneaker/0"]
    for place, kind in zip(places, ("coat", "sneaker", "coat"), strict=True):
        scene = Image.new("RGB", (2240, 2240), "red")
        scene.paste(garment(kind).rotate(3 * place.startswith("b")), box)
        for root in ("whole", "cut"):
            (tmp_path / root / place).parent.mkdir(parents=True, exist_ok=True)
        scene.save(f"whole/{place}.jpg", subsampling=0)
        Image.open(f"whole/{place}.jpg").crop(box).save(f"cut/{place}.png")
    run("enroll", "cut/a", "--out", "cut.zip", "--views", 0).succeeded()
    run("enroll", "whole/a", "--out", "c.zip", "--views", 0, "--region", *region).succeeded()
    features = [Enrolment.load(tmp_path / name).features for name in ("c.zip", "cut.zip")]
    assert features[0] == pytest.approx(features[1], abs=1e-5)
    asked = "whole/b/sneaker/0.jpg"
    expected = run("classify", "cut.zip", "cut/b", "--json").json()["predictions"][0]["distance"]
    found = [run("classify", "c.zip", asked, "--json").json()["predictions"][0]["distance"]]
    with onesdaug.load_bundle() as bundle:
        classifier = onesdaug.Classifier.load("c.zip", bundle)
        found += list(classifier.distance([asked, np.asarray(Image.open(asked))]))
    assert found == pytest.approx([expected] * 3, abs=1e-5)

    pictures = []
    for file, data in (("c.zip", "whole/b"), ("cut.zip", "cut/b")):
        run("eval", data, "--classes", file, "--report", "r.html").succeeded()
        found = re.findall(r"data:image/\w+;base64,([^\"]+)", (tmp_path / "r.html").read_text())
        pictures.append([base64.b64decode(one) for one in found])
    assert len(pictures[0]) == 2  # The mistake, and its nearest example.
    assert pictures[0] == pictures[1]
