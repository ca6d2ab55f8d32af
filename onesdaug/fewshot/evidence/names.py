"""Class names as knowledge: the prior that their vectors give, and how far to trust it."""

from __future__ import annotations

import numpy as np

from onesdaug.fewshot.formulas import NamesAloneFormula
from onesdaug.fewshot.vectors import softmax, unit

PRIOR_SHARPNESS, _CHOICE_SHARPNESS = 40, 100
_FULL_TRUST = 0.5
"""The correlation of the prior with the labels at which names get their whole weight."""
_BY_CHANCE, _ALIGNED = 0.05, 0.13
"""The cosines at which a pair of names starts to get weight, and gets all of it."""
_UNMEASURED = 0.3
"""The share of the probability that is spread evenly, while some class has no photo."""
_EXAMPLES_KEPT = 0.8
"""The least share of the examples that must not be taken for a class without photos."""


def name_prior(vectors: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return (..., classes): each class's probability for each image, from the names alone."""
    return softmax(PRIOR_SHARPNESS * unit(vectors) @ names.T)


def trust_in_names(prior: np.ndarray, labels: np.ndarray) -> float:
    """Return a weight from 0 to 1, by how well the examples' `name_prior` explains their labels.

    It follows their correlation less its standard error, so chance alone earns little.
    """
    count, classes = prior.shape
    truth = labels[:, None] == np.arange(classes)
    correlation = unit((prior - prior.mean(0)).ravel()) @ unit((truth - truth.mean(0)).ravel())
    error = ((count - 1) * (classes - 1)) ** -0.5
    return float(np.clip((correlation - error) / _FULL_TRUST, 0, 1))


def trust_in_pair(means: np.ndarray, names: np.ndarray) -> float:
    """Return a weight from 0 to 1, by how well two names differ as their classes' `means` do.

    Two examples always correlate perfectly with some order of two names. But in hundreds of
    dimensions, the two differences point the same way only if the names mean something.
    """
    cosine = unit(means[0] - means[1]) @ unit(names[0] - names[1])
    return float(np.interp(cosine, (_BY_CHANCE, _ALIGNED), (0, 1)))


class NamesAlone:
    """Scores the classes that have a name and no photo, beside those that have photos.

    The names decide between each such class and all the others together. The head then divides the
    others' share among them. No example has tested those names, so no score is ever high.
    """

    def __init__(self, names: np.ndarray, has_photos: np.ndarray, examples: np.ndarray) -> None:
        """Take every class's name vector, a mask of those with photos, and merged examples."""
        self._names, self._has_photos, self._handicap = names, has_photos, 0.0
        if len(examples):  # A meaningless name would lose its class's images to any real word.
            logits = self._by_name(examples)
            ahead = logits[:, ~has_photos].max(-1) - _total(logits[:, has_photos])[:, 0]
            self._handicap = max(0.0, float(np.quantile(ahead, _EXAMPLES_KEPT)))

    def logits(self, queries: np.ndarray, of_head: np.ndarray) -> np.ndarray:
        """Return the logits of all classes, given merged queries and the head's logits for them."""
        logits, known = self._by_name(queries), self._has_photos
        if known.any():
            logits[:, known] = _total(logits[:, known]) + self._handicap + of_head - _total(of_head)
        return np.log((1 - _UNMEASURED) * softmax(logits) + _UNMEASURED / len(known))

    def formula(self) -> NamesAloneFormula:
        """Return `logits` as arrays, for `pack`."""
        rows = _CHOICE_SHARPNESS * self._names
        return NamesAloneFormula(rows, self._has_photos, self._handicap, _UNMEASURED)

    def _by_name(self, vectors: np.ndarray) -> np.ndarray:
        return _CHOICE_SHARPNESS * unit(vectors.astype(np.float64)) @ self._names.T


def _total(logits: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(logits, -1, keepdims=True)
