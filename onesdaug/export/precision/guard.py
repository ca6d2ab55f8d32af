"""Choosing the layers that stay in 8 bits, so that the graph meets its tolerance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from onesdaug.export.precision.mixing import LayerGroup

Measure = Callable[[Sequence[LayerGroup]], float]
"""The error of the graph with these layers in 8 bits."""
_AIM = 0.95
"""Of the tolerance. Aiming a little under it saves a round."""


def harm_of(
    choices: Sequence[LayerGroup], measure: Measure, groups: int
) -> dict[LayerGroup, float]:
    """The squared error that each choice adds to the graph's output.

    Each of `groups` runs of neighbouring layers is measured alone, and its error is shared among
    them by the noise that each is expected to add. A small graph affords a group for each layer.
    """
    harm: dict[LayerGroup, float] = {}
    for numbers in np.array_split(np.arange(len(choices)), min(groups, len(choices))):
        group = [choices[number] for number in numbers]
        error, noise = min(measure(group), 1e6), sum(one.noise + 1e-30 for one in group)
        harm |= {one: error**2 * (one.noise + 1e-30) / noise for one in group}
    return harm


def keep_within_tolerance(
    choices: Sequence[LayerGroup], excess: Measure, harm: Callable[[], dict[LayerGroup, float]]
) -> list[LayerGroup]:
    """The choices that stay in 8 bits, which may be none.

    `excess` is the error over the tolerance, and its last call is for the answer unless that is
    empty. Layers leave in the order of their harm for each operation that they save. `harm` is
    costly, and is called only if a layer must leave.
    """
    kept = list(choices)
    if not kept or (over := excess(kept)) <= 1:
        return kept
    harms = harm()
    kept.sort(key=lambda one: harms[one] / one.share)
    while kept and over > 1:
        # Squared errors of independent roundings add up, which says how many layers must leave.
        remaining = sum(harms[one] for one in kept)
        wanted = remaining * ((_AIM / over) ** 2 if math.isfinite(over) else 0.25)
        remaining -= harms[kept.pop()]
        while kept and remaining > wanted:
            remaining -= harms[kept.pop()]
        over = excess(kept) if kept else 0
    return kept
