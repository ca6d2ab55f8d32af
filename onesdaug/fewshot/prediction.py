"""The answer for one image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest

import numpy as np

UNKNOWN = "unknown"


@dataclass(frozen=True)
class NearestExample:
    """The example that an image most resembles, which need not be of the class that it is given."""

    label: str
    name: str
    distance: float
    """Their cosine distance, from 0 to 2."""
    row: int
    """Its place among the examples."""

    def document(self) -> dict[str, object]:
        """Return it as JSON values."""
        return {"label": self.label, "name": self.name, "distance": self.distance}


@dataclass(frozen=True)
class Prediction:
    """The answer for one image: its class, each class's probability, and how clear it was."""

    label: str
    scores: dict[str, float]
    plain_label: str
    """The answer without augmentation."""
    views: int
    margin: float
    """How clearly the original image belongs to its best class. The gate is a threshold on it."""
    distance: float
    """Cosine distance to the nearest class mean, from 0 to 2. Other classes do not affect it."""
    novelty: float | None
    """How unlike every class it is, from 0 to 1, if the predictor measures that."""
    novel: bool
    """Whether `novelty` is past a fitted threshold."""
    nearest: NearestExample | None
    pictures: Sequence[np.ndarray] = ()

    def is_unknown(self, threshold: float | None) -> bool:
        """Return whether it is past the distance `threshold` or, with None, past a fitted one."""
        return self.novel if threshold is None else self.distance > threshold

    def document(
        self, image: str, threshold: float | None = None, top: int | None = None
    ) -> dict[str, object]:
        """Return it as JSON values. With `top`, there are only that many scores, the best first."""
        unknown, scores = self.is_unknown(threshold), self.scores
        if top:
            scores = dict(
                nlargest(top, scores.items(), lambda pair: (pair[1], pair[0] == self.label))
            )
        return {
            "image": image,
            "label": UNKNOWN if unknown else self.label,
            "scores": scores,
            "views": self.views,
            "margin": self.margin,
            "distance": self.distance,
            "novelty": self.novelty,
            "unknown": unknown,
            "plain_label": self.plain_label,
            "nearest": self.nearest and self.nearest.document(),
        }
