import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import onesdaug
from onesdaug.inputs.samples import write_episode
from tests.support.commands import run


def test_the_demo_leaves_an_episode_a_bundle_and_a_report(cpu_bundle, tmp_path):
    shutil.copytree(cpu_bundle.folder, tmp_path / "bundle")  # Spares a second export.
    shown = run("demo", "--out", tmp_path).succeeded()
    assert "without views" in shown.out
    assert "with views" in shown.out
    assert "labels of all ten classes" in shown.err
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<article>") == 35
    again = run(
        "infer", tmp_path / "episode.json", "--bundle", tmp_path / "bundle", "--json"
    ).json()
    assert f"{again['accuracy']:.1f}% with views" in shown.out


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
