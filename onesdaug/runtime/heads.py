"""The ProtoNet head (Snell et al., 2017), with 1S-DAug's weighting of an image and its views.

Features are (images, 1 + views, width), with the original first.
"""

from __future__ import annotations

import numpy as np

from onesdaug.recipe import Settings


def view_weights(views: int, original_weight: float) -> np.ndarray:
    if views == 0:
        return np.ones(1)
    return np.array([original_weight, *[(1 - original_weight) / views] * views])


def prototypes(features: np.ndarray, labels: np.ndarray, settings: Settings) -> np.ndarray:
    """(classes, width), from support features and their class numbers, which count from 0."""
    merged = view_weights(features.shape[1] - 1, settings.original_weight) @ features
    return np.stack([merged[labels == label].mean(0) for label in range(labels.max() + 1)])


def logits(features: np.ndarray, centres: np.ndarray, settings: Settings) -> np.ndarray:
    """(queries, classes). Each view is scored, and it is the scores that are averaged."""
    features = features.astype(np.float64)
    if settings.metric == "cosine":
        scores = _unit(features) @ _unit(centres).T
    else:
        lengths = np.square(features).sum(-1, keepdims=True) + np.square(centres).sum(-1)
        scores = 2 * features @ centres.T - lengths
    weights = view_weights(features.shape[1] - 1, settings.original_weight)
    return weights @ scores / settings.temperature


def softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
