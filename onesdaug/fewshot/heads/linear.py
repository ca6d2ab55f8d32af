"""Scoring with one linear layer, which several heads share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from typing_extensions import override

from onesdaug.fewshot.formulas import ScoreFormula
from onesdaug.fewshot.heads.base import FittedHead
from onesdaug.fewshot.heads.held_out import HeldOut, row_limit
from onesdaug.fewshot.vectors import best_over_second, softmax

_LEAVES_ONE_OUT = 5


@dataclass(frozen=True, eq=False)
class FittedLinear(FittedHead):
    """A linear layer on features of length 1."""

    rows: np.ndarray
    """(classes, width + 1): each class's weights, followed by its bias."""

    @override
    def scores(self, queries: np.ndarray) -> np.ndarray:
        return (queries @ self.rows[:, :-1].T + self.rows[:, -1]) / self.head.temperature

    @override
    def formula(self) -> ScoreFormula:
        rows = self.rows / self.head.temperature
        return ScoreFormula(rows[:, :-1], rows[:, -1])

    @override
    def margins(self, queries: np.ndarray) -> np.ndarray:
        """Return how far the best class leads the second in probability, at temperature 1."""
        return best_over_second(softmax(self.scores(queries) * self.head.temperature))


@dataclass(frozen=True, eq=False)
class FittedInClosedForm(FittedLinear):
    """A linear layer that knows its leave-one-out scores. Its examples' `mean_margin` is 1."""

    left_out: HeldOut

    @override
    def margins(self, queries: np.ndarray) -> np.ndarray:
        """Return how far the best class leads the second, from 0 to 1."""
        return np.minimum(best_over_second(self.scores(queries)), 1)

    @override
    def held_out(self, support: np.ndarray, labels: np.ndarray) -> HeldOut:
        """Use folds if a class is small, since leaving out one of its few tilts the fit."""
        sizes = np.bincount(labels)
        if ((sizes > 1) & (sizes < _LEAVES_ONE_OUT)).any() and len(labels) <= row_limit(labels):
            return super().held_out(support, labels)
        return self.left_out
