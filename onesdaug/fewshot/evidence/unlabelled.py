"""Using unlabelled images to correct where each class's few examples put its centre.

Labels spread over a graph of nearest neighbours, as in Zhu and Ghahramani (2002), by a random walk
that may stop at each step. A class gets only the images that are connected to its examples, so no
share of the classes is assumed. Images of other things are mostly each other's neighbours, and
their walks stop before they reach an example. A pool that holds nothing like the examples is not
used.
"""

from __future__ import annotations

import math

import numpy as np

from onesdaug.fewshot.vectors import class_means, ranks_in_class, spread_out, unit

NEIGHBOURS = 10
CONTINUE_PROBABILITY = 0.9
"""The probability that a walk takes another step."""
WEIGHT = 2.0
"""At one shot, how many examples an image counts as if every walk from it reaches one class."""
_OUTLIER_FACTORS = 1.2, 1.4
"""The pool is trusted fully below the first, and not at all above the second."""
_MOST_EXAMPLES, _BLOCK, _LOCAL = 2000, 1024, 3


def class_shifts(examples: np.ndarray, labels: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Return (classes, width): how far the pool moves each class's mean of features of length 1."""
    examples, pool, counts = unit(examples), unit(pool), np.bincount(labels)
    some = ranks_in_class(labels) < max(1, _MOST_EXAMPLES // len(counts))
    if not (trust := _belonging(examples[some], pool)):
        return np.zeros((len(counts), examples.shape[1]), np.float32)
    reached = _reached(examples[some], labels[some], pool)
    purity = reached / np.maximum(reached.sum(1, keepdims=True), 1e-12)
    # Several examples are reached more often than one, and need less correcting.
    weights = WEIGHT * reached * purity**2 / counts
    means, totals = class_means(examples, labels), weights.sum(0)[:, None]
    shifts = (weights.T @ pool - totals * means) / (counts[:, None] + totals)
    return (trust * shifts).astype(np.float32)


def shifted(support: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Turn features of (images, 1 + views, width) by a shift for each image. Lengths are kept."""
    return unit(unit(support) + shifts[:, None]) * np.linalg.norm(support, axis=-1, keepdims=True)


def _belonging(examples: np.ndarray, pool: np.ndarray) -> float:
    """Return from 0 to 1 how well the examples would pass for members of the pool.

    An example's local outlier factor (Breunig et al., 2000) is its distance to its nearest pool
    images, over theirs to their own. All classes share one value, since moving only some of them
    would favour those.
    """
    if len(pool) <= _LOCAL:
        return 0.0
    away = 1 - examples[spread_out(len(examples), _BLOCK // _LOCAL)] @ pool.T
    nearest = np.argpartition(away, _LOCAL)[:, :_LOCAL]
    theirs = np.partition(1 - pool[nearest.ravel()] @ pool.T, _LOCAL)[:, : _LOCAL + 1]
    usual = theirs.reshape(len(away), -1).sum(1) / _LOCAL**2  # Each is at 0 from itself.
    factors = np.take_along_axis(away, nearest, 1).mean(1) / np.maximum(usual, 1e-9)
    return float(np.interp(np.median(factors), _OUTLIER_FACTORS, (1, 0)))


def _reached(examples: np.ndarray, labels: np.ndarray, pool: np.ndarray) -> np.ndarray:
    """Return (pool, classes): the probability that a walk from each image ends at each class."""
    size, points = len(pool), np.vstack([pool, examples]).astype(np.float32)
    nearest = _nearest(unit(points - points.mean(0)))
    starts, ends = np.indices(nearest.shape)[0].ravel(), nearest.ravel()
    strengths = np.tile(1 / np.arange(1, nearest.shape[1] + 1, dtype=np.float32), len(points))
    columns = np.concatenate([np.arange(size), size + labels])  # A class's examples share one.
    steps = np.zeros((size, columns.max() + 1), np.float32)
    for here, there in ((starts, ends), (ends, starts)):
        free = here < size
        np.add.at(steps, (here[free], columns[there[free]]), strengths[free])
    steps /= steps.sum(1, keepdims=True)
    system = steps[:, :size]
    system *= -CONTINUE_PROBABILITY
    system[np.diag_indices(size)] += 1
    return np.maximum(np.linalg.solve(system, steps[:, size:]), 0)


def _nearest(points: np.ndarray) -> np.ndarray:
    """Return the rows of each point's nearest others, the nearest first."""
    count, found = min(NEIGHBOURS, len(points) - 1), []
    for rows in np.array_split(np.arange(len(points)), math.ceil(len(points) / _BLOCK)):
        away = -points[rows] @ points.T
        away[np.arange(len(rows)), rows] = np.inf
        near = np.argpartition(away, count - 1)[:, :count]
        found.append(np.take_along_axis(near, np.take_along_axis(away, near, 1).argsort(), 1))
    return np.vstack(found)
