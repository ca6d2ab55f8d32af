"""Which images to label."""

import numpy as np
import pytest

import onesdaug
from onesdaug.fewshot.suggesting import suggest
from tests.support.datasets import GARMENTS
from tests.support.pictures import garment


def kinds(*sizes, seed=0):
    random, labels = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    centres = random.normal(size=(len(sizes), 64)) + 2
    return centres[labels] + 0.4 * random.normal(size=(len(labels), 64)), labels


@pytest.mark.parametrize("seed", range(3))
def test_rare_kinds_are_found_beside_a_common_one(seed):
    heap, labels = kinds(700, 150, 100, 40, 10, seed=seed)
    assert set(labels[suggest(heap, heap[:0], 10)]) == set(range(5))


def test_a_kind_that_has_no_label_comes_first_even_in_a_sampled_heap():
    heap, labels = kinds(3000, 3000, 20)
    assert 2 in labels[suggest(heap, heap[[*range(8), *range(3000, 3008)]], 4)]


def test_a_burst_is_asked_about_once():
    heap, _ = kinds(30, 30)
    burst = heap[0] + 0.01 * np.random.default_rng(1).normal(size=(200, 64))
    assert (
        sum(row >= 60 or row == 0 for row in suggest(np.vstack([heap, burst]), heap[:0], 12)) == 1
    )


def test_doubtful_images_are_preferred():
    heap, labels = kinds(100, 100)
    for kind in (0, 1):
        assert set(labels[suggest(heap, heap[[0, 100]], 2, 1.0 * (labels == kind))]) == {kind}


def test_python_needs_no_fit_and_never_suggests_a_copy_or_an_example(cpu_bundle):
    images = [garment(name, n) for name in GARMENTS for n in range(2)]
    with onesdaug.load_bundle(cpu_bundle.folder) as bundle:
        classifier = onesdaug.Classifier(bundle, views=0)
        assert sorted(n % 10 for n in classifier.suggest(images * 2, 50)) == [*range(10)]
        assert classifier.suggest([], 3) == classifier.suggest(images, 0) == []
        classifier.fit(images[:4], "a a b b".split())
        assert sorted(classifier.suggest(images, 50)) == [*range(4, 10)]
        with pytest.raises(onesdaug.InputError, match="whole number"):
            classifier.suggest(images, -1)
