"""How often a file is read, and what becomes of one that is bad or gone."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from onesdaug.classifier import images, open_classifier
from onesdaug.errors import InputError
from onesdaug.inputs.folders.listing import images_under
from onesdaug.inputs.images import decoding
from onesdaug.inputs.reader import Reader
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from tests.support.commands import run


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], decoding._loaded
    monkeypatch.setattr(decoding, "_loaded", lambda f, *a: names.append(a[0]) or decode(f, *a))
    return names


@pytest.fixture
def classifier(cpu_bundle, enrolled):
    with SharedChain(cpu_bundle.folder, DeviceOptions(batch_size=2)) as chain:
        yield lambda **reading: open_classifier(
            chain, enrolled, {"views": 0}, reader=Reader(**reading)
        )


def test_a_file_is_read_from_the_disk_once(cpu_bundle, enrolled, queries, monkeypatch):
    opened, open_file = Counter(), Path.open
    monkeypatch.setattr(
        Path, "open", lambda p, *a, **k: opened.update([p]) or open_file(p, *a, **k)
    )
    run("classify", enrolled, queries, "--bundle", cpu_bundle.folder, "--views", 0).succeeded()
    assert [opened[path] for path in queries.iterdir()] == [1] * 7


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


@pytest.mark.parametrize(("room", "read_twice"), [(10**6, 0), (1, 6), (0, 7)])
def test_what_does_not_fit_is_read_again_in_order(
    classifier, queries, decoded, monkeypatch, room, read_twice
):
    monkeypatch.setattr(images, "SPOOL_BYTES", room)
    paths = sorted(queries.iterdir())
    stream = classifier(checks_first=True).read(paths)
    assert stream.total == len(decoded) == 7
    assert [Path(image.path) for image in stream] == paths
    assert len(decoded) == 7 + read_twice


def test_the_first_bad_file_is_named_with_the_remedy(classifier, queries, tmp_path):
    paths = [*sorted(queries.iterdir()), *(tmp_path / f"{n}.png" for n in range(20))]
    strict = classifier(checks_first=True, remedy="Skip it.")
    for read in (strict.read, strict.reader.check):
        with pytest.raises(InputError, match=r"\b0\.png: No such file.* Skip it\.$"):
            read(paths)


def test_a_batch_is_answered_before_a_bad_file_in_the_next_is_named(classifier, queries):
    results = classifier().classify([queries / f"{name}.png" for name in (0, 1, "missing")])
    assert [Path(next(results).image).name for _ in range(2)] == ["0.png", "1.png"]
    with pytest.raises(InputError, match=r"missing\.png"):
        next(results)


@pytest.mark.parametrize("room", [0, 1, 10_000])
@pytest.mark.parametrize("gone", ["0.png", "3.png", "6.png"])
def test_each_photo_is_read_once_though_another_is_deleted(
    classifier, queries, tmp_path, monkeypatch, room, gone
):
    monkeypatch.setattr(images, "SPOOL_BYTES", room)
    folder = shutil.copytree(queries, tmp_path / "photos")
    stream = classifier(checks_first=True).read(images_under([folder, folder]))
    (folder / gone).unlink()
    names = [Path(image.path).name for image in stream]
    others = [f"{n}.png" for n in range(7) if f"{n}.png" != gone]
    assert [name for name in names if name != gone] == others * 2


def test_a_photo_that_is_deleted_once_it_is_listed_is_passed_over(
    classifier, queries, tmp_path, heard
):
    def listing():
        for path in images_under([folder]):
            if path.name == "3.png":
                path.unlink()
            yield path

    folder = shutil.copytree(queries, tmp_path / "photos")
    assert len(list(classifier(checks_first=True).read(listing()))) == 6
    assert heard.warnings == [f"{folder / '3.png'} has been deleted, so it gets no answer."]
