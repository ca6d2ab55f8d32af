"""A fitted classifier as plain arrays, from which `onesdaug pack` writes it as ONNX.

Each formula scores one feature vector, of an image that has no views.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.fewshot.evidence.light_views import LightDoubt


@dataclass(frozen=True, eq=False)
class ScoreFormula:
    """A head's scores: `rows @ (x - centre) + bias + prior_weight * softmax(prior_rows @ x)`."""

    rows: np.ndarray
    """(classes, width)."""
    bias: np.ndarray
    takes_unit: bool = True
    """Whether x is the features at length 1, or as they are."""
    centre: np.ndarray | None = None
    """Subtracting it first keeps large features accurate in FP32."""
    prior_rows: np.ndarray | None = None
    prior_weight: float = 0.0


@dataclass(frozen=True, eq=False)
class NamesAloneFormula:
    """How the names divide the probability when some classes have no photo: see `NamesAlone`."""

    rows: np.ndarray
    """(classes, width): the logits by name, of features at length 1."""
    has_photos: np.ndarray
    handicap: float
    even_share: float
    """The share of the probability that is spread evenly over the classes."""


@dataclass(frozen=True, eq=False)
class ClassifierFormula:
    """All that gives an image's probabilities."""

    scores: ScoreFormula | None
    """Of the classes that have photos. None if there are fewer than two."""
    scale: float
    """The factor that makes those scores logits."""
    names_alone: NamesAloneFormula | None
    doubt: LightDoubt | None
