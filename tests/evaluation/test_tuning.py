import json

import numpy as np
import pytest
from PIL import ImageChops
from scipy.spatial.distance import cosine

from onesdaug.evaluation import tuning
from onesdaug.evaluation.intervals import ImageTally
from onesdaug.inputs.datasets import Dataset, load_dataset
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import features


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """With moved copies, since on 16 images a class no gain could be told from chance."""
    folder = write_garments(tmp_path_factory.mktemp("data"), 16)
    for path in list(folder.rglob("*.png")):
        for n, shift in enumerate([(1, 0), (0, 1), (-1, 0), (0, -1)]):
            ImageChops.offset(load_image(path), *shift).save(path.with_stem(f"{path.stem}-{n}"))
    return folder


@pytest.fixture
def tune(cpu_bundle, copy_of, data, monkeypatch):
    """With a clock on which an original takes 1 ms, and each step of a view 10."""
    monkeypatch.setattr(tuning, "_SEARCH_EPISODES", 60)
    monkeypatch.setattr(tuning, "_CHECK_EPISODES", 200)
    folder = copy_of(cpu_bundle).folder

    def call(*options, clock=True):
        with monkeypatch.context() as patch:
            if clock:
                patch.setattr(
                    tuning._Judge, "_ms", lambda j, s: 10 * s.views * j._chain.steps(s) or 1
                )
            grid = ("--steps", 2, "--views", 1, "--guidance", 3)
            return run("tune", data, "--bundle", folder, *grid, *options)

    call.folder = folder
    return call


def test_the_best_within_the_budget_is_checked_saved_and_used(tune, episode):
    found = tune("--budget-ms", 9, "--noise", 0.5, 1, "--json").json()
    assert len(found["searched"]) == 1 + 2 * 3 * 6
    for one in found["searched"]:
        assert one["ms"] == pytest.approx(1 + 20 * one["augmented"] / 100)
    within = [one for one in found["searched"] if one["ms"] <= 9]
    assert 1 < len(within) < len(found["searched"])
    assert found["gain"] > found["gain_ci95"] > 0
    chosen = found["recommended"]["settings"]
    searched = next(one for one in within if one["settings"] == chosen)
    assert searched["accuracy"] == max(one["accuracy"] for one in within)
    assert found["best"]["accuracy"] != searched["accuracy"]
    assert found["gain"] == pytest.approx(found["best"]["accuracy"] - found["plain"]["accuracy"])
    assert found["default"]["ms"] == 21  # The recipe's 2 views of 20 steps were not asked for.
    assert found["default"]["settings"]["guidance"] == 3
    assert (tune.folder / "tuned.png").read_bytes().startswith(b"\x89PNG")

    infer = ("infer", episode, "--bundle", tune.folder, "--json")
    assert run(*infer).json()["settings"] == chosen
    assert run(*infer, "--gate", 0.5).json()["settings"] == chosen | {"gate": 0.5}
    assert run(*infer, "--no-tuned", "--views", 0).json()["settings"]["steps"] == 0
    path = tune.folder / "tuned.json"
    saved = json.loads(path.read_bytes())
    path.write_text(json.dumps(saved | {"models": "other"}))
    stale = run(*infer, "--views", 0)
    assert stale.json()["settings"]["steps"] == 0
    assert "tuned for other models" in stale.err
    path.write_text(json.dumps(saved | {"version": 5}))
    run(*infer).failed(2, "format version 5")
    path.write_text("{")
    run(*infer).failed(2, "tuned.json is not valid JSON")


def test_a_faster_mode_reports_how_far_its_features_drift(tune, cpu_bundle, data):
    plain, faster, *_ = tune("--budget-ms", 50, "--noise", 1, "--json").json()["searched"]
    search, _, _ = tuning.split(load_dataset(data), EpisodeShape(), 0)
    images = [load_image(path) for paths in search.classes.values() for path in paths[:2]]
    views = (features(cpu_bundle, images, views=1, steps=steps)[:, 1] for steps in (2, 0))
    assert faster["drift"] == pytest.approx(np.mean([*map(cosine, *views)]), rel=1e-3)
    assert plain["drift"] is None


def test_views_that_do_not_help_are_not_recommended(tune, episode):
    shown = tune("--budget-ms", 1000, "--noise", 0.1, clock=False).succeeded()
    assert "does not measurably help" in shown.out
    assert run("infer", episode, "--bundle", tune.folder, "--json").json()["settings"]["views"] == 0


def test_several_bundles_compete_and_bad_requests_are_refused(tune, cpu_bundle, tmp_path):
    options = ("--noise", 1, "--cache", tmp_path / "cache", "--no-save", "--json")
    found = tune("--budget-ms", 50, "--bundle", cpu_bundle.folder, *options).json()
    assert {one["bundle"] for one in found["searched"]} == {
        str(tune.folder),
        str(cpu_bundle.folder),
    }
    assert found["saved"] is None
    assert not (tune.folder / "tuned.json").exists()
    tune("--budget-ms", 0.5, *options).failed(2, "a query takes 1 ms")
    tune("--budget-ms", 5, "--noise", 2).failed(2, "noise")
    tune("--budget-ms", 5, "--per-class", 3).failed(2, "needs 4 images", "coat has 3")


def test_plain_bundles_are_compared_even_if_none_fits(edge_bundle, copy_of, data):
    line = ("tune", data, "--bundle", edge_bundle.folder, copy_of(edge_bundle).folder, "--no-save")
    slow = run(*line, "--budget-ms", 1e-6, "--json")
    assert (slow.status, "No settings fit" in slow.err) == (2, True)
    first, second = json.loads(slow.out)["encoders"]
    assert first["accuracy"] == second["accuracy"] > 20
    assert first["ms"] > 0
    assert first["size_mib"] >= edge_bundle.manifest.graphs["encode"].weights.size / 2**20
    shown = run(*line, "--budget-ms", 1000).succeeded().out
    assert f"{first['accuracy']:.2f}" in shown
    assert "No views were tried" in shown
    assert "does not measurably help" not in shown


def test_the_search_never_sees_the_held_out_images(data):
    search, held, shape = tuning.split(load_dataset(data).first(16), EpisodeShape(), 0)
    assert not set(search.paths) & set(held.paths)
    assert (search.counts.tolist(), held.counts.tolist(), shape.queries) == ([8] * 5, [8] * 5, 7)


def test_the_interval_over_images_is_as_wide_as_gains_vary_between_sets_of_images():
    dataset, means, widths = Dataset(None, dict.fromkeys("abc", [None] * 30)), [], []
    for seed in range(60):
        random, drawn = (
            np.random.default_rng(seed),
            draw_episodes(dataset, EpisodeShape(3, 1, 5), [seed]),
        )
        episodes = np.stack([next(drawn)[..., 0] for _ in range(300)])
        as_support, as_query = random.normal(size=(2, 90))
        luck = as_query[episodes[..., 1:]] + as_support[episodes[..., :1]].mean(1, keepdims=True)
        gains, tally = np.sign(luck).astype(int), ImageTally(90)
        tally.add(episodes, gains)
        means.append(100 * gains.mean())
        widths.append(tally.percent())
    assert np.mean(widths) == pytest.approx(1.96 * np.std(means), rel=0.25)
