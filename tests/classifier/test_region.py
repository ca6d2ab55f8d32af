"""A region is stored, and every way of classifying applies it."""

import numpy as np
import pytest
from PIL import Image

import onesdaug
from tests.support.commands import assert_same_scores, run
from tests.support.packed import packed_answers
from tests.support.pictures import photo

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
