"""The figures of an enrolled classifier on a fixed set of labelled images."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from onesdaug.evaluation.intervals import wilson_interval
from onesdaug.fewshot.result import Result
from onesdaug.schema import Schema

BINS = 10
_SHARES = (100, 95, 90, 80, 70, 50, 30, 10)
_ACCEPTED = (1, 0.99, 0.95, 0.9, 0.8, 0.7, 0.5)


Outcome = tuple[str, Result[str]]
"""An image's true class, and what the classifier made of it."""


class ClassFigures(Schema):
    """The test images of one class, and the percentages of scikit-learn's report."""

    images: int
    recall: float | None
    precision: float | None


class Confusion(Schema):
    """How often the images of one class were given another."""

    true_label: str
    label: str
    count: int


class ReliabilityBin(Schema):
    """The answers whose score is above `low` and at most `high`, with their mean score."""

    low: float
    high: float
    images: int
    confidence: float
    accuracy: float


class Coverage(Schema):
    """The accuracy if only the answers with at least this score were given."""

    answered: float
    accuracy: float
    least_score: float


class TradeOff(Schema):
    """The two kinds of error, in percent, if the threshold were `limit`."""

    limit: float
    false_alarms: float
    """The images of enrolled classes that would be unknown."""
    misses: float
    """The images of other classes that would be given a class."""


class UnknownFigures(Schema):
    """How well "unknown" works. A figure is None without the threshold or images that it needs."""

    score: str
    """`novelty` or `distance`."""
    threshold: float | None
    strangers: int
    """The number of images of classes that are not enrolled."""
    accepted: float | None
    accuracy_when_accepted: float | None
    strangers_refused: float | None
    auroc: float | None
    """From 0 to 1: how often such an image scores above one of an enrolled class."""
    trade_offs: list[TradeOff]


class SetFigures(Schema):
    """The figures of one test, in percent. Images of other classes count only in `unknown`."""

    images: int
    accuracy: float | None
    ci95: float | None
    """Half the width of `interval`."""
    interval: tuple[float, float] | None
    """Wilson's 95% interval of the accuracy."""
    calibration_error: float | None
    per_class: dict[str, ClassFigures]
    confusions: list[Confusion]
    """Every pair that occurs, the most frequent first."""
    reliability: list[ReliabilityBin]
    coverage: list[Coverage]
    unknown: UnknownFigures


def figures_of(
    outcomes: Sequence[Outcome], classes: Sequence[str], score: str, threshold: float | None
) -> SetFigures:
    """Work out every figure. `score` is `novelty` or `distance`, which `threshold` limits."""
    enrolled = set(classes)
    known = [(truth, one) for truth, one in outcomes if truth in enrolled]
    strangers = [one for truth, one in outcomes if truth not in enrolled]
    right = np.array([one.best_label == truth for truth, one in known])
    scores = np.array([one.best_score for _, one in known])
    pairs = Counter((truth, one.best_label) for truth, one in known)
    truths, answers = Counter(t for t, _ in known), Counter(one.best_label for _, one in known)
    interval = _percent_interval(int(right.sum()), len(right))
    accepted = [one.best_label == truth for truth, one in known if not one.unknown]
    judged, limited = threshold is not None, attrgetter(score)
    refused = sum(one.unknown for one in strangers)
    of_known, of_strangers = [limited(one) for _, one in known], list(map(limited, strangers))
    return SetFigures(
        images=len(known),
        accuracy=_percent(right.sum(), len(right)),
        ci95=interval and (interval[1] - interval[0]) / 2,
        interval=interval,
        calibration_error=calibration_error(scores, right) if known else None,
        per_class={
            name: ClassFigures(
                images=truths[name],
                recall=_percent(pairs[name, name], truths[name]),
                precision=_percent(pairs[name, name], answers[name]),
            )
            for name in classes
        },
        confusions=[
            Confusion(true_label=truth, label=label, count=count)
            for (truth, label), count in pairs.most_common()
            if truth != label
        ],
        reliability=_reliability(scores, right),
        coverage=_coverage(scores, right),
        unknown=UnknownFigures(
            score=score,
            threshold=threshold,
            strangers=len(strangers),
            accepted=_percent(len(accepted), len(known) * judged),
            accuracy_when_accepted=_percent(sum(accepted), len(accepted) * judged),
            strangers_refused=_percent(refused, len(strangers) * judged),
            auroc=auroc(of_known, of_strangers),
            trade_offs=_trade_offs(of_known, of_strangers),
        ),
    )


def calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """Return the expected calibration error in points, over `BINS` bins of equal width."""
    bins = _reliability(scores, right)
    return sum(one.images * abs(one.accuracy - one.confidence) for one in bins) / len(scores)


def auroc(low: Sequence[float], high: Sequence[float]) -> float | None:
    """Return how often a value of `high` is above one of `low`. A tie counts as half."""
    if not (len(low) and len(high)):
        return None
    ordered = np.sort(low)
    below = np.searchsorted(ordered, high, "left") + np.searchsorted(ordered, high, "right")
    return float(below.mean() / 2 / len(low))


def _trade_offs(known: Sequence[float], strangers: Sequence[float]) -> list[TradeOff]:
    """Return a row for the limit that accepts each of some shares of the known images."""
    if not (known and strangers):
        return []
    return [
        TradeOff(
            limit=limit,
            false_alarms=100 * np.mean(np.greater(known, limit)),
            misses=100 * np.mean(np.less_equal(strangers, limit)),
        )
        for limit in np.unique(np.quantile(known, _ACCEPTED, method="inverted_cdf"))[::-1].tolist()
    ]


def _percent(part: float, whole: int) -> float | None:
    return 100 * float(part) / whole if whole else None


def _percent_interval(right: int, count: int) -> tuple[float, float] | None:
    if not count:
        return None
    low, high = wilson_interval(right, count)
    return 100 * low, 100 * high


def _reliability(scores: np.ndarray, right: np.ndarray) -> list[ReliabilityBin]:
    places = np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], scores)
    return [
        ReliabilityBin(
            low=100 * place / BINS,
            high=100 * (place + 1) / BINS,
            images=int(np.sum(places == place)),
            confidence=100 * scores[places == place].mean(),
            accuracy=100 * right[places == place].mean(),
        )
        for place in np.unique(places).tolist()
    ]


def _coverage(scores: np.ndarray, right: np.ndarray) -> list[Coverage]:
    """Return a row for each of some shares. Equal scores are answered or withheld together."""
    ordered = np.sort(scores)[::-1]
    cuts = {ordered[math.ceil(len(scores) * share / 100) - 1] for share in _SHARES if len(scores)}
    return [
        Coverage(
            answered=100 * np.mean(scores >= cut),
            accuracy=100 * right[scores >= cut].mean(),
            least_score=cut,
        )
        for cut in sorted(cuts)
    ]
