"""Scoring examples as if they had not been enrolled, which measures a head with no other images.

An image's views are merged before this, so they are always left out together.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.fewshot.vectors import spread_out

_MOST_SCORES, _LEAST_ROWS, _MOST_ROWS = 200_000, 200, 1000


@dataclass(frozen=True, eq=False)
class HeldOut:
    """What a head makes of labelled images that it was not fitted to."""

    labels: np.ndarray
    scores: np.ndarray
    """(images, classes)."""

    @property
    def accuracy(self) -> float | None:
        """The percentage that are right, or None if there are no images."""
        right = self.scores.argmax(-1) == self.labels
        return 100 * float(right.mean()) if len(right) else None


def row_limit(labels: np.ndarray) -> int:
    """Return how many examples are enough to measure a head on, and quick to score."""
    return int(np.clip(_MOST_SCORES // (labels.max() + 1), _LEAST_ROWS, _MOST_ROWS))


def rows_to_hold_out(
    vectors: np.ndarray, labels: np.ndarray, most: int | None = None
) -> np.ndarray:
    """Return a sample of the examples that have another in their class, and no copy of them."""
    # The values of a fixed projection stand for whole vectors, which would be slow to sort.
    marks = np.einsum("nd,d->n", vectors, np.sin(np.arange(1.0, vectors.shape[1] + 1)))
    _, kind, copies = np.unique(marks + 1j * labels, return_inverse=True, return_counts=True)
    rows = np.flatnonzero((np.bincount(labels)[labels] > 1) & (copies[kind] == 1))
    return rows[spread_out(len(rows), most or row_limit(labels))]
