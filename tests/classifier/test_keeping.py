"""A change to an enrolment loses nothing else, and what is copied to a device names no path."""

import logging
import zipfile

import numpy as np
import pytest
from PIL import Image

from onesdaug import Classifier, InputError, load_bundle
from onesdaug.bundle import Bundle
from onesdaug.bundle.tuned import TunedSettings, models_key, save_tuned
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.files import DATA
from onesdaug.portable import located, portable
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import garment


@pytest.fixture
def onesdaug(cpu_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_garments(tmp_path / "photos", 2)
    return lambda line: run(*line.split(), "--bundle", cpu_bundle.folder)


def test_replacing_the_examples_keeps_the_settings(onesdaug, tmp_path):
    given = "--threshold 0.4 --bit-depth 12 --head lda --views 0 --unlabelled photos"
    onesdaug(f"enroll photos --out c.zip {given}").succeeded()
    before = Enrolment.load(tmp_path / "c.zip").header
    onesdaug("enroll photos --out c.zip --replace --per-class 1").succeeded()
    after = Enrolment.load(tmp_path / "c.zip").header
    assert (after.threshold, after.bit_depth, after.settings) == (0.4, 12, before.settings)
    assert (len(after.examples), after.unlabelled) == (5, 10)
    changed = onesdaug("enroll photos --out c.zip --replace --head ridge --json").json()
    assert (changed["settings"]["head"], changed["threshold"]) == ("ridge", 0.4)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ("--describe coat=cape", "leave --replace out"),
        ("--descriptions words.csv", "leave --replace out"),
        ("--unlabelled photos --describe hat", "leave --replace out"),
        ("photos/coat/00.png --label coat", "--remove CLASS"),
        ("photos/coat --label coat", "--remove CLASS"),
    ],
)
def test_replace_erases_no_example_that_gets_none_in_its_place(onesdaug, tmp_path, given, remedy):
    (tmp_path / "words.csv").write_text("class,description\ncoat,a cape")
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    before = (tmp_path / "c.zip").read_bytes()
    onesdaug(f"enroll --out c.zip --replace {given}").failed(2, remedy)
    assert (tmp_path / "c.zip").read_bytes() == before


def test_replace_keeps_a_class_that_has_only_words_and_names_those_that_go(
    edge_bundle, support, tmp_path
):
    enroll = ("enroll", support, "--out", tmp_path / "c.zip", "--bundle", edge_bundle.folder)
    run(*enroll, "--describe", "hat=a cap", "--describe", "coat=a cape").succeeded()
    outcome = run(*enroll, "--replace", "--exclude", "s*", "--remove", "shirt", "--json")
    assert list(outcome.json()["classes"]) == ["ankle-boot", "coat", "dress", "hat"]
    assert outcome.json()["descriptions"] == {"hat": "a cap", "coat": "a cape"}
    assert "does not have: sneaker." in outcome.err


def test_python_does_not_save_over_what_was_added_since_it_loaded(onesdaug, cpu_bundle, tmp_path):
    garment("coat", 5).save("hat.png")
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    with load_bundle(cpu_bundle.folder) as bundle:
        classifier = Classifier.load("c.zip", bundle).partial_fit([garment("coat", 6)], ["cape"])
        classifier.save("c.zip")
        classifier.remove("cape").remove("coat").save("c.zip")
        onesdaug("enroll hat.png --label hat --out c.zip").succeeded()
        with pytest.raises(InputError, match=r"would lose 1 of its examples, such as hat/hat\.png"):
            classifier.save("c.zip")
    counts = Enrolment.load(tmp_path / "c.zip").counts
    assert counts == {"ankle-boot": 2, "dress": 2, "hat": 1, "shirt": 2, "sneaker": 2}


def test_a_name_that_fits_several_examples_removes_none(onesdaug, tmp_path):
    garment("coat", 5).save(tmp_path / "00.png")
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    coats = onesdaug("enroll 00.png --label coat --out c.zip --json").json()["classes"]["coat"]
    ids = [one["id"] for one in coats if one["name"] == "00.png"]
    onesdaug("enroll --out c.zip --remove-example coat/00.png").failed(2, "none was removed", *ids)
    rest = onesdaug(f"enroll --out c.zip --remove-example coat/{ids[0]} --json").json()
    assert len(rest["classes"]["coat"]) == 2


def test_a_relabelled_photo_moves(onesdaug):
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    moved = onesdaug("enroll photos/coat/00.png --label shirt --out c.zip --json")
    assert "such as coat/00.png to shirt" in moved.err
    assert [len(moved.json()["classes"][name]) for name in ("coat", "shirt")] == [1, 3]


def test_nothing_that_goes_to_a_device_holds_an_absolute_path(edge_bundle, cpu_bundle, tmp_path):
    photos, file = write_garments(tmp_path / "photos", 1), tmp_path / "c.zip"
    run("enroll", photos, "--out", file, "--bundle", edge_bundle.folder).succeeded()
    with zipfile.ZipFile(file) as archive:
        stored = [archive.read("enrolment.json")]
    for bundle in (edge_bundle, cpu_bundle):
        stored += [path.read_bytes() for path in bundle.folder.rglob("*") if path.is_file()]
    for secret in (str(tmp_path.parent), str(DATA), '":"/', '": "/'):
        assert not any(secret.encode() in data for data in stored[: 1 if '"' in secret else None])
    assert Enrolment.load(file).header.folders["coat"] == [str(photos / "coat")]
    assert Bundle.open(cpu_bundle.folder).manifest.recipe.encoder.model == str(
        DATA / "pocket/encoder"
    )


def test_a_path_in_the_home_folder_does_not_name_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    path, folder = str(tmp_path / "alice/models/x"), tmp_path / "srv/bundle"
    assert portable(path, folder) == "~/models/x"
    assert located("~/models/x", folder) == path


def test_python_says_that_it_uses_tuned_settings(cpu_bundle, copy_of, caplog):
    bundle = copy_of(cpu_bundle)
    about = {"dataset": str(bundle.folder / "photos"), "device": "any", "budget_ms": 1}
    settings = bundle.settings(views=0)
    save_tuned(bundle, TunedSettings(models=models_key(bundle), settings=settings, **about))
    with load_bundle(bundle.folder) as loaded, caplog.at_level(logging.WARNING):
        Classifier(loaded).fit([garment("coat"), garment("dress")], [0, 1])
    assert "tuned on photos" in caplog.text


def test_pack_removes_what_a_killed_pack_left(onesdaug, tmp_path):
    (left := tmp_path / ".m.onnx.0123abcd.partial").touch()
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    onesdaug("pack c.zip --out m.onnx").succeeded()
    assert not left.exists()


def test_the_whole_of_a_wide_photo_is_seen(cpu_bundle):
    plain = np.zeros((32, 96, 3), np.uint8)
    marked = plain.copy()
    marked[:, :16] = 255
    with load_bundle(cpu_bundle.folder) as loaded:
        first, second = Classifier(loaded, views=0).transform([plain, marked])
    assert np.abs(first - second).max() > 0.01
    assert cpu_bundle.manifest.recipe.view_fit == "squash"


def test_unlabelled_images_need_an_enrolment_and_a_test_may_skip_a_bad_file(onesdaug, tmp_path):
    onesdaug("enroll --out c.zip --unlabelled photos").failed(2, "Give the labelled examples too")
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    (tmp_path / "photos/coat/bad.png").write_bytes(b"no picture")
    onesdaug("eval photos --classes c.zip").failed(2, "bad.png", "--skip-unreadable")
    found = onesdaug("eval photos --classes c.zip --skip-unreadable --json").json()
    assert (found["images"], "bad.png" in found["warnings"][-1]) == (10, True)
    onesdaug("eval photos --skip-unreadable").failed(2, "Add --classes")


def test_deep_queries_of_8_bit_examples_are_refused_until_their_depth_is_given(onesdaug, tmp_path):
    Image.fromarray(np.asarray(garment().convert("L")).astype(np.uint16) << 2).save("deep.png")
    onesdaug("enroll photos --out c.zip --views 0").succeeded()
    onesdaug("classify c.zip deep.png").failed(2, "--bit-depth")
    found = onesdaug("classify c.zip deep.png --bit-depth 10 --json").json()["predictions"][0]
    assert found["nearest"]["distance"] == pytest.approx(0, abs=1e-5)
