import json
import os
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest
from PIL import Image

from onesdaug.inputs.images.resizing import identity
from onesdaug.runtime.augmenting.outputs import OutputFolder
from onesdaug.runtime.draws import draw_view
from tests.support.commands import QUICK, command, run
from tests.support.datasets import write_garments
from tests.support.oracle import warp_with_scipy
from tests.support.pictures import garment, view


@pytest.fixture
def tree(tmp_path):
    for index, name in enumerate(["a.png", "a.bmp", "déjà vu/猫/b.PNG"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        garment("coat", index, (32, 32)).save(tmp_path / "in" / name)
    return tmp_path / "in"


@pytest.fixture
def augment(cpu_bundle, tree, tmp_path):
    given = ("--bundle", cpu_bundle.folder, "--out", tmp_path / "out", "--json", "--views", 1)
    return lambda *more, path=tree: run("augment", path, *given, *QUICK, *more)


def pictures(folder):
    files = sorted(path for path in folder.rglob("[!.]*.*") if path.suffix != ".jsonl")
    return {str(path.relative_to(folder)): np.asarray(Image.open(path), int) for path in files}


def test_the_tree_is_mirrored_with_views_warps_a_log_and_a_sheet(augment, cpu_bundle, tmp_path):
    assert augment("--views", 2, "--warps", "--contact-sheet").json()["written"] == 3
    found, image = pictures(tmp_path / "out"), garment("coat", 2, (32, 32))
    sheet = found.pop("contact-sheet.png")
    assert list(found) == [
        f"{name}.{kind}.png"
        for name in ("a.bmp", "a.png", "déjà vu/猫/b.PNG")
        for kind in ("view1", "view2", "warp1", "warp2")
    ]
    first = found["déjà vu/猫/b.PNG.view1.png"]
    assert np.abs(first - view(cpu_bundle, image, noise=0.25, seed=3)).max() <= 1
    warp = draw_view(3, identity(image), 1, (4, 8, 8), shape_tweak=True).warp
    expected = 255 * warp_with_scipy(image, warp).transpose(1, 2, 0)
    assert np.abs(found["déjà vu/猫/b.PNG.warp2.png"] - expected).max() <= 1.01
    tile = Image.fromarray(first.astype(np.uint8)).resize((160, 160))
    assert np.array_equal(sheet[376:536, 168:328], tile)
    log = [json.loads(line) for line in (tmp_path / "out" / "augment-log.jsonl").open()]
    assert [line["image"] for line in log] == ["a.bmp", "a.png", "déjà vu/猫/b.PNG"]
    assert all(line["seconds"] > 0 and line["peak_mib"] > 10 for line in log)


@pytest.mark.parametrize(
    ("format", "name", "error"),
    [("jpg", "JPEG", 3), ("webp", "WEBP", 0.1), ("tiff", "TIFF", 0.1), ("bmp", "BMP", 0.1)],
)
def test_one_image_in_each_format(augment, cpu_bundle, tree, tmp_path, format, name, error):
    augment("--format", format, path=tree / "a.png").succeeded()
    expected = view(cpu_bundle, garment(size=(32, 32)), noise=0.25, seed=3)
    with Image.open(tmp_path / "out" / f"a.png.view1.{format}") as written:
        assert written.format == name
        assert np.abs(np.asarray(written, int) - expected).mean() < error


def test_a_rerun_does_only_what_is_missing_or_stale(augment, tree, tmp_path, monkeypatch):
    out, write, calls = tmp_path / "out", OutputFolder.write, []

    def interrupted(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(write(*arguments))
        return calls[0]

    with monkeypatch.context() as patch:
        patch.setattr(OutputFolder, "write", interrupted)
        augment().failed(130)
    with (out / "augment-log.jsonl").open("a") as log:
        log.write('{"version": 1, "ima')
    assert augment().json()["written"] == 2
    again = augment()
    assert (again.json()["up_to_date"], "loading" in again.err) == (3, False)
    (out / "a.bmp.view1.png").unlink()
    garment("dress").save(tree / "a.png")
    assert augment().json()["written"] == 2

    assert augment("--views", 2).json()["written"] == 3
    before = pictures(out)
    augment("--seed", 4).failed(2, "other settings", "--overwrite")
    assert augment("--seed", 4, "--overwrite").json()["written"] == 3
    after = pictures(out)
    assert len(after) == 3
    assert not any(np.array_equal(after[name], before[name]) for name in after)


def test_an_input_is_never_overwritten(augment, tree, tmp_path):
    augment("--out", tree).failed(2, "holds the input")
    augment("--out", tmp_path).failed(2, "holds the input")
    for written in (3, 0):
        assert augment("--out", tree / "views").json()["written"] == written
    shutil.rmtree(tree / "views")

    precious = shutil.copy(tree / "a.png", tree / "déjà vu" / "猫" / "b.PNG.view1.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "déjà vu").symlink_to(tree / "déjà vu")
    augment("--overwrite").failed(2, "is an input")
    assert precious.read_bytes() == (tree / "a.png").read_bytes()


def test_a_bad_image_stops_the_run_at_once_or_is_listed(augment, tree):
    (tree / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    (tree / "gone.png").symlink_to("nowhere")
    assert "loading" not in augment().failed(2, "gone.png", "--skip-unreadable").err
    found = augment("--skip-unreadable", "--contact-sheet").json()
    assert (found["written"], len(found["skipped"])) == (3, 2)
    augment("--views", 0).failed(2, "--views 1")


def test_on_ray_a_killed_worker_loses_nothing(cpu_bundle, tmp_path):
    data, log = write_garments(tmp_path / "in", 10), tmp_path / "ray" / "augment-log.jsonl"
    given = ("augment", data, "--bundle", cpu_bundle.folder, "--batch-size", 2, "--json")
    with subprocess.Popen(
        command(*given, "--out", log.parent, "--ray", "local", "--workers", 2, "--views", 1),
        stdout=subprocess.PIPE,
        env=os.environ | {"HOME": str(tmp_path)},  # Ray keeps a token there.
    ) as driver:
        while driver.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        family = psutil.Process(driver.pid).children(recursive=True)
        workers = [one for one in family if "MapWorker" in " ".join(one.cmdline())]
        assert len(workers) == 2
        next((one for one in workers if ".submit" in one.cmdline()[0]), workers[0]).kill()
        assert len(log.read_text().splitlines()) < 40
        assert json.loads(driver.communicate(timeout=300)[0])["written"] == 50
    run(*given, "--out", tmp_path / "alone", "--views", 1).succeeded()
    found, expected = pictures(log.parent), pictures(tmp_path / "alone")
    assert found.keys() == expected.keys()
    assert max(np.abs(found[name] - expected[name]).max() for name in expected) <= 1
