"""How well a student agrees with its teacher, measured without labels."""

from __future__ import annotations

import math
import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

from onesdaug.fewshot.vectors import unit

_CLUSTERINGS, _EPISODES = 10, 100


class TeacherClusters:
    """Classes that k-means finds in a teacher's features, which stand in for labels.

    One-shot accuracy on them followed that on real classes more closely than did a comparison of
    distances or of nearest neighbours. It needs no common space, so it measures any encoder.
    """

    def __init__(self, features: np.ndarray) -> None:
        random, points = np.random.default_rng(0), _centred(features)
        count = max(2, math.isqrt(len(points)))
        self._episodes: list[tuple[np.ndarray, np.ndarray]] = []
        for _ in range(_CLUSTERINGS):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "One of the clusters is empty")
                _, labels = kmeans2(points, random.choice(points, count, replace=False))
            members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
            examples = np.column_stack([random.choice(rows, _EPISODES) for rows in members])
            self._episodes += [(labels, row) for row in examples]

    def agreement(self, features: np.ndarray) -> float:
        """Return the one-shot accuracy of another encoder's features of the images, in percent."""
        cosines = _centred(features) @ _centred(features).T
        shares = [
            np.delete(labels[examples[cosines[examples].argmax(0)]] == labels, examples).mean()
            for labels, examples in self._episodes
        ]
        return 100 * float(np.mean(shares))


def _centred(features: np.ndarray) -> np.ndarray:
    return unit(features - features.mean(0, np.float64))
