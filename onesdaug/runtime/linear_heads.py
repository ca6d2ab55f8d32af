"""Linear heads on features of unit length: logistic regression, and those that `adapt` trains."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.errors import InputError, require
from onesdaug.recipe import Settings
from onesdaug.runtime.heads import Head, softmax, unit


@dataclass(frozen=True)
class LinearHead(Head):
    """Its prototypes are rows of weights, each followed by its bias. It has no use for a metric."""

    strength: float = 1.0
    """scikit-learn's C, the inverse of the penalty."""

    @property
    def name(self) -> str:
        return "logistic"

    def merge_queries(self, features: np.ndarray) -> np.ndarray:
        return self.merge(unit(features))

    def merge_support(self, features: np.ndarray) -> np.ndarray:
        return self.merge(unit(features))

    def fit(self, support: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return self._regress(self.merge_support(support.astype(np.float64)), labels)

    def from_shots(self, merged: np.ndarray) -> np.ndarray:
        *episodes, way, shot, width = merged.shape
        labels = np.arange(way).repeat(shot)
        fitted = [self._regress(one, labels) for one in merged.reshape(-1, way * shot, width)]
        return np.reshape(fitted, (*episodes, way, width + 1))

    def scores(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        rows = prototypes.swapaxes(-1, -2)
        return (queries @ rows[..., :-1, :] + rows[..., -1:, :]) / self.temperature

    def logits(self, queries: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
        return self.scores(self.merge_queries(queries.astype(np.float64)), prototypes)

    def spacing(self, prototypes: np.ndarray) -> np.ndarray:
        return np.ones(prototypes.shape[:-2])

    def margins(
        self, queries: np.ndarray, prototypes: np.ndarray, spacing: np.ndarray | None = None
    ) -> np.ndarray:
        """The best class's lead in probability."""
        best = np.partition(softmax(self.scores(queries, prototypes) * self.temperature), -2)
        return best[..., -1] - best[..., -2]

    def _regress(self, vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
        from sklearn.linear_model import LogisticRegression

        # For two classes scikit-learn fits the difference of their rows, which doubles the penalty.
        two = labels.max() == 1
        model = LogisticRegression(C=self.strength * (1 + two), max_iter=1000, tol=1e-6)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")  # One shot is meant.
            model.fit(vectors.astype(np.float64), labels)
        rows = np.column_stack([model.coef_, model.intercept_])
        return np.vstack([-rows, rows]) / 2 if two else rows


def head_of(bundle: Bundle, settings: Settings) -> Head:
    shared = settings.metric, settings.temperature, settings.original_weight
    if settings.head == "logistic":
        require("logistic", "The logistic head")
    if settings.head != "prototype":
        return LinearHead(*shared)
    encode = bundle.manifest.graphs["encode"]
    return Head(*shared, bundle.arrays(encode.head) if encode.head and not encode.classes else None)


def stored_head(bundle: Bundle, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a head that `adapt` trained, and the direction of each of its classes' means."""
    stored = bundle.manifest.graphs["encode"].head
    assert stored is not None
    arrays = bundle.arrays(stored)
    return arrays[f"{settings.head}.rows"], unit(arrays[f"{settings.head}.means"])


def check_fixed(fixed: Collection[str], given: Collection[str], settings: Settings) -> None:
    if given and (odd := sorted(set(fixed) ^ set(given))):
        raise InputError(
            f"The {settings.head} head knows {len(fixed)} classes, and these examples have others: "
            f"{odd[0]!r} is in only one of the two. Adapt to these, or add --head prototype to use "
            "the encoder alone."
        )
