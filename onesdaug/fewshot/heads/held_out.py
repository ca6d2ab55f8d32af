"""Scoring examples as if they had not been enrolled, which measures a head with no other images.

An example is always left out together with its views.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.fewshot.vectors import ranks_in_class

_MOST_SCORES, _LEAST_ROWS, _MOST_ROWS = 200_000, 200, 1000


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What a head makes of labelled images that it was not fitted to."""

    labels: np.ndarray
    scores: np.ndarray
    """(images, classes)."""
    sizes: np.ndarray | None = None
    """(images, classes): the examples that each class had, unless only that image was left out."""

    @property
    def accuracy(self) -> float | None:
        """The mean percentage of a class's images that are right, or None if there are none."""
        if not len(self.labels):
            return None
        right, weights = self.scores.argmax(-1) == self.labels, np.bincount(self.labels)
        return 100 * float(np.average(right, weights=1 / weights[self.labels]))


def row_limit(labels: np.ndarray) -> int:
    """Return how many examples are enough to measure a head on, and quick to score."""
    return int(np.clip(_MOST_SCORES // (labels.max() + 1), _LEAST_ROWS, _MOST_ROWS))


def rows_to_hold_out(labels: np.ndarray, most: int | None = None) -> np.ndarray:
    """Return a sample of the examples that have another in their class, with no class favoured."""
    rows, most = np.flatnonzero(np.bincount(labels)[labels] > 1), most or row_limit(labels)
    if len(rows) <= most:
        return rows
    rows = np.random.default_rng(0).permutation(rows)
    return np.sort(rows[np.argsort(ranks_in_class(labels[rows]), kind="stable")[:most]])
