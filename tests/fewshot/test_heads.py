import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid

from onesdaug.fewshot.heads.logistic import LogisticHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.fewshot.vectors import softmax


def logits(head, support, labels, queries):
    return head.fit(support, labels).logits(queries)


def test_a_prototype_is_the_mean_of_weighted_means():
    support = np.array([[[0.0], [4], [8]], [[10], [10], [10]], [[2], [2], [10]]])
    origin = np.zeros((1, 1, 1))
    assert logits(PrototypeHead(), support, np.array([0, 1, 0]), origin).tolist() == [
        [-(3.5**2), -100]
    ]
    assert PrototypeHead(original_weight=0.2).merge(support[0]).item() == pytest.approx(4.8)


def test_logits_are_averaged_and_not_features():
    episode = np.array([[[2.0, 0]], [[0, 1]]]), np.arange(2), np.array([[[3.0, 4], [10, 0]]])
    assert logits(PrototypeHead(), *episode).tolist() == [[-40.5, -59.5]]
    assert logits(PrototypeHead(temperature=2), *episode).tolist() == [[-20.25, -29.75]]
    assert logits(PrototypeHead("cosine"), *episode)[0].tolist() == pytest.approx([0.8, 0.4])


def test_without_views_the_head_is_the_nearest_centroid():
    random = np.random.default_rng(0)
    support, queries = random.normal(size=(2, 50, 1, 6))
    labels = random.permutation(np.arange(50) % 7)
    oracle = NearestCentroid().fit(support[:, 0], labels)
    answers = logits(PrototypeHead(), support, labels, queries).argmax(1)
    assert np.array_equal(answers, oracle.predict(queries[:, 0]))
    cosine = logits(PrototypeHead("cosine"), support, labels, queries)
    assert np.allclose(cosine, cosine_similarity(queries[:, 0], oracle.centroids_))


@pytest.mark.parametrize("classes", [2, 4])
def test_the_logistic_head_minimises_the_multinomial_loss_on_unit_features(classes):
    support, queries = np.random.default_rng(0).normal(size=(2, 12, 1, 3))
    labels = np.arange(12) % classes

    def log_odds(flat, features):
        rows = flat.reshape(classes, 4)
        units = features[:, 0] / np.linalg.norm(features, axis=2)
        return log_softmax(units @ rows[:, :3].T + rows[:, 3], 1)

    def loss(flat):
        penalty = np.square(flat.reshape(classes, 4)[:, :3]).sum() / 2
        return penalty - log_odds(flat, support)[np.arange(12), labels].sum()

    expected = np.exp(log_odds(minimize(loss, np.zeros(4 * classes)).x, queries))
    found = softmax(logits(LogisticHead(), 50 * support, labels, queries))
    assert found == pytest.approx(expected, abs=1e-4)


def test_softmax_survives_large_distances():
    assert softmax(np.array([-5000, -5000 - np.log(3)])).tolist() == pytest.approx([0.75, 0.25])


def test_a_margin_is_the_way_to_the_nearest_boundary_in_mean_distances():
    prototypes = np.array([[0.0, 0], [6, 0], [0, 8]])  # 6, 8 and 10 apart.
    queries = np.array([[1.0, 0], [2.2, 3.6], [3, -5], [9, 0]])
    for scale in (1, 100):
        margins = (
            PrototypeHead(temperature=64).fit_means(scale * prototypes).margins(scale * queries)
        )
        assert (8 * margins).tolist() == pytest.approx([2, 0.4, 0, 6])
    head = PrototypeHead("cosine")
    fitted = head.fit_means(np.array([[3.0, 0], [0, 2]]))
    margin = fitted.margins(head.merge_queries(np.array([[[5.0, 0]]])))
    assert margin.item() == pytest.approx(0.5)


@pytest.mark.parametrize("head", [PrototypeHead(), PrototypeHead("cosine"), LogisticHead()])
def test_episodes_fitted_together_answer_as_each_does_alone(head):
    random = np.random.default_rng(0)
    support, queries = random.normal(size=(4, 3, 2, 2, 5)), random.normal(size=(4, 7, 2, 5))
    together, merged = head.fit_episodes(head.merge_support(support)), head.merge_queries(queries)
    for number, examples in enumerate(support):
        alone = head.fit(examples.reshape(6, 2, 5), np.arange(3).repeat(2))
        assert np.array_equal(
            together.choose(merged)[number], alone.logits(queries[number]).argmax(1)
        )
        assert together.margins(merged)[number] == pytest.approx(alone.margins(merged[number]))
