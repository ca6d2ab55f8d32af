"""Datasets as they are downloaded: each is read in its one sensible way, or refused."""

import csv
import io
import itertools
import zipfile

import pytest

from onesdaug.errors import InputError
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.folders.listing import walk
from onesdaug.inputs.reader import Reader
from tests.inputs.test_datasets import names, touch

EXPECTED = {"banana": ["a.jpg", "b.jpg"], "leek": ["d.jpg"], "lime": ["c.jpg"]}
PAIRS = [("a.jpg", "banana"), ("b.jpg", "banana"), ("c.jpg", "lime"), ("d.jpg", "leek")]


def listed(header, row):
    """`row` may use the file's name or stem, its label, its number, a split and one-hot cells."""
    lines = [
        row.format(
            name=name,
            stem=name[0],
            label=label,
            n=n,
            split=("train", "test")[n % 2],
            hot=", ".join(str(int(label == one)) for one in ("banana", "lime", "leek")),
        )
        for n, (name, label) in enumerate(PAIRS)
    ]
    return "\n".join([header] * bool(header) + lines)


@pytest.fixture
def read(heard, tmp_path):
    touch(tmp_path, *(name for name, _ in PAIRS))

    def call(text, **how):
        (tmp_path / "set.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        heard.clear()
        return names(load_dataset(tmp_path / "set.csv", None, Reader(**how)))

    return call


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,filename,species", "{n},{name},{label}"),
        ("filename,split,category", "{name},{split},{label}"),
        (",Bild,Klasse", "{n},{name},{label}"),
        (",0,1", "{n},{name},{label}"),
        ("category;photo", "{label};{name}"),
        ("image,path,kind", "{n},{name},{label}"),
        ("filename,width,height,class", "{name},64,48,{label}"),
        ("filename,mask,label", "{name},{stem}_mask.png,{label}"),
        ("id,breed", "{stem},{label}"),
        ("filename, banana, lime, leek", "{name}, {hot}"),
        ("id,image,banana,lime,leek,split", "{n},{name},{hot},{split}"),
        ("sep=;\nMy photos\nfile;label", "{name};{label};;"),
        ("file|label", "{name}|{label}"),
        ("filename label", "{name} {label}"),
        ("", "{name} {label}"),
        ("", "{label}  {name}"),
        ("", "{label},{name}"),
        ("", "{n},{name},{label}"),
        ("", "{name},{split},{label}"),
        ("", "{stem},{label}"),
    ],
)
def test_a_list_with_one_sensible_reading_gets_it(heard, read, header, row):
    assert read(listed(header, row)) == EXPECTED
    assert not heard.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (listed("file,category,shop", "{name},{label},x"), "--label-column.*'category'.*'shop'"),
        (listed("file,label,label", "{name},{label},x"), "2 columns 'label'"),
        (listed("file,split", "{name},{split}"), "--label-column"),
        (listed("id,file", "{n},{name}"), "--label-column"),
        (listed("", "{n} {name}"), "--label-column"),
        (listed("", "{name} {label} x"), "--label-column"),
        (listed("", "{name},{stem}.png,{label}"), "several columns.*--file-column"),
        ("filename,banana,lime\na.jpg,1,1\nb.jpg,0,1", "line 2: .* for banana and lime"),
        ("filename,label\na.jpg,lime\nb.jpg,apple, red", "line 3: this row has 3 cells"),
        ("a.jpg,lime\nb.jpg,apple, red", "line 2: this row has 3 cells"),
        ('"filename","label"\n"1","a.jpg","lime"', "line 2: this row has 3 cells"),
        ("missing,banana\nb,banana\nc,lime", "line 1: 'missing' is not in"),
    ],
)
def test_a_list_with_several_readings_is_refused_with_the_candidates(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_options_choose_the_columns_and_the_rest_are_reported(heard, read):
    text = listed("mask,photo,shop,kind", "{stem}.png,{name},x,{label}")
    assert read(text, file_column="Photo", label_column="4") == EXPECTED
    assert "4 images in 3 classes, named by column 'kind': banana (2)," in "".join(heard.notes)
    assert "Passed over columns: 'mask' and 1 more." in "".join(heard.notes)
    with pytest.raises(InputError, match=r"no single column 'knid'.*'kind'"):
        read(text, file_column="photo", label_column="knid")
    assert read("filename,banana,lime\na.jpg,1,0\nb.jpg,0,0") == {"banana": ["a.jpg"]}


def test_no_row_is_lost_where_files_have_no_extension(read, tmp_path):
    touch(tmp_path, "one", "two", "three")
    expected = {"x": ["one"], "y": ["two"], "z": ["three"]}
    for text in (
        "one,x\ntwo,y\nthree,z",
        "Bild,Art\none,x\ntwo,y\nthree,z",
        "one x\ntwo y\nthree z",
    ):
        assert read(text) == expected


def test_spaces_may_be_inside_the_names_of_a_spaced_list(read, tmp_path):
    touch(tmp_path, "my photo.jpg")
    expected = {"lime": ["a.jpg"], "red apple": ["my photo.jpg"]}
    assert read("my photo.jpg red apple\na.jpg lime\n") == expected


def test_a_list_saved_in_any_way_is_read_alike(read, tmp_path):
    touch(tmp_path, "a, b; c.jpg")
    pairs = [("a, b; c.jpg", 'żółć, "ripe"'), ("a.jpg", "red apple"), ("b.jpg", "7")]
    for mark, quoting, ending, encoding, header, flipped in itertools.product(
        ",;\t", (csv.QUOTE_MINIMAL, csv.QUOTE_ALL), ("\n", "\r\n", "\r"),
        ("utf-8", "utf-8-sig", "utf-16"), ([], [("Filename", "Label")], [("Bild", "Art")]), (1, -1),
    ):  # fmt: skip
        text = io.StringIO()
        writer = csv.writer(text, delimiter=mark, quoting=quoting, lineterminator=ending)
        writer.writerows(row[::flipped] for row in header + pairs)
        found = read(text.getvalue().encode(encoding))
        assert found == {label: [name] for name, label in pairs}, text.getvalue()


@pytest.mark.parametrize(
    "folders",
    [
        ("fruit/yellow/banana", "fruit/lime", "leek"),
        ("banana/Imgs", "lime/Imgs", "leek/Imgs"),
        ("banana/RGB/0", "lime/RGB/0", "leek/RGB/0"),
        ("all/all/banana/images", "all/all/lime", "all/all/leek"),
        ("train/banana", "train/lime", "train/leek"),
    ],
)
def test_classes_are_the_folders_that_hold_images_at_any_depth(heard, tmp_path, folders):
    place = dict(zip(("banana", "lime", "leek"), folders, strict=True))
    touch(tmp_path, "cover.png", "README", *(f"{place[label]}/{name}" for name, label in PAIRS))
    heard.clear()
    assert names(load_dataset(tmp_path)) == EXPECTED
    assert f"images in no class's folder: {tmp_path / 'cover.png'}." in "".join(heard.notes)
    assert f"files that are not images: {tmp_path / 'README'}." in "".join(heard.notes)


def test_a_class_may_have_the_name_of_a_split(tmp_path):
    touch(tmp_path, "train/Imgs/a.jpg", "bullet_train/Imgs/a.jpg", "test_tube/Imgs/a.jpg")
    assert list(load_dataset(tmp_path).classes) == ["bullet_train", "test_tube", "train"]


@pytest.mark.parametrize(
    ("how", "counts"),
    [
        ({"label_from": "folder"}, {"ripe": 2, "rotten": 1}),
        ({"label_from": "top"}, {"apple": 2, "pear": 1}),
        ({"label_from": "path"}, {"apple/ripe": 1, "apple/rotten": 1, "pear/ripe": 1}),
        ({"exclude": ["PEAR"]}, {"ripe": 1, "rotten": 1}),
        ({"include": ["*/ripe/*"]}, {"apple": 1, "pear": 1}),
        ({"label": "fruit"}, {"fruit": 3}),
    ],
)
def test_options_choose_among_the_readings_of_a_tree(tmp_path, how, counts):
    touch(tmp_path, "apple/ripe/a.jpg", "apple/rotten/b.jpg", "pear/ripe/c.jpg")
    found = load_dataset(tmp_path, None, Reader(**how))
    assert {name: len(paths) for name, paths in found.classes.items()} == counts


def test_files_can_be_excluded(heard, tmp_path):
    touch(tmp_path, "a/Imgs/0.jpg", "a/Imgs/0.png", "b/Imgs/0.jpg", "b/Imgs/0_mask.png")
    heard.clear()
    how = Reader(exclude=["*.png"])
    found = load_dataset(tmp_path, None, how)
    assert names(found) == {"a": ["0.jpg"], "b": ["0.jpg"]}
    assert not heard.warnings
    assert list(walk(tmp_path, how)) == found.paths
    with pytest.raises(InputError, match="that --include and --exclude keep"):
        load_dataset(tmp_path, None, Reader(include=["*.tif"]))


def test_an_archive_a_spreadsheet_and_a_photo_are_told_apart(tmp_path):
    for name, message in {"set.zip": "Unpack it", "set.xlsx": "Save it as CSV"}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("cat/a.jpg", "")
        with pytest.raises(InputError, match=message):
            load_dataset(tmp_path / name)
    touch(tmp_path, "a.jpg")
    with pytest.raises(InputError, match="--label CLASS"):
        load_dataset(tmp_path / "a.jpg")
    assert names(load_dataset(tmp_path / "a.jpg", None, Reader(label="x"))) == {"x": ["a.jpg"]}
