from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

from onesdaug.errors import InputError
from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes

EXPECTED = {"cat": ["a.jpg", "c.jpg"], "dög": ["b.jpg"]}
ROWS = "c.jpg,cat\nb.jpg,dög\na.jpg,cat\n"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names(dataset):
    return {label: [path.name for path in paths] for label, paths in dataset.classes.items()}


def test_a_folder_per_class_is_read_in_the_order_of_names(tmp_path):
    touch(tmp_path, "dög/b.jpg", "cat/c.jpg", "cat/a.jpg", "cat/._a.jpg", "cat/notes.txt", ".git/x")
    dataset = load_dataset(tmp_path)
    assert list(names(dataset).items()) == list(EXPECTED.items())
    assert dataset.labels.tolist() == [0, 0, 1]
    assert names(dataset.first(1)) == {"cat": ["a.jpg"], "dög": ["b.jpg"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.jpg"], "no subfolders"),
        (["images/a.jpg", "labels.csv"], "no subfolders of classes"),
        (["cat/a.jpg", "dog/notes.txt"], "dog has no images"),
        (["cat/a.jpg", "cat/more/b.jpg"], "more holds images.*--label-from"),
        (["x/cat/a.jpg", "x/dog/a.jpg", "y/cat/a.jpg"], "`folder` gives 2.*`path` gives 3"),
        (["train/a.jpg", "Val/b.jpg", "test/c.jpg"], r"splits \(Val, test, train\).*Choose one"),
        (["all/seg_train/cat/a.jpg", "all/seg_test/dog/b.jpg"], "all holds splits"),
        (["cat/train/a.jpg", "cat/test/a.jpg", "dog/train/b.jpg"], "cat holds splits"),
        (["train/cat/a.jpg", "train/dog/a.jpg", "unlabelled/a.jpg"], "holds splits"),
        (["train/cat/a.jpg", "test/dog/b.jpg"], "holds splits.*test"),
        (["images/a.jpg", "split/test.csv"], "holds splits.*test.csv"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, files, message):
    touch(tmp_path, *files)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "place", ["images/{}", "split/images/{}", "split/test/{1}/{0}", "split/{}"]
)
def test_a_csv_finds_its_images_in_the_usual_places(tmp_path, place):
    touch(tmp_path, "split/test.csv", *(place.format(*row.split(",")) for row in ROWS.split()))
    (tmp_path / "split/test.csv").write_bytes(f"filename,label\n{ROWS}".encode())
    assert names(load_dataset(tmp_path / "split/test.csv")) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        ROWS.replace("ö", "o\u0308").encode(),
        ("filename, label, concept_label\n" + ROWS.replace("\n", ",7,14,2\n")).encode(),
        ("Filename;Label\r\n\r\n" + ROWS.replace(",", ";").replace("\n", "\r\n")).encode(
            "utf-8-sig"
        ),
        ("filename\tlabel\n" + ROWS.replace(",", "\t")).encode("utf-16"),
        'label,filename\n"cat","c.jpg"\ndög,b.jpg\ncat,a.jpg'.encode(),
    ],
)
def test_a_csv_is_read_as_cub_and_spreadsheets_write_it(tmp_path, content):
    touch(tmp_path / "elsewhere", "a.jpg", "b.jpg", "c.jpg")
    (tmp_path / "set.csv").write_bytes(content)
    assert names(load_dataset(tmp_path / "set.csv", tmp_path / "elsewhere")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"filename,label\n", "lists no images"),
        (b"filename,label\na.jpg,cat\nz.jpg,cat", "line 3: 'z.jpg' is not in .*--images"),
        (b"filename,label\na.jpg,cat\na.jpg,dog", "on lines 2 and 3"),
        (b"filename,label\na.jpg", "no labelled images"),
        (b"filename,label\na.jpg,d\xf6g", "UTF-8"),
    ],
)
def test_a_fault_in_a_csv_is_given_its_line(tmp_path, content, message):
    touch(tmp_path, "a.jpg")
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "set.csv")


UNEVEN = Dataset(
    Path("set"), {name: [Path()] * n for name, n in zip("abcd", [9, 12, 9, 20], strict=True)}
)


def drawn(count, spares=0):
    return np.stack(list(islice(draw_episodes(UNEVEN, EpisodeShape(3, 1, 2), [5], spares), count)))


def test_oracle_views_are_of_the_class_and_never_of_the_episode():
    episodes = drawn(300, spares=2)
    assert np.array_equal(episodes[..., :1], drawn(300))
    for episode in episodes:
        assert len(np.unique(episode)) == 27
        assert len({tuple(np.unique(UNEVEN.labels[images])) for images in episode}) == 3
        assert (UNEVEN.labels[episode] == UNEVEN.labels[episode[:, :1, :1]]).all()


@pytest.mark.parametrize("role", [(0, 0), (2, 0), (1, 1)])
def test_classes_and_their_images_are_drawn_evenly(role):
    counts = np.bincount(drawn(2000, spares=1)[:, :, role[0], role[1]].ravel())
    assert chisquare(counts, 1500 / UNEVEN.counts[UNEVEN.labels]).pvalue > 0.01


def test_an_impossible_episode_is_refused_with_the_counts():
    with pytest.raises(InputError, match="needs 5 classes, and set has 4"):
        EpisodeShape().check(UNEVEN)
    EpisodeShape(4, 4, 5).check(UNEVEN)
    with pytest.raises(InputError, match=r"needs 10 images.*2 of the 4 .*a has 9, c has 9\."):
        EpisodeShape(2, 1, 4).check(UNEVEN, spares=1)
