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


def best_over_second(scores: np.ndarray) -> np.ndarray:
    """Return how far the highest score is above the second highest, along the last axis."""
    if scores.shape[-1] == 1:
        return np.ones(scores.shape[:-1])
    best = np.partition(scores, -2)
    return best[..., -1] - best[..., -2]


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector along the last axis to length 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def spread_out(count: int, most: int) -> np.ndarray:
    """Return the numbers below `count`, or a sample of `most` of them that is always the same."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def ranks_in_class(labels: np.ndarray) -> np.ndarray:
    """Return how many earlier images have the same label, for each image."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of `rows.T @ rows` that can be above 0, and their vectors as rows."""
    if len(rows) < rows.shape[1] / 2:
        _, lengths, axes = np.linalg.svd(rows, full_matrices=False)
        return lengths**2, axes
    values, columns = np.linalg.eigh(rows.T @ rows)
    return np.maximum(values[-len(rows) :], 0), columns.T[-len(rows) :]


def class_means(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Average (images, width) vectors into (classes, width). `labels` number the classes from 0."""
    counts = np.bincount(labels)
    in_order = vectors[np.argsort(labels, kind="stable")]
    return np.add.reduceat(in_order, np.cumsum(counts) - counts) / counts[:, None]


def members_of(labels: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each class, in order. `labels` number the classes from 0."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
