import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np

import onesdaug
from onesdaug.bundle.pocket import ARCHIVE, unpack_pocket_bundle
from onesdaug.inputs.samples import write_episode
from tests.support.commands import run, run_without_torch_or_network
from tests.support.pictures import features, mixed_images


def test_the_demo_needs_no_torch_and_leaves_an_episode_a_bundle_and_a_report(tmp_path):
    shown = run_without_torch_or_network("demo", "--out", tmp_path).succeeded()
    assert "without views" in shown.out
    assert "with views" in shown.out
    assert "labels of all ten classes" in shown.err
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<article>") == 35
    again = run(
        "infer", tmp_path / "episode.json", "--bundle", tmp_path / "bundle", "--json"
    ).json()
    assert f"{again['accuracy']:.1f}% with views" in shown.out


def test_the_shipped_bundle_matches_a_fresh_export(cpu_bundle, tmp_path):
    """If this fails, run scripts/export_pocket.py."""
    shipped = unpack_pocket_bundle(tmp_path)
    ours, fresh = shipped.manifest, cpu_bundle.manifest
    assert (ours.recipe, ours.weight_digests) == (fresh.recipe, fresh.weight_digests)
    assert ours.graphs.keys() == fresh.graphs.keys()
    same = {"inputs", "outputs", "precision", "max_batch", "preprocessing", "tflop"}
    for name, graph in fresh.graphs.items():
        assert ours.graphs[name].model_dump(include=same) == graph.model_dump(include=same)
    if ours.libraries == fresh.libraries:  # A path holds a key of all that shaped the file.
        assert [file.path for file in ours.files] == [file.path for file in fresh.files]
    found, expected = (features(one, mixed_images(7), steps=2) for one in (shipped, cpu_bundle))
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.std())


def test_the_shipped_bundle_names_no_folder_of_the_machine_that_made_it():
    with zipfile.ZipFile(ARCHIVE) as archive:
        for name in archive.namelist():
            assert not re.search(rb"site-packages|/onesdaug/", archive.read(name)), name


def test_the_episode_is_drawn_by_seed_and_no_query_is_a_support(tmp_path):
    first, same, other = (json.loads(write_episode(tmp_path, s).read_text()) for s in (0, 0, 1))
    assert first == same != other
    assert not {query["image"] for query in first["query"]} & {*first["support"].values()}


def test_the_demo_does_not_overwrite_a_users_episode(tmp_path):
    (tmp_path / "episode.json").write_text("mine")
    run("demo", "--out", tmp_path).failed(2, "not the demo's")
    assert (tmp_path / "episode.json").read_text() == "mine"


def test_the_wheel_holds_the_recipes_the_model_and_the_samples(tmp_path):
    package = Path(onesdaug.__file__).parent
    command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        tmp_path,
    ]
    subprocess.run(command, cwd=package.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    parts = ("data", "recipes", "reports/templates")
    needed = [p for part in parts for p in (package / part).rglob("*") if p.is_file()]
    assert len(needed) > 20
    assert {path.relative_to(package.parent).as_posix() for path in needed} <= names
