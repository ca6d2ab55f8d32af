"""Finding the examples of a class that are near copies of each other, or that only look alike.

A near copy, such as the next frame of a still scene, tells a head nothing new, so those are merged.
Look-alikes, such as a hand-held burst, do teach it something. But each would give away the answer
if another were held out, so they are merged only to measure the head.
"""

from __future__ import annotations

import math

import numpy as np

from onesdaug.fewshot.vectors import class_means, members_of, spread_out

_COPY = 0.01
"""The radius of a near copy, as a share of the class's distance to the cohort."""
OF_NEAREST_CLASS, OF_UNRELATED = 0.42, 0.22
"""The radius of a look-alike, as shares of the distances to the nearest class and to the cohort."""
_BURST, _OF_BURST = 4, 0.6
"""A group smaller than a burst may be alike by chance, so it gets this share of the radius."""
_BLOCK = 512
"""The most examples of a class that are compared with each other. Copies are seldom far apart."""


def group_copies(vectors: np.ndarray, labels: np.ndarray, cohort: np.ndarray | None) -> np.ndarray:
    """Return a number for each vector of length 1, which only its near copies share.

    The numbers count up from 0 in the order of the examples. `cohort` is the mean of the features
    of unrelated pictures.
    """
    means = class_means(vectors, labels)
    levels = np.ones(len(means)) if cohort is None else 1 - means @ cohort
    return _groups(vectors, labels, _COPY * levels)


def group_lookalikes(
    vectors: np.ndarray, labels: np.ndarray, cohort: np.ndarray | None
) -> np.ndarray:
    """Do what `group_copies` does, for vectors that are close beside the gaps between classes."""
    means = class_means(vectors, labels)
    others = spread_out(len(means), _BLOCK)
    apart = 1 - means @ means[others].T
    apart[others, np.arange(len(others))] = 1
    radii = OF_NEAREST_CLASS * apart.min(1)
    if cohort is not None:
        radii = np.minimum(radii, OF_UNRELATED * (1 - means @ cohort))
    return _groups(vectors, labels, radii)


def _groups(vectors: np.ndarray, labels: np.ndarray, radii: np.ndarray) -> np.ndarray:
    first = np.arange(len(labels))
    for radius, members in zip(np.maximum(radii, 1e-6), members_of(labels), strict=True):
        if len(members) > 1:
            for rows in np.array_split(members, math.ceil(len(members) / _BLOCK)):
                first[rows] = rows[_first_copies(vectors[rows], radius)]
    return np.unique(first, return_inverse=True)[1]


def _first_copies(vectors: np.ndarray, radius: float) -> np.ndarray:
    """Return each vector's first near copy, which may be itself.

    Each group lies around one vector, the most crowded first, so a slow pan is not one long chain.
    """
    distances, first = 1 - vectors @ vectors.T, np.arange(len(vectors))
    np.fill_diagonal(distances, np.inf)
    free = distances.min(1) < radius
    for reach, least in ((radius, _BURST), (radius * _OF_BURST, 2)):
        closeness = np.maximum(reach - distances, 0)
        crowding = closeness @ free * free
        for centre in np.argsort(-crowding, kind="stable")[: np.count_nonzero(crowding)]:
            group = free & (closeness[centre] > 0)
            group[centre] = True
            if free[centre] and group.sum() >= least:
                first[group], free[group] = group.argmax(), False
    return first
