"""Keeping a class from gaining by having more examples.

The mean of n examples is off the class's true centre by their spread / n, which puts it that much
farther from every query. Weighting the classes alike does not remove this, so each class's score
gets an offset that falls as 1 / n.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.fewshot.confidence import mean_margin
from onesdaug.fewshot.heads.base import FittedHead
from onesdaug.fewshot.heads.held_out import HeldOut
from onesdaug.fewshot.vectors import class_means, spread_out, unit

_OF_MARGIN, _OF_NEAREST = 0.7, 0.5
"""An offset is at most these shares of the usual margin, and of that over the nearest class."""
_MOST_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class Balance:
    """Each class's number of examples, and the offset that it would get with only one."""

    sizes: np.ndarray
    at_one_shot: np.ndarray

    @classmethod
    def of(cls, fitted: FittedHead, features: np.ndarray, labels: np.ndarray) -> Balance:
        """Work out the offsets for a head that was fitted to these examples."""
        sizes = np.bincount(labels)
        if len(labels) == len(sizes):
            return cls(sizes, np.zeros(len(sizes)))
        some, merged = spread_out(len(sizes), _MOST_CLASSES), fitted.head.merge(features)
        scores = fitted.logits(class_means(merged, labels)[some, None])
        most = _OF_MARGIN * _share_within(unit(merged), labels) * mean_margin(scores, some)
        own = scores[np.arange(len(some)), some]
        scores[np.arange(len(some)), some] = -np.inf
        measured = np.clip(_OF_NEAREST * (own - scores.max(-1)), 0, most)
        at_one_shot = np.full(len(sizes), np.median(measured))
        at_one_shot[some] = measured
        return cls(sizes, fitted.head.size_bias * at_one_shot)

    @property
    def offsets(self) -> np.ndarray:
        """What is added to each class's score. Classes of equal size get nothing."""
        return self._offsets(self.sizes)

    def fair(self, held: HeldOut) -> HeldOut:
        """Add the offsets to held-out scores, by the examples that each class had at the time."""
        sizes = held.sizes
        if sizes is None:
            sizes = self.sizes - (held.labels[:, None] == np.arange(len(self.sizes)))
        return HeldOut(held.labels, held.scores + self._offsets(sizes))

    def _offsets(self, sizes: np.ndarray) -> np.ndarray:
        return self.at_one_shot * (1 / sizes - 1 / sizes.max(-1, keepdims=True))


def _share_within(vectors: np.ndarray, labels: np.ndarray) -> float:
    """Return the share of all variation that lies within the classes."""
    sizes, means = np.bincount(labels), class_means(vectors, labels)
    scatter = np.einsum("nd,nd->", vectors, vectors, dtype=np.float64)
    within = max(scatter - sizes @ np.square(means).sum(-1), 0) / (len(labels) - len(sizes))
    between = max(means.var(0, ddof=1).sum() - within * np.mean(1 / sizes), 0)
    return float(within / max(within + between, 1e-12))
