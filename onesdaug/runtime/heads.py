"""The ProtoNet and FEAT heads, with 1S-DAug's weighting of an image and its views.

Features are (..., 1 + views, width), with the original first. Leading axes may count episodes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.recipe import Settings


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

    @classmethod
    def of(cls, bundle: Bundle, settings: Settings) -> Head:
        stored = bundle.manifest.graphs["encode"].head
        attention = bundle.arrays(stored) if stored else None
        return cls(settings.metric, settings.temperature, settings.original_weight, attention)

    def merge(self, features: np.ndarray) -> np.ndarray:
        """One vector an image: the weighted mean of the original and its views."""
        weights = view_weights(features.shape[-2] - 1, self.original_weight)
        return np.einsum("v,...vd->...d", weights.astype(features.dtype), features)

    def merge_queries(self, features: np.ndarray) -> np.ndarray:
        """One vector a query, whose `scores` rank classes as the mean score of its views does."""
        return self.merge(_unit(features) if self.metric == "cosine" else features)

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

    def scores(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        """(..., queries, classes), from merged queries: the logits, but for a constant a query."""
        if self.metric == "cosine":
            return queries @ _unit(prototypes).swapaxes(-1, -2) / self.temperature
        lengths = np.square(prototypes).sum(-1)[..., None, :]
        return (2 * (queries @ prototypes.swapaxes(-1, -2)) - lengths) / self.temperature

    def margins(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        """How far each merged query is from another class, in mean distances between prototypes."""
        scores = self.scores(queries, prototypes) * self.temperature
        points = _unit(prototypes) if self.metric == "cosine" else 2 * prototypes
        centred = points - points.mean(-2, keepdims=True)
        products = centred @ centred.swapaxes(-1, -2)
        lengths = np.diagonal(products, axis1=-2, axis2=-1)
        apart = np.sqrt(
            np.maximum(lengths[..., None] + lengths[..., None, :] - 2 * products, 1e-30)
        )
        # A boundary's distance is the lead over that class, divided by how fast the lead changes.
        best, classes = scores.argmax(-1)[..., None], prototypes.shape[-2]
        distances = (scores.max(-1, keepdims=True) - scores) / np.take_along_axis(apart, best, -2)
        np.put_along_axis(distances, best, np.inf, -1)
        unit = (
            apart.sum((-1, -2)) / (classes * (classes - 1)) / (1 if self.metric == "cosine" else 2)
        )
        return distances.min(-1) / unit[..., None]

    def fit(self, support: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The prototypes of one episode. `labels` number the classes of `support` from 0."""
        merged = self.merge_support(support.astype(np.float64))
        means = [merged[labels == label].mean(0) for label in range(labels.max() + 1)]
        return self.prototypes(np.stack(means))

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


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
