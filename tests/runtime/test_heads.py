import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid

from onesdaug.runtime.heads import Head, softmax


def test_a_prototype_is_the_mean_of_weighted_means():
    support = np.array([[[0.0], [4], [8]], [[10], [10], [10]], [[2], [2], [10]]])
    origin = np.zeros((1, 1, 1))
    assert Head().logits(support, np.array([0, 1, 0]), origin).tolist() == [[-(3.5**2), -100]]
    assert Head(original_weight=0.2).merge(support[0]).item() == pytest.approx(4.8)


def test_logits_are_averaged_and_not_features():
    episode = np.array([[[2.0, 0]], [[0, 1]]]), np.arange(2), np.array([[[3.0, 4], [10, 0]]])
    assert Head().logits(*episode).tolist() == [[-40.5, -59.5]]
    assert Head(temperature=2).logits(*episode).tolist() == [[-20.25, -29.75]]
    assert Head("cosine").logits(*episode)[0].tolist() == pytest.approx([0.8, 0.4])


def test_without_views_the_head_is_the_nearest_centroid():
    random = np.random.default_rng(0)
    support, queries = random.normal(size=(2, 50, 1, 6))
    labels = random.permutation(np.arange(50) % 7)
    oracle = NearestCentroid().fit(support[:, 0], labels)
    answers = Head().logits(support, labels, queries).argmax(1)
    assert np.array_equal(answers, oracle.predict(queries[:, 0]))
    cosine = Head("cosine").logits(support, labels, queries)
    assert np.allclose(cosine, cosine_similarity(queries[:, 0], oracle.centroids_))


def test_softmax_survives_large_distances():
    assert softmax(np.array([-5000, -5000 - np.log(3)])).tolist() == pytest.approx([0.75, 0.25])
