"""What a head learns from: labelled features, and whatever else is known of their classes.

Near copies, such as a burst or a file saved again, are merged. They tell a head no more than one of
them does, and each would give away the answer if another were held out. Nearness is relative to how
far apart the classes are, since all the frames of a fixed camera are alike. Examples of different
classes are never copies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onesdaug.fewshot import unknown
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.vectors import class_means, members_of, spread_out, unit

OF_NEAREST_CLASS, OF_UNRELATED = 0.42, 0.22
"""The radius of a copy, as shares of the distances to the nearest class and to the cohort."""
_BURST, _OF_BURST = 4, 0.6
"""A group smaller than a burst may be alike by chance, so it gets this share of the radius."""
_BLOCK = 512
"""The most examples of a class that are compared with each other. Copies are seldom far apart."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled features, and whatever else is known of their classes."""

    features: np.ndarray
    """(images, 1 + views, width)."""
    labels: np.ndarray
    """Each image's class, numbered from 0."""
    names: np.ndarray | None = None
    """(classes, width): the vectors of the classes' names."""
    unlabelled: np.ndarray | None = None
    validation: Examples | None = None
    references: np.ndarray | None = None
    """(pictures, width): the features of the reference pictures that `unknown` describes."""

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each image, which only its near copies share."""
        cohort = None if self.references is None else unit(self.references).mean(0)
        return group_copies(unit(self.features[:, 0]), self.labels, cohort)

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The row of the first image of each group."""
        return np.unique(self.groups, return_index=True)[1]

    @cached_property
    def distinct(self) -> Examples:
        """These examples, with each group of near copies replaced by its mean."""
        first = self.first_rows
        if len(first) == len(self.labels):
            return self
        means = class_means(self.features.reshape(len(self.labels), -1), self.groups)
        shape = len(first), *self.features.shape[1:]
        return replace(self, features=means.reshape(shape), labels=self.labels[first])

    def metric(self, head: Head) -> unknown.ClassDistance | None:
        """Return what measures an image's novelty, if there are references."""
        if self.references is None:
            return None
        return unknown.ClassDistance.relative(
            unit(head.merge(self.features)), self.labels, self.references
        )


@dataclass(frozen=True, eq=False)
class NamedExamples:
    """The examples that a predictor learns from, and whatever else is known of their classes."""

    features: np.ndarray
    """(images, 1 + views, width)."""
    labels: Sequence[str]
    files: Sequence[str] = ()
    """Each example's name, by which a prediction names its nearest."""
    classes: Iterable[str] | None = None
    """Their order, if it is not that of their first labels. It may have classes with no example."""
    names: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The vector of each class's name."""
    unlabelled: np.ndarray | None = None
    validation: NamedExamples | None = None
    accept: float | None = None
    """The share of known images that the threshold is to accept, if not nearly all."""
    fit: HeadFit | None = None
    """An earlier fit of all this under the same settings, with its `shifts`."""
    shifts: np.ndarray | None = None
    references: np.ndarray | None = None
    """The features of the reference pictures. Without them, `auto` refuses nothing."""
    as_published: bool = False
    """Whether the head gets every example, near copies too, as in the papers' episodes."""

    def numbered(self, classes: Sequence[str], *, names: bool) -> Examples:
        """Return all this as arrays, with labels numbered by `classes`, which all have examples."""
        numbers = {name: number for number, name in enumerate(classes)}
        validation = None
        if self.validation:
            labels = np.array([numbers.get(label, -1) for label in self.validation.labels])
            if (known := labels >= 0).any():
                validation = Examples(self.validation.features[known], labels[known])
        named = names and numbers.keys() <= self.names.keys()
        return Examples(
            self.features,
            np.array([numbers[label] for label in self.labels], int),
            np.array([self.names[name] for name in classes]) if named else None,
            self.unlabelled,
            validation,
            self.references,
        )


def group_copies(vectors: np.ndarray, labels: np.ndarray, cohort: np.ndarray | None) -> np.ndarray:
    """Return a number for each vector of length 1, which only its near copies share.

    The numbers count up from 0 in the order of the examples. `cohort` is the mean of the features
    of unrelated pictures.
    """
    means, first = class_means(vectors, labels), np.arange(len(labels))
    others = spread_out(len(means), _BLOCK)
    apart = 1 - means @ means[others].T
    apart[others, np.arange(len(others))] = 1
    radii = OF_NEAREST_CLASS * apart.min(1)
    if cohort is not None:
        radii = np.minimum(radii, OF_UNRELATED * (1 - means @ cohort))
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
