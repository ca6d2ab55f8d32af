"""The interface of a head: it is fitted to labelled features, and then scores queries.

Features are (..., 1 + views, width), with the original image first. A head first merges them into
one vector an image. That step is apart from fitting and scoring, so that `eval` can merge each
image once and use it in thousands of episodes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, option
from onesdaug.fewshot.evidence.light_views import LightViews
from onesdaug.fewshot.formulas import ScoreFormula
from onesdaug.fewshot.head_fit import ChosenBy, HeadChoice
from onesdaug.fewshot.heads.held_out import HeldOut, rows_to_hold_out
from onesdaug.fewshot.vectors import class_means, ranks_in_class, unit, view_weights

Weights = Mapping[str, np.ndarray]
TrainedClasses = Mapping[Any, tuple[str, ...]]
"""The classes of each head that `adapt` trained, by the head's name."""
_FOLDS = 5
_ENOUGH = 100
"""The examples of a class past which more would hardly change the scores of a fold."""


@dataclass(frozen=True, kw_only=True)
class Head(ABC):
    """A way to classify features. A new head needs only a `name` and `fit_merged`."""

    name: ClassVar[str]
    """The head's name, as `eval` reports it."""
    always_calibrated: ClassVar[bool] = False
    """Whether its scores have no scale of their own, so that its confidence is always fitted."""
    uses_names: ClassVar[bool] = False
    size_bias: ClassVar[float] = 1.0
    """How much it favours classes with more examples, where ridge has 1. `balance` undoes it."""
    takes_weights: ClassVar[bool] = False
    """Whether it needs `with_weights`, and so a bundle."""
    temperature: float = 1.0
    original_weight: float = 0.5

    @classmethod
    def from_settings(cls, settings: Settings) -> Head:
        """Make this head as the settings ask."""
        return cls(temperature=settings.temperature, original_weight=settings.original_weight)

    def with_weights(self, weights: Weights, classes: TrainedClasses) -> Head:
        """Return a copy with the weights that came with the encoder, and the classes they know."""
        return self

    def choice(self, chosen_by: ChosenBy) -> HeadChoice | None:
        """Describe this head and its strength, if it is one of those that `auto` can choose."""
        return None

    def with_names(self, names: np.ndarray | None) -> Head:
        """Return a copy that may use the vectors of the classes' names, of (classes, width)."""
        return self

    def with_light_views(self, views: LightViews | None) -> Head:
        """Return a copy that may learn from these views of the examples that it is fitted to."""
        return self

    def among(self, kept: np.ndarray) -> Head:
        """Return a copy for fitting to only the examples that this mask keeps."""
        return self

    @property
    def own_classes(self) -> tuple[str, ...]:
        """The classes that it was trained on beforehand. Empty if it learns from examples."""
        return ()

    def classes_for(self, labels: Iterable[str]) -> list[str]:
        """Return the classes that it scores, in order, when its examples have these labels."""
        return list(dict.fromkeys(labels))

    def check_learns(self, remedy: str) -> None:  # noqa: B027 - most heads do.
        """Raise an error that ends with `remedy`, unless this head learns from examples."""

    def check_installed(self) -> None:  # noqa: B027 - most need only NumPy.
        """Raise an error with the install command, if fitting needs a package that is absent."""

    def merge(self, features: np.ndarray) -> np.ndarray:
        """Return (..., width): the weighted mean of each image's original and its views."""
        weights = view_weights(features.shape[-2] - 1, self.original_weight)
        return np.einsum("v,...vd->...d", weights.astype(features.dtype), features)

    def merge_support(self, features: np.ndarray) -> np.ndarray:
        """Return one vector for each support image, as `fit_merged` takes them."""
        return self.merge(unit(features))

    def merge_queries(self, features: np.ndarray) -> np.ndarray:
        """Return one vector for each query, as `FittedHead.scores` takes them."""
        return self.merge(unit(features))

    def condense(self, support: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return features and labels that fit as these do, but are fewer if this head allows."""
        return support, labels

    @abstractmethod
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedHead:
        """Fit to (images, width) from `merge_support`. `labels` number the classes from 0."""

    def fit(self, support: np.ndarray, labels: np.ndarray) -> FittedHead:
        """Fit to features of (images, 1 + views, width). `labels` number the classes from 0."""
        return self.fit_merged(self.merge_support(support.astype(np.float64)), labels)

    def fit_episodes(self, vectors: np.ndarray, names: np.ndarray | None = None) -> FittedHead:
        """Fit to each episode of (episodes, classes, shots, width) from `merge_support`.

        `names` is (episodes, classes, width). The result scores (episodes, queries, width).
        """
        _, way, shot, width = vectors.shape
        labels = np.arange(way).repeat(shot)
        fitted = [
            self.with_names(None if names is None else names[number]).fit_merged(one, labels)
            for number, one in enumerate(vectors.reshape(len(vectors), -1, width))
        ]
        return FittedEpisodes(self, fitted)

    def class_directions(self, support: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return each class's mean at length 1, from which a query's distance is measured."""
        return unit(class_means(self.merge(support), labels))


@dataclass(frozen=True, eq=False)
class FittedHead(ABC):
    """A head that has seen its examples. A query's scores never depend on the other queries."""

    head: Head

    @abstractmethod
    def scores(self, queries: np.ndarray) -> np.ndarray:
        """Score (..., queries, width) from `merge_queries`, giving (..., queries, classes).

        The scores are the logits, or differ from them by a constant for each query.
        """

    @abstractmethod
    def margins(self, queries: np.ndarray) -> np.ndarray:
        """Return how clearly each merged query belongs to its best class, for the gate."""

    def formula(self) -> ScoreFormula:
        """Return `scores` as arrays, for `pack`. A head that has no such form is refused."""
        raise InputError(
            f"The {self.head.name} head cannot be packed. Enrol with {option('head', 'auto')}."
        )

    def choose(self, queries: np.ndarray) -> np.ndarray:
        """Return the number of the best class for each merged query."""
        return self.scores(queries).argmax(-1)

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Return (queries, classes), from features of (queries, 1 + views, width)."""
        return self.scores(self.head.merge_queries(features.astype(np.float64)))

    def held_out(self, support: np.ndarray, labels: np.ndarray) -> HeldOut:
        """Score the examples that it was fitted to, each by a fit that leaves it out.

        This is five-fold cross-validation. A head that has a closed form leaves out one at a time.
        """
        rows, classes = rows_to_hold_out(labels), labels.max() + 1
        kept = ranks_in_class(labels) < _ENOUGH
        kept[rows] = True
        folds = ranks_in_class(labels[rows]) % _FOLDS
        scores, sizes = np.zeros((2, len(rows), classes))
        for fold in np.unique(folds):
            out, rest = folds == fold, kept.copy()
            rest[rows[out]] = False
            fitted = self.head.among(rest).fit(*self.head.condense(support[rest], labels[rest]))
            scores[out], sizes[out] = fitted.logits(support[rows[out]]), np.bincount(labels[rest])
        return HeldOut(labels[rows], scores, sizes)

    def accuracy(self, features: np.ndarray, labels: np.ndarray) -> float:
        """Return the percentage of the queries whose best class is their label."""
        return 100 * float(np.mean(self.logits(features).argmax(-1) == labels))


@dataclass(frozen=True, eq=False)
class FittedEpisodes(FittedHead):
    """One fitted head for each episode along the first axis."""

    episodes: Sequence[FittedHead]

    @override
    def scores(self, queries: np.ndarray) -> np.ndarray:
        return np.stack([one.scores(q) for one, q in zip(self.episodes, queries, strict=True)])

    @override
    def margins(self, queries: np.ndarray) -> np.ndarray:
        return np.stack([one.margins(q) for one, q in zip(self.episodes, queries, strict=True)])
