"""What heads, confidence and novelty make of light views, of two names, and of a single class."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from onesdaug.bundle.recipe import load_recipe
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.evidence.names import name_prior
from onesdaug.fewshot.examples import Examples, NamedExamples
from onesdaug.fewshot.heads import make_head
from onesdaug.fewshot.heads.ridge import RidgeHead
from onesdaug.fewshot.predictor import Predictor
from onesdaug.fewshot.vectors import ranks_in_class, unit

WIDTH, SETTINGS = 400, load_recipe("edge").defaults
RANDOM = np.random.default_rng(0)
COMMON, NIGHT, *CLASSES = unit(RANDOM.normal(size=(5, WIDTH)))
REFERENCES = unit(COMMON + unit(RANDOM.normal(size=(10, WIDTH))))


def images(label, count, seed, spread=0.3):
    noise = unit(np.random.default_rng([seed, label]).normal(size=(count, WIDTH)))
    return unit(COMMON + CLASSES[label] + spread * noise)


def at_night(vectors, strength=1.0):
    """The dark takes a class's own features away, and makes everything look like class 1."""
    return unit(0.4 * vectors + strength * (NIGHT + 0.5 * CLASSES[1]))


def views_of(vectors, labels, is_fixed=False):
    owners = np.flatnonzero(ranks_in_class(labels) < 2)
    lit = [vectors[owners], *(at_night(vectors[owners], one) for one in (0.3, 0.7, 1))]
    return LightViews(("a", "b", "c"), owners, np.stack(lit, 1), is_fixed)


def predictor(vectors, labels, **more):
    files = list(map(str, range(len(labels))))
    examples = NamedExamples(
        vectors[:, None], list(map(str, labels)), files, references=REFERENCES, **more
    )
    return Predictor(make_head(SETTINGS), SETTINGS, examples)


def results(fitted, vectors):
    return list(fitted.results(list(vectors[:, None])))


def by_scikit_learn(vectors, labels, views, names, penalty, left_out=None):
    """Each view is a row that holds its change, and whose target undoes that of the names."""
    kept = np.arange(len(labels)) != left_out
    own = views.features[views.owners != left_out]
    targets = np.eye(3)[labels] - name_prior(vectors, names)
    changes = (own[:, 1:] - own[:, :1]).reshape(-1, WIDTH)
    undone = (name_prior(own[:, :1], names) - name_prior(own[:, 1:], names)).reshape(-1, 3)
    centre, mean = vectors[kept].mean(0), targets[kept].mean(0)
    fitted = Ridge(penalty * vectors.var(0).sum(), fit_intercept=False).fit(
        np.vstack([vectors[kept] - centre, changes]),
        np.vstack([targets[kept] - mean, undone]),
        np.repeat([1, 0.55 / 4], [kept.sum(), len(changes)]),
    )
    return lambda queries: fitted.predict(queries - centre) + mean + name_prior(queries, names)


def test_ridge_agrees_with_scikit_learn_and_holds_an_example_out_with_its_views():
    labels, vectors = np.arange(3).repeat(4), np.vstack([images(n, 4, 1, 1) for n in range(3)])
    names, views = unit(0.1 * np.array(CLASSES) + REFERENCES[:3]), views_of(vectors, labels)
    head = RidgeHead(penalty=0.3, names=names, name_weight=1, light_views=views)
    fitted, queries = head.fit_merged(vectors, labels), at_night(images(0, 5, 2))
    expected = by_scikit_learn(vectors, labels, views, names, 0.3)(queries)
    assert fitted.scores(queries) * fitted.examples_margin == pytest.approx(expected, abs=1e-8)
    for row, scores in enumerate(fitted.left_out.scores * fitted.examples_margin):
        without = by_scikit_learn(vectors, labels, views, names, 0.3, row)
        assert scores == pytest.approx(without(vectors[row : row + 1])[0], abs=1e-8)
    fold = head.among(np.arange(12) != 0).light_views
    assert fold.owners.tolist() == [0, 3, 4, 7, 8]
    assert np.array_equal(fold.features, views.features[1:])


def test_a_known_scene_at_night_is_known_and_right_but_less_sure_and_a_blank_is_unknown():
    labels, vectors = np.arange(2), np.vstack([images(n, 1, 1) for n in range(2)])
    plain, lit = (
        predictor(vectors, labels, light_views=v) for v in (None, views_of(vectors, labels))
    )
    day = images(0, 20, 2)
    assert {one.best_label for one in results(plain, at_night(day, 0.7))} == {"1"}
    by_day, by_night = results(lit, day), results(lit, at_night(day, 0.7))
    assert {one.label for one in by_day + by_night} == {"0"}
    assert max(one.confidence for one in by_night) < 0.9 < min(one.confidence for one in by_day)
    assert all(one.unknown for one in results(lit, np.vstack([REFERENCES[:8], -day])))


def test_a_fixed_camera_that_faces_a_similar_scene_is_unknown():
    vectors = unit(COMMON + CLASSES[0] + 0.3 * np.array(CLASSES[1:]))
    labels, elsewhere = np.arange(2), images(0, 20, 2, 1.55)
    free, fixed = (
        predictor(vectors, labels, light_views=views_of(vectors, labels, one))
        for one in (False, True)
    )
    assert not any(one.unknown for one in results(free, elsewhere))
    assert all(one.unknown for one in results(fixed, elsewhere))
    assert not any(one.unknown for one in results(fixed, images(0, 20, 2)))


def test_two_names_count_from_one_example_each_unless_they_are_meaningless_or_swapped():
    vectors = np.vstack([images(n, 1, 1) for n in range(2)])
    words = unit(np.random.default_rng(7).normal(size=(2, WIDTH)))
    meaningful = unit(words + 0.4 * np.array(CLASSES[:2]))
    weights = [
        predictor(vectors, [0, 1], names=dict(zip("01", names, strict=True))).fit.choice.name_weight
        for names in (meaningful, meaningful[::-1], words, words[::-1])
    ]
    assert weights == pytest.approx([1, 0, 0, 0], abs=0.1)


def test_no_score_is_high_while_a_class_has_only_words():
    names = dict(zip("01", unit(np.array(CLASSES[:2])), strict=True))
    fitted = predictor(images(0, 5, 1), [0] * 5, names=names, classes=["0", "1"])
    good, bad = results(fitted, np.vstack([images(0, 1, 2), images(1, 1, 2)]))
    assert (good.label, good.confidence) == ("0", pytest.approx(0.85))
    assert (bad.label, bad.nearest_label) == ("1", None)


def test_what_stands_beside_an_answer_explains_it():
    stray = images(0, 1, 3, 1)
    vectors = np.vstack([images(0, 8, 1, 1), images(1, 8, 1, 1), stray])
    fitted = predictor(vectors, [0] * 8 + [1] * 9)
    near_stray, unknown = results(fitted, np.vstack([unit(stray + images(0, 1, 4)), REFERENCES[0]]))
    assert (unit(stray + images(0, 1, 4)) @ vectors.T).argmax() == 16
    assert (near_stray.label, near_stray.nearest_label) == ("0", "0")
    assert (unknown.label, unknown.confidence) == ("unknown", 0)
    assert sum(unknown.scores.values()) == pytest.approx(1)


@pytest.mark.parametrize("other", [1, 2, None])
def test_only_true_copies_merge_whatever_the_other_classes_are(other):
    alike = images(0, 30, 1, 0.25)
    vectors = np.vstack([alike, unit(alike[:4] + 0.001), *([images(other, 3, 1)] if other else [])])
    labels = (np.arange(len(vectors)) >= 34).astype(int)
    examples = Examples(vectors[:, None], labels, references=REFERENCES)
    assert np.sum(examples.distinct.labels == 0) == 30
    assert np.sum(examples.independent.labels == 0) < 5


@pytest.mark.parametrize(("accept", "stated"), [(None, 12 / 13), (0.8, 0.8), (0.5, 0.5)])
def test_one_class_passes_about_the_stated_share(accept, stated):
    passed = []
    for seed in range(60):
        random = np.random.default_rng(seed)
        good = unit(CLASSES[0] + 0.05 * random.normal(size=(62, 40)) @ np.eye(40, WIDTH))
        fitted = predictor(good[:12], ["good"] * 12, accept=accept)
        passed += [not one for one in fitted.answers(good[12:, None], "auto").unknown]
    assert fitted.fit.accept == pytest.approx(stated)
    assert np.mean(passed) == pytest.approx(stated, abs=0.08)
    example, defect = results(fitted, np.vstack([good[0], unit(good[0] + 0.5 * NIGHT)]))
    assert (example.label, defect.label) == ("good", "unknown")
    assert 0.5 < example.confidence <= 1
