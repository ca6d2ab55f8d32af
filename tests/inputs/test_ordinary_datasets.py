"""Datasets as labelling tools, file servers and spreadsheets leave them."""

import csv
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
        ("/data/local-files/?d=my%20photos/{n}%20a.jpg", "my photos/{n} a.jpg"),
        ("http://localhost:8080/files/1?v=2&d=a%2F{n}+a%2B.jpg&k=3#top", "a/{n} a+.jpg"),
        ("https://host.example/o/photos%2F{n}.jpg?alt=media", "photos/{n}.jpg"),
        ("/data/upload/3/caf%C3%A9%20{n}.jpg", "café {n}.jpg"),
        ("100%20{n}.jpg", "100%20{n}.jpg"),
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


@pytest.fixture
def classes(tmp_path):
    """The counts of a list that has a photo for each of these labels."""

    def read(*labels, **options):
        write(tmp_path, [f"{n}.jpg" for n in range(len(labels))])
        with (tmp_path / "l.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows((f"{n}.jpg", one) for n, one in enumerate(labels))
        return counts(tmp_path / "l.csv", **options)

    return read


def test_names_that_differ_only_in_case_or_spacing_are_one_class(classes):
    assert classes("BANANA", "banana", "banana", "lime") == {"banana": 3, "lime": 1}
    assert classes("soy\xa0milk", "Soy  Milk", "É1", "e\u03011") == {"soy milk": 2, "É1": 2}
    assert classes("\uff11", "1", "2") == {"1": 2, "2": 1}
    with pytest.raises(InputError, match="--exact-labels"):
        classes("a", "A")
    assert classes("a", "A", exact_labels=True) == {"A": 1, "a": 1}


@pytest.mark.parametrize(
    "names",
    [
        ("Rh-", "Rh", "Rh+"),
        ("Grade A", "Grade A-", "Grade A_"),
        ("-1", "1", "01", "1.0", "1.", "_"),
        ("1-11", "11-1", "1 11", "111"),
        ("m2", "m²", "Maße", "Masse"),
        ("re-cover", "recover", "soy milk", "soy_milk"),
        ("Orange", "Juice", "Orange juice"),
        ("lime", "lime."),
    ],
)
def test_names_that_differ_in_anything_else_stay_apart(classes, tmp_path, heard, names):
    write(tmp_path / "tree", [f"{name}/0.jpg" for name in names])
    assert classes(*names) == counts(tmp_path / "tree") == dict.fromkeys(names, 1)
    assert any("separate classes" in one for one in heard.warnings) == bool(
        {"01", "recover", "lime."} & {*names}
    )


@pytest.mark.parametrize(("stored", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_absolute_path_may_encode_its_accents_in_the_other_way(tmp_path, stored, listed):
    file, row = (unicodedata.normalize(form, "photos/café/1.jpg") for form in (stored, listed))
    write(tmp_path, {file: "", "lists/1.jpg": "", "lists/a.csv": f"{tmp_path / row},cup"})
    (found,) = load_dataset(tmp_path / "lists/a.csv").paths
    assert found.samefile(tmp_path / file)


def test_two_folders_of_one_name_in_another_case_are_unclear_too(tmp_path):
    write(tmp_path, ["apple/Ripe/0.jpg", "pear/ripe/0.jpg", "pear/rotten/0.jpg"])
    with pytest.raises(InputError, match="under one name"):
        counts(tmp_path)


@pytest.mark.parametrize(
    ("one", "two", "none"),
    [
        ("['{}']", "['cat', 'dog']", "[]"),
        ('["{}"]', '["cat","dog"]', '[""]'),
        ("['{}' ]", "['cat' 'dog']", "[ ]"),
        ("('{}',)", "('cat', 'dog')", ""),
        ("{{'{}'}}", "{'cat', 'dog'}", "{}"),
        ("[{}]", "[cat, dog]", "[]"),
        ("{}", '{"choices": ["cat", "dog"]}', '{"choices": []}'),
        ('[{{"choices": ["{}"]}}]', '[{"x": 3, "y": ["cat"]}]', "[]"),
    ],
)
def test_a_label_that_a_tool_wrote_as_a_list_is_its_one_item(classes, one, two, none):
    cells = [one.format("cat"), none, one.format("Cat"), one.format("sea lion")]
    assert classes(*cells) == {"cat": 2, "sea lion": 1}
    with pytest.raises(InputError, match=r"on line 5 \("):
        classes(*cells, two)


@pytest.mark.parametrize("missing", ["NaN", "NULL", "#N/A", "#DIV/0!"])
def test_a_missing_value_is_not_taken_for_a_class(classes, missing):
    with pytest.raises(InputError, match=r"missing value .* on line 2 .*--exact-labels"):
        classes("Nan", missing, "None")
    assert len(classes("cat", missing, exact_labels=True)) == 2


def test_brackets_may_be_part_of_a_name_and_json_may_hold_lists(classes, tmp_path):
    assert classes("[blank]", "(a)", "cat", "['cat']") == {"(a)": 1, "[blank]": 1, "cat": 2}
    records = [{"image": f"{n}.jpg", "label": one} for n, one in enumerate([["é"], [], [7], "é"])]
    write(tmp_path, {"l.json": json.dumps(records)})
    assert counts(tmp_path / "l.json") == {"7": 1, "é": 2}


def test_a_mask_is_known_by_its_pixels_and_no_photo_is_dropped_for_its_name(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    flat = np.broadcast_to(np.arange(48) > 20, (32, 48)).astype(np.uint8) * 255
    masks = dict.fromkeys(["a/0.png", "a/1_mask.png", "a/2_mask.jpg", "a/3_label.png"], flat)
    photos = {f"a/{n}.jpg": pixels for n in range(4)} | {
        **dict.fromkeys(["b/0.jpg", "b/0.png", "b/0_mask.png", "b/0 gt.jpg"], pixels),
        "b/wine.jpg": pixels,
        "b/wine_label.jpg": flat,
        "b/wine_labels.png": flat[:9],
    }
    for name, values in (masks | photos).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(values).save(tmp_path / name)

    def found(*include):
        paths = load_dataset(tmp_path, None, Reader(include=include)).paths
        return {path.relative_to(tmp_path).as_posix() for path in paths}

    assert found() == found("*.jpg", "*.png") == set(photos)
    assert found("*", "*_label.png") == {*photos, "a/3_label.png"}
    (tmp_path / "a").rename(tmp_path / "images")
    (tmp_path / "b").rename(tmp_path / "masks")
    with pytest.raises(InputError, match="--exclude masks"):
        load_dataset(tmp_path)
