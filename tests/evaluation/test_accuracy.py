"""`eval`'s figures, against plain loops over the same episodes."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from onesdaug.evaluation.accuracy import EvaluationPlan
from onesdaug.evaluation.features import classical_view
from onesdaug.evaluation.variants import plain
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.sampling import EpisodeShape, draw_episodes
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.pictures import features

SHAPE, EPISODES = EpisodeShape(3, 2, 2), 150
TRUTH = np.repeat(np.arange(3), 2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return load_dataset(write_garments(tmp_path_factory.mktemp("data"), 8))


@pytest.fixture(scope="module")
def evaluate(cpu_bundle, data, tmp_path_factory):
    given = ("--bundle", cpu_bundle.folder, "--cache", tmp_path_factory.mktemp("cache"))
    given += ("--way", 3, "--shot", 2, "--queries", 2, "--episodes", EPISODES, "--noise", 0.25)
    return lambda *options: run("eval", *options, data.origin, *given)


@pytest.fixture(scope="module")
def embed(cpu_bundle, data):
    images = [load_image(path) for path in data.paths]
    return lambda **settings: features(cpu_bundle, images, **{"noise": 0.25} | settings)


def episodes(data, spares=0):
    drawn = draw_episodes(data, SHAPE, [0], spares)
    return [next(drawn) for _ in range(EPISODES)]


def answers(episode, support_views, query_views, metric="sqeuclidean", weight=0.5):
    """`episode` is (way, images, 1 + views, width)."""

    def weights(views):
        return [weight] + [(1 - weight) / views] * views if views else [1]

    merged = np.average(episode[:, :2, : 1 + support_views], 2, weights(support_views))
    queries = np.concatenate(episode[:, 2:])
    distances = [cdist(queries[:, view], merged.mean(1), metric) for view in range(1 + query_views)]
    return np.average(distances, 0, weights(query_views)).argmin(1)


def assert_row(row, tables, **options):
    views = row["support_views"], row["query_views"]
    accuracy, without = (
        100 * np.array([np.mean(answers(table, *used, **options) == TRUTH) for table in tables])
        for used in (views, (0, 0))
    )
    for names, each in (
        (("accuracy", "ci95"), accuracy),
        (("gain", "gain_ci95"), accuracy - without),
    ):
        expected = [each.mean(), 1.96 * each.std() / EPISODES**0.5]
        assert [row[name] for name in names] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("metric", "scipys"), [("euclidean", "sqeuclidean"), ("cosine", "cosine")])
def test_the_grid_and_its_diagonal(evaluate, embed, data, metric, scipys):
    table = embed(views=2)
    rows = evaluate("--grid", "--metric", metric, "--json", "--views", 2, 1).json()["rows"]
    assert [(r["support_views"], r["query_views"]) for r in rows] == list(np.ndindex(3, 3))
    for row in rows:
        assert_row(row, [table[episode[..., 0]] for episode in episodes(data)], metric=scipys)
    assert evaluate("--metric", metric, "--json", "--views", 0, 1, 2).json()["rows"] == rows[::4]


def test_each_ablation_changes_what_its_name_says(evaluate, embed, data, cpu_bundle):
    rows = {row["name"]: row for row in evaluate("--ablations", "--json").json()["rows"]}
    full, side = embed(views=1), cpu_bundle.preprocessing.resize
    warped = [classical_view(load_image(path), side, 0, 0) for path in data.paths]
    tables = {
        "plain": full,
        "full method": full,
        "original's weight 0.3": full,
        "no image conditioning": embed(views=1, adapter_scale=0),
        "noise 0.2": embed(views=1, noise=0.2),
        "noise 1": embed(views=1, noise=1),
        "no shape tweak": embed(views=1, shape_tweak=False),
        "classical": np.hstack([full[:, :1], features(cpu_bundle, warped, views=0)]),
    }
    assert list(rows) == [*tables, "oracle"]
    for name, table in tables.items():
        weight = 0.3 if "0.3" in name else 0.5
        assert_row(rows[name], [table[e[..., 0]] for e in episodes(data)], weight=weight)
    assert_row(rows["oracle"], [full[episode, 0] for episode in episodes(data, 1)])
    assert rows["oracle"]["gain"] > 0


def test_the_split_is_the_papers_identity_on_pairs(evaluate, embed, data):
    table = embed(views=1)

    def decisions(view):
        chosen = [answers(table[e[..., 0], view, None], 0, 0) for e in episodes(data)]
        return 2 * np.eye(3)[chosen] - 1

    f, g, y = decisions(0), decisions(1), 2 * np.eye(3)[TRUTH] - 1
    risk, voted = (100 * np.mean((h - y) ** 2) / 4 for h in (f, (f + g) / 2))
    split = evaluate("--split-gain", "--json").json()["split"]
    assert split["plain_risk"] == pytest.approx(risk)
    assert split["risk_change"] == pytest.approx(voted - risk)
    assert split["accuracy_gap"] == pytest.approx(100 * (np.mean(f * y) - np.mean(g * y)) / 4)
    diversity = 100 * (np.mean(f * g, (1, 2)) - 1) / 8
    assert split["diversity"] == pytest.approx(diversity.mean())
    assert split["diversity_ci95"] == pytest.approx(1.96 * diversity.std() / EPISODES**0.5)


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--split-gain", "diversity"),
        ("--grid", "support views 3"),
        ("--ablations", "oracle"),
        ("--gate-curve", "queries augmented"),
    ],
)
def test_each_layout_has_a_table_and_a_plot(evaluate, tmp_path, option, phrase):
    shown = evaluate(option, "--plot", tmp_path / "plot.svg").succeeded()
    assert phrase in shown.out
    assert phrase in (tmp_path / "plot.svg").read_text()
    assert "no evidence for the paper's figures" in shown.err
    assert "| --- |" in evaluate(option, "--markdown").succeeded().out


def test_the_default_is_15000_queries_and_the_recipes_views(evaluate, cpu_bundle, data):
    variants = [plain(cpu_bundle.settings())]
    assert EvaluationPlan(data, EpisodeShape(5, 1, 5), variants).count == 600
    assert sum(map(len, EvaluationPlan(data, EpisodeShape(4, 1, 7), variants).chunks())) == 536
    assert [row["query_views"] for row in evaluate("--json").json()["rows"]] == [0, 2]


def test_memory_does_not_grow_with_the_episodes(cpu_bundle, data, tmp_path):
    def peak(episodes):
        options = ("--bundle", cpu_bundle.folder, "--cache", tmp_path, "--queries", 7, "--views", 0)
        tracemalloc.start()
        run("eval", data.origin, *options, "--episodes", episodes).succeeded()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(2)
    assert peak(4000) < 1.1 * peak(400)


def test_bad_requests_are_refused_before_any_work(evaluate, data, cpu_bundle):
    run("eval", data.origin, "--bundle", cpu_bundle.folder).failed(2, "needs 16", "coat has 8")
    evaluate("--per-class", 7, "--ablations").failed(2, "4 others as oracle views", "coat has 7")
    evaluate("--ablations", "--grid").failed(2, "one number of views")
    evaluate("--views", -1).failed(2, "views", "greater than or equal to 0")
    evaluate("--plot", "chart.bmp").failed(2, ".png, .svg or .pdf")


def test_the_gate_gives_views_to_the_queries_near_a_boundary(evaluate, embed, data):
    table, rows = embed(views=2), evaluate("--gate-curve", "--json").json()["rows"]
    margins, with_views, without = [], [], []
    for episode in (table[e[..., 0]] for e in episodes(data)):
        centres = np.average(episode[:, :2], 2, [2, 1, 1]).mean(1)
        for distances in cdist(np.concatenate(episode[:, 2:, 0]), centres, "sqeuclidean"):
            best, *others = distances.argsort()
            leads = (distances[others] - distances[best]) / cdist(centres, centres)[best, others]
            margins.append(leads.min() / 2 / pdist(centres).mean())
        with_views += list(answers(episode, 2, 2) == TRUTH)
        without += list(answers(episode, 2, 0) == TRUTH)
    for row in rows[1:-1]:
        chosen = np.array(margins) < float(row["name"].split()[1])
        assert row["augmented"] == pytest.approx(100 * chosen.mean())
        assert row["accuracy"] == pytest.approx(100 * np.where(chosen, with_views, without).mean())
    assert 0 == rows[1]["augmented"] < rows[5]["augmented"] < rows[-1]["augmented"] == 100
