"""The ProtoNet and FEAT heads, with 1S-DAug's weighting of an image and its views.

Features are (..., 1 + views, width), with the original first. Leading axes may count episodes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

_BLOCK = 256


def view_weights(views: int, original_weight: float) -> np.ndarray:
    if views == 0:
        return np.ones(1)
    return np.array([original_weight, *[(1 - original_weight) / views] * views])


@dataclass(frozen=True)
class Head:
    metric: Literal["euclidean", "cosine"] = "euclidean"
    temperature: float = 1.0
    original_weight: float = 0.5
    attention: Mapping[str, np.ndarray] | None = None
    """FEAT's weights (Ye et al., 2020). Without them this is ProtoNet (Snell et al., 2017)."""

    @property
    def name(self) -> str:
        return "feat" if self.attention else "protonet"

    def merge(self, features: np.ndarray) -> np.ndarray:
        """One vector an image: the weighted mean of the original and its views."""
        weights = view_weights(features.shape[-2] - 1, self.original_weight)
        return np.einsum("v,...vd->...d", weights.astype(features.dtype), features)

    def merge_queries(self, features: np.ndarray) -> np.ndarray:
        """One vector a query, whose `scores` rank classes as the mean score of its views does."""
        return self.merge(unit(features) if self.metric == "cosine" else features)

    def merge_support(self, features: np.ndarray) -> np.ndarray:
        """One vector a support image, to be averaged over its class.

        FEAT's projections are linear, so they are joined on here, once an image and not an episode.
        """
        merged, weights = self.merge(features), self.attention
        if weights is None:
            return merged
        flat = merged.reshape(-1, merged.shape[-1])
        asking = flat @ (weights["w_qs.weight"].T @ weights["w_ks.weight"])
        value = flat @ (weights["fc.weight"] @ weights["w_vs.weight"]).T + weights["fc.bias"]
        return np.hstack([flat, asking, value]).reshape(*merged.shape[:-1], -1)

    def prototypes(self, means: np.ndarray) -> np.ndarray:
        """(..., classes, width), from each class's mean of `merge_support`."""
        if self.attention is None:
            return means
        means, asking, value = np.split(means, 3, -1)
        summed = means + softmax(asking @ means.swapaxes(-1, -2) / means.shape[-1] ** 0.5) @ value
        centred = summed - summed.mean(-1, keepdims=True)
        normal = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5)
        return normal * self.attention["layer_norm.weight"] + self.attention["layer_norm.bias"]

    def from_shots(self, merged: np.ndarray) -> np.ndarray:
        """The prototypes of episodes, from (..., classes, shots, width) of `merge_support`."""
        return self.prototypes(merged.mean(-2))

    def scores(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        """(..., queries, classes), from merged queries: the logits, but for a constant a query."""
        if self.metric == "cosine":
            return queries @ unit(prototypes).swapaxes(-1, -2) / self.temperature
        lengths = np.square(prototypes).sum(-1)[..., None, :]
        return (2 * (queries @ prototypes.swapaxes(-1, -2)) - lengths) / self.temperature

    def spacing(self, prototypes: np.ndarray) -> np.ndarray:
        """The mean distance between two prototypes."""
        points = unit(prototypes) if self.metric == "cosine" else prototypes
        classes = points.shape[-2]
        blocks = np.array_split(points, math.ceil(classes / _BLOCK), -2)
        return sum(_apart(block, points).sum((-1, -2)) for block in blocks) / (classes**2 - classes)

    def margins(
        self, queries: np.ndarray, prototypes: np.ndarray, spacing: np.ndarray | None = None
    ) -> np.ndarray:
        """How far each merged query is from another class, in units of the `spacing`."""
        scores = self.scores(queries, prototypes) * self.temperature
        points = unit(prototypes) if self.metric == "cosine" else 2 * prototypes
        # A boundary's distance is the lead over that class, divided by how fast the lead changes.
        best = scores.argmax(-1)[..., None]
        apart = _apart(np.take_along_axis(points, best, -2), points)
        distances = (scores.max(-1, keepdims=True) - scores) / apart
        np.put_along_axis(distances, best, np.inf, -1)
        spacing = self.spacing(prototypes) if spacing is None else spacing
        return distances.min(-1) / spacing[..., None]

    def fit(self, support: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The prototypes of one episode. `labels` number the classes of `support` from 0."""
        return self.prototypes(class_means(self.merge_support(support.astype(np.float64)), labels))

    def logits(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        """(queries, classes)."""
        queries = queries.astype(np.float64)
        scores = self.scores(self.merge_queries(queries), prototypes)
        if self.metric == "cosine":
            return scores
        return scores - self.merge(np.square(queries).sum(-1, keepdims=True)) / self.temperature

    def answers(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        """The class chosen for each merged query of (..., classes, queries, width)."""
        flat = queries.reshape(*queries.shape[:-3], -1, queries.shape[-1])
        return self.scores(flat, prototypes).argmax(-1).reshape(queries.shape[:-1])


def gated(margins: np.ndarray, gate: float) -> np.ndarray:
    """Which queries get views."""
    return (margins < gate) | (gate >= 1)


def softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def class_means(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    counts = np.bincount(labels)
    in_order = vectors[np.argsort(labels, kind="stable")]
    return np.add.reduceat(in_order, np.cumsum(counts) - counts) / counts[:, None]


def _apart(some: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The distance from each of `some` to each of `points`, and never quite 0."""
    centre = points.mean(-2, keepdims=True)
    some, points = some - centre, points - centre
    lengths = np.square(some).sum(-1)[..., None] + np.square(points).sum(-1)[..., None, :]
    return np.sqrt(np.maximum(lengths - 2 * (some @ points.swapaxes(-1, -2)), 1e-30))
