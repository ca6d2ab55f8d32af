"""ProtoNet (Snell et al., 2017): a query belongs to the class whose mean is nearest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.formulas import ScoreFormula
from onesdaug.fewshot.heads.base import FittedHead, Head, TrainedClasses, Weights
from onesdaug.fewshot.vectors import class_means, members_of, softmax, unit

_BLOCK = 256
"""The number of prototypes whose distances to all others are held in memory at once."""


@dataclass(frozen=True)
class PrototypeHead(Head):
    """Averages support features over their views, and query logits over theirs, as 1S-DAug does."""

    name: ClassVar[str] = "protonet"
    takes_weights: ClassVar[bool] = True
    size_bias: ClassVar[float] = 1.3
    metric: Literal["euclidean", "cosine"] = "euclidean"

    @classmethod
    @override
    def from_settings(cls, settings: Settings) -> Head:
        return cls(**settings.model_dump(include={"metric", "temperature", "original_weight"}))

    @override
    def with_weights(self, weights: Weights, classes: TrainedClasses) -> Head:
        """Return FEAT if the encoder came with its weights."""
        return FeatHead(attention=weights, **vars(self)) if weights and not classes else self

    @override
    def merge_support(self, features: np.ndarray) -> np.ndarray:
        return self.merge(features)

    @override
    def merge_queries(self, features: np.ndarray) -> np.ndarray:
        # The score of this mean ranks the classes as the mean of the views' scores does.
        return self.merge(unit(features) if self.metric == "cosine" else features)

    @override
    def condense(self, support: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's mean, which serves for its examples because merging is linear."""
        means = np.array([support[rows].mean(0, np.float64) for rows in members_of(labels)])
        return means, np.arange(len(means))

    @override
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedPrototypes:
        return self.fit_means(class_means(vectors, labels))

    @override
    def fit_episodes(self, vectors: np.ndarray, names: np.ndarray | None = None) -> FittedHead:
        return self.fit_means(vectors.mean(-2))

    def fit_means(self, means: np.ndarray) -> FittedPrototypes:
        """Make the prototypes from (..., classes, width), each class's mean merged vector."""
        return FittedPrototypes(self, means)


@dataclass(frozen=True, kw_only=True)
class FeatHead(PrototypeHead):
    """FEAT (Ye et al., 2020): one attention layer, trained with the encoder, moves each mean."""

    name: ClassVar[str] = "feat"
    attention: Mapping[str, np.ndarray]
    """The layer's weights, under the names of FEAT's checkpoints."""

    @override
    def merge_support(self, features: np.ndarray) -> np.ndarray:
        """Return each image's merged features, followed by their attention query and value.

        The projections are linear, so they can run once an image and not once an episode.
        """
        merged, weights = self.merge(features), self.attention
        flat = merged.reshape(-1, merged.shape[-1])
        query = flat @ (weights["w_qs.weight"].T @ weights["w_ks.weight"])
        value = flat @ (weights["fc.weight"] @ weights["w_vs.weight"]).T + weights["fc.bias"]
        return np.hstack([flat, query, value]).reshape(*merged.shape[:-1], -1)

    @override
    def fit_means(self, means: np.ndarray) -> FittedPrototypes:
        means, query, value = np.split(means, 3, -1)
        summed = means + softmax(query @ means.swapaxes(-1, -2) / means.shape[-1] ** 0.5) @ value
        centred = summed - summed.mean(-1, keepdims=True)
        normal = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5)
        points = normal * self.attention["layer_norm.weight"] + self.attention["layer_norm.bias"]
        return FittedPrototypes(self, points)


@dataclass(frozen=True, eq=False)
class FittedPrototypes(FittedHead):
    """One point for each class, which queries are compared with."""

    head: PrototypeHead
    points: np.ndarray
    """(..., classes, width). Leading axes count episodes."""

    @override
    def scores(self, queries: np.ndarray) -> np.ndarray:
        points, temperature = self.points, self.head.temperature
        if self.head.metric == "cosine":
            return queries @ unit(points).swapaxes(-1, -2) / temperature
        lengths = np.square(points).sum(-1)[..., None, :]
        return (2 * (queries @ points.swapaxes(-1, -2)) - lengths) / temperature

    @override
    def formula(self) -> ScoreFormula:
        temperature, centre = self.head.temperature, self.points.mean(0)
        if self.head.metric == "cosine":
            return ScoreFormula(unit(self.points) / temperature, np.zeros(len(self.points)))
        points = self.points - centre
        bias = -np.square(points).sum(-1) / temperature
        return ScoreFormula(2 * points / temperature, bias, takes_unit=False, centre=centre)

    @override
    def logits(self, features: np.ndarray) -> np.ndarray:
        scores = super().logits(features)
        if self.head.metric == "cosine":
            return scores
        lengths = np.square(features.astype(np.float64)).sum(-1, keepdims=True)
        return scores - self.head.merge(lengths) / self.head.temperature

    @override
    def margins(self, queries: np.ndarray) -> np.ndarray:
        """Return each query's distance to the nearest class boundary, over the classes' spacing."""
        scores = self.scores(queries) * self.head.temperature
        points = unit(self.points) if self.head.metric == "cosine" else 2 * self.points
        # A boundary's distance is the margin over that class, divided by how fast it changes.
        best = scores.argmax(-1)[..., None]
        apart = _distances(np.take_along_axis(points, best, -2), points)
        distances = (scores.max(-1, keepdims=True) - scores) / apart
        np.put_along_axis(distances, best, np.inf, -1)
        return distances.min(-1) / self._spacing[..., None]

    @cached_property
    def _spacing(self) -> np.ndarray:
        """The mean distance between two prototypes."""
        points = unit(self.points) if self.head.metric == "cosine" else self.points
        classes = points.shape[-2]
        blocks = np.array_split(points, math.ceil(classes / _BLOCK), -2)
        total = sum(_distances(block, points).sum((-1, -2)) for block in blocks)
        return total / (classes**2 - classes)


def _distances(some: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance from each of `some` to each of `points`, kept just above 0."""
    centre = points.mean(-2, keepdims=True)
    some, points = some - centre, points - centre
    lengths = np.square(some).sum(-1)[..., None] + np.square(points).sum(-1)[..., None, :]
    return np.sqrt(np.maximum(lengths - 2 * (some @ points.swapaxes(-1, -2)), 1e-30))
