"""Multinomial logistic regression on features of length 1, fitted by scikit-learn."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from onesdaug.bundle.settings import Settings
from onesdaug.errors import require
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.linear import FittedLinear


@dataclass(frozen=True, kw_only=True)
class LogisticHead(Head):
    """Learns one linear layer from the examples, with an L2 penalty and classes weighted alike."""

    name: ClassVar[str] = "logistic"
    strength: float = 1.0
    """scikit-learn's C, the inverse of the penalty."""

    @classmethod
    @override
    def from_settings(cls, settings: Settings) -> Head:
        shared = settings.model_dump(include={"temperature", "original_weight"})
        return cls(strength=settings.logistic_c, **shared)

    @override
    def check_installed(self) -> None:
        require("logistic", "The logistic head")

    @override
    def fit_merged(self, vectors: np.ndarray, labels: np.ndarray) -> FittedLinear:
        from sklearn.linear_model import LogisticRegression

        # For two classes scikit-learn fits the difference of their rows, which doubles the penalty.
        two = labels.max() == 1
        model = LogisticRegression(
            C=self.strength * (1 + two), max_iter=1000, tol=1e-6, class_weight="balanced"
        )
        with warnings.catch_warnings():
            # One example a class is intended here, though scikit-learn warns of it.
            warnings.filterwarnings("ignore", "The number of unique classes")
            model.fit(vectors.astype(np.float64), labels)
        rows = np.column_stack([model.coef_, model.intercept_])
        return FittedLinear(self, np.vstack([-rows, rows]) / 2 if two else rows)
