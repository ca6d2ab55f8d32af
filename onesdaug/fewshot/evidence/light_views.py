"""What a change of light does to the examples' features, for a head to learn to ignore."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onesdaug.fewshot.vectors import class_means, unit

_ORDINARY, _AS_THE_VIEWS, _MOST_DOUBT = 0.7, 1.1, 2.5
"""Between these two shares of the way to the views, the logits' divisor grows from 1 to this."""


@dataclass(frozen=True, eq=False)
class LightDoubt:
    """Lowers the confidence in other light, where no real example has measured it.

    The logits of x, which has length 1, are divided by `clip(row @ x + bias, 1, most)`.
    """

    row: np.ndarray
    bias: float
    most: float = _MOST_DOUBT

    def divisors(self, vectors: np.ndarray) -> np.ndarray:
        """Return (images, 1)."""
        return np.clip(vectors @ self.row[:, None] + self.bias, 1, self.most)


@dataclass(frozen=True, eq=False)
class LightViews:
    """Some of the examples as they would look in other light."""

    kinds: tuple[str, ...]
    owners: np.ndarray
    """The row of each example that has views."""
    features: np.ndarray
    """(owners, 1 + kinds, width): each of those examples, and then its views."""
    is_fixed: bool = False
    """Whether all of them show one scene, as from a fixed camera."""

    @property
    def vectors(self) -> np.ndarray:
        """The features at length 1."""
        return unit(self.features.astype(np.float64))

    def renumbered(self, rows: np.ndarray) -> LightViews:
        """Return a copy for examples that have moved to these `rows`, where -1 leaves one out.

        Of the examples that now share a row, the first keeps its views.
        """
        owners, first = np.unique(rows[self.owners], return_index=True)
        return replace(self, owners=owners[owners >= 0], features=self.features[first[owners >= 0]])

    def doubt(self, examples: np.ndarray) -> LightDoubt:
        """Measure how far an image has gone the way of the views, past all of these examples."""
        vectors = self.vectors
        usual, other = vectors[:, 0].mean(0), vectors[:, 1:].mean((0, 1))
        way = other - usual * (other @ usual) / (usual @ usual)
        way /= max(way @ other, 1e-12)
        start = max(_ORDINARY, float(np.quantile(examples @ way, 0.9)))
        slope = (_MOST_DOUBT - 1) / (_AS_THE_VIEWS - _ORDINARY)
        return LightDoubt(slope * way, 1 - slope * start)

    def centres(self, labels: np.ndarray) -> np.ndarray:
        """Return (centres, width): the mean of each class's views of each kind."""
        views, numbers = self.vectors[:, 1:], np.unique(labels[self.owners], return_inverse=True)[1]
        return class_means(views.reshape(len(views), -1), numbers).reshape(-1, views.shape[-1])
