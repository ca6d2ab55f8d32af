"""The student's linear layer, in closed form."""

from __future__ import annotations

import numpy as np

_BLOCK = 4096
_PENALTIES = np.logspace(-4, 1, 11)


def fit_projection(
    features: np.ndarray, targets: np.ndarray, *, same_space: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights and bias of a ridge regression. The tables are read a block at a time.

    The penalty is chosen by generalised cross-validation. With `same_space`, the first features are
    the teacher's own of the original image, and the fit is shrunk towards them and not towards 0.
    """
    count, width = features.shape
    mean, target_mean = features.mean(0, np.float64), targets.mean(0, np.float64)
    moments = np.zeros((width + targets.shape[1],) * 2)
    for start in range(0, count, _BLOCK):
        rows = slice(start, start + _BLOCK)
        both = np.hstack([features[rows] - mean, targets[rows] - target_mean])
        moments += both.T @ both / count
    gram, cross = moments[:width, :width], moments[:width, width:]
    base = np.eye(*cross.shape) * same_space
    base *= np.sum(base * cross) / max(np.sum(base * (gram @ base)), 1e-30)
    left = np.trace(moments[width:, width:]) - np.sum(base * cross)

    # The floor keeps a feature that hardly varies in the pool from getting a huge weight.
    spread = np.sqrt(np.diag(gram) + 0.01 * np.median(np.diag(gram)) + 1e-12)[:, None]
    values, axes = np.linalg.eigh(gram / spread / spread.T)
    values, along = np.maximum(values, 0), axes.T @ ((cross - gram @ base) / spread)

    def error(penalty: float) -> float:
        explained = np.square(along).sum(1) @ ((values + 2 * penalty) / (values + penalty) ** 2)
        return float(left - explained) / (count - np.sum(values / (values + penalty))) ** 2

    weights = base + axes @ (along / (values + min(_PENALTIES, key=error))[:, None]) / spread
    return weights.T, target_mean - mean @ weights
