"""Ridge, LDA and the auto head, against scikit-learn."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

from onesdaug.fewshot.confidence import fit_scale
from onesdaug.fewshot.heads.auto import AutoHead
from onesdaug.fewshot.heads.lda import LdaHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.fewshot.heads.ridge import RidgeHead


def clusters(counts, width, noise=1.0, seed=0):
    random, labels = np.random.default_rng(seed), np.arange(len(counts)).repeat(counts)
    centres = random.normal(size=(len(counts), width))
    vectors = centres[labels] + noise * random.normal(size=(len(labels), width))
    return normalize(vectors), labels, normalize(centres)


def assert_proportional(found, expected):
    found, expected = (one - one.mean(-1, keepdims=True) for one in (found, expected))
    assert found / np.linalg.norm(found) == pytest.approx(expected / np.linalg.norm(expected))


@pytest.mark.parametrize("width", [6, 20, 80])
@pytest.mark.parametrize("weight", [0, 0.7])
def test_ridge_and_its_leave_one_out_are_scikit_learns(width, weight):
    vectors, labels, names = clusters([2, 3, 5, 7], width)
    queries, weights = clusters([9], width, seed=1)[0], compute_sample_weight("balanced", labels)
    spread = np.average((vectors - np.average(vectors, 0, weights)) ** 2, 0, weights).sum()

    def oracle(kept, asked):
        prior, asked_prior = (weight * softmax(40 * x @ names.T, 1) for x in (vectors, asked))
        targets = (np.eye(4)[labels] - prior)[kept]
        return (
            Ridge(0.3 * spread).fit(vectors[kept], targets, weights[kept]).predict(asked)
            + asked_prior
        )

    fitted = RidgeHead(penalty=0.3, names=names, name_weight=weight).fit_merged(vectors, labels)
    everyone = np.arange(len(labels))
    assert_proportional(fitted.scores(queries), oracle(everyone, queries))
    left_out = [oracle(everyone != row, vectors[[row]])[0] for row in everyone]
    assert_proportional(fitted.left_out.scores, np.array(left_out))


@pytest.mark.parametrize("width", [6, 80])
def test_lda_is_scikit_learns_and_leaves_one_out_as_a_refit_would(width):
    (vectors, labels, _), queries = clusters([4] * 5, width), clusters([9], width, seed=1)[0]
    fitted = LdaHead(shrinkage=0.3).fit_merged(vectors, labels)
    oracle = LinearDiscriminantAnalysis("lsqr", 0.3).fit(vectors, labels)
    assert_proportional(fitted.scores(queries), oracle.decision_function(queries))

    def scatter(rows):
        means = np.array([vectors[rows & (labels == c)].mean(0) for c in range(5)])
        residuals = vectors[rows] - means[labels[rows]]
        return means, residuals.T @ residuals

    sphere, expected = np.trace(scatter(labels >= 0)[1]) / width * np.eye(width), []
    for row, vector in enumerate(vectors):
        means, within = scatter(np.arange(20) != row)
        apart = vector - means
        expected.append(-np.sum(apart @ np.linalg.inv(0.7 * within + 0.3 * sphere) * apart, 1))
    assert_proportional(fitted.left_out.scores, np.array(expected))


def test_at_one_shot_lda_is_the_nearest_example_and_auto_follows_its_rule():
    (vectors, labels, _), queries = clusters([1] * 5, 8), clusters([50], 8, 9, seed=1)[0]
    nearest = (queries @ vectors.T).argmax(1)
    assert np.array_equal(LdaHead().fit_merged(vectors, labels).choose(queries), nearest)
    assert AutoHead().fit_merged(vectors, labels).head.penalty == 1


def test_auto_leaves_its_default_when_that_clearly_loses():
    random, labels = np.random.default_rng(0), np.arange(8).repeat(40)
    features = 0.1 * random.normal(size=(8, 30))[labels] + 0.05 * random.normal(size=(320, 30))
    features[:, :3] += 3 * random.normal(size=(320, 3))  # Lighting, which says nothing of a class.
    features, first = features[:, None] + 5, np.arange(320) % 40 < 6
    auto, default = (
        head.fit(features[first], labels[first]).accuracy(features[~first], labels[~first])
        for head in (AutoHead(), RidgeHead(penalty=0.3))
    )
    assert auto > default + 10


@pytest.mark.parametrize("head", [AutoHead(), LdaHead(), PrototypeHead()], ids=lambda h: h.name)
def test_an_image_is_held_out_with_its_views(head):
    noise, labels = np.random.default_rng(0).normal(size=(120, 1, 200)), np.arange(4).repeat(30)
    views = noise.repeat(4, 1)
    assert head.fit(views, labels).held_out(views, labels).accuracy < 45  # Chance is 25.


def test_names_count_if_they_explain_the_examples_and_not_otherwise():
    vectors, labels, names = clusters([1] * 12, 32)
    weights = [
        AutoHead(names=given).fit_merged(vectors, labels).head.name_weight
        for given in (names, np.roll(names, 1, 0), names[[0] * 12])
    ]
    assert weights == [1, 0, 0]


def test_the_scale_is_the_most_probable_one():
    random = np.random.default_rng(0)
    scores = random.normal(size=(3000, 5))
    labels = (3 * scores + random.gumbel(size=scores.shape)).argmax(1)  # So the true scale is 3.

    def loss(shift):
        return 2 * shift**2 - log_softmax(10 * np.exp(shift) * scores, 1)[range(3000), labels].sum()

    found = fit_scale(scores, labels, 10)
    assert found == pytest.approx(10 * np.exp(minimize_scalar(loss).x), rel=0.005)
    assert found == pytest.approx(3, rel=0.1)
