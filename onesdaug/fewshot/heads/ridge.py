"""Ridge regression of one-hot labels on features of length 1, around a prior from class names."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.confidence import mean_margin
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.evidence.names import (
    PRIOR_SHARPNESS,
    name_prior,
    trust_in_names,
    trust_in_pair,
)
from onesdaug.fewshot.formulas import ScoreFormula
from onesdaug.fewshot.head_fit import ChosenBy, HeadChoice
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.held_out import HeldOut, row_limit, rows_to_hold_out
from onesdaug.fewshot.heads.linear import FittedInClosedForm
from onesdaug.fewshot.vectors import class_means, principal_axes, spread_out

_BLOCK = 2048
"""The number of examples whose prior for every class is held in memory at once."""
_VIEW_WEIGHT = 0.55
"""How many examples a lone example's view counts as. Those of two count half as much together."""


@dataclass(frozen=True, kw_only=True)
class RidgeHead(Head):
    """Fits what the names leave unexplained of the labels. Every class has the same weight."""

    name: ClassVar[str] = "ridge"
    always_calibrated: ClassVar[bool] = True
    uses_names: ClassVar[bool] = True
    penalty: float = 0.1
    """As a share of the examples' mean squared distance from their centre."""
    names: np.ndarray | None = None
    name_weight: float | None = None
    """The weight of the names' prior, from 0 to 1. By default, how well they fit the examples."""
    light_views: LightViews | None = None

    @classmethod
    @override
    def from_settings(cls, settings: Settings) -> Head:
        return cls(penalty=settings.ridge_penalty, original_weight=settings.original_weight)

    @override
    def with_names(self, names: np.ndarray | None) -> RidgeHead:
        return replace(self, names=names)

    @override
    def with_light_views(self, views: LightViews | None) -> RidgeHead:
        return replace(self, light_views=views)

    @override
    def among(self, kept: np.ndarray) -> RidgeHead:
        rows = np.where(kept, np.cumsum(kept) - 1, -1)
        return self.with_light_views(self.light_views and self.light_views.renumbered(rows))

    @override
    def choice(self, chosen_by: ChosenBy) -> HeadChoice:
        weight = None if self.names is None else self.name_weight
        return HeadChoice(
            head="ridge", strength=self.penalty, name_weight=weight, chosen_by=chosen_by
        )

    @override
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedRidge:
        return RidgeSystem(vectors, labels, self.names, self.light_views).solve(self)


@dataclass(frozen=True, eq=False)
class FittedRidge(FittedInClosedForm):
    """The regression's solution."""

    head: RidgeHead
    examples_margin: float
    """The `mean_margin` of the regression's predictions, which the scores are divided by."""

    @override
    def scores(self, queries: np.ndarray) -> np.ndarray:
        scores, head = super().scores(queries), self.head
        if head.names is None or not head.name_weight:
            return scores
        return scores + head.name_weight / self.examples_margin * name_prior(queries, head.names)

    @override
    def formula(self) -> ScoreFormula:
        linear, head = super().formula(), self.head
        if head.names is None or not head.name_weight:
            return linear
        weight = head.name_weight / self.examples_margin
        return replace(linear, prior_rows=PRIOR_SHARPNESS * head.names, prior_weight=weight)


class RidgeSystem:
    """The examples' principal axes, from which any penalty and weight of names is quick.

    Each light view is a row too. It holds the change from its example, and asks that the scores
    stay the same. So it adds nothing to the weight of that example, or of its class.
    """

    def __init__(
        self,
        vectors: np.ndarray,
        labels: np.ndarray,
        names: np.ndarray | None,
        views: LightViews | None = None,
        most_held_out: int | None = None,
    ) -> None:
        vectors, counts = vectors.astype(np.float64, copy=False), np.bincount(labels)
        self._count, classes = len(labels), len(counts)
        weights = (self._count / classes / counts)[labels]
        means = class_means(vectors, labels)
        self._centre = means.mean(0)
        weighted = (vectors - self._centre) * np.sqrt(weights)[:, None]
        self._spread = max(np.einsum("nd,nd->", weighted, weighted) / self._count, 1e-12)
        owners, changes, prior_changes = _view_rows(views, labels, names, vectors.shape[1])
        view_rows = changes.reshape(-1, vectors.shape[1])
        self._values, self._axes = principal_axes(np.vstack([weighted, view_rows]))
        self._of_labels = self._axes @ (means - self._centre).T * (self._count / classes)

        self.held_rows = rows_to_hold_out(labels, most_held_out)
        """The examples that get leave-one-out scores."""
        sample = spread_out(self._count, row_limit(labels))
        self._held_weights = weights[self.held_rows]
        _, self._held_owners, own = np.intersect1d(self.held_rows, owners, return_indices=True)
        self._views_along, self._views_prior = changes[own] @ self._axes.T, prior_changes[own]
        rows = np.concatenate([self.held_rows, sample])
        self._labels, self._along = labels[rows], (vectors[rows] - self._centre) @ self._axes.T
        self._prior, self._prior_mean = np.zeros((len(rows), classes)), np.zeros(classes)
        self._of_prior, self.trust = np.zeros_like(self._of_labels), 0.0
        if names is not None:
            self._prior = name_prior(vectors[rows], names)
            self.trust = trust_in_names(self._prior[len(self.held_rows) :], labels[sample])
            if classes == 2:
                self.trust = max(self.trust, trust_in_pair(means, names))
            products = view_rows.T @ prior_changes.reshape(-1, classes)
            for block in np.array_split(np.arange(self._count), math.ceil(self._count / _BLOCK)):
                prior = name_prior(vectors[block], names) * weights[block, None]
                products += (vectors[block] - self._centre).T @ prior
                self._prior_mean += prior.sum(0) / self._count
            self._of_prior = self._axes @ products

    def solve(self, head: RidgeHead) -> FittedRidge:
        """Fit with the head's penalty and weight of names."""
        weight = self.trust if head.name_weight is None else head.name_weight
        inverse = 1 / (self._values + head.penalty * self._spread)
        slopes = inverse[:, None] * (self._of_labels - weight * self._of_prior)
        intercept = 1 / len(self._prior_mean) - weight * self._prior_mean
        fitted, held = self._along @ slopes + intercept + weight * self._prior, len(self.held_rows)
        scale = mean_margin(fitted[held:], self._labels[held:])

        labels, variance = self._labels[:held], 1 / self._count + self._along[:held] ** 2 @ inverse
        targets = labels[:, None] == np.arange(len(intercept))
        errors, own, along = fitted[:held] - targets, self._held_owners, self._views_along
        # First take an example's views out of the fit, by Woodbury's identity, and then itself.
        overlaps = along * inverse @ self._along[own, :, None]
        unexplained = np.eye(along.shape[1]) - along * inverse @ along.swapaxes(1, 2)
        pulls = np.linalg.solve(unexplained, overlaps)
        errors[own] += (pulls * (along @ slopes + weight * self._views_prior)).sum(1)
        variance[own] += (pulls * overlaps).sum((1, 2))
        kept = np.maximum(1 - self._held_weights * variance, 1e-12)  # One less the leverage.
        left_out = targets + errors / kept[:, None]

        rows = slopes.T @ self._axes
        return FittedRidge(
            replace(head, name_weight=weight),
            np.column_stack([rows, intercept - rows @ self._centre]) / scale,
            HeldOut(labels, left_out / scale),
            scale,
        )


def _view_rows(
    views: LightViews | None, labels: np.ndarray, names: np.ndarray | None, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the views' owners, and the weighted changes in their features and in their prior.

    The changes are (owners, kinds, width) and (owners, kinds, classes).
    """
    owners = views.owners if views else np.zeros(0, int)
    vectors = views.vectors if views else np.zeros((0, 1, width))
    prior = np.zeros((*vectors.shape[:2], labels.max() + 1))
    if names is not None:
        prior = name_prior(vectors, names)
    shares = _VIEW_WEIGHT / np.bincount(labels[owners])[labels[owners]] ** 2
    changes = (
        (one[:, 1:] - one[:, :1]) * np.sqrt(shares)[:, None, None] for one in (vectors, prior)
    )
    return owners, next(changes), next(changes)
