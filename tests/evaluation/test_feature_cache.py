"""What `eval` computes again, and what it does not."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

from onesdaug.runtime.chain import Chain
from tests.support.checkpoints import feat_model
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import garment


@pytest.fixture
def evaluate(cpu_bundle, tmp_path):
    data = write_garments(tmp_path / "data", 2)
    given = ("--queries", 1, "--episodes", 20, "--noise", 0.1, "--json", "--batch-size", 2)
    given += ("--bundle", cpu_bundle.folder, "--cache", tmp_path / "cache")
    return lambda *options: run("eval", data, *given, *options)


def vectors(folder):
    with closing(sqlite3.connect(folder / "features.sqlite")) as database:
        return database.execute("SELECT * FROM features ORDER BY maker, image, view").fetchall()


def test_each_vector_is_computed_once_and_again_if_what_shaped_it_changes(evaluate, half_bundle):
    changes = [
        ((), 20),
        (("--metric", "cosine", "--original-weight", 0.2, "--way", 4, "--batch-size", 5), 0),
        (("--views", 3), 20),
        (("--views-from", "oracle", "--views", 0), 0),
        (("--views-from", "classical"), 10),
        (("--views-from", "classical", "--noise", 1), 0),
        (("--views-from", "classical", "--seed", 1), 10),
        (("--seed", 1), 10),
        (("--noise", 0.3), 10),
        (("--noise-map", "strength"), 10),
        (("--schedule-steps", 10), 10),
        (("--guidance", 2), 10),
        (("--adapter-scale", 0.5), 10),
        (("--no-shape-tweak",), 10),
        (("--backend", "torch"), 20),
        (("--bundle", half_bundle.folder, "--backend", "cpu"), 20),
    ]
    for options, count in changes:
        views = () if "--views" in options else ("--views", 1)
        assert evaluate(*options, *views).json()["computed"] == count, options


def test_an_image_is_known_by_its_content(evaluate, tmp_path):
    digest = evaluate().json()["data_digest"]
    assert evaluate("--seed", 1, "--views", 0).json()["data_digest"] == digest
    coats = tmp_path / "data" / "coat"
    (coats / "00.png").rename(coats / "renamed.png")
    garment("coat", 5).save(coats / "01.png")
    changed = evaluate().json()
    assert changed["computed"] == 3
    assert changed["data_digest"] != digest
    shutil.copy(coats / "01.png", coats / "renamed.png")
    assert "1 images are copies" in evaluate().succeeded().err
    (coats / "01.png").write_text("no image")
    evaluate().failed(2, "01.png is not in an image format")


@pytest.mark.parametrize("origin", ["generator", "classical"])
def test_more_views_are_those_of_a_fresh_run(evaluate, tmp_path, origin):
    options = ("--views-from", origin, "--batch-size", 1, "--views")
    evaluate(*options, 1).succeeded()
    assert evaluate(*options, 3).json()["computed"] == 20
    evaluate(*options, 3, "--cache", tmp_path / "fresh").succeeded()
    assert vectors(tmp_path / "cache") == vectors(tmp_path / "fresh")


def test_an_interrupted_run_resumes(evaluate, tmp_path, monkeypatch):
    embed = Chain.embed

    def interrupted(chain, images, settings, **options):
        for done, embedding in enumerate(embed(chain, images, settings, **options)):
            if settings.views and done == 4:
                raise KeyboardInterrupt
            yield embedding

    with monkeypatch.context() as patch:
        patch.setattr(Chain, "embed", interrupted)
        assert evaluate().status == 130
    resumed, fresh = evaluate().json(), evaluate("--cache", tmp_path / "fresh").json()
    assert (resumed["computed"], fresh["computed"]) == (12, 30)
    assert resumed["rows"] == fresh["rows"]


def test_damage_is_mended_or_explained(evaluate, tmp_path):
    before, path = evaluate().json(), tmp_path / "cache" / "features.sqlite"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("UPDATE features SET vector = zeroblob(length(vector)) WHERE rowid = 1")
        assert evaluate().json() == before | {"computed": 1}
        database.execute("PRAGMA user_version = 2")
    evaluate().failed(2, "format version 2")
    path.write_text("not a database, and long enough to tell")
    assert evaluate().json() == before
    assert evaluate().json() == before | {"computed": 0}
    evaluate("--cache", path).failed(2, "another --cache")


def test_a_bundle_with_no_generator_has_the_rows_that_need_none(evaluate, tmp_path, user_cache):
    torch.save(feat_model("convnet"), tmp_path / "feat.pth")
    bundle = ("--bundle", tmp_path / "bundle")
    options = ("--target", "cpu", "--generator", "none", "--encoder", tmp_path / "feat.pth")
    run("export", *options, *bundle).succeeded()
    evaluate(*bundle, "--views", 1).failed(2, "no generator", "--views-from")
    found = run(
        "eval",
        write_garments(tmp_path / "more", 4),
        *bundle,
        "--queries",
        1,
        "--episodes",
        9,
        "--ablations",
        "--json",
    ).json()
    assert found["head"] == "feat"
    assert [row["name"] for row in found["rows"]] == ["plain", "classical", "oracle"]
    assert len(vectors(user_cache)) >= found["images"]
