"""The answer for one image, which every way of classifying gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from heapq import nlargest
from typing import Generic, TypeVar

from typing_extensions import TypedDict

UNKNOWN = "unknown"
Label = TypeVar("Label", str, int)


class NearestDocument(TypedDict):
    """The example of the answer's class that an image most resembles, and their cosine distance."""

    label: str
    name: str | None
    distance: float | None


class ResultDocument(TypedDict):
    """One image's answer. `label` is `unknown` past the threshold, and `scores` add up to 1."""

    image: str | None
    region: str | None
    label: str
    confidence: float
    scores: dict[str, float]
    views: int
    margin: float
    distance: float
    novelty: float | None
    unknown: bool
    plain_label: str
    nearest: NearestDocument | None


@dataclass(frozen=True)
class Result(Generic[Label]):
    """The answer for one image."""

    label: Label
    """The best class, or "unknown" past the threshold. In Python, that is `unknown_label_`."""
    confidence: float
    """The probability that `label` is right. It is 0 for an unknown image, which gets no class."""
    unknown: bool
    scores: dict[Label, float]
    """The probability of each class."""
    distance: float
    """The cosine distance to the nearest class mean, which a numeric threshold limits."""
    novelty: float | None
    """How unlike every class it is, from 0 to 1. An unrelated image has about a half."""
    nearest_label: Label | None
    """The class of the example that it most resembles, among those of `label` if it has any."""
    nearest_name: str | None
    """That example's file name, or its number from 0 if it was not a file."""
    nearest_distance: float | None
    """The cosine distance to that example."""
    nearest_row: int | None = field(repr=False)
    """That example's place among the examples."""
    best_label: Label
    """The best class, whatever the threshold says."""
    plain_label: Label
    """The best class without views."""
    views: int
    margin: float
    """How clearly the original image belongs to its best class. The gate is a threshold on it."""
    threshold_margin: float | None = field(repr=False)
    """How far it is from the threshold on either side, as a share of that. None if that is off."""
    image: str | None = field(default=None, compare=False)
    """The image's path or name, if it has one."""
    region: str | None = None
    """The named region of the image that it is for, if there are any."""

    def document(self: Result[str], top: int | None = None) -> ResultDocument:
        """Return it as JSON values. With `top`, there are only that many scores, the best first."""
        nearest: NearestDocument | None = None
        if self.nearest_label is not None:
            nearest = NearestDocument(
                label=self.nearest_label, name=self.nearest_name, distance=self.nearest_distance
            )
        return {
            "image": self.image,
            "region": self.region,
            "label": self.label,
            "confidence": self.confidence,
            "scores": dict(self.best_scores(top)) if top else self.scores,
            "views": self.views,
            "margin": self.margin,
            "distance": self.distance,
            "novelty": self.novelty,
            "unknown": self.unknown,
            "plain_label": self.plain_label,
            "nearest": nearest,
        }

    @property
    def best_score(self) -> float:
        """The probability of the best class, even if the image is unknown."""
        return self.scores[self.best_label]

    def best_scores(self, count: int) -> list[tuple[Label, float]]:
        """Return the `count` most probable classes with their scores, the best first."""
        return nlargest(count, self.scores.items(), lambda one: (one[1], one[0] == self.best_label))
