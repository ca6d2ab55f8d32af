import numpy as np
import pytest

from onesdaug.bench.accuracy import one_shot_gain
from onesdaug.recipe import load_recipe

SETTINGS = load_recipe("paper").defaults


def test_accuracy_on_four_points_by_hand():
    """Class 0 is at 0 and 4 and class 1 at 3 and 9: three of the eight answers are right."""
    originals, views = [0.0, 4, 3, 9], [-50.0, -50, 50, 50]
    found = one_shot_gain(
        np.array([originals, views]).T[..., None], np.array([0, 0, 1, 1]), SETTINGS
    )
    assert found.plain_accuracy == pytest.approx(37.5, abs=2)
    assert found.accuracy == 100
    assert found.gain == pytest.approx(62.5, abs=2)


def clusters(per_class, seed):
    labels = np.repeat(np.arange(3), per_class)
    noise = np.random.default_rng(seed).normal(size=(len(labels), 2, 3))
    return 1.5 * np.eye(3)[labels][:, None] + noise, labels


def test_views_that_are_copies_gain_exactly_nothing():
    features, labels = clusters(20, 0)
    found = one_shot_gain(features[:, [0, 0]], labels, SETTINGS)
    assert (found.gain, found.gain_interval) == (0, (0, 0))


def test_the_interval_is_as_wide_as_the_gain_varies_between_sets_of_images():
    results = [one_shot_gain(*clusters(20, seed), SETTINGS) for seed in range(15)]
    width = np.mean([high - low for low, high in (result.gain_interval for result in results)])
    assert width == pytest.approx(2 * 1.96 * np.std([r.gain for r in results], ddof=1), rel=0.4)
