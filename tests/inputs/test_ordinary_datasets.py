"""Datasets as labelling tools, file servers and spreadsheets leave them."""

import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from onesdaug.errors import InputError
from onesdaug.inputs.datasets import load_dataset, unlabelled_images
from onesdaug.inputs.reader import Reader

LABELS = ["banana", "banana", "kiwi", "kiwi", "lime", "lime"]
THREE = {"banana": 2, "kiwi": 2, "lime": 2}


def write(root, files):
    for name, text in files.items() if isinstance(files, dict) else ((n, "") for n in files):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")


def each(pattern):
    return [pattern.format(n=n, label=label, day=n % 2) for n, label in enumerate(LABELS, 1)]


def counts(path, images=None, **options):
    found = load_dataset(path, images, Reader(**options))
    return {name: len(paths) for name, paths in found.classes.items()}


@pytest.mark.parametrize(
    ("photos", "name", "text"),
    [
        (
            "day{day}/{n}.jpg",
            "metadata.csv",
            ["file_name,label", *each("day{day}/{n}.jpg,{label}")],
        ),
        ("train/{n}.jpg", "train/metadata.csv", ["file_name,label", *each("{n}.jpg,{label}")]),
        ("day{day}/{n}.jpg", "sheet.csv", each("day{day}/{n}.jpg,{label}")),
        ("training/{n}.jpg", "training/info.labels", ['{"version": 1, "files": []}']),
    ],
)
def test_a_folder_with_its_own_labels_is_not_a_folder_of_classes(tmp_path, photos, name, text):
    write(tmp_path, each(photos))
    write(tmp_path, {name: "\n".join(text)})
    with pytest.raises(InputError, match=f"own labels in .*{name.rpartition('/')[2]}"):
        counts(tmp_path)
    assert sum(counts(tmp_path, label_from="folder").values()) == 6


def test_a_list_that_agrees_with_the_folders_or_is_about_other_things_is_harmless(tmp_path):
    write(tmp_path, each("{label}/{n}.jpg"))
    write(tmp_path, {"all.csv": "\n".join(each("{label}/{n}.jpg,{label}"))})
    write(tmp_path, {"prices.csv": "kiwi,3\nlime,4", "notes.json": '{"by": ["me"]}'})
    assert counts(tmp_path) == THREE


def test_flat_json_records_are_rows_and_other_json_is_refused_as_json(tmp_path):
    write(tmp_path, [*each("{n}.jpg"), "7.jpg"])
    records = [{"file_name": f"{n}.jpg", "label": one} for n, one in enumerate([*LABELS, None], 1)]
    forms = {
        "metadata.jsonl": "\n".join(map(json.dumps, records)) + "\n",
        "array.json": json.dumps(records, indent=1),
        "array.txt": json.dumps(records),
    }
    write(tmp_path, forms | {"info.labels": json.dumps({"version": 1, "files": records})})
    assert [counts(tmp_path / name) for name in forms] == [THREE] * 3
    with pytest.raises(InputError, match="is JSON, and its record 1 is not flat"):
        counts(tmp_path / "info.labels")


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("/data/upload/3/a1-{n}.jpg", "a1-{n}.jpg"),
        ("gs://bucket/produce/{label}/{day}.jpg", "{label}/{day}.jpg"),
        ("https://host.example/my%20photos/{n}%20a.jpg?key=1", "my photos/{n} a.jpg"),
        (r"C:\Users\x\{label}\IMG_{n}.JPG", "{label}/IMG_{n}.jpg"),
        ("export/images/{n}.jpg", "{n}.jpg"),
        ("{n}.jpg", "day{day}/{n}.jpg"),
        ("{n}", "0000{n}.jpg"),
        (unicodedata.normalize("NFD", "limão/é{n}"), "limão/é{n}.jpg"),
        ("limão/é{n}", unicodedata.normalize("NFD", "limão/é{n}.jpg")),
    ],
)
def test_a_path_is_found_by_its_longest_ending(tmp_path, listed, stored):
    write(tmp_path / "photos", each(stored))
    write(tmp_path, {"list.csv": "\n".join(["id,species", *each(listed + ",{label}")])})
    found = load_dataset(tmp_path / "list.csv", tmp_path / "photos")
    assert [*zip(found.paths, np.repeat(list(THREE), 2), strict=True)] == sorted(
        zip((tmp_path / "photos" / name for name in each(stored)), LABELS, strict=True),
        key=lambda pair: (pair[1], pair[0].name),
    )


def test_a_lost_file_is_not_replaced_by_a_namesake(tmp_path):
    write(tmp_path, ["a/1.jpg", "b/2.jpg", "2.jpg", "c/3.jpg", "d/3.jpg"])
    write(tmp_path, {"lost.csv": "a/1.jpg,x\na/2.jpg,y", "two.csv": "1.jpg,x\n3.jpg,y"})
    with pytest.raises(InputError, match=r"line 2: 'a/2.jpg' is not in .* check --images"):
        counts(tmp_path / "lost.csv", tmp_path)
    with pytest.raises(InputError, match=r"line 2: '3.jpg' could be"):
        counts(tmp_path / "two.csv", tmp_path)


@pytest.mark.parametrize("inside", [["desktop.ini"], ["desktop.ini", "IMG_1.jpg"]])
@pytest.mark.parametrize("bin", ["#recycle", "@Recycle", "#snapshot"])
def test_a_file_servers_bin_is_no_class(tmp_path, bin, inside):
    write(tmp_path, [*each("{label}/{n}.jpg"), *(f"{bin}/{name}" for name in inside)])
    assert counts(tmp_path) == THREE


def test_images_with_no_label_are_counted_and_left_out(tmp_path, heard):
    write(tmp_path / "export", [*each("{label}/{n}.jpg"), "no_label/7.jpg", "no_label/8.jpg"])
    rows = [
        *each("export/{label}/{n}.jpg,{label}"),
        "export/no_label/7.jpg,",
        "export/no_label/8.jpg",
    ]
    write(tmp_path, {"half.csv": "\n".join(rows)})
    for name in ("export", "half.csv"):
        heard.clear()
        assert counts(tmp_path / name) == THREE
        assert "no label are left out: 2," in "".join(heard.notes)
        assert "--unlabelled can use them" in "".join(heard.notes)
    assert [p.name for p in unlabelled_images(tmp_path / "half.csv", Reader())] == [
        "7.jpg",
        "8.jpg",
    ]
    assert counts(tmp_path / "export", exact_labels=True)["no_label"] == 2


@pytest.mark.parametrize("both", ["kiwi lime", "kiwi|lime", "\"['kiwi', 'lime']\""])
def test_several_labels_in_a_cell_are_refused_unless_they_are_a_name(tmp_path, both):
    write(tmp_path, [*each("{n}.jpg"), "7.jpg", "8.jpg"])
    write(
        tmp_path,
        {"l.csv": "\n".join([*each("{n}.jpg,{label}"), f"7.jpg,{both}", "8.jpg,lime pie"])},
    )
    with pytest.raises(InputError, match=r"several classes on line 7 \([^)]*\)\. .*--exact-labels"):
        counts(tmp_path / "l.csv")
    assert len(counts(tmp_path / "l.csv", exact_labels=True)) == 5


@pytest.mark.parametrize("second", ["cam{day}", "2024-05-0{n}"])
def test_three_columns_with_no_header_are_refused_with_the_columns(tmp_path, second):
    write(tmp_path, each("{n}.jpg"))
    write(tmp_path, {"l.csv": "\n".join(each(f"{{n}}.jpg,{second},{{label}}"))})
    with pytest.raises(InputError, match=r"--label-column.* 2 \(such as .* 3 \(such as 'banana'"):
        counts(tmp_path / "l.csv")
    assert counts(tmp_path / "l.csv", label_column="3") == THREE


def test_spellings_of_one_name_are_one_class(tmp_path):
    def classes(*labels, **options):
        write(tmp_path, [f"{n}.jpg" for n in range(len(labels))])
        write(tmp_path, {"l.csv": "\n".join(f"{n}.jpg,{one}" for n, one in enumerate(labels))})
        return counts(tmp_path / "l.csv", **options)

    assert classes("BANANA", "banana", "banana", "1", "1.0") == {"1": 2, "banana": 3}
    assert classes("soy milk", "Soy_Milk", "1-11", "11-1") == {"1-11": 1, "11-1": 1, "soy milk": 2}
    assert classes("soy\xa0milk", "lime") == {"lime": 1, "soy milk": 1}
    assert len(classes("-1", "1", "0", "_")) == 4
    with pytest.raises(InputError, match="--exact-labels"):
        classes("a", "A")
    assert classes("a", "A", exact_labels=True) == {"A": 1, "a": 1}


def test_masks_are_passed_over_and_other_photos_of_one_stem_are_not(tmp_path):
    random = np.random.default_rng(0)
    for name in ("a/0.jpg", "a/0.png", "b/0.jpg", "b/0_mask.png", "b/1.jpg", "b/1.png"):
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels[..., 0] > 99 if name == "a/0.png" else pixels).save(tmp_path / name)
    found = [path.relative_to(tmp_path).as_posix() for path in load_dataset(tmp_path).paths]
    assert found == ["a/0.jpg", "b/0.jpg", "b/1.jpg", "b/1.png"]
    (tmp_path / "a").rename(tmp_path / "images")
    (tmp_path / "b").rename(tmp_path / "masks")
    with pytest.raises(InputError, match="--exclude masks"):
        load_dataset(tmp_path)
