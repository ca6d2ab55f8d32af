"""The one error measure by which a graph or an engine is compared with its original model.

A probe is a set of sample inputs, with the outputs that the original model gave for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from onesdaug.bundle.manifest import Graph

Arrays = Mapping[str, np.ndarray]
UNGUIDED = "unguided_"
"""In a probe, the name prefix of an output computed from the conditioned branch alone."""


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the norm of the difference over the norm of the expected values about their mean.

    Measuring about the mean makes a solid colour score at least 1 against any picture. Pictures are
    forgiven one grey level, which rounding alone can cause.
    """
    difference = np.abs(actual.astype(np.float64) - expected)
    if not np.isfinite(difference).all():
        return math.inf
    if expected.dtype == np.uint8:
        difference = np.maximum(difference - 1, 0)
    spread = float(np.linalg.norm(expected - expected.mean(dtype=np.float64)))
    return float(np.linalg.norm(difference)) / max(spread, 1e-12)


def worst_error(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> float:
    """Return the largest `relative_error` among the expected outputs."""
    return max(relative_error(actual[name], value) for name, value in expected.items())


def probe_error(run: Callable[[Arrays], Arrays], graph: Graph, probe: Arrays, batch: int) -> float:
    """Return the worst error on a probe's first `batch` images.

    The graph runs once with each number of guidance branches that it takes.
    """
    branched = any(spec.branched for spec in graph.inputs.values())
    cases = (split_probe(graph, probe, batch, branches) for branches in (2, 1)[: 1 + branched])
    return max(worst_error(run(inputs), expected) for inputs, expected in cases)


def split_probe(
    graph: Graph, probe: Arrays, batch: int, branches: int = 2
) -> tuple[Arrays, Arrays]:
    """Return a probe's inputs and expected outputs, cut to `batch` images and `branches`."""
    arrays = {}
    for name, spec in graph.tensors.items():
        if name in probe:
            array = probe.get(UNGUIDED + name, probe[name]) if branches == 1 else probe[name]
            array = (
                array.take(range(2 - branches, 2), int(spec.batched)) if spec.branched else array
            )
            arrays[name] = array[:batch] if spec.batched else array
    inputs = {name: arrays.pop(name) for name in graph.inputs}
    return inputs, arrays
