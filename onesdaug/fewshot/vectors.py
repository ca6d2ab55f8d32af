"""Arithmetic on feature vectors and scores that all heads share."""

from __future__ import annotations

import numpy as np


def view_weights(views: int, original_weight: float) -> np.ndarray:
    """Return the weights of an image and then each of its views. They add up to 1."""
    if views == 0:
        return np.ones(1)
    return np.array([original_weight, *[(1 - original_weight) / views] * views])


def gated(margins: np.ndarray, gate: float) -> np.ndarray:
    """Return which queries get views: those with a margin under the gate, or all at gate 1."""
    return (margins < gate) | (gate >= 1)


def softmax(scores: np.ndarray) -> np.ndarray:
    """Turn logits into probabilities along the last axis."""
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector along the last axis to length 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def class_means(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Average (images, width) vectors into (classes, width). `labels` number the classes from 0."""
    counts = np.bincount(labels)
    in_order = vectors[np.argsort(labels, kind="stable")]
    return np.add.reduceat(in_order, np.cumsum(counts) - counts) / counts[:, None]
