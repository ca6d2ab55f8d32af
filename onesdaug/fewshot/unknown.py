"""Deciding that an image belongs to no class: its distance from the classes, against a limit.

No cosine distance suits every encoder, so the automatic limit is on a distance that is divided by
that to some reference pictures, which are unrelated to any class. This is the cohort normalisation
of speaker verification (Auckenthaler et al., 2000). Most of the references are blank frames, and an
image that is much nearer to one of those than any example is has no class either.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

import numpy as np

from onesdaug.errors import InputError
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.vectors import class_means, spread_out, unit

Threshold = float | Literal["auto", "off"]
"""A cosine distance, the automatic limit, or none."""
PHOTOS = 2
"""How many of the reference pictures, the last ones, are not blank."""
BLANK = 1e6
"""The distance that a blank frame is given, which is past every limit."""
ONLY_BLANKS = BLANK / 2
LEAST_LEVEL = 1e-6
_BLANK_REACH = 0.5
"""An image is blank within this share of the way from a blank frame to the nearest example."""
_BLANK_REACH_TO_VIEW = 0.9
"""Nor is it blank past this share of the way to a light view, since a dark scene is nearly so."""
_VIEW_LIMIT, _FIXED_VIEW_LIMIT = 0.48, 0.42
"""The limit on the distance to a light view, which is nearer to everything than an example is."""
_ENROLLED_BLANK = 0.15
"""An example is itself blank within this share of the distance between unrelated pictures."""
_PRIOR_IMAGES = 10
"""How many held-out images count as much as the estimate of the limit."""
_MARGIN = 0.35
"""How far the limit lies from the farthest tenth of those images, towards unrelated pictures."""
_ONE_SIDED = 1.645


def checked_threshold(threshold: object) -> Threshold:
    """Return a threshold that a user gave, which may be a number as text, or refuse it."""
    if threshold == "auto":
        return "auto"
    if threshold == "off":
        return "off"
    try:
        distance = float(threshold) if isinstance(threshold, Real | str) else math.nan
    except ValueError:
        distance = math.nan
    if not 0 <= distance <= 2:
        raise InputError(
            f"The threshold is `auto`, `off`, or a distance from 0 to 2 (got {threshold})."
        )
    return distance


@dataclass(frozen=True, eq=False)
class ClassDistance:
    """Measures `scales * (start - centres @ x) / (levels - cohort @ x)` to the nearest centre.

    The vector x has length 1. An x whose cosine with one of `blanks` is above its entry of
    `blank_cosines` is `BLANK` away.
    """

    centres: np.ndarray
    levels: np.ndarray
    cohort: np.ndarray
    blanks: np.ndarray
    blank_cosines: np.ndarray
    scales: np.ndarray | float = 1.0
    start: float = 1.0
    discounted: np.ndarray | None = None
    """For a single centre: the squares of `discounted @ (x - centre)` are taken from `start`."""

    @classmethod
    def cosine(cls, directions: np.ndarray) -> ClassDistance:
        """Make one that gives the cosine distance to the nearest of these vectors of length 1."""
        none = directions[:0]
        return cls(directions, np.ones(len(directions)), none.sum(0), none, np.zeros(0))

    @classmethod
    def relative(
        cls, vectors: np.ndarray, labels: np.ndarray, references: np.ndarray
    ) -> ClassDistance:
        """Make one that gives 0 for a copy of a lone example, and about 1 for an unrelated image.

        A centre is not scaled to length 1, so the distance is the mean of those to the class's
        examples, and does not depend on how many there are.
        """
        references = unit(references.astype(np.float64))
        blanks, photos = references[:-PHOTOS], references[-PHOTOS:]
        centres, cohort = (
            class_means(vectors, labels) if len(labels) else photos,
            references.mean(0),
        )
        of_photos = 1 - photos @ blanks.T
        nearest = np.minimum(1 - (vectors @ blanks.T).max(0, initial=-1), of_photos.min(0))
        kept = nearest > _ENROLLED_BLANK * of_photos.mean()
        cosines = 1 - _BLANK_REACH * nearest[kept]
        return cls(centres, 1 - centres @ cohort / 2, cohort / 2, blanks[kept], cosines)

    def in_other_light(self, views: LightViews, labels: np.ndarray, limit: float) -> ClassDistance:
        """Return a copy that also knows the classes in other light, for use with this `limit`."""
        centres = views.centres(labels)
        scale = max(1, limit / (_FIXED_VIEW_LIMIT if views.is_fixed else _VIEW_LIMIT))
        nearest = 1 - (views.vectors[:, 1:] @ self.blanks.T).max((0, 1))
        return replace(
            self,
            centres=np.vstack([self.centres, centres]),
            levels=np.append(self.levels, 1 - centres @ self.cohort),
            blank_cosines=np.maximum(self.blank_cosines, 1 - _BLANK_REACH_TO_VIEW * nearest),
            scales=np.repeat([1.0, scale], [len(self.centres), len(centres)]),
        )

    def measure(self, vectors: np.ndarray) -> np.ndarray:
        """Return each vector's distance from its nearest class."""
        blank = (vectors @ self.blanks.T > self.blank_cosines).any(-1)
        return np.maximum(self._to_each(vectors).min(-1), 0) + BLANK * blank

    def between_classes(self) -> np.ndarray:
        """Return the mean distance between the examples of each pair of classes, or of a sample."""
        some = spread_out(len(self.centres), 256)
        return self._to_each(self.centres[some])[:, some][np.triu_indices(len(some), 1)]

    def held_out(self, vectors: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Measure examples of classes with `sizes` of two or more, each as if it were left out."""
        found, count = self._to_each(vectors), sizes[labels, None]
        rest = (count * self.centres[labels] - vectors) / (count - 1)
        level = np.maximum(1 - (rest + vectors) @ self.cohort, LEAST_LEVEL)
        found[np.arange(len(labels)), labels] = (1 - (rest * vectors).sum(-1)) / level
        return np.maximum(found.min(-1), 0)

    def _to_each(self, vectors: np.ndarray) -> np.ndarray:
        levels = np.maximum(self.levels - (vectors @ self.cohort)[:, None], LEAST_LEVEL)
        away = self.start - vectors @ self.centres.T
        if self.discounted is not None:
            away -= np.square((vectors - self.centres) @ self.discounted.T).sum(-1, keepdims=True)
        return self.scales * away / levels


def as_novelty(distance: float) -> float:
    """Turn a relative distance into a novelty from 0 to 1. An unrelated image has about a half."""
    return distance / (1 + distance)


def as_distance(novelty: float) -> float:
    """Undo `as_novelty`."""
    return novelty / (1 - novelty)


def lenient_limit(
    held_out: np.ndarray, spacing: float, classes: int, unmeasured: float, *, is_fixed: bool = False
) -> float:
    """Return the default limit, which leans towards accepting, the more so with few images.

    `spacing` is the mean distance between two classes, and `unmeasured` the share of the classes
    that have no image among `held_out`. A camera that `is_fixed` sees less that is new.
    """
    # For one-shot tasks, where nothing can be held out. More classes put a query nearer to one.
    estimate = max(0.645 - 0.033 * math.log(min(classes, 10)) + 0.36 * spacing, 0.95 * spacing)
    if is_fixed:
        estimate = 0.45 + 0.2 * spacing
    if not len(held_out):
        return estimate
    far = float(np.quantile(held_out, 0.9))
    fitted = far + _MARGIN * max(1 - far, 0.1)
    doubt = max(_PRIOR_IMAGES / (_PRIOR_IMAGES + len(held_out)), unmeasured)
    nearly_all = float(np.quantile(held_out, 0.98, method="lower"))
    return max(doubt * estimate + (1 - doubt) * fitted, nearly_all)


def limit_accepting(held_out: np.ndarray, share: float) -> tuple[float, float]:
    """Return a limit that accepts a `share` of such images with 95% confidence, and that share.

    The share is lowered to what so few images can promise.
    """
    count, expected = len(held_out), share * len(held_out)
    rank = min(math.ceil(expected + _ONE_SIDED * math.sqrt(expected * (1 - share))), count)
    return float(np.sort(held_out)[rank - 1]), min(share, rank / (count + 1))
