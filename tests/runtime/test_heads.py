import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid

from onesdaug.recipe import load_recipe
from onesdaug.runtime import heads

SETTINGS = load_recipe("paper").defaults


def test_a_prototype_is_the_mean_of_weighted_means():
    features = np.array([[[0.0], [4], [8]], [[10], [10], [10]], [[2], [2], [10]]])
    assert heads.prototypes(features, np.array([0, 1, 0]), SETTINGS).tolist() == [[3.5], [10]]
    light = SETTINGS.replace(original_weight=0.2)
    assert heads.prototypes(features[:1], np.array([0]), light).item() == pytest.approx(4.8)


def test_logits_are_averaged_and_not_features():
    query, centres = np.array([[[3.0, 4], [10, 0]]]), np.array([[2.0, 0], [0, 1]])
    assert heads.logits(query, centres, SETTINGS).tolist() == [[-40.5, -59.5]]
    assert heads.logits(query, centres, SETTINGS.replace(temperature=2)).tolist() == [
        [-20.25, -29.75]
    ]
    cosine = heads.logits(query, centres, SETTINGS.replace(metric="cosine"))
    assert cosine[0].tolist() == pytest.approx([0.8, 0.4])


def test_without_views_the_head_is_the_nearest_centroid():
    random = np.random.default_rng(0)
    support, queries = random.normal(size=(2, 50, 1, 6))
    labels = random.permutation(np.arange(50) % 7)
    oracle = NearestCentroid().fit(support[:, 0], labels)
    centres = heads.prototypes(support, labels, SETTINGS)
    assert np.array_equal(
        heads.logits(queries, centres, SETTINGS).argmax(1), oracle.predict(queries[:, 0])
    )
    cosine = heads.logits(queries, centres, SETTINGS.replace(metric="cosine"))
    assert np.allclose(cosine, cosine_similarity(queries[:, 0], oracle.centroids_))


def test_softmax_survives_large_distances():
    assert heads.softmax(np.array([-5000, -5000 - np.log(3)])).tolist() == pytest.approx(
        [0.75, 0.25]
    )
