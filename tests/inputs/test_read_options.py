"""The options for reading images, through the commands that take them."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onesdaug.export.quantize.samples import find_samples
from onesdaug.inputs.folders import listing
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from tests.support.commands import QUICK, run


@pytest.fixture(scope="module")
def twins(tmp_path_factory, support):
    """The examples in 8-bit grey, and the same in 12 bits of 16 with a mask beside each."""
    root = tmp_path_factory.mktemp("twins")
    for path in support.glob("*/*.png"):
        grey = np.asarray(Image.open(path).convert("L"))
        for side, values in {"plain": grey, "deep": grey.astype(np.uint16) << 4}.items():
            (folder := root / side / path.parent.name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(folder / path.name)
        Image.fromarray(grey > 99).save(folder / f"{path.stem}.bmp")
    for side in ("plain", "deep"):
        classes = {"coat": "coat", "dress": "dress"}
        (root / side / "episode.json").write_text(
            json.dumps({"support": classes, "query": "shirt"})
        )
    return root / "plain", root / "deep"


DEEP = ("--bit-depth", 12, "--exclude", "*.bmp")


def scores(outcome):
    return [one["scores"] for one in outcome.json()["predictions"]]


def test_a_bit_depth_is_worked_out_once_and_then_kept_with_the_classes(cpu_bundle, twins, tmp_path):
    (plain, deep), bundle = twins, ("--bundle", cpu_bundle.folder, "--views", 0)
    run("enroll", plain, "--out", tmp_path / "plain.zip", *bundle).succeeded()
    quiet = run("enroll", deep, "--out", tmp_path / "deep.zip", *bundle, *DEEP[2:]).succeeded().err
    assert "fill 12 bits" in quiet
    assert "10 images in 5 classes" in quiet
    expected = run("classify", tmp_path / "plain.zip", plain, *bundle, "--json")
    found = run("classify", tmp_path / "deep.zip", deep, *bundle, "--include", "*.png", "--json")
    assert scores(found) == scores(expected)


def test_infer_eval_and_augment_read_as_they_are_told(cpu_bundle, twins, tmp_path):
    results = []
    for folder, options in zip(twins, [(), DEEP], strict=True):
        given, out = ("--bundle", cpu_bundle.folder, "--json"), tmp_path / folder.name
        inferred = run("infer", folder / "episode.json", "--views", 0, *given, *options)
        shape = ("--queries", 1, "--episodes", 20, "--cache", tmp_path / "cache")
        rows = run("eval", *options, folder, *shape, "--views", 0, *given).json()["rows"]
        run("augment", folder / "coat", "--out", out, *QUICK, *given, *options).succeeded()
        results.append(
            [scores(inferred), rows, [p.read_bytes() for p in sorted(out.glob("*.png"))]]
        )
    assert results[0] == results[1]
    assert all(results[0])


def test_the_samples_of_an_export_are_read_as_it_is_told(twins):
    plain, deep = (
        find_samples(folder, how, large=False, random_weights=True).for_ranges
        for folder, how in zip(twins, [DEFAULT_READER, Reader(12, exclude=["*.bmp"])], strict=True)
    )
    assert [one.identity for one in deep] == [one.identity for one in plain]
    run("export", "--target", "cpu", "--bit-depth", 12).failed(2, "--samples")


def test_one_photo_is_enrolled_under_its_label(cpu_bundle, enrolled, queries, tmp_path):
    file = shutil.copy(enrolled, tmp_path)
    enroll = ("enroll", queries / "0.png", "--out", file, "--bundle", cpu_bundle.folder)
    run(*enroll).failed(2, "--label CLASS")
    classes = run(*enroll, "--label", "hat", "--json").json()["classes"]
    assert (len(classes), [one["name"] for one in classes["hat"]]) == (6, ["0.png"])


def test_several_photos_and_folders_are_enrolled_under_one_label(
    cpu_bundle, support, queries, tmp_path
):
    paths = (*sorted(queries.iterdir())[:3], support / "coat", queries / "0.png")
    enroll = ("enroll", *paths, "--out", tmp_path / "c.zip", "--bundle", cpu_bundle.folder)
    run(*enroll).failed(2, "--label CLASS")
    (hats,) = run(*enroll, "--label", "hat", "--views", 0, "--json").json()["classes"].values()
    assert [one["name"] for one in hats] == ["0.png", "00.png", "01.png", "1.png", "2.png"]


def test_a_csv_of_answers_names_files_that_exist(cpu_bundle, enrolled, queries, tmp_path):
    for name in ("Screenshot 9.41.00\u202fAM", "no\xa0break", "👩\u200d🔬", "全角\u3000空白"):
        shutil.copy(queries / "0.png", tmp_path / f"{name}.png")
    options = ("--bundle", cpu_bundle.folder, "--views", 0, "--format", "csv")
    rows = csv.DictReader(io.StringIO(run("classify", enrolled, tmp_path, *options).out))
    assert [Path(row["image"]) for row in rows] == sorted(tmp_path.iterdir())


def test_a_folder_that_vanishes_is_skipped(cpu_bundle, enrolled, support, tmp_path, monkeypatch):
    folder, entries = shutil.copytree(support, tmp_path / "photos"), listing._entries

    def vanishing(path):
        if path.name == "dress":
            shutil.rmtree(path)
        return entries(path)

    monkeypatch.setattr(listing, "_entries", vanishing)
    options = ("--bundle", cpu_bundle.folder, "--views", 0, "--skip-unreadable", "--json")
    found = run("classify", enrolled, folder, *options).json()
    assert len(found["predictions"]) == 8
    assert [one["image"] for one in found["skipped"]] == [str(folder / "dress")]


@pytest.mark.parametrize("damage", ["empty", "cut", "garbled"])
def test_replace_mends_a_damaged_enrolment(cpu_bundle, enrolled, support, tmp_path, damage):
    data, file = enrolled.read_bytes(), tmp_path / "classes.zip"
    garbled = data[:-400] + bytes(20) + data[-380:]
    file.write_bytes({"empty": b"", "cut": data[:999], "garbled": garbled}[damage])
    enroll = ("enroll", support, "--out", file, "--bundle", cpu_bundle.folder, "--views", 0)
    run(*enroll).failed(2, "damaged")
    assert len(run(*enroll, "--replace", "--json").json()["classes"]) == 5
