"""No file is encoded twice, and the cache never changes an answer."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.classifier import feature_cache
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_file import image_id
from onesdaug.classifier.feature_cache import CacheKey
from onesdaug.inputs.images.decoding import load_image
from onesdaug.runtime.chain import Chain
from tests.support.commands import assert_same_scores, command, run
from tests.support.pictures import garment, photo


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that reaches the encoder."""
    sizes, submit = [], Chain.submit

    def counted(chain, batch, *arguments, **options):
        sizes.append(len(batch))
        return submit(chain, batch, *arguments, **options)

    monkeypatch.setattr(Chain, "submit", counted)
    return sizes


@pytest.fixture
def here(edge_bundle, support, copy_of, tmp_path, monkeypatch, user_cache):
    monkeypatch.setenv("ONESDAUG_BUNDLE", str(copy_of(edge_bundle).folder))
    monkeypatch.chdir(tmp_path)
    run("enroll", support, "--out", "c.zip").succeeded()
    return user_cache / feature_cache.FILE


def answers(*paths):
    return run("classify", "c.zip", *paths, "--json").json()["predictions"]


def test_three_commands_share_features_by_content(here, support, queries, encoded):
    first = answers(queries)
    assert sum(encoded) == 7
    moved = shutil.copytree(queries, "moved/coat")
    assert [one["scores"] for one in answers(moved, support)[:7]] == [
        one["scores"] for one in first
    ]
    run("eval", "moved", "--classes", "c.zip", "--report", "r.html").succeeded()
    run("enroll", "moved", "--out", "c.zip").succeeded()
    assert sum(encoded) == 7
    garment("dress", 20).save(f"{moved}/0.png")
    answers(moved)
    assert sum(encoded) == 8


def test_eval_and_classify_reuse_each_others_features(here, support, encoded):
    data = Path(shutil.copytree(support, "data"))
    photo((2000, 1500)).save(data / "coat/large.jpg")
    evaluate = ("eval", data, "--queries", 1, "--episodes", 50, "--json")
    expected = answers(data)
    reusing = run(*evaluate).json()
    assert (reusing["images"], reusing["computed"]) == (11, 0)
    here.unlink()
    assert run(*evaluate).json()["computed"] == 11
    encoded.clear()
    assert_same_scores(answers(data), expected)
    assert not encoded


def test_eval_still_finds_what_an_earlier_release_kept_for_it(here, support):
    evaluate = ("eval", support, "--queries", 1, "--episodes", 2, "--json")
    expected = run(*evaluate).json()
    with Chain(bundle := Bundle.open(Path("bundle"))) as chain:
        earlier = feature_cache.encoder_key(chain.run_info, bundle)
        key = feature_cache.originals_key(chain.run_info, bundle, 448)
    with closing(sqlite3.connect(here, isolation_level=None)) as database:
        changed = database.execute("UPDATE features SET maker = ? WHERE maker = ?", (earlier, key))
        assert changed.rowcount == 10
    assert run(*evaluate).json() == expected | {"computed": 0}


def test_features_are_private_and_stay_out_of_the_bundle(here, support, queries):
    answers(queries)
    run("eval", support, "--queries", 1, "--episodes", 2).succeeded()
    assert [path.stat().st_mode & 0o777 for path in (here.parent, here)] == [0o700, 0o600]
    assert {path.suffix for path in Path("bundle/cache").iterdir()} == {".checked"}


@pytest.mark.parametrize("is_writable", [True, False])
def test_the_features_in_an_earlier_bundle_are_moved_out(
    here, queries, encoded, is_writable, monkeypatch
):
    expected = answers(queries)
    old = Path(shutil.move(here, "bundle/cache"))
    (old.parent / "adapted").mkdir()
    (old.parent / "adapted/0.json").write_text("{}")
    encoded.clear()
    monkeypatch.setattr(feature_cache, "is_writable", lambda path: is_writable)
    outcome = run("classify", "c.zip", queries, "--json")
    assert (outcome.json()["predictions"], encoded) == (expected, [])
    assert (here.parent / "adapted/0.json").read_text() == "{}"
    assert [old.exists(), (old.parent / "adapted").exists()] == [not is_writable] * 2
    assert ("before you share the bundle" in outcome.err) != is_writable


@pytest.mark.parametrize("place", ["user", "bundle"])
@pytest.mark.parametrize("damage", ["text", "cut", "pages", "table"])
def test_a_damaged_cache_is_replaced(here, queries, encoded, place, damage):
    expected, data = answers(queries), here.read_bytes()
    damaged = {
        "text": b"not a database" * 100,
        "cut": data[:5000],
        "pages": data[:4096] + b"\xff" * (len(data) - 4096),
        "table": data.replace(b"checksum", b"checksun"),
    }
    here.unlink()
    (here if place == "user" else Path("bundle/cache", here.name)).write_bytes(damaged[damage])
    encoded.clear()
    assert answers(queries) == answers(queries) == expected
    assert sum(encoded) == 7
    assert not list(Path("bundle").rglob("*.sqlite"))


def test_a_full_cache_only_turns_off(here, queries, monkeypatch):
    def full(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")  # It cannot grow.
        return database

    expected, connect = answers(queries), sqlite3.connect
    here.unlink()
    monkeypatch.setattr(sqlite3, "connect", full)
    outcome = run("classify", "c.zip", queries, "--json")
    assert (outcome.json()["predictions"], "disk is full" in outcome.err) == (expected, True)


def test_two_processes_fill_one_cache(here, queries, encoded):
    here.unlink()
    given = command("classify", "c.zip", queries, "--format", "csv")
    both = [subprocess.Popen(given, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (process.communicate()[0] for process in both)
    assert first == second
    assert (first.count(b"\n"), len(answers(queries)), encoded) == (8, 7, [])


def test_the_oldest_features_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "MOST_BYTES", 200_000)
    with feature_cache.FeatureCache(tmp_path) as cache:
        for number in range(150):
            cache.put(CacheKey("encoder", bytes([number])), np.ones((1, 1000)))
            cache.write() if number % 5 == 4 else None
        assert [len(cache.get(CacheKey("encoder", bytes([n])))) for n in (0, 149)] == [0, 1]
    assert (tmp_path / feature_cache.FILE).stat().st_size < 240_000


def test_a_large_jpeg_keeps_its_id_and_is_its_own_nearest_example(here):
    photo((4000, 3000)).save("big.jpg")
    run("enroll", "big.jpg", "--label", "cat", "--out", "c.zip").succeeded()
    with Image.open("big.jpg") as stored:
        stored.draft(None, (2000, 1500))
        assert Enrolment.load(Path("c.zip")).listing()["cat"][0]["id"] == image_id(stored)
    assert load_image(Path("big.jpg"), jpeg_side=448).size == (1000, 750)
    here.unlink()
    assert answers("big.jpg")[0]["nearest"]["distance"] < 1e-6
