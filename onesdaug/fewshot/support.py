"""What a predictor learns from: examples and all else that is known, by class name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onesdaug.fewshot.fitting import Examples
from onesdaug.fewshot.head_fit import HeadFit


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
