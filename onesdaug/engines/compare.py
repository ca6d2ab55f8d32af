"""The one measure by which a graph or an engine is held to its original model."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from onesdaug.bundle import Graph


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The size of the difference over the size of the expected values about their mean.

    Measuring about the mean makes a solid colour score at least 1 against any picture. Pictures
    are forgiven one grey level, which rounding alone can cause.
    """
    difference = np.abs(actual.astype(np.float64) - expected)
    if not np.isfinite(difference).all():
        return math.inf
    if expected.dtype == np.uint8:
        difference = np.maximum(difference - 1, 0)
    spread = float(np.linalg.norm(expected - expected.mean(dtype=np.float64)))
    return float(np.linalg.norm(difference)) / max(spread, 1e-12)


def worst_error(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> float:
    return max(relative_error(actual[name], value) for name, value in expected.items())


def split_probe(
    graph: Graph, probe: Mapping[str, np.ndarray], batch: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The inputs and expected outputs of a probe's first `batch` images."""
    arrays = {
        name: probe[name][:batch] if spec.batched else probe[name]
        for name, spec in graph.tensors.items()
        if name in probe
    }
    inputs = {name: arrays.pop(name) for name in graph.inputs}
    return inputs, arrays
