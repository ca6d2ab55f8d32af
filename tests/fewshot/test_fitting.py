"""Confidence, thresholds, unlabelled images and classes without photos, on synthetic features."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError
from onesdaug.fewshot.examples import NamedExamples
from onesdaug.fewshot.heads.auto import AutoHead
from onesdaug.fewshot.heads.logistic import LogisticHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.fewshot.predictor import Predictor
from onesdaug.fewshot.vectors import unit
from onesdaug.inputs.sampling import sample_pool

SETTINGS = load_recipe("edge").defaults
CENTRES = np.random.default_rng(0).normal(size=(30, 48))
REFERENCES = np.random.default_rng(1).normal(size=(10, 48))
NAMES = {str(label): vector for label, vector in enumerate(unit(CENTRES))}


def draw(classes, count, noise, seed):
    labels = np.repeat(classes, count)
    scatter = noise * np.random.default_rng(seed).normal(size=(len(labels), 48))
    features = (CENTRES[labels] + scatter)[:, None].astype("f4")
    return NamedExamples(features, [str(n) for n in labels], references=REFERENCES)


def answers(support, test, head=None, **changes):
    predictor = Predictor(head or AutoHead(), SETTINGS.replace(**changes), support)
    return list(predictor.results(test.features))


def accuracy(found, test):
    return np.mean([one.best_label == label for one, label in zip(found, test.labels, strict=True)])


def confidence(found):
    return np.mean([one.confidence for one in found])


@pytest.mark.parametrize(
    "head", [AutoHead(), PrototypeHead(), LogisticHead()], ids=lambda h: h.name
)
def test_fitted_scores_are_right_as_often_as_they_say(head):
    support, test = draw(range(10), 20, 2.5, 1), draw(range(10), 100, 2.5, 2)
    found, as_is = answers(support, test, head), answers(support, test, head, calibrate=False)
    assert accuracy(found, test) < 0.85
    assert confidence(found) == pytest.approx(accuracy(found, test), abs=0.08)
    assert [one.best_label for one in found] == [one.best_label for one in as_is]
    assert (abs(confidence(as_is) - confidence(found)) > 0.1) == (head.name != "auto")


def test_validation_images_fit_the_confidence_to_harder_photos():
    support, test = draw(range(10), 1, 1, 1), draw(range(10), 100, 5, 2)
    found = answers(replace(support, validation=draw(range(12), 40, 5, 3)), test)
    assert confidence(found) == pytest.approx(accuracy(found, test), abs=0.05)
    assert confidence(answers(support, test)) > accuracy(found, test) + 0.05
    assert "is an estimate" in " ".join(Predictor(AutoHead(), SETTINGS, support).fit.sentences())


@pytest.mark.parametrize("head", [AutoHead(), PrototypeHead()], ids=lambda h: h.name)
@pytest.mark.parametrize("share", [0.7, 0.95])
def test_a_fitted_threshold_accepts_its_share_and_refuses_strangers(head, share):
    support = replace(draw(range(10), 40, 0.9, 1), accept=share)
    known, strangers = (
        np.mean([not one.unknown for one in answers(support, test, head)])
        for test in (draw(range(10), 100, 0.9, 2), draw(range(10, 30), 20, 0.9, 3))
    )
    assert share <= known < min(share + 0.1, 1)
    assert strangers < 0.1


@pytest.mark.parametrize("head", [AutoHead(), PrototypeHead()], ids=lambda h: h.name)
@pytest.mark.parametrize(
    ("pool", "least"),
    [(range(5), 0.08), ([0] * 6 + [1, 1, 2], 0), (range(10), 0.06), (range(5, 10), -0.01)],
    ids=["balanced", "skewed", "half strangers", "strangers"],
)
def test_unlabelled_images_help_and_strangers_do_no_harm(head, pool, least):
    test, unlabelled, gains = draw(range(5), 30, 1.4, 0), draw(pool, 30, 1.4, 1).features[:, 0], []
    for seed in range(2, 8):
        support = draw(range(5), 1, 1.4, seed)
        before, after = (
            accuracy(answers(one, test, head), test)
            for one in (support, replace(support, unlabelled=unlabelled))
        )
        gains.append(after - before)
    assert np.mean(gains) > least


def test_a_huge_pool_is_sampled_evenly_in_bounded_memory():
    tracemalloc.start()
    kept, count = sample_pool((number, bytes(1000)) for number in range(100_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(kept), count) == (4000, 100_000)
    assert peak < 10e6
    assert np.bincount([n // 25_000 for n, _ in kept]) == pytest.approx([1000] * 4, rel=0.1)


@pytest.mark.parametrize("with_photos", [0, 1, 3])
def test_classes_without_photos_are_known_by_their_names(with_photos):
    test, support = draw(range(5), 20, 1, 2), draw(np.arange(with_photos), 2, 1, 1)
    support = replace(support, classes=list("43210"), names=NAMES)
    found = answers(support, test)
    assert accuracy(found, test) > 0.95
    assert sum(found[0].scores.values()) == pytest.approx(1)
    for changes, fields in (({"names": False}, {}), ({}, {"accept": 0.9})):
        with pytest.raises(InputError, match="has only a name"):
            answers(replace(support, **fields), test, **changes)


def test_a_real_word_does_not_take_the_images_of_classes_with_meaningless_names():
    names = {"0": NAMES["20"], "1": NAMES["21"], "2": unit(CENTRES[:3].sum(0) + CENTRES[2])}
    support = replace(draw(range(2), 10, 0.5, 1), classes=list("012"), names=names)
    test = draw(range(3), 30, 0.5, 2)
    assert accuracy(answers(support, test), test) > 0.75
