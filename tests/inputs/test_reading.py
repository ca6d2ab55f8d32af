import shutil

import pytest

from onesdaug.errors import InputError
from onesdaug.inputs import decoding, read_ahead
from onesdaug.inputs.folders import images_under
from onesdaug.inputs.reader import Reader
from tests.support.commands import run


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda f, *a: names.append(a[0]) or decode(f, *a))
    return names


def test_each_command_decodes_an_image_once(
    cpu_bundle, support, queries, episode, tmp_path, decoded, copy_of
):
    file, options = tmp_path / "classes.zip", ("--bundle", copy_of(cpu_bundle).folder, "--views", 0)
    commands = {
        10: ("enroll", support, "--out", file),
        7: ("classify", file, queries),
        35: ("infer", episode),
    }
    for count, command in commands.items():
        decoded.clear()
        run(*command, *options).succeeded()
        assert len(decoded) == len(set(decoded)) == count


@pytest.mark.parametrize(("room", "read_twice"), [(10**6, 0), (2500, 17), (0, 20)])
def test_what_does_not_fit_is_read_again_in_order(monkeypatch, room, read_twice):
    monkeypatch.setattr(read_ahead, "KEPT_BYTES", room)
    calls = []

    def read(number):
        calls.append(number)
        return bytes([number]) * 1000

    count, results = read_ahead.read_ahead(range(20), read)
    assert count == len(calls) == 20
    assert [result[0] for result in results] == list(range(20))
    assert len(calls) == 20 + read_twice


def test_the_first_bad_file_is_named_with_the_remedy(queries, tmp_path):
    paths = [*sorted(queries.iterdir()), *(tmp_path / f"{n}.png" for n in range(20))]
    with pytest.raises(InputError, match=r"\b0\.png: No such file.* Skip it\.$"):
        Reader(checks_first=True, remedy="Skip it.").stream(
            paths, lambda one: Reader().load(one.image)
        )


@pytest.mark.parametrize("room", [0, 1, 10_000])
@pytest.mark.parametrize("gone", ["0.png", "3.png", "6.png"])
def test_each_photo_is_read_once_though_another_is_deleted(
    queries, tmp_path, monkeypatch, room, gone
):
    monkeypatch.setattr(read_ahead, "KEPT_BYTES", room)
    folder, reader = shutil.copytree(queries, tmp_path / "photos"), Reader(checks_first=True)
    stream = reader.stream(
        images_under([folder, folder]), lambda one: (one.image.name, reader.load(one.image))
    )
    (folder / gone).unlink()
    others = [f"{n}.png" for n in range(7) if f"{n}.png" != gone]
    assert [name for name, _ in stream if name != gone] == others * 2


def test_a_photo_that_is_deleted_once_it_is_listed_is_passed_over(queries, tmp_path, heard):
    folder, reader = shutil.copytree(queries, tmp_path / "photos"), Reader(checks_first=True)

    def load(one):
        if one.image.name == "3.png":
            one.image.unlink()
        return reader.load(one.image)

    assert len(list(reader.stream(images_under([folder]), load))) == 6
    assert heard.warnings == [f"{folder / '3.png'} has been deleted, so it gets no answer."]
