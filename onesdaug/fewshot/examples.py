"""What a head learns from: labelled features, and whatever else is known of their classes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onesdaug.fewshot import unknown
from onesdaug.fewshot.evidence.copies import group_copies, group_lookalikes
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.head_fit import HeadFit
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.vectors import class_means, unit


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
    light_views: LightViews | None = None

    @cached_property
    def lookalikes(self) -> np.ndarray:
        """A number for each image, which only those that look much like it share."""
        return group_lookalikes(unit(self.features[:, 0]), self.labels, self._cohort)

    @cached_property
    def distinct(self) -> Examples:
        """These examples, with each group of near copies replaced by its mean."""
        return self._merged(group_copies(unit(self.features[:, 0]), self.labels, self._cohort))

    @cached_property
    def independent(self) -> Examples:
        """The same for each group of look-alikes, so that any one of them can be held out."""
        return self._merged(self.lookalikes)

    @property
    def _cohort(self) -> np.ndarray | None:
        return None if self.references is None else unit(self.references).mean(0)

    def _merged(self, groups: np.ndarray) -> Examples:
        first = np.unique(groups, return_index=True)[1]
        if len(first) == len(self.labels):
            return self
        means = class_means(self.features.reshape(len(self.labels), -1), groups)
        features = means.reshape(len(first), *self.features.shape[1:])
        views = self.light_views and self.light_views.renumbered(groups)
        return replace(self, features=features, labels=self.labels[first], light_views=views)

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
    light_views: LightViews | None = None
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
            self.light_views,
        )
