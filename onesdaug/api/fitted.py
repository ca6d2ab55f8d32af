"""What a `Classifier` has learnt, and the answers that it gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onesdaug.api.labels import Label
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.prediction import UNKNOWN, Prediction
from onesdaug.fewshot.predictor import Predictor


@dataclass(frozen=True)
class Result:
    """The answer for one image, as `Classifier.classify` returns it."""

    label: Label
    """As `predict` gives it: the best class, or "unknown" (-1 among integers)."""
    confidence: float
    """The probability of the best class, even if the image is unknown."""
    unknown: bool
    scores: dict[Label, float]
    """The probability of each class, in the order of `classes_`."""
    distance: float
    """The cosine distance to the nearest class mean, which a numeric threshold limits."""
    novelty: float | None
    """How unlike every class it is, from 0 to 1, if the head measures that."""
    nearest_label: Label | None
    """The class of the example that it most resembles. None if there are no examples."""
    nearest_name: str | None
    """That example's file name, or its number from 0 if it was not a file."""
    nearest_distance: float | None
    """The cosine distance to that example."""


class NotFittedError(InputError, AttributeError):
    """A classifier was used before `fit`. Its bases are those of scikit-learn's error."""


@dataclass(frozen=True)
class FittedState:
    """The examples and their head. It is replaced whole, so a thread sees one state or the next."""

    bundle: Bundle
    enrolment: Enrolment
    settings: Settings

    @cached_property
    def predictor(self) -> Predictor | None:
        """The head fitted to the examples, or None while there are fewer than two classes."""
        self.enrolment.check(self.bundle, "This classifier")
        head = head_of(self.bundle, self.bundle.settings(self.settings.model_dump()))
        return Predictor.if_ready(head, self.settings, self.enrolment)

    def ready(self) -> Predictor:
        """Return the predictor, or raise `NotFittedError` if there are too few classes."""
        if self.predictor is None:
            raise NotFittedError("Classifying needs two classes. Call partial_fit with another.")
        return self.predictor

    def stored(self) -> Enrolment:
        """Return the enrolment as it is to be saved: with the settings in effect, and its fit."""
        enrolment = self.enrolment.queried_with(self.settings)
        return self.predictor.stored_in(enrolment) if self.predictor else enrolment

    def typed(self, names: Iterable[str]) -> np.ndarray:
        """Return class names as an array, of integers if the labels were."""
        return np.array(list(names), int if self.enrolment.header.integer_labels else str)

    @property
    def classes(self) -> np.ndarray:
        """The labels, sorted."""
        return np.sort(
            self.typed(self.predictor.classes if self.predictor else self.enrolment.counts)
        )

    @property
    def unknown_label(self) -> str:
        """The answer past the threshold, as text."""
        return "-1" if self.enrolment.header.integer_labels else UNKNOWN

    def result(self, found: Prediction, threshold: float | None) -> Result:
        """Return a prediction with labels of the type that the classifier was fitted to."""
        kind = int if self.enrolment.header.integer_labels else str
        unknown, nearest = found.is_unknown(threshold), found.nearest
        return Result(
            kind(self.unknown_label if unknown else found.label),
            found.scores[found.label],
            unknown,
            {label: found.scores[str(label)] for label in self._labels},
            found.distance,
            found.novelty,
            kind(nearest.label) if nearest else None,
            nearest.name if nearest else None,
            nearest.distance if nearest else None,
        )

    @cached_property
    def _labels(self) -> list[Label]:
        return list(self.classes.tolist())
