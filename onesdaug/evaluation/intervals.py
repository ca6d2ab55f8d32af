"""95% confidence intervals of accuracies and gains: over episodes, and over images."""

from __future__ import annotations

import math

import numpy as np

NORMAL_QUANTILE = 1.96


class EpisodeTally:
    """Accumulates a count from each episode in constant memory, for their mean and its interval."""

    def __init__(self) -> None:
        self._episodes = self._sum = self._squares = 0

    def add(self, counts: np.ndarray) -> None:
        """Add one integer for each of some episodes, such as its number of right answers."""
        self._episodes += len(counts)
        self._sum += int(counts.sum())
        self._squares += int(np.square(counts).sum())

    def percent(self, of: float) -> tuple[float, float]:
        """Return the mean count and half its interval's width, as percentages of `of`.

        That is 1.96 standard errors, from the population's deviation, as FEAT reports them.
        """
        spread = math.sqrt(self._episodes * self._squares - self._sum**2) / self._episodes
        scale = 100 / of
        mean = scale * self._sum / self._episodes
        return mean, scale * NORMAL_QUANTILE * spread / self._episodes**0.5


def student_interval(values: np.ndarray) -> float:
    """Return half the width of Student's t interval for the mean of a few episodes' values.

    At adaptation's 30 episodes, the interval of `EpisodeTally` would be 6% too narrow.
    """
    from scipy import stats

    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """Return Wilson's interval for the share of right answers. With no answers it is 0 to 1."""
    square = NORMAL_QUANTILE**2
    spread = right * (count - right) / max(count, 1) + square / 4
    centre, half = right + square / 2, NORMAL_QUANTILE * math.sqrt(spread)
    return max((centre - half) / (count + square), 0), min((centre + half) / (count + square), 1)


class ImageTally:
    """Accumulates a gain's interval over the choice of images, which more episodes do not narrow.

    Each image is a cluster of the answers that it took part in, as the query or as a support.
    """

    def __init__(self, images: int) -> None:
        self._sums, self._counts = np.zeros((2, images))
        self._total = self._answers = 0

    def add(self, episodes: np.ndarray, gains: np.ndarray) -> None:
        """Add episodes of image numbers, with a gain of -1, 0 or 1 for each of their queries."""
        support, queries = np.split(episodes, [episodes.shape[2] - gains.shape[2]], 2)
        np.add.at(self._sums, queries, gains)
        np.add.at(self._counts, queries, 1)
        np.add.at(self._sums, support, gains.sum((1, 2), keepdims=True))
        np.add.at(self._counts, support, gains[0].size)
        self._total += int(gains.sum())
        self._answers += gains.size

    def percent(self) -> float:
        """Return half the interval's width, in points."""
        residuals = self._sums - self._counts * self._total / self._answers
        return 100 * NORMAL_QUANTILE * float(np.linalg.norm(residuals)) / self._answers
