"""Linear discriminant analysis with a shrunk covariance, on features of length 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.confidence import mean_margin
from onesdaug.fewshot.head_fit import ChosenBy, HeadChoice
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.held_out import HeldOut, rows_to_hold_out
from onesdaug.fewshot.heads.linear import FittedInClosedForm
from onesdaug.fewshot.vectors import class_means, principal_axes


@dataclass(frozen=True, kw_only=True)
class LdaHead(Head):
    """Finds the nearest class mean, discounting the directions in which examples of a class vary.

    With one example a class, or a shrinkage of 1, it is the nearest mean.
    """

    name: ClassVar[str] = "lda"
    always_calibrated: ClassVar[bool] = True
    size_bias: ClassVar[float] = 1.3
    shrinkage: float = 0.5

    @classmethod
    @override
    def from_settings(cls, settings: Settings) -> Head:
        return cls(shrinkage=settings.lda_shrinkage, original_weight=settings.original_weight)

    @override
    def choice(self, chosen_by: ChosenBy) -> HeadChoice:
        return HeadChoice(
            head="lda", strength=self.shrinkage, name_weight=None, chosen_by=chosen_by
        )

    @override
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedInClosedForm:
        return LdaSystem(vectors, labels).solve(self)


class LdaSystem:
    """The principal axes of the scatter within classes, from which any shrinkage is quick."""

    def __init__(self, vectors: np.ndarray, labels: np.ndarray) -> None:
        vectors = vectors.astype(np.float64, copy=False)
        self._means = class_means(vectors, labels)
        residuals, rows = vectors - self._means[labels], rows_to_hold_out(labels)
        self._values, self._axes = principal_axes(residuals)
        self._level = max(self._values.sum() / vectors.shape[1], 1e-18)
        self._labels, self._residuals = labels[rows], residuals[rows]
        self._along = self._residuals @ self._axes.T
        counts = np.bincount(labels)[self._labels]
        self._growth = counts / (counts - 1)
        """How much farther an example is from its class's mean once it is left out."""

    def solve(self, head: LdaHead) -> FittedInClosedForm:
        """Fit with the head's shrinkage."""
        # The inverse of the shrunk scatter is (I - axes.T @ diag(discount) @ axes) / level.
        ratio = (1 - head.shrinkage) / (head.shrinkage * self._level)
        discount = ratio * self._values / (ratio * self._values + 1)
        rows = self._means - (self._means @ self._axes.T * discount) @ self._axes
        lengths = (rows * self._means).sum(-1)
        classes = np.arange(min(len(rows), 1000))
        scale = mean_margin(2 * self._means[classes] @ rows.T - lengths, classes)

        # Leaving an example out changes the scatter by rank one, which Sherman-Morrison undoes.
        labels, own = self._labels, (np.arange(len(self._labels)), self._labels)
        squared = np.square(self._residuals).sum(-1) - self._along**2 @ discount
        products = self._residuals @ rows.T
        towards = products[own][:, None] - products  # Each residual, on its mean less each other.
        apart = lengths[labels, None] + lengths - 2 * self._means[labels] @ rows.T
        distances, overlaps = squared[:, None] + 2 * towards + apart, squared[:, None] + towards
        distances[own], overlaps[own] = self._growth**2 * squared, self._growth * squared
        removed = ratio * self._growth
        distances += (removed / np.maximum(1 - removed * squared, 1e-12))[:, None] * overlaps**2
        layer = np.column_stack([2 * rows, -lengths]) / scale
        return FittedInClosedForm(head, layer, HeldOut(labels, -distances / scale))
