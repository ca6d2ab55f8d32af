"""Enrolments such as users make, on synthetic features: unequal, in bursts, and near chance."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from onesdaug.bundle.recipe import load_recipe
from onesdaug.fewshot.examples import NamedExamples
from onesdaug.fewshot.heads import make_head
from onesdaug.fewshot.heads.held_out import HeldOut
from onesdaug.fewshot.predictor import Predictor

WIDTH = 384
CENTRES = np.random.default_rng(0).normal(size=(20, WIDTH))
REFERENCES = np.random.default_rng(1).normal(size=(10, WIDTH))
SCENE = np.random.default_rng(2).normal(size=WIDTH)
every_head = pytest.mark.parametrize("head", ["auto", "prototype", "ridge", "lda", "logistic"])


def draw(counts, seed, noise=1.0, apart=0.4, first=0):
    """The classes share a scene, as photos from one place do."""
    labels = np.arange(len(counts)).repeat(counts)
    scatter = noise * np.random.default_rng(seed + 10).normal(size=(len(labels), WIDTH))
    features = (SCENE + apart * CENTRES[first + labels] + scatter)[:, None].astype("f4")
    return NamedExamples(features, list(map(str, labels)), references=REFERENCES)


def bursts(examples, noise=0.15):
    features = examples.features.repeat(5, 0)
    features += noise * np.random.default_rng(3).normal(size=features.shape)
    return replace(examples, features=features, labels=np.repeat(examples.labels, 5).tolist())


def fitted(examples, head="auto"):
    settings = load_recipe("edge").defaults.replace(head=head)
    return Predictor(make_head(settings), settings, examples)


def figures(predictor, test):
    """Each class's recall, the mean score, and the share that is accepted."""
    found = list(predictor.results(test.features))
    right = np.array([one.best_label for one in found]) == test.labels
    recalls = np.array([right[np.array(test.labels) == name].mean() for name in predictor.classes])
    return recalls, *np.mean([(one.confidence, not one.unknown) for one in found], 0)


@every_head
@pytest.mark.parametrize("many", [5, 20, 200])
def test_a_class_is_not_punished_for_having_one_example(head, many):
    recalls, score, _ = figures(fitted(draw([1, many, many], 1), head), draw([100] * 3, 2))
    assert recalls.min() > 0.75
    assert score < recalls.mean() + 0.1


def test_the_estimate_weights_classes_alike():
    labels, answers = np.array([0] * 8 + [1] * 2), np.array([0] * 9 + [1])
    held = HeldOut(labels, np.eye(2)[answers])
    assert held.accuracy == pytest.approx(100 * balanced_accuracy_score(labels, answers)) == 75


@every_head
@pytest.mark.parametrize("shots", [1, 5])
def test_a_burst_counts_as_one_example(head, shots):
    examples, test = draw([shots] * 4, 1, apart=0.2), draw([100] * 4, 2, apart=0.2)
    single, burst = fitted(examples, head), fitted(bursts(examples), head)
    assert burst.fit.images == single.fit.images == 4 * shots * (shots > 1)
    before, after = figures(single, test), figures(burst, test)
    assert after[0].mean() == pytest.approx(before[0].mean(), abs=0.03)
    assert after[1] == pytest.approx(before[1], abs=0.05)
    assert min(after[2], before[2]) > 0.98


def test_a_fixed_camera_keeps_its_states_and_its_varied_frames():
    camera = {"noise": 0.03, "apart": 0.02}
    predictor = fitted(bursts(draw([4, 4], 1, **camera), noise=0.003))
    recalls, _, accepted = figures(predictor, draw([50, 50], 2, **camera))
    assert (predictor.fit.images, recalls.tolist(), accepted) == (8, [1, 1], 1)


@every_head
@pytest.mark.parametrize("shots", [1, 5])
def test_strangers_and_blanks_are_unknown_with_no_option(head, shots):
    predictor = fitted(draw([shots] * 3, 1), head)
    strangers = np.random.default_rng(4).normal(size=(50, 1, WIDTH))
    assert figures(predictor, draw([100] * 3, 2))[2] > 0.98
    assert all(one.unknown for one in predictor.results(strangers))
    # Even one that is otherwise near enough to a class.
    blanks = (REFERENCES[:8] + 0.3 * (SCENE + CENTRES[0]))[:, None]
    assert {one.novelty > 0.99 and one.unknown for one in predictor.results(blanks)} == {True}
    on, off = (list(predictor.results(strangers, threshold)) for threshold in ("auto", "off"))
    assert [one.scores for one in on] == [one.scores for one in off]
    assert not any(one.unknown for one in off)


@every_head
def test_scores_stay_low_where_the_classes_are_not_told_apart(head):
    found = [
        figures(fitted(draw([5] * 4, seed, apart=0.07), head), draw([50] * 4, 9, apart=0.07))
        for seed in range(5)
    ]
    accuracy, score = np.mean([(recalls.mean(), score) for recalls, score, _ in found], 0)
    assert accuracy < 0.45
    assert score < accuracy + 0.12


def test_a_pool_of_other_classes_is_not_used_and_a_good_one_keeps_the_scores_honest():
    examples, test = draw([1] * 4, 1, noise=0.5), draw([100] * 4, 2, noise=0.5)
    others = draw([20] * 4, 3, noise=0.5, apart=0.6, first=4).features[:, 0]
    pooled = fitted(replace(examples, unlabelled=others))
    assert "too unlike the examples" in " ".join(pooled.fit.sentences())
    assert figures(pooled, test)[1] == pytest.approx(figures(fitted(examples), test)[1])

    examples, test = draw([1] * 4, 1, apart=0.25), draw([100] * 4, 2, apart=0.25)
    pooled = fitted(replace(examples, unlabelled=draw([30] * 4, 3, apart=0.25).features[:, 0]))
    recalls, score, _ = figures(pooled, test)
    assert recalls.mean() > figures(fitted(examples), test)[0].mean()
    assert score < recalls.mean() + 0.05
