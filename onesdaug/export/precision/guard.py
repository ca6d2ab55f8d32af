"""Choosing the layers that stay in 8 bits, so that the graph meets its tolerance."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from onesdaug.export.precision.mixing import LayerGroup

Measure = Callable[[Sequence[LayerGroup]], float]
"""A function that gives the error of the graph with these layers in 8 bits."""
_AIM = 0.95
"""The share of the tolerance to aim for. Aiming a little under it saves a round."""


def harm_of(
    choices: Sequence[LayerGroup], measure: Measure, groups: int
) -> dict[LayerGroup, float]:
    """Estimate the squared error that each layer group adds to the graph's output in 8 bits.

    `choices` is cut into `groups` runs of neighbours. Each run is measured alone, and its error is
    shared among its members by the noise that each is expected to add. A small graph can afford a
    run for each member.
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
    """Return the layer groups that can stay in 8 bits within the tolerance, which may be none.

    `excess` gives the error divided by the tolerance. Its last call is on the returned groups,
    unless there are none. Layers leave 8 bits in the order of their harm for each operation that
    they save. `harm` is costly, and is called only if a layer must leave.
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
