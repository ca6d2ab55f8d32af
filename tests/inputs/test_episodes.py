import json

import pytest

from onesdaug.errors import InputError
from onesdaug.inputs.episodes import load_episode
from tests.support.pictures import garment

GOOD = {"support": {"a": "x/1.png", "b": ["y"]}, "query": ["x/1.png"]}


@pytest.fixture
def load(tmp_path):
    for name in ("x/1.png", "y/2.JPG", "y/1.png", "y/.hidden.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        garment().save(tmp_path / name)
    (tmp_path / "y" / "notes.txt").write_text("not an image")
    (tmp_path / "bad.png").write_text("not an image")
    (tmp_path / "empty").mkdir()

    def from_content(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "episode.json").write_text(text, encoding=encoding)
        return load_episode(tmp_path / "episode.json")

    return from_content


def test_paths_folders_and_lists(load, tmp_path):
    episode = load(GOOD | {"query": ["x/1.png", {"image": "y/", "label": "b"}]})
    listed = [("x/1.png", "a"), ("y/1.png", "b"), ("y/2.JPG", "b")]
    assert episode.classes == ["a", "b"]
    assert [(e.name, e.label) for e in episode.support] == listed
    assert [(e.name, e.label) for e in episode.queries] == [("x/1.png", None), *listed[1:]]
    assert episode.queries[0].path == tmp_path / "x" / "1.png"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, tmp_path, encoding):
    content = {"support": {"1": "x\\1.png", "2": "y"}, "query": [{"image": "x\\1.png", "label": 1}]}
    (query,) = load(content, encoding).queries
    assert (query.path, query.label) == (tmp_path / "x" / "1.png", "1")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON.*line 1"),
        ("[]", "must hold one object"),
        ('{"support": {"a": "x", "a": "y"}, "query": ["x"]}', "'a' appears 2 times"),
        ({"support": GOOD["support"], "querry": []}, "did you mean 'query'"),
        (GOOD | {"version": 2}, "version"),
        (GOOD | {"query": []}, "query.*at least 1"),
        (GOOD | {"query": [3]}, "query.0: an image is a path"),
        (GOOD | {"query": [{"image": "x", "label": "c"}]}, "query.0 has the label 'c'"),
        (GOOD | {"query": ["x", "gone.png"]}, "query.1 names 'gone.png'"),
        (GOOD | {"query": ["bad.png"]}, "bad.png is not in an image format"),
        (GOOD | {"support": {"a": "x"}}, "at least two classes"),
        (GOOD | {"support": {"a": "x", "b": []}}, "support.b"),
        (GOOD | {"support": {"a": "x", "b": "empty"}}, "support.b .* no images"),
    ],
)
def test_a_fault_is_given_with_its_place(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize("typed", [r"x\1.png", r"x\new.png"])
def test_a_backslash_that_is_not_doubled_is_named(tmp_path, typed):
    (tmp_path / "e.json").write_text(f'{{"support": {{"1": "{typed}", "2": "y"}}, "query": "y"}}')
    with pytest.raises(InputError, match="double each backslash"):
        load_episode(tmp_path / "e.json")


def test_names_that_differ_only_in_case_or_spacing_are_one_class(load):
    support = {"Kiwi": "y", "Rh-": "x", " kiwi": "x", "Rh": "x"}
    episode = load({"support": support, "query": [["x", "KIWI"], ["x", "rh-"]]})
    assert episode.classes == ["Kiwi", "Rh-", "Rh"]
    assert [one.label for one in episode.support] == ["Kiwi", "Kiwi", "Rh-", "Kiwi", "Rh"]
    assert [one.label for one in episode.queries] == ["Kiwi", "Rh-"]
