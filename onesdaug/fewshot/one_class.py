"""Telling one class from everything else, when only that class has examples.

An image's novelty is its distance from the examples' mean, less what lies along the directions in
which the examples themselves vary. That is a Mahalanobis distance with a shrunk covariance. Light
views are not used, since a defect is nearer to the dim view of a good part than the night is.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onesdaug.fewshot.examples import Examples
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.unknown import BLANK, ClassDistance, as_novelty
from onesdaug.fewshot.vectors import principal_axes, spread_out, unit

ACCEPT = 0.95
"""The share of the class's images that pass, unless another is asked for."""
_SHRINKAGE = 0.1
"""A direction is half discounted if the scatter along it is this share of one example's."""
_MOST_AXES, _MOST_EXAMPLES, _FOLDS = 128, 300, 20
_LONE_LIMIT = 0.3
"""The limit on distance for a single example, with which nothing can be measured."""


def fit_one_class(
    head: Head, given: Examples, accept: float | None, stored: HeadFit | None
) -> tuple[ClassDistance, HeadFit]:
    """Return what measures novelty, and a limit that passes about the share `accept` of the class.

    The limit is fitted to any validation images, and else to held-out examples.
    """
    references, features = given.references, given.distinct.features
    assert references is not None
    vectors = unit(head.merge(features[spread_out(len(features), _MOST_EXAMPLES)]).astype(float))
    metric = _metric(vectors, references)
    if stored:
        return metric, stored
    if given.validation:
        found = metric.measure(unit(head.merge(given.validation.features)))
    else:  # A fold is a run of examples, so that a video's frame is not beside its neighbours.
        folds = np.array_split(np.arange(len(vectors)), min(len(vectors), _FOLDS))
        rests = ((np.delete(vectors, rows, 0), vectors[rows]) for rows in folds)
        found = np.hstack([[], *(_metric(a, references).measure(b) for a, b in rests if len(a))])
    if not len(found := np.sort(found[found < BLANK])):
        return metric, HeadFit(novelty_limit=as_novelty(_LONE_LIMIT))
    # A new image falls below the k-th of n others with the probability k / (n + 1).
    shares = np.arange(1, len(found) + 1) / (len(found) + 1)
    share = float(np.clip(accept or ACCEPT, shares[0], shares[-1]))
    return metric, HeadFit(
        measured_on="validation" if given.validation else "examples",
        images=len(found),
        accept=share,
        novelty_limit=as_novelty(float(np.interp(share, shares, found))),
    )


def _metric(vectors: np.ndarray, references: np.ndarray) -> ClassDistance:
    plain = ClassDistance.relative(vectors, np.zeros(len(vectors), int), references)
    (centre,) = plain.centres
    values, axes = principal_axes(vectors - centre)
    kept = np.argsort(values)[-_MOST_AXES:]
    discounts = values[kept] / (values[kept] + _SHRINKAGE * values.sum() / len(vectors) + 1e-12)
    discounted = axes[kept] * np.sqrt(discounts / 2)[:, None]
    return replace(plain, start=float(1 + centre @ centre) / 2, discounted=discounted)
